// A socket's modes, watchers and end of life.
#include "core/socket/socket.hpp"

#include <fcntl.h>

#include <csignal>

#include "core/socket/closing.hpp"
#include "core/socket/kernel_watch.hpp"
#include "core/status/log.hpp"

namespace rs {
namespace {

constexpr std::uint32_t input_events = POLLIN | POLLRDNORM | POLLPRI;
constexpr std::uint32_t output_events = POLLOUT | POLLWRNORM | POLLWRBAND;
constexpr std::uint32_t state_events = POLLERR | POLLHUP | POLLRDHUP;

}  // namespace

[[gnu::hot]] Socket::Socket(int fd, bool is_stream, const config::Policy& policy)
    : Description(Kind::socket, fd), policy_(&policy), is_stream_(is_stream) {}

[[gnu::hot]] Socket::~Socket() = default;

void Socket::notify(std::uint32_t events) {
    if ((events & (input_events | state_events)) != 0) edges_[0].fetch_add(1);
    if ((events & (output_events | state_events)) != 0) edges_[1].fetch_add(1);
    wake();
}

std::uint32_t Socket::edges(std::uint32_t wanted) const {
    const bool output = (wanted & output_events) != 0;
    const bool input = (wanted & input_events) != 0 || !output;
    return (input ? edges_[0].load() : 0) + (output ? edges_[1].load() : 0);
}

[[gnu::hot]] void Socket::wake() {
    // Pairs with add_watcher(): a watcher that this misses sees the change when it looks again.
    if (watcher_count_.fetch_add(0) == 0) return;
    const guest::Lock lock(watchers_mutex_);
    for (Watcher& watcher : watchers_) watcher.wake();
}

void Socket::add_watcher(Watcher& watcher) {
    const guest::Lock lock(watchers_mutex_);
    if (watchers_.linked(watcher)) return;
    watchers_.push_back(watcher);
    watcher_count_.fetch_add(1);
}

void Socket::remove_watcher(Watcher& watcher) {
    const guest::Lock lock(watchers_mutex_);
    if (!watchers_.linked(watcher)) return;
    watchers_.remove(watcher);
    watcher_count_.fetch_sub(1);
}

[[gnu::hot]] void Socket::leave_kernel(Direction direction) {
    if (BOOST_LIKELY(kernel_calls_[static_cast<int>(direction)].fetch_sub(1) != 1 || !managed()))
        return;
    const guest::Lock lock(mutex());
    if (managed() && !closed_) kernel_users_left();
}

bool Socket::kernel_in_use(Direction direction) {
    if (kernel_calls_[static_cast<int>(direction)].load() != 0) return true;
    if (direction == Direction::send) return false;
    for (const Registration& registration : registrations_) {
        if (registration.in_kernel()) return true;
    }
    return false;
}

bool Socket::registration_stuck() {
    for (const Registration& registration : registrations_) {
        if (registration.stuck()) return true;
    }
    return false;
}

[[gnu::hot]] void Socket::set_managed(bool managed) {
    if (managed == managed_) return;
    if (managed) {
        read_blocking_mode();
        mode_is_shared_ = false;
    }
    managed_ = managed;
    for (Registration& registration : registrations_) registration.mode_changed();
    wake();
}

int Socket::watch_kernel() {
    if (kernel_watch_) return 0;
    auto watch = base::make_ref<KernelWatch>(*this);
    const int result = watch ? watch->start() : -ENOMEM;
    if (result == 0) kernel_watch_ = std::move(watch);
    return result;
}

[[gnu::hot]] void Socket::unwatch_kernel() {
    if (!kernel_watch_) return;
    std::exchange(kernel_watch_, {})->stop();
    wake();
}

[[gnu::hot]] std::uint32_t Socket::kernel_events() {
    return kernel_watch_ ? kernel_watch_->events() : KernelWatch::ask(fd());
}

[[gnu::hot]] void Socket::kernel_changed() {
    if (kernel_watch_) kernel_watch_->invalidate();
}

void Socket::switch_descriptor(int other) {
    adopt();
    const guest::Lock lock(mutex());
    set_fd(other);
    follow_descriptor();
}

int Socket::hold_open() {
    if (held()) return 0;
    if (const int result = held().duplicate(fd()); result < 0) return result;
    follow_descriptor();
    return 0;
}

void Socket::follow_descriptor() {
    if (kernel_watch_) kernel_watch_->start();
    wake();
}

void Socket::replace_kernel_socket(int other) {
    unwatch_kernel();
    for (Registration& registration : registrations_) registration.remove_mirror();
    for (int fd = next_descriptor(*this, 0); fd >= 0; fd = next_descriptor(*this, fd + 1)) {
        const bool closes_on_exec = (sys::call(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC) != 0;
        sys::call(SYS_dup3, other, fd, closes_on_exec ? O_CLOEXEC : 0);
    }
    if (held()) sys::call(SYS_dup3, other, held().get(), O_CLOEXEC);
}

[[gnu::hot]] void Socket::close() {
    if (managed()) before_close();
    const guest::Lock lock(mutex());
    if (closed_ || close_pending_) return;
    for (Registration& registration : registrations_) registration.socket_closed();
    // As in the kernel, a call that is blocked on the socket keeps it open.
    close_pending_ = waiters_ != 0 && hold_open() == 0;
    close_pending_ ? closing::begin(*this) : finish_close();
}

[[gnu::hot]] void Socket::finish_close() {
    closed_ = true;
    on_close();
    unwatch_kernel();
    set_fd(-1);
    held().reset();
    share().quit();
    status_.retire(kernel_bytes_);
    wake();
    if (BOOST_UNLIKELY(std::exchange(close_pending_, false))) closing::end(*this);
}

// If a blocked call keeps it open, it ends as it would in an exec.
void Socket::process_exiting() {
    close();
    process_execing();
}

void Socket::retire_status() {
    const guest::Lock lock(mutex());
    if (!closed_) status_.retire(kernel_bytes_.exchange(0));
}

[[gnu::hot]] void Socket::forget_parent() {
    managed_ = false;
    close_pending_ = false;
    waiters_ = 0;
    for (auto& calls : kernel_calls_) calls = 0;
    kernel_bytes_ = 0;
    watchers_mutex_.reset();
    watcher_count_ = 0;
    watchers_.forget();
    registrations_.forget();
    kernel_watch_.leak();
    status_.forget();
}

void Socket::report(status::Path send_path, status::Path receive_path, status::Reason reason) {
    if (status_->send_path == send_path && status_->receive_path == receive_path &&
        status_->reason == reason) {
        return;
    }
    if (!closed_) status_.publish(fd(), !has_kernel_path());
    status_.set(send_path, receive_path, reason);
    const bool passing =
        reason == status::Reason::searching || reason == status::Reason::switching || closed_;
    if (!status::logs(passing ? config::LogLevel::debug : config::LogLevel::info)) return;
    status::log_info(
        "%s -> %s: sends by %s, receives by %s%s%s", base::Address::local_of(fd()).text().data(),
        base::Address::peer_of(fd()).text().data(), name_of(send_path), name_of(receive_path),
        reason == status::Reason::none ? "" : ": ", text_of(reason));
}

int raise_sigpipe(int flags) {
    if ((flags & MSG_NOSIGNAL) == 0) sys::call(SYS_tkill, sys::call(SYS_gettid), SIGPIPE);
    return -EPIPE;
}

}  // namespace rs
