#include "core/stream/receiver.hpp"

namespace rs::stream {

std::optional<base::Time> Receiver::arrival(base::Time time, bool paused) {
    const std::optional<base::Time> stamp = lane_.arrival(time);
    if (BOOST_LIKELY(on_lane())) return stamp;
    if ((carrier_.socket().kernel_events() & (POLLIN | tcp::ended)) != POLLIN) return {};
    // A pause ends at the program's next read, so it has read none of the resend.
    const std::optional<base::Time> resent = paused ? lane_.arrival_of_resent(time) : std::nullopt;
    return resent ? resent : tcp::last_arrival(carrier_.fd());
}

event::Followed Receiver::follow(std::uint32_t kernel, const PeerState& peer) {
    const std::size_t unread = in_lane() != 0 ? source_.tcp_first + in_lane() : 0;
    in_tcp_ = 0;
    const event::Followed followed = resume_.follow(kernel, peer, source_);
    if (unread != 0) announced_ = in_lane() == 0 ? unread : 0;
    return followed;
}

bool Receiver::has_only_resent_bytes() const {
    return source_.is_being_resent ||
           (announced_ != 0 && unread(tcp::unread(carrier_.fd())) <= announced_);
}

std::size_t Receiver::unread(std::size_t in_kernel) const {
    if (source_.kind == Source::Kind::none) return 0;
    if (source_.kind == Source::Kind::tcp || in_kernel < source_.tcp_first) return in_kernel;
    return source_.tcp_first + lane_.readable();
}

std::size_t Receiver::read_lane_unusually(Cursor& data, int flags, std::size_t skip) {
    if ((flags & MSG_PEEK) == 0) {
        const std::size_t count = lane_.read(data, ReadMode::discard, 0);
        carrier_.socket().status()->lane_received.add(count);
        return count;
    }
    if ((flags & MSG_TRUNC) == 0) return lane_.read(data, ReadMode::peek, skip);
    const std::size_t count = std::min(data.remaining(), lane_.readable() - skip);
    data.advance(count);
    return count;
}

ssize_t Receiver::read_tcp(Cursor& data, int flags, std::size_t done) {
    const bool peeks = (flags & MSG_PEEK) != 0;
    const std::size_t peeked = peeks ? done : 0;
    const bool is_part =
        in_tcp_ > data.remaining() && !peeks && !carrier_.socket().may_have_other_holders();
    if (!is_part) in_tcp_ = tcp::unread(carrier_.fd());
    std::size_t there = source_.kind == Source::Kind::none ? 0 : in_tcp_;
    if (source_.kind == Source::Kind::lane)
        there = std::min<std::uint64_t>(there, source_.tcp_first);
    if (there <= peeked) {
        carrier_.changed();
        return -EAGAIN;
    }
    Cursor part = data.first(there - peeked);
    const ssize_t count =
        is_part ? carrier_.receive_part(part, flags) : carrier_.receive(part, flags, peeked);
    in_tcp_ = count > 0 && part.empty() && !peeks ? in_tcp_ - count : 0;
    if (count <= 0) return count;
    data.advance(count);
    if (peeks) return count;
    resume_.count_tcp(count);
    if (source_.kind == Source::Kind::lane) source_.tcp_first -= count;
    if (source_.kind == Source::Kind::tcp && static_cast<std::size_t>(count) == there)
        lane_.tcp_drained();
    return count;
}

}  // namespace rs::stream
