// The TCP client listens on the RDMA CM at its own address and port, and the server dials it. So
// any process that serves a connection can promote it, with no listener to share.
#include "core/rc/search.hpp"

#include <algorithm>
#include <cstring>

#include "core/base/random.hpp"
#include "core/guest/fork.hpp"
#include "core/rc/handshake.hpp"
#include "core/rc/history.hpp"
#include "core/rc/lane.hpp"
#include "core/rc/rendezvous.hpp"
#include "core/status/log.hpp"

namespace rs::rc {
namespace {

using status::Reason;
using std::chrono::milliseconds;

// The two ends reach their thresholds at slightly different moments.
constexpr milliseconds search_time{3000};
// After a failure each is known to have the library, so it is worth waiting for the fabric.
constexpr std::chrono::minutes recovery_time{10};
constexpr std::chrono::minutes eager_time{1};
constexpr milliseconds first_redial{5};
constexpr milliseconds retry_period{500};
constexpr milliseconds dial_timeout{3000};
constexpr int listen_backlog = 4;
constexpr unsigned most_accepts = 4;
// What a lane pins on a card at first, and once it carries bulk.
constexpr std::size_t pinned_by_new_lane = 32768;
constexpr std::size_t pinned_by_busy_lane = pinned_by_new_lane + 2 * Buffers::least_window;
// A dial may hold a queue pair; a search that waits, only an identifier.
constexpr unsigned most_dials = 64;
constexpr unsigned most_searches = 1024;

struct Searches {
    unsigned running = 0;
    unsigned dials = 0;
    Hosts silent{std::chrono::seconds(30)};  // they did not answer
    // On iWARP, a whole search found nothing listening there. Not for long, since a knock by TCP
    // misses a listener that a port mapper has moved.
    Hosts plain{std::chrono::seconds(30)};
};
constinit guest::PerProcess<Searches> searches;

sockaddr_storage storage_of(const base::Address& address) {
    sockaddr_storage storage{};
    std::memcpy(&storage, address.get(), address.length());
    return storage;
}

class RcSearch final : public Search {
public:
    RcSearch(const Endpoints& endpoints, base::Ref<Client> client)
        : endpoints_(endpoints),
          name_(name_of(endpoints)),
          client_(std::move(client)),
          cm_(*this, [this](verbs::CmEvent& event) { on_event(event); }),
          task_(*this, [this] { on_task(); }) {}

    void start() { task_.post(); }
    void cancel() override { stop(); }

private:
    enum class Step : std::uint8_t { starting, waiting_for_device, listening, dialling, done };

    using Route = std::vector<ibv_path_data>;

    void on_task() {
        try {
            if (step_ == Step::starting) return begin();
            if (step_ == Step::waiting_for_device) return bind();
            if (step_ == Step::dialling) return dial();
            if (step_ != Step::listening) return;
            // A handshake that is under way has its own time limit.
            if (!handshake_ && expired()) return refuse(Reason::peer_silent);
            task_.post_after(retry_period);
        } catch (const std::bad_alloc&) {
            refuse(Reason::no_memory);
        }
    }

    [[nodiscard]] bool recovering() const { return !declining() && history::of(name_).failed; }
    [[nodiscard]] bool declining() const { return declines_ != Reason::none; }
    [[nodiscard]] bool expired() const {
        return base::now() - started_ >= (recovering() ? milliseconds(recovery_time) : search_time);
    }

    void begin() {
        if (const Reason why = verbs::availability(); why != Reason::none) return refuse(why);
        if (!endpoints_.is_client && !recovering() &&
            searches->silent.contains(endpoints_.peer, base::now())) {
            return refuse(Reason::rdma_timeout);
        }
        const history::Past past = history::of(name_);
        if (past.starved && !verbs::api().pinning().has_room(pinned_by_busy_lane) &&
            !Link::give_way(pinned_by_busy_lane)) {
            declines_ = Reason::no_pinned_memory;
        }
        if (searches->running == most_searches) return refuse(Reason::searching, false);
        ++searches->running;
        step_ = Step::waiting_for_device;
        started_ = declining() ? base::now() : std::max(base::now(), past.rests_until);
        task_.post_at(started_);
    }

