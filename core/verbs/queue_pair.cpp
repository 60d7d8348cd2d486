#include "core/verbs/queue_pair.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/guest/fork.hpp"
#include "core/verbs/device.hpp"
#include "core/verbs/library.hpp"
#include "core/verbs/pinning.hpp"

namespace rs::verbs {
namespace {

// This variable turns off the locks on what a provider's queues share, such as doorbell pages.
struct CommonLock {
    CommonLock() {
        const char* value = std::getenv("MLX5_SINGLE_THREADED");
        needed = value != nullptr && value[0] == '1';
    }

    guest::Mutex mutex;
    bool needed;
};
constinit guest::PerProcess<CommonLock> common_lock;

// False if it is as shallow as is of any use.
bool halve(ibv_qp_cap& wanted) {
    constexpr std::uint32_t least_sends = 32;
    constexpr std::uint32_t least_receives = 52;
    if (wanted.max_send_wr <= least_sends && wanted.max_recv_wr <= least_receives) return false;
    const auto cut = [](std::uint32_t& depth, std::uint32_t least) {
        depth = std::max(depth / 2, std::min(depth, least));
    };
    cut(wanted.max_send_wr, least_sends);
    cut(wanted.max_recv_wr, least_receives);
    return true;
}

// About what a card pins for the three queues.
std::size_t pinned_for(const ibv_qp_cap& wanted) {
    return std::size_t{wanted.max_send_wr} * (512 + wanted.max_inline_data) +
           std::size_t{wanted.max_recv_wr} * 128;
}

// No attribute tells a device's largest inline size, so we halve ours until it is accepted.
int create(ibv_pd* domain, ibv_qp_init_attr& attributes, Owner<ibv_qp>& created) {
    for (ibv_qp_cap wanted = attributes.cap;; wanted.max_inline_data /= 2) {
        attributes.cap = wanted;
        created.reset(api().ibv_create_qp(domain, &attributes));
        if (created) return 0;
        if (errno != EINVAL || wanted.max_inline_data == 0) return last_error();
    }
}

}  // namespace

QueuePair::QueuePair(Consumer& consumer)
    : mutex_(common_lock->needed ? common_lock->mutex : own_mutex_), consumer_(consumer) {}

QueuePair::~QueuePair() {
    close();
}

int QueuePair::open(Device& device, ibv_qp_type type, std::uint8_t port, ibv_qp_cap wanted,
                    ibv_pd* domain) {
    close();
    const ibv_device_attr& limits = device.limits();
    const auto depth = static_cast<std::uint32_t>(std::min(limits.max_qp_wr, limits.max_cqe / 2));
    wanted.max_send_wr = std::min(wanted.max_send_wr, depth);
    wanted.max_recv_wr = std::min(wanted.max_recv_wr, depth);
    wanted.max_send_sge = std::min<std::uint32_t>(wanted.max_send_sge, limits.max_sge);
    wanted.max_recv_sge = std::min<std::uint32_t>(wanted.max_recv_sge, limits.max_sge);
    const Pinning pinning = device.soft_ ? Pinning() : api().pinning();
    while (!pinning.can_spare(pinned_for(wanted)) && halve(wanted)) continue;

    Owner<ibv_cq> queue;
    Owner<ibv_qp> queue_pair;
    // A card may count a send as several entries, so its reported limit promises nothing.
    for (const guest::Foreign foreign; !queue_pair;) {
        queue.reset();
        // One that overruns is dead, and a failure completes every request.
        queue.reset(api().ibv_create_cq(device.context(),
                                        static_cast<int>(wanted.max_send_wr + wanted.max_recv_wr),
                                        nullptr, device.channel_.get(), device.next_vector()));
        ibv_qp_init_attr attributes{};
        attributes.send_cq = attributes.recv_cq = queue.get();
        attributes.cap = wanted;
        attributes.qp_type = type;
        const int error =
            !queue ? last_error()
                   : create(domain != nullptr ? domain : device.domain(), attributes, queue_pair);
        if (error == 0) {
            wanted.max_inline_data = attributes.cap.max_inline_data;
        } else if ((error != -ENOMEM && error != -EINVAL) || !halve(wanted)) {
            const bool unpinnable = error == -ENOMEM && !pinning.can_spare(pinned_for(wanted));
            return unpinnable || error == -EPERM ? -ENOBUFS : error;
        }
    }

    const guest::Lock device_lock(device.mutex_);
    if (device.retired_) return -ENODEV;
    device.queue_pairs_.emplace(queue.get(), this);
    const guest::Lock lock(mutex_);
    device_ = base::Ref<Device>(&device);
    queue_ = std::move(queue);
    queue_pair_ = std::move(queue_pair);
    capacity_ = wanted;
    port_ = port;
    arm();
    return 0;
}

// Destroying is slow on a card, so it is done with no lock held, once nobody can poll.
void QueuePair::close() {
    const base::Ref<Device> device = device_;
    if (!device) return;
    Owner<ibv_cq> queue;
    Owner<ibv_qp> queue_pair;
    const guest::Lock device_lock(device->mutex_);
    device->queue_pairs_.erase(queue_.get());
    decltype(device->ticking_)::remove(*this);
    const guest::Lock lock(mutex_);
    queue = std::move(queue_);
    queue_pair = std::move(queue_pair_);
    device_ = {};
    armed_ = ticking_ = awaited_ = pressing_ = false;
}

int QueuePair::modify(ibv_qp_attr attributes, int mask) {
    const guest::Foreign foreign;
    return -api().ibv_modify_qp(queue_pair_.get(), &attributes, mask);
}

bool QueuePair::post_send(ibv_send_wr& first) {
    ibv_send_wr* refused = nullptr;
    if (device_->posts_directly_) return ibv_post_send(queue_pair_.get(), &first, &refused) == 0;
    const bool timed = device_->soft_ && device_->doorbell_cost_.wants_sample();
    const base::Time start = timed ? base::now() : base::Time{};
    const guest::Foreign foreign;  // the doorbell may be a write() to the device's descriptor
    const bool posted = ibv_post_send(queue_pair_.get(), &first, &refused) == 0;
    if (timed) device_->doorbell_cost_.add(base::now() - start);
    return posted;
}

}  // namespace rs::verbs
