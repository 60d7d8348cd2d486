#pragma once

#include <optional>

#include "core/socket/socket.hpp"
#include "core/stream/syn.hpp"
#include "core/stream/tcp.hpp"

namespace rs::stream {

// A stream's kernel socket, as the program would have found it had there been no lane. Call under
// the socket's lock.
class Carrier {
public:
    explicit Carrier(Socket& socket) : socket_(socket) {}

    [[nodiscard]] Socket& socket() const { return socket_; }
    [[nodiscard]] int fd() const { return socket_.fd(); }
    void set_client() { is_client_ = true; }
    [[nodiscard]] bool is_client() const { return is_client_; }

    // The kernel's own poll bits, cached until its next event or changed().
    [[nodiscard]] std::uint32_t kernel_events() const { return socket_.kernel_events(); }
    void changed() const { socket_.kernel_changed(); }
    [[nodiscard]] bool dead() const { return (kernel_events() & tcp::dead) != 0; }

    [[nodiscard]] Syn& syn() { return syn_; }
    [[nodiscard]] Endpoints endpoints() const;
    // Where the connection was meant to go. Empty unless netfilter tracks it, and so may change it.
    [[nodiscard]] base::Address original_destination(int family) const;
    [[nodiscard]] tcp::Written written() const;
    [[nodiscard]] std::uint64_t acknowledged() const { return tcp::acknowledged(fd(), is_client_); }
    // Why the socket, as it stands, cannot move to a lane, or Reason::none.
    [[nodiscard]] status::Reason obstacle() const;
    // False if bytes that we have seen pass are missing from the kernel's counters.
    [[nodiscard]] bool counts_agree() const;
    // How much a resend can count on TCP to take at once. With `stretched`, that includes what
    // resend() can borrow, unless the program has asked for a small buffer.
    [[nodiscard]] std::size_t room(bool stretched) const;
    // Whether a resend of that many bytes is likely to borrow.
    [[nodiscard]] bool needs_extra_room(std::size_t count) const;
    // Sends what TCP will take at once, and returns how much that was. An error is kept.
    std::size_t resend(Cursor data, const msghdr& ancillary);

    // The program's calls. They never wait. `done` is as for Socket::try_send.
    std::uint32_t events() const;
    ssize_t send(Cursor& data, const msghdr& message, int flags, std::size_t done);
    ssize_t receive(Cursor& data, int flags, std::size_t done);
    // Short cuts for a sole holder. The first is for fewer bytes than are known to be waiting,
    // which changes no poll bit. The second returns 0 for whatever it cannot do at once; an error
    // is kept.
    ssize_t receive_part(Cursor& data, int flags);
    std::size_t send_file(const FileRange& range);
    // For a non-blocking socket that does not differ.
    ssize_t send_from_pipe(int pipe, std::size_t length);
    int shutdown(int how);
    // A failure that the program is not told of now, for its next call. Any other than a dead
    // connection's is a shortage.
    void keep_error(long result);
    // The same for a reset that another holder has met or made.
    void show_reset() {
        error_ = ECONNRESET;
        ending_ = Ending::real;
    }
    // For SO_ERROR. Empty if the kernel is to answer.
    std::optional<int> take_error();

    // Whether those differ from the kernel's answers, so that the socket must stay managed.
    [[nodiscard]] bool differs() const { return error_ != 0 || hung_up(); }
    [[nodiscard]] bool keeps_error() const { return error_ != 0 && error_ != EPIPE; }
    // The peer has died, and the reset that its zero linger sent stands for a FIN.
    void hang_up();
    [[nodiscard]] bool hung_up() const { return ending_ != Ending::real; }
    [[nodiscard]] bool has_sent_fin() const { return sent_fin_; }
    void note_fin();  // any holder's
    // Whether the next write to such a peer would seem to succeed.
    [[nodiscard]] bool takes_last_write() const { return ending_ == Ending::hung_up; }
    // Once all of such a peer's bytes have been read: other holders get an EOF too.
    void clear_reset() const;
    // Makes the kernel report an error that we have kept, for holders that do not ask us.
    void hand_back_error();
    // From now on the kernel answers.
    void forget() {
        error_ = 0;
        ending_ = Ending::real;
    }
    void reset();

private:
    enum class Ending : std::uint8_t {
        real,
        hung_up,
        shut_down,  // both ways
        broken,     // a write has met the closed peer
    };

    Socket& socket_;
    Syn syn_;
    std::uint8_t error_ = 0;  // taken from the kernel by a send of ours, and not yet reported
    Ending ending_ = Ending::real;
    bool is_client_ = false;
    bool sent_fin_ = false;
};

// The zero linger that makes a sender's death a reset while its lane may hold bytes.
class ZeroLinger {
public:
    explicit ZeroLinger(::linger programs) : programs_(programs) {}

    [[nodiscard]] ::linger programs() const { return programs_; }
    [[nodiscard]] bool held() const { return held_; }
    // Whether the program has asked for a reset itself.
    [[nodiscard]] bool is_programs() const {
        return programs_.l_onoff != 0 && programs_.l_linger == 0;
    }
    void set_programs(int fd, ::linger value);
    void hold(int fd);
    void release(int fd);
    // Another holder of the socket has done that.
    void assume(bool held) { held_ = held; }

private:
    ::linger programs_;
    bool held_ = false;
};

}  // namespace rs::stream
