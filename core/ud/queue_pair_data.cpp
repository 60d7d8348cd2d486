// Sending and receiving on a UD queue pair.
#include <poll.h>

#include <algorithm>
#include <cstring>

#include "core/base/sys.hpp"
#include "core/ud/queue_pair.hpp"

namespace rs::ud {
namespace {

constexpr std::size_t receive_batch = 16;
// A datagram's completion needs nothing from the peer, so only a dead port takes this long.
constexpr auto longest_flush = std::chrono::milliseconds(250);

}  // namespace

bool Route::usable() const {
    return handle_ != nullptr && queue_pair_->usable();
}

int Route::send(std::uint32_t remote_queue_pair, Bytes header, Cursor payload, bool urgent) const {
    if (!usable()) return -EIO;
    QueuePair& sender = *queue_pair_;
    const guest::Lock lock(sender.queue_pair_.mutex());
    // The last entry is kept for flush().
    if (sender.posted_ - sender.completed_ + 1 >= sender.queue_pair_.capacity().max_send_wr) {
        if (!sender.full_.exchange(true)) sender.full_since_ = base::now();
        return -EAGAIN;
    }
    const std::uint64_t unsignalled = sender.posted_ - sender.signalled_;
    return sender.send(*handle_, remote_queue_pair, header, payload,
                       unsignalled >= sender.queue_pair_.capacity().max_send_wr / 4, urgent);
}

int QueuePair::send(Route::Handle& handle, std::uint32_t remote, Bytes header, Cursor payload,
                    bool signal, bool urgent) {
    const ibv_qp_cap& capacity = queue_pair_.capacity();
    const std::size_t size = header.size() + payload.remaining();
    std::byte* buffer = send_memory_.data() + posted_ % capacity.max_send_wr * mtu_;
    payload.copy_to(std::copy(header.begin(), header.end(), buffer), payload.remaining());

    ibv_sge piece{reinterpret_cast<std::uintptr_t>(buffer), static_cast<std::uint32_t>(size),
                  send_memory_.lkey()};
    ibv_send_wr request{};
    request.wr_id = send_bit | (posted_ + 1);
    request.sg_list = &piece;
    request.num_sge = size != 0 ? 1 : 0;
    request.opcode = urgent ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
    if (signal) request.send_flags |= IBV_SEND_SIGNALED;
    if (size != 0 && size <= capacity.max_inline_data) request.send_flags |= IBV_SEND_INLINE;
    request.wr.ud = {handle.handle.get(), remote, RDMA_UDP_QKEY};
    if (!queue_pair_.post_send(request)) {
        on_failure();
        return -EIO;
    }
    handle.last_send = ++posted_;
    if (signal) signalled_ = posted_;
    last_handle_ = &handle;
    last_remote_ = remote;
    return 0;
}

void QueuePair::flush() {
    for (const base::Time deadline = base::now() + longest_flush;
         usable() && base::now() < deadline;) {
        {
            const guest::Lock lock(queue_pair_.mutex());
            queue_pair_.poll();
            if (completed_ == posted_) return;
            // Only a signalled send tells. Every receiver ignores an empty one.
            if (signalled_ != posted_)
                send(*last_handle_, last_remote_, {}, {nullptr, 0}, true, false);
        }
        sys::call(SYS_sched_yield);  // a soft device needs the processor
    }
}

void QueuePair::collect(Messages& messages) {
    const guest::Lock lock(queue_pair_.mutex());
    queue_pair_.poll();
    while (Message* message = arrived_.pop_front()) {
        retain();
        messages.push_back(*message);
    }
}

bool QueuePair::keep(Message& message) {
    QueuePair& self = *message.owner;
    const std::size_t reserved = std::min<std::size_t>(self.slots_.size() / 4, most_reserved);
    message.kept = self.kept_ + reserved < self.slots_.size();
    self.kept_ += message.kept ? 1 : 0;
    return message.kept;
}

void QueuePair::recycle(Message& message) {
    const auto self = base::Ref<QueuePair>::adopt(message.owner);
    self->kept_ -= std::exchange(message.kept, false) ? 1 : 0;
    if (!self->usable()) return;
    self->recycled_.push_back(message);
    if (++self->recycled_count_ < std::min(receive_batch, self->slots_.size() / 8)) return;
    const guest::Lock lock(self->queue_pair_.mutex());
    self->post_receives();
}

void QueuePair::post_receives() {
    ibv_sge pieces[receive_batch];
    ibv_recv_wr requests[receive_batch];
    recycled_count_ = 0;
    const guest::Foreign foreign;
    while (!recycled_.empty()) {
        std::size_t count = 0;
        for (; count < receive_batch && !recycled_.empty(); ++count) {
            const auto slot = static_cast<std::size_t>(recycled_.pop_front() - slots_.data());
            pieces[count] = {reinterpret_cast<std::uintptr_t>(receive_buffer(slot)),
                             static_cast<std::uint32_t>(grh_size + mtu_), receive_memory_.lkey()};
            requests[count] = {slot, requests + count + 1, &pieces[count], 1};
        }
        requests[count - 1].next = nullptr;
        ibv_recv_wr* refused = nullptr;
        if (ibv_post_recv(queue_pair_.get(), requests, &refused) != 0) return on_failure();
    }
}

void QueuePair::arm() {
    const guest::Lock lock(queue_pair_.mutex());
    queue_pair_.set_awaited(true);
    queue_pair_.poll();  // what came before the arming raises no event
}

// A queue pair hears every address of its port. On RoCE the buffer starts with the IP header,
// placed so that the destination comes last in either version.
bool QueuePair::is_for_us(const std::byte* header) const {
    if (port_.link_layer != IBV_LINK_LAYER_ETHERNET) return true;
    const in6_addr own = local_.as_v6();
    const std::size_t size = local_.family() == AF_INET ? sizeof(in_addr) : sizeof own;
    return std::memcmp(header + grh_size - size, &own.s6_addr[sizeof own - size], size) == 0;
}

void QueuePair::on_completion(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS) return on_failure();
    if ((completion.wr_id & send_bit) != 0) {
        completed_ = completion.wr_id & ~send_bit;
        if (full_.exchange(false)) edges_ |= POLLOUT;
        return;
    }
    Message& message = slots_[completion.wr_id];
    const std::size_t size =
        std::clamp<std::size_t>(completion.byte_len, grh_size, grh_size + mtu_);
    message.bytes = {receive_buffer(completion.wr_id) + grh_size, size - grh_size};
    if (!is_for_us(receive_buffer(completion.wr_id))) message.bytes = {};
    message.source_queue_pair = completion.src_qp;
    arrived_.push_back(message);
    if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0) {
        urgent_ = true;
    } else {
        edges_ |= POLLIN;
    }
}

void QueuePair::after_completions() {
    if (std::exchange(urgent_, false)) listener_.attention();
    if (edges_ == 0) return;
    queue_pair_.set_awaited(false);
    listener_.notify(std::exchange(edges_, 0));
}

void QueuePair::on_failure() {
    if (!usable_.exchange(false)) return;
    if (full_.exchange(false)) listener_.notify(POLLOUT);
    listener_.attention();
}

}  // namespace rs::ud
