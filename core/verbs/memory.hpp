// Registered memory. Registering and deregistering make system calls and call malloc.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/guest/mapping.hpp"
#include "core/verbs/device.hpp"

namespace rs::verbs {

enum class Access : std::uint8_t { local_read, local_write, remote_write };

// A protection domain of one's own. Keys are easy to guess, but they work only on the queue pairs
// of their domain.
class Domain : public base::RefCounted {
public:
    // 0 or -errno.
    static int open(Device& device, base::Ref<Domain>& opened);
    [[nodiscard]] ibv_pd* get() const { return domain_.get(); }

private:
    base::Ref<Device> device_;
    Owner<ibv_pd> domain_;
};

// Where memory is registered: a domain, or the one that a device's other users share.
struct Scope {
    Scope(Device& device) : owner(device), domain(device.domain()) {}
    Scope(Domain& own) : owner(own), domain(own.get()) {}

    base::RefCounted& owner;
    ibv_pd* domain;
};

// A registration of memory that someone else owns.
class Region {
public:
    Region() = default;
    Region(Region&& other) noexcept { *this = std::move(other); }
    Region& operator=(Region&& other) noexcept;
    ~Region() { reset(); }

    // 0 or -errno; -ENOBUFS if no more memory can be pinned.
    int open(Scope scope, void* address, std::size_t length, Access access);
    void reset();

    explicit operator bool() const { return region_ != nullptr; }
    [[nodiscard]] std::uint32_t lkey() const { return region_->lkey; }
    [[nodiscard]] std::uint32_t rkey() const { return region_->rkey; }

private:
    base::Ref<base::RefCounted> scope_;
    Owner<ibv_mr> region_;
};

// Fresh, zeroed pages with a registration of their own, which a forked child does not inherit.
class Memory {
public:
    // 0 or -errno, as for Region.
    int open(Scope scope, std::size_t size, Access access);
    // Lets go of the device. The bytes stay.
    void deregister() { region_.reset(); }

    explicit operator bool() const { return static_cast<bool>(mapping_); }
    [[nodiscard]] std::byte* data() const { return mapping_.data(); }
    [[nodiscard]] std::size_t size() const { return mapping_.size(); }
    [[nodiscard]] std::uint32_t lkey() const { return region_.lkey(); }
    [[nodiscard]] std::uint32_t rkey() const { return region_.rkey(); }

private:
    guest::Mapping mapping_;
    Region region_;
};

}  // namespace rs::verbs
