// Blocking sends and receives, built from a socket's non-blocking ones.
#include <algorithm>
#include <climits>

#include "core/guest/signals.hpp"
#include "core/reactor/service.hpp"
#include "core/reactor/spinner.hpp"
#include "core/socket/held.hpp"
#include "core/socket/kernel_visit.hpp"
#include "core/socket/kernel_watch.hpp"
#include "core/socket/sleeper_watcher.hpp"
#include "core/socket/socket.hpp"

namespace rs {
namespace {

// The kernel's MAX_RW_COUNT.
constexpr std::size_t largest_transfer = INT_MAX & ~4095;

struct Extent {
    ssize_t total;  // or -errno
    bool has_null_buffer;
};

BOOST_NOINLINE Extent extent_of_many(const msghdr& message) {
    if (message.msg_iovlen > IOV_MAX) return {-EMSGSIZE, false};
    if (message.msg_iov == nullptr && message.msg_iovlen != 0) return {-EFAULT, false};
    std::size_t total = 0;
    bool has_null_buffer = false;
    for (const iovec& vector : std::span(message.msg_iov, message.msg_iovlen)) {
        if (vector.iov_len > SSIZE_MAX) return {-EINVAL, false};
        if (vector.iov_len >= impossible_length && message.msg_iovlen > 1) return {-EFAULT, false};
        total = std::min(total + vector.iov_len, largest_transfer);
        has_null_buffer = has_null_buffer || (vector.iov_base == nullptr && vector.iov_len != 0);
    }
    return {static_cast<ssize_t>(total), has_null_buffer};
}

BOOST_FORCEINLINE Extent extent_of(const msghdr& message) {
    const iovec* first = message.msg_iov;
    const bool plain = message.msg_iovlen == 1 && first != nullptr && first->iov_base != nullptr &&
                       first->iov_len <= largest_transfer;
    return BOOST_LIKELY(plain) ? Extent{static_cast<ssize_t>(first->iov_len), false}
                               : extent_of_many(message);
}

}  // namespace

// Counts a call as blocked on the socket, from its first try to its last.
class Socket::Waiting {
public:
    explicit Waiting(Socket& socket) : socket_(socket) {}
    ~Waiting() {
        if (!counted_) return;
        const guest::Lock lock(socket_.mutex());
        end();
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;

    // Under the lock.
    ssize_t try_once(Attempt attempt) {
        if (!std::exchange(counted_, true)) ++socket_.waiters_;
        const ssize_t result = attempt();
        if (result != -EAGAIN) end();
        return result;
    }

private:
    void end() {
        counted_ = false;
        socket_.end_waiting();
    }

    Socket& socket_;
    bool counted_ = false;
};

bool Socket::is_plain() {
    const guest::Lock lock(mutex());
    for (const Registration& registration : registrations_) {
        if (registration.is_only_ours()) return false;
    }
    return has_kernel_path() && !managed() && !has_waiters();
}

void Socket::end_waiting() {
    if (--waiters_ != 0) return;
    if (close_pending_) finish_close();
    waiters_left();
}

// Handlers run as this returns, when nothing is held any more, so they may leave by a jump.
ssize_t Socket::wait_and_retry(std::uint32_t events, base::Time deadline, Attempt attempt,
                               bool for_program) {
    const guest::Critical critical;
    Waiting waiting(*this);
    reactor::Spinner spinner;
    reactor::Sleeper sleeper(for_program);
    SleeperWatcher watcher;
    // Our own waits may be inside a Critical section already, where no handler can run.
    const bool interruptible =
        guest::this_thread.critical_depth == 1 + (for_program ? guest::this_thread.whole_calls : 0);

    for (bool sleepy = false;;) {
        if (sleepy) {
            sleeper.prepare();
            watcher.start(*this, sleeper);
        }
        reactor::Prospect prospect = reactor::Prospect::none;
        reactor::SharedFutex futex;
        bool by_bell = false;
        base::Time until = deadline;
        pollfd kernel[1 + reactor::Sleeper::spare_entries] = {{-1, static_cast<short>(events), 0}};
        {
            const guest::Lock lock(mutex());
            if (for_program && closed_) return -EBADF;
            if (sleepy && !closed_ && for_program) futex = arm_futex(events);
            if (sleepy && !closed_ && !for_program) arm(events);
            const ssize_t result = waiting.try_once(attempt);
            if (result != -EAGAIN) return result;
            if (for_program && !sleepy) prospect = this->prospect();
            if (sleepy && !closed_ && !will_notify())
                until = std::min(until, base::now() + look_again_time);
            by_bell = sleepy && until == base::never && managed() && awaits_bell(events);
            // It has gone back to the kernel under this call, and nobody follows the socket now.
            if (for_program && !managed() && !kernel_watch_) kernel[0].fd = fd();
        }
        if (interruptible && guest::interrupted()) {
            // What came before the signal counts first, and a FIN may still be in the inbox.
            if (for_program) reactor::pump_inbox();
            const guest::Lock lock(mutex());
            const ssize_t result = for_program && !closed_ ? waiting.try_once(attempt) : -EAGAIN;
            if (result != -EAGAIN) return result;
            return guest::this_thread.deferred_without_restart ? -EINTR : restart;
        }
        if (!sleepy) {
            sleepy = !spinner.again(deadline, prospect);
            continue;
        }
        if (deadline != base::never && base::now() >= deadline) return -EAGAIN;
        if (futex && kernel[0].fd < 0) {
            sleeper.sleep_on(futex, until);
        } else if (by_bell) {
            sleeper.sleep_for_bell();
        } else if (kernel[0].fd < 0) {
            sleeper.sleep(kernel, 0, until, nullptr);
        } else if (KernelVisit visit;
                   visit.begin(*this, events == POLLOUT ? Direction::send : Direction::receive)) {
            // ppoll goes by the number, which another thread may close, so not for ever.
            sleeper.sleep_in_kernel(
                kernel, 1, std::min(until, base::now() + std::chrono::seconds(1)), nullptr);
        }
        // Look before arming again, or the peer's next write would ring for nobody.
        watcher.stop();
        sleeper.return_waker();
        sleepy = false;
    }
}

BOOST_NOINLINE ssize_t Socket::keep_trying(Direction direction, int flags, Attempt attempt) {
    if (BOOST_UNLIKELY(mode_is_shared_.load(std::memory_order_relaxed))) {
        const guest::Lock lock(mutex());
        if (!closed_) read_blocking_mode();
    }
    const base::Duration timeout = timeouts_[static_cast<int>(direction)];
    if ((flags & MSG_DONTWAIT) != 0 || nonblocking_ || timeout == no_waiting) {
        // The service thread would pass on a FIN or a reset too, but maybe not yet.
        const auto watches_kernel = [this] {
            const guest::Lock lock(mutex());
            return static_cast<bool>(kernel_watch_);
        };
        reactor::Spinner::let_kernel_threads_run();
        const bool news =
            reactor::InboxPace::due(base::now()) && watches_kernel() && reactor::pump_inbox();
        return news ? try_once(attempt) : -EAGAIN;
    }

    const base::Time deadline =
        timeout == base::Duration::zero() ? base::never : base::now() + timeout;
    const std::uint32_t events = direction == Direction::send ? POLLOUT : POLLIN;
    const ssize_t result = wait_and_retry(events, deadline, attempt, true);
    // signal(7): a call with a time-out is never restarted.
    return result == restart && deadline != base::never ? -EINTR : result;
}

BOOST_NOINLINE ssize_t Socket::keep_trying_held(Direction direction, int flags, Attempt attempt) {
    const Held held(*this, Held::Counted{});
    guest::Critical::leave();
    return keep_trying(direction, flags, attempt);
}

ssize_t Socket::block(Direction direction, int flags, Attempt attempt,
                      const std::size_t* progress) {
    constexpr std::size_t none = 0;
    const std::size_t& done = progress != nullptr ? *progress : none;
    for (;;) {
        const ssize_t result = block_once(direction, flags, attempt, done);
        if (result != restart) return result;
        if (done != 0) return -EINTR;
    }
}

ssize_t Socket::block_until(base::Time deadline, Attempt attempt) {
    for (;;) {
        const ssize_t result = wait_and_retry(POLLIN | POLLOUT, deadline, attempt, false);
        if (result != restart && result != -EINTR) return result;
    }
}

[[gnu::hot]] ssize_t Socket::send(const msghdr& message, int flags) {
    const auto [total, has_null_buffer] = extent_of(message);
    if (total < 0) return total;
    if (has_null_buffer) return -EFAULT;
    Cursor data(message.msg_iov, total);
    std::size_t done = 0;
    const auto attempt = [&]() -> ssize_t {
        for (;;) {
            const ssize_t count = try_send(data, message, flags, done);
            if (count <= 0 || !is_stream_) return count;
            done += count;
            if (data.empty()) return count;
        }
    };
    const ssize_t result = block_once(Direction::send, flags, attempt, done);
    return done != 0 ? static_cast<ssize_t>(done) : result;
}

ssize_t Socket::receive(msghdr& message, int flags) {
    const auto [total, has_null_buffer] = extent_of(message);
    if (total < 0) return total;
    // These read something other than the stream, and never wait for it.
    const bool aside = (flags & (is_stream_ ? MSG_ERRQUEUE | MSG_OOB : MSG_ERRQUEUE)) != 0;
    if (aside) flags = (flags | MSG_DONTWAIT) & ~MSG_WAITALL;
    const bool faults = has_null_buffer && !(is_stream_ && (flags & MSG_TRUNC) != 0);
    Cursor data(message.msg_iov, total);
    std::size_t done = 0;
    const auto attempt = [&]() -> ssize_t {
        if (faults) return (ready(POLLIN) & POLLIN) != 0 ? -EFAULT : -EAGAIN;
        for (;;) {
            const ssize_t count = try_receive(data, message, flags, done);
            if (count <= 0 || !is_stream_) return count;
            done += count;
            if (data.empty() || (flags & MSG_WAITALL) == 0) return count;
        }
    };
    const ssize_t result = block_once(Direction::receive, flags, attempt, done);
    if (is_stream_ && !aside && (done != 0 || result == 0)) {
        if (message.msg_name != nullptr) message.msg_namelen = 0;
        message.msg_flags = flags & MSG_CMSG_CLOEXEC;
        if (BOOST_UNLIKELY(message.msg_controllen != 0)) fill_control(message);
    }
    return done != 0 ? static_cast<ssize_t>(done) : result;
}

}  // namespace rs
