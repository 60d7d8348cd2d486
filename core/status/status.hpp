// What one socket tells the operator: its paths, the reason, and its byte counts.
#pragma once

#include <atomic>
#include <boost/config.hpp>
#include <cstdint>

#include "core/base/address.hpp"
#include "core/status/figures.hpp"

namespace rs::status {

struct BoardRecord;

// The figures start in the socket itself, at no cost. publish() moves them to the status board,
// which rsocket-stat reads. Call every method under the socket's lock.
class Status {
public:
    Status() = default;
    Status(const Status&) = delete;
    Status& operator=(const Status&) = delete;

    Figures* operator->() const { return figures_; }

    // Call before each change of path. If the board cannot be made, they stay where they are.
    void publish(int fd, bool is_native = false);
    // Counts promotions and returns too.
    void set(Path send_path, Path receive_path, Reason reason);
    // Bytes that were counted as sent on the lane have gone to the kernel.
    void take_back(std::uint64_t bytes);
    // With any lock or none: the socket's count of the kernel's bytes has grown from `before`. The
    // process's total follows in steps, and gets the rest at retire().
    static void count_kernel_bytes(std::uint64_t before, std::uint64_t bytes) {
        if (BOOST_UNLIKELY(before % kernel_step + bytes >= kernel_step))
            add_kernel_steps((before % kernel_step + bytes) / kernel_step);
    }
    // For a socket whose kernel socket does not know its addresses. Call after publish().
    void publish_addresses(const base::Address& local, const base::Address& peer);
    // At the last close, and at exit. Adds the socket to the process's totals, and to --stats.
    void retire(std::uint64_t kernel_bytes);
    // In a forked child, which has no board: back to the initial figures.
    void forget();

private:
    static constexpr std::uint64_t kernel_step = 64 << 10;

    static void add_kernel_steps(std::uint64_t steps);
    void move_to_board(int fd);

    Figures own_;
    Figures* figures_ = &own_;
    BoardRecord* record_ = nullptr;
    std::uint32_t generation_ = 0;
    Path lane_ = Path::kernel;
    bool promoted_ = false;  // and not yet returned
    bool retired_ = false;
};

}  // namespace rs::status
