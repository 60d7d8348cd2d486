// One end of a seeded, verified, duplex stream that keeps leaving its lane.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <new>
#include <string>

#include "tests/support/base.hpp"

namespace rs::test {

// A value that forked children share with their parent.
template <typename T>
class Shared {
public:
    Shared() {
        void* memory =
            mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        expect(memory != MAP_FAILED, "a mapping");
        value_ = new (memory) T{};
    }
    Shared(const Shared&) = delete;
    Shared& operator=(const Shared&) = delete;
    ~Shared() { munmap(value_, sizeof(T)); }

    T* operator->() const { return value_; }
    T& operator*() const { return *value_; }

private:
    T* value_;
};

struct Progress {
    std::atomic<std::uint64_t> sent;
    std::atomic<std::uint64_t> received;
    std::atomic<std::uint64_t> promotions;  // times that sending was seen to move to the lane
};

// One thread may send while another receives.
class Traffic {
public:
    Traffic(int fd, std::uint64_t seed, Progress& progress);

    // One call of a random kind and size: its count, or -errno.
    long send_some(int flags);
    long receive_some(int flags);
    // Now and then asks for a return: mostly from the lane, sometimes on the way to it.
    void maybe_return();

private:
    int fd_;
    Progress& progress_;
    Random send_random_;
    Random receive_random_;
    unsigned size_bits_;
    bool on_lane_ = false;
    std::uint64_t received_at_promotion_ = 0;
    std::string buffer_;
};

// RSTEST_SEED, or 1. Suites count up from it, and name the seed that fails.
std::uint64_t first_seed();

}  // namespace rs::test
