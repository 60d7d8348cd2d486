// The thread that plays the cards, and what a fork does to them.
#include "tests/double/world.hpp"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "core/base/sys.hpp"

namespace rs::test_double {
namespace {

World* current = nullptr;

void replace_in_child() {
    auto* fresh = new World;
    fresh->cards = current->cards;
    fresh->next_number = current->next_number;
    current = fresh;
}

[[noreturn]] void play_cards(World& w) {
    std::unique_lock lock(w.mutex);
    for (;;) {
        if (!run_batch(w)) w.work.wait(lock);
        const std::chrono::microseconds delay(w.below(4) == 0 ? w.below(200) : 0);
        lock.unlock();
        std::this_thread::sleep_for(delay);
        lock.lock();
    }
}

}  // namespace

World& world() {
    [[maybe_unused]] static const int once = [] {
        current = new World;
        return pthread_atfork(nullptr, nullptr, replace_in_child);
    }();
    return *current;
}

void World::violate(const std::string& rule) {
    if (violations.find(rule) != std::string::npos) return;
    violations += rule + '\n';
    std::fprintf(stderr, "verbs double: %s\n", rule.c_str());
}

std::size_t World::pin(std::size_t bytes) {
    if (needs_fork_init) violate("pinned memory would be lost at a fork, without ibv_fork_init");
    bytes = (bytes + page_size - 1) / page_size * page_size;
    errno = ENOMEM;
    if (pinned + bytes > pinned_limit) return 0;
    pinned += bytes;
    return bytes;
}

bool Call::may_allocate(const Card* card) const {
    World& w = world();
    ++w.counts.fallible_calls;
    if (card != nullptr && card->removed) {
        errno = EIO;
        return false;
    }
    if (w.calls_until_failure == 0 || --w.calls_until_failure != 0) return true;
    w.failed_call = name_;
    errno = ENOMEM;
    return false;
}

bool run_batch(World& w) {
    bool worked = false;
    if (!w.wire.empty()) {
        worked = true;
        if (w.below(2) == 0) {
            const std::function<void()> message = std::move(w.wire.front());
            w.wire.pop_front();
            message();
        }
    }
    const std::size_t count = w.paused ? 0 : w.qps.size();
    const std::size_t first = count == 0 ? 0 : w.below(count);
    for (std::size_t i = 0; i < count; ++i) {
        Qp& qp = w.qps[(first + i) % count];
        for (std::size_t n = std::size_t{1} << w.below(8); n != 0 && step(qp); --n) worked = true;
    }
    return worked;
}

void wake_cards() {
    World& w = world();
    if (!w.has_thread) {
        w.has_thread = true;
        sigset_t all;
        sigset_t before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        std::thread(play_cards, std::ref(w)).detach();
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
    }
    w.work.notify_one();
}

int open_doorbell() {
    return sys::call_int(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_SEMAPHORE);
}

void ring(int doorbell) {
    const std::uint64_t one = 1;
    sys::call(SYS_write, doorbell, &one, sizeof one);
}

void silence(int doorbell) {
    std::uint64_t one = 0;
    sys::call(SYS_read, doorbell, &one, sizeof one);
}

void close_doorbell(int doorbell) {
    if (sys::call(SYS_close, doorbell) != 0) world().violate("a channel's descriptor was closed");
}

void await_doorbell(int doorbell) {
    if ((sys::call(SYS_fcntl, doorbell, F_GETFL) & O_NONBLOCK) != 0) return;
    pollfd entry{doorbell, POLLIN, 0};
    sys::call(SYS_ppoll, &entry, 1, nullptr, nullptr, 0);
}

}  // namespace rs::test_double
