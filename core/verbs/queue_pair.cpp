#include <algorithm>

#include "core/verbs/device.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

// No attribute tells a device's largest inline size, so we halve ours until it is accepted.
int create(ibv_pd* domain, ibv_qp_init_attr& attributes, Owner<ibv_qp>& created) {
    const guest::Foreign foreign;
    for (ibv_qp_cap wanted = attributes.cap;; wanted.max_inline_data /= 2) {
        attributes.cap = wanted;
        created.reset(api().ibv_create_qp(domain, &attributes));
        if (created) return 0;
        if (errno != EINVAL || wanted.max_inline_data == 0) return last_error();
    }
}

}  // namespace

int QueuePair::open(Device& device, ibv_qp_type type, std::uint8_t port, ibv_qp_cap wanted,
                    ibv_pd* domain) {
    close();
    const ibv_device_attr& limits = device.limits();
    const auto depth = static_cast<std::uint32_t>(std::min(limits.max_qp_wr, limits.max_cqe / 2));
    wanted.max_send_wr = std::min(wanted.max_send_wr, depth);
    wanted.max_recv_wr = std::min(wanted.max_recv_wr, depth);
    wanted.max_send_sge = std::min<std::uint32_t>(wanted.max_send_sge, limits.max_sge);
    wanted.max_recv_sge = std::min<std::uint32_t>(wanted.max_recv_sge, limits.max_sge);
    int error = 0;
    {
        const guest::Lock setup(device.setup_mutex_);
        error = device.reserve(wanted.max_send_wr + wanted.max_recv_wr, queue_);
        if (error != 0) return error;
        device_ = base::Ref<Device>(&device);
        capacity_ = wanted;
        port_ = port;

        ibv_qp_init_attr attributes{};
        attributes.send_cq = attributes.recv_cq = device.queues_[queue_].queue.get();
        attributes.cap = wanted;
        attributes.qp_type = type;
        error = create(domain != nullptr ? domain : device.domain(), attributes, queue_pair_);
        capacity_.max_inline_data = attributes.cap.max_inline_data;

        const guest::Lock lock(device.mutex_);
        if (error == 0 && device.retired_) error = -ENODEV;
        if (error == 0) device.queue_pairs_.emplace(queue_pair_->qp_num, this);
    }
    if (error != 0) close();
    return error;
}

void QueuePair::close() {
    const base::Ref<Device> device = device_;
    if (!device) return;
    const guest::Lock setup(device->setup_mutex_);
    Owner<ibv_qp> closing;
    {
        const guest::Lock lock(device->mutex_);
        set_awaited(false);
        set_pressing(false);
        if (queue_pair_) device->queue_pairs_.erase(queue_pair_->qp_num);
        closing = std::move(queue_pair_);
        device_ = {};
    }
    closing.reset();  // slow on real cards, so not under the lock that the data path takes
    // Its last completions must be gone before its number or its room is used again.
    const guest::Lock lock(device->mutex_);
    device->drain();
    device->queues_[queue_].room += capacity_.max_send_wr + capacity_.max_recv_wr;
    --device->queues_[queue_].users;
}

int QueuePair::modify(ibv_qp_attr attributes, int mask) {
    const guest::Foreign foreign;
    return -api().ibv_modify_qp(queue_pair_.get(), &attributes, mask);
}

bool QueuePair::post_send(ibv_send_wr& first) {
    const bool timed = device_->soft_ && device_->doorbell_cost_.wants_sample();
    const base::Time start = timed ? base::now() : base::Time{};
    const guest::Foreign foreign;  // a soft device's doorbell is a write() to its descriptor
    ibv_send_wr* refused = nullptr;
    const bool posted = ibv_post_send(queue_pair_.get(), &first, &refused) == 0;
    if (timed) device_->doorbell_cost_.add(base::now() - start);
    return posted;
}

}  // namespace rs::verbs
