// The double's state. Everything here is used under the lock that a Call holds.
#pragma once

#include <rdma/rdma_cma.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <utility>

#include "core/base/address.hpp"
#include "tests/double/fabric.hpp"

namespace rs::test_double {

using Data = std::vector<std::byte>;

inline constexpr std::size_t grh_size = 40;
inline constexpr std::uint32_t max_sge = 4;

struct Card : ibv_device {
    CardSpec spec;
    std::vector<base::Address> addresses;
    // On RoCE: a hole, then each address as RoCE v1 and as v2. Only v2 gets anywhere.
    std::vector<ibv_gid_entry> gids;
    std::uint16_t lid = 0;
    // librdmacm's. It only names the card: a forked child could not use it, so nobody may.
    ibv_context cm_context{};
    bool removed = false;
    bool plugged = true;

    [[nodiscard]] bool is(Link link) const { return spec.link == link; }
    [[nodiscard]] std::uint8_t default_gid_index() const {
        const auto first = std::ranges::find(gids, gids.back().gid_type, &ibv_gid_entry::gid_type);
        return static_cast<std::uint8_t>(first - gids.begin());
    }
    [[nodiscard]] const ibv_gid& default_gid() const { return gids[default_gid_index()].gid; }
    [[nodiscard]] bool routes_from(std::size_t index) const {
        return index < gids.size() && gids[index].gid_type == gids.back().gid_type;
    }
    [[nodiscard]] bool up() const { return !removed && plugged; }
    [[nodiscard]] std::size_t mtu_bytes() const { return std::size_t{128} << spec.mtu; }
};

struct Context : ibv_context {
    std::deque<ibv_async_event> events;
};

struct Pd : ibv_pd {};

struct Mr : ibv_mr {
    unsigned access = 0;
    std::size_t pinned = 0;
};

struct Ah : ibv_ah {
    ibv_ah_attr attributes{};
};

struct Cq;

struct CompChannel : ibv_comp_channel {
    std::deque<Cq*> events;
};

struct Completion {
    ibv_wc wc{};
    bool is_send = false;
    bool solicited = false;
    std::uint64_t sequence = 0;  // of a send: polling it frees the send queue up to here
};

struct Cq : ibv_cq {
    enum class Armed : std::uint8_t { no, solicited, any };

    std::deque<Completion> entries;
    Armed armed = Armed::no;
    std::size_t pinned = 0;
    unsigned unacknowledged = 0;
    bool overrun = false;
};

struct Send {
    ibv_send_wr request{};
    std::vector<ibv_sge> pieces;
    Data as_posted;
    std::uint64_t sequence = 0;
};

struct Receive {
    std::uint64_t id = 0;
    std::vector<ibv_sge> pieces;
};

struct Qp : ibv_qp {
    ibv_qp_cap capacity{};
    std::size_t pinned = 0;
    bool signal_all = false;
    std::deque<Send> sends;
    std::deque<Receive> receives;
    // Done, and not yet in a completion queue.
    std::deque<Completion> late_sends;
    std::deque<Completion> late_receives;
    // A queue entry is free only once a completion has been polled for it, or for a later one.
    std::uint64_t sends_posted = 0;
    std::uint64_t sends_freed = 0;
    std::uint32_t receives_in_use = 0;
    std::map<std::uint64_t, const ibv_ah*> handles_in_use;  // by sequence
    unsigned access = 0;
    std::uint32_t qkey = 0;
    std::uint32_t peer = 0;
    std::uint8_t rnr_retries = 0;
    std::uint8_t traffic_class = 0;
    std::uint8_t service_level = 0;
    std::size_t mtu = SIZE_MAX;
    bool deaf = false;
    bool must_hear_first = false;  // the accepting end on iWARP
};

struct Event : rdma_cm_event {
    Data private_data;
};

struct EventChannel : rdma_event_channel {
    std::deque<Event> events;
};

struct Id : rdma_cm_id {
    enum class State : std::uint8_t {
        idle,
        bound,
        listening,
        resolving,
        address_resolved,
        route_resolved,
        connecting,
        requested,  // made by a listener, and not yet answered
        accepted,
        responded,  // the answer has come, and rdma_establish is due
        connected,
        disconnected,
        finished,
    };

    std::uint64_t serial = 0;
    std::uint64_t peer = 0;
    State state = State::idle;
    std::chrono::steady_clock::time_point accepted_at;
    Card* card = nullptr;
    Card* remote_card = nullptr;
    std::uint16_t port = 0;
    bool owns_port = false;
    bool stale = false;  // its address has moved to another device
    bool reuse_address = false;
    bool one_family = false;
    std::uint8_t traffic_class = 0;  // the dialler's
    bool told_disconnected = false;
    rdma_conn_param offered{};  // by this end
    rdma_conn_param heard{};    // from the other
    ibv_sa_path_rec path{};
};

// The live objects of one kind.
template <typename T>
class Pool {
public:
    T& make() {
        auto object = std::make_unique<T>();
        T& result = *object;
        items_.push_back(std::move(object));
        return result;
    }
    template <typename Test>
    T* find_if(Test test) const {
        for (const auto& item : items_) {
            if (test(*item)) return item.get();
        }
        return nullptr;
    }
    T* find(const void* address) const {
        return find_if([address](const T& item) { return &item == address; });
    }
    void destroy(const T* object) {
        std::erase_if(items_, [object](const auto& item) { return item.get() == object; });
    }
    [[nodiscard]] auto begin() const { return items_.begin(); }
    [[nodiscard]] auto end() const { return items_.end(); }
    [[nodiscard]] std::size_t size() const { return items_.size(); }
    T& operator[](std::size_t index) const { return *items_[index]; }

private:
    std::vector<std::unique_ptr<T>> items_;
};

// A forked child gets a new one with the same cards, so every object of the parent's is dead.
struct World {
    std::mutex mutex;
    std::condition_variable work;
    bool has_thread = false;
    std::mt19937_64 random;

