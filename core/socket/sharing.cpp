#include "core/socket/sharing.hpp"

#include <sys/epoll.h>
#include <sys/mman.h>

#include <bit>

#include "core/base/futex.hpp"
#include "core/base/local_name.hpp"
#include "core/base/pages.hpp"
#include "core/base/random.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/fork.hpp"
#include "core/reactor/metronome.hpp"
#include "core/reactor/spinner.hpp"
#include "core/status/off_switch.hpp"

namespace rs {
namespace {

using namespace std::chrono_literals;

// A word is: owner's door (32 bits), lossy (1), barred (1), users (30). Two sockets that come to
// share a word only keep each other on the kernel, so words need no keys and are never freed.
constexpr std::uint64_t users_mask = (1ULL << 31) - 1;
constexpr std::uint64_t barred_bit = 1ULL << 30;  // counts as users who never quit
constexpr std::uint64_t lossy_bit = 1ULL << 31;
constexpr std::uint64_t absent_owner = 2ULL << 32;  // a door's number is odd
static_assert(std::endian::native == std::endian::little, "the futex is the word's upper half");

struct Table {
    static constexpr std::uint32_t size = 1U << 18;
    reactor::YieldRecord yields;
    Precedents precedents;
    alignas(64) std::atomic<std::uint32_t> next;
    alignas(64) std::atomic<std::uint64_t> words[size];
};

constinit std::atomic<Table*> table{nullptr};
constinit std::atomic<std::uint32_t> forks{0};
constinit std::atomic<void (*)()> knock_handler{nullptr};

// A full one stays mapped, for the sockets that have their words there.
Table* begin_table() {
    std::byte* address = base::map_pages(sizeof(Table), MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE);
    if (address == nullptr) return nullptr;
    sys::call(SYS_madvise, address, sizeof(Table), MADV_DONTDUMP);
    return table = reinterpret_cast<Table*>(address);
}

std::uint32_t owner_of(std::uint64_t word) {
    return static_cast<std::uint32_t>(word >> 32);
}

const void* owner_half(const std::atomic<std::uint64_t>* word) {
    return reinterpret_cast<const std::uint32_t*>(word) + 1;
}

base::LocalName door_name(std::uint32_t id) {
    return base::LocalName("%s%08x", status::door_prefix, id);
}

// Open while this process has claims, and for as long afterwards as its spare lanes last. A knock
// carries nothing, so anyone may send one.
class Door : public base::RefCounted, private guest::Resident {
public:
    [[nodiscard]] std::uint32_t id() const { return id_; }

    int open() {
        const guest::Lock lock(mutex_);
        if (!fd_) {
            int result = fd_.open([] { return base::open_local_socket(SOCK_DGRAM); });
            id_ = static_cast<std::uint32_t>(base::random_number()) | 1U;
            if (result == 0) result = door_name(id_).bind(fd_.get());
            if (result == 0)
                result = watch_.start(fd_.get(), EPOLLIN, reactor::Watch::Queue::service);
            if (result < 0) {
                fd_.reset();
                return result;
            }
            // Whoever changes it from now on finds this door.
            status::read_off_switch();
        }
        ++claims_;
        return 0;
    }

    void close() {
        const guest::Lock lock(mutex_);
        if (--claims_ != 0) return;
        metronome_.post(closing_);
        guest::enrol(*this);
    }

private:
    void settle(Occasion /*occasion*/) override {
        const guest::Lock lock(mutex_);
        if (claims_ != 0) return;
        metronome_.cancel(closing_);
        watch_.stop();
        fd_.reset();
    }

    void answer() {
        {
            const guest::Lock lock(mutex_);
            for (int i = 0; i < 1024 && sys::call(SYS_recvfrom, fd_.get(), nullptr, 0, 0) >= 0;
                 ++i) {
            }
        }
        if (auto* handler = knock_handler.load()) handler();
    }

