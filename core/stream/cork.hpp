// TCP_CORK and MSG_MORE.
//
// Only TCP can hold bytes back and still deliver them if the writer is stopped or killed, so the
// sending direction pauses for the length of a hold. But most programs cork only to join a header
// to its body, and let go within microseconds; or they cork more than a network would hold
// back. Once a socket's holds have shown that, its bytes keep to the lane and arrive early, until a
// small hold has lasted longer.
#pragma once

#include <cstdint>

#include "core/base/clock.hpp"

namespace rs::stream {

class Cork {
public:
    // Before a corked write. Returns whether TCP has to take it.
    bool hold(std::size_t bytes, base::Time time) {
        if (bytes_ == 0) since_ = time;
        bytes_ += bytes;
        return !is_overfull() && brief_holds_ < proof;
    }
    // The cork has been taken off, or a write has come without MSG_MORE.
    void release(base::Time time) {
        if (bytes_ == 0) return;
        const bool was_brief = bytes_ >= usual_segment || time - since_ <= brief;
        brief_holds_ = was_brief ? std::min(brief_holds_ + 1, proof) : 0;
        bytes_ = 0;
    }

private:
    static constexpr base::Duration brief = std::chrono::milliseconds(1);
    static constexpr unsigned proof = 8;
    // TCP holds back less than a segment, and none is longer than this.
    static constexpr std::size_t largest_segment = 64 << 10;
    static constexpr std::size_t usual_segment = 1460;

    [[nodiscard]] bool is_overfull() const { return bytes_ >= largest_segment; }

    base::Time since_{};
    std::uint64_t bytes_ = 0;
    unsigned brief_holds_ = 0;
};

}  // namespace rs::stream
