// The base of every socket that a rule matches.
//
// An unmanaged socket is the kernel's: hooks call libc and report the traffic. A managed one gets
// its data and readiness from the try_ methods and ready(), which never wait. Blocking, time-outs,
// signals, MSG_WAITALL, MSG_DONTWAIT and iovec checks are written once, here.
//
// Lock order: epoll set, socket, then whatever lanes and devices have.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "config/settings.hpp"
#include "core/base/clock.hpp"
#include "core/base/list.hpp"
#include "core/reactor/spinner.hpp"
#include "core/socket/cursor.hpp"
#include "core/socket/description.hpp"
#include "core/socket/lane.hpp"
#include "core/socket/occasion.hpp"
#include "core/status/status.hpp"

namespace rs {

enum class Direction : std::uint8_t { send, receive };

// The flags of a send or receive that a lane honours, or that TCP ignores.
inline constexpr int ordinary_flags = MSG_PEEK | MSG_DONTROUTE | MSG_CTRUNC | MSG_TRUNC |
                                      MSG_DONTWAIT | MSG_EOR | MSG_WAITALL | MSG_CONFIRM |
                                      MSG_NOSIGNAL | MSG_MORE | MSG_WAITFORONE | MSG_CMSG_CLOEXEC;

// Someone to wake when a socket changes: a waiting thread, or an epoll registration.
class Watcher : public base::ListNode<Watcher> {
public:
    // Called under the socket's innermost lock, so it must take no lock but a leaf.
    virtual void wake() = 0;

protected:
    ~Watcher() = default;
};

// A socket's place in an epoll set. Called under the socket's lock.
class Registration : public base::ListNode<Registration> {
public:
    // The socket has become managed or unmanaged, or kernel_misses_nothing() has come true.
    virtual void mode_changed() = 0;
    // Whether the kernel still reports for it, which would miss a lane's bytes.
    [[nodiscard]] virtual bool in_kernel() const = 0;
    // Whether the program has made it, and the kernel does not know of it.
    [[nodiscard]] virtual bool is_only_ours() const = 0;
    // Whether it will stay there, because others can see the set.
    [[nodiscard]] virtual bool stuck() const = 0;
    // Takes out of the kernel the copy, if any, of a registration that we answer for.
    virtual void remove_mirror() = 0;
    // The socket is closing. Unlinks itself.
    virtual void socket_closed() = 0;

protected:
    ~Registration() = default;
};

class Socket;

struct Accepted {
    int fd;                    // or -errno
    base::Ref<Socket> socket;  // may be empty: the descriptor is then a plain one
};

// A reference to a callable that returns a count or -errno.
class Attempt {
public:
    template <typename F>
    Attempt(const F& function)
        : function_(&function),
          call_([](const void* f) -> ssize_t { return (*static_cast<const F*>(f))(); }) {}
    ssize_t operator()() const { return call_(function_); }

private:
    const void* function_;
    ssize_t (*call_)(const void*);
};

class Socket : public Description, public Listener {
public:
    class Held;

    // The program's calls, made with no lock held. `fd` is the descriptor that it passed. Each
    // returns -errno on failure, and by default asks the kernel. Overrides of set_option and
    // ioctl must pass on what they do not handle: the base keeps track of time-outs and FIONBIO.
    virtual int bind(int fd, const sockaddr* address, socklen_t length);
    virtual int listen(int fd, int backlog);
    virtual int connect(int fd, const sockaddr* address, socklen_t length);
    virtual Accepted accept(int fd, sockaddr* address, socklen_t* length, int flags);
    virtual int shutdown(int fd, int how);
    virtual int local_name(int fd, sockaddr* address, socklen_t* length);
    virtual int peer_name(int fd, sockaddr* address, socklen_t* length);
    virtual int get_option(int fd, int level, int name, void* value, socklen_t* length);
    virtual int set_option(int fd, int level, int name, const void* value, socklen_t length);
    virtual int ioctl(int fd, unsigned long request, void* argument);
    // After the kernel has accepted F_SETFL.
    virtual void status_flags_changed(int flags);

