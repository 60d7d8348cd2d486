// One lane's life, as a state machine with no system call, lock or clock.
//
// step() takes an event and names the next action. The caller performs it, and passes its result
// as the next event, until the action is `none`. tests/model checks the protocol.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "core/base/clock.hpp"
#include "core/socket/lane.hpp"
#include "core/stream/occasions.hpp"

namespace rs::stream {

enum class Action : std::uint8_t {
    none,
    // Observations, always in this order: the peer announces in the lane whatever it then does to
    // the socket.
    look_at_kernel,  // -> KernelSeen
    look_at_peer,    // -> PeerState
    follow_peer,     // -> Followed

    ask,          // -> News
    ask_exactly,  // -> News
    commit,       // -> Committed
    resend,       // -> Resent
    // -> Done
    end_sending,
    grant,
    shut_write,
    shut_read,
    hang_up,  // show the dead peer's reset as its FIN
    reset,
};

namespace event {

struct News {};  // the peer or the kernel may have done something
struct KernelSeen {
    bool dead = false;
    // A thread or epoll set is in the kernel, and would overtake or miss the lane's bytes.
    bool senders = false;
    bool receivers = false;
};
struct Followed {
    enum class Stage : std::uint8_t {
        open,     // granted, or in an epoch
        paused,   // between epochs, with no grant
        closing,  // no more bytes will come, but the lane still has some, or has something to say
        over,
    };
    // `in_doubt`: the lane has failed before saying where the resend starts.
    enum class Verdict : std::uint8_t { fine, lane_failed, peer_died, in_doubt, violation };
    Stage stage = Stage::paused;
    Verdict verdict = Verdict::fine;
    bool tcp_is_empty = false;
    bool peer_shut_down = false;
    bool shut_read = false;  // by any holder
};
struct Committed {
    enum class Outcome : std::uint8_t { done, queue_busy, too_late, counts_differ };
    Outcome outcome;
    std::uint64_t lane_offset = 0;
};
struct Resent {
    enum class Outcome : std::uint8_t { whole, partial, out_of_place };
    Outcome outcome;
};
struct Done {};

struct Occurred {
    Occasion occasion;
    status::Reason reason;
};
struct Writing {};  // the program is about to write, and not on the lane
struct WroteTcp {
    std::size_t bytes = 0;
};
struct ReadTcp {};
struct Ticked {
    base::Time time;
    std::uint64_t taken;  // changes whenever the reader takes bytes; on a lane, its offset
    bool backlog;
    base::Duration patience;
};

}  // namespace event

using Event = std::variant<event::News, event::KernelSeen, PeerState, event::Followed,
                           event::Committed, event::Resent, event::Done, event::Occurred,
                           event::Writing, event::WroteTcp, event::ReadTcp, event::Ticked>;

class Handover {
public:
    enum class Sending : std::uint8_t {
        tcp,
        // TCP has a queue. Writes wait until it has sent everything, because the zero linger of a
        // commit would let our death discard its queue. They also wait, briefly, for a first grant.
        draining,
        lane,
        resending,  // TCP has not taken the whole backlog, and writes wait behind it
        done,
    };
    using Receiving = event::Followed::Stage;

    // `when_gone` is the reason to give if the other end of the lane vanishes.
    explicit Handover(status::Reason when_gone) : when_gone_(when_gone) {}
    // For a forked child, which finds the sending direction in any state.
    static Handover inherited(status::Reason when_gone);

    Action step(const Event& event);

    [[nodiscard]] Sending sending() const { return sending_; }
    [[nodiscard]] Receiving receiving() const { return receiving_; }
    [[nodiscard]] bool finished() const {
        return sending_ == Sending::done && receiving_ == Receiving::over;
    }
    [[nodiscard]] bool may_commit() const { return grants_ != commits_; }
    [[nodiscard]] bool lane_failed() const { return lane_failed_; }
    // The program has made these calls, and the kernel has yet to hear of them.
    [[nodiscard]] bool shuts_write() const { return shut_write_; }
    [[nodiscard]] bool shuts_read() const { return shut_read_; }
    // Why a direction has ended, or none.
    [[nodiscard]] status::Reason reason() const { return reason_; }
    // Whether another lane would meet the same end.
    [[nodiscard]] bool hopeless() const;
    [[nodiscard]] std::uint32_t pauses() const { return pauses_; }

private:
    using Verdict = event::Followed::Verdict;

    // Puts something off for a number of writes, which grows each time that it fails.
    class BackOff {
    public:
        [[nodiscard]] bool allows() const { return writes_left_ == 0; }
        void count_write() { writes_left_ -= allows() ? 0 : 1; }
        void failed();

    private:
        std::uint32_t writes_left_ = 0;
        std::uint32_t next_ = 0;
    };

    Action on(event::News /*news*/) { return Action::look_at_kernel; }
    Action on(event::KernelSeen kernel);
    Action on(const PeerState& peer);
    Action on(event::Followed followed);
    Action on(event::Committed committed);
    Action on(event::Resent resent);
    Action on(event::Done /*done*/) { return next(); }
    Action on(event::Occurred occurred);
    Action on(event::Writing writing);
    Action on(event::WroteTcp wrote);
    Action on(event::ReadTcp read);
    Action on(const event::Ticked& ticked);

    Action next();
    Action next_for_sending();
    Action next_for_receiving();
    void want(Plan::Send send, status::Reason reason);
    void want(Plan::Receive receive, status::Reason reason);
    void pause(std::uint64_t taken);

    status::Reason when_gone_;
    status::Reason reason_ = status::Reason::none;
    event::KernelSeen kernel_;
    Verdict verdict_ = Verdict::fine;  // not yet acted on
    bool lane_failed_ = false;

    Sending sending_ = Sending::tcp;
    Plan::Send send_wanted_ = Plan::Send::keep;
    // A commit or resend that did not succeed is tried once for each new event.
    bool attempt_due_ = false;
    bool queue_busy_ = false;
    bool shut_write_ = false;
    std::uint32_t grants_ = 0;
    std::uint32_t commits_ = 0;
    std::uint32_t pauses_ = 0;
    BackOff commit_back_off_;
    BackOff drain_back_off_;
    std::uint64_t epoch_start_ = 0;
    std::uint64_t ahead_of_grant_ = 0;  // bytes written to TCP before the first
    std::optional<event::Ticked> stalled_since_;

    Receiving receiving_ = Receiving::paused;
    Plan::Receive receive_wanted_ = Plan::Receive::keep;
    Plan::Receive receive_asked_ = Plan::Receive::keep;
    bool reader_moved_ = true;
    bool shut_read_ = false;
};

}  // namespace rs::stream
