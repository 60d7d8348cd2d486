#include "core/status/board.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "core/base/sys.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/mapping.hpp"
#include "core/guest/resident.hpp"

namespace rs::status {
namespace {

constexpr std::size_t first_size = 64 * 1024;

// One memfd. It grows by being mapped again at a larger size, so no record ever moves.
class Board {
public:
    BoardRecord* take() {
        void* slot = nullptr;
        if (!free_.empty()) {
            slot = free_.back();
            free_.pop_back();
        } else if (has_next_slot()) {
            slot = views_.back().data() + end_;
            end_ += board_slot_size;
        } else {
            return nullptr;
        }
        ++in_use_;
        return new (slot) BoardRecord();
    }

    // False if the record is another board's.
    bool release(BoardRecord* record) {
        const auto address = reinterpret_cast<std::uintptr_t>(record);
        const auto holds = [address](const guest::Mapping& view) {
            return address - reinterpret_cast<std::uintptr_t>(view.data()) < view.size();
        };
        if (std::ranges::none_of(views_, holds)) return false;
        record->inode.store(0, std::memory_order_release);
        free_.push_back(record);
        --in_use_;
        return true;
    }

    // Null until there has been a record.
    BoardHeader* header() {
        return views_.empty() ? nullptr : reinterpret_cast<BoardHeader*>(views_.front().data());
    }

    // Nobody will see its records again, so the totals take what they have so far.
    void close(ProcessTotals& totals) {
        fd_.reset();
        for (std::size_t at = sizeof(BoardHeader); at < std::min(end_, size());
             at += board_slot_size) {
            auto& record = *reinterpret_cast<BoardRecord*>(views_.back().data() + at);
            if (record.inode == 0) continue;
            const std::uint64_t bytes = record.figures.lane_bytes();
            const std::uint32_t pauses = record.figures.pauses;
            totals.bytes[static_cast<unsigned>(record.lane.load())] +=
                bytes - std::exchange(record.counted_bytes, bytes);
            totals.pauses += pauses - std::exchange(record.counted_pauses, pauses);
        }
    }
    [[nodiscard]] int descriptor() const { return fd_.get(); }
    [[nodiscard]] bool in_use() const { return in_use_ != 0; }

private:
    [[nodiscard]] std::size_t size() const { return views_.empty() ? 0 : views_.back().size(); }

    bool has_next_slot() {
        constexpr std::size_t page = 4096;
        return (end_ < size() || grow()) &&
               (end_ % page != 0 || guest::populate(views_.back().data() + end_, page));
    }

    bool grow() {
        if (!guest::lanes_are_survivable()) return false;
        const std::size_t wanted = std::max(first_size, 2 * size());
        if (sys::limit(RLIMIT_FSIZE).rlim_cur < wanted) return false;  // it would raise SIGXFSZ
        free_.reserve(wanted / board_slot_size);  // so that release() cannot fail

        if (!fd_ && fd_.open(create) < 0) return false;
        if (sys::call(SYS_ftruncate, fd_.get(), wanted) < 0) return false;
        guest::Mapping view = guest::Mapping::shared(fd_.get(), wanted);
        if (!view || !guest::populate(view.data(), sizeof(BoardHeader))) return false;
        if (views_.empty()) new (view.data()) BoardHeader{.release = RS_VERSION, .totals = {}};
        views_.push_back(std::move(view));
        return true;
    }

    // Sealed against shrinking, so that nobody who opens it can cause a SIGBUS.
    static int create() {
        const int fd =
            sys::call_int(SYS_memfd_create, +board_name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
        if (fd >= 0) sys::call(SYS_fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);
        return fd;
    }

    guest::Fd fd_;
    std::vector<guest::Mapping> views_;
    std::vector<BoardRecord*> free_;
    std::size_t end_ = sizeof(BoardHeader);
    std::size_t in_use_ = 0;
};

// The current board, and closed ones that still hold records.
class Boards final : public guest::Resident {
public:
    BoardRecord* take() {
        guest::enrol(*this);
        const guest::Lock lock(mutex_);
        try {
            if (current_ == nullptr) {
                current_ = boards_.emplace_back(std::make_unique<Board>()).get();
            }
            BoardRecord* record = current_->take();
            if (record != nullptr && header_ == &unseen_) {
                current_->header()->totals = unseen_.totals;
                header_ = current_->header();
            }
            return record;
        } catch (const std::bad_alloc&) {
            return nullptr;
        }
    }

    void release(BoardRecord* record) {
        const guest::Lock lock(mutex_);
        ++header_->moves;
        record->add_share_to(header_->totals);
        for (const auto& board : boards_) {
            if (board->release(record)) break;
        }
        ++header_->moves;
        if (!keeps_mappings) drop_unused();
    }

    ProcessTotals& begin_change() {
        mutex_.lock();
        if (header_ != &unseen_) ++header_->moves;
        return header_->totals;
    }

    void end_change() {
        if (header_ != &unseen_) ++header_->moves;
        mutex_.unlock();
    }

    void settle(Occasion occasion) override {
        if (occasion != Occasion::vacate) return;
        const guest::Lock lock(mutex_);
        if (current_ == nullptr || current_->descriptor() < 0) return;
        // The board needs no thread, and is the only place that says why the lanes have gone.
        if (!guest::is_in_the_way(current_->descriptor())) return;
        unseen_.totals = std::exchange(header_, &unseen_)->totals;
        std::exchange(current_, nullptr)->close(unseen_.totals);
        generation.fetch_add(1, std::memory_order_relaxed);
        drop_unused();
    }

    std::atomic<std::uint32_t> generation{0};
    std::atomic<bool> keeps_mappings{false};

private:
    void drop_unused() {
        std::erase_if(boards_, [this](const auto& board) {
            return board.get() != current_ && !board->in_use();
        });
    }

    std::vector<std::unique_ptr<Board>> boards_;
    Board* current_ = nullptr;
    BoardHeader* header_ = &unseen_;
    guest::Mutex mutex_;
    BoardHeader unseen_;
};

constinit guest::PerProcess<Boards> boards;

}  // namespace

BoardRecord* take_record() {
    return boards->take();
}

void release_record(BoardRecord* record) {
    boards->release(record);
}

[[gnu::hot]] TotalsChange::TotalsChange() : totals_(&boards->begin_change()) {}

[[gnu::hot]] TotalsChange::~TotalsChange() noexcept(false) {
    boards->end_change();
}

void keep_board_mapped() {
    boards->keeps_mappings = true;
}

std::uint32_t board_generation() {
    return boards->generation.load(std::memory_order_relaxed);
}

}  // namespace rs::status
