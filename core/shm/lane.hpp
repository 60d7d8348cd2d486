#pragma once

#include "core/shm/link.hpp"
#include "core/shm/ring.hpp"

namespace rs::shm {

// A lane through shared memory: a Pipe each way, and a port on the Link to the peer's process.
class alignas(64) Lane final : public SharedLane {
public:
    // `link` is set if the port is on it already.
    Lane(base::Ref<Port> port, unsigned side, base::Ref<Link> link = {});
    ~Lane() override;

    // False if the link has no room.
    bool join(base::Ref<Link> link);
    // Its memory has gone to a process that may not be the one at the other end of the link.
    void never_spare() { may_be_spare_ = false; }
    // The link shows our TCP socket to the peer, until that has taken the lane.
    void shows(int socket) { shown_socket_ = socket; }
    // Tells the peer that requests for spare lanes to this TCP port are worth posting here.
    void offer_service(std::uint16_t port) {
        link_->own_end().services |= LinkEnd::service_bit(port);
    }

    void attach(Listener& listener) override;
    void disconnect() override;
    [[nodiscard]] status::Path path() const override { return status::Path::shm; }
    const PeerState& poll() override;
    void arm(std::uint32_t events) override;
    bool arm_bell(std::uint32_t events, reactor::BellSet& bells) override;
    reactor::SharedFutex arm_futex(std::uint32_t events) override;
    [[nodiscard]] reactor::Prospect prospect() const override;

    void grant(std::uint64_t received) override;
    void tcp_drained() override { wake_writer(); }
    [[nodiscard]] std::size_t readable() const override { return reader_.readable(); }
    [[nodiscard]] const void* polled_line() const override {
        return &header().pipes[1 - side_].written;
    }
    std::optional<base::Time> arrival(base::Time time) override;
    std::optional<base::Time> arrival_of_resent(base::Time time) override;
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) override;
    void ask_return() override;
    Incoming incoming() override;
    bool recover(std::uint64_t received) override { return reader_.recover(received); }
    std::atomic<std::uint64_t>& tcp_read() override { return in().tcp_read; }
    [[nodiscard]] std::uint64_t peer_tcp_read() const override { return out().tcp_read; }
    std::optional<bool> check_gone() override;
    [[nodiscard]] std::size_t footprint() const override {
        return reader_.deepest() + writer_.deepest();
    }
    [[nodiscard]] std::size_t lanes_to_peer() const override {
        return link_ ? link_->port_count() : 1;
    }

    void commit(std::uint64_t tcp_offset) override;
    void set_limit(std::size_t bytes) override { writer_.set_limit(bytes); }
    [[nodiscard]] bool writable() override;
    [[nodiscard]] std::size_t make_room(std::size_t wanted) override {
        return writable() ? std::min(wanted, writer_.room()) : 0;
    }
    std::size_t write(Cursor& data) override;
    std::size_t write_file(const FileRange& range) override;
    bool write_small(std::span<const std::byte> bytes) override;
    [[nodiscard]] std::uint64_t written() const override { return writer_.written(); }
    [[nodiscard]] std::size_t backlog() override { return writer_.backlog(); }
    [[nodiscard]] std::span<const std::byte> retained(std::uint64_t offset) const override {
        return writer_.retained(offset);
    }
    bool trim() override { return writer_.trim(); }
    Turns& turns() override { return out().turns; }
    Claim claim(unsigned turn) override;
    void resent(const Claim& claim, std::uint64_t up_to) override;
    void close_sending() override;
    void free_pages() override { writer_.free_pages(); }
    void expect_elders() override { self_.has_elders = 1; }
    void set_guarded(bool guarded) override;
    [[nodiscard]] bool guarded() const override { return out().guard == Pipe::guarded; }

    void tell_holders(Deed deed) override;
    [[nodiscard]] bool was_told(Deed deed) const override { return (self_.deeds & deed) != 0; }
    void retire() override;
    std::unique_ptr<SharedLane> inherit(bool wanted) override;
    void fold() override;
    [[nodiscard]] base::Time silent_since() const override {
        return link_ ? link_->silent_since() : base::never;
    }

private:
    [[nodiscard]] Header& header() const { return header_; }
    [[nodiscard]] Pipe& in() const { return header().pipes[1 - side_]; }
    [[nodiscard]] Pipe& out() const { return header().pipes[side_]; }
    [[nodiscard]] Rings rings_of(unsigned side) const;
    void set_alarm(std::uint32_t events, Alarms alarm);
    void sound(Alarms alarms);
    void announce();
    void wake_writer();
    void leave_link(bool as_spare);
    void stop_showing();
    [[nodiscard]] bool has_news() const;
    void take_in_news();
    [[nodiscard]] bool peer_is_on_this_cpu() const;
    void note_cpu();
    void note_write();
    void want_room();
    void refuse_write();
    void pace_reader(std::size_t bytes_read);

    base::Ref<Port> port_;
    Header& header_;
    const unsigned side_;
    End& self_;
    const End& other_;
    Listener* listener_ = nullptr;
    base::Ref<Link> link_;
    std::uint32_t forks_at_start_;
    std::uint32_t changes_seen_ = ~0U;
    PeerState peer_;
    base::Time last_drained_{};
    base::Time next_poll_{};
    std::uint64_t reads_since_write_ = 0;
    int cpu_ = -1;
    int shown_socket_ = -1;
    bool may_be_spare_ = true;
    bool wants_stamps_ = false;
    bool wants_room_ = false;
    bool inherited_ = false;
    Reader reader_;
    Writer writer_;  // last, since its end is seldom used
};

}  // namespace rs::shm
