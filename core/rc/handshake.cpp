#include "core/rc/handshake.hpp"

#include <algorithm>

#include "core/status/log.hpp"

namespace rs::rc {
namespace {

constexpr auto accept_timeout = std::chrono::seconds(10);
// 7 means "for ever": by the standard for a receiver that is not ready, and on Soft-RoCE also for
// one that does not answer.
constexpr std::uint8_t retries = 6;
constexpr std::uint8_t rnr_retries = 7;
// 4.096 us << 17 is 0.54 s, so a send that is never acknowledged fails after 3.8 s.
constexpr std::uint8_t ack_timeout = 17;
// 0.64 ms. The CM's own choice is 655 ms.
constexpr std::uint8_t rnr_delay = 12;

const sockaddr* as_address(const sockaddr_storage& storage) {
    return reinterpret_cast<const sockaddr*>(&storage);
}

int error_of(const verbs::CmEvent& event) {
    switch (event.type) {
        case RDMA_CM_EVENT_REJECTED:
            return event.length >= version_refusal.size() &&
                           std::equal(version_refusal.begin(), version_refusal.end(),
                                      event.bytes.begin())
                       ? -EPROTONOSUPPORT
                       : -ECONNREFUSED;
        case RDMA_CM_EVENT_ADDR_ERROR:
            return event.status == -ENODEV ? -ENODEV : -EHOSTUNREACH;
        case RDMA_CM_EVENT_ROUTE_ERROR:
            return -EHOSTUNREACH;
        case RDMA_CM_EVENT_UNREACHABLE:
            return -ETIMEDOUT;
        case RDMA_CM_EVENT_DEVICE_REMOVAL:
            return -ENODEV;
        default:
            return -ECONNREFUSED;
    }
}

}  // namespace

Handshake::Handshake(base::Ref<Link> link, Done done)
    : link_(std::move(link)), done_(std::move(done)), task_(*this, [this] { on_task(); }) {}

int Handshake::dial(DialRequest request, const std::optional<LaneName>& lane, Done done,
                    base::Ref<Dial>& started) {
    const base::Ref<Link> link = base::make_ref<Link>();
    auto handshake =
        link ? base::make_ref<Handshake>(link, std::move(done)) : base::Ref<Handshake>();
    if (!handshake) return -ENOMEM;
    handshake->request_ = std::move(request);
    handshake->lane_ = lane;
    const int error = handshake->task_.post();
    if (error == 0) started = handshake;
    return error;
}

base::Ref<Handshake> Handshake::accept(verbs::CmEvent& event, const Hello& peer, const Sizes& sizes,
                                       Done done) {
    const base::Ref<Link> link = base::make_ref<Link>();
    auto handshake =
        link ? base::make_ref<Handshake>(link, std::move(done)) : base::Ref<Handshake>();
    if (!handshake) return {};
    handshake->step_ = Step::accepting;
    handshake->task_.post_after(accept_timeout);
    handshake->divert_events();
    link->cm().adopt(event);
    int error = -ENOMEM;
    try {
        error = handshake->answer(event.conn, peer, sizes);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): `error` says so
    }
    if (error != 0) {
        link->cm().reject({});
        handshake->error_ = error;
        handshake->task_.post();
    }
    return handshake;
}

void Handshake::cancel() {
    cancelled_ = true;
    task_.post();
}

// The pending task keeps this alive for as long as the link has the callback.
void Handshake::divert_events() {
    link_->divert_events([this](verbs::CmEvent& event) { on_event(event); });
}

void Handshake::on_task() {
    if (step_ == Step::done) return;
    if (step_ != Step::starting || cancelled_) return finish(error_);
    step_ = Step::resolving_address;
    task_.post_after(request_.timeout);
    divert_events();
    if (const int error = resolve_address()) return finish(error);
    restart_timer();
}

// Loading rdma-core and opening the device must not use up the time that the peer is given.
void Handshake::restart_timer() {
    task_.cancel();
    task_.post_after(request_.timeout);
    if (cancelled_) task_.post();
}

void Handshake::on_event(verbs::CmEvent& event) {
    const base::Ref<Handshake> self(this);
    if (event.type == RDMA_CM_EVENT_ADDR_CHANGE || error_ != -ETIMEDOUT) return;
    if (const int error = advance(event)) finish(error);
}