    guest::Mutex mutex_;
    guest::Fd fd_;
    reactor::Watch watch_{*this, [this](std::uint32_t /*events*/) { answer(); }};
    reactor::Metronome metronome_{tuning::spare_time};
    reactor::Metronome::Beat closing_{*this, [this] { settle(Occasion::vacate); }};
    unsigned claims_ = 0;
    std::atomic<std::uint32_t> id_{0};
};

constinit guest::PerProcess<Door> door;

struct Forking {
    guest::Mutex mutex;
};
constinit guest::PerProcess<Forking> forking;

int knock(std::uint32_t id) {
    const long fd = base::open_local_socket(SOCK_DGRAM);
    if (fd < 0) return static_cast<int>(fd);
    const int result = door_name(id).connect(static_cast<int>(fd));
    if (result == 0) sys::call(SYS_sendto, fd, nullptr, 0, MSG_NOSIGNAL);
    sys::call(SYS_close, fd);
    return result;
}

}  // namespace

[[gnu::hot]] Precedents& precedents() {
    static constinit Precedents own;
    Table* shared = table.load(std::memory_order_acquire);
    return shared != nullptr ? shared->precedents : own;
}

std::uint32_t fork_count() {
    return forks;
}

[[gnu::hot]] void note_fork(void (*backfill_all)()) {
    const guest::Lock lock(forking->mutex);
    if (Table* first = forks == 0 ? begin_table() : nullptr) reactor::keep_yields_in(first->yields);
    if (forks.fetch_add(1) == 0) backfill_all();
}

[[gnu::hot]] void note_end_of_fork() {
    if (forks != 0) ++forks;
}

void set_knock_handler(void (*handler)()) {
    knock_handler = handler;
}

[[gnu::hot]] void Share::assign() {
    Table* shared = table;
    // That fork's child will have no table in common with us.
    is_beyond_reach_ = shared == nullptr && guest::fork_is_under_way();
    if (shared == nullptr) return;
    // The stride grows, since a pool of lasting connections has its words side by side.
    for (std::uint32_t attempt = 0; attempt < 256; ++attempt) {
        word_ = &shared->words[shared->next.fetch_add(1 + attempt * attempt) % Table::size];
        std::uint64_t word = word_->load();
        if (word == 0 || (word == barred_bit && word_->compare_exchange_strong(word, 0))) return;
    }
    // A process that is killed stays a user of its sockets' words for good.
    if (Table* another = begin_table()) word_ = &another->words[another->next++];
}

void Share::backfill() {
    if (word_ != nullptr || is_beyond_reach_) return;
    assign();
    if (word_ == nullptr) return;
    word_->fetch_add((joined_ ? 1 : 0) | (withdrawn_ ? absent_owner : 0) |
                     (claimed_ ? std::uint64_t{door->id()} << 32 | (lossy_ ? lossy_bit : 0) : 0));
}

void Share::join() {
    if (!std::exchange(joined_, true) && word_ != nullptr) word_->fetch_add(1);
}

[[gnu::hot]] bool Share::has_owner() const {
    return word_ != nullptr && !claimed_ && (word_->load() & ~users_mask) != 0;
}

bool Share::has_later_owner() const {
    const std::uint32_t owner = word_ != nullptr ? owner_of(word_->load()) : 0;
    return owner != 0 && owner != last_claimant_;
}

bool Share::owner_is_lossy() const {
    return word_ != nullptr && (word_->load() & lossy_bit) != 0;
}

Share::Owner Share::ask_owner() {
    while (word_ != nullptr) {
        std::uint64_t word = word_->load();
        const std::uint32_t owner = owner_of(word);
        if ((word & ~users_mask) == 0 || (owner != 0 && door.exists() && owner == door->id()))
            break;
        if (owner != 0 && knock(owner) != -ECONNREFUSED) return Owner::present;
        if (word_->compare_exchange_strong(word, word & users_mask))
            return (word & lossy_bit) != 0 ? Owner::lost_bytes : Owner::died;
    }
    return Owner::none;
}

Share::Owner Share::await_owner(base::Time deadline) {
    constexpr base::Duration knock_interval = 50ms;
    for (;;) {
        const Owner owner = ask_owner();
        const base::Time time = base::now();
        if (owner != Owner::present || time >= deadline) return owner;
        const timespec timeout = base::to_timespec(std::min(knock_interval, deadline - time));
        if (const std::uint32_t id = owner_of(word_->load()); id != 0)
            base::futex_wait(owner_half(word_), id, &timeout, base::FutexScope::shared);
    }
}

bool Share::set_lossy(bool lossy) {
    if (!claimed_ || lossy_ == lossy) return true;
    for (std::uint64_t word = word_ != nullptr ? word_->load() : 0; owner_of(word) != 0;) {
        if (lossy && (word & barred_bit) != 0) return false;
        if (word_->compare_exchange_weak(word, lossy ? word | lossy_bit : word & ~lossy_bit)) break;
    }
    lossy_ = lossy;
    return true;
}

bool Share::overtake_owner() {
    std::uint64_t word = word_->load();
    return (word & lossy_bit) == 0 && word_->compare_exchange_strong(word, word | barred_bit);
}

bool Share::barred() const {
    return word_ != nullptr && (word_->load() & barred_bit) != 0;
}

void Share::depose_owner() {
    if (has_owner()) clear_owner(users_mask);
}

void Share::clear_owner(std::uint64_t kept_bits) {
    if (word_ != nullptr && (word_->fetch_and(kept_bits) & users_mask) != 0)
        base::futex_wake(owner_half(word_), INT_MAX, base::FutexScope::shared);
}

void Share::bar() {
    if (word_ != nullptr) word_->fetch_or(barred_bit);
}

bool Share::unbar() {
    return barred() && (word_->fetch_and(~barred_bit) & barred_bit) != 0;
}

void Share::quit() {
    if (std::exchange(joined_, false) && word_ != nullptr) word_->fetch_sub(1);
}

void Share::forget() {
    joined_ = claimed_ = withdrawn_ = false;
}

bool Share::contested() const {
    if (word_ == nullptr) return is_beyond_reach_ || (forks != 0 && table == nullptr);
    return (word_->load() & users_mask) > (joined_ ? 1U : 0U);
}

status::Reason Share::claim(bool lossy) {
    if (claimed_) return status::Reason::none;
    if (contested()) return status::Reason::shared_by_fork;
    if (const int result = door->open(); result < 0) {
        return result == -EAGAIN ? status::Reason::no_thread : status::Reason::no_descriptors;
    }
    release();
    std::uint64_t alone = joined_ ? 1 : 0;
    if (word_ != nullptr &&
        !word_->compare_exchange_strong(
            alone, alone | std::uint64_t{door->id()} << 32 | (lossy ? lossy_bit : 0))) {
        door->close();
        return status::Reason::shared_by_fork;
    }
    claimed_ = true;
    last_claimant_ = door->id();
    lossy_ = lossy;
    return status::Reason::none;
}

void Share::withdraw() {
    if (!std::exchange(claimed_, false)) return;
    withdrawn_ = true;
    for (std::uint64_t word = word_ != nullptr ? word_->load() : 0; owner_of(word) != 0;) {
        if (word_->compare_exchange_weak(word, (word & users_mask) | absent_owner)) break;
    }
    door->close();
}

void Share::release() {
    if (withdrawn_ && word_ != nullptr && (word_->load() & ~users_mask) == absent_owner)
        clear_owner(users_mask);
    withdrawn_ = false;
    end_claim(users_mask);
}

void Share::forfeit() {
    if (claimed_ && word_ != nullptr) word_->fetch_or(lossy_bit);
    end_claim(users_mask | lossy_bit);
}

void Share::end_claim(std::uint64_t kept_bits) {
    if (!std::exchange(claimed_, false)) return;
    clear_owner(kept_bits);
    door->close();
}

}  // namespace rs
