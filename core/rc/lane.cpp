#include "core/rc/lane.hpp"

namespace rs::rc {
namespace {

class RcLane final : public RemoteLane {
public:
    RcLane(base::Ref<Link> link, std::uint64_t token) : link_(std::move(link)), token_(token) {}
    ~RcLane() override { link_->close(); }

    void attach(Listener& listener) override { link_->attach(listener); }
    void disconnect() override { link_->close(); }
    [[nodiscard]] status::Path path() const override { return link_->path(); }
    [[nodiscard]] std::uint64_t token() const override { return token_; }

    [[nodiscard]] bool is_soft() const override {
        return link_->inspect([](Protocol& protocol) { return protocol.is_soft(); });
    }

    const PeerState& poll() override {
        const Link::Status status = link_->poll();
        readable_ = status.readable;
        return peer_ = status.peer;
    }
    void arm(std::uint32_t events) override { link_->arm(events); }
    void set_buffers(std::size_t send_bytes, std::size_t receive_bytes) override {
        link_->follow_tcp(send_bytes, receive_bytes);
    }

    void set_no_delay(bool no_delay) override {
        link_->change([no_delay](Protocol& protocol) { protocol.set_no_delay(no_delay); });
    }

    void grant(std::uint64_t received) override {
        link_->change([received](Protocol& protocol) { protocol.grant(received); });
    }
    [[nodiscard]] std::size_t readable() const override { return readable_; }
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) override {
        const std::size_t count = link_->read(data, mode, skip);
        if (mode != ReadMode::peek) readable_ -= std::min(readable_, count);
        return count;
    }
    void ask_return() override {
        link_->change([](Protocol& protocol) { protocol.ask_return(); });
    }
    Incoming incoming() override {
        return link_->inspect([](Protocol& protocol) { return protocol.incoming(); });
    }
    void end_epoch() override {
        readable_ = 0;
        link_->change([](Protocol& protocol) { protocol.end_epoch(); });
    }
    void stop_receiving(bool reads_on) override {
        readable_ = 0;
        link_->change([reads_on](Protocol& protocol) { protocol.stop_receiving(reads_on); });
    }

    void commit(std::uint64_t tcp_offset) override {
        link_->change([tcp_offset](Protocol& protocol) { protocol.commit(tcp_offset); });
    }
    void set_limit(std::size_t bytes) override {
        link_->change([bytes](Protocol& protocol) { protocol.set_limit(bytes); });
    }
    bool writable() override { return link_->writable(); }
    std::size_t make_room(std::size_t wanted) override { return link_->make_room(wanted); }
    std::size_t write(Cursor& data) override { return link_->write(data); }
    [[nodiscard]] std::uint64_t written() const override {
        return link_->inspect([](Protocol& protocol) { return protocol.ring().written(); });
    }
    std::size_t backlog() override {
        return link_->inspect([](Protocol& protocol) { return protocol.backlog(); });
    }
    std::size_t unsent() override {
        return link_->inspect([](Protocol& protocol) { return protocol.ring().unsent(); });
    }
    Stopped stop_sending() override { return link_->stop_sending(); }
    [[nodiscard]] std::span<const std::byte> retained(std::uint64_t offset) const override {
        const Buffer bytes =
            link_->inspect([offset](Protocol& it) { return it.ring().from(offset); });
        return {bytes.data, bytes.size};
    }

private:
    base::Ref<Link> link_;
    std::uint64_t token_;
    PeerState peer_;
    std::size_t readable_ = 0;  // as of our poll(), not of another thread's
};

}  // namespace

Sizes lane_sizes() {
    constexpr std::uint32_t depth = 25;  // on mlx5, the most that fit in 8 KiB
    Sizes sizes = default_sizes();
    sizes.send_queue = std::min(sizes.send_queue, depth);
    sizes.receive_queue = std::min<std::uint32_t>(sizes.receive_queue, Protocol::extended_credits);
    sizes.iomap_entries = 0;
    return sizes;
}

std::unique_ptr<Lane> make_lane(const base::Ref<Link>& link, std::uint64_t token) {
    std::unique_ptr<Lane> lane(new (std::nothrow) RcLane(link, token));
    if (!lane) link->abort();
    return lane;
}

}  // namespace rs::rc