    void bind() {
        local_ = endpoints_.local;
        if (const int error = (endpoints_.is_client ? bind_listener : bind_dialler)(cm_, local_)) {
            return error == -ENODEV ? on_no_device() : fail(error);
        }
        peer_ = endpoints_.peer;
        if (peer_.is_loopback() || endpoints_.local.is_loopback()) {
            peer_ = local_.with_port(peer_.port());
        }
        if (is_iwarp(cm_) && !allows_iwarp(endpoints_.policy))
            return refuse(Reason::iwarp_not_asked);

        if (!recovering()) started_ = base::now();  // loading rdma-core may have taken a while
        if (endpoints_.is_client) {
            step_ = Step::listening;
            if (const int error = cm_.listen(listen_backlog)) return fail(error);
            task_.post_after(retry_period);
        } else {
            step_ = Step::dialling;
            name_.token = base::random_number();
            dial();
        }
    }

    void on_no_device() {
        if (!recovering() || expired()) return refuse(Reason::no_rdma_device);
        step_ = Step::waiting_for_device;
        cancel_handshake();
        task_.post_after(retry_period);
        cm_.reset();
    }

    Handshake::Done on_done() {
        return [self = base::Ref<RcSearch>(this)](const base::Ref<Link>& link, int error) {
            const base::Ref<Dial> handshake = self->take_handshake();
            if (handshake && handshake->declined() != Reason::none)
                self->peer_declined_ = handshake->declined();
            // If no answer came, the path may be at fault.
            const bool has_answered = error == -ECONNREFUSED || error == -EISCONN;
            self->route_ = handshake && has_answered ? handshake->route() : Route();
            link ? self->found(link) : self->on_handshake_failed(error);
        };
    }

    [[nodiscard]] Sizes sizes() const {
        Sizes sizes = lane_sizes();
        sizes.marking = endpoints_.marking;
        return sizes;
    }

    // It knocks first, so that a peer without the library costs no queue pair.
    void dial() {
        if (searches->dials == most_dials) {
            return expired() ? refuse(Reason::searching, false) : redial();
        }
        if (declining() && is_iwarp(cm_)) return refuse(declines_);
        const bool seems_plain =
            history::of(name_).unheard || searches->plain.contains(endpoints_.peer, base::now());
        if (is_iwarp(cm_) && seems_plain && !tcp_knock_.answered(peer_))
            return expired() ? refuse(Reason::rdma_refused) : redial();
        DialRequest request;
        request.source = storage_of(local_);
        request.target = storage_of(peer_);
        request.shares_port = local_.port() != 0;
        request.knock = !std::exchange(knocked_, false) && !is_iwarp(cm_);
        request.declines = declines_;
        request.sizes = sizes();
        request.route = route_;
        request.timeout = dial_timeout;
        request.next_try = [this] {
            return base::now() - started_ < search_time ? std::optional(next_delay())
                                                        : std::nullopt;
        };
        if (const int error = Handshake::dial(request, name_, on_done(), handshake_))
            return fail(error);
        ++searches->dials;
    }

    void on_event(verbs::CmEvent& event) {
        if (step_ == Step::done) return;
        if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) return on_no_device();
        // After a bond's failover, the address is another device's.
        if (event.type == RDMA_CM_EVENT_ADDR_CHANGE && step_ == Step::listening) {
            step_ = Step::waiting_for_device;
            task_.post();
            return cm_.reset();
        }
        if (event.type != RDMA_CM_EVENT_CONNECT_REQUEST || handshake_) return;

        const rdma_addr& addresses = event.request->route.addr;
        const base::Address source(&addresses.dst_addr, sizeof addresses.dst_storage);
        const std::optional<Hello> hello = decode_hello(event.data(), false);
        if (!source.same_host(peer_) || !hello || !hello->lane ||
            hello->lane->server_port != name_.server_port || hello->lane->digest != name_.digest) {
            return status::log_debug("refused an RDMA request from %s", source.text().data());
        }
        if (hello->extension != extension_version) {
            event.refusal = version_refusal;
            return refuse(Reason::peer_version);
        }
        if (declining()) {
            // In the event, which outlives this search.
            const Refusal why = declination(static_cast<std::uint8_t>(declines_));
            std::ranges::copy(why, event.bytes.begin());
            event.refusal = std::span(event.bytes).first(why.size());
            return refuse(declines_);
        }
        if (hello->knock) {
            event.refusal = knock_answer;
            if (hello->declines != 0) return refuse(status::declined_by_peer(hello->declines));
            // The dialler has yet to open its device.
            if (!std::exchange(knocked_, true) && !recovering()) started_ = base::now();
            return;
        }
        name_.token = hello->lane->token;
        ++accepts_;
        handshake_ = Handshake::accept(event, *hello, sizes(), on_done());
        if (!handshake_) refuse(Reason::no_memory);
    }

