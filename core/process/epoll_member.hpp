#pragma once

#include <sys/epoll.h>

#include "core/socket/socket.hpp"

namespace rs::process {

class EpollSet;

struct InSet;
struct InQueue;

// One of our sockets in one epoll set. While the socket is managed, the registration is taken out
// of the kernel and answered here. Its fields are guarded by the socket's lock.
//
// A member that we answer for is hot, on its set's queue and looked at in every wait; or cold, with
// its socket armed to queue it again.
//
// Until the set's first wait, and when it has had none for a while, the kernel keeps a mirror of
// the registration. So a program that waits by inline system calls hears of the bytes that a pause
// moves to TCP.
class EpollMember final : public base::RefCounted,
                          public Registration,
                          public Watcher,
                          public base::ListNode<InSet>,
                          public base::ListNode<InQueue> {
public:
    EpollMember(EpollSet& set, Socket& socket, int fd);
    ~EpollMember() override;

    // epoll_ctl. Returns 0 or -errno.
    static int control(EpollSet& set, int operation, Socket& socket, int fd,
                       const epoll_event& event);
    static bool registered_as(Socket& socket, int fd);

    struct Look {
        bool reports = false;
        bool stays_hot = false;
        reactor::Prospect prospect = reactor::Prospect::none;
        bool must_look_again = false;
    };
    // For the set, on a member that it has taken off the queue. With `event` null, what is ready
    // stays pending.
    enum class Cooling : std::uint8_t { never, if_idle, always };
    Look look(epoll_event* event, base::Time time, Cooling cooling);
    // For the set, after a look: since when the kernel would have had it on its ready list.
    [[nodiscard]] base::Time ready_since() const { return ready_since_; }
    // For the set, ahead of a look.
    void prefetch() const { __builtin_prefetch(polled_line_); }
    // Adds or removes its mirror, as the set wants.
    void update_mirror();
    // These three take the socket's lock. The first is for a set that has become hidden.
    void review();
    // Before an exec, and after one that has failed.
    void mirror_for_next_program(bool wanted);
    // Leaves the set.
    void detach();
    // In a forked child, on the parent's object: brings over what the kernel's set does not know.
    void inherit(bool owner_has_died);
    [[nodiscard]] std::uint64_t data() const { return event_.data.u64; }
    [[nodiscard]] bool is_connection() const { return is_connection_; }
    Socket& socket() { return *socket_; }

    void wake() override;
    void mode_changed() override;
    [[nodiscard]] bool is_only_ours() const override {
        return state_ == State::ours || state_ == State::parked;
    }
    [[nodiscard]] bool in_kernel() const override {
        return state_ == State::kernel && (event_.events & (EPOLLIN | EPOLLRDNORM)) != 0;
    }
    [[nodiscard]] bool stuck() const override;
    void remove_mirror() override;
    void socket_closed() override;

    bool is_incoming = false;  // the set's, under its queue lock

private:
    enum class State : std::uint8_t {
        absent,   // not registered
        kernel,   // registered with the kernel
        ours,     // taken over
        deleted,  // taken over, then deleted; kept because programs add it again at once
        parked,   // a one-shot that fired while ours; the kernel cannot be given it disarmed
    };

    static EpollMember* find(Socket& socket, const EpollSet* set, int fd);
    BOOST_FORCEINLINE static EpollMember* find_or_make(Socket& socket, EpollSet& set, int fd);
    BOOST_FORCEINLINE int apply(int operation, const epoll_event& event);
    int check(int operation, const epoll_event& event) const;
    BOOST_FORCEINLINE int apply_in_kernel(int operation, const epoll_event& event);
    int tell_kernel(int operation, epoll_event event) const;
    bool hold();
    void take_over();
    [[nodiscard]] bool needs_mirror() const;
    void add_mirror();
    [[nodiscard]] bool is_ours_to_answer() const;
    bool take_over_if_fired();
    void give_back();
    // Whether a process related by fork may have both the set and the socket.
    [[nodiscard]] bool is_shared() const;
    void leave_to_relatives();
    int apply_parked(int operation, const epoll_event& event);
    [[nodiscard]] bool stranded() const { return state_ == State::ours && !is_ours_to_answer(); }
    void become(State state);
    void report_afresh();
    std::uint32_t pending_events();

    base::Ref<EpollSet> set_;
    base::Ref<Socket> socket_;
    epoll_event event_{};
    int fd_;
    std::uint32_t seen_edges_ = 0;
    State state_ = State::absent;
    const bool is_connection_;
    bool fresh_ = false;     // report whatever is ready, edge or not
    bool disarmed_ = false;  // a one-shot that has fired
    bool cold_ = false;      // on the socket's list of watchers
    bool mirrored_ = false;
    bool refused_ = false;  // by the set, at the last hold()
    bool has_asked_place_ = false;
    bool hot_alone_ = false;  // at the last look
    std::uint8_t idle_looks_ = 0;
    std::atomic<bool> queued_{false};
    base::Time last_active_{};
    // Guarded by the set's lock.
    base::Time ready_since_ = base::never;
    base::Time keeps_place_ = base::never;
    const void* polled_line_ = nullptr;
};

}  // namespace rs::process
