// Resuming on a lane of messages. The sender resends from an offset that the receiver has passed,
// and the receiver drops what it has had. That needs nothing from the lane, so it is failover too.
#include <cstring>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/base/tuning.hpp"
#include "core/socket/remote_lane.hpp"
#include "core/stream/record.hpp"
#include "core/stream/resume.hpp"

namespace rs::stream {
namespace {

class RecordResume final : public Resume {
public:
    RecordResume(std::unique_ptr<RemoteLane> lane, Carrier& carrier)
        : Resume(carrier, tcp::linger_of(carrier.fd())), lane_(std::move(lane)) {}

    Lane& lane() override { return *lane_; }
    [[nodiscard]] const Traits& traits() const override {
        static constexpr Traits traits{status::Reason::lane_failed, tuning::rdma_grace, true};
        return traits;
    }
    void fit_buffers() override {
        lane_->set_buffers(tcp::buffer_size(carrier_.fd(), SO_SNDBUF),
                           tcp::buffer_size(carrier_.fd(), SO_RCVBUF));
        int no_delay = 0;
        sys::get_option(carrier_.fd(), IPPROTO_TCP, TCP_NODELAY, no_delay);
        lane_->set_no_delay(no_delay != 0);
        lane_->set_limit(carrier_.room(true));
    }

    bool commit(std::uint64_t tcp_offset, bool has_elders) override;
    event::Resent::Outcome resend(bool lane_failed, std::size_t& count) override;
    [[nodiscard]] base::Duration patience(bool full) const override {
        return full && !lane_->is_soft() ? tuning::stall : tuning::unreported_stall;
    }
    std::size_t undelivered() override {
        return resend_ ? lane_->written() - resend_->from : lane_->unsent();
    }

    event::Followed follow(std::uint32_t kernel, const PeerState& peer, Source& source) override;
    void ask(bool exactly) override;
    void expect_no_reader() override { has_reader_ = false; }
    [[nodiscard]] bool awaits_unread() const override {
        return dropped_ != 0 || (resends_unread_ && tcp::arrived(carrier_.fd()) < resend_ends_);
    }
    [[nodiscard]] bool tcp_is_clean() const override { return phase_ == Phase::between_epochs; }
    [[nodiscard]] bool wants_tick() const override {
        return stop_ == Stop::sent && !tcp_is_clean();
    }

private:
    using Verdict = event::Followed::Verdict;
    using Incoming = RemoteLane::Incoming;
    using Announced = RemoteLane::Resend;
    enum class Phase : std::uint8_t { between_epochs, lane, skipping };
    enum class Stop : std::uint8_t { none, asked, sent, unsendable };

    Verdict follow_lane(std::uint32_t kernel, const PeerState& peer, Source& source);
    Verdict find_resend(const Incoming& incoming, const PeerState& peer, Source& source);
    [[nodiscard]] bool lane_is_ahead(std::uint64_t duplicates) const;
    bool stop_was_heard(const Incoming& incoming);
    void skip(std::uint64_t duplicates);
    Verdict drop_duplicates(std::uint32_t kernel);

    std::unique_ptr<RemoteLane> lane_;
    std::uint64_t commit_offset_ = 0;
    std::optional<RemoteLane::Stopped> resend_;  // while one is under way

