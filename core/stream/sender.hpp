#pragma once

#include <sys/socket.h>

#include <boost/config.hpp>
#include <optional>

#include "core/socket/lane.hpp"
#include "core/stream/record.hpp"

namespace rs::stream {

// The sending direction of a promoted stream. tests/model/return.pml follows it step by step.
class Sender {
public:
    enum class State : std::uint8_t {
        kernel,     // -> lane by commit(), returned by stop()
        lane,       // -> resending by stop(), returned by abandon()
        resending,  // -> returned by resend()
        returned,
    };

    [[nodiscard]] State state() const { return state_; }
    // Whether the program's bytes go to the TCP socket.
    [[nodiscard]] bool uses_tcp() const {
        return state_ == State::kernel || state_ == State::returned;
    }

    // False if the connection is no longer established.
    bool commit(Lane& lane, int fd);
    std::size_t write(Lane& lane, Cursor& data) {
        if (BOOST_UNLIKELY(lane.written() == 0)) first_byte_ = data.piece().front();
        return lane.write(data);
    }
    // Returns how many of the lane's bytes will go by TCP after all.
    std::size_t stop(Lane& lane, int fd, bool lane_failed);
    // Leaves an exact lane's bytes in it, for the peer to read once we have gone.
    void abandon() { state_ = State::returned; }
    // Sends what TCP will take. Returns 0, or an error that it has taken from the socket.
    int resend(Lane& lane, int fd, bool connection_dead);

    // While bytes would be lost with this process, the socket has a zero linger, so that the peer
    // gets a reset rather than a clean EOF. This is then the program's own setting.
    std::optional<linger>& saved_linger() { return saved_linger_; }

private:
    void guard(int fd);
    void finish(int fd);

    State state_ = State::kernel;
    std::byte first_byte_{};
    std::uint8_t record_left_ = 0;
    Record record_{};
    std::uint64_t resend_offset_ = 0;
    std::optional<linger> saved_linger_;
};

}  // namespace rs::stream
