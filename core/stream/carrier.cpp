#include "core/stream/carrier.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"

namespace rs::stream {

Endpoints Carrier::endpoints() const {
    struct stat status {};
    sys::call(SYS_fstat, fd(), &status);
    Endpoints endpoints{base::Address::local_of(fd()), base::Address::peer_of(fd()), is_client_,
                        socket_.policy(), status.st_ino};
    endpoints.fd = fd();
    endpoints.syn = syn_.stamp(fd());
    if (!is_client_) endpoints.dialled = original_destination(endpoints.local.family());
    if (!endpoints.dialled) endpoints.dialled = is_client_ ? endpoints.peer : endpoints.local;
    return endpoints;
}

base::Address Carrier::original_destination(int family) const {
    sockaddr_in6 address{};
    sys::get_option(fd(), family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6, tcp::original_destination,
                    address);
    return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

tcp::Written Carrier::written() const {
    tcp::Written written = tcp::written(fd(), is_client_);
    if (sent_fin_) --written.total;
    return written;
}

status::Reason Carrier::obstacle() const {
    const status::Reason reason = tcp::obstacle(fd());
    return reason != status::Reason::none || counts_agree() ? reason
                                                            : status::Reason::uncounted_bytes;
}

// Ours first: it follows the kernel's, and leaves out other holders' bytes.
bool Carrier::counts_agree() const {
    const std::uint64_t ours = socket_.kernel_bytes();
    return tcp::carried(fd(), is_client_) >= ours;
}

std::size_t Carrier::room(bool stretched) const {
    const std::size_t buffer = tcp::buffer_size(fd(), SO_SNDBUF);
    // The buffer also pays for the kernel's own records, which are dear if segments are small.
    std::size_t room = buffer / 2;
    // Programs with a small buffer count on the peer's too, and a resend can borrow that much.
    const std::size_t window = std::min(tcp::peer_window(fd()), tuning::usual_receive_buffer);
    room = std::max(room, std::min(room + window, tcp::largest_send_buffer() / 2));
    if (stretched && buffer >= tuning::least_tuned_send_buffer)
        room = std::max(room, tcp::largest_send_buffer() / 4 * 3);
    const std::size_t low_water = tcp::unsent_low_water(fd());
    return low_water == 0 ? room : std::min(room, std::max(low_water, tuning::largest_segment));
}

bool Carrier::needs_extra_room(std::size_t count) const {
    return count > tcp::buffer_size(fd(), SO_SNDBUF) / 2 || tcp::unsent_low_water(fd()) != 0;
}

std::size_t Carrier::resend(Cursor data, const msghdr& ancillary) {
    const std::size_t length = data.remaining();
    ssize_t result = tcp::send(fd(), data, ancillary, MSG_NOSIGNAL);
    if (result == -EAGAIN || (result >= 0 && !data.empty())) {
        const tcp::ExtraRoom extra(fd());
        result = tcp::send(fd(), data, ancillary, MSG_NOSIGNAL);
    }
    // EINVAL: the turn has passed to another holder.
    keep_error(result == -EINVAL ? 0 : result);
    return length - data.remaining();
}

void Carrier::keep_error(long result) {
    changed();
    if (result < 0 && result != -EAGAIN && dead()) error_ = static_cast<std::uint8_t>(-result);
}

[[gnu::hot]] std::uint32_t Carrier::events() const {
    constexpr std::uint32_t after_fin = POLLIN | POLLRDNORM | POLLOUT | POLLWRNORM | POLLRDHUP;
    if (BOOST_LIKELY(!differs())) return kernel_events();
    const std::uint32_t error = error_ != 0 ? POLLERR : 0;
    if (ending_ == Ending::real) return kernel_events() | error;
    return after_fin | error | (ending_ != Ending::hung_up ? POLLHUP : 0);
}

[[gnu::hot]] ssize_t Carrier::send(Cursor& data, const msghdr& message, int flags,
                                   std::size_t done) {
    changed();
    // The error belongs to the next call.
    if (done != 0 && (events() & tcp::dead) != 0) return 0;
    if (ending_ == Ending::hung_up) {
        const std::size_t count = std::min(data.remaining(), tuning::largest_segment);
        data.advance(count);
        if (count != 0) {
            ending_ = Ending::broken;
            error_ = EPIPE;
            socket_.notify(POLLIN | POLLOUT | POLLERR | POLLHUP);
        }
        return static_cast<ssize_t>(count);
    }
    if (differs()) {
        const int error = std::exchange(error_, 0);
        return error == EPIPE || hung_up() ? raise_sigpipe(flags) : -error;
    }
    const ssize_t result = done != 0 ? tcp::send(fd(), data, {}, flags | MSG_NOSIGNAL)
                                     : tcp::send(fd(), data, message, flags);
    changed();
    if (result > 0) socket_.add_kernel_bytes(result);
    return result;
}

ssize_t Carrier::receive(Cursor& data, int flags, std::size_t done) {
    changed();
    const bool peeks = (flags & MSG_PEEK) != 0;
    // EPIPE follows the peer's FIN, and a reader gets the EOF instead.
    const bool failed = keeps_error();
    if ((done != 0 || failed || hung_up()) && tcp::unread(fd()) <= (peeks ? done : 0)) {
        if (done == 0) return failed ? -std::exchange(error_, 0) : 0;
        // The error belongs to the next call.
        return (events() & (tcp::ended | POLLPRI)) != 0 ? 0 : -EAGAIN;
    }
    if (peeks) return tcp::peek(fd(), data, flags, done);
    const ssize_t result = tcp::receive(fd(), data, flags);
    if (result > 0) socket_.add_kernel_bytes(result);
    return result;
}

ssize_t Carrier::receive_part(Cursor& data, int flags) {
    const ssize_t result = tcp::receive(fd(), data, flags);
    if (result > 0) socket_.add_kernel_bytes(result);
    if (!data.empty()) changed();
    return result;
}

std::size_t Carrier::send_file(const FileRange& range) {
    if (!socket_.nonblocking() || socket_.may_have_other_holders() || differs() || dead()) return 0;
    // Files are read from the front, so if the last byte is cached, no disk is likely to hold the
    // lock.
    const iovec last{range.scratch.data(), 1};
    off_t position = range.position;
    if (sys::call(SYS_preadv2, range.file, &last, 1, position + range.length - 1, 0, RWF_NOWAIT) !=
        1)
        return 0;
    const long result = sys::call(SYS_sendfile, fd(), range.file, &position, range.length);
    keep_error(result);
    if (result > 0) socket_.add_kernel_bytes(result);
    return std::max(result, 0L);
}

ssize_t Carrier::send_from_pipe(int pipe, std::size_t length) {
    const long result = sys::call(SYS_splice, pipe, 0, fd(), 0, length, SPLICE_F_NONBLOCK);
    changed();
    if (result > 0) socket_.add_kernel_bytes(result);
    return result;
}

int Carrier::shutdown(int how) {
    changed();
    const int result = ending_ == Ending::hung_up ? 0 : sys::call_int(SYS_shutdown, fd(), how);
    if (result == 0 && how != SHUT_RD) note_fin();
    return result;
}

void Carrier::note_fin() {
    sent_fin_ = true;
    if (hung_up()) ending_ = Ending::shut_down;
}

std::optional<int> Carrier::take_error() {
    return differs() ? std::optional<int>(std::exchange(error_, 0)) : std::nullopt;
}

void Carrier::hang_up() {
    error_ = 0;
    ending_ = sent_fin_ ? Ending::shut_down : Ending::hung_up;
}

void Carrier::clear_reset() const {
    int error = 0;
    if (hung_up()) sys::get_option(fd(), SOL_SOCKET, SO_ERROR, error);
}

void Carrier::hand_back_error() {
    // EPIPE is a reset after the peer's FIN, so the stream is whole.
    if (keeps_error()) reset();
}

void Carrier::reset() {
    forget();
    tcp::reset(fd());
    changed();
}

void ZeroLinger::set_programs(int fd, ::linger value) {
    programs_ = {value.l_onoff != 0 ? 1 : 0, value.l_linger};
    if (!held_) sys::set_option(fd, SOL_SOCKET, SO_LINGER, programs_);
}

void ZeroLinger::hold(int fd) {
    if (!std::exchange(held_, true)) sys::set_option(fd, SOL_SOCKET, SO_LINGER, ::linger{1, 0});
}

void ZeroLinger::release(int fd) {
    if (std::exchange(held_, false)) sys::set_option(fd, SOL_SOCKET, SO_LINGER, programs_);
}

}  // namespace rs::stream