    std::vector<Card*> cards;  // never freed
    Pool<Context> contexts;
    Pool<Pd> pds;
    Pool<Mr> mrs;
    Pool<Ah> ahs;
    Pool<CompChannel> comp_channels;
    Pool<Cq> cqs;
    Pool<Qp> qps;
    Pool<EventChannel> event_channels;
    Pool<Id> ids;
    Pool<Event> events;                      // taken, and not yet acknowledged
    std::deque<std::function<void()>> wire;  // CM messages in flight
    std::uint32_t next_number = 0x100;

    bool paused = false;
    bool needs_fork_init = false;
    std::size_t largest_packet = SIZE_MAX;
    bool route_knows = false;
    bool misses_neighbour = false;
    std::uint64_t messages_until_loss = 0;
    std::size_t pinned = 0;
    std::size_t page_size = 4096;
    std::size_t pinned_limit = std::numeric_limits<std::size_t>::max();
    std::uint64_t calls_until_failure = 0;
    std::string failed_call;
    std::string violations;
    Counts counts;

    std::size_t below(std::size_t limit) { return random() % limit; }
    void violate(const std::string& rule);
    // Charges whole pages. 0, with errno set, if they are over the limit.
    std::size_t pin(std::size_t bytes);
};

World& world();

// One call into the double.
class Call {
public:
    explicit Call(const char* name) : name_(name), lock_(world().mutex) {}

    void violate(const std::string& rule) const { world().violate(name_ + (": " + rule)); }
    // Records a violation unless `condition` holds, and returns it.
    bool require(bool condition, const char* rule) const {
        if (!condition) violate(rule);
        return condition;
    }
    // The live object at `address`, or null with errno set.
    template <typename T>
    T* live(const Pool<T>& pool, const void* address) const {
        T* object = pool.find(address);
        if (!require(object != nullptr, "the object is destroyed, or from before a fork")) {
            errno = EACCES;
        }
        return object;
    }
    // For a call that allocates, on `card` if given. False, with errno set, if it is to fail.
    [[nodiscard]] bool may_allocate(const Card* card = nullptr) const;

private:
    const char* name_;
    std::lock_guard<std::mutex> lock_;
};

inline int fail(int error) {
    errno = error;
    return -1;
}
inline std::nullptr_t fail_null(int error) {
    errno = error;
    return nullptr;
}
inline Card& card_of(const ibv_context* context) {
    return *static_cast<Card*>(context->device);
}

// world.cpp. A doorbell is a descriptor that is readable once for each queued event.
int open_doorbell();
void ring(int doorbell);
void silence(int doorbell);
void close_doorbell(int doorbell);
// Waits for an event, with no lock held, unless the descriptor is non-blocking.
void await_doorbell(int doorbell);
void wake_cards();
// Does a seeded amount of work. False if there was none.
bool run_batch(World& w);

// queue_pairs.cpp
Qp* find_qp(std::uint32_t number);
// What ibv_modify_qp must be given for the step to `state`.
int required_attributes(ibv_qp_type type, ibv_qp_state state);

// queues.cpp
void set_queue_operations(ibv_context_ops& operations);
void publish(Cq& cq, const Completion& completion);

// transfer.cpp
// Does one piece of work for the queue pair. False if it has none that it can do.
bool step(Qp& qp);
// A receive completes late, but not later than a time-out, or than the CM's next message.
void complete_arrivals(Qp& qp);
void break_qp(Qp& qp);
// The memory that `piece` names, or null if its key does not allow `access` to all of it.
std::byte* translate(const ibv_pd* pd, const ibv_sge& piece, unsigned access, bool remote);

// cm_ids.cpp
Id* find_id(std::uint64_t serial);
Id& make_id(rdma_event_channel* channel, void* context, rdma_port_space space);
Event& post_event(Id& id, rdma_cm_event_type type, int status = 0);
// Runs `action` later, in order, if the id still exists.
void send_to(std::uint64_t serial, std::function<void(Id&)> action);

// cm_addresses.cpp
void attach(Id& id, Card& card);
void set_path(Id& id);
Id* find_listener(const Id& client);
std::uint16_t port_of(const sockaddr_storage& address);

// cm_connections.cpp
void on_id_destroyed(Id& id);
void on_connection_broken(const Qp& qp);
ibv_ah_attr path_to(const Card& from, const Card& to);

}  // namespace rs::test_double
