// The rsocket stream protocol with our extensions: messages in, actions out. It knows no device,
// clock or lock, and allocates only in announce().
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/rc/action.hpp"
#include "core/rc/connection.hpp"
#include "core/rc/credits.hpp"
#include "core/rc/epochs.hpp"
#include "core/rc/inbound.hpp"
#include "core/rc/outbound.hpp"

namespace rs::rc {

class Protocol {
public:
    // Between two ends that have the extensions, more would only keep small writes apart.
    static constexpr std::uint16_t extended_credits = 32;
    // After a recall a native sender may take this much that the peer has no room for yet.
    static constexpr std::size_t overdraft = 65536;

    struct Setup {
        bool iwarp = false;
        bool soft_device = false;
        std::optional<LaneName> lane;
        std::uint32_t send_queue = 0;
        std::uint16_t credits = 0;
        std::uint32_t iomap_entries = 0;
        Buffer tables;  // zeroed, of table_bytes()
        Buffer ring;
        Buffer small_window;  // what the window shrinks to
        Buffer window;
    };

    static std::size_t table_bytes(std::uint32_t iomap_entries);
    // Returns our hello.
    Hello open(const Setup& setup);
    // False if we cannot talk to such a peer.
    [[nodiscard]] bool start(const Hello& peer);
    [[nodiscard]] bool extended() const { return extended_; }
    [[nodiscard]] bool is_soft() const { return setup_.soft_device; }
    [[nodiscard]] bool swaps() const { return swaps_; }

    // A signalled write of `size` bytes that mean nothing, to be posted before anything else.
    Action trial(std::size_t size);

    // Events. False means that the peer has broken the protocol.
    [[nodiscard]] bool on_message(Message message);
    [[nodiscard]] bool needs_repost() const { return receive_credits_.half_used(); }
    void on_reposted() { receive_credits_.reposted(); }
    void on_completed(std::uint64_t id);
    // Call until it is false, after every event or request, and post the actions in order.
    bool next(Action& action);
    // False only if next() would be, and much quicker.
    [[nodiscard]] bool may_have_next() const {
        return ring_.unsent() != 0 || requests_ != 0 || epochs_.has_requests() || probe_due_ ||
               report_due_ || inbound_.consumed() - reported_ >= report_every_ ||
               receive_credits_.due() || inbound_.may_publish() || !announcements_.empty() ||
               sending_ != Sending::open;
    }

    [[nodiscard]] const Inbound& inbound() const { return inbound_; }
    Inbound& inbound() { return inbound_; }
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) {
        epochs_.keep_sample(inbound_);
        return inbound_.read(data, mode, skip);
    }
    void set_window(const Buffer& window);
    // Takes back the peer's buffers, and goes to the small window unless bytes come meanwhile.
    void shrink_window();
    // Tells the peer what has been consumed, however little.
    void report() { report_due_ = extended_; }

    [[nodiscard]] const SendRing& ring() const { return ring_; }
    [[nodiscard]] const SendQueue& queue() const { return queue_; }
    void set_ring(const Buffer& memory);
    // How many more bytes may be written, if the ring has room.
    [[nodiscard]] std::size_t allowance() const;
    std::size_t write(Cursor& data);
    [[nodiscard]] bool gathering() const {
        return sending_ == Sending::open && gathers_ && gatherer_.holds(ring_.unsent(), queue_) &&
               allowance() != 0 && ring_.room() != 0;
    }
    // TCP_NODELAY. A soft device's doorbell costs more than the wait for a completion does.
    void set_no_delay(bool no_delay) { gathers_ = !no_delay || setup_.soft_device; }
    [[nodiscard]] std::uint64_t peer_consumed() const { return peer_consumed_; }
    // Whether bytes wait for the peer to make room for them or, if it reports that, to read them.
    [[nodiscard]] bool awaits_peer() const;
    void probe() { probe_due_ = true; }

    // `last` is Message::shutdown or Message::disconnect.
    void finish(std::uint32_t last);
    [[nodiscard]] bool writing() const {
        return sending_ == Sending::open && !ending_.peer_disconnected;
    }
    // Whether the last message has completed, or nobody would read it.
    [[nodiscard]] bool finished() const;
    [[nodiscard]] bool sent_disconnect() const { return sending_ == Sending::disconnected; }
    [[nodiscard]] bool got_disconnect() const { return got_disconnect_; }
    [[nodiscard]] const Ending& ending() const { return ending_; }

    // All that was written has been delivered, and a hang-up from now on is the stream's end.
    void set_parting(bool parting);
    [[nodiscard]] bool parting_unheard() const { return parting_unheard_; }
    [[nodiscard]] bool peer_is_parting() const { return peer_is_parting_; }

