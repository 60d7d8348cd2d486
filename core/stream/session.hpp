#pragma once

#include <memory>

#include "core/base/tuning.hpp"
#include "core/guest/heirs.hpp"
#include "core/reactor/metronome.hpp"
#include "core/stream/handover.hpp"
#include "core/stream/owner.hpp"
#include "core/stream/probe.hpp"
#include "core/stream/receiver.hpp"
#include "core/stream/sender.hpp"
#include "core/stream/tick_pace.hpp"

namespace rs::stream {

// A stream's time with one lane: performs what Handover decides, and routes the program's bytes by
// the result. Call every method under the socket's lock.
class alignas(64) Session final : public base::RefCounted, public Listener {
public:
    Session(Owner& owner, Carrier& carrier, std::unique_ptr<Resume> resume,
            std::uint64_t acknowledged, bool inherited);
    // In a forked child, on the parent's object: see SharedLane::inherit.
    base::Ref<Session> inherit(Owner& owner, Carrier& carrier, bool wanted);
    // Destroys the lane. Only the destructor may follow.
    void end();

    // Takes in whatever has happened.
    void advance() { run(event::News{}); }
    // The same, at the cost of a poll if nothing has.
    BOOST_FORCEINLINE void refresh() {
        if (BOOST_UNLIKELY(lane_.poll().changes != changes_seen_ || !is_calm())) catch_up();
    }
    void occur(Occasion occasion, status::Reason reason);
    // The same for a vfork child, whose descriptors are not the parent's: the service thread acts.
    void post(Occasion occasion, status::Reason reason);
    void disconnect();
    // While the program corks bytes in TCP, no commit may push them out. Takes effect with the
    // news.
    void hold_back(bool holds) { holds_back_ = holds; }
    [[nodiscard]] bool holds_back() const { return holds_back_; }

    // As Socket's try_send, try_receive, send_cached, ready, arrival and the three ways to arm.
    BOOST_FORCEINLINE ssize_t send(Cursor& data, const msghdr& message, int flags,
                                   std::size_t done);
    BOOST_FORCEINLINE ssize_t receive(Cursor& data, int flags, std::size_t done);
    std::size_t send_cached(const FileRange& range);
    // For a caller that has seen which way bytes go, and so must take in no news.
    std::size_t send_on_lane(Cursor& data);
    void wrote_tcp(ssize_t result);
    std::uint32_t events(std::uint32_t wanted);
    std::optional<base::Time> arrival(base::Time time) {
        return receiver_.arrival(time, handover_.receiving() == Receiving::paused);
    }
    [[nodiscard]] const void* polled_line() const { return lane_.polled_line(); }
    void arm(std::uint32_t wanted);
    bool arm_bell(std::uint32_t wanted, reactor::BellSet& bells);
    reactor::SharedFutex arm_futex(std::uint32_t wanted);
    // Which of these events of the kernel socket are news to the program. Bytes that were resent
    // are not, unless they then stay unread: see tuning::late_edge.
    std::uint32_t edges_among(std::uint32_t events);
    [[nodiscard]] bool awaits_bell(std::uint32_t wanted) const;
    [[nodiscard]] reactor::Prospect prospect() const;

    [[nodiscard]] const Handover& handover() const { return handover_; }
    [[nodiscard]] const Receiver& receiver() const { return receiver_; }
    [[nodiscard]] Resume& resume() const { return *resume_; }
    // Roughly what it has carried, with a receive taken for each send.
    [[nodiscard]] tuning::Traffic traffic() const;
    [[nodiscard]] bool is_ending() const { return handover_.reason() != status::Reason::none; }
    // Whether a process related by fork, which cannot see the lane, may hold the socket.
    [[nodiscard]] bool has_elders() const {
        return sender_.has_elders() ||
               (resume_->traits().dies_with_process && socket_->may_have_other_holders());
    }
    [[nodiscard]] base::Time began() const { return began_; }
    [[nodiscard]] bool is_inherited() const { return inherited_; }
    [[nodiscard]] bool disconnected() const { return disconnected_; }
    [[nodiscard]] bool peer_gone() const { return peer_.gone; }
    // Whether a holder that knows nothing of the lane would send and receive the right bytes.
    [[nodiscard]] bool safe_for_others() const;
    // The end of the moment that the peer was first given to answer.
    [[nodiscard]] base::Time grace_ends() const { return grace_ends_; }
    [[nodiscard]] bool was_asked_back() const { return grace_ends_ != base::never || has_posted(); }
    [[nodiscard]] bool has_posted() const { return posted_.has_value(); }

