#include "core/process/epoll.hpp"

#include <climits>

#include "core/process/epoll_set.hpp"
#include "core/process/lifecycle.hpp"
#include "core/process/table.hpp"

namespace rs::process {
namespace {

BOOST_FORCEINLINE base::Ref<EpollSet> find_set(int fd) {
    return find_as<EpollSet>(fd, Description::Kind::epoll);
}

bool is_set(const base::Ref<Description>& description) {
    return description && description->kind() == Description::Kind::epoll;
}

}  // namespace

void epoll_created(int fd) {
    if (guest::this_thread.foreign_depth != 0 || guest::in_vfork_child()) return;
    if (const auto set = base::make_ref<EpollSet>(fd)) install(fd, set);
}

bool lend_set(Description& description) {
    return description.kind() == Description::Kind::epoll &&
           static_cast<EpollSet&>(description).lend();
}

void epoll_gets_stranger(int set_fd) {
    const base::Ref<Description> description = peek(set_fd);
    if (!is_set(description)) return;
    auto& set = static_cast<EpollSet&>(*description);
    set.expect_strangers();
    set.unnest();
}

[[gnu::hot]] int epoll_control(int set_fd, int operation, int fd, epoll_event* event,
                               Attempt direct) {
    const base::Ref<Socket> socket = find_socket(fd);
    const base::Ref<EpollSet> set = find_set(set_fd);
    if (BOOST_UNLIKELY(event == nullptr) && operation != EPOLL_CTL_DEL) return -EFAULT;
    if (BOOST_UNLIKELY(!socket || !set)) {
        // A nested set, or a set that we did not see being made.
        if (set) set->expect_strangers();
        if (set && is_set(peek(fd))) set->expect_inner_set();
        if (set && operation == EPOLL_CTL_ADD) set->unnest();
        const auto result = static_cast<int>(direct());
        if (result < 0 || operation != EPOLL_CTL_ADD) return result;
        if (!let_go(fd, status::Reason::epoll_hidden)) {
            sys::call(SYS_epoll_ctl, set_fd, EPOLL_CTL_DEL, fd, nullptr);
            return -EOPNOTSUPP;
        }
        // A stand-in may have taken its place.
        if (socket) direct();
        return 0;
    }
    if (BOOST_UNLIKELY(socket->reviews_every_call()) && operation != EPOLL_CTL_DEL)
        socket->review_wait();
    const int result = EpollMember::control(*set, operation, *socket, fd,
                                            operation == EPOLL_CTL_DEL ? epoll_event{} : *event);
    if (BOOST_UNLIKELY(result == -ENOMEM) && socket->leave(status::Reason::no_memory))
        return static_cast<int>(direct());
    if (BOOST_UNLIKELY(set->hidden()) && socket->has_kernel_path())
        socket->leave(status::Reason::epoll_hidden);
    return result;
}

[[gnu::hot]] int epoll_wait(int set_fd, epoll_event* events, int capacity, const WaitLimits& limits,
                            Attempt direct) {
    const base::Ref<EpollSet> set = find_set(set_fd);
    constexpr int most_events = INT_MAX / sizeof *events;
    if (!set || capacity <= 0 || capacity > most_events ||
        (limits.timeout != nullptr && !base::is_valid(*limits.timeout))) {
        return static_cast<int>(direct());
    }
    return set->wait({events, static_cast<std::size_t>(capacity)}, limits, direct);
}

}  // namespace rs::process
