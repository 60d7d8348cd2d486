// Resuming on a lane that both ends see. A resend takes its bytes from the reader, so TCP never
// carries anything but the stream's next bytes, whoever reads it.
#include "core/base/futex.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/headroom.hpp"
#include "core/stream/resume.hpp"
#include "core/stream/turn.hpp"

namespace rs::stream {
namespace {

template <typename Done>
void nap_until(base::Duration limit, Done done) {
    const base::Time deadline = base::now() + limit;
    for (base::Duration pause = std::chrono::microseconds(10); !done() && base::now() < deadline;
         pause += pause / 2) {
        base::nap(std::min(pause, limit / 16));
    }
}

class ExactResume final : public Resume {
public:
    ExactResume(std::unique_ptr<SharedLane> lane, Carrier& carrier, ::linger programs)
        : Resume(carrier, programs), lane_(std::move(lane)) {}

    Lane& lane() override { return *lane_; }
    [[nodiscard]] const Traits& traits() const override {
        static constexpr Traits traits{status::Reason::peer_gone, tuning::shm_grace, false};
        return traits;
    }
    void fit_buffers() override { lane_->set_limit(carrier_.room(false)); }

    bool commit(std::uint64_t tcp_offset, bool has_elders) override;
    event::Resent::Outcome resend(bool lane_failed, std::size_t& count) override;
    [[nodiscard]] bool is_held_up() const override { return held_up_; }
    [[nodiscard]] base::Duration patience(bool /*full*/) const override {
        const auto lanes = static_cast<base::Duration::rep>(lane_->lanes_to_peer());
        return std::clamp(lanes * tuning::readers_turn, tuning::stall, tuning::longest_stall);
    }
    void release_linger() override;
    void end_sending() override { lane_->close_sending(); }
    // What the peer's window would take counts as delivered, or a wait for 0 would need the
    // peer to read. But a program may abort at 0, and only one segment of a resend is sure to
    // leave before the reset. The pause soon leaves the answer to the kernel.
    std::size_t undelivered() override {
        const std::size_t backlog = lane_->backlog();
        return backlog -
               std::min({backlog, tcp::peer_window(carrier_.fd()), tuning::largest_segment});
    }
    void set_program_linger(::linger value) override {
        Resume::set_program_linger(value);
        if (linger_.held()) lane_->set_guarded(!linger_.is_programs());
    }

    event::Followed follow(std::uint32_t kernel, const PeerState& peer, Source& source) override;
    void ask(bool /*exactly*/) override { lane_->ask_return(); }
    void count_tcp(std::size_t bytes) override { lane_->tcp_read().fetch_add(bytes); }
    [[nodiscard]] bool tcp_is_clean() const override { return true; }

    void tell_holders(SharedLane::Deed deed) override { lane_->tell_holders(deed); }
    void retire() override { lane_->retire(); }
    std::unique_ptr<Resume> inherit(Carrier& carrier, bool wanted) override;
    void fold() override { lane_->fold(); }

private:
    // How far the TCP stream has been read, and has arrived.
    struct Position {
        std::uint64_t read;
        std::uint64_t received;
    };

    Position position();
    SharedLane::Incoming await_resend(SharedLane::Incoming incoming);
    bool peer_has_died();
    bool peer_read_everything();