    // Lanes.
    [[nodiscard]] const std::optional<LaneName>& lane() const { return setup_.lane; }
    [[nodiscard]] const PeerState& peer_state() const { return epochs_.peer(); }
    void grant(std::uint64_t received) { epochs_.grant(received); }
    [[nodiscard]] RemoteLane::Incoming incoming() const;
    void ask_return() { epochs_.ask(); }
    void end_epoch();
    void stop_receiving(bool reads_on);
    void commit(std::uint64_t tcp_offset);
    void set_limit(std::size_t bytes);
    [[nodiscard]] std::size_t limit() const { return limit_; }
    [[nodiscard]] std::size_t backlog() const { return ring_.written() - peer_consumed_; }
    void propose_checkpoint();
    // The ring then stays as it is, for the stream to send again. Post what is due and take in what
    // has arrived before decide_resend().
    void stop_sending();
    RemoteLane::Stopped decide_resend();
    void withhold() { withheld_ = true; }
    [[nodiscard]] bool stopped_sending() const { return withheld_; }

    // Direct placement.
    [[nodiscard]] std::uint32_t peer_iomap_entries() const { return peer_.iomap_entries; }
    void announce(std::uint32_t index, const IomapEntry& entry);
    // The rest of the peer's mapping that holds `offset`; empty if there is none.
    [[nodiscard]] Slot find_mapping(std::uint64_t offset) const;
    // Whether a placement can be posted now without overtaking anything.
    [[nodiscard]] bool can_place() const;
    // Sends what is being gathered.
    void push() { gatherer_.on_answer(); }
    // Both need can_place(). The first copies through the ring, which must have room.
    Action place(Cursor& data, const Slot& target);
    Action place(const Buffer& source, const Slot& target);

private:
    enum class Sending : std::uint8_t {
        open,
        shutdown_due,
        shut_down,
        disconnect_due,
        disconnected,
    };
    struct Announcement {
        std::uint32_t index;
        IomapEntry entry;
    };

    bool on_data(std::uint32_t count);
    bool on_consumed(std::uint32_t count);
    bool on_iomap(std::uint32_t index);
    void on_standard_control(std::uint32_t value);
    bool on_extended_control(Message message);
    bool on_lane_control(Message message);

    void request(Control control) { requests_ |= 1U << static_cast<unsigned>(control); }
    bool choose(Action& action);
    bool next_credit(Action& action);
    bool next_report(Action& action);
    bool next_request(Action& action);
    bool next_lane_control(Action& action, bool has_credit);
    bool next_announcement(Action& action);
    bool next_data(Action& action);
    bool next_last(Action& action);
    void aim(Action& action, const Slot& target);
    [[nodiscard]] std::size_t sendable() const { return withheld_ ? 0 : ring_.unsent(); }
    [[nodiscard]] Slot* own_slots() const { return reinterpret_cast<Slot*>(setup_.tables.data); }
    [[nodiscard]] Buffer source(unsigned index, std::size_t size) const;

    Setup setup_;
    Hello peer_;
    bool extended_ = false;
    bool swaps_ = false;
    SendQueue queue_;
    std::uint32_t requests_ = 0;  // a bit for each Control that is due, sent in that order
    bool probe_due_ = false;
    Sending sending_ = Sending::open;
    Ending ending_;
    bool got_disconnect_ = false;
    bool parting_ = false;
    bool peer_is_parting_ = false;
    bool parting_unheard_ = false;
    Epochs epochs_;
    // In queue entries.
    std::uint64_t warning_done_at_ = UINT64_MAX;
    std::uint64_t stop_done_at_ = UINT64_MAX;

    Inbound inbound_;
    ReceiveCredits receive_credits_;
    std::uint32_t next_slot_ = 1;
    unsigned publications_ = 0;
    std::optional<std::uint64_t> recalled_at_;  // bytes received, while a recall is unanswered
    std::uint64_t reported_ = 0;
    std::uint64_t report_every_ = UINT64_MAX;
    bool report_due_ = false;

    SendRing ring_;
    Targets targets_;
    SendCredits send_credits_;
    Gatherer gatherer_;
    bool gathers_ = true;
    std::uint64_t sent_ = 0;  // stream bytes: the ring's offsets count placements too
    std::uint64_t signalled_offset_ = 0;
    std::uint64_t peer_consumed_ = 0;
    std::uint64_t overdraft_end_ = 0;
    std::size_t limit_ = SIZE_MAX;
    bool withheld_ = false;

    std::vector<Announcement> announcements_;
    std::size_t announced_ = 0;
    std::uint64_t announcement_done_at_ = 0;  // in queue entries: its source is then free
    std::uint32_t mappings_seen_ = 0;
};

}  // namespace rs::rc