    // Before a send or receive with these flags and ancillary data, on any path, with no lock held.
    // Only called if `review_every_call` is set, or for flags that are not `ordinary_flags`, or a
    // send with ancillary data. Returns 0, or -errno to fail.
    virtual int review_call(Direction /*direction*/, int /*flags*/, bool /*ancillary*/) {
        return 0;
    }
    // Before the program waits for it with poll, select or epoll_ctl, if `review_every_call` is
    // set.
    virtual void review_wait() {}
    // Before a call that could move megabytes while unmanaged, with no lock held. If true it is
    // made as a managed one, or in pieces, so that the socket can be promoted in the middle.
    virtual bool takes_long_call(std::size_t /*length*/) { return false; }
    // After a send or receive that the kernel carried while unmanaged, with no lock held. `peer` is
    // the address that the call named or returned, if any.
    virtual void count_traffic(Direction /*direction*/, std::size_t /*bytes*/,
                               const sockaddr* /*peer*/, socklen_t /*length*/) {}

    // Waits until what the caller began has taken full effect, whatever other threads have begun
    // since. With no lock held.
    virtual void await_return(Occasion /*occasion*/) {}
    // The process is exiting, and will not close it. await_return() follows.
    virtual void process_exiting();
    // It is about to fork, while this is managed.
    virtual void process_forking() {}
    // It is about to start a program. Unless that inherits it, this may not have been adopted.
    virtual void process_spawning() {}
    // It is about to exec, which closes this unless it fails. await_return() follows.
    virtual void process_execing() { evict(status::Reason::requested); }
    virtual void exec_failed() {}
    // Under the lock: a receive has failed, and the program is to hear of it in its next call.
    virtual void keep_error(ssize_t /*result*/) {}

    // Managed data calls. They give `restart` if a handler with SA_RESTART has run before they
    // moved anything. As in the kernel, the call then begins again, with its descriptor.
    static constexpr int restart = -512;
    ssize_t send(const msghdr& message, int flags);
    ssize_t receive(msghdr& message, int flags);
    // A short cut for sendfile, which never waits or fails. Returns how much it took.
    virtual std::size_t send_cached(const FileRange& /*range*/) { return 0; }
    // For splice, on a non-blocking socket: takes from the pipe what it can send, up to the size of
    // `scratch`. `done` is as for try_send. -EOPNOTSUPP leaves the call to the kernel.
    virtual ssize_t send_from_pipe(int /*pipe*/, std::span<std::byte> /*scratch*/,
                                   std::size_t /*done*/) {
        return -EOPNOTSUPP;
    }

    // Under the lock: the poll bits, all of them, that the kernel would report. It makes progress,
    // and should make no system call while busy. `wanted` says which ones the caller needs.
    virtual std::uint32_t ready(std::uint32_t wanted) = 0;
    // Under the lock, after ready() or for bytes that the kernel has: see Lane::arrival.
    virtual std::optional<base::Time> arrival(base::Time /*time*/) { return {}; }
    // Under the lock: see Lane::polled_line.
    [[nodiscard]] virtual const void* polled_line() const { return nullptr; }
    // Under the lock: see Lane::arm. Sockets that always notify need not override it.
    virtual void arm(std::uint32_t /*wanted*/) {}
    // The same two as a Lane's. They succeed only if no other news is likely.
    virtual bool arm_bell(std::uint32_t wanted, reactor::BellSet& /*bells*/) {
        arm(wanted);
        return false;
    }
    virtual reactor::SharedFutex arm_futex(std::uint32_t wanted) {
        arm(wanted);
        return {};
    }
    // Under the lock, before a sleep. If false, the sleeper must look again in `look_again_time`.
    virtual bool will_notify() { return true; }
    static constexpr base::Duration look_again_time = std::chrono::milliseconds(2);
    [[nodiscard]] virtual bool worth_spinning() const { return true; }
    [[nodiscard]] virtual reactor::Prospect prospect() const {
        return worth_spinning() ? reactor::Prospect::other_cpu : reactor::Prospect::none;
    }
    // Under the lock: whether `wanted` will most likely come with a doorbell or a completion.
    [[nodiscard]] virtual bool awaits_bell(std::uint32_t /*wanted*/) const { return false; }

    // Every change that the kernel would wake a waiter for must reach notify(), armed or not, at
    // the latest inside the next ready(): edge-triggered epoll depends on it.
    void notify(std::uint32_t events) final;
    void wake() final;
    void attention() override { wake(); }

