// The connecting side of a native stream.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/base/ref.hpp"
#include "core/rc/connection.hpp"

namespace rs::rc {

struct DialRequest {
    // AF_INET, AF_INET6 or AF_IB; an AF_IB request gets the 36-byte prefix. The source may be
    // AF_UNSPEC. Close an Acceptor that holds its port first.
    sockaddr_storage source{};
    sockaddr_storage target{};
    bool shares_port = false;  // other dials may use the source's port at the same time
    bool knock = false;        // see Hello; not on iWARP, where a request needs a queue pair
    status::Reason declines = status::Reason::none;  // said in a knock
    Sizes sizes;
    std::vector<ibv_path_data> route;  // RDMA_ROUTE: used in place of route resolution
    // To find the route, and again for the answer. If it is too short for the CM to repeat a lost
    // packet, a first try with half of it comes before.
    base::Duration timeout = std::chrono::seconds(2);
    // On iWARP, when nothing listens: how long to wait before trying again, if at all. The queue
    // pair has not been used, and is kept. Asked on the service thread.
    std::function<std::optional<base::Duration>()> next_try{};
};

class Dial : public base::RefCounted {
public:
    // Called once, on the service thread with no lock held, then destroyed: let it hold a
    // reference to whatever it uses. With no connection, `error` is -ECONNREFUSED, -ETIMEDOUT,
    // -EHOSTUNREACH, -EPROTO, or one that verbs::reason_for explains.
    using Callback = std::function<void(std::unique_ptr<Connection> connection, int error)>;

    // From any thread, under any lock. The callback may still run if it is about to.
    virtual void cancel() = 0;
    // For the callback: the peer's own reason for a refusal, if it gave one.
    [[nodiscard]] virtual status::Reason declined() const = 0;
    // Likewise: the InfiniBand path that it had, which can spare the next dial a query.
    [[nodiscard]] virtual const std::vector<ibv_path_data>& route() const = 0;
};

// From any thread, under a socket's lock; the work is done on the service thread. Returns 0, or
// -errno with no callback: at once -ENODEV on a host without RDMA.
int dial(DialRequest request, Dial::Callback callback, base::Ref<Dial>& started);

}  // namespace rs::rc
