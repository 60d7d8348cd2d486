#include "core/guest/fd.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <bit>
#include <climits>

#include "core/base/clock.hpp"
#include "core/base/futex.hpp"
#include "core/base/slots.hpp"
#include "core/base/tuning.hpp"

namespace rs::guest {
namespace {

// For files that libc opens where no hook can make room.
constexpr int spare_numbers = 4;
// One call of the program's can take this many.
constexpr int widest_step = 2;

constinit Mutex creation_mutex;
constinit Mutex registry_mutex;  // a leaf; guards the rest
constinit base::Slots<int> registry;
constinit base::List<HereditaryFd> hereditary;
constinit std::atomic<int> lowest{INT_MAX};
constinit std::atomic<int> frontier{INT_MAX};  // the lowest that the program has not passed
// A higher number would make the kernel's descriptor table, which fork copies, large.
constinit rlim_t ceiling = 32768;
constinit std::atomic<void (*)(int, int)> move_handler{nullptr};
constinit std::atomic<std::uint32_t> forks_under_way{0};
constinit std::atomic<base::Time> last_fork_began{};

// Before a change that a child could miss. Under either lock, which holds back the next fork.
void await_forks() {
    while (const std::uint32_t count = forks_under_way) {
        const base::Time deadline = last_fork_began.load() + tuning::longest_fork;
        if (base::now() >= deadline) return;
        const timespec timeout = base::time_left(deadline);
        base::futex_wait(&forks_under_way, count, &timeout);
    }
}

int duplicate_from(int fd, rlim_t start) {
    return sys::call_int(SYS_fcntl, fd, F_DUPFD_CLOEXEC, start);
}

// As near to the soft limit as possible, and never in the lower half. Above it would be out of the
// program's way, but raising the limit even for a moment shows to other threads and their children.
int duplicate_high(int fd) {
    const rlim_t limit = descriptor_limit();
    const auto top = static_cast<int>(std::min(limit, ceiling));
    // The step grows while the numbers are the program's.
    for (int number = top - spare_numbers - 1, step = 1; number >= top / 2; number -= step) {
        const bool is_ours = registry.get(number) != nullptr;
        if (!is_ours && sys::call(SYS_fcntl, number, F_GETFD) == -EBADF)
            return duplicate_from(fd, number);
        step = is_ours ? 1 : step + 1;
    }
    return limit >= 2 * ceiling ? duplicate_from(fd, ceiling) : -EMFILE;
}

int first_from(int number) {
    const int first = next_internal(number);
    return first < 0 ? INT_MAX : first;
}

// False if memory is short.
bool enter(int fd, int& number) {
    auto* slot = registry.slot(fd);
    if (slot == nullptr) return false;
    slot->store(&number);
    lowest = std::min(lowest.load(), fd);
    frontier = std::min(frontier.load(), fd);
    __atomic_store_n(&number, fd, __ATOMIC_RELAXED);
    return true;
}

// For one that must leave its number.
int duplicate_anywhere(int fd) {
    const int high = duplicate_high(fd);
    return high != -EMFILE ? high : duplicate_from(fd, 3);
}

// Points `number` at a registered duplicate of `fd`.
int place(int fd, int& number, int (*duplicate)(int) = duplicate_high) {
    await_forks();
    const int high = duplicate(fd);
    if (high < 0) return high;
    if (enter(high, number)) return 0;
    sys::call(SYS_close, high);
    return -ENOMEM;
}

// False for a number that a forked child has already closed.
bool withdraw(int& number) {
    if (registry.get(number) != &number) return false;
    await_forks();
    registry.slot(number)->store(nullptr);
    return true;
}

}  // namespace

rlim_t descriptor_limit() {
    return sys::limit(RLIMIT_NOFILE).rlim_cur;
}

DescriptorCreation::DescriptorCreation() : lock_(creation_mutex) {
    await_forks();
}

bool DescriptorCreation::would_wait() {
    return creation_mutex.is_held() || fork_is_under_way();
}

Mutex& descriptor_registry_mutex() {
    return registry_mutex;
}

int hide_descriptor(int& number) {
    const Lock lock(registry_mutex);
    const int low = number;
    if (registry.get(low) == &number) return 0;
    const int result = place(low, number);
    if (result == 0) sys::call(SYS_close, low);
    return result;
}

void unhide_descriptor(int& number) {
    const Lock lock(registry_mutex);
    withdraw(number);
}

Fd& Fd::operator=(Fd&& other) noexcept {
    if (this == &other) return *this;
    reset();
    if (!other) return *this;
    const Lock lock(registry_mutex);
    if (registry.get(other.number_) == &other.number_) {
        number_ = other.number_;
        registry.slot(number_)->store(&number_);
    }
    other.number_ = -1;
    return *this;
}

int Fd::take(int created) {
    if (created < 0) return created;
    const int result = duplicate(created);
    sys::call(SYS_close, created);
    return result;
}

int Fd::duplicate(int fd) {
    reset();
    const Lock lock(registry_mutex);
    return place(fd, number_);
}

[[gnu::hot]] void Fd::reset() {
    if (!*this) return;
    int doomed = -1;
    {
        const Lock lock(registry_mutex);
        if (withdraw(number_)) doomed = number_;
        __atomic_store_n(&number_, -1, __ATOMIC_RELAXED);
    }
    // Outside the lock: closing a socket with SO_LINGER may wait.
    if (doomed >= 0) sys::call(SYS_close, doomed);
}

int HereditaryFd::duplicate(int fd) {
    const Lock lock(registry_mutex);
    const int result = place(fd, number_);
    if (result == 0) hereditary.push_back(*this);
    return result;
}

void HereditaryFd::reset() {
    if (!*this) return;
    const Lock lock(registry_mutex);
    hereditary.remove(*this);
    withdraw(number_);
    sys::call(SYS_close, __atomic_exchange_n(&number_, -1, __ATOMIC_RELAXED));
}

[[gnu::hot]] bool is_internal(int fd) {
    return fd >= lowest.load(std::memory_order_relaxed) && registry.get(fd) != nullptr;
}

[[gnu::hot]] int next_internal(int from) {
    return registry.next(std::max(from, lowest.load()));
}

bool internal_within_limit() {
    const int first = next_internal(0);
    return first >= 0 && static_cast<rlim_t>(first) < descriptor_limit();
}

[[gnu::hot]] bool has_reached_internal(int fd) {
    if (BOOST_LIKELY(fd < frontier.load(std::memory_order_relaxed) - widest_step)) return false;
    if (this_thread.critical_depth != 0 || this_thread.foreign_depth != 0 || in_vfork_child())
        return false;
    const Lock lock(registry_mutex);
    frontier = first_from(frontier);
    return fd >= frontier - widest_step;
}

void keep_internal_above(int fd) {
    const Lock lock(registry_mutex);
    frontier = first_from(fd + widest_step + 1);
    ceiling = std::max(ceiling, std::min<rlim_t>(2 * std::bit_ceil<rlim_t>(fd), 1 << 30));
}

bool is_in_the_way(int fd) {
    if (static_cast<rlim_t>(fd) >= descriptor_limit()) return false;
    const DescriptorCreation creation;
    const int next = duplicate_from(fd, 0);
    if (next >= 0) sys::call(SYS_close, next);
    return next < 0 || next + spare_numbers + widest_step >= fd;
}

void on_move(void (*handler)(int from, int to)) {
    move_handler = handler;
}

int move_internal(int fd) {
    int moved = -1;
    {
        const Lock lock(registry_mutex);
        int* number = registry.get(fd);
        if (number == nullptr) return 0;
        if (const int result = place(fd, *number, duplicate_anywhere); result < 0) return result;
        registry.slot(fd)->store(nullptr);
        moved = *number;
    }
    if (auto* handler = move_handler.load()) handler(fd, moved);
    sys::call(SYS_close, fd);
    return 0;
}

[[gnu::hot]] void begin_fork() {
    const Lock creation(creation_mutex);
    const Lock placement(registry_mutex);
    last_fork_began = base::now();
    ++forks_under_way;
}

[[gnu::hot]] void end_fork() {
    --forks_under_way;
    if (creation_mutex.is_held() || registry_mutex.is_held())
        base::futex_wake(&forks_under_way, INT_MAX);
}

bool fork_is_under_way() {
    return forks_under_way != 0;
}

[[gnu::hot]] void close_internal_in_child() {
    forks_under_way = 0;
    creation_mutex.reset();
    registry_mutex.reset();
    for (HereditaryFd& kept : hereditary) withdraw(kept.number_);
    for (int fd = next_internal(0); fd >= 0; fd = next_internal(fd + 1)) {
        registry.slot(fd)->store(nullptr);
        sys::call(SYS_close, fd);
    }
    lowest = frontier = INT_MAX;
    for (HereditaryFd& kept : hereditary) enter(kept.number_, kept.number_);
}

}  // namespace rs::guest
