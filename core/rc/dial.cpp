#include "core/rc/dial.hpp"

#include "core/rc/handshake.hpp"
#include "core/rc/native_connection.hpp"

namespace rs::rc {

int dial(DialRequest request, Dial::Callback callback, base::Ref<Dial>& started) {
    const status::Reason reason = verbs::availability();
    if (reason != status::Reason::none) {
        return reason == status::Reason::no_rdma_library ? -ELIBACC : -ENODEV;
    }
    const auto done = [callback = std::move(callback)](const base::Ref<Link>& link, int error) {
        std::unique_ptr<Connection> connection = link ? make_connection(link) : nullptr;
        if (link && !connection) error = -ENOMEM;
        if (error == -EPROTONOSUPPORT || error == -EISCONN || error == -ECONNRESET)
            error = -ECONNREFUSED;
        callback(std::move(connection), error == -EMSGSIZE || error == -ECOMM ? -ETIMEDOUT : error);
    };
    return Handshake::dial(std::move(request), {}, done, started);
}

}  // namespace rs::rc
