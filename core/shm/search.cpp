// The handshake over a rendezvous. Everything here runs on the service thread.
#include "core/shm/search.hpp"

#include <sys/epoll.h>

#include "core/base/random.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/fork.hpp"
#include "core/shm/lane.hpp"
#include "core/shm/links.hpp"
#include "core/shm/pairing.hpp"
#include "core/status/log.hpp"

namespace rs::shm {
namespace {

using status::Reason;

class Meeting;

struct Process {
    std::uint64_t token = base::random_number();
    base::List<Meeting> link_makers;  // each has offered a new link, and awaits the answer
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
        case ENOTUNIQ:
            return Reason::peer_unproved;
        case ENOPKG:
            return Reason::no_proc;
        case ENOMEDIUM:
            return Reason::rendezvous_dir;
        default:
            return Reason::peer_silent;
    }
}

class Meeting final : public Search, public base::ListNode<> {
public:
    Meeting(const Endpoints& endpoints, Place place, base::Ref<Client> client)
        : endpoints_(endpoints), client_(std::move(client)), rendezvous_(endpoints_, place) {}

    void start() {
        retry_.post();
        deadline_.post_after(tuning::search_patience);
    }

    [[nodiscard]] bool is_worth_a_wait() const override {
        Mirror mirror;
        // To check a redirected peer needs traffic.
        if (state_ != State::meeting)
            return state_ != State::checking && endpoints_.apparent() == endpoints_.local;
        return find_mirror(endpoints_.local, endpoints_.peer, Effort::quick, mirror) == 0 &&
               mirror.unread != 0;
    }

    void cancel() override {
        const base::Ref<Meeting> self(this);
        client_ = {};
        state_ = State::over;
        retry_.cancel();
        deadline_.cancel();
        stop_listening();
        hang_up();
        lane_.reset();
        link_ = {};
        base::List<Meeting>::remove(*this);
        while (Meeting* follower = followers_.pop_front()) follower->retry_.post();
    }

private:
    enum class State : std::uint8_t {
        meeting,
        awaiting_greeting,  // a hello if we listen, and an offer if we have dialled
        checking,           // whether that came from the right process
        awaiting_link,      // which another meeting is offering to the same process
        awaiting_accept,
        over
    };

