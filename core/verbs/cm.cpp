#include "core/verbs/cm.hpp"

#include "core/verbs/library.hpp"
#include "core/verbs/session.hpp"

namespace rs::verbs {
namespace {

// The kernel misses a neighbour's answer that comes before it has queued our request, and asks a
// silent neighbour only thrice. Either way it does nothing more until the time-out.
constexpr int neighbour_timeout_ms = 100;

int milliseconds(base::Duration duration) {
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(duration).count());
}

}  // namespace

int CmId::open(rdma_port_space space) {
    reset();
    const guest::Lock lock(cm_mutex());
    return Session::create_id(*this, space);
}

void CmId::adopt(CmEvent& request) {
    reset();
    const guest::Lock lock(cm_mutex());
    Session::adopt(*this, std::exchange(request.request, nullptr));
}

void CmId::reset() {
    if (id_ == nullptr) return;
    const auto owner = base::Ref<base::RefCounted>::adopt(&owner_);
    const auto session = base::Ref<Session>::adopt(session_);
    const guest::Lock lock(cm_mutex());
    session->destroy_id(*this);
}

int CmId::device(base::Ref<Device>& device) {
    const guest::Lock lock(cm_mutex());
    return id_ != nullptr ? session_->find_device(id_->verbs, device) : -ENODEV;
}

// Reading an event changes the identifier too, and any call may open librdmacm's context.
template <typename Call>
int CmId::call(Call function) {
    if (id_ == nullptr) return -EBADF;
    const guest::Lock lock(cm_mutex());
    const ForeignCall foreign;
    const int error = function() == 0 ? 0 : last_error();
    hide_cm_context(id_->verbs);
    return error;
}

int CmId::set_option(int level, int name, const void* value, std::size_t length) {
    return call(
        [&] { return api().rdma_set_option(id_, level, name, const_cast<void*>(value), length); });
}

int CmId::set_flag(int name, bool value) {
    const int number = value ? 1 : 0;
    return set_option(RDMA_OPTION_ID, name, &number, sizeof number);
}

int CmId::bind(const sockaddr* address) {
    return call([&] { return api().rdma_bind_addr(id_, const_cast<sockaddr*>(address)); });
}

int CmId::listen(int backlog) {
    return call([&] { return api().rdma_listen(id_, backlog); });
}

int CmId::resolve_address(const sockaddr* source, const sockaddr* target) {
    neighbour_ = {target, sizeof(sockaddr_in6)};
    return call([&] {
        return api().rdma_resolve_addr(id_, const_cast<sockaddr*>(source),
                                       const_cast<sockaddr*>(target), neighbour_timeout_ms);
    });
}

void CmId::deliver(CmEvent& event) {
    const bool unanswered = event.type == RDMA_CM_EVENT_ADDR_ERROR && event.status == -ETIMEDOUT;
    const base::Address neighbour = unanswered ? neighbour_ : base::Address();
    if (!neighbour || resolve_address(nullptr, neighbour.get()) != 0) callback_(event);
}

int CmId::resolve_route(base::Duration timeout) {
    return call([&] { return api().rdma_resolve_route(id_, milliseconds(timeout)); });
}

int CmId::attributes_for(ibv_qp_state state, ibv_qp_attr& attributes, int& mask) {
    attributes = {};
    attributes.qp_state = state;
    const int error = call([&] { return api().rdma_init_qp_attr(id_, &attributes, &mask); });
    attributes.qp_state = state;
    return error;
}

int CmId::advance(QueuePair& queue_pair, ibv_qp_state state) {
    ibv_qp_attr attributes;
    int mask = 0;
    const int error = attributes_for(state, attributes, mask);
    return error != 0 ? error : queue_pair.modify(attributes, mask);
}

int CmId::connect(rdma_conn_param parameters) {
    return call([&] { return api().rdma_connect(id_, &parameters); });
}

int CmId::establish() {
    return call([&] { return api().rdma_establish(id_); });
}

int CmId::notify_established() {
    return call([&] { return api().rdma_notify(id_, IBV_EVENT_COMM_EST); });
}

int CmId::accept(rdma_conn_param parameters) {
    return call([&] { return api().rdma_accept(id_, &parameters); });
}

int CmId::reject(std::span<const std::byte> data) {
    return call([&] {
        return api().rdma_reject(id_, data.data(), static_cast<std::uint8_t>(data.size()));
    });
}

int CmId::disconnect() {
    return call([&] { return api().rdma_disconnect(id_); });
}

}  // namespace rs::verbs
