// Where the two ends of a TCP connection meet over RDMA.
#pragma once

#include "core/guest/fd.hpp"
#include "core/rc/wire.hpp"
#include "core/socket/lane.hpp"
#include "core/verbs/cm.hpp"

namespace rs::rc {

// The name that both ends work out, with no token.
LaneName name_of(const Endpoints& endpoints);

// iWARP dials with a TCP connect, which a plain peer's firewall and logs would see. So `via` must
// name rdma, and not merely allow it by default.
bool allows_iwarp(const config::Policy& policy);

// Each opens `cm`, binds it, and leaves in `address` what it bound. No device serves a loopback
// address, so for one of those both ends take the host's first address that has a device.
// 0 or -errno.
int bind_listener(verbs::CmId& cm, base::Address& address);
// The port becomes the one that dials share, or 0 where this dial needs one of its own.
int bind_dialler(verbs::CmId& cm, base::Address& address);

bool is_iwarp(const verbs::CmId& bound);

// An iWARP request must name a queue pair, but its listener also takes a plain TCP connection,
// unless a port mapper has moved it.
class TcpKnock {
public:
    // Whether the last knock has found a listener. If it was refused, this makes another.
    bool answered(const base::Address& listener);
    void stop() { socket_.reset(); }

private:
    guest::Fd socket_;
};

}  // namespace rs::rc
