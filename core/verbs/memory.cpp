#include "core/verbs/memory.hpp"

#include <sys/resource.h>

#include "core/os/fork.hpp"
#include "core/os/sys.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

constinit os::PerProcess<std::atomic<std::size_t>> pinned;

int flags_for(Access access) {
    if (access == Access::local_read) return 0;
    if (access == Access::local_write) return IBV_ACCESS_LOCAL_WRITE;
    return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
}

}  // namespace

Region& Region::operator=(Region&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(region_, other.region_);
    std::swap(length_, other.length_);
    return *this;
}

int Region::open(Device& device, void* address, std::size_t length, Access access) {
    reset();
    const os::Foreign foreign;
    region_.reset(api().reg_mr(device.domain(), address, length, flags_for(access)));
    // EPERM is what a limit of zero gives.
    if (!region_) return errno == ENOMEM || errno == EPERM ? -ENOBUFS : last_error();
    device_ = os::Ref<Device>(&device);
    length_ = length;
    pinned.get() += length;
    return 0;
}

void Region::reset() {
    if (!region_) return;
    region_.reset();
    pinned.get() -= length_;
    device_ = {};
}

int Memory::open(Device& device, std::size_t size, Access access) {
    region_.reset();
    mapping_ = os::Mapping::anonymous(size);
    if (!mapping_) return -ENOMEM;
    const int error = region_.open(device, mapping_.data(), size, access);
    if (error != 0) mapping_ = {};
    return error;
}

bool can_spare_pinned(std::size_t size) {
    rlimit limit{};
    if (sys::call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, nullptr, &limit) != 0) return false;
    // Root is exempt, by CAP_IPC_LOCK. If it lacks that, registering fails, which is also handled.
    return pinned.get() + size <= limit.rlim_cur / 2 || sys::call(SYS_geteuid) == 0;
}

}  // namespace rs::verbs
