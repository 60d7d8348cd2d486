// The protocol on a queue pair: what a native connection and a lane have in common.
//
// The queue pair's lock guards all of it. Data moves on any thread; the CM identifier, the queue
// pair and the timers belong to the service thread, which keeps a link alive until it has ended.
#pragma once

#include <functional>

#include "core/rc/buffers.hpp"
#include "core/rc/poster.hpp"
#include "core/rc/protocol.hpp"
#include "core/reactor/service.hpp"
#include "core/verbs/cm.hpp"

namespace rs::rc {

class Link final : public base::RefCounted, public base::ListNode<Link>, private verbs::Consumer {
public:
    Link();

    // Set-up, on the service thread, in this order: see handshake.hpp.
    verbs::CmId& cm() { return cm_; }
    // `handler` gets the CM's events until establish() or abandon().
    void divert_events(verbs::CmId::Callback handler) { handshake_ = std::move(handler); }
    // Makes the queue pair and posts its receives. 0 or -errno.
    int open(const Sizes& sizes, const std::optional<LaneName>& lane, Hello& hello);
    verbs::Device& device() { return *device_; }
    verbs::QueuePair& queue_pair() { return poster_.queue_pair(); }
    [[nodiscard]] bool start(const Hello& peer, bool accepted);
    void establish();
    void abandon();
    // Just before establish(): writes `size` bytes to the peer, and calls `done` once, later.
    enum class Trial : std::uint8_t { passed, lost, cut_short };
    void try_path(std::size_t size, std::function<void(Trial)> done);

    // On the service thread: asks idle lanes back to TCP, to free about `bytes` of pinned memory.
    // False if there are none.
    static bool give_way(std::size_t bytes);

    // For its owner, under the socket's lock. Lane and Connection say what they do.
    void attach(Listener& listener);
    void arm(std::uint32_t events);
    // These two can include a poll(), which saves taking the lock for it.
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip, Ending* polled = nullptr);
    std::size_t write(Cursor& data, bool poll_first = false);
    bool writable();
    std::size_t make_room(std::size_t wanted);
    ssize_t place(Cursor& data, std::uint64_t offset, const Buffer& mapped_source);
    RemoteLane::Stopped stop_sending();
    bool source_in_use();
    void set_keepalive(base::Duration interval);
    void follow_tcp(std::size_t send_bytes, std::size_t receive_bytes);
    void abort();
    // The owner has gone. What it wrote to a connection is still delivered, and what has arrived on
    // a lane stays readable.
    void close();

    // Both call `function(protocol)` under the lock. change() then posts what has become due.
    template <typename Function>
    auto inspect(Function function) {
        const guest::Lock lock(mutex());
        return function(protocol_);
    }
    template <typename Function>
    void change(Function function) {
        const guest::Lock lock(mutex());
        function(protocol_);
        send();
    }
    struct Status {
        Ending ending;
        PeerState peer;
        std::size_t readable;
    };
    Status poll();
    // As in Connection.
    bool is_full();
    // Empty once it has ended.
    base::Ref<verbs::Domain> live_domain();
    [[nodiscard]] status::Path path() const {
        return iwarp_ ? status::Path::iwarp : status::Path::rc;
    }
    Sizes sizes();
    Counters counters();

private:
    enum class Phase : std::uint8_t {
        opening,     // the peer's hello has not come
        connecting,  // it may receive, but not yet send
        listening,   // established, but on iWARP the connecting end has to send first
        open,
        ended,  // nothing is posted or delivered; the service thread releases the device
    };

    guest::Mutex& mutex() { return queue_pair().mutex(); }

    // link.cpp
    [[nodiscard]] bool has_room() const;
    void take_completions();
    void send();
    void send_due();
    void send_batches(const Action& first);
    void post(std::span<const Action> actions);
    void grow(Buffers::Use use, Buffers::Growth growth);
    void on_completion(const ibv_wc& completion) override;
    void after_completions() override;
    void on_failure() override;
    void receive(std::uint32_t immediate);
    void announce();
    [[nodiscard]] Ending ending() const;
    [[nodiscard]] Status status() const;

    // link_life.cpp
    void on_cm_event(verbs::CmEvent& event);
    void end(const char* why);
    void end_if_finished();
    void release_device();

    // link_upkeep.cpp
    void keep_ticking();
    void on_tick();
    bool review();
    void review_memory();
    void on_keepalive();
    void await_last_word();
    void on_chore();

    base::Ref<verbs::Device> device_;
    base::Ref<verbs::Domain> domain_;
    Phase phase_ = Phase::opening;
    bool is_lane_ = false;
    bool iwarp_ = false;
    bool accepted_ = false;
    bool closed_ = false;
    bool flushing_ = false;  // counted among the connections that exit waits for
    bool corrupt_ = false;
    const char* fault_ = nullptr;  // met in this batch of completions
    unsigned early_messages_ = 0;
    bool heard_ = false;
    bool timed_out_ = false;  // a send has used up its retries
    bool trying_ = false;
    std::function<void(Trial)> tried_;

    Protocol protocol_;
    Buffers buffers_;
    Poster poster_;
    std::uint32_t iomap_entries_ = 0;
    bool was_starved_ = false;
    Buffers::Growth wanted_[2];  // left to the service thread, by Use
    unsigned cramped_ticks_ = 0;
    bool gives_up_ = false;  // the lane asks to be returned, for want of pinned memory

    Listener* listener_ = nullptr;
    std::uint32_t armed_ = 0;
    bool wants_room_ = false;
    bool wants_placement_ = false;
    std::uint64_t source_free_at_ = 0;  // in queue entries; 0 if nobody waits for that
    std::uint64_t announced_bytes_ = 0;
    unsigned announced_flags_ = 0;

    bool ticking_ = false;
    unsigned idle_ticks_ = 0;
    std::uint64_t activity_ = 0;
    base::Duration keepalive_{};
    base::Time listen_until_ = base::never;
    base::Time end_at_ = base::never;
    base::Time last_word_lost_at_ = base::never;

    verbs::CmId cm_;
    verbs::CmId::Callback handshake_;
    reactor::Task tick_;
    reactor::Task keepalive_task_;
    reactor::Task chore_;
};

}  // namespace rs::rc
