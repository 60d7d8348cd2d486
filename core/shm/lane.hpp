#pragma once

#include "core/shm/link.hpp"
#include "core/shm/ring.hpp"

namespace rs::shm {

// A lane through shared memory: a Pipe each way, and a port on the Link to the peer's process.
class alignas(64) Lane final : public rs::Lane {
public:
    Lane(guest::Mapping memory, unsigned side);
    ~Lane() override;

    // False if the link has no room.
    bool join(base::Ref<Link> link);
    [[nodiscard]] std::uint32_t slot() const { return port_.slot; }
    void set_peer_slot(std::uint32_t slot) { peer_slot_ = slot; }

    void attach(Listener& listener) override;
    [[nodiscard]] status::Path path() const override { return status::Path::shm; }
    [[nodiscard]] bool exact() const override { return true; }
    [[nodiscard]] std::uint64_t token() const override { return 0; }

    const PeerState& poll() override;
    void arm(std::uint32_t events) override;
    void check_peer() override { link_->check_peer(); }
    [[nodiscard]] bool worth_spinning() const override;
    void set_buffers(std::size_t send_bytes, std::size_t receive_bytes) override;

    void grant() override { announce(End::granted); }
    [[nodiscard]] std::size_t readable() const override { return reader_.readable(); }
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) override;
    [[nodiscard]] std::uint64_t consumed() const override { return reader_.consumed(); }
    void stop_receiving() override;

    void commit(std::uint64_t tcp_offset) override;
    [[nodiscard]] bool writable() override;
    std::size_t write(Cursor& data) override;
    Shortcut write_small(std::span<const std::byte> bytes) override;
    [[nodiscard]] std::uint64_t written() const override { return writer_.written(); }
    [[nodiscard]] std::size_t backlog() override { return writer_.backlog(); }
    std::uint64_t stop_sending() override;
    [[nodiscard]] std::span<const std::byte> retained(std::uint64_t offset) const override {
        return writer_.retained(offset);
    }
    void confirm_resend() override { announce(End::resending); }

private:
    static constexpr std::uint32_t no_slot = ~0U;

    [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(memory_.data()); }
    [[nodiscard]] Rings rings_of(unsigned side) const;
    void announce(End::Flag flag);
    void take_in_flags(std::uint32_t flags);
    void take_in_events();
    [[nodiscard]] bool peer_is_steady() const;
    void note_stop();
    void note_cpu();
    void want_room();
    void pace_reader(std::size_t bytes_read);
    void update_limit();

    guest::Mapping memory_;
    End& self_;
    const End& other_;
    Reader reader_;
    Writer writer_;
    Listener* listener_ = nullptr;
    base::Ref<Link> link_;
    Port port_;
    std::uint32_t peer_slot_ = no_slot;
    std::uint32_t flags_seen_ = 0;
    PeerState peer_;
    std::size_t send_buffer_ = spill_size;
    base::Time last_drained_{};
    base::Time next_poll_{};
    std::uint64_t reads_since_write_ = 0;
    int cpu_ = -1;
    bool wants_room_ = false;
    bool tick_asked_ = false;
    bool sending_stopped_ = false;
};

}  // namespace rs::shm