    void notify(std::uint32_t events) override { socket_->notify(events); }
    void wake() override { socket_->wake(); }
    void attention() override;

private:
    using Sending = Handover::Sending;
    using Receiving = Handover::Receiving;

    [[nodiscard]] BOOST_FORCEINLINE bool is_calm() const {
        return (socket_->kernel_events() & alarms_) == 0 && !restless_;
    }
    [[nodiscard]] std::uint64_t lane_bytes() const;  // in the socket's life
    void catch_up();
    void run(Event event);
    Event perform(Action action);
    void note_state();
    void report();
    void start_ticking();
    void tick_soon();
    void stop_timers();
    void on_tick();
    void on_trim();
    void probe();
    void on_probe();
    void on_attention();
    void on_late_edge();
    void note_full();
    void note_room();
    std::size_t count_written(std::size_t count);
    ssize_t send_by_either(Cursor& data, const msghdr& message, int flags, std::size_t done);
    ssize_t send_by_tcp(Cursor& data, const msghdr& message, int flags, std::size_t done);
    ssize_t receive_by_either(Cursor& data, int flags, std::size_t done);
    ssize_t receive_once(Cursor& data, int flags, std::size_t done);

    base::Ref<Socket> socket_;
    std::unique_ptr<Resume> resume_;
    Lane& lane_;
    std::uint64_t sends_ = 0;
    std::uint32_t changes_seen_ = 0;
    std::uint32_t alarms_ = 0;  // the kernel's poll bits that would be news
    bool restless_ = false;     // news may come with no sign of it
    bool ticking_ = false;
    bool was_full_ = true;  // as far as the program knows
    bool holds_back_ = false;
    bool disconnected_;
    const bool inherited_;
    Receiver receiver_;
    Handover handover_;
    Owner& owner_;
    Carrier& carrier_;
    Sender sender_;
    PeerState peer_;
    std::uint32_t kernel_ = 0;
    std::uint32_t pauses_counted_ = 0;
    std::uint32_t edges_when_full_ = ~0U;
    TickPace pace_;
    Probe probe_;
    std::uint64_t earlier_bytes_ = lane_bytes();
    base::Time began_ = guest::birth_clock();
    base::Time grace_ends_ = base::never;
    std::optional<event::Occurred> posted_;
    reactor::Task attention_{*this, [this] { on_attention(); }};
    reactor::Task draining_tick_{*this, [this] { on_tick(); }};
    reactor::Task next_probe_{*this, [this] { on_probe(); }};
    reactor::Task late_edge_{*this, [this] { on_late_edge(); }};
    reactor::Metronome::Beat tick_{*this, [this] { on_tick(); }};
    reactor::Metronome::Beat trusting_tick_{*this, [this] { on_tick(); }};
    reactor::Metronome::Beat slow_tick_{*this, [this] { on_tick(); }};
    reactor::Metronome::Beat trim_{*this, [this] { on_trim(); }};
};

ssize_t Session::send(Cursor& data, const msghdr& message, int flags, std::size_t done) {
    const std::span<const std::byte> bytes = data.piece();
    ++sends_;
    if (handover_.sending() == Sending::lane && bytes.size() == data.remaining() &&
        !bytes.empty() && ticking_ && is_calm() && sender_.may_write() &&
        BOOST_LIKELY(lane_.write_small(bytes))) {
        data = data.first(0);
        socket_->status()->lane_sent.add(bytes.size());
        return static_cast<ssize_t>(bytes.size());
    }
    return send_by_either(data, message, flags, done);
}

ssize_t Session::receive(Cursor& data, int flags, std::size_t done) {
    const std::size_t peeked = (flags & MSG_PEEK) != 0 ? done : 0;
    // With enough known to be there, spare the cache line that the writer is using.
    if (receiver_.in_lane() <= peeked + data.remaining()) refresh();
    if (BOOST_LIKELY(receiver_.on_lane() && handover_.receiving() == Receiving::open)) {
        const std::size_t there = lane_.readable();
        if (there <= peeked) return -EAGAIN;
        const std::size_t count = receiver_.read_lane(data, flags, peeked);
        sender_.review_backlog();
        // A resend has claimed the rest meanwhile.
        if (BOOST_UNLIKELY(count != 0 && count < there - peeked && !data.empty()))
            return count + std::max<ssize_t>(receive_by_either(data, flags, done + count), 0);
        if (BOOST_LIKELY(count != 0)) return static_cast<ssize_t>(count);
    }
    return receive_by_either(data, flags, done);
}

}  // namespace rs::stream
