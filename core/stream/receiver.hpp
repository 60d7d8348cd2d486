#pragma once

#include <boost/config.hpp>

#include "core/socket/lane.hpp"
#include "core/stream/record.hpp"

namespace rs::stream {

// The receiving direction of a promoted stream. tests/model/return.pml follows it step by step.
//
// The stream is: TCP up to the peer's commit offset, then the lane, then TCP again, where the peer
// sends once more whatever it does not know to have been read.
class Receiver {
public:
    enum class State : std::uint8_t {
        kernel,    // -> granted by grant()
        granted,   // -> lane, when the peer commits
        lane,      // -> resuming, when TCP has more after the commit offset
        resuming,  // reading the record, and dropping bytes that the lane has delivered
        returned,  // from any state
    };
    enum class Verdict : std::uint8_t { fine, lane_failed, violation };

    [[nodiscard]] State state() const { return state_; }
    // Whether the program's next bytes come from the TCP socket.
    [[nodiscard]] bool uses_tcp() const {
        return state_ == State::lane ? tcp_left_ != 0 : state_ != State::resuming;
    }
    // TCP bytes still to be read before the lane's.
    [[nodiscard]] std::uint64_t tcp_left() const { return tcp_left_; }

    // False if the connection is no longer established.
    bool grant(Lane& lane, int fd);
    // Asks the peer for this direction back.
    void stop(Lane& lane);
    // Makes the transitions that are due. `kernel` is the socket's poll bits, from before `peer`.
    Verdict advance(Lane& lane, const PeerState& peer, int fd, std::uint32_t kernel);
    // Ends a stop that the peer has not answered. False if the TCP stream is then not the right
    // one.
    bool give_up(const Lane& lane, const PeerState& peer);

    void count_tcp(std::size_t bytes) {
        tcp_offset_ += bytes;
        if (state_ == State::lane) tcp_left_ -= bytes;
    }
    std::size_t read(Lane& lane, Cursor& data, ReadMode mode, std::size_t skip) {
        if (BOOST_UNLIKELY(!first_known_)) note_first_byte(lane);
        return lane.read(data, mode, skip);
    }

private:
    void note_first_byte(Lane& lane);
    Verdict follow_exact(Lane& lane, const PeerState& peer, int fd, std::uint32_t kernel);
    Verdict follow_inexact(Lane& lane, int fd, std::uint32_t kernel);
    Verdict resume(const Lane& lane, int fd, std::uint32_t kernel);
    // Returns false until it is whole.
    bool read_record(const Lane& lane, int fd, Verdict& verdict);

    State state_ = State::kernel;
    bool stopped_ = false;
    bool first_known_ = false;
    bool expects_record_ = false;
    std::byte first_byte_{};
    std::uint8_t record_length_ = 0;
    Record record_{};
    std::uint64_t tcp_offset_ = 0;
    std::uint64_t tcp_left_ = 0;
    std::uint64_t duplicates_ = 0;
};

}  // namespace rs::stream
