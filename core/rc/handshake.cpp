#include "core/rc/handshake.hpp"

#include <algorithm>

#include "core/guest/fork.hpp"
#include "core/rc/history.hpp"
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
// The CM repeats a lost packet after this, at the soonest.
constexpr auto cm_resend_time = std::chrono::milliseconds(4300);
// No RC queue pair has this number. The CM would take a real one's second use for a stale one.
constexpr std::uint32_t no_queue_pair = 1;
// The largest that fits in an Ethernet frame of the usual size.
constexpr std::uint8_t safe_mtu = IBV_MTU_1024;

// Hosts whose path has lost a larger packet. The service thread's.
struct NarrowHosts : Hosts {
    NarrowHosts() : Hosts(std::chrono::minutes(10)) {}
};
constinit guest::PerProcess<NarrowHosts> narrow_hosts;

bool carries(const verbs::CmEvent& event, const Refusal& refusal) {
    return event.length >= refusal.size() &&
           std::equal(refusal.begin(), refusal.end(), event.bytes.begin());
}

const sockaddr* as_address(const sockaddr_storage& storage) {
    return reinterpret_cast<const sockaddr*>(&storage);
}

int error_of(const verbs::CmEvent& event) {
    switch (event.type) {
        case RDMA_CM_EVENT_REJECTED:
            if (carries(event, knock_answer)) return -EISCONN;
            return carries(event, version_refusal) ? -EPROTONOSUPPORT : -ECONNREFUSED;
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
    handshake->peer_ = {as_address(request.target), sizeof request.target};
    handshake->first_of_two_ = request.timeout < cm_resend_time;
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
    handshake->peer_ = {&event.request->route.addr.dst_addr, sizeof(sockaddr_storage)};
    handshake->request_.sizes = sizes;
    handshake->lane_ = peer.lane;
    handshake->task_.post_after(accept_timeout);
    handshake->divert_events();
    link->cm().adopt(event);
    int error = -ENOMEM;
    try {
        error = handshake->answer(event.conn, peer, sizes);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): `error` says so
    }
    if (error != 0) {
        const Refusal why = declination(static_cast<std::uint8_t>(verbs::reason_for(error)));
        link->cm().reject(std::span(why).first(peer.lane && is_shortage(error) ? why.size() : 0));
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
    if (cancelled_ || (step_ != Step::starting && !start_again())) return finish(error_);
    step_ = Step::resolving_address;
    task_.post_after(request_.timeout);
    divert_events();
    if (const int error = resolve_address()) return finish(error);
    restart_timer();
}

bool Handshake::start_again() {
    if (step_ != Step::connecting || !std::exchange(first_of_two_, false)) return false;
    const base::Ref<Link> fresh = base::make_ref<Link>();
    if (!fresh) return false;
    std::exchange(link_, fresh)->abandon();
    hello_.reset();
    return true;
}

bool Handshake::wait_for_listener() {
    if (step_ != Step::connecting || !hello_ || !link_->device().is_iwarp() || cancelled_ ||
        !request_.next_try) {
        return false;
    }
    const std::optional<base::Duration> delay = request_.next_try();
    if (!delay) return false;
    step_ = Step::starting;
    task_.cancel();
    task_.post_after(*delay);
    return true;
}

// Loading rdma-core and opening the device must not use up the time that the peer is given.
void Handshake::restart_timer() {
    task_.cancel();
    task_.post_after(request_.timeout / (first_of_two_ && step_ == Step::connecting ? 2 : 1));
    if (cancelled_) task_.post();
}

void Handshake::on_event(verbs::CmEvent& event) {
    const base::Ref<Handshake> self(this);
    if (event.type == RDMA_CM_EVENT_ADDR_CHANGE || error_ != -ETIMEDOUT) return;
    const int error = advance(event);
    // iWARP's refusal by TCP, from rdma_connect itself or in an event. A listener's is another.
    const bool unheard = error == -ECONNREFUSED && (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED ||
                                                    (event.status == error && event.length == 0));
    if (error != 0 && !(unheard && wait_for_listener())) finish(error);
}

int Handshake::advance(verbs::CmEvent& event) {
    const rdma_cm_event_type type = event.type;
    if (step_ == Step::resolving_address && type == RDMA_CM_EVENT_ADDR_RESOLVED) {
        step_ = Step::resolving_route;
        return resolve_route();
    }
    if (step_ == Step::resolving_route && type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
        step_ = Step::connecting;
        keep_route();
        return connect();
    }
    const bool established = type == RDMA_CM_EVENT_ESTABLISHED;
    if (step_ == Step::connecting && !request_.knock &&
        (established || type == RDMA_CM_EVENT_CONNECT_RESPONSE)) {
        if (const int error = on_reply(event)) return error;
    } else if (step_ != Step::accepting || !established) {
        status::log_debug("RDMA CM event %d, status %d, ends a handshake", type, event.status);
        const auto code = std::to_integer<std::uint8_t>(event.bytes[3]);
        if (type == RDMA_CM_EVENT_REJECTED && carries(event, declination(code)))
            declined_ = status::declined_by_peer(code);
        return error_of(event);
    }
    // On iWARP, TCP finds the size that the path takes. A dialler on rdma-core could not fall back.
    link_->device().is_iwarp() || (step_ == Step::accepting && !peer_proves_) ? finish(0) : prove();
    return 0;
}

// The timer is for a card that takes longer than it should to give up.
void Handshake::prove() {
    link_->try_path(std::size_t{128} << mtu_, [self = base::Ref<Handshake>(this)](
                                                  Link::Trial trial) { self->on_trial(trial); });
    step_ = Step::proving;
    task_.cancel();
    task_.post_after(2 * accept_timeout);
    if (cancelled_) task_.post();
    link_->establish();
}

void Handshake::on_trial(Link::Trial trial) {
    if (step_ != Step::proving) return;
    if (trial != Link::Trial::lost) {
        // The peer hangs up when its own trial is lost.
        const bool gave_up = peer_proves_ && (lane_ || trial == Link::Trial::cut_short);
        return finish(gave_up && link_->poll().ending.reset ? -ECONNRESET : 0);
    }
    status::log_info("the RDMA path to %s loses packets of %d bytes", peer_.text().data(),
                     128 << mtu_);
    if (mtu_ > safe_mtu && peer_) narrow_hosts->add(peer_, base::now());
    finish(mtu_ > safe_mtu ? -EMSGSIZE : -ECOMM);
}

// On RoCE the CM's MTU is that of the dialler's interface alone.
int Handshake::find_mtus(Mtus& mtus) {
    if (link_->device().is_iwarp()) return 0;
    const rdma_cm_id& id = *link_->cm().get();
    ibv_port_attr port{};
    if (const int error = link_->device().query_port(id.port_num, port)) return error;
    mtus.port = mtus.path = std::clamp(port.active_mtu, IBV_MTU_256, IBV_MTU_4096);
    if (!peer_) return 0;
    if (narrow_hosts->contains(peer_, base::now())) mtus.path = std::min(mtus.path, safe_mtu);
    if (port.link_layer != IBV_LINK_LAYER_ETHERNET) return 0;
    const std::size_t room =
        verbs::api().roce_room({&id.route.addr.src_addr, sizeof(sockaddr_storage)}, peer_);
    while (mtus.path > IBV_MTU_256 && std::size_t{128} << mtus.path > room) --mtus.path;
    return 0;
}

int Handshake::resolve_address() {
    verbs::CmId& cm = link_->cm();
    if (const int error = cm.open(RDMA_PS_TCP)) return error;
    if (const int error = request_.shares_port ? cm.set_flag(RDMA_OPTION_ID_REUSEADDR, true) : 0)
        return error;
    verbs::mark(cm, request_.sizes.marking);
    const bool has_source = request_.source.ss_family != AF_UNSPEC;
    return cm.resolve_address(has_source ? as_address(request_.source) : nullptr,
                              as_address(request_.target));
}

int Handshake::resolve_route() {
    if (request_.route.empty()) return link_->cm().resolve_route(request_.timeout);
    return link_->cm().set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, request_.route.data(),
                                  request_.route.size() * sizeof(ibv_path_data));
}

