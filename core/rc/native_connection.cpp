#include "core/rc/native_connection.hpp"

#include "core/guest/settings.hpp"
#include "core/rc/iomap.hpp"
#include "core/status/log.hpp"

namespace rs::rc {
namespace {

// Below this, copying costs less than waiting a round trip for the device to finish reading.
constexpr std::size_t least_uncopied = 4096;

class NativeConnection final : public Connection {
public:
    explicit NativeConnection(base::Ref<Link> link) : link_(std::move(link)) {
        const rdma_route& route = link_->cm().get()->route;
        local_ = route.addr.src_storage;
        peer_ = route.addr.dst_storage;
        if (route.num_paths > 0 && route.path_rec != nullptr) route_ = *route.path_rec;
    }
    ~NativeConnection() override { link_->close(); }

    void attach(Listener& listener) override { link_->attach(listener); }
    Ending poll() override { return link_->poll().ending; }
    void arm(std::uint32_t events) override { link_->arm(events); }

    [[nodiscard]] std::size_t readable() const override {
        return link_->inspect([](Protocol& protocol) { return protocol.inbound().readable(); });
    }
    [[nodiscard]] bool is_full() const override { return link_->is_full(); }
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) override {
        return link_->read(data, mode, skip);
    }
    bool writable() override { return link_->writable(); }
    std::size_t write(Cursor& data) override { return link_->write(data); }
    std::size_t poll_and_read(Cursor& data, ReadMode mode, std::size_t skip,
                              Ending& ending) override {
        return link_->read(data, mode, skip, &ending);
    }
    std::size_t poll_and_write(Cursor& data) override { return link_->write(data, true); }
    std::size_t backlog() override {
        std::size_t bytes = 0;
        link_->change([&bytes](Protocol& protocol) {
            if (!protocol.ending().peer_disconnected) bytes = protocol.ring().used();
            // Most sends are not signalled, so without this it might never reach 0.
            if (bytes != 0 && !protocol.queue().expects_completion()) protocol.probe();
        });
        return bytes;
    }

    void shut_down() override {
        link_->change([](Protocol& protocol) { protocol.finish(Message::shutdown); });
    }
    void disconnect() override {
        link_->change([](Protocol& protocol) { protocol.finish(Message::disconnect); });
    }
    void abort() override { link_->abort(); }
    void set_keepalive(base::Duration interval) override { link_->set_keepalive(interval); }

    void set_no_delay(bool no_delay) override {
        link_->change([no_delay](Protocol& protocol) { protocol.set_no_delay(no_delay); });
    }
    void set_parting(bool parting) override {
        link_->change([parting](Protocol& protocol) { protocol.set_parting(parting); });
    }
    bool parting_unheard() override {
        return link_->inspect([](Protocol& protocol) { return protocol.parting_unheard(); });
    }

    off_t iomap(void* buffer, std::size_t length, bool writable, off_t offset) override {
        return iomaps_.map(*link_, buffer, length, writable, offset);
    }
    int iounmap(void* buffer, std::size_t length) override {
        return iomaps_.unmap(*link_, buffer, length);
    }
    ssize_t iowrite(Cursor& data, std::uint64_t offset) override {
        if (data.empty()) return 0;
        const Buffer source =
            data.remaining() >= least_uncopied ? iomaps_.find(data.piece()) : Buffer{};
        return link_->place(data, offset, source);
    }
    bool source_in_use() override { return link_->source_in_use(); }

    [[nodiscard]] status::Path path() const override { return link_->path(); }
    [[nodiscard]] Sizes sizes() const override { return link_->sizes(); }
    [[nodiscard]] Counters counters() const override { return link_->counters(); }
    [[nodiscard]] const sockaddr_storage& local_address() const override { return local_; }
    [[nodiscard]] const sockaddr_storage& peer_address() const override { return peer_; }
    [[nodiscard]] const ibv_sa_path_rec* route() const override {
        return route_ ? &*route_ : nullptr;
    }

private:
    base::Ref<Link> link_;
    Iomaps iomaps_;
    sockaddr_storage local_{};
    sockaddr_storage peer_{};
    std::optional<ibv_sa_path_rec> route_;
};

}  // namespace

Sizes default_sizes() {
    const config::Tunables& tunables = guest::settings().tunables;
    return {tunables.sq_size,    tunables.rq_size,    tunables.inline_size,
            tunables.iomap_size, tunables.send_bytes, tunables.receive_bytes};
}

std::unique_ptr<Connection> make_connection(const base::Ref<Link>& link) {
    std::unique_ptr<Connection> connection(new (std::nothrow) NativeConnection(link));
    if (!connection) link->abort();
    return connection;
}

}  // namespace rs::rc
