// The TCP client listens on the RDMA CM at its own address and port, and the server dials it. So
// any process that serves a connection can promote it, with no listener to share.
#include "core/rc/search.hpp"

#include <cstring>

#include "core/os/fork.hpp"
#include "core/os/log.hpp"
#include "core/os/random.hpp"
#include "core/rc/handshake.hpp"
#include "core/rc/lane.hpp"
#include "core/rc/rendezvous.hpp"

namespace rs::rc {
namespace {

using os::Reason;
using std::chrono::milliseconds;

// The two ends reach their thresholds at slightly different moments.
constexpr auto listen_time = milliseconds(3000);
constexpr milliseconds redial_delays[] = {milliseconds(5),    milliseconds(25),
                                          milliseconds(100),  milliseconds(400),
                                          milliseconds(1000), milliseconds(1500)};
constexpr auto dial_timeout = milliseconds(3000);
constexpr int listen_backlog = 4;
constexpr unsigned most_accepts = 4;
// A dial holds a queue pair; a listener only an identifier.
constexpr unsigned most_dialling = 64;
constexpr unsigned most_listening = 1024;

struct Searches {
    unsigned dialling = 0;
    unsigned listening = 0;
    SilentHosts silent;
};
constinit os::PerProcess<Searches> searches;

sockaddr_storage storage_of(const os::Address& address) {
    sockaddr_storage storage{};
    std::memcpy(&storage, address.get(), address.length());
    return storage;
}

class RcSearch final : public Search {
public:
    RcSearch(const Endpoints& endpoints, os::Ref<Client> client)
        : endpoints_(endpoints),
          name_(name_of(endpoints)),
          client_(std::move(client)),
          cm_(*this, [this](verbs::CmEvent& event) { on_event(event); }),
          task_(*this, [this] { on_task(); }) {}

    void start() { task_.post(); }
    void cancel() override { stop(); }

private:
    enum class Step : std::uint8_t { starting, listening, dialling, done };

    void on_task() {
        try {
            if (step_ == Step::starting) return begin();
            if (step_ == Step::dialling) return dial();
            // A handshake that is under way has its own time limit.
            expired_ = true;
            if (step_ == Step::listening && !handshake_) refuse(Reason::peer_silent);
        } catch (const std::bad_alloc&) {
            refuse(Reason::no_memory);
        }
    }

    void begin() {
        const bool listens = endpoints_.is_client;
        if (const Reason why = verbs::availability(); why != Reason::none) return refuse(why);
        if (!listens && searches->silent.contains(endpoints_.peer, os::now())) {
            return refuse(Reason::rdma_timeout);
        }
        unsigned& running = listens ? searches->listening : searches->dialling;
        if (running >= (listens ? most_listening : most_dialling)) {
            return refuse(Reason::searching, false);
        }
        ++running;
        step_ = listens ? Step::listening : Step::dialling;

        local_ = listens ? endpoints_.local : endpoints_.local.with_port(0);
        if (const int error = bind_to_device(cm_, local_)) return fail(error);
        peer_ = endpoints_.peer;
        if (peer_.is_loopback() || endpoints_.local.is_loopback()) {
            peer_ = local_.with_port(peer_.port());
        }
        const bool iwarp = cm_.get()->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
        if (iwarp && !allows_iwarp(endpoints_.policy)) return refuse(Reason::iwarp_not_asked);

        if (listens) {
            if (const int error = cm_.listen(listen_backlog)) return fail(error);
            task_.post_after(listen_time);
            return;
        }
        name_.token = os::random_number();
        dial();
    }

    Handshake::Done on_done() {
        return [self = os::Ref<RcSearch>(this)](const os::Ref<Link>& link, int error) {
            self->handshake_ = {};
            link ? self->found(link) : self->on_handshake_failed(error);
        };
    }

    void dial() {
        DialRequest request;
        request.source = storage_of(local_);
        request.target = storage_of(peer_);
        request.sizes = lane_sizes();
        request.timeout = dial_timeout;
        if (const int error = Handshake::dial(request, name_, on_done(), handshake_)) fail(error);
    }

    void on_event(verbs::CmEvent& event) {
        if (step_ == Step::done) return;
        if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) return refuse(Reason::no_rdma_device);
        if (event.type != RDMA_CM_EVENT_CONNECT_REQUEST || handshake_) return;

        const rdma_addr& addresses = event.request->route.addr;
        const os::Address source(&addresses.dst_addr, sizeof addresses.dst_storage);
        const std::optional<Hello> hello = decode_hello(event.data(), false);
        if (!source.same_host(peer_) || !hello || !hello->lane ||
            hello->lane->server_port != name_.server_port || hello->lane->digest != name_.digest) {
            return os::log_debug("refused an RDMA request from %s", source.text().data());
        }
        if (hello->extension != extension_version) {
            event.refusal = version_refusal;
            return refuse(Reason::peer_version);
        }
        name_.token = hello->lane->token;
        ++attempts_;
        handshake_ = Handshake::accept(event, *hello, lane_sizes(), on_done());
        if (!handshake_) refuse(Reason::no_memory);
    }

    void on_handshake_failed(int error) {
        // On iWARP the CM may pick a source port that TCP is using.
        const bool passing = error == -ECONNREFUSED || error == -EADDRINUSE;
        if (step_ == Step::listening) {
            if (passing && !expired_ && attempts_ < most_accepts) return;
        } else if (passing && attempts_ < std::size(redial_delays)) {
            task_.post_after(redial_delays[attempts_++]);
            return;
        } else if (error == -ETIMEDOUT || error == -EHOSTUNREACH) {
            searches->silent.add(endpoints_.peer, os::now());
        }
        fail(error);
    }

    void found(const os::Ref<Link>& link) {
        std::unique_ptr<Lane> lane = make_lane(link, name_.token);
        if (!lane) return refuse(Reason::no_memory);
        if (const os::Ref<Client> client = stop()) client->lane_found(std::move(lane));
    }

    void fail(int error) {
        os::log_debug("no RDMA lane to %s: %s", endpoints_.peer.text().data(),
                      os::error_text(-error));
        refuse(error == -EPROTONOSUPPORT ? Reason::peer_version : verbs::reason_for(error));
    }

    void refuse(Reason reason, bool tried = true) {
        if (const os::Ref<Client> client = stop()) client->lane_refused(reason, tried);
    }

    os::Ref<Client> stop() {
        const os::Ref<RcSearch> self(this);
        if (step_ == Step::listening) --searches->listening;
        if (step_ == Step::dialling) --searches->dialling;
        step_ = Step::done;
        if (handshake_) std::exchange(handshake_, {})->cancel();
        task_.cancel();
        cm_.reset();
        return std::exchange(client_, {});
    }

    Endpoints endpoints_;
    LaneName name_;
    os::Address local_;  // as the CM knows the two ends
    os::Address peer_;
    os::Ref<Client> client_;
    Step step_ = Step::starting;
    unsigned attempts_ = 0;
    bool expired_ = false;
    os::Ref<Dial> handshake_;
    verbs::CmId cm_;  // the listener; for the dialler, only a probe for the device
    os::Task task_;
};

}  // namespace

os::Ref<Search> start_search(const Endpoints& endpoints, os::Ref<Search::Client> client) {
    const os::Ref<RcSearch> search = os::make_ref<RcSearch>(endpoints, std::move(client));
    if (search) search->start();
    return search;
}

}  // namespace rs::rc
