#include "core/rc/lane.hpp"

namespace rs::rc {
namespace {

class RcLane final : public Lane {
public:
    RcLane(base::Ref<Link> link, std::uint64_t token) : link_(std::move(link)), token_(token) {}
    ~RcLane() override { link_->close(); }

    void attach(Listener& listener) override { link_->attach(listener); }
    [[nodiscard]] status::Path path() const override { return link_->path(); }
    [[nodiscard]] bool exact() const override { return false; }
    [[nodiscard]] std::uint64_t token() const override { return token_; }

    const PeerState& poll() override { return peer_ = link_->poll().peer; }
    void arm(std::uint32_t events) override { link_->arm(events); }
    void set_buffers(std::size_t send_bytes, std::size_t receive_bytes) override {
        link_->follow_tcp(send_bytes, receive_bytes);
    }

    void grant() override {
        link_->change([](Protocol& protocol) { protocol.grant(); });
    }
    [[nodiscard]] std::size_t readable() const override {
        if (!peer_.committed) return 0;  // as of our poll(), not of another thread's
        return link_->inspect([](Protocol& protocol) { return protocol.inbound().readable(); });
    }
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) override {
        const std::size_t count = link_->read(data, mode, skip);
        if (mode != ReadMode::peek) consumed_ += count;
        return count;
    }
    [[nodiscard]] std::uint64_t consumed() const override { return consumed_; }
    void stop_receiving() override {
        link_->change([](Protocol& protocol) { protocol.stop_receiving(); });
    }

    void commit(std::uint64_t tcp_offset) override {
        link_->change([tcp_offset](Protocol& protocol) { protocol.commit(tcp_offset); });
    }
    bool writable() override { return link_->writable(); }
    std::size_t write(Cursor& data) override {
        const std::size_t count = link_->write(data);
        written_ += count;
        return count;
    }
    [[nodiscard]] std::uint64_t written() const override { return written_; }
    std::size_t backlog() override {
        return written_ - link_->inspect([](Protocol& it) { return it.peer_consumed(); });
    }
    std::size_t undelivered(std::size_t /*receive_buffer*/) override {
        return link_->inspect([](Protocol& protocol) { return protocol.ring().unsent(); });
    }
    std::uint64_t stop_sending() override {
        return link_->inspect([](Protocol& protocol) {
            protocol.stop_sending();
            return protocol.peer_consumed();
        });
    }
    [[nodiscard]] std::span<const std::byte> retained(std::uint64_t offset) const override {
        const Buffer bytes =
            link_->inspect([offset](Protocol& it) { return it.ring().from(offset); });
        return {bytes.data, bytes.size};
    }

private:
    base::Ref<Link> link_;
    std::uint64_t token_;
    PeerState peer_;
    std::uint64_t consumed_ = 0;
    std::uint64_t written_ = 0;
};

}  // namespace

Sizes lane_sizes() {
    constexpr std::uint32_t depth = 31;  // drivers add one, and round up to a power of two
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
