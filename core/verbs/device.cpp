// A device's resources, and its asynchronous events. Completions are in completions.cpp.
#include "core/verbs/device.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "core/status/log.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

constexpr std::uint32_t soft_roce_vendor = 0xffffff;
constexpr std::uint32_t soft_iwarp_vendor = 0x626d74;

}  // namespace

Device::Device(base::Ref<DeviceLock> lock)
    : lock_(std::move(lock)),
      mutex_(lock_->mutex),
      channel_watch_(*this, [this](std::uint32_t /*events*/) { on_channel(); }),
      async_watch_(*this, [this](std::uint32_t /*events*/) { on_async_event(); }),
      tick_(*this, [this] { on_tick(); }) {}

Device::~Device() {
    for (const Queue& queue : queues_) {
        if (queue.unacknowledged != 0) {
            api().ibv_ack_cq_events(queue.queue.get(), queue.unacknowledged);
        }
    }
}

int Device::open(ibv_context* cm_context) {
    cm_context_ = cm_context;
    iwarp_ = cm_context->device->transport_type == IBV_TRANSPORT_IWARP;
    {
        const ForeignCall call;
        context_.reset(api().ibv_open_device(cm_context->device));
        if (!context_) return last_error();
        if (context_->cmd_fd >= 0) {
            if (const int error = guest::hide_descriptor(context_->cmd_fd)) return error;
        }
        if (const int error = hide_and_unblock(context_->async_fd)) return error;
        if (const int error = api().ibv_query_device(context_.get(), &limits_)) return -error;
        soft_ = limits_.vendor_id == soft_roce_vendor || limits_.vendor_id == soft_iwarp_vendor;
        domain_.reset(api().ibv_alloc_pd(context_.get()));
        if (!domain_) return last_error();
        channel_.reset(api().ibv_create_comp_channel(context_.get()));
        if (!channel_) return last_error();
        if (const int error = hide_and_unblock(channel_->fd)) return error;
    }
    const int error =
        async_watch_.start(context_->async_fd, EPOLLIN, reactor::Watch::Queue::service);
    return error != 0 ? error
                      : channel_watch_.start(channel_->fd, EPOLLIN, reactor::Watch::Queue::bell);
}

void Device::retire() {
    const guest::Lock lock(mutex_);
    if (retired_.exchange(true)) return;
    channel_watch_.stop();
    async_watch_.stop();
    tick_.cancel();
    drain();
    fail(0);
}

int Device::query_port(std::uint8_t port, ibv_port_attr& attributes) const {
    const ForeignCall call;  // old kernels answer through sysfs
    attributes = {};
    return -api().query_port(context_.get(), port, &attributes);
}

// A completion queue that overruns is dead, so each queue pair reserves room for all its requests.
// When that runs out we add a larger queue: not every device can resize one.
int Device::reserve(std::uint32_t entries, std::size_t& queue) {
    constexpr std::uint32_t first_size = 1024;
    const auto fits = [entries](const Queue& candidate) { return candidate.room >= entries; };
    queue = std::find_if(queues_.begin(), queues_.end(), fits) - queues_.begin();
    Queue added;
    if (queue == queues_.size()) {
        const std::uint32_t wanted = first_size << std::min<std::size_t>(queue, 8);
        added.room = std::min<std::uint32_t>(std::max(wanted, entries), limits_.max_cqe);
        if (added.room < entries) return -ENOMEM;
        const guest::Foreign foreign;
        added.queue.reset(api().ibv_create_cq(context_.get(), static_cast<int>(added.room), nullptr,
                                              channel_.get(), 0));
        if (!added.queue) return last_error();
    }
    const guest::Lock lock(mutex_);
    if (added.queue) queues_.push_back(std::move(added));
    queues_[queue].room -= entries;
    ++queues_[queue].users;
    arm();
    drain();
    return 0;
}

void Device::fail(std::uint8_t port) {
    for (const auto& [number, queue_pair] : queue_pairs_) {
        if (port == 0 || queue_pair->port_ == port) queue_pair->consumer_.on_failure();
    }
}

void Device::on_async_event() {
    ibv_async_event event{};
    std::uint32_t number = 0;
    {
        const guest::Foreign foreign;
        if (api().ibv_get_async_event(context_.get(), &event) != 0) {
            if (errno == EAGAIN || errno == EINTR) return;
            event.event_type = IBV_EVENT_DEVICE_FATAL;
        } else {
            const ibv_event_type type = event.event_type;
            if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
                type == IBV_EVENT_QP_ACCESS_ERR) {
                number = event.element.qp->qp_num;
            }
            api().ibv_ack_async_event(&event);
        }
    }
    status::log_debug("RDMA device event %d", event.event_type);
    if (event.event_type == IBV_EVENT_DEVICE_FATAL) {
        retire();
        const ForeignCall call;
        drop_cm_context(cm_context_);
    } else if (event.event_type == IBV_EVENT_CQ_ERR) {
        retire();
    } else if (event.event_type == IBV_EVENT_PORT_ERR || number != 0) {
        const guest::Lock lock(mutex_);
        drain();
        if (number == 0) return fail(static_cast<std::uint8_t>(event.element.port_num));
        const auto found = queue_pairs_.find(number);
        if (found != queue_pairs_.end()) found->second->consumer_.on_failure();
    }
}

}  // namespace rs::verbs