    Phase phase_ = Phase::between_epochs;
    Stop stop_ = Stop::none;
    bool has_reader_ = true;
    bool resends_unread_ = false;  // the last resend has more than duplicates
    std::uint32_t epochs_ = 0;
    std::uint64_t duplicates_ = 0;
    std::size_t dropped_ = 0;        // unread bytes of this epoch, which the lane no longer has
    std::uint64_t resend_ends_ = 0;  // the TCP offset by which they have all come again
    base::Time stop_delivered_at_ = base::never;
};

bool RecordResume::commit(std::uint64_t tcp_offset, bool /*has_elders*/) {
    linger_.hold(carrier_.fd());
    lane_->commit(commit_offset_ = tcp_offset);
    return true;
}

event::Resent::Outcome RecordResume::resend(bool lane_failed, std::size_t& count) {
    using Outcome = event::Resent::Outcome;
    if (!resend_) resend_ = lane_->stop_sending();
    const bool has_bytes = resend_->needs_record || resend_->from != lane_->written();
    if (has_bytes && !carrier_.dead()) {
        if (carrier_.written().total != commit_offset_) return Outcome::out_of_place;
        if (resend_->needs_record) {
            Record record{lane_->token(), resend_->from, lane_failed};
            const iovec vector{&record, sizeof record};
            const std::size_t sent = carrier_.resend(Cursor(&vector, sizeof record), {});
            if (sent != 0 && sent != sizeof record) return Outcome::out_of_place;
            resend_->needs_record = sent == 0;
            commit_offset_ += sent;
            tcp::push(carrier_.fd());
        }
        const std::uint64_t from = resend_->from;
        if (!resend_->needs_record) resend_->from = send_backlog(from);
        count += resend_->from - from;
        commit_offset_ += resend_->from - from;
        if ((resend_->needs_record || resend_->from != lane_->written()) && !carrier_.dead())
            return Outcome::partial;
    }
    resend_.reset();
    release_linger();
    return Outcome::whole;
}

void RecordResume::ask(bool exactly) {
    if (!exactly) {
        stop_ = Stop::asked;
        return lane_->ask_return();
    }
    const bool gone = lane_->poll().gone;
    dropped_ += lane_->readable();
    stop_ = gone ? Stop::unsendable : Stop::sent;
    lane_->stop_receiving(has_reader_);
}

event::Followed RecordResume::follow(std::uint32_t kernel, const PeerState& peer, Source& source) {
    using Stage = event::Followed::Stage;
    event::Followed result{.peer_shut_down = (kernel & tcp::ended) == POLLRDHUP};
    source = {};
    const Incoming incoming = lane_->incoming();
    if (phase_ == Phase::between_epochs && incoming.commits != epochs_) {
        epochs_ = incoming.commits;
        phase_ = Phase::lane;
    }
    if (phase_ == Phase::lane) result.verdict = follow_lane(kernel, peer, source);
    if (phase_ == Phase::skipping && result.verdict != Verdict::violation) {
        if (drop_duplicates(kernel) == Verdict::violation) result.verdict = Verdict::violation;
    }
    if (phase_ != Phase::between_epochs && source.kind == Source::Kind::tcp)
        source.kind = Source::Kind::none;

    const bool last = stop_ != Stop::none || peer.gone || (kernel & tcp::ended) != 0;
    const bool resend_is_due = last && resend_ends_ > tcp::arrived(carrier_.fd());
    source.more_comes = resend_is_due && (kernel & tcp::ended) == 0;
    // The program has taken the error, and whoever reads next would get a clean EOF in their place.
    if (resend_is_due && stop_ >= Stop::sent && (kernel & tcp::dead) == POLLHUP &&
        !carrier_.keeps_error())
        result.verdict = Verdict::violation;
    if (phase_ != Phase::between_epochs || (source.more_comes && stop_ == Stop::asked)) {
        result.stage = last ? Stage::closing : Stage::open;
    } else if (last) {
        // A commit that crosses this is resent from its start, with no record.
        lane_->stop_receiving(false);
        result.stage = Stage::over;
    } else {
        result.stage = incoming.grants == epochs_ ? Stage::paused : Stage::open;
        const tcp::Received tcp = tcp::received(carrier_.fd());
        result.tcp_is_empty = tcp.unread == 0 && tcp.total >= resend_ends_;
    }
    return result;
}

RecordResume::Verdict RecordResume::follow_lane(std::uint32_t kernel, const PeerState& peer,
                                                Source& source) {
    const tcp::Received tcp = tcp::received(carrier_.fd());
    const Incoming incoming = lane_->incoming();
    const bool ended = (kernel & tcp::ended) != 0;
    const bool dead = (kernel & tcp::dead) != 0;
    const bool stopped = stop_ >= Stop::sent;
    // The commit offset settles whether the count has a FIN in it, if it can.
    std::uint64_t read = tcp.total - tcp.unread;
    if (tcp.may_count_fin && read == incoming.tcp_offset + 1) --read;
    const std::uint64_t received = read + tcp.unread;

    if (received > incoming.tcp_offset) {
        // Nothing has been read from the lane, if TCP's earlier bytes have not or its later have.
        if (read == incoming.tcp_offset) return find_resend(incoming, peer, source);
        skip(0);
        return incoming.settled ? Verdict::fine : Verdict::violation;
    }
    if (incoming.resend >= Announced::from_checkpoint) {
        const bool from_stop = incoming.resend == Announced::from_stop;
        const bool nothing_unread = lane_->readable() == 0;
        if (nothing_unread || from_stop) {
            skip(from_stop ? 0 : incoming.consumed - incoming.checkpoint);
            return Verdict::fine;
        }
    }
    const bool drained = stopped || lane_->readable() == 0;
    if (ended && (drained || received < incoming.tcp_offset)) {
        skip(0);
        // A FIN always follows the resend.
        const bool whole = received == incoming.tcp_offset &&
                           (stopped || incoming.consumed == incoming.checkpoint);
        return dead || whole ? Verdict::fine : Verdict::violation;
    }
    if ((drained && incoming.settled && (stopped || peer.gone)) || stop_was_heard(incoming)) {
        skip(0);
        return Verdict::fine;
    }
    source = {Source::Kind::lane, incoming.tcp_offset - read};
    return Verdict::fine;
}

// A peer that is stopped will find our STOP before it next decides anything.
bool RecordResume::stop_was_heard(const Incoming& incoming) {
    if (!incoming.stop_delivered || incoming.resend != Announced::unannounced) return false;
    stop_delivered_at_ = std::min(stop_delivered_at_, base::now());
    return base::now() - stop_delivered_at_ >= tuning::crossing_time;
}

// TCP's next byte is the first of a resend.
RecordResume::Verdict RecordResume::find_resend(const Incoming& incoming, const PeerState& peer,
                                                Source& source) {
    const auto resume = [&](std::uint64_t duplicates, Verdict verdict) {
        if (verdict != Verdict::violation && lane_is_ahead(duplicates)) {
            source = {.kind = Source::Kind::lane, .is_being_resent = true};
            return Verdict::fine;
        }
        skip(duplicates);
        return verdict;
    };
    // A record is written whole into an empty queue, for a receiver with an empty one.
    Record record{};
    const long length =
        sys::call(SYS_recvfrom, carrier_.fd(), &record, sizeof record, MSG_PEEK | MSG_DONTWAIT);
    if (length == sizeof record && record.token == lane_->token()) {
        if (record.offset > incoming.consumed) return Verdict::violation;
        return resume(sizeof record + incoming.consumed - record.offset,
                      record.lane_failed != 0 ? Verdict::lane_failed : Verdict::fine);
    }
    const std::size_t compared = std::clamp<long>(length, 0, incoming.sample_size);
    const bool repeats = std::memcmp(&record, incoming.sample.data(), compared) == 0;
    bool from_stop = incoming.resend == Announced::from_stop;
    if (stop_ == Stop::sent && incoming.resend < Announced::from_checkpoint &&
        incoming.consumed != incoming.checkpoint) {
        const bool in_doubt = repeats && has_reader_;
        // The lane is about to say which it is, unless it has failed.
        if (in_doubt && !peer.gone) return Verdict::fine;
        // Either guess could lose bytes, or repeat them.
        if (in_doubt && incoming.stop_posted) return Verdict::in_doubt;
        from_stop = !repeats;
    }
    const std::uint64_t duplicates = from_stop ? 0 : incoming.consumed - incoming.checkpoint;
    // Otherwise they were written behind the library's back.
    return resume(duplicates, repeats || duplicates == 0 ? Verdict::fine : Verdict::violation);
}

// What has arrived stays readable until TCP has it too, since a reset may cut the resend short.
bool RecordResume::lane_is_ahead(std::uint64_t duplicates) const {
    const std::uint64_t all = duplicates + lane_->readable();
    return stop_ < Stop::sent && lane_->readable() != 0 && tcp::unread(carrier_.fd()) < all &&
           all <= tcp::buffer_size(carrier_.fd(), SO_RCVBUF) / 2;
}

void RecordResume::skip(std::uint64_t duplicates) {
    // After a STOP, the count of what was read is still to be reported.
    dropped_ += lane_->readable();
    if (stop_ < Stop::sent) lane_->end_epoch();
    resends_unread_ = dropped_ != 0;
    resend_ends_ = lane_->incoming().tcp_offset + duplicates + std::exchange(dropped_, 0);
    duplicates_ = duplicates;
    phase_ = Phase::skipping;
}

RecordResume::Verdict RecordResume::drop_duplicates(std::uint32_t kernel) {
    // Asking how much there is first, because a read of nothing would take the socket's error.
    while (duplicates_ != 0 && tcp::unread(carrier_.fd()) != 0) {
        const long count =
            sys::call(SYS_recvfrom, carrier_.fd(), nullptr, duplicates_, MSG_TRUNC | MSG_DONTWAIT);
        if (count <= 0) break;
        duplicates_ -= count;
        carrier_.changed();
    }
    if (duplicates_ == 0 || (kernel & tcp::ended) != 0) phase_ = Phase::between_epochs;
    // A resend is cut short only by a reset.
    return duplicates_ != 0 && (kernel & tcp::ended) == POLLRDHUP ? Verdict::violation
                                                                  : Verdict::fine;
}

}  // namespace

std::unique_ptr<Resume> resume_by_record(std::unique_ptr<Lane> remote, Carrier& carrier) {
    std::unique_ptr<RemoteLane> lane(static_cast<RemoteLane*>(remote.release()));
    return std::unique_ptr<Resume>(new (std::nothrow) RecordResume(std::move(lane), carrier));
}

}  // namespace rs::stream
