// A queue pair with a completion queue and a lock of its own, so that connections share nothing on
// the data path and a poll costs the same however many there are.
//
// At every moment its completion queue is armed or the device's tick is pending for it, so nothing
// depends on the program's calls. The tick replaces arming while the program is busy and nobody
// sleeps: interrupts would then only wake the service thread, to do what the program is about to.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/base/clock.hpp"
#include "core/base/list.hpp"
#include "core/base/ref.hpp"
#include "core/guest/mutex.hpp"
#include "core/verbs/owner.hpp"

namespace rs::verbs {

class Device;

// The user of a queue pair. Called under its lock, on any thread, signal handlers included.
// Completions are delivered whether or not the program makes calls.
class Consumer {
public:
    virtual void on_completion(const ibv_wc& completion) = 0;
    // After a batch of on_completion calls: the place to post and to notify.
    virtual void after_completions() = 0;
    // The queue pair, its port or its device has failed. Close it soon, from an reactor::Task, and
    // drop everything else on the device: removing a soft device waits for that.
    virtual void on_failure() = 0;

protected:
    ~Consumer() = default;
};

class QueuePair : public base::ListNode<QueuePair> {
public:
    // Held, inside the lock, around a copy of `size` bytes. If that is long, the thread that serves
    // the whole device leaves this queue pair's events to the holder, and does not wait.
    class Copying {
    public:
        Copying(QueuePair& owner, std::size_t size) : owner_(size >= long_copy ? &owner : nullptr) {
            if (owner_ != nullptr) owner_->holder_ = Holder::copying;
        }
        ~Copying() {
            if (BOOST_UNLIKELY(owner_ != nullptr)) owner_->end_copy();
        }
        Copying(const Copying&) = delete;
        Copying& operator=(const Copying&) = delete;

    private:
        static constexpr std::size_t long_copy = 16384;

        QueuePair* owner_;
    };

    explicit QueuePair(Consumer& consumer);
    QueuePair(const QueuePair&) = delete;
    QueuePair& operator=(const QueuePair&) = delete;
    ~QueuePair();

    // Guards it and its consumer's state, also while it is closed. It comes after a socket's lock
    // and the device's, and before the service thread's.
    [[nodiscard]] guest::Mutex& mutex() const { return mutex_; }

    // These two take the lock, and call malloc. `wanted` is cut to what the device and the limit on
    // pinned memory allow; sends are signalled only on request. The queue pair starts in RESET, in
    // the device's own domain unless given another. 0 or -errno.
    int open(Device& device, ibv_qp_type type, std::uint8_t port, ibv_qp_cap wanted,
             ibv_pd* domain = nullptr);
    // Afterwards the consumer gets no call, and the device touches none of its buffers.
    void close();

    explicit operator bool() const { return queue_pair_ != nullptr; }
    [[nodiscard]] ibv_qp* get() const { return queue_pair_.get(); }
    // What may be used: never more than was wanted, but for the inline size.
    [[nodiscard]] const ibv_qp_cap& capacity() const { return capacity_; }
    int modify(ibv_qp_attr attributes, int mask);

    // The rest is called under the lock.

    // False if the device refuses any of the list.
    [[nodiscard]] bool post_send(ibv_send_wr& first);
    // Delivers the completions that are waiting. No system call.
    void poll();
    // Set it before a thread sleeps on this queue pair, then poll(); and clear it when that thread
    // has been woken. While it is set, completions are delivered without delay.
    void set_awaited(bool awaited) {
        awaited_ = awaited;
        if (awaited) arm();
    }
    // Set it while written bytes wait for a completion to send them.
    void set_pressing(bool pressing) {
        if (pressing != pressing_) change_pressing();
    }

private:
    friend class Device;

    enum class Holder : std::uint8_t { brief, copying, owes_a_look };

    void drain();
    void arm();
    void change_pressing();
    void end_copy();
    bool count_wake();
    // For the device, under its lock. Each returns whether the tick is to look after it.
    bool on_event();
    bool on_tick(bool& pressed);
    bool left_to_holder();
    void fail();

    guest::Mutex own_mutex_;
    guest::Mutex& mutex_;
    Consumer& consumer_;
    base::Ref<Device> device_;
    Owner<ibv_cq> queue_;
    Owner<ibv_qp> queue_pair_;
    ibv_qp_cap capacity_{};
    std::uint8_t port_ = 0;
    std::atomic<Holder> holder_{Holder::brief};
    bool armed_ = false;
    bool ticking_ = false;
    bool awaited_ = false;
    bool pressing_ = false;
    // Since the last tick, or arming while there is none.
    bool was_pressed_ = false;
    bool woke_sleeper_ = false;
    unsigned polls_ = 0;
    unsigned wakes_ = 0;
    base::Time lap_time_{};
};

}  // namespace rs::verbs
