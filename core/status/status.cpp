#include "core/status/status.hpp"

#include <sys/stat.h>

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

void Status::publish(int fd) {
    if (retired_) return;
    lane_ = latest_lane(*figures_, lane_);
    if (record_ == nullptr || generation_ != board_generation()) move_to_board(fd);
    if (record_ != nullptr) record_->lane.store(lane_, std::memory_order_relaxed);
}

void Status::move_to_board(int fd) {
    struct stat socket {};
    if (sys::call(SYS_fstat, fd, &socket) < 0) return;
    const std::uint32_t generation = board_generation();
    BoardRecord* record = take_record();
    if (record == nullptr) return;
    copy(*figures_, record->figures);
    if (record_ != nullptr) {
        record->local = record_->local;
        record->peer = record_->peer;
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
    if (record_ != nullptr) {
        copy(*figures_, own_);
        figures_ = &own_;
        release_record(std::exchange(record_, nullptr));
    }
    add_to_summary(own_, latest_lane(own_, lane_), kernel_bytes);
}

void Status::forget() {
    new (this) Status();
}

}  // namespace rs::status