// Only a path between LIDs is from the subnet administrator, and can be given to the CM.
void Handshake::keep_route() {
    const rdma_route& found = link_->cm().get()->route;
    if (request_.route.empty() && found.num_paths > 0 && found.path_rec->dlid != 0)
        request_.route = {verbs::to_path_data(*found.path_rec)};
}

rdma_conn_param Handshake::parameters(const HelloBytes& hello) {
    rdma_conn_param parameters{};
    parameters.private_data = hello.bytes.data();
    parameters.private_data_len = hello.length;
    parameters.flow_control = 1;
    parameters.retry_count = retries;
    parameters.rnr_retry_count = rnr_retries;
    parameters.qp_num = request_.knock ? no_queue_pair : link_->queue_pair().get()->qp_num;
    return parameters;
}

int Handshake::connect() {
    Hello hello;
    bool iwarp = false;
    if (request_.knock) {
        // Enough for any version to read it.
        hello = {.extension = extension_version,
                 .knock = true,
                 .declines = static_cast<std::uint8_t>(request_.declines),
                 .credits = 1,
                 .table = {0, 0, 2},
                 .buffer = {0, 0, 1},
                 .lane = lane_};
    } else {
        if (!hello_) {
            if (const int error = link_->open(request_.sizes, lane_, hello_.emplace()))
                return error;
        }
        hello = *hello_;
        iwarp = link_->device().is_iwarp();
        Mtus mtus;
        if (const int error = find_mtus(mtus)) return error;
        hello.mtu = mtus.path;
    }
    const HelloBytes bytes = encode(hello, request_.target.ss_family == AF_IB);
    rdma_conn_param request = parameters(bytes);
    // The driver's opening message on iWARP may be an RDMA read, and its TCP repeats what is lost.
    request.initiator_depth = iwarp ? 1 : 0;
    first_of_two_ = first_of_two_ && !iwarp;
    restart_timer();
    return link_->cm().connect(request);
}

