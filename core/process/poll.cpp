#include "core/process/poll.hpp"

#include <pthread.h>
#include <sys/resource.h>

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <climits>
#include <exception>

#include "core/process/borrowed_bells.hpp"
#include "core/process/sockets.hpp"
#include "core/socket/kernel_visit.hpp"
#include "core/socket/sleeper_watcher.hpp"

namespace rs::process {
namespace {

constexpr std::size_t short_list = 6;  // the caller's stack may be short
constexpr short input = POLLIN | POLLRDNORM;
constexpr short output = POLLOUT | POLLWRNORM | POLLWRBAND;

// One of our sockets in the call.
struct Entry {
    Entry(pollfd& its_request, base::Ref<Socket> its_socket)
        : request(&its_request),
          fd(its_request.fd),
          events(its_request.events),
          socket(std::move(its_socket)) {}
    // The vector needs these, but has its room before it has entries.
    Entry(Entry&& /*other*/) noexcept { std::terminate(); }
    Entry& operator=(Entry&& /*other*/) noexcept { std::terminate(); }

    pollfd* request = nullptr;
    // The kernel reads the request only once, and the program may change it meanwhile.
    int fd = -1;
    short events = 0;
    base::Ref<Socket> socket;  // empty once the number is no longer one of ours
    KernelVisit visits[2];
    SleeperWatcher watcher;
    bool managed = false;

    void classify() {
        managed =
            socket && (socket->managed() ||
                       ((events & input) != 0 && !visits[0].begin(*socket, Direction::receive)) ||
                       ((events & output) != 0 && !visits[1].begin(*socket, Direction::send)));
        if (managed) visits[0].end();
    }
    // The kernel, too, goes by the number at each look.
    void follow_number() {
        watcher.stop();
        socket = find_socket(fd);
    }
};

class Poll {
public:
    Poll(pollfd* fds, nfds_t count) : fds_(fds, count) {
        entries_.reserve(count);
        for (pollfd& request : fds_) {
            if (is_ours(request.fd)) add(request);
        }
    }

    bool any_managed() {
        return std::any_of(entries_.begin(), entries_.end(),
                           [](const Entry& entry) { return entry.managed; });
    }

    int wait(const WaitLimits& limits) {
        kernel_fds_.reserve(fds_.size() + reactor::Sleeper::spare_entries);
        pthread_testcancel();
        const guest::Critical critical;
        list_kernel_fds();
        const int result = wait_for(*this, limits);
        end();  // before any handler runs
        return result;
    }

    // A handler that leaves by a jump runs no destructor.
    void end() {
        free_storage(entries_);
        free_storage(kernel_fds_);
    }

    int look(base::Time time, bool at_kernel) {
        kernel_ready_ = 0;
        int ready = look_at_sockets(nullptr);
        if ((std::exchange(relisted_, false) || at_kernel || ready != 0) && !kernel_fds_.empty()) {
            const timespec at_once{};
            const int result = sys::call_int(SYS_ppoll, kernel_fds_.data(), kernel_fds_.size(),
                                             &at_once, nullptr, 0);
            if (result < 0 && result != -EINTR) return result;
            if (result >= 0) take_kernel_results();
            // A write to a lane may have come just before what the kernel has found.
            if (result > 0) ready = look_at_sockets(nullptr);
            if (relisted_) return look(time, true);
        }
        has_waited_ = has_waited_ || ready + kernel_ready_ == 0;
        return ready + kernel_ready_;
    }

    int sleep(base::Time deadline, const sigset_t* mask) {
        kernel_ready_ = 0;
        reactor::Sleeper sleeper;
        const Unwatch unwatch{*this};
        // One socket and nothing else is a blocking call by another name.
        const bool alone = fds_.size() == 1 && mask == nullptr;
        const BorrowedBells bells(!alone);
        Alarm alarm{sleeper, bells.get(), alone};
        sleeper.prepare();
        if (look_at_sockets(&alarm) != 0) return look(base::now(), true);
        if (must_look_again_) deadline = std::min(deadline, base::now() + Socket::look_again_time);
        int result = 0;
        if (!any_managed()) {
            result =
                sleeper.sleep_in_kernel(kernel_fds_.data(), kernel_fds_.size(), deadline, mask);
        } else if (alarm.futex) {
            sleeper.sleep_on(alarm.futex, deadline);
        } else {
            result = sleeper.sleep(kernel_fds_.data(), kernel_fds_.size(), deadline, mask,
                                   alarm.bells, alarm.all_by_bell);
        }
        if (result < 0) return result;
        if (result == 0) return look(base::now(), false);
        take_kernel_results();
        const int ready = look_at_sockets(nullptr) + kernel_ready_;
        return relisted_ ? look(base::now(), true) : ready;
    }

