// State that a forked child must not inherit.
//
// A child gets no service thread, no internal descriptor and no usable verbs object. Whatever the
// parent made is abandoned there, never destroyed: another thread may have been changing it.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <new>

#include "core/guest/mutex.hpp"

namespace rs::guest {

// Starts at 1, and grows by one in each forked child.
extern constinit std::atomic<std::uint32_t> fork_epoch;

// Called around every fork, by core/process.
void before_fork();
void after_fork_in_parent();
void after_fork_in_child();

// Whether any child can have been made since the mark was taken.
std::uint32_t fork_mark();
bool no_fork_since(std::uint32_t mark);

// Whether this process was forked while another thread was in dlopen or dlclose. The next dlopen
// would abort.
bool loader_was_interrupted();

// Serialises first uses of PerProcess objects. A T's constructor may use another one.
[[gnu::cold]] void build_once(std::atomic<std::uint32_t>& epoch, void* storage,
                              void (*construct)(void*));

// A static T that is built on first use, built afresh in a forked child, and never destroyed.
template <typename T>
class PerProcess {
public:
    constexpr PerProcess() = default;

    T& get() {
        if (BOOST_UNLIKELY(!exists())) {
            build_once(epoch_, storage_, construct);
        }
        return *std::launder(reinterpret_cast<T*>(storage_));
    }
    T* operator->() { return &get(); }
    [[nodiscard]] bool exists() const {
        return epoch_.load(std::memory_order_acquire) == fork_epoch.load(std::memory_order_relaxed);
    }

private:
    [[gnu::hot]] static void construct(void* storage) { new (storage) T(); }

    std::atomic<std::uint32_t> epoch_{0};
    alignas(T) std::byte storage_[sizeof(T)]{};
};

}  // namespace rs::guest