    [[nodiscard]] bool managed() const { return managed_.load(); }
    [[nodiscard]] virtual bool needs_service() { return managed(); }
    // Whether the kernel socket answers every call as this would, and none is blocked here.
    [[nodiscard]] virtual bool is_plain();
    [[nodiscard]] bool reviews_every_call() const { return review_every_call_; }
    [[nodiscard]] const config::Policy& policy() const {
        return *policy_.load(std::memory_order_relaxed);
    }
    // Whether the kernel socket can take over at any time, as it can under `auto`.
    [[nodiscard]] virtual bool has_kernel_path() const { return !policy().is_native(); }
    // Under the lock: whether it is a TCP socket that does not listen.
    [[nodiscard]] virtual bool is_connection() const { return false; }
    // Under the lock, while managed: whether the kernel socket is ready whenever this is.
    [[nodiscard]] virtual bool kernel_misses_nothing() const { return false; }
    [[nodiscard]] bool is_stream() const { return is_stream_; }
    [[nodiscard]] bool nonblocking() const { return nonblocking_; }

    // For core/process.
    // False if it is managed. Otherwise the caller may use the kernel until leave_kernel().
    bool enter_kernel(Direction direction) {
        if (managed_.load(std::memory_order_relaxed)) return false;
        // Pairs with set_managed() and kernel_in_use(): one side or the other sees the race.
        kernel_calls_[static_cast<int>(direction)].fetch_add(1);
        if (!managed()) return true;
        leave_kernel(direction);
        return false;
    }
    void leave_kernel(Direction direction);
    void add_kernel_bytes(std::size_t bytes) {
        status::Status::count_kernel_bytes(
            kernel_bytes_.fetch_add(bytes, std::memory_order_relaxed), bytes);
    }
    void add_watcher(Watcher& watcher);
    void remove_watcher(Watcher& watcher);
    // Grows with each notify() that concerns `wanted`.
    [[nodiscard]] std::uint32_t edges(std::uint32_t wanted) const;
    // Under the lock.
    base::List<Registration, Registration>& registrations() { return registrations_; }
    // Has the kernel report what is ready to the registrations that it has.
    virtual void renew_edges() {}
    void registrations_changed() { kernel_users_left(); }
    void switch_descriptor(int other) final;
    void close() final;
    // At exit: adds it to the totals that --stats prints.
    void retire_status();

    // For the socket and its parts, under the lock.
    // Whether a thread, or for `receive` an epoll set, is still in the kernel from before
    // set_managed(true), and would miss or overtake a lane's bytes.
    [[nodiscard]] bool kernel_in_use(Direction direction);
    // The kernel socket's poll bits. Cached until its next event, or kernel_changed(): call that
    // after any I/O on it.
    std::uint32_t kernel_events();
    void kernel_changed();

    // Records the paths and the reason, publishes them, and logs a change.
    void report(status::Path send_path, status::Path receive_path, status::Reason reason);
    status::Status& status() { return status_; }
    [[nodiscard]] std::uint64_t kernel_bytes() const { return kernel_bytes_; }
    // Puts `other` in the place of each of the program's descriptors, and stops watching.
    void replace_kernel_socket(int other);

protected:
    // `policy` lives as long as the process.
    Socket(int fd, bool is_stream, const config::Policy& policy);
    ~Socket() override;

    // Under the lock. They return a count and advance `data` by it, or -EAGAIN, or another error.
    // A stream returns 0 for EOF, and raises SIGPIPE itself (raise_sigpipe). With MSG_PEEK it
    // starts `done` bytes in; and if `done` is not 0 it returns 0 in place of an error, which it
    // keeps. A datagram socket fills in the message's name, control length and flags, and may
    // return more than fitted under MSG_TRUNC.
    virtual ssize_t try_send(Cursor& data, const msghdr& message, int flags, std::size_t done) = 0;
    virtual ssize_t try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) = 0;
    // With no lock held, after a stream's receive that has room for ancillary data.
    virtual void fill_control(msghdr& message) { message.msg_controllen = 0; }

    // Under the lock, once the last descriptor is closing and no call is left in block(). fd() is
    // open until it returns. Not called in a forked child that never used the socket.
    virtual void on_close() = 0;
    // Earlier, while managed and with no lock held, so it may wait.
    virtual void before_close() {}
    // Under the lock, while managed: a call or registration that was in the kernel has left it.
    virtual void kernel_users_left() {}
    // With no lock held, on the thread that pumps the inbox: the watched kernel socket had an
    // event. By default it passes the edge on.
    virtual void on_kernel_event(std::uint32_t events) { notify(events); }
    // Under the lock: the last call in block() has left.
    virtual void waiters_left() {}
    // Overrides call this one too. It leaves the socket unmanaged.
    void forget_parent() override;

