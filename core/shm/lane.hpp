#pragma once

#include "core/shm/link.hpp"
#include "core/shm/ring.hpp"

namespace rs::shm {

// A lane through shared memory: a Pipe each way, and a port on the Link to the peer's process.
class alignas(64) Lane final : public SharedLane {
public:
    Lane(guest::Mapping memory, unsigned side);
    ~Lane() override;

    // False if the link has no room.
    bool join(base::Ref<Link> link);
    [[nodiscard]] std::uint32_t slot() const { return port_.slot; }
    void set_peer_slot(std::uint32_t slot) { peer_slot_ = slot; }

    void attach(Listener& listener) override;
    void disconnect() override;
    [[nodiscard]] status::Path path() const override { return status::Path::shm; }
    const PeerState& poll() override;
    void arm(std::uint32_t events) override;
    [[nodiscard]] bool worth_spinning() const override;

    void grant(std::uint64_t received) override;
    [[nodiscard]] std::size_t readable() const override { return reader_.readable(); }
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) override;
    void ask_return() override;
    Incoming incoming() override;
    bool recover(std::uint64_t received) override { return reader_.recover(received); }
    std::atomic<std::uint64_t>& tcp_read() override { return in().tcp_read; }
    [[nodiscard]] std::uint64_t peer_tcp_read() const override { return out().tcp_read; }
    std::optional<bool> check_gone() override;

    void commit(std::uint64_t tcp_offset) override;
    void set_limit(std::size_t bytes) override { writer_.set_limit(bytes); }
    [[nodiscard]] bool writable() override;
    std::size_t write(Cursor& data) override;
    bool write_small(std::span<const std::byte> bytes) override;
    [[nodiscard]] std::uint64_t written() const override { return writer_.written(); }
    [[nodiscard]] std::size_t backlog() override { return writer_.backlog(); }
    [[nodiscard]] std::span<const std::byte> retained(std::uint64_t offset) const override {
        return writer_.retained(offset);
    }
    void rest() override { writer_.trim(); }
    Claim claim() override;
    void resent(const Claim& claim, std::uint64_t up_to) override;
    void close_sending() override;
    void expect_elders() override { self_.has_elders = 1; }
    void set_guarded(bool guarded) override;
    [[nodiscard]] bool guarded() const override { return out().guard == Pipe::guarded; }

    void retire() override;
    std::unique_ptr<SharedLane> inherit(bool wanted) override;

private:
    static constexpr std::uint32_t no_slot = ~0U;

    [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(memory_.data()); }
    [[nodiscard]] Pipe& in() const { return header().pipes[1 - side_]; }
    [[nodiscard]] Pipe& out() const { return header().pipes[side_]; }
    [[nodiscard]] Rings rings_of(unsigned side) const;
    void ring(Link::Bell bell);
    void announce();
    [[nodiscard]] bool has_news() const;
    void take_in_news();
    void note_cpu();
    void want_room();
    void pace_reader(std::size_t bytes_read);

    guest::Mapping memory_;
    const unsigned side_;
    End& self_;
    const End& other_;
    Reader reader_;
    Writer writer_;
    Listener* listener_ = nullptr;
    base::Ref<Link> link_;
    Port port_;
    std::uint32_t peer_slot_ = no_slot;
    std::uint32_t changes_seen_ = ~0U;
    PeerState peer_;
    base::Time last_drained_{};
    base::Time next_poll_{};
    std::uint64_t reads_since_write_ = 0;
    int cpu_ = -1;
    bool wants_room_ = false;
    bool inherited_ = false;
};

}  // namespace rs::shm
