// A credit is the right to use one of the peer's posted receives. Counts wrap at 16 bits.
#pragma once

#include <algorithm>
#include <cstdint>

namespace rs::rc {

class SendCredits {
public:
    SendCredits() = default;
    // `margin` credits are never used.
    SendCredits(std::uint16_t depth, std::uint16_t margin)
        : depth_(depth), margin_(margin), limit_(depth) {}

    [[nodiscard]] unsigned available() const {
        const std::uint16_t left = limit_ - count_;
        return left > margin_ ? left - margin_ : 0;
    }
    void charge() { ++count_; }

    // False if the limit moves back, or returns credits that were never used.
    [[nodiscard]] bool set_limit(std::uint16_t limit) {
        return add(static_cast<std::uint16_t>(limit - limit_));
    }
    [[nodiscard]] bool add(unsigned credits) {
        if (static_cast<std::uint16_t>(limit_ - count_) + credits > depth_) return false;
        limit_ += credits;
        return true;
    }

private:
    std::uint16_t depth_ = 0;
    std::uint16_t margin_ = 0;
    std::uint16_t count_ = 0;
    std::uint16_t limit_ = 0;
};

// We keep no record of each message, so its credit is free once its receive is posted again,
// whether or not the program has read it.
class ReceiveCredits {
public:
    ReceiveCredits() = default;
    explicit ReceiveCredits(std::uint16_t depth) : depth_(depth), told_(depth), limit_(depth) {}

    // False if the peer had no credit for it.
    [[nodiscard]] bool charge() {
        if (count_ == told_) return false;
        ++count_;
        return true;
    }
    void reposted() { limit_ = count_ + depth_; }

    // Whether enough are owed to be worth a message of their own.
    [[nodiscard]] bool due() const { return owed() >= half(); }
    // A sender may stop at half its credits, so by then they must be on their way back.
    [[nodiscard]] bool half_used() const {
        return static_cast<std::uint16_t>(count_ + depth_ - told_) >= half() && !due();
    }
    std::uint16_t take_limit() { return told_ = limit_; }
    std::uint8_t take_some() {
        const auto some = static_cast<std::uint8_t>(std::min(owed(), 255U));
        told_ += some;
        return some;
    }

private:
    [[nodiscard]] unsigned half() const { return std::max(depth_ / 2U, 1U); }
    [[nodiscard]] unsigned owed() const { return static_cast<std::uint16_t>(limit_ - told_); }

    std::uint16_t depth_ = 0;
    std::uint16_t count_ = 0;
    std::uint16_t told_ = 0;
    std::uint16_t limit_ = 0;
};

}  // namespace rs::rc
