// The listening side of a native stream.
#pragma once

#include <functional>
#include <memory>

#include "core/base/ref.hpp"
#include "core/rc/connection.hpp"
#include "core/verbs/interfaces.hpp"

namespace rs::rc {

// Call under the socket's lock, from any thread. A forked child must abandon it (Ref::leak).
class Acceptor : public base::RefCounted {
public:
    // Called for each established connection, on the service thread with no lock held, perhaps
    // once more after close(). It is destroyed after close(), with no lock held.
    using Callback = std::function<void(std::unique_ptr<Connection> connection)>;

    // With the port that the CM chose, if it was 0.
    [[nodiscard]] virtual sockaddr_storage local_address() const = 0;
    // Requests are refused while `backlog` connections are being set up or have not been taken().
    // A second call keeps the callback. 0 or -errno.
    virtual int listen(int backlog, const Sizes& sizes, Callback callback) = 0;
    // From now on, only requests for one of its addresses are answered.
    virtual void tie_to(const verbs::Interface& interface) = 0;
    // The program has accepted one, or it has been dropped.
    virtual void taken() = 0;
    // Frees the port before it returns. Must be called.
    virtual void close() = 0;
};

struct BindOptions {
    bool reuse_address = false;
    std::optional<bool> v6_only;
    // Of a listener that may share its port with others in the kernel.
    int listeners_family = AF_UNSPEC;
};

// Binds an AF_INET, AF_INET6 or AF_IB address in the CM. On AF_IB, requests carry the 36-byte
// prefix. 0 or -errno.
int bind(const sockaddr_storage& address, BindOptions options, base::Ref<Acceptor>& bound);

}  // namespace rs::rc
