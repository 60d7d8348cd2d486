#include "core/ud/responder.hpp"

namespace rs::ud {
namespace {

// The kernel turns away questions beyond this many that we have not yet taken.
constexpr int backlog = 64;

}  // namespace

int Responder::open() {
    int error = bind_datagram_id(id_, service_address(local_));
    if (error == 0) error = id_.listen(backlog);
    if (error != 0) close();
    return error;
}

void Responder::on_event(verbs::CmEvent& event) {
    if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL || event.type == RDMA_CM_EVENT_ADDR_CHANGE)
        close();
    if (event.request == nullptr || !is_open()) return;

    const rdma_addr& addresses = event.request->route.addr;
    const Answer answer =
        callback_(local_, {&addresses.dst_addr, sizeof addresses.dst_storage}, event.data());
    if (answer.queue_pair == 0) {
        refusal_ = answer.data;
        event.refusal = refusal_.bytes();
        return;
    }
    rdma_conn_param parameters{};
    parameters.private_data = answer.data.data.data();
    parameters.private_data_len = static_cast<std::uint8_t>(answer.data.size);
    parameters.qp_num = answer.queue_pair;
    // One answer ends the exchange. If it cannot be sent, destroying the identifier refuses.
    verbs::CmId request(*this, [](verbs::CmEvent& /*event*/) {});
    request.adopt(event);
    request.accept(parameters);
    request.reset();
}

}  // namespace rs::ud
