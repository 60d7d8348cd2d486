#include "core/native/options.hpp"

#include <netinet/in.h>
#include <netinet/ip.h>
#include <rdma/rsocket.h>

#include <algorithm>
#include <cstring>

#include "core/base/tcp.hpp"
#include "core/verbs/path.hpp"

namespace rs::native {
namespace {

static_assert(sol_rdma == SOL_RDMA);

constexpr std::uint32_t largest_queue = 65534;
constexpr std::uint32_t largest_iomap = 32512;
constexpr std::uint32_t smallest_buffer = 2048;
constexpr std::uint32_t largest_buffer = 1U << 29;
// Nothing else tells a reader that the path has died, so probes do not wait for SO_KEEPALIVE.
constexpr int longest_probe_seconds = 10;

// The hello holds a table size above 128 only as a multiple of 256.
std::uint32_t round_iomap(std::uint32_t entries) {
    if (entries <= 128) return entries;
    return std::clamp(entries / 256 * 256, 128U, largest_iomap);
}

// The kernel doubles what it is given, too.
std::uint32_t buffer_size(int requested) {
    return 2 * std::clamp(static_cast<std::uint32_t>(requested), smallest_buffer, largest_buffer);
}

int copy_paths(std::span<const ibv_path_data> paths, void* value, socklen_t* length) {
    if (length == nullptr) return -EFAULT;
    const std::size_t room = *length / sizeof(ibv_path_data);
    if (room == 0) return -EINVAL;
    return copy_option(paths.data(), std::min(room, paths.size()) * sizeof(ibv_path_data), value,
                       length);
}

}  // namespace

int copy_option(const void* answer, std::size_t size, void* value, socklen_t* length) {
    if (length == nullptr) return -EFAULT;
    if (static_cast<int>(*length) < 0) return -EINVAL;
    size = std::min<std::size_t>(size, *length);
    if (size != 0 && value == nullptr) return -EFAULT;
    if (size != 0) std::memcpy(value, answer, size);
    *length = size;
    return 0;
}

int Options::set_rdma(int name, const void* value, socklen_t length) {
    if (name < RDMA_SQSIZE || name > RDMA_ROUTE) return -ENOPROTOOPT;
    if (value == nullptr && length != 0) return -EFAULT;
    if (name == RDMA_ROUTE) {
        if (length % sizeof(ibv_path_data) != 0 || length > 65536) return -EINVAL;
        route_.resize(length / sizeof(ibv_path_data));
        if (length != 0) std::memcpy(route_.data(), value, length);
        return 0;
    }
    std::uint32_t number = 0;
    if (length < sizeof number) return -EINVAL;
    std::memcpy(&number, value, sizeof number);
    if (name == RDMA_SQSIZE) sizes_.send_queue = std::min(number, largest_queue);
    if (name == RDMA_RQSIZE) sizes_.receive_queue = std::min(number, largest_queue);
    if (name == RDMA_INLINE) sizes_.inline_bytes = std::min(number, largest_queue);
    if (name == RDMA_IOMAPSIZE) {
        if (static_cast<int>(number) < 0) return -EINVAL;
        sizes_.iomap_entries = round_iomap(number);
    }
    return 0;
}

int Options::get_rdma(int name, void* value, socklen_t* length,
                      const rc::Connection* connection) const {
    const rc::Sizes sizes = connection != nullptr ? connection->sizes() : sizes_;
    const auto answer = [&](std::uint32_t number) {
        return copy_option(&number, sizeof number, value, length);
    };
    switch (name) {
        case RDMA_SQSIZE:
            return answer(sizes.send_queue);
        case RDMA_RQSIZE:
            return answer(sizes.receive_queue);
        case RDMA_INLINE:
            return answer(sizes.inline_bytes);
        case RDMA_IOMAPSIZE:
            return answer(sizes.iomap_entries);
        case RDMA_ROUTE:
            if (connection != nullptr && connection->route() != nullptr) {
                const ibv_path_data resolved = verbs::to_path_data(*connection->route());
                return copy_paths({&resolved, 1}, value, length);
            }
            return copy_paths(route_, value, length);
        default:
            return -ENOPROTOOPT;
    }
}

void Options::note(int level, int name, const void* value, socklen_t length) {
    // Longer ones hold keys or filters for TCP, and mean nothing to a placeholder.
    constexpr socklen_t longest = 16;
    if (value == nullptr || length > longest) return;
    if (level == SOL_SOCKET && (name == SO_ATTACH_FILTER || name == SO_ATTACH_REUSEPORT_CBPF))
        return;
    if (length >= sizeof(int)) interpret(level, name, value);

    auto found = std::find_if(noted_.begin(), noted_.end(), [&](const Noted& option) {
        return option.level == level && option.name == name;
    });
    if (found == noted_.end()) found = noted_.insert(found, {level, name, {}});
    const auto* bytes = static_cast<const std::byte*>(value);
    found->value.assign(bytes, bytes + length);
}

void Options::interpret(int level, int name, const void* value) {
    int number = 0;
    std::memcpy(&number, value, sizeof number);
    if (level == IPPROTO_TCP && name == TCP_KEEPIDLE) keepalive_seconds_ = number;
    if (level == IPPROTO_TCP && name == TCP_NODELAY) no_delay_ = number != 0;
    if ((level == IPPROTO_IP && name == IP_TOS) || (level == IPPROTO_IPV6 && name == IPV6_TCLASS))
        sizes_.marking.traffic_class = std::max(number, 0) & IPTOS_DSCP_MASK;
    if (level != SOL_SOCKET) return;
    if (name == SO_PRIORITY) sizes_.marking.priority = number;
    if (name == SO_KEEPALIVE) keepalive_ = number != 0;
    if (name == SO_RCVLOWAT) low_water_ = std::max(number, 1);
    if (name == SO_SNDBUF || name == SO_SNDBUFFORCE) sizes_.send_bytes = buffer_size(number);
    if (name == SO_RCVBUF || name == SO_RCVBUFFORCE) sizes_.receive_bytes = buffer_size(number);
    if (name == SO_LINGER) {
        linger setting{};
        std::memcpy(&setting, value, sizeof setting);
        resets_on_close_ = setting.l_onoff != 0 && setting.l_linger == 0;
    }
}

base::Duration Options::probe_interval() const {
    const bool chosen = keepalive_ && keepalive_seconds_ > 0;
    return std::chrono::seconds(chosen ? std::min(keepalive_seconds_, longest_probe_seconds)
                                       : longest_probe_seconds);
}

}  // namespace rs::native
