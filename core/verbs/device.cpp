// A device's resources, and its asynchronous events. Completions are in completions.cpp.
#include "core/verbs/device.hpp"

#include <sys/epoll.h>

#include "core/status/log.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

constexpr std::uint32_t soft_roce_vendor = 0xffffff;
constexpr std::uint32_t soft_iwarp_vendor = 0x626d74;
constexpr std::uint32_t mellanox_vendor = 0x02c9;

// The event has been acknowledged, so what it points to may only be compared.
bool is_ended_by(const ibv_async_event& event, const ibv_qp& queue_pair, std::uint8_t port) {
    switch (event.event_type) {
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
            return event.element.qp == &queue_pair;
        case IBV_EVENT_CQ_ERR:
            return event.element.cq == queue_pair.send_cq;
        case IBV_EVENT_PORT_ERR:
            return event.element.port_num == port;
        case IBV_EVENT_LID_CHANGE:
        case IBV_EVENT_PKEY_CHANGE:
            // A connection finds out by itself. Datagrams would only vanish.
            return event.element.port_num == port && queue_pair.qp_type == IBV_QPT_UD;
        default:
            return event.event_type == IBV_EVENT_DEVICE_FATAL;
    }
}

}  // namespace

Device::Device()
    : channel_watch_(*this, [this](std::uint32_t /*events*/) { on_channel(); }),
      async_watch_(*this, [this](std::uint32_t /*events*/) { on_async_event(); }),
      tick_(*this, [this] { on_tick(); }) {}

int Device::open(ibv_context* cm_context) {
    cm_context_ = cm_context;
    iwarp_ = verbs::is_iwarp(cm_context);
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
        posts_directly_ = limits_.vendor_id == mellanox_vendor;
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
    if (retired_.exchange(true)) return;
    channel_watch_.stop();
    async_watch_.stop();
    fail_queue_pairs({{}, IBV_EVENT_DEVICE_FATAL});
    tick_.cancel();
}

int Device::query_port(std::uint8_t port, ibv_port_attr& attributes) const {
    const ForeignCall call;  // old kernels answer through sysfs
    attributes = {};
    return -api().query_port(context_.get(), port, &attributes);
}

int Device::next_vector() {
    const unsigned turn = guest::process_id() + vectors_++;
    return context_->num_comp_vectors > 1 ? static_cast<int>(turn % context_->num_comp_vectors) : 0;
}

void Device::fail_queue_pairs(const ibv_async_event& event) {
    const guest::Lock lock(mutex_);
    for (const auto& [queue, queue_pair] : queue_pairs_) {
        if (is_ended_by(event, *queue_pair->get(), queue_pair->port_)) queue_pair->fail();
    }
}

void Device::on_async_event() {
    ibv_async_event event{};
    {
        const guest::Foreign foreign;
        if (api().ibv_get_async_event(context_.get(), &event) == 0) {
            api().ibv_ack_async_event(&event);
        } else if (errno == EAGAIN || errno == EINTR) {
            return;
        } else {
            event.event_type = IBV_EVENT_DEVICE_FATAL;
        }
    }
    status::log_debug("RDMA device event %d", event.event_type);
    if (event.event_type != IBV_EVENT_DEVICE_FATAL) return fail_queue_pairs(event);
    retire();
    const ForeignCall call;
    drop_cm_context(cm_context_);
}

}  // namespace rs::verbs
