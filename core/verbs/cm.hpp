// RDMA CM identifiers. A process has one event channel, which the service thread reads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "core/base/address.hpp"
#include "core/base/clock.hpp"
#include "core/base/ref.hpp"
#include "core/verbs/api.hpp"
#include "core/verbs/device.hpp"

namespace rs::verbs {

class Session;

// A copy of an event, which has already been acknowledged.
struct CmEvent {
    rdma_cm_event_type type{};
    int status = 0;
    rdma_conn_param conn{};  // RDMA_PS_TCP. Its private_data is null: use data().
    rdma_ud_param ud{};      // RDMA_PS_UDP. Likewise.
    // CONNECT_REQUEST: the new identifier. Unless a CmId adopts it, it is rejected with `refusal`
    // as the private data, and destroyed.
    rdma_cm_id* request = nullptr;
    std::span<const std::byte> refusal;

    [[nodiscard]] std::span<const std::byte> data() const { return {bytes.data(), length}; }

    std::array<std::byte, 256> bytes{};
    std::size_t length = 0;
};

// Like reactor::Watch, it keeps its owner alive while open, and its callback runs on the service
// thread with no lock held, perhaps once more after reset(). Methods return 0 or -errno. They may
// be called on any thread, one at a time, but not under a queue pair's lock. They call malloc.
// After DEVICE_REMOVAL the owner must reset it. That event also comes, with status -EACCES, when a
// change of credentials has cut the process off from it. A forked child must abandon it.
class CmId : public base::ListNode<CmId> {
public:
    using Callback = std::function<void(CmEvent& event)>;

    CmId(base::RefCounted& owner, Callback callback)
        : owner_(owner), callback_(std::move(callback)) {}
    CmId(const CmId&) = delete;
    CmId& operator=(const CmId&) = delete;

    // Loads rdma-core if need be. -ENODEV without a device, -ELIBACC without the libraries.
    int open(rdma_port_space space);
    void adopt(CmEvent& request);
    // The caller must hold a reference to the owner.
    void reset();

    explicit operator bool() const { return id_ != nullptr; }
    // For reading addresses, the route and port_num. Do not use its `verbs`: see device().
    [[nodiscard]] rdma_cm_id* get() const { return id_; }
    // The device that it is bound to; -ENODEV if there is none, as with a wildcard address.
    int device(base::Ref<Device>& device);

    int set_option(int level, int name, const void* value, std::size_t length);
    int set_flag(int name, bool value);  // of level RDMA_OPTION_ID
    int bind(const sockaddr* address);
    int listen(int backlog);
    // It waits for an IP neighbour until reset(), so the owner must keep the time.
    int resolve_address(const sockaddr* source, const sockaddr* target);
    int resolve_route(base::Duration timeout);
    int attributes_for(ibv_qp_state state, ibv_qp_attr& attributes, int& mask);
    // Takes `queue_pair` to INIT, RTR or RTS with the attributes that the CM gives.
    int advance(QueuePair& queue_pair, ibv_qp_state state);
    // `parameters.qp_num` names the queue pair. On InfiniBand and RoCE, an RC connect is answered
    // by CONNECT_RESPONSE, after which the caller advances its queue pair and calls establish().
    int connect(rdma_conn_param parameters);
    int establish();
    // Data has come on an accepted connection, so ESTABLISHED need not wait for a lost message.
    int notify_established();
    int accept(rdma_conn_param parameters);
    int reject(std::span<const std::byte> data);
    int disconnect();

private:
    friend class Session;

    template <typename Call>
    int call(Call function);
    void deliver(CmEvent& event);

    base::RefCounted& owner_;
    Callback callback_;
    rdma_cm_id* id_ = nullptr;
    Session* session_ = nullptr;
    base::Address neighbour_;  // what resolve_address() was given
};

}  // namespace rs::verbs
