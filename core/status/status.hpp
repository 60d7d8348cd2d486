// What one socket tells the operator: its paths, the reason, and its byte counts.
#pragma once

#include <atomic>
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

    // Call at each change of path. If the board cannot be made, they stay where they are.
    void publish(int fd);
    // For a socket whose kernel socket does not know its addresses. Call after publish().
    void publish_addresses(const base::Address& local, const base::Address& peer);
    // At the last close, and at exit. Adds the socket to the totals that --stats prints.
    void retire(std::uint64_t kernel_bytes);
    // In a forked child, which has no board: back to the initial figures.
    void forget();

private:
    void move_to_board(int fd);

    Figures own_;
    Figures* figures_ = &own_;
    BoardRecord* record_ = nullptr;
    std::uint32_t generation_ = 0;
    Path lane_ = Path::kernel;
    bool retired_ = false;
};

}  // namespace rs::status