    static bool sleeps_first(base::Time /*time*/) { return false; }
    [[nodiscard]] bool has_waited() const { return has_waited_; }
    [[nodiscard]] bool kernel_answered() const { return kernel_ready_ != 0; }
    [[nodiscard]] reactor::Prospect prospect() const { return prospect_; }

private:
    // How one sleep is to be ended.
    struct Alarm {
        reactor::Sleeper& sleeper;
        reactor::BellSet* bells;
        bool by_futex;
        bool all_by_bell = bells != nullptr;
        reactor::SharedFutex futex{};

        void set(Socket& socket, std::uint32_t wanted) {
            if (by_futex) {
                futex = socket.arm_futex(wanted);
            } else if (bells == nullptr) {
                socket.arm(wanted);
            } else if (!socket.arm_bell(wanted, *bells)) {
                all_by_bell = false;
            }
        }
    };

    struct Unwatch {
        Poll& poll;
        ~Unwatch() {
            for (Entry& entry : poll.entries_) entry.watcher.stop();
        }
    };

    void add(pollfd& request) {
        base::Ref<Socket> socket = find_socket(request.fd);
        if (!socket) {
            // An epoll set, whose readiness the kernel must now know in full.
            if (const base::Ref<Description> set = peek(request.fd)) {
                set->use();
                set->leave(status::Reason::epoll_hidden);
            }
            return;
        }
        if (socket->reviews_every_call()) socket->review_wait();
        entries_.emplace_back(request, std::move(socket)).classify();
    }

    // Calls visit(request, its entry or null) for each that the kernel answers, in order.
    template <typename Visit>
    void for_each_kernel_request(Visit visit) {
        auto entry = entries_.begin();
        for (pollfd& request : fds_) {
            const Entry* ours =
                entry != entries_.end() && entry->request == &request ? &*entry++ : nullptr;
            if (ours == nullptr || !ours->managed) visit(request, ours);
        }
    }

    void list_kernel_fds() {
        kernel_fds_.clear();
        for_each_kernel_request([this](pollfd& request, const Entry* entry) {
            if (kernel_ready_ == 0) request.revents = 0;
            kernel_fds_.push_back(entry != nullptr ? pollfd{entry->fd, entry->events, 0} : request);
        });
    }

    void take_kernel_results() {
        const pollfd* answer = kernel_fds_.data();
        for_each_kernel_request([&](pollfd& request, const Entry* /*entry*/) {
            request.revents = answer++->revents;
            kernel_ready_ += request.revents != 0;
        });
    }

    // With an alarm, also arms each socket.
    int look_at_sockets(Alarm* alarm) {
        int ready = 0;
        bool returned = false;
        prospect_ = reactor::Prospect::none;
        must_look_again_ = false;
        for (Entry& entry : entries_) {
            if (!entry.managed) continue;
            Socket& socket = *entry.socket;
            const auto wanted = static_cast<std::uint16_t>(entry.events);
            if (alarm != nullptr) entry.watcher.start(socket, alarm->sleeper);
            std::uint32_t events = 0;
            bool has_number = false;
            {
                const guest::Lock lock(socket.mutex());
                has_number = descriptions.get(entry.fd) == &socket;
                if (has_number) {
                    if (alarm != nullptr) alarm->set(socket, wanted);
                    events =
                        socket.managed() ? socket.ready(wanted) & (wanted | POLLERR | POLLHUP) : 0;
                    if (alarm != nullptr && events == 0 && !socket.will_notify())
                        must_look_again_ = true;
                    prospect_ = std::max(prospect_, socket.prospect());
                }
            }
            entry.request->revents = static_cast<short>(events);
            ready += events != 0;
            if (events == 0 && (!has_number || !socket.managed())) {
                if (!has_number) entry.follow_number();
                entry.classify();
                returned = true;
            }
        }
        if (returned) list_kernel_fds();
        if (returned && alarm != nullptr && any_managed()) alarm->sleeper.wake();
        relisted_ = relisted_ || returned;
        return ready;
    }

    std::span<pollfd> fds_;
    boost::container::small_vector<Entry, short_list> entries_;
    boost::container::small_vector<pollfd, short_list + reactor::Sleeper::spare_entries>
        kernel_fds_;
    int kernel_ready_ = 0;
    reactor::Prospect prospect_ = reactor::Prospect::none;
    bool must_look_again_ = false;
    bool relisted_ = false;
    bool has_waited_ = false;
};

}  // namespace

bool exceeds_descriptor_limit(nfds_t count) {
    return count > (is_filtered() ? INT_MAX : guest::descriptor_limit());
}

int poll(pollfd* fds, nfds_t count, const WaitLimits& limits, Attempt direct, bool* has_waited) {
    Poll call(fds, count);
    if (!call.any_managed() || (limits.timeout != nullptr && !base::is_valid(*limits.timeout))) {
        const base::OnJump on_jump(call);
        return static_cast<int>(direct());
    }
    const int result = call.wait(limits);
    if (has_waited != nullptr && call.has_waited()) *has_waited = true;
    return result;
}

}  // namespace rs::process
