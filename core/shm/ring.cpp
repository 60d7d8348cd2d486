#include "core/shm/ring.hpp"

#include <sys/mman.h>
#include <sys/uio.h>

#include <functional>

#include "core/base/clock.hpp"
#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/guest/headroom.hpp"
#include "core/guest/mapping.hpp"
#include "core/guest/mutex.hpp"

namespace rs::shm {
namespace {

using namespace std::chrono_literals;

// A writer waits for a reader that keeps consuming, for less time than the kernel would take over
// the same bytes. Spilling instead would move the stream out of the cache.
constexpr base::Duration reader_pause = 15us;
constexpr base::Duration longest_wait = 100us;

// Stores `value` if it is `better`. Only a hostile peer outlasts one try for each other holder.
template <typename Better>
void improve(std::atomic<std::uint64_t>& word, std::uint64_t value, Better better) {
    std::uint64_t seen = word;
    for (std::size_t tries = SharedLane::Turns::last; tries != 0 && better(value, seen); --tries) {
        if (word.compare_exchange_strong(seen, value)) return;
    }
}

}  // namespace

void Rings::free_pages() const {
    sys::call(SYS_madvise, main, main_size, MADV_REMOVE);
    sys::call(SYS_madvise, spill, spill_size, MADV_REMOVE);
}

bool Reader::take_in(std::uint64_t word) {
    // Read after `written`, so that bytes of a new epoch are never taken for the last one's.
    stale_ = stale_ || claimed_ || (word & Pipe::closed) != 0 ||
             pipe_.tcp_offset.load(std::memory_order_relaxed) != tcp_offset_;
    // An offset that is too far ahead may only mean that another holder has been reading.
    stale_ = stale_ || !accept(word);
    if (BOOST_UNLIKELY(stale_)) return false;
    const std::byte* first = rings_.at(consumed_).data();
    __builtin_prefetch(first);
    __builtin_prefetch(first + std::min<std::size_t>(readable() - 1, 64));
    return true;
}

bool Reader::accept(std::uint64_t word) {
    const std::uint64_t written = word & ~Pipe::closed;
    if (written < written_ || written - consumed_ > spill_size) return false;
    written_word_ = word;
    written_ = written;
    deepest_ = std::max<std::uint32_t>(deepest_, readable());
    // Read after `written`: these change only for later bytes, or when there are none left to read.
    rings_.base = pipe_.base.load(std::memory_order_relaxed);
    rings_.spill_from = pipe_.spill_from.load(std::memory_order_relaxed);
    return true;
}

void Reader::reload() {
    const std::uint64_t consumed = pipe_.consumed.load();
    const std::uint64_t written = pipe_.written.load();
    tcp_offset_ = pipe_.tcp_offset.load();
    written_ = consumed_ = Pipe::offset_in(consumed, written & ~Pipe::closed);
    claimed_ = (consumed & Pipe::claimed) != 0;
    // If `consumed` has moved, the three do not belong together.
    stale_ = pipe_.consumed.load() != consumed;
    claimed_ = claimed_ || stale_;
    if (!stale_ && !accept(written)) corrupt_ = true;
    if (claimed_) written_ = consumed_;
}

BOOST_NOINLINE std::size_t Reader::lose_bytes() {
    stale_ = true;
    written_ = consumed_;
    return 0;
}

std::size_t Reader::consume(Cursor& data, bool discard, Alarms& alarms) {
    const std::span<const std::byte> bytes = rings_.at(consumed_);
    const std::size_t count = std::min({bytes.size(), readable(), data.remaining(), piece_size});
    Cursor rest = data;
    if (discard) {
        rest.advance(count);
    } else {
        rest.fill_from(bytes.data(), count);
    }
    // Pairs with Writer::want_room().
    std::uint64_t expected = consumed_;
    if (BOOST_UNLIKELY(!pipe_.consumed.compare_exchange_strong(expected, consumed_ + count)))
        return lose_bytes();
    data = rest;
    consumed_ += count;
    const std::uint64_t wake_at = pipe_.room_wanted.load();
    if (BOOST_UNLIKELY(wake_at != 0) && consumed_ >= wake_at && pipe_.room_wanted.exchange(0) != 0)
        alarms |= pipe_.writer_alarms.exchange(0);
    return count;
}

std::size_t Reader::peek(Cursor& data, std::size_t skip) {
    Cursor rest = data;
    std::uint64_t offset = consumed_ + skip;
    while (offset < written_ && !rest.empty()) {
        const std::span<const std::byte> bytes = rings_.at(offset);
        const auto count =
            std::min<std::uint64_t>({bytes.size(), written_ - offset, rest.remaining()});
        rest.fill_from(bytes.data(), count);
        offset += count;
    }
    // A swap, not a load, so that the copy cannot be ordered after it.
    std::uint64_t expected = consumed_;
    if (!pipe_.consumed.compare_exchange_strong(expected, consumed_)) return lose_bytes();
    data = rest;
    return offset - consumed_ - skip;
}

bool Reader::recover(std::uint64_t received) {
    std::uint64_t word = pipe_.consumed.load();
    if ((word & Pipe::claimed) == 0 && received >= pipe_.tcp_offset) return true;
    const std::uint64_t offset = received - pipe_.skew;
    if (offset < pipe_.resent_from || offset > (pipe_.written & ~Pipe::closed)) return false;
    // Another holder may be doing the same, or have finished.
    std::uint64_t ours = Pipe::claim_of(word, 0);
    if (!pipe_.consumed.compare_exchange_strong(word, ours)) return true;
    pipe_.tcp_offset = received;
    pipe_.consumed.compare_exchange_strong(ours, offset);
    return true;
}

void Writer::commit(std::uint64_t tcp_offset) {
    backlog();
    restart();
    pipe_.skew = pipe_.resent_from = Pipe::not_resent;
    pipe_.turns.current = SharedLane::Turns::first;
    pipe_.tcp_offset = tcp_offset;
}

void Writer::close() {
    const std::uint64_t consumed = pipe_.consumed.load();
    const std::uint64_t written = pipe_.written.fetch_or(Pipe::closed) & ~Pipe::closed;
    if (written == written_) return;
    // The writes were another process's.
    free_until_ = 0;
    written_ = written;
    consumed_ =
        std::max(Pipe::offset_in(consumed, written), written - std::min(written, spill_size));
    rings_.base = pipe_.base;
    rings_.spill_from = pipe_.spill_from;
    if (consumed_ > written_) {
        corrupt_ = true;
        consumed_ = written_;
    }
}

SharedLane::Claim Writer::claim(unsigned turn) {
    // A swap fails only when the reader has taken at least a byte, unless the peer is hostile.
    for (std::size_t tries = 0; tries <= spill_size && !corrupt_; ++tries) {
        std::uint64_t word = pipe_.consumed.load();
        const std::uint64_t from = Pipe::offset_in(word, written_);
        if (from < consumed_ || from > written_) break;
        const bool interrupted = (word & Pipe::claimed) != 0;
        const std::uint64_t skew = interrupted ? pipe_.skew.load() : pipe_.tcp_offset - from;
        // First, so that they are right whenever this process dies.
        improve(pipe_.skew, skew, std::less<std::int64_t>());
        improve(pipe_.resent_from, from, std::less<>());
        if (from == written_ || (interrupted && Pipe::turn_in(word) > turn) ||
            pipe_.consumed.compare_exchange_strong(word, Pipe::claim_of(from, turn))) {
            return {from, skew, interrupted, turn};
        }
    }
    corrupt_ = true;
    return {written_, 0, false, turn};
}

void Writer::resent(const SharedLane::Claim& claim, std::uint64_t up_to) {
    improve(pipe_.tcp_offset, up_to + claim.skew, std::greater<>());
    std::uint64_t expected = Pipe::claim_of(claim.from, claim.turn);
    pipe_.consumed.compare_exchange_strong(expected, up_to);
}

std::size_t Writer::backlog() {
    const std::uint64_t consumed = Pipe::offset_in(pipe_.consumed.load(), written_);
    if (consumed < consumed_ || consumed > written_) {
        corrupt_ = true;
    } else {
        consumed_ = consumed;
    }
    return written_ - consumed_;
}

// Starts again from the first page, so that light traffic touches no other.
void Writer::restart() {
    rings_.base = written_;
    rings_.spill_from = no_spill;
    free_until_ = 0;
    pipe_.base.store(written_, std::memory_order_relaxed);
    pipe_.spill_from.store(no_spill, std::memory_order_relaxed);
}

// AMD's CPUs gain nothing from the prefetch in publish(), and each small write would wait for its
// own line. Stores to the free lines ahead have their misses together. No new page is touched.
void Writer::claim_lines() {
    constexpr std::size_t line = 64;
    const std::size_t start = in_page();
    if (start == 0 || rings_.spill_from != no_spill) return;
    const std::size_t room = std::min(main_size - (written_ - consumed_), page - start);
    volatile std::byte* const next = rings_.at(written_).data();
    for (std::size_t ahead = -start % line; ahead < std::min(room, write_ahead); ahead += line) {
        next[ahead] = std::byte{};
    }
}

void Writer::stamp() {
    if (stamps_.is_full(consumed_)) {
        backlog();
        if (stamps_.is_full(consumed_)) return;
    }
    stamps_.add(pipe_, written_, base::now());
}

bool Writer::await_reader(std::size_t backlog_wanted) {
    if (written_ < impatient_until_) return false;
    const base::Time start = base::now();
    base::Time moved = start;
    for (std::size_t last = backlog(); last > backlog_wanted;) {
        for (int i = 0; i < 4; ++i) base::cpu_relax();
        const base::Time time = base::now();
        if (std::exchange(last, backlog()) != last) moved = time;
        if (time - moved > reader_pause) impatient_until_ = written_ + main_size;
        if (time - moved > reader_pause || time - start > longest_wait) return false;
    }
    return true;
}

bool Writer::populate(std::span<std::byte> room) {
    const bool spilling = rings_.spill_from != no_spill;
    std::byte* const ring = spilling ? rings_.spill : rings_.main;
    const auto part = spilling ? &Pages::Extent::spill : &Pages::Extent::main;
    const auto end = static_cast<std::uint32_t>(room.data() + room.size() - ring);
    pages_.used.*part = std::max(pages_.used.*part, end);
    std::uint32_t& known = pages_.populated.*part;
    if (BOOST_LIKELY(end <= known)) return true;
    const std::size_t more = (end - known + page - 1) / page * page;
    starved_ = starved_ || !guest::can_spare_memory(more) || !guest::populate(ring + known, more);
    if (!starved_) known += more;
    return !starved_;
}

// Decides which ring the next bytes go to, and returns how many of `wanted` fit there in one piece.
std::size_t Writer::make_room(std::size_t wanted, bool may_spin) {
    const bool spilling = rings_.spill_from != no_spill;
    free_until_ = 0;
    if (backlog() != 0 && may_spin && (spilling || backlog() + wanted > main_size)) {
        await_reader(spilling ? 0 : main_size - wanted);
    }
    const std::size_t waiting = written_ - consumed_;
    if (waiting == 0) {
        restart();
    } else if (!spilling && waiting + wanted > main_size && waiting < limit_) {
        rings_.spill_from = written_;
        pipe_.spill_from.store(written_, std::memory_order_relaxed);
    }
    deepest_ = std::max<std::uint32_t>(deepest_, waiting);
    if (waiting >= limit_) return 0;
    const std::span<std::byte> room = rings_.at(written_);
    const std::size_t count = std::min({wanted, limit_ - waiting, room.size()});
    return populate(room.first(count)) ? count : 0;
}

std::size_t Writer::write(Cursor& data, bool may_spin, Alarms& alarms) {
    std::size_t count = std::min(data.remaining(), piece_size);
    const bool large = base::can_copy_past_cache && count >= StoreChoice::least_piece;
    const bool timed = large && stores_.timed();
    const base::Time start = timed ? base::now() : base::Time{};
    const bool looks = !fits_in_page(count);
    if (looks) {
        count = make_room(count, may_spin && in_page() + count >= page);
        if (count == 0) return 0;
    }
    const std::span<std::byte> room = rings_.at(written_);
    Cursor rest = data;
    if (large && stores_.past_cache()) {
        rest.copy_past_cache_to(room.data(), count);
    } else {
        rest.copy_to(room.data(), count);
    }
    if (BOOST_UNLIKELY(!publish(room, count, alarms))) return 0;
    data = rest;
    // After a long write, a short one may be the next message's header, which must start again.
    if (looks && count < page && rings_.spill_from == no_spill) {
        free_until_ =
            std::min(written_ + (page - in_page()) % page, consumed_ + std::min(main_size, limit_));
    }
    if (large) stores_.on_piece(count, timed ? base::now() - start : base::Duration{});
    return count;
}

std::size_t Writer::write_file(const FileRange& range, bool may_spin, Alarms& alarms) {
    const bool large = base::can_copy_past_cache &&
                       std::min(range.length, range.scratch.size()) >= StoreChoice::least_piece;
    const bool timed = large && stores_.timed();
    const base::Time start = timed ? base::now() : base::Time{};
    // The kernel's copy goes through the cache. Twice the usual piece, since each costs a system
    // call.
    const bool by_scratch = large && stores_.past_cache();
    const std::size_t most = by_scratch ? range.scratch.size() : 2 * piece_size;
    const std::size_t wanted = make_room(std::min(range.length, most), may_spin);
    if (wanted == 0) return 0;
    const std::span<std::byte> room = rings_.at(written_);
    const iovec vector{(by_scratch ? range.scratch : room).data(), wanted};
    const long count =
        sys::call(SYS_preadv2, range.file, &vector, 1, range.position, 0, RWF_NOWAIT);
    if (count <= 0) return 0;
    if (by_scratch) base::copy_past_cache(room.data(), range.scratch.data(), count);
    if (!publish(room, count, alarms)) return 0;
    if (large) stores_.on_piece(count, timed ? base::now() - start : base::Duration{});
    return count;
}

void Writer::want_room() {
    const std::uint64_t wake_at = written_ - std::min<std::uint64_t>(written_, low_water());
    if (pipe_.room_wanted.load() != wake_at) pipe_.room_wanted.store(wake_at);
}

std::span<const std::byte> Writer::retained(std::uint64_t offset) const {
    const std::span<const std::byte> bytes = rings_.at(offset);
    return bytes.first(std::min<std::uint64_t>(bytes.size(), written_ - offset));
}

bool Writer::trim() {
    const std::size_t used = std::exchange(pages_.used, {}).size();
    if (pages_.populated.size() <= page) return false;
    return 2 * used > pages_.populated.size() || !free_pages();
}

bool Writer::free_pages() {
    if (backlog() != 0) return false;
    restart();
    rings_.free_pages();
    pages_.populated = {};
    return true;
}

}  // namespace rs::shm