    void on_handshake_failed(int error) {
        if (error == -ENODEV) return on_no_device();
        if (declining() && (error == -EISCONN || peer_declined_ != Reason::none))
            return refuse(declines_);
        if (error == -EISCONN && step_ == Step::dialling) {
            knocked_ = true;
            task_.post();
            return;
        }
        const bool freeing = error == -ENOBUFS && Link::give_way(pinned_by_new_lane);
        if (freeing && accepts_ != 0) --accepts_;
        if (!freeing && is_shortage(error) && step_ == Step::dialling && !declining()) {
            declines_ = verbs::reason_for(error);
            task_.post();
            return;
        }
        const bool silent = error == -ETIMEDOUT || error == -EHOSTUNREACH;
        // On iWARP the CM may pick a source port that TCP is using.
        const bool passing = error == -ECONNREFUSED || error == -ECONNRESET ||
                             error == -EADDRINUSE || error == -EMSGSIZE || freeing ||
                             (silent && recovering());
        if (error == -ECONNRESET && step_ == Step::dialling) ++accepts_;
        if (passing && !expired() && accepts_ < most_accepts) {
            if (step_ == Step::dialling) redial();
            return;
        }
        if (silent && step_ == Step::dialling) searches->silent.add(endpoints_.peer, base::now());
        if (error == -ECONNREFUSED && step_ == Step::dialling && is_iwarp(cm_)) {
            history::unheard(name_);
            searches->plain.add(endpoints_.peer, base::now());
        }
        fail(error);
    }

    void redial() { task_.post_after(next_delay()); }

    base::Duration next_delay() {
        const milliseconds longest = (base::now() - started_ < eager_time ? 2 : 10) * retry_period;
        return std::exchange(redial_delay_, std::min(4 * redial_delay_, longest));
    }

    base::Ref<Dial> take_handshake() {
        if (handshake_ && !endpoints_.is_client) --searches->dials;
        return std::exchange(handshake_, {});
    }

    void cancel_handshake() {
        if (const base::Ref<Dial> handshake = take_handshake()) handshake->cancel();
    }

    void found(const base::Ref<Link>& link) {
        history::recovered(name_);
        searches->silent.remove(endpoints_.peer);
        searches->plain.remove(endpoints_.peer);
        std::unique_ptr<Lane> lane = make_lane(link, name_.token);
        if (!lane) return refuse(Reason::no_memory);
        if (const base::Ref<Client> client = stop()) client->lane_found(std::move(lane));
    }

    void fail(int error) {
        status::log_debug("no RDMA lane to %s: %s", endpoints_.peer.text().data(),
                          status::error_text(-error));
        if (error == -ECONNRESET) return refuse(Reason::lane_failed);
        if (error == -ECONNREFUSED && peer_declined_ != Reason::none) return refuse(peer_declined_);
        refuse(error == -EPROTONOSUPPORT ? Reason::peer_version : verbs::reason_for(error));
    }

    void refuse(Reason reason, bool tried = true) {
        if (const base::Ref<Client> client = stop())
            client->lane_refused(declining() ? declines_ : reason, tried);
    }

    base::Ref<Client> stop() {
        const base::Ref<RcSearch> self(this);
        if (step_ != Step::starting && step_ != Step::done) --searches->running;
        step_ = Step::done;
        cancel_handshake();
        task_.cancel();
        tcp_knock_.stop();
        cm_.reset();
        return std::exchange(client_, {});
    }

    Endpoints endpoints_;
    LaneName name_;
    base::Address local_;  // as the CM knows the two ends
    base::Address peer_;
    base::Ref<Client> client_;
    Step step_ = Step::starting;
    base::Time started_{};
    milliseconds redial_delay_ = first_redial;
    unsigned accepts_ = 0;
    // If set, it meets the peer only to say why there will be no lane.
    Reason declines_ = Reason::none;
    Reason peer_declined_ = Reason::none;
    bool knocked_ = false;  // a knock has been answered
    Route route_;
    TcpKnock tcp_knock_;
    base::Ref<Dial> handshake_;
    verbs::CmId cm_;  // the listener; for the dialler, only a probe for the device
    reactor::Task task_;
};

}  // namespace

base::Ref<Search> start_search(const Endpoints& endpoints, base::Ref<Search::Client> client) {
    const base::Ref<RcSearch> search = base::make_ref<RcSearch>(endpoints, std::move(client));
    if (search) search->start();
    return search;
}

}  // namespace rs::rc
