#include "core/native/create.hpp"

#include "core/guest/settings.hpp"
#include "core/native/fork_mode.hpp"
#include "core/native/ib_address.hpp"
#include "core/status/log.hpp"

namespace rs::native {
namespace {

constexpr config::Policy native_policy(bool via_rdma, bool require) {
    config::Policy policy;
    policy.handshake = config::Handshake::native;
    policy.via_rdma = via_rdma;
    policy.require = require;
    return policy;
}

constexpr config::Policy api_policies[2][2] = {
    {native_policy(false, false), native_policy(false, true)},
    {native_policy(true, false), native_policy(true, true)},
};

}  // namespace

const config::Policy& api_policy() {
    const config::Policy& defaults = guest::settings().defaults;
    return api_policies[defaults.via_rdma ? 1 : 0][defaults.require ? 1 : 0];
}

base::Ref<rs::Socket> create(int fd, int domain, const config::Policy& policy) {
    // As in rdma-core, fork mode is the preload's alone.
    if (guest::settings().tunables.fork_mode && domain != AF_IB && &policy != &api_policy()) {
        return base::make_ref<ForkModeSocket>(fd, domain, policy);
    }
    return base::make_ref<Socket>(fd, domain, policy);
}

}  // namespace rs::native
