// Questions to sock_diag about the TCP sockets of this network namespace.
#pragma once

#include <linux/inet_diag.h>
#include <linux/netlink.h>

#include <functional>

#include "core/base/address.hpp"
#include "core/guest/fd.hpp"

namespace rs {

class Diag {
public:
    using Visit = std::function<void(const nlmsghdr* message, const inet_diag_msg& socket)>;

    explicit Diag(const base::Address& own);
    ~Diag();
    Diag(const Diag&) = delete;
    Diag& operator=(const Diag&) = delete;

    void narrow_to(const base::Address& other);

    // Both return 0 or -errno. This one finds the socket that would get a packet between the two
    // addresses: a connection, or else a listener. It misses one that is bound to a device.
    int look_up(const Visit& visit);
    // This one is slow, and finds all that have the ports, whatever their addresses.
    int dump(std::uint32_t states, const Visit& visit);

    static base::Address own_address(const inet_diag_msg& socket);
    static base::Address peer_address(const inet_diag_msg& socket);

private:
    struct {
        nlmsghdr header;
        inet_diag_req_v2 body;
    } request_{};
    const guest::DescriptorCreation creation_;
    const int fd_;
};

}  // namespace rs
