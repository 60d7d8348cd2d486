// The rendezvous. Whichever end gets there first listens on a name made of the two addresses, and
// the other dials it. Everything here runs on the service thread.
#include "core/shm/search.hpp"

#include <sys/epoll.h>
#include <sys/resource.h>

#include "core/base/random.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/fork.hpp"
#include "core/shm/lane.hpp"
#include "core/shm/links.hpp"
#include "core/shm/mirror.hpp"
#include "core/shm/wire.hpp"
#include "core/status/log.hpp"

namespace rs::shm {
namespace {

using namespace std::chrono_literals;
using status::Reason;

constexpr base::Duration patience = 2s;
// Each costs a descriptor.
constexpr unsigned most_listeners = 256;
constexpr unsigned most_dials = 20;
constexpr unsigned most_strangers = 64;

struct Process {
    std::uint64_t token = base::random_number();
    unsigned listeners = 0;
};

constinit guest::PerProcess<Process> process;

Reason reason_for(int error) {
    switch (-error) {
        case EMFILE:
        case ENFILE:
        case ETOOMANYREFS:
            return Reason::no_descriptors;
        case ENOMEM:
        case ENOBUFS:
        case ENOSPC:
        case EFBIG:
            return Reason::no_memory;
        case EPROTONOSUPPORT:
            return Reason::peer_version;
        case EPROTO:
            return Reason::peer_misbehaved;
        case EACCES:
            return Reason::peer_untrusted;
        default:
            return Reason::peer_silent;
    }
}

// A lane is mostly untouched address space, which a program under this limit may need.
bool address_space_is_limited() {
    rlimit limit{};
    sys::call(SYS_prlimit64, 0, RLIMIT_AS, nullptr, &limit);
    return limit.rlim_cur < 16ULL << 30;
}

base::LocalName name_for(const Endpoints& endpoints) {
    return endpoints.is_client ? rendezvous_name(endpoints.local, endpoints.peer)
                               : rendezvous_name(endpoints.peer, endpoints.local);
}

class Meeting final : public Search {
public:
    Meeting(const Endpoints& endpoints, base::Ref<Client> client)
        : endpoints_(endpoints), client_(std::move(client)) {}

    void start() { timer_.post(); }

    [[nodiscard]] bool is_worth_a_wait() const override {
        Mirror mirror;
        return state_ != State::listening ||
               (find_mirror(endpoints_.local, endpoints_.peer, Effort::quick, mirror) == 0 &&
                mirror.unread != 0);
    }

    void cancel() override {
        const base::Ref<Meeting> self(this);
        client_ = {};
        state_ = State::over;
        timer_.cancel();
        watch_.stop();
        stop_listening();
        connection_.reset();
        lane_.reset();
        link_ = {};
    }

private:
    enum class State : std::uint8_t {
        starting,
        listening,
        awaiting_hello,
        awaiting_offer,
        awaiting_accept,
        over
    };

    // Runs one step, which returns 0 or -errno.
    template <typename Step>
    void run(Step step) {
        int result = -ENOMEM;
        try {
            result = step();
        } catch (const std::bad_alloc&) {
            result = -ENOMEM;
        }
        if (result == 0 || result == -EAGAIN || state_ == State::over) return;
        status::log_debug("rendezvous with %s: %s", endpoints_.peer.text().data(),
                          status::error_text(-result));
        const base::Ref<Client> client = client_;
        cancel();
        // EBUSY: no room to listen. ESTALE: the link closed under the offer.
        client->lane_refused(reason_for(result), result != -EBUSY && result != -ESTALE);
    }

    int on_timer() { return state_ == State::starting ? meet() : -ETIMEDOUT; }

    int on_readable() {
        switch (state_) {
            case State::listening:
                return take_dial();
            case State::awaiting_hello:
                return make_offer();
            case State::awaiting_offer:
                return take_offer();
            case State::awaiting_accept:
                return take_accept();
            default:
                return 0;
        }
    }

    int await(State state, const guest::Fd& fd) {
        state_ = state;
        timer_.post_after(patience);
        return watch_.start(fd.get(), EPOLLIN, reactor::Watch::Queue::service);
    }

    int meet() {
        if (address_space_is_limited()) return -ENOMEM;
        const base::LocalName name = name_for(endpoints_);
        int result = connection_.open([] { return base::open_local_socket(SOCK_SEQPACKET); });
        if (result < 0) return result;
        if (name.connect(connection_.get()) == 0) return send_hello();
        if (process->listeners >= most_listeners) return -EBUSY;

        result = name.bind(connection_.get());
        if (result == -EADDRINUSE && ++dials_ < most_dials) {
            // The peer is between bind and listen.
            return timer_.post_after(1ms * dials_);
        }
        if (result == 0) result = sys::call_int(SYS_listen, connection_.get(), 8);
        if (result < 0) return result == -EADDRINUSE ? -EACCES : result;
        listener_ = std::move(connection_);
        ++process->listeners;
        return await(State::listening, listener_);
    }

    void stop_listening() {
        if (listener_) --process->listeners;
        listener_.reset();
    }

    int check_peer() {
        ucred credentials{};
        int result = sys::get_option(connection_.get(), SOL_SOCKET, SO_PEERCRED, credentials);
        if (result == 0)
            result = find_mirror(endpoints_.local, endpoints_.peer, Effort::thorough, mirror_);
        if (result < 0) return result;
        peer_ = {credentials.pid, credentials.uid, 0};
        return may_speak_for(credentials.uid, mirror_) ? 0 : -EACCES;
    }

    // Reads a hello or an offer, which must come from the holder of the mirror.
    int receive_greeting(Message::Kind kind, Message& message, Memory& memory) {
        if (const int result = receive_message(connection_.get(), kind, message, memory);
            result < 0)
            return result;
        peer_.token = message.process;
        return message.inode == mirror_.inode ? 0 : -EACCES;
    }