int Handshake::on_reply(verbs::CmEvent& event) {
    const std::optional<Hello> peer = decode_hello(event.data(), false);
    if (!peer || !link_->start(*peer, false)) return -EPROTO;
    if (event.type == RDMA_CM_EVENT_ESTABLISHED) return 0;  // iWARP: the kernel has done the rest
    mtu_ = peer->mtu;
    peer_proves_ = peer->mtu != 0;
    const int error = make_ready();
    return error != 0 ? error : link_->cm().establish();
}

int Handshake::answer(const rdma_conn_param& asked, const Hello& peer, const Sizes& sizes) {
    Hello hello;
    if (const int error = link_->open(sizes, peer.lane, hello)) return error;
    if (!link_->start(peer, true)) return -EPROTO;
    Mtus mtus;
    if (const int error = find_mtus(mtus)) return error;
    mtu_ = std::min(peer.mtu, mtus.path);
    peer_proves_ = peer.mtu != 0;
    if (const int error = make_ready()) return error;
    // rdma-core cannot be told of a smaller one.
    if (mtus.port != 0 && mtu_ > mtus.port) return -EMSGSIZE;
    if (peer_proves_) hello.mtu = mtu_;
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
        if ((mask & IBV_QP_PATH_MTU) != 0) {
            if (mtu_ == 0 || mtu_ > wanted.path_mtu)
                mtu_ = std::clamp(wanted.path_mtu, IBV_MTU_256, IBV_MTU_4096);
            wanted.path_mtu = static_cast<ibv_mtu>(mtu_);
        }
        if ((mask & IBV_QP_AV) != 0)
            verbs::mark(wanted.ah_attr, link_->device(), request_.sizes.marking);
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
    const bool established = std::exchange(step_, Step::done) == Step::proving;
    task_.cancel();
    const base::Ref<Link> link = std::move(link_);
    const Done done = std::exchange(done_, nullptr);
    const bool cancelled = cancelled_;
    if (error != 0 || cancelled) {
        established ? link->close() : link->abandon();
    } else if (!established) {
        link->establish();
    }
    if (!cancelled) done(error == 0 ? link : base::Ref<Link>(), error);
}

}  // namespace rs::rc