    // Repeats `attempt`, under the lock, while it gives -EAGAIN, waiting for `direction` between
    // tries. Honours O_NONBLOCK, MSG_DONTWAIT in `flags`, SO_SNDTIMEO or SO_RCVTIMEO, signals and
    // cancellation. With `progress`, a signal never restarts it once *progress is non-zero.
    ssize_t block(Direction direction, int flags, Attempt attempt,
                  const std::size_t* progress = nullptr);
    // The same for our own waits, which go on until `deadline` (then -EAGAIN) whatever the program
    // has set. Woken by any notify() or wake().
    ssize_t block_until(base::Time deadline, Attempt attempt);

    // The rest is called under the lock.

    // Switches between the two modes, and moves epoll registrations to match.
    void set_managed(bool managed);
    // Until it next becomes managed, another process may change its blocking mode and time-outs.
    void share_blocking_mode() { mode_is_shared_ = true; }
    // For a socket that nobody else knows yet.
    void inherit_timeouts(const Socket& listener) {
        std::ranges::copy(listener.timeouts_, timeouts_);
    }
    void set_policy(const config::Policy& policy) { policy_ = &policy; }
    void set_review_every_call(bool review) { review_every_call_ = review; }
    // Whether it is in an epoll set that can never report a lane's bytes.
    [[nodiscard]] bool registration_stuck();
    [[nodiscard]] bool has_waiters() const { return waiters_ != 0; }
    [[nodiscard]] bool has_registrations() const { return !registrations_.empty(); }
    [[nodiscard]] bool closed() const { return closed_; }

    // A managed socket whose kernel socket matters must watch it: nobody else does. 0 or -errno.
    int watch_kernel();
    void unwatch_kernel();

private:
    class KernelWatch;
    class Waiting;

    template <typename F>
    BOOST_FORCEINLINE ssize_t try_once(const F& attempt) {
        const guest::Lock lock(mutex());
        return closed_ ? -EBADF : attempt();
    }
    // As block(), but it may give `restart`.
    template <typename F>
    BOOST_FORCEINLINE ssize_t block_once(Direction direction, int flags, const F& attempt,
                                         const std::size_t& done) {
        const ssize_t result = try_once([&] {
            const ssize_t first = attempt();
            // A close must not cut it short before it waits, nor a handler jump out meanwhile.
            if (BOOST_UNLIKELY(first == -EAGAIN) && done != 0) {
                ++waiters_;
                guest::Critical::enter();
            }
            return first;
        });
        if (BOOST_LIKELY(result != -EAGAIN)) return result;
        return done != 0 ? keep_trying_held(direction, flags, attempt)
                         : keep_trying(direction, flags, attempt);
    }
    ssize_t keep_trying_held(Direction direction, int flags, Attempt attempt);
    ssize_t keep_trying(Direction direction, int flags, Attempt attempt);
    ssize_t wait_and_retry(std::uint32_t events, base::Time deadline, Attempt attempt,
                           bool for_program);
    void end_waiting();
    void finish_close();
    void read_blocking_mode();
    int hold_open();
    void follow_descriptor();
    int get_info(void* value, socklen_t* length);

    std::atomic<const config::Policy*> policy_;
    std::atomic<bool> managed_{false};
    std::atomic<bool> review_every_call_{false};
    std::atomic<bool> nonblocking_{false};
    bool is_stream_;
    bool closed_ = false;
    bool close_pending_ = false;
    std::atomic<bool> mode_is_shared_{false};
    unsigned waiters_ = 0;
    std::atomic<std::uint32_t> kernel_calls_[2]{};
    std::atomic<std::uint32_t> edges_[2]{};
    std::atomic<std::uint64_t> kernel_bytes_{0};
    // A negative time-out. The kernel shows it as none.
    static constexpr base::Duration no_waiting{-1};
    base::Duration timeouts_[2]{};  // zero means none

    guest::Mutex watchers_mutex_;  // a leaf
    std::atomic<unsigned> watcher_count_{0};
    base::List<Watcher, Watcher> watchers_;
    base::List<Registration, Registration> registrations_;
    base::Ref<KernelWatch> kernel_watch_;
    status::Status status_;
};

// Longer than any address space, as a failed read's result is. read, write and lists of buffers
// refuse that with EFAULT, where send and recv only cut it short.
inline constexpr std::size_t impossible_length = 1ULL << 56;

// Raises SIGPIPE on this thread unless `flags` has MSG_NOSIGNAL. Returns -EPIPE.
int raise_sigpipe(int flags);

}  // namespace rs