    std::unique_ptr<SharedLane> lane_;
    bool fell_short_ = false;
    bool held_up_ = false;
    bool has_elders_ = false;
    bool resend_is_overdue_ = false;
    bool reset_judged_ = false;
    bool has_had_error_ = false;
};

bool ExactResume::commit(std::uint64_t tcp_offset, bool has_elders) {
    if (lane_->poll().wants_return) return false;
    fell_short_ = false;
    has_elders_ = has_elders;
    if (has_elders) lane_->expect_elders();
    // The offset and the flag first, and the flag cleared last: they say what a reset would mean.
    lane_->commit(tcp_offset);
    if (!linger_.is_programs()) lane_->set_guarded(true);
    linger_.hold(carrier_.fd());
    // Another holder may have taken over meanwhile, and released the linger before we held it.
    if (lane_->poll().wants_return) {
        linger_.release(carrier_.fd());
        lane_->set_guarded(false);
        return false;
    }
    return true;
}

void ExactResume::release_linger() {
    // Another holder may have released it, and its program have set a linger of its own since.
    linger_.assume(lane_->guarded());
    if (!linger_.held()) return;
    linger_.release(carrier_.fd());
    lane_->set_guarded(false);
}

event::Resent::Outcome ExactResume::resend(bool /*lane_failed*/, std::size_t& count) {
    using Outcome = event::Resent::Outcome;
    const bool has_backlog = lane_->backlog() != 0;
    const Turn turn(carrier_.fd(), lane_->turns(),
                    has_backlog && carrier_.socket().may_have_other_holders());
    held_up_ = !turn.is_ours() && lane_->backlog() != 0;
    if (held_up_) return Outcome::partial;
    const std::uint64_t end = lane_->written();
    // The reader can have nothing from the claim until TCP has it, and this process may be stopped
    // after any system call. So all but the send come first.
    const bool sends = has_backlog && !carrier_.dead();
    std::optional<tcp::ExtraRoom> extra;
    if (sends && carrier_.needs_extra_room(lane_->backlog())) extra.emplace(carrier_.fd());
    const std::uint64_t in_tcp = sends ? carrier_.written().total : 0;
    const SharedLane::Claim claim = lane_->claim(turn.number());
    std::uint64_t offset = claim.from;
    held_up_ = offset != end && !turn.is_ours();
    if (held_up_) return Outcome::partial;
    if (offset != end && sends) {
        // The kernel knows how far the last claimant got, and whether anyone else has written.
        const std::uint64_t next = in_tcp - claim.skew;
        if (claim.interrupted ? next >= offset && next <= end : next == offset) {
            offset = send_backlog(next, turn.ticket());
            count += offset - next;
            if (carrier_.keeps_error() && !std::exchange(has_had_error_, true))
                lane_->tell_holders(SharedLane::took_error);
        } else if (!fell_short_) {
            return Outcome::out_of_place;
        }
    }
    // The peer has taken bytes that came unannounced for an elder's. The counter is read first,
    // because each holder that may write says so before it does.
    if (has_elders_ && claim.from == end && !carrier_.dead() &&
        carrier_.written().total != end + claim.skew && !fell_short_ && lane_->guarded() &&
        !carrier_.socket().share().barred()) {
        return Outcome::out_of_place;
    }
    lane_->resent(claim, offset);
    fell_short_ = offset != end && !carrier_.dead();
    if (fell_short_) return Outcome::partial;
    release_linger();
    // TCP has taken memory for a second copy.
    if (count != 0 && !carrier_.dead() && !guest::can_spare_memory(count)) lane_->free_pages();
    return Outcome::whole;
}

// Our own count misses what blind holders read. The kernel's may be one short after a reset.
ExactResume::Position ExactResume::position() {
    const tcp::Received kernel = tcp::received(carrier_.fd());
    const std::uint64_t least =
        kernel.total - std::min<std::uint64_t>(kernel.total, kernel.unread + kernel.may_count_fin);
    std::atomic<std::uint64_t>& counted = lane_->tcp_read();
    // A holder's reset clears the kernel's counters, and a dead peer's lane is still whole.
    if (kernel.total == 0 && carrier_.hung_up()) return {counted, counted};
    const std::uint64_t read = std::clamp(counted.load(), least, least + kernel.may_count_fin);
    counted = read;
    return {read, read + kernel.unread};
}

// So that bytes which were readable a moment ago do not seem to have gone.
SharedLane::Incoming ExactResume::await_resend(SharedLane::Incoming incoming) {
    if (incoming.resending && !resend_is_overdue_) {
        nap_until(tuning::resend_time, [&] { return !(incoming = lane_->incoming()).resending; });
        carrier_.changed();
    }
    resend_is_overdue_ = incoming.resending;
    return incoming;
}

// After a reset. A peer that lives has heard of it too, and releases its linger.
bool ExactResume::peer_has_died() {
    const bool can_tell = lane_->check_gone().has_value();
    nap_until(can_tell ? tuning::dying_time : tuning::resend_time,
              [this] { return lane_->check_gone().value_or(false) || !lane_->incoming().guarded; });
    return lane_->check_gone().value_or(true) && lane_->incoming().guarded;
}

// If not, Linux too would have sent a reset.
bool ExactResume::peer_read_everything() {
    return lane_->backlog() == 0 && lane_->peer_tcp_read() >= carrier_.written().total;
}

event::Followed ExactResume::follow(std::uint32_t kernel, const PeerState& peer, Source& source) {
    using Followed = event::Followed;
    const bool shut_read = lane_->was_told(SharedLane::shut_read);
    if (shut_read) kernel &= tcp::peers_ending(carrier_.fd());
    if (lane_->was_told(SharedLane::sent_fin)) carrier_.note_fin();
    if (lane_->was_told(SharedLane::took_error) && !std::exchange(has_had_error_, true))
        carrier_.show_reset();
    const bool dead = (kernel & tcp::dead) != 0;
    const bool ended = (kernel & tcp::ended) != 0;
    Followed result{.peer_shut_down = (kernel & tcp::ended) == POLLRDHUP, .shut_read = shut_read};

    // The kernel first, so that the lane has announced all that it has received.
    const Position tcp = position();
    SharedLane::Incoming incoming = lane_->incoming();
    // Bytes past the lane's are those of a holder that cannot see it, or were written behind the
    // library's back.
    const auto is_overtaken = [&] {
        return !incoming.resending && tcp.received > incoming.tcp_offset;
    };
    const bool unannounced = incoming.committed && !incoming.closed && is_overtaken();
    if ((ended || peer.gone || unannounced) && !incoming.closed) {
        lane_->ask_return();
        incoming = lane_->incoming();
    }
    const bool in_order = !unannounced || (incoming.has_elders && lane_->readable() == 0);
    if (!dead && !peer.gone) incoming = await_resend(incoming);
    const bool overtaken = is_overtaken();
    if (dead && incoming.guarded && !overtaken && !std::exchange(reset_judged_, true) &&
        peer_has_died()) {
        if (lane_->recover(tcp.received) && peer_read_everything())
            result.verdict = Followed::Verdict::peer_died;
        incoming = lane_->incoming();
    }

    // That holder is resetting the socket, and two resets at once can leave no error.
    if (lane_->was_told(SharedLane::took_unread)) {
        carrier_.show_reset();
        source = {};
        return {.stage = Followed::Stage::over};
    }

    const bool unread = lane_->readable() != 0;
    const bool in_epoch = incoming.committed && !incoming.closed && !incoming.resending;
    const bool gap = unread && ended && tcp.received < incoming.tcp_offset;
    if (!in_order || (unread && tcp.read > incoming.tcp_offset) || (gap && !dead)) {
        result.verdict = Followed::Verdict::violation;
    }
    // After a gap the kernel has an error to report, unless another holder has made it.
    if (gap && (carrier_.hung_up() || tcp.received == 0) && !std::exchange(has_had_error_, true))
        carrier_.show_reset();
    source = {};
    if ((unread || in_epoch) && !gap)
        source = {Source::Kind::lane,
                  incoming.tcp_offset - std::min(incoming.tcp_offset, tcp.read)};

    const bool silent = ended || overtaken || !incoming.guarded;
    if (gap || (incoming.closed && !unread && silent && (ended || !incoming.resending))) {
        result.stage = Followed::Stage::over;
    } else if (incoming.closed) {
        result.stage = Followed::Stage::closing;
    } else {
        result.stage = incoming.awaits_grant ? Followed::Stage::paused : Followed::Stage::open;
    }
    source.more_comes = incoming.resending && !ended;
    result.tcp_is_empty = tcp.received >= incoming.tcp_offset && tcp.read == tcp.received;
    return result;
}

std::unique_ptr<Resume> ExactResume::inherit(Carrier& carrier, bool wanted) {
    std::unique_ptr<SharedLane> lane = lane_->inherit(wanted);
    if (!lane) return {};
    std::unique_ptr<ExactResume> heir(new (std::nothrow)
                                          ExactResume(std::move(lane), carrier, program_linger()));
    if (heir) heir->linger_.assume(heir->lane_->guarded());
    return heir;
}

}  // namespace

std::unique_ptr<Resume> resume_exactly(std::unique_ptr<Lane> shared, Carrier& carrier) {
    std::unique_ptr<SharedLane> lane(static_cast<SharedLane*>(shared.release()));
    return std::unique_ptr<Resume>(
        new (std::nothrow) ExactResume(std::move(lane), carrier, tcp::linger_of(carrier.fd())));
}

}  // namespace rs::stream
