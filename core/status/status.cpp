#include "core/status/status.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "core/base/sys.hpp"
#include "core/status/board.hpp"
#include "core/status/status_summary.hpp"

namespace rs::status {
namespace {

void copy(const Figures& from, Figures& to) {
    for (const auto counter : {&Figures::lane_sent, &Figures::lane_received, &Figures::dropped}) {
        (to.*counter).add((from.*counter).get() - (to.*counter).get());
    }
    to.send_path = from.send_path.load();
    to.receive_path = from.receive_path.load();
    to.pauses = from.pauses.load();
    to.reason = from.reason.load();
}

BoardAddress to_board(const base::Address& address) {
    return address ? BoardAddress{address.as_v6(), address.port(), 1} : BoardAddress{};
}

}  // namespace

void Status::publish(int fd, bool is_native) {
    if (retired_) return;
    if (record_ == nullptr || generation_ != board_generation()) move_to_board(fd);
    if (record_ != nullptr) record_->is_native = is_native;
}

void Status::set(Path send_path, Path receive_path, Reason reason) {
    const Path lane = send_path != Path::kernel ? send_path : receive_path;
    const bool on_lane = lane != Path::kernel;
    if (on_lane) lane_ = lane;
    if (record_ != nullptr) record_->lane.store(lane_, std::memory_order_relaxed);
    figures_->send_path = send_path;
    figures_->receive_path = receive_path;
    figures_->reason = reason;
    const bool keeps_lane =
        reason == Reason::paused || reason == Reason::switching || reason == Reason::searching;
    if (on_lane == promoted_ || (!on_lane && keeps_lane) || retired_) return;
    promoted_ = on_lane;
    const TotalsChange totals;
    ++(on_lane ? totals->promotions : totals->returns[static_cast<unsigned>(own_reason(reason))]);
}

void Status::take_back(std::uint64_t bytes) {
    // A forked child may resend what its parent counted.
    bytes = std::min(bytes, figures_->lane_sent.get());
    if (bytes == 0) return;
    const TotalsChange totals;
    figures_->lane_sent.subtract(bytes);
    if (!retired_) totals->bytes[static_cast<unsigned>(lane_)] += bytes;
    totals->resent += bytes;
}

[[gnu::hot]] void Status::add_kernel_steps(std::uint64_t steps) {
    TotalsChange()->bytes[static_cast<unsigned>(Path::kernel)] += steps * kernel_step;
}

void Status::move_to_board(int fd) {
    struct stat socket {};
    if (sys::call(SYS_fstat, fd, &socket) < 0) return;
    const std::uint32_t generation = board_generation();
    BoardRecord* record = take_record();
    if (record == nullptr) return;
    copy(*figures_, record->figures);
    record->lane = lane_;
    if (record_ != nullptr) {
        record->local = record_->local;
        record->peer = record_->peer;
        record->counted_bytes = figures_->lane_bytes();
        record->counted_pauses = figures_->pauses;
        release_record(record_);
    }
    record->inode.store(socket.st_ino, std::memory_order_release);
    record_ = record;
    figures_ = &record->figures;
    generation_ = generation;
}

void Status::publish_addresses(const base::Address& local, const base::Address& peer) {
    if (record_ == nullptr) return;
    record_->local = to_board(local);
    record_->peer = to_board(peer);
}

[[gnu::hot]] void Status::retire(std::uint64_t kernel_bytes) {
    if (std::exchange(retired_, true)) return;
    if (kernel_bytes % kernel_step != 0 || BOOST_UNLIKELY(lane_ != Path::kernel)) {
        const TotalsChange totals;
        totals->bytes[static_cast<unsigned>(Path::kernel)] += kernel_bytes % kernel_step;
        if (promoted_) ++totals->returns[static_cast<unsigned>(Reason::shut_down)];
        if (record_ == nullptr) {
            totals->bytes[static_cast<unsigned>(lane_)] += own_.lane_bytes();
            totals->pauses += own_.pauses;
        }
    }
    if (record_ != nullptr) {
        copy(*figures_, own_);
        figures_ = &own_;
        release_record(std::exchange(record_, nullptr));
    }
    add_to_summary(own_, lane_, kernel_bytes);
}

[[gnu::hot]] void Status::forget() {
    new (this) Status();
}

}  // namespace rs::status
