// What a process has on one RDMA device, and the queue pairs that share it.
//
// The context is our own. librdmacm's is cached for the life of the library, so a forked child
// would inherit one whose doorbell pages it lacks; and its events may be the program's.
//
// Whoever polls finds every queue pair's completions, so the device's lock guards the state of
// all of them. It comes after a socket's lock, and before the service thread's.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "core/base/list.hpp"
#include "core/base/ref.hpp"
#include "core/guest/mutex.hpp"
#include "core/reactor/service.hpp"
#include "core/verbs/doorbell_cost.hpp"
#include "core/verbs/owner.hpp"

namespace rs::verbs {

class Device;

// The user of a queue pair. Called under the device's lock, on any thread, signal handlers
// included. Completions are delivered whether or not the program makes calls.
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
    explicit QueuePair(Consumer& consumer) : consumer_(consumer) {}
    QueuePair(const QueuePair&) = delete;
    QueuePair& operator=(const QueuePair&) = delete;
    ~QueuePair() { close(); }

    // These two take the device's lock, and call malloc. `wanted` is cut to the device's limits;
    // sends are signalled only on request. The queue pair starts in RESET, in the device's own
    // domain unless given another. 0 or -errno.
    int open(Device& device, ibv_qp_type type, std::uint8_t port, ibv_qp_cap wanted,
             ibv_pd* domain = nullptr);
    // Afterwards the consumer gets no call, and the device touches none of its buffers.
    void close();

    explicit operator bool() const { return queue_pair_ != nullptr; }
    [[nodiscard]] ibv_qp* get() const { return queue_pair_.get(); }
    // What may be used: never more than was wanted, but for the inline size.
    [[nodiscard]] const ibv_qp_cap& capacity() const { return capacity_; }
    int modify(ibv_qp_attr attributes, int mask);
    // Under the device's lock. False if the device refuses any of the list.
    [[nodiscard]] bool post_send(ibv_send_wr& first);

    // Under the device's lock. Set it before a thread sleeps on this queue pair, and clear it when
    // that thread has been woken. While any is set, completions are delivered without delay.
    void set_awaited(bool awaited);
    // Under the device's lock. Set it while written bytes wait for a completion to send them.
    void set_pressing(bool pressing) {
        if (pressing != pressing_) change_pressing();
    }

private:
    friend class Device;

    void change_pressing();

    Consumer& consumer_;
    base::Ref<Device> device_;
    Owner<ibv_qp> queue_pair_;
    ibv_qp_cap capacity_{};
    std::size_t queue_ = 0;  // which of the device's completion queues
    std::uint8_t port_ = 0;
    bool awaited_ = false;
    bool pressing_ = false;
};

// A device's lock, for those who still need it after letting the device go.
struct DeviceLock : base::RefCounted {
    guest::Mutex mutex;
};

// Get one from CmId::device(). It fails its queue pairs soon after the last CmId has closed.
class Device : public base::RefCounted {
public:
    explicit Device(base::Ref<DeviceLock> lock);

    guest::Mutex& mutex() { return mutex_; }
    [[nodiscard]] const base::Ref<DeviceLock>& lock() const { return lock_; }
    [[nodiscard]] ibv_context* context() const { return context_.get(); }
    [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
    [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
    [[nodiscard]] bool is_iwarp() const { return iwarp_; }
    // Whether the kernel does its work, on the program's processors.
    [[nodiscard]] bool is_soft() const { return soft_; }
    // State, MTU, LID and link layer. 0 or -errno.
    int query_port(std::uint8_t port, ibv_port_attr& attributes) const;

    // Under the lock: delivers the completions that are waiting. No system call.
    void poll();

private:
    friend class QueuePair;
    friend class Session;

    struct Queue {
        Owner<ibv_cq> queue;
        std::uint32_t room = 0;  // entries that no queue pair has reserved
        std::uint32_t users = 0;
        unsigned unacknowledged = 0;
        bool armed = false;
    };

    ~Device() override;

    int open(ibv_context* cm_context);
    // Stops the watches, and fails any queue pair that is left.
    void retire();
    int reserve(std::uint32_t entries, std::size_t& queue);
    void drain();
    void arm();
    void on_channel();
    bool count_wake();
    void post_tick();
    void on_tick();
    void on_async_event();
    void fail(std::uint8_t port);  // 0 means every port

    base::Ref<DeviceLock> lock_;
    guest::Mutex& mutex_;
    guest::Mutex setup_mutex_;  // serialises opening and closing of queue pairs; before mutex_
    ibv_context* cm_context_ = nullptr;  // librdmacm's, which names the device
    Owner<ibv_context> context_;
    Owner<ibv_pd> domain_;
    Owner<ibv_comp_channel> channel_;
    std::vector<Queue> queues_;
    std::unordered_map<std::uint32_t, QueuePair*> queue_pairs_;
    ibv_device_attr limits_{};
    bool iwarp_ = false;
    bool soft_ = false;
    DoorbellCost doorbell_cost_;
    std::atomic<bool> retired_{false};
    unsigned awaited_ = 0;
    unsigned pressing_ = 0;
    // Since the last tick, or arming while there is none.
    unsigned polls_ = 0;
    bool woke_sleeper_ = false;
    bool was_pressed_ = false;
    bool ticking_ = false;
    bool ticking_quickly_ = false;
    unsigned wakes_ = 0;
    base::Time lap_time_{};
    reactor::Watch channel_watch_;
    reactor::Watch async_watch_;
    reactor::Task tick_;
};

}  // namespace rs::verbs
