#include "core/verbs/memory.hpp"

#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

int flags_for(Access access) {
    if (access == Access::local_read) return 0;
    if (access == Access::local_write) return IBV_ACCESS_LOCAL_WRITE;
    return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
}

}  // namespace

int Domain::open(Device& device, base::Ref<Domain>& opened) {
    const base::Ref<Domain> made = base::make_ref<Domain>();
    if (!made) return -ENOMEM;
    made->device_ = base::Ref<Device>(&device);
    const guest::Foreign foreign;
    made->domain_.reset(api().ibv_alloc_pd(device.context()));
    if (!made->domain_) return last_error();
    opened = made;
    return 0;
}

Region& Region::operator=(Region&& other) noexcept {
    std::swap(scope_, other.scope_);
    std::swap(region_, other.region_);
    return *this;
}

int Region::open(Scope scope, void* address, std::size_t length, Access access) {
    reset();
    const guest::Foreign foreign;
    region_.reset(api().reg_mr(scope.domain, address, length, flags_for(access)));
    // EPERM is what a limit of zero gives.
    if (!region_) return errno == ENOMEM || errno == EPERM ? -ENOBUFS : last_error();
    scope_ = base::Ref<base::RefCounted>(&scope.owner);
    return 0;
}

void Region::reset() {
    if (!region_) return;
    region_.reset();
    scope_ = {};
}

int Memory::open(Scope scope, std::size_t size, Access access) {
    region_.reset();
    mapping_ = guest::Mapping::anonymous(size);
    if (!mapping_) return -ENOMEM;
    const int error = region_.open(scope, mapping_.data(), size, access);
    if (error != 0) mapping_ = {};
    return error;
}

}  // namespace rs::verbs
