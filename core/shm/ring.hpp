// The two ends of one Pipe. Neither trusts what the other has written: offsets are checked, and
// positions are masked.
#pragma once

#include <boost/config.hpp>
#include <span>

#include "core/shm/layout.hpp"
#include "core/shm/stamps.hpp"
#include "core/shm/store_choice.hpp"
#include "core/socket/shared_lane.hpp"

namespace rs::shm {

// Where a pipe's bytes are.
struct Rings {
    std::byte* main;
    std::byte* spill;
    std::uint64_t base = 0;
    std::uint64_t spill_from = no_spill;

    // The contiguous room at `offset`.
    [[nodiscard]] std::span<std::byte> at(std::uint64_t offset) const {
        if (offset >= spill_from) {
            const std::size_t position = (offset - spill_from) % spill_size;
            return {spill + position, spill_size - position};
        }
        const std::size_t position = (offset - base) % main_size;
        return {main + position,
                std::min<std::uint64_t>(main_size - position, spill_from - offset)};
    }
    // In every process that maps them.
    void free_pages() const;
};

// What a writer knows of its memory. It outlasts a connection.
struct Pages {
    // Both rings are written from the start.
    struct Extent {
        [[nodiscard]] std::size_t size() const { return main + spill; }

        std::uint32_t main = 0;
        std::uint32_t spill = 0;
    };

    Extent populated;
    Extent used;  // since the last trim
};

// Large transfers are published in pieces of this size, so that the two copies overlap.
inline constexpr std::size_t piece_size = 32 << 10;

// For generic x86-64 the builtin prefetches for reading, which leaves the line with the reader too.
inline void prefetch_to_write(const std::byte* line) {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
}

class Reader {
public:
    Reader(Pipe& pipe, Rings rings) : pipe_(pipe), rings_(rings) {}

    // Whether bytes have arrived since the last call.
    bool poll() {
        const std::uint64_t word = pipe_.written.load(std::memory_order_acquire);
        return word != written_word_ && take_in(word);
    }
    // Starts again from what the pipe says, after someone else may have taken bytes.
    void reload();
    // Whether that is known to be due.
    [[nodiscard]] bool stale() const { return stale_; }
    [[nodiscard]] std::size_t readable() const { return written_ - consumed_; }
    [[nodiscard]] std::uint64_t consumed() const { return consumed_; }
    [[nodiscard]] std::size_t deepest() const { return deepest_; }
    [[nodiscard]] std::uint64_t tcp_offset() const { return tcp_offset_; }
    [[nodiscard]] bool claimed() const { return claimed_; }
    [[nodiscard]] bool closed() const { return (written_word_ & Pipe::closed) != 0; }
    [[nodiscard]] bool corrupt() const { return corrupt_; }

    // Moves up to a piece. Adds the writer's alarms that are due to `alarms`. If someone else
    // has taken the bytes, these two return 0, and the reader is stale.
    std::size_t consume(Cursor& data, bool discard, Alarms& alarms);
    std::size_t peek(Cursor& data, std::size_t skip);
    // See SharedLane::recover.
    bool recover(std::uint64_t received);

private:
    bool take_in(std::uint64_t word);
    bool accept(std::uint64_t word);
    std::size_t lose_bytes();

    Pipe& pipe_;
    Rings rings_;
    std::uint64_t written_word_ = 0;
    std::uint64_t written_ = 0;
    std::uint64_t consumed_ = 0;
    std::uint64_t tcp_offset_ = 0;
    std::uint32_t deepest_ = 0;  // backlog
    bool claimed_ = false;
    bool stale_ = false;
    bool corrupt_ = false;
};

class Writer {
public:
    Writer(Pipe& pipe, Rings rings, Pages pages = {}) : pipe_(pipe), rings_(rings), pages_(pages) {}

    // Starts an epoch. The pipe is empty.
    void commit(std::uint64_t tcp_offset);
    // Ends writing for every holder, and learns how far it got, whoever wrote.
    void close();
    void set_limit(std::size_t limit) {
        limit_ = std::min(limit, spill_size);
        free_until_ = 0;
    }
    [[nodiscard]] std::uint64_t written() const { return written_; }
    [[nodiscard]] bool corrupt() const { return corrupt_; }
    // Whether a write has been refused a page.
    [[nodiscard]] bool starved() const { return starved_; }
    std::size_t backlog();
    [[nodiscard]] std::size_t deepest() const { return deepest_; }
    std::size_t room() { return limit_ - std::min(limit_, backlog()); }
    // As in TCP, a third of the limit must be free.
    bool has_room() { return written_ - consumed_ <= low_water() || backlog() <= low_water(); }

