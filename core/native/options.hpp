// The socket options that the placeholder cannot keep for us.
#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <vector>

#include "core/rc/dial.hpp"

namespace rs::native {

inline constexpr int sol_rdma = 0x10000;

class Options {
public:
    // SOL_RDMA. `connection` may be null. Both return 0 or -errno.
    int set_rdma(int name, const void* value, socklen_t length);
    int get_rdma(int name, void* value, socklen_t* length, const rc::Connection* connection) const;

    // Call after the kernel has accepted an option.
    void note(int level, int name, const void* value, socklen_t length);
    // Calls set(level, name, value, length) for each one noted, as an accepted socket needs.
    template <typename Set>
    void replay(Set set) const {
        for (const Noted& option : noted_) {
            set(option.level, option.name, option.value.data(),
                static_cast<socklen_t>(option.value.size()));
        }
    }

    [[nodiscard]] const rc::Sizes& sizes() const { return sizes_; }
    [[nodiscard]] const std::vector<ibv_path_data>& route() const { return route_; }
    [[nodiscard]] std::size_t low_water() const { return low_water_; }
    [[nodiscard]] bool no_delay() const { return no_delay_; }
    [[nodiscard]] bool resets_on_close() const { return resets_on_close_; }
    [[nodiscard]] base::Duration probe_interval() const;

private:
    struct Noted {
        int level;
        int name;
        std::vector<std::byte> value;
    };

    void interpret(int level, int name, const void* value);

    rc::Sizes sizes_ = rc::default_sizes();
    std::vector<ibv_path_data> route_;
    std::vector<Noted> noted_;
    std::size_t low_water_ = 1;
    int keepalive_seconds_ = 0;
    bool keepalive_ = false;
    bool no_delay_ = false;
    bool resets_on_close_ = false;
};

// Answers a getsockopt with as much of `answer` as fits. 0 or -errno.
int copy_option(const void* answer, std::size_t size, void* value, socklen_t* length);

}  // namespace rs::native
