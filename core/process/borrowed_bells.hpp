#pragma once

#include "core/guest/fork.hpp"
#include "core/reactor/bell_set.hpp"

namespace rs::process {

// A BellSet for one sleep in poll. A thread gets the same one each time if it can, because its
// lanes may still be armed for that one.
class BorrowedBells {
public:
    explicit BorrowedBells(bool wanted) {
        static constinit guest::PerProcess<Pool> pool;
        static constinit thread_local unsigned usual __attribute__((tls_model("initial-exec"))) = 0;
        for (unsigned tried = 0; wanted && tried < pool_size; ++tried) {
            Slot& slot = pool->slots[usual];
            if (!slot.lent.exchange(true, std::memory_order_acquire)) {
                if (!slot.bells) slot.bells = base::make_ref<reactor::BellSet>();
                slot_ = &slot;
                return;
            }
            usual = (usual + 1) % pool_size;
        }
    }
    ~BorrowedBells() {
        if (slot_ != nullptr) slot_->lent.store(false, std::memory_order_release);
    }
    BorrowedBells(const BorrowedBells&) = delete;
    BorrowedBells& operator=(const BorrowedBells&) = delete;

    // Null if all are in use.
    [[nodiscard]] reactor::BellSet* get() const {
        return slot_ != nullptr ? slot_->bells.get() : nullptr;
    }

private:
    // Each costs descriptors on every link that it is used with.
    static constexpr unsigned pool_size = 16;

    struct Slot {
        alignas(64) std::atomic<bool> lent{false};
        base::Ref<reactor::BellSet> bells;
    };
    struct Pool {
        Slot slots[pool_size];
    };

    Slot* slot_ = nullptr;
};

}  // namespace rs::process
