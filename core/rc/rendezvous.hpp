// Where the two ends of a TCP connection meet over RDMA, and what earlier tries have shown.
#pragma once

#include <array>

#include "core/base/clock.hpp"
#include "core/rc/wire.hpp"
#include "core/socket/lane.hpp"
#include "core/verbs/cm.hpp"

namespace rs::rc {

// The name that both ends work out, with no token.
LaneName name_of(const Endpoints& endpoints);

// iWARP dials with a TCP connect, which a plain peer's firewall and logs would see.
bool allows_iwarp(const config::Policy& policy);

// Each opens `cm`, binds it, and leaves in `address` what it bound. No device serves a loopback
// address, so for one of those both ends take the host's first address that has a device.
// 0 or -errno.
int bind_listener(verbs::CmId& cm, base::Address& address);
// The port becomes the one that dials share, or 0 where this dial needs one of its own.
int bind_dialler(verbs::CmId& cm, base::Address& address);

bool is_iwarp(const verbs::CmId& bound);

// Hosts that did not answer. Dialling one holds a queue pair for seconds.
class SilentHosts {
public:
    static constexpr auto memory = std::chrono::seconds(30);

    void add(const base::Address& host, base::Time now);
    void remove(const base::Address& host);
    [[nodiscard]] bool contains(const base::Address& host, base::Time now) const;

private:
    struct Entry {
        base::Address host;
        base::Time until{};
    };
    std::array<Entry, 64> entries_{};
};

// Connections whose last lane failed. It may forget one. For any thread.
namespace outages {
void add(const LaneName& name);
void remove(const LaneName& name);
bool contains(const LaneName& name);
}  // namespace outages

}  // namespace rs::rc