    // Runs one step, which returns 0 or -errno.
    template <typename Step>
    void run(Step step) {
        if (state_ == State::over) return;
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

    int on_deadline() const {
        if (state_ == State::checking) return -ENOTUNIQ;
        if (last_doubt_ != 0) return last_doubt_;
        return rendezvous_.place() == Place::directory && check_directory() == -ENOMEDIUM
                   ? -ENOMEDIUM
                   : -ETIMEDOUT;
    }

    int on_retry() {
        if (state_ == State::checking) return check_greeting();
        if (state_ == State::awaiting_link) return make_offer();
        return state_ == State::meeting ? meet() : 0;
    }

    int on_readable() {
        if (state_ == State::awaiting_greeting) return take_greeting();
        return state_ == State::awaiting_accept ? take_accept() : 0;
    }

    int retry_later() { return retry_.post_after(std::exchange(pause_, pause_ * 2)); }

    int await(State state) {
        state_ = state;
        return watch_.start(connection_.get(), EPOLLIN, reactor::Watch::Queue::service);
    }

    int meet() {
        if (sys::limit(RLIMIT_AS).rlim_cur < tuning::least_address_space) return -ENOMEM;
        if (pause_ != tuning::first_retry && rendezvous_.should_move()) {
            stop_listening();
            rendezvous_.move_here();
        }
        int result = rendezvous_.meet(connection_, claims_);
        if (result == 0) return send_hello();
        if (result != -EAGAIN) return result;
        if (rendezvous_.listener() && !dials_.started()) {
            result =
                dials_.start(rendezvous_.listener().get(), EPOLLIN, reactor::Watch::Queue::service);
            if (result < 0) return result;
        }
        return rendezvous_.wants_retry() ? retry_later() : 0;
    }

    void stop_listening() {
        dials_.stop();
        rendezvous_.stop_listening();
    }

    void hang_up() {
        watch_.stop();
        connection_.reset();
        claims_.close();
    }

    [[nodiscard]] bool is_listener() const { return static_cast<bool>(rendezvous_.listener()); }

    int send_greeting(Message greeting, std::span<const int> descriptors, State then) {
        greeting.process = process->token;
        int result = pairing_.describe(greeting);
        if (result == 0) result = send_message(connection_.get(), greeting, descriptors);
        if (result < 0) return result;
        renew_deadline();
        return await(then);
    }

    // The peer may have come at the last moment.
    void renew_deadline() {
        deadline_.cancel();
        deadline_.post_after(tuning::search_patience);
    }

    int send_hello() {
        const int set = claims_.descriptor();
        return send_greeting({.kind = Message::Kind::hello}, {&set, set >= 0 ? 1U : 0U},
                             State::awaiting_greeting);
    }

    // One that has dialled and said nothing makes way for the next.
    int take_dial() {
        if (state_ == State::awaiting_greeting) {
            if (const int result = take_greeting(); result != -EAGAIN) return result;
        }
        if (!is_listener()) return 0;
        if (state_ != State::meeting && ++strangers_ == tuning::most_strangers) return -EACCES;
        hang_up();
        state_ = State::meeting;
        int result = connection_.open([this] {
            return sys::call(SYS_accept4, rendezvous_.listener().get(), nullptr, nullptr,
                             SOCK_CLOEXEC | SOCK_NONBLOCK);
        });
        if (result < 0) return result;
        state_ = State::awaiting_greeting;
        result = take_greeting();
        return result == -EAGAIN ? await(state_) : result;
    }

    int take_greeting() {
        const auto kind = is_listener() ? Message::Kind::hello : Message::Kind::offer;
        int result = receive_message(connection_.get(), kind, greeting_, enclosures_);
        if (result == -EAGAIN) return result;
        watch_.stop();
        if (result == -EPROTONOSUPPORT && is_listener())
            send_message(connection_.get(), {.kind = Message::Kind::other_version});
        if (result == 0 && is_listener() && rendezvous_.place() == Place::here)
            result = claims_.adopt(std::move(enclosures_.claims), connection_.get());
        if (result < 0) return turn_away(result);
        ucred credentials{0, ~0U, ~0U};
        sys::get_option(connection_.get(), SOL_SOCKET, SO_PEERCRED, credentials);
        peer_ = {credentials.pid, credentials.uid, greeting_.process};
        state_ = State::checking;
        pause_ = tuning::first_retry;
        checking_until_ = base::now() + tuning::search_patience / 2;
        return check_greeting();
    }

    int check_greeting() {
        int result = pairing_.check(greeting_, claims_);
        if (result == 0) return is_listener() ? make_offer() : take_offer();
        if (result == -EAGAIN && base::now() >= checking_until_) result = -ENOTUNIQ;
        return result == -EAGAIN ? retry_later() : turn_away(result);
    }

    // A stranger must not keep the true peer out, so a listener goes on.
    int turn_away(int error) {
        const bool doubts = error == -EACCES || error == -ENOTUNIQ;
        if (doubts) send_message(connection_.get(), {.kind = Message::Kind::doubted});
        if (!is_listener() || !(doubts || error == -EPROTO || error == -ECONNRESET) ||
            ++strangers_ == tuning::most_strangers) {
            return error;
        }
        last_doubt_ = error;
        hang_up();
        state_ = State::meeting;
        return 0;
    }

    // Otherwise searches that begin together would each make a link, and keep its descriptors.
    bool follow_link_maker() {
        base::List<Meeting>::remove(*this);
        for (Meeting& maker : process->link_makers) {
            if (maker.peer_ != peer_) continue;
            maker.followers_.push_back(*this);
            if (std::exchange(state_, State::awaiting_link) != State::awaiting_link)
                renew_deadline();
            return true;
        }
        return false;
    }

    int make_offer() {
        stop_listening();
        if (follow_link_maker()) return 0;
        int result = rendezvous_.place() == Place::here ? claims_.add(endpoints_.fd) : 0;
        if (result < 0) return result;
        guest::Fd memory[2];
        guest::Mapping mapping;
        if (result = create_lane_memory(memory[0], mapping); result < 0) return result;
        make_lane(std::move(mapping), 0);
        base::Ref<Link> link = Links::get().find(peer_, 0);
        if (!link || !lane_->join(link)) {
            if (result = create_link_memory(memory[1], mapping); result < 0) return result;
            if (result = join_new_link(base::random_number() | 1, 0, std::move(mapping));
                result < 0)
                return result;
            link = link_;
            process->link_makers.push_back(*this);
        }
        const int descriptors[] = {memory[0].get(), memory[1].get()};
        return send_greeting({.kind = Message::Kind::offer, .link = link->id()},
                             std::span(descriptors, link_ ? 2 : 1), State::awaiting_accept);
    }

    void make_lane(guest::Mapping memory, unsigned side) {
        lane_ = std::make_unique<Lane>(base::Ref<Port>::adopt(new Port(std::move(memory))), side);
        // With no pid, only its token says that the peer is the process that a link leads to.
        if (peer_.pid == 0) lane_->never_spare();
    }

    int join_new_link(std::uint64_t id, unsigned side, guest::Mapping memory) {
        link_ = base::make_ref<Link>(id, peer_, side, std::move(memory));
        return link_ && lane_->join(link_) ? 0 : -ENOMEM;
    }

    int take_offer() {
        if (!enclosures_.lane || greeting_.link == 0) return -EPROTO;
        make_lane(std::move(enclosures_.lane), 1);
        int result = 0;
        if (enclosures_.link) {
            result = join_new_link(greeting_.link, 1, std::move(enclosures_.link));
        } else if (const base::Ref<Link> link = Links::get().find(peer_, greeting_.link);
                   !link || !lane_->join(link)) {
            result = -ESTALE;
        }
        if (result < 0) return result;
        result = send_message(connection_.get(), {.kind = Message::Kind::accept});
        return result < 0 ? result : succeed();
    }

    int take_accept() {
        Message accept;
        Enclosures unwanted;
        const int result =
            receive_message(connection_.get(), Message::Kind::accept, accept, unwanted);
        if (result < 0) return result == -ECONNRESET && !link_ ? -ESTALE : result;
        return succeed();
    }

    int succeed() {
        watch_.stop();
        if (link_) {
            claims_.remove(endpoints_.fd);
            if (const int result = link_->open(connection_, claims_); result < 0) return result;
        }
        if (!endpoints_.is_client && rendezvous_.place() == Place::here)
            lane_->offer_service(endpoints_.local.port());
        const base::Ref<Client> client = client_;
        std::unique_ptr<Lane> lane = std::move(lane_);
        cancel();
        client->lane_found(std::move(lane));
        return 0;
    }

    const Endpoints endpoints_;
    base::Ref<Client> client_;
    State state_ = State::meeting;
    Rendezvous rendezvous_;
    Pairing pairing_{endpoints_, rendezvous_};
    base::Duration pause_ = tuning::first_retry;
    base::Time checking_until_{};
    unsigned strangers_ = 0;
    int last_doubt_ = 0;
    guest::Fd connection_;
    Claims claims_;
    Message greeting_;
    Enclosures enclosures_;
    PeerProcess peer_{};
    base::Ref<Link> link_;  // set if this meeting's connection is to become one
    base::List<Meeting> followers_;
    std::unique_ptr<Lane> lane_;
    reactor::Watch watch_{
        *this, [this](std::uint32_t /*events*/) { run([this] { return on_readable(); }); }};
    reactor::Watch dials_{
        *this, [this](std::uint32_t /*events*/) { run([this] { return take_dial(); }); }};
    reactor::Task retry_{*this, [this] { run([this] { return on_retry(); }); }};
    reactor::Task deadline_{*this, [this] { run([this] { return on_deadline(); }); }};
};

}  // namespace

bool peer_is_local(const Endpoints& endpoints) {
    const bool plainly = peer_is_plainly_local(endpoints);
    // NAT may lead from this host's own address into a container.
    if (plainly && (!has_directory() || endpoints.peer.is_loopback())) return true;
    if (!guest::lanes_are_survivable()) return plainly;
    Mirror mirror;
    const int result = find_mirror(endpoints.apparent(), endpoints.peer, Effort::quick, mirror);
    return result == 0 || (plainly && result != -ENOENT) || peer_is_searching(endpoints);
}

base::Ref<Search> start_search(const Endpoints& endpoints, Place place,
                               base::Ref<Search::Client> client) {
    base::Ref<Meeting> meeting = base::make_ref<Meeting>(endpoints, place, std::move(client));
    if (meeting) meeting->start();
    return meeting;
}

}  // namespace rs::shm