    int send_hello() {
        int result = check_peer();
        if (result == 0) {
            result = send_message(connection_.get(), {.kind = Message::Kind::hello,
                                                      .inode = endpoints_.inode,
                                                      .process = process->token});
        }
        return result < 0 ? result : await(State::awaiting_offer, connection_);
    }

    int take_dial() {
        int result = connection_.open([this] {
            return sys::call(SYS_accept4, listener_.get(), nullptr, nullptr,
                             SOCK_CLOEXEC | SOCK_NONBLOCK);
        });
        if (result == 0) result = check_peer();
        // A stranger must not keep the true peer out.
        if (result == -EACCES && ++strangers_ < most_strangers) {
            connection_.reset();
            return 0;
        }
        if (result < 0) return result;
        result = await(State::awaiting_hello, connection_);
        stop_listening();
        return result;
    }

    int make_offer() {
        Message hello;
        Memory unwanted;
        int result = receive_greeting(Message::Kind::hello, hello, unwanted);
        if (result == -EPROTONOSUPPORT)
            send_message(connection_.get(), {.kind = Message::Kind::other_version});
        if (result < 0) return result;

        guest::Fd memory[2];
        guest::Mapping mapping;
        if (result = create_memory(memory[0], lane_name, lane_size, mapping); result < 0)
            return result;
        make_lane(std::move(mapping), 0);
        base::Ref<Link> link = Links::get().find(peer_, 0);
        if (!link || !lane_->join(link)) {
            if (result = create_memory(memory[1], "rspreload-link", link_size, mapping); result < 0)
                return result;
            if (result = join_new_link(base::random_number() | 1, 0, std::move(mapping));
                result < 0)
                return result;
            link = link_;
        }
        const int descriptors[] = {memory[0].get(), memory[1].get()};
        state_ = State::awaiting_accept;
        return send_message(connection_.get(),
                            {.kind = Message::Kind::offer,
                             .inode = endpoints_.inode,
                             .process = process->token,
                             .link = link->id()},
                            std::span(descriptors, link_ ? 2 : 1));
    }

    void make_lane(guest::Mapping memory, unsigned side) {
        lane_ = std::make_unique<Lane>(base::Ref<Port>::adopt(new Port(std::move(memory))), side);
    }

    int join_new_link(std::uint64_t id, unsigned side, guest::Mapping memory) {
        link_ = base::make_ref<Link>(id, peer_, side, std::move(memory));
        return link_ && lane_->join(link_) ? 0 : -ENOMEM;
    }

    int take_offer() {
        Message offer;
        Memory memory;
        int result = receive_greeting(Message::Kind::offer, offer, memory);
        if (result < 0) return result;
        if (!memory.lane || offer.link == 0) return -EPROTO;
        make_lane(std::move(memory.lane), 1);
        if (memory.link) {
            result = join_new_link(offer.link, 1, std::move(memory.link));
        } else if (const base::Ref<Link> link = Links::get().find(peer_, offer.link);
                   !link || !lane_->join(link)) {
            result = -ESTALE;
        }
        if (result < 0) return result;
        result = send_message(connection_.get(), {.kind = Message::Kind::accept});
        return result < 0 ? result : succeed();
    }

    int take_accept() {
        Message accept;
        Memory unwanted;
        const int result =
            receive_message(connection_.get(), Message::Kind::accept, accept, unwanted);
        if (result < 0) return result == -ECONNRESET && !link_ ? -ESTALE : result;
        return succeed();
    }

    int succeed() {
        watch_.stop();
        if (link_) {
            if (const int result = link_->open(connection_); result < 0) return result;
        }
        if (!endpoints_.is_client) lane_->offer_service(endpoints_.local.port());
        const base::Ref<Client> client = client_;
        std::unique_ptr<Lane> lane = std::move(lane_);
        cancel();
        client->lane_found(std::move(lane));
        return 0;
    }

    const Endpoints endpoints_;
    base::Ref<Client> client_;
    State state_ = State::starting;
    unsigned dials_ = 0;
    unsigned strangers_ = 0;
    Mirror mirror_;
    PeerProcess peer_{};
    guest::Fd listener_;
    guest::Fd connection_;
    base::Ref<Link> link_;  // set if this meeting's connection is to become one
    std::unique_ptr<Lane> lane_;
    reactor::Watch watch_{
        *this, [this](std::uint32_t /*events*/) { run([this] { return on_readable(); }); }};
    reactor::Task timer_{*this, [this] { run([this] { return on_timer(); }); }};
};

}  // namespace

bool peer_is_local(const Endpoints& endpoints) {
    Mirror mirror;
    return peer_is_plainly_local(endpoints) ||
           find_mirror(endpoints.local, endpoints.peer, Effort::quick, mirror) == 0;
}

// Not by dialling, which the peer would take for the real thing.
bool peer_is_searching(const Endpoints& endpoints) {
    if (!guest::lanes_are_survivable()) return false;
    const guest::Lock lock(guest::descriptor_creation_mutex());
    const int fd = static_cast<int>(base::open_local_socket(SOCK_SEQPACKET));
    if (fd < 0) return false;
    const bool taken = name_for(endpoints).bind(fd) == -EADDRINUSE;
    sys::call(SYS_close, fd);
    return taken;
}

base::Ref<Search> start_search(const Endpoints& endpoints, base::Ref<Search::Client> client) {
    base::Ref<Meeting> meeting = base::make_ref<Meeting>(endpoints, std::move(client));
    if (meeting) meeting->start();
    return meeting;
}

}  // namespace rs::shm