int Handshake::advance(verbs::CmEvent& event) {
    const rdma_cm_event_type type = event.type;
    if (step_ == Step::resolving_address && type == RDMA_CM_EVENT_ADDR_RESOLVED) {
        step_ = Step::resolving_route;
        return resolve_route();
    }
    if (step_ == Step::resolving_route && type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
        step_ = Step::connecting;
        return connect();
    }
    const bool established = type == RDMA_CM_EVENT_ESTABLISHED;
    if (step_ == Step::connecting && (established || type == RDMA_CM_EVENT_CONNECT_RESPONSE)) {
        if (const int error = on_reply(event)) return error;
    } else if (step_ != Step::accepting || !established) {
        status::log_debug("RDMA CM event %d, status %d, ends a handshake", type, event.status);
        return error_of(event);
    }
    finish(0);
    return 0;
}

int Handshake::resolve_address() {
    verbs::CmId& cm = link_->cm();
    if (const int error = cm.open(RDMA_PS_TCP)) return error;
    if (const int error = request_.shares_port ? cm.set_flag(RDMA_OPTION_ID_REUSEADDR, true) : 0)
        return error;
    const bool has_source = request_.source.ss_family != AF_UNSPEC;
    return cm.resolve_address(has_source ? as_address(request_.source) : nullptr,
                              as_address(request_.target), request_.timeout);
}

int Handshake::resolve_route() {
    if (request_.route.empty()) return link_->cm().resolve_route(request_.timeout);
    return link_->cm().set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, request_.route.data(),
                                  request_.route.size() * sizeof(ibv_path_data));
}

rdma_conn_param Handshake::parameters(const HelloBytes& hello) {
    rdma_conn_param parameters{};
    parameters.private_data = hello.bytes.data();
    parameters.private_data_len = hello.length;
    parameters.flow_control = 1;
    parameters.retry_count = retries;
    parameters.rnr_retry_count = rnr_retries;
    parameters.qp_num = link_->queue_pair().get()->qp_num;
    return parameters;
}

int Handshake::connect() {
    Hello hello;
    if (const int error = link_->open(request_.sizes, lane_, hello)) return error;
    const HelloBytes bytes = encode(hello, request_.target.ss_family == AF_IB);
    rdma_conn_param request = parameters(bytes);
    // The driver's opening message on iWARP may be an RDMA read.
    request.initiator_depth = link_->device().is_iwarp() ? 1 : 0;
    restart_timer();
    return link_->cm().connect(request);
}

int Handshake::on_reply(verbs::CmEvent& event) {
    const std::optional<Hello> peer = decode_hello(event.data(), false);
    if (!peer || !link_->start(*peer, false)) return -EPROTO;
    if (event.type == RDMA_CM_EVENT_ESTABLISHED) return 0;  // iWARP: the kernel has done the rest
    const int error = make_ready();
    return error != 0 ? error : link_->cm().establish();
}

int Handshake::answer(const rdma_conn_param& asked, const Hello& peer, const Sizes& sizes) {
    Hello hello;
    if (const int error = link_->open(sizes, peer.lane, hello)) return error;
    if (!link_->start(peer, true)) return -EPROTO;
    if (const int error = make_ready()) return error;
    const HelloBytes bytes = encode(hello, false);
    const ibv_device_attr& limits = link_->device().limits();
    rdma_conn_param reply = parameters(bytes);
    reply.responder_resources = std::min<int>(asked.responder_resources, limits.max_qp_rd_atom);
    reply.initiator_depth = std::min<int>(asked.initiator_depth, limits.max_qp_init_rd_atom);
    return link_->cm().accept(reply);
}

// INIT comes again because the CM allows remote writes only once it has a connection.
int Handshake::make_ready() {
    const ibv_device_attr& limits = link_->device().limits();
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        ibv_qp_attr wanted;
        int mask = 0;
        if (const int error = link_->cm().attributes_for(state, wanted, mask)) return error;
        // Each counts only where the mask names it.
        wanted.timeout = ack_timeout;
        wanted.min_rnr_timer = rnr_delay;
        wanted.retry_cnt = retries;
        wanted.rnr_retry = rnr_retries;
        wanted.max_rd_atomic = std::min<int>(wanted.max_rd_atomic, limits.max_qp_init_rd_atom);
        wanted.max_dest_rd_atomic = std::min<int>(wanted.max_dest_rd_atomic, limits.max_qp_rd_atom);
        if (const int error = link_->queue_pair().modify(wanted, mask)) return error;
    }
    return 0;
}

void Handshake::finish(int error) {
    step_ = Step::done;
    task_.cancel();
    const base::Ref<Link> link = std::move(link_);
    const Done done = std::exchange(done_, nullptr);
    const bool cancelled = cancelled_;
    if (error != 0 || cancelled) {
        link->abandon();
    } else {
        link->establish();
    }
    if (!cancelled) done(error == 0 ? link : base::Ref<Link>(), error);
}

}  // namespace rs::rc
