#include "core/verbs/owner.hpp"

#include "core/base/sys.hpp"
#include "core/status/log.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

// Nothing can be done about a failure, which is normal once the device has been removed.
template <typename T>
void destroy(const char* what, int (*function)(T*), T* object) {
    const guest::Foreign foreign;
    if (function(object) != 0) status::log_debug("could not destroy an RDMA %s", what);
}

}  // namespace

void Destroy::operator()(ibv_context* context) const {
    const ForeignCall call;
    guest::unhide_descriptor(context->cmd_fd);
    guest::unhide_descriptor(context->async_fd);
    destroy("context", api().ibv_close_device, context);
}

void Destroy::operator()(ibv_comp_channel* channel) const {
    const ForeignCall call;
    guest::unhide_descriptor(channel->fd);
    // This fails when a card has been unplugged, because its queues could not be destroyed.
    if (api().ibv_destroy_comp_channel(channel) != 0)
        sys::call(SYS_close, std::exchange(channel->fd, -1));
}

void Destroy::operator()(ibv_pd* domain) const {
    destroy("protection domain", api().ibv_dealloc_pd, domain);
}

void Destroy::operator()(ibv_cq* queue) const {
    destroy("completion queue", api().ibv_destroy_cq, queue);
}

void Destroy::operator()(ibv_qp* queue_pair) const {
    destroy("queue pair", api().ibv_destroy_qp, queue_pair);
}

void Destroy::operator()(ibv_mr* region) const {
    destroy("memory region", api().ibv_dereg_mr, region);
}

void Destroy::operator()(ibv_ah* handle) const {
    destroy("address handle", api().ibv_destroy_ah, handle);
}

}  // namespace rs::verbs
