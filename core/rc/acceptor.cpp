#include "core/rc/acceptor.hpp"

#include <algorithm>

#include "core/rc/admission.hpp"
#include "core/rc/handshake.hpp"
#include "core/rc/native_connection.hpp"
#include "core/status/log.hpp"

namespace rs::rc {
namespace {

constexpr int kernel_backlog = 1024;
constexpr auto rebind_period = std::chrono::milliseconds(250);

class CmAcceptor final : public Acceptor {
public:
    CmAcceptor(const sockaddr_storage& address, BindOptions options)
        : address_(address),
          options_(options),
          cm_(*this, [this](verbs::CmEvent& event) { on_event(event); }),
          task_(*this, [this] { on_task(); }) {}

    int bind() {
        const guest::Lock lock(mutex_);
        return open();
    }

    [[nodiscard]] sockaddr_storage local_address() const override {
        const guest::Lock lock(mutex_);
        return address_;
    }

    int listen(int backlog, const Sizes& sizes, Callback callback) override {
        const guest::Lock lock(mutex_);
        backlog_ = std::max(backlog, 1);
        sizes_ = sizes;
        if (callback_) return 0;
        auto shared = std::make_shared<Callback>(std::move(callback));
        // Without an identifier, on_task() is trying to get one back.
        if (const int error = cm_ ? cm_.listen(kernel_backlog) : 0) return error;
        callback_ = std::move(shared);
        return 0;
    }

    void tie_to(const verbs::Interface& interface) override {
        const guest::Lock lock(mutex_);
        interface_ = interface;
    }

    void taken() override { --outstanding_; }

    void close() override {
        const guest::Lock lock(mutex_);
        closed_ = true;
        task_.post();
        cm_.reset();
    }

private:
    int open() {
        int error = cm_.open(RDMA_PS_TCP);
        if (error == 0 && options_.reuse_address)
            error = cm_.set_flag(RDMA_OPTION_ID_REUSEADDR, true);
        if (error == 0 && options_.v6_only) {
            error = cm_.set_flag(RDMA_OPTION_ID_AFONLY, *options_.v6_only);
        }
        if (error == 0) error = cm_.bind(reinterpret_cast<const sockaddr*>(&address_));
        if (error == 0 && callback_) error = cm_.listen(kernel_backlog);
        if (error == 0) {
            address_ = cm_.get()->route.addr.src_storage;
        } else {
            cm_.reset();
        }
        return error;
    }

    void on_task() {
        std::shared_ptr<Callback> dropped;
        const guest::Lock lock(mutex_);
        if (closed_) {
            dropped = std::move(callback_);
        } else if (!cm_ && open() != 0) {
            task_.post_after(rebind_period);
        }
    }

    void on_event(verbs::CmEvent& event) {
        const guest::Lock lock(mutex_);
        if (closed_) return;
        // After a bond's failover, the address is another device's.
        if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL || event.type == RDMA_CM_EVENT_ADDR_CHANGE) {
            status::log_info("an RDMA listener has lost its device, and waits for it to come back");
            cm_.reset();
            task_.post_after(rebind_period);
        } else if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
            on_request(event);
        }
    }

    void on_request(verbs::CmEvent& event) {
        const std::optional<Hello> peer = decode_hello(event.data(), address_.ss_family == AF_IB);
        if (!peer || peer->lane)
            return status::log_debug("refused an RDMA request with a bad hello");
        if (!admits(address_, options_, interface_, *event.request))
            return status::log_debug("refused an RDMA request that the listener's bind excludes");
        // As in TCP, a backlog of n holds n + 1.
        if (outstanding_ > backlog_)
            return status::log_debug("refused an RDMA request: backlog full");
        const auto done = [self = base::Ref<CmAcceptor>(this)](const base::Ref<Link>& link,
                                                               int error) {
            self->on_done(link, error);
        };
        if (Handshake::accept(event, *peer, sizes_, done)) ++outstanding_;
    }

    void on_done(const base::Ref<Link>& link, int error) {
        std::shared_ptr<Callback> callback;
        {
            const guest::Lock lock(mutex_);
            if (!closed_) callback = callback_;
        }
        std::unique_ptr<Connection> connection = link ? make_connection(link) : nullptr;
        if (connection && callback) return (*callback)(std::move(connection));
        --outstanding_;
        if (connection) connection->abort();
        if (error != 0)
            status::log_info("could not accept over RDMA: %s", status::error_text(-error));
    }

    mutable guest::Mutex mutex_;  // after the socket's lock, before the CM's
    sockaddr_storage address_;
    BindOptions options_;
    verbs::Interface interface_;
    Sizes sizes_;
    std::shared_ptr<Callback> callback_;
    int backlog_ = 0;
    std::atomic<int> outstanding_{0};
    bool closed_ = false;
    verbs::CmId cm_;
    reactor::Task task_;
};

}  // namespace

int bind(const sockaddr_storage& address, BindOptions options, base::Ref<Acceptor>& bound) {
    const base::Ref<CmAcceptor> acceptor = base::make_ref<CmAcceptor>(address, options);
    const int error = acceptor ? acceptor->bind() : -ENOMEM;
    if (error == 0) bound = acceptor;
    return error;
}

}  // namespace rs::rc
