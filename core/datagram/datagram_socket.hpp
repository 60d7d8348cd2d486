// What the auto and native datagram sockets share: a kernel UDP socket with UD queue pairs beside
// it, read as one queue. How datagrams are framed and peers are found is left to the two.
#pragma once

#include <memory>

#include "core/datagram/inbox.hpp"
#include "core/datagram/ports.hpp"
#include "core/datagram/shared_queue.hpp"
#include "core/socket/socket.hpp"

namespace rs::datagram {

class DatagramSocket : public Socket {
public:
    int bind(int fd, const sockaddr* address, socklen_t length) override;
    int connect(int fd, const sockaddr* address, socklen_t length) override;
    int shutdown(int fd, int how) override;
    int get_option(int fd, int level, int name, void* value, socklen_t* length) override;
    int set_option(int fd, int level, int name, const void* value, socklen_t length) override;
    int ioctl(int fd, unsigned long request, void* argument) override;

    std::uint32_t ready(std::uint32_t wanted) override;
    void arm(std::uint32_t wanted) override;
    // Spinning cannot see the kernel's queue.
    [[nodiscard]] bool worth_spinning() const override { return last_turn_ == Inbox::Turn::lane; }
    bool will_notify() override { return !managed() || watch_kernel() == 0; }
    void attention() override;
    void evict(status::Reason reason) override;
    void await_return(Occasion /*occasion*/) override { await_withdrawal(); }
    void await_withdrawal();
    void process_forking() override;
    void discard_inherited() override { backlog_.close(); }
    // It was made by an earlier program, which has left this file: see SharedQueue::bequeath.
    virtual void inherit(int backlog);

protected:
    // dormant -> active by activate(); active -> withdrawing by withdraw(); withdrawing -> dormant
    // once its peers have had time to hear of it.
    enum class Phase : std::uint8_t { dormant, active, withdrawing };

    static constexpr auto tick_period = std::chrono::milliseconds(250);
    // A peer that takes longer to answer is stopped, or has gone.
    static constexpr auto answer_time = std::chrono::milliseconds(250);
    // How many peers a socket may be looking for at once.
    static constexpr unsigned most_lookups = 16;

    DatagramSocket(int fd, int domain, const config::Policy& policy);

    // What the two kinds supply. All are called under the lock, except tend().

    // Takes the header off `message` and fills in the rest. False if it is not for the program.
    virtual bool admit(ud::Message& message) = 0;
    // The kernel socket's poll bits, with POLLIN only for a datagram of the program's.
    virtual std::uint32_t kernel_state() { return kernel_events() | (keeps_error() ? POLLERR : 0); }
    // One recvmsg that does not wait.
    virtual ssize_t receive_from_kernel(Cursor& data, msghdr& message, int flags,
                                        base::Address& source) = 0;
    // The size of the kernel's next datagram.
    virtual int kernel_queued() = 0;
    // The program has read a datagram from the kernel. `awaited` if a later one was waiting for it.
    // Returns whether that source also sends by UD.
    virtual bool heard(const base::Address& source, bool awaited) = 0;
    // Looks after the peers while active, on the service thread.
    virtual void tend() = 0;
    // Tells the peers to stop using UD, and stops using it towards them.
    virtual void dismiss_peers(status::Reason reason) = 0;
    // Whether a peer has yet to answer that.
    virtual bool awaits_peers() { return false; }
    // Those that have not answered by now are given up.
    virtual void stop_awaiting_peers() {}
    // After a batch of admit() calls.
    virtual void after_admitting() {}
    // The queue pairs are gone, and the phase is dormant.
    virtual void on_dormant() = 0;
    virtual void on_connected() {}

    ssize_t try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) override;
    void keep_error(ssize_t result) override;
    void on_close() override;
    void forget_parent() override;

    // Under the lock, but for open_port().

    // False if memory is short.
    bool activate();
    void withdraw(status::Reason reason);
    // Has tend() run no later than `time`. 0 or -errno.
    int schedule(base::Time time = base::Time::min()) { return lanes_->task.post_at(time); }
    // Moves what has arrived into the inbox.
    void collect();
    // The same after a moment without the lock, on which the service thread would stop answering
    // other sockets' peers.
    void nap();
    Inbox::Turn next_turn(bool kernel_readable);
    [[nodiscard]] Phase phase() const { return phase_; }
    [[nodiscard]] bool has_unread() const { return lanes_ && !lanes_->inbox.empty(); }
    [[nodiscard]] bool keeps_error() const { return error_ != 0; }
    int take_error() { return std::exchange(error_, 0); }
    Inbox& inbox() { return lanes_->inbox; }
    SharedQueue& backlog() { return backlog_; }
    Ports& ports() { return lanes_->ports; }
    // The sizes for one more queue pair.
    ud::Depths next_depths();
    // Makes one, which may take milliseconds. 0 or -errno.
    int open_port(const base::Address& local, ud::Depths depths, base::Ref<ud::QueuePair>& port);

    void read_names();
    [[nodiscard]] int domain() const { return domain_; }
    [[nodiscard]] const base::Address& bound() const { return bound_; }
    [[nodiscard]] const base::Address& connected() const { return connected_; }
    // Where `message` is going. Empty if the kernel might not agree.
    [[nodiscard]] base::Address destination(const msghdr& message) const;
    // Whether nothing but the kernel's path is asked for by `message`, `flags` or the socket.
    bool suits_ud(const msghdr& message, int flags);
    // One recvmsg with `message`'s control buffer, which also gives the source as an Address.
    ssize_t call_recvmsg(iovec* vectors, std::size_t count, msghdr& message, int flags,
                         base::Address& source);
    // Copies a datagram out as recvmsg does.
    static ssize_t copy_out(ud::Bytes payload, Cursor& data, msghdr& message, int flags);
    // The same, with its source and no ancillary data.
    ssize_t deliver(const base::Address& source, ud::Bytes payload, Cursor& data, msghdr& message,
                    int flags) const;
    void count_malformed() { status()->dropped.add(1); }
    // Reports UD for the directions that use it, and `reason` if neither does.
    void report_paths(bool sends, bool receives, status::Reason reason);

private:
    // Made when first needed, and kept until the socket is destroyed.
    struct Lanes {
        explicit Lanes(DatagramSocket& socket) : task(socket, [&socket] { socket.on_task(); }) {}

        reactor::Task task;
        Ports ports;
        Inbox inbox;
        base::Time withdrawn_at{};
        bool holding = false;
    };

    void keep_promise();
    void note_kernel_capacity();
    int next_size();
    ssize_t receive_from_lane(Cursor& data, msghdr& message, int flags);
    ssize_t take_from_kernel(Cursor& data, msghdr& message, int flags);
    void on_task();
    void discard_unread();
    std::uint32_t* rdma_option(int name);
    // backlog.cpp
    void leave_backlog();
    bool backlog_has_turn();
    std::optional<ssize_t> receive_from_backlog(Cursor& data, msghdr& message, int flags);

    int domain_;
    int error_ = 0;  // the socket's, if one of our own calls took it
    Phase phase_ = Phase::dormant;
    Inbox::Turn last_turn_ = Inbox::Turn::nobody;
    bool send_shut_ = false;
    bool receive_size_given_ = false;
    base::Address bound_;
    base::Address connected_;
    ud::Depths most_;  // the SOL_RDMA options
    std::unique_ptr<Lanes> lanes_;
    SharedQueue backlog_;  // older than anything in the inbox
};

}  // namespace rs::datagram
