#include "core/ud/lookup.hpp"

namespace rs::ud {
namespace {

// A host without RDMA never answers, and the CM would wait for about a minute.
constexpr auto time_limit = std::chrono::seconds(2);
// What advance() returns when there is nothing more to wait for.
constexpr int complete = 1;

}  // namespace

Lookup::Lookup(base::RefCounted& owner, const base::Address& local, const base::Address& peer,
               const std::optional<Encoded>& question, Callback callback)
    : owner_(&owner),
      local_(local.with_port(0)),
      peer_(peer),
      question_(question),
      callback_(std::move(callback)) {}

base::Ref<Lookup> Lookup::start(base::RefCounted& owner, const base::Address& local,
                                const base::Address& peer, const std::optional<Encoded>& question,
                                Callback callback, base::Marking marking) {
    base::Ref<Lookup> lookup =
        base::make_ref<Lookup>(owner, local, peer, question, std::move(callback));
    if (lookup) lookup->result_.path.marking = marking;
    return lookup && lookup->task_.post() == 0 ? lookup : base::Ref<Lookup>();
}

void Lookup::cancel() {
    cancelled_ = true;
    task_.post();
}

void Lookup::on_task() {
    if (!owner_) return;
    if (cancelled_ || id_) return finish(-ETIMEDOUT);
    task_.post_after(time_limit);
    if (const int error = begin()) finish(error);
}

int Lookup::begin() {
    if (const int error = id_.open(RDMA_PS_UDP)) return error;
    verbs::mark(id_, result_.path.marking);
    return id_.resolve_address(local_.get(), service_address(peer_).get());
}

void Lookup::on_event(const verbs::CmEvent& event) {
    if (!id_) return;
    result_.answer = event.data();
    if (const int outcome = advance(event)) finish(outcome == complete ? 0 : outcome);
    result_.answer = {};
}

int Lookup::advance(const verbs::CmEvent& event) {
    switch (event.type) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            return id_.resolve_route(time_limit);
        case RDMA_CM_EVENT_ROUTE_RESOLVED: {
            const rdma_route& route = id_.get()->route;
            if (route.num_paths < 1) return -EHOSTUNREACH;
            result_.path.record = *route.path_rec;
            result_.path.roce_room = verbs::api().roce_room(local_, peer_);
            if (!question_) return complete;
            rdma_conn_param parameters{};
            parameters.private_data = question_->data.data();
            parameters.private_data_len = static_cast<std::uint8_t>(question_->size);
            return id_.connect(parameters);
        }
        case RDMA_CM_EVENT_ESTABLISHED:
            result_.path.attributes = event.ud.ah_attr;
            result_.queue_pair = event.ud.qp_num;
            return event.ud.qkey == RDMA_UDP_QKEY ? complete : -EPROTO;
        case RDMA_CM_EVENT_UNREACHABLE:
            // A positive status is that of an answer.
            return event.status > 0 ? -ECONNREFUSED : -ETIMEDOUT;
        case RDMA_CM_EVENT_DEVICE_REMOVAL:
            return -ENODEV;
        case RDMA_CM_EVENT_ADDR_CHANGE:
            return 0;
        default:
            return -EHOSTUNREACH;
    }
}

void Lookup::finish(int error) {
    const base::Ref<base::RefCounted> owner = std::move(owner_);
    task_.cancel();
    id_.reset();
    result_.error = error;
    if (!cancelled_) callback_(*this, result_);
}

}  // namespace rs::ud
