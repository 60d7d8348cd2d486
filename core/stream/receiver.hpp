#pragma once

#include <boost/config.hpp>
#include <utility>

#include "core/stream/resume.hpp"

namespace rs::stream {

// Takes the program's bytes from wherever the last follow() found them.
class Receiver {
public:
    Receiver(Carrier& carrier, Resume& resume)
        : carrier_(carrier), resume_(resume), lane_(resume.lane()) {}

    event::Followed follow(std::uint32_t kernel, const PeerState& peer);
    void give_up() { source_ = {}; }

    [[nodiscard]] const Source& source() const { return source_; }
    [[nodiscard]] bool on_lane() const {
        return source_.kind == Source::Kind::lane && source_.tcp_first == 0;
    }
    // The bytes that only the lane has.
    [[nodiscard]] std::size_t in_lane() const {
        return source_.kind == Source::Kind::lane ? lane_.readable() : 0;
    }
    // Whether the lane has the byte after the first `skip`.
    [[nodiscard]] bool lane_is_next(std::size_t skip) const {
        return source_.tcp_first <= skip && in_lane() > skip - source_.tcp_first;
    }
    // Whether the program has had its edge for all that TCP holds, when the lane held it.
    [[nodiscard]] bool has_only_resent_bytes() const;
    // The program has read, or found nothing to read, so any arrival is news again. Returns
    // whether some were not.
    bool expect_edge() { return std::exchange(announced_, 0) != 0; }
    // When the first unread byte came, as nearly as can be told. See Lane::arrival.
    std::optional<base::Time> arrival(base::Time time, bool paused);
    // For SIOCINQ, from the kernel's answer.
    [[nodiscard]] std::size_t unread(std::size_t in_kernel) const;

    // More than `skip` bytes must be in_lane(). 0 if the lane has news instead.
    BOOST_FORCEINLINE std::size_t read_lane(Cursor& data, int flags, std::size_t skip) {
        if (BOOST_UNLIKELY((flags & (MSG_PEEK | MSG_TRUNC)) != 0))
            return read_lane_unusually(data, flags, skip);
        const std::size_t count = lane_.read(data, ReadMode::consume, 0);
        carrier_.socket().status()->lane_received.add(count);
        return count;
    }
    // Only bytes, and only those that come before the lane's: an EOF or an error must wait until
    // the lane has had its say. -EAGAIN if there are none.
    ssize_t read_tcp(Cursor& data, int flags, std::size_t done);

private:
    std::size_t read_lane_unusually(Cursor& data, int flags, std::size_t skip);

    Carrier& carrier_;
    Resume& resume_;
    Lane& lane_;
    Source source_;
    std::size_t announced_ = 0;
    std::size_t in_tcp_ = 0;  // at least, unless a reader that we cannot see has taken them
};

}  // namespace rs::stream
