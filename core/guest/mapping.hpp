#pragma once

#include <cstddef>
#include <utility>

#include "core/guest/fd.hpp"

namespace rs::guest {

// A read-write mapping that is left out of core dumps, and of forked children unless it is asked.
class Mapping {
public:
    Mapping() = default;
    Mapping(Mapping&& other) noexcept { *this = std::move(other); }
    Mapping& operator=(Mapping&& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        return *this;
    }
    ~Mapping();

    // All are empty on failure.
    static Mapping anonymous(std::size_t size);
    static Mapping shared_anonymous(std::size_t size);
    static Mapping shared(int fd, std::size_t size);
    static Mapping of_device(int fd, off_t offset, std::size_t size);

    // It may move. False if there is no room.
    bool resize(std::size_t size);
    void pass_to_children() const;
    void keep_from_children() const;
    // In a forked child that has not inherited it.
    void abandon() { data_ = nullptr; }

    [[nodiscard]] std::byte* data() const { return data_; }
    [[nodiscard]] std::size_t size() const { return size_; }
    explicit operator bool() const { return data_ != nullptr; }

private:
    static Mapping map(std::size_t size, int flags, int fd, off_t offset = 0);

    std::byte* data_ = nullptr;
    std::size_t size_ = 0;
};

// Whether ours are under a quarter of vm.max_map_count, and the program has an eighth of it left.
// For the service thread.
bool can_spare_mappings();
// The same for any thread, by the service thread's last count of the program's.
bool could_spare_mappings();
// For the service thread: keeps that count fresh, at a tenth of the cost.
void review_mappings();

// Makes a memfd whose size is sealed. Returns 0 or -errno, and never raises SIGXFSZ.
int create_sealed_memory(Fd& fd, const char* name, std::size_t size);
// Whether `fd` is such a memfd, whose populated pages cannot raise SIGBUS.
bool is_sealed_memory(int fd, std::size_t size);
// Call before a memfd's pages are first touched. At the limit of strict overcommit that would raise
// SIGBUS, and this returns false. It is also quicker than their page faults.
[[nodiscard]] bool populate(const void* start, std::size_t size);

}  // namespace rs::guest
