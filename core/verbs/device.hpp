// What a process has on one RDMA device, and the events of the queue pairs that share it.
//
// The context is our own. librdmacm's is cached for the life of the library, so a forked child
// would inherit one whose doorbell pages it lacks; and its events may be the program's.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "core/reactor/service.hpp"
#include "core/verbs/doorbell_cost.hpp"
#include "core/verbs/queue_pair.hpp"

namespace rs::verbs {

inline bool is_iwarp(const ibv_context* context) {
    return context->device->transport_type == IBV_TRANSPORT_IWARP;
}

// Get one from CmId::device(). It fails its queue pairs soon after the last CmId has closed.
class Device : public base::RefCounted {
public:
    Device();

    [[nodiscard]] ibv_context* context() const { return context_.get(); }
    [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
    [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
    [[nodiscard]] bool is_iwarp() const { return iwarp_; }
    // Whether the kernel does its work, on the program's processors.
    [[nodiscard]] bool is_soft() const { return soft_; }
    // State, MTU, LID and link layer. 0 or -errno.
    int query_port(std::uint8_t port, ibv_port_attr& attributes) const;

private:
    friend class QueuePair;
    friend class Session;

    ~Device() override = default;

    int open(ibv_context* cm_context);
    // Stops the watches, and fails any queue pair that is left.
    void retire();
    // Spreads the interrupts of a host's processes and connections over its processors.
    int next_vector();
    // Under any lock: brings the next tick forward.
    void hurry();
    void on_channel();
    void on_tick();
    void on_async_event();
    void fail_queue_pairs(const ibv_async_event& event);

    ibv_context* cm_context_ = nullptr;  // librdmacm's, which names the device
    Owner<ibv_context> context_;
    Owner<ibv_pd> domain_;
    Owner<ibv_comp_channel> channel_;
    ibv_device_attr limits_{};
    bool iwarp_ = false;
    bool soft_ = false;
    bool posts_directly_ = false;  // known to make no system call for it
    DoorbellCost doorbell_cost_;
    std::atomic<bool> retired_{false};
    std::atomic<bool> hurried_{false};
    std::atomic<unsigned> vectors_{0};

    // Never taken by a send or a receive. After a socket's lock, before a queue pair's.
    guest::Mutex mutex_;
    std::unordered_map<const ibv_cq*, QueuePair*> queue_pairs_;
    base::List<QueuePair, QueuePair> ticking_;

    reactor::Watch channel_watch_;
    reactor::Watch async_watch_;
    reactor::Task tick_;
};

}  // namespace rs::verbs