    // Moves up to a piece; 0 if the pipe is full, closed or starved. `may_spin` allows a short wait
    // for a reader that is running. Adds the reader's alarms to `alarms`.
    std::size_t write(Cursor& data, bool may_spin, Alarms& alarms);
    // The same, and 0 also if the file has nothing that can be read without waiting.
    std::size_t write_file(const FileRange& range, bool may_spin, Alarms& alarms);
    // Reading the reader's offset costs a cache miss, so a write within one page goes without.
    [[nodiscard]] bool fits_in_page(std::size_t count) const {
        return written_ + count <= free_until_;
    }
    // False if the pipe is closed.
    BOOST_FORCEINLINE bool write_in_page(std::span<const std::byte> bytes, Alarms& alarms) {
        const std::span<std::byte> room = rings_.at(written_);
        base::throwing_memcpy(room.data(), bytes.data(), bytes.size());
        return publish(room, bytes.size(), alarms);
    }
    // Has the reader sound the writer's alarms when there is room. Look at has_room() afterwards.
    void want_room();
    // See SharedLane.
    SharedLane::Claim claim(unsigned turn);
    void resent(const SharedLane::Claim& claim, std::uint64_t up_to);
    [[nodiscard]] std::span<const std::byte> retained(std::uint64_t offset) const;

    [[nodiscard]] const Stamps& stamps() const { return stamps_; }
    // It has most likely read everything, so a reply that has left the first page can go back.
    void peer_answered() {
        stamps_.peer_answered();
        if (written_ - rings_.base > page) free_until_ = 0;
    }

    [[nodiscard]] Pages pages() const { return pages_; }
    // See Lane::trim.
    bool trim();
    // False if the pipe is not empty.
    bool free_pages();

private:
    static constexpr std::size_t page = 4096;
    static constexpr std::size_t write_ahead = 512;

    BOOST_FORCEINLINE bool publish(std::span<std::byte> room, std::size_t count, Alarms& alarms) {
        if (pipe_.wants_stamps.load(std::memory_order_relaxed) != 0) stamp();
        // Pairs with Lane::set_alarm(), and fails once the pipe is closed.
        std::uint64_t expected = written_;
        if (BOOST_UNLIKELY(!pipe_.written.compare_exchange_strong(expected, written_ + count)))
            return false;
        written_ += count;
        // The coming lines were last the reader's. Asking now spares later writes their misses.
        if (room.size() - count > write_ahead) prefetch_to_write(room.data() + count + write_ahead);
        const std::size_t in_block = (written_ - rings_.base - 1) % write_ahead;
        if (in_block < count && count < write_ahead) claim_lines();
        if (BOOST_UNLIKELY(pipe_.reader_alarms.load() != 0))
            alarms |= pipe_.reader_alarms.exchange(0);
        return true;
    }
    [[nodiscard]] std::size_t in_page() const { return (written_ - rings_.base) % page; }
    [[nodiscard]] std::size_t low_water() const { return limit_ - limit_ / 3; }
    std::size_t make_room(std::size_t wanted, bool may_spin);
    bool populate(std::span<std::byte> room);
    bool await_reader(std::size_t backlog_wanted);
    void restart();
    void claim_lines();
    void stamp();

    Pipe& pipe_;
    Rings rings_;
    std::uint64_t written_ = 0;
    std::uint64_t consumed_ = 0;  // as last seen
    std::size_t limit_ = spill_size;
    std::uint64_t free_until_ = 0;  // see fits_in_page()
    bool starved_ = false;
    bool corrupt_ = false;
    std::uint32_t deepest_ = 0;  // backlog
    Stamps stamps_;
    // A small write needs none of these.
    std::uint64_t impatient_until_ = 0;  // no waiting for the reader before this offset
    Pages pages_;
    StoreChoice stores_;
};

}  // namespace rs::shm
