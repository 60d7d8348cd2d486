#include "core/verbs/removal.hpp"

#include <linux/netlink.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <string_view>

#include "core/base/sys.hpp"

namespace rs::verbs {

RemovalNotices::RemovalNotices(base::RefCounted& owner, std::function<void()> on_readable)
    : watch_(owner, [call = std::move(on_readable)](std::uint32_t /*events*/) { call(); }) {}

void RemovalNotices::start() {
    constexpr std::uint32_t kernel_group = 1;
    const sockaddr_nl address{AF_NETLINK, 0, 0, kernel_group};
    int error = socket_.open([] {
        return sys::call(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK,
                         NETLINK_KOBJECT_UEVENT);
    });
    if (error == 0) error = sys::call_int(SYS_bind, socket_.get(), &address, sizeof address);
    if (error == 0) error = watch_.start(socket_.get(), EPOLLIN, reactor::Watch::Queue::service);
    if (error != 0) socket_.reset();
}

void RemovalNotices::stop() {
    watch_.stop();
    socket_.reset();
}

bool RemovalNotices::take(Name& name) {
    char message[512]{};
    sockaddr_nl sender{};
    socklen_t length = sizeof sender;
    const long size =
        sys::call(SYS_recvfrom, socket_.get(), message, sizeof message - 1, 0, &sender, &length);
    if (size <= 0 || sender.nl_pid != 0) return false;

    // "remove@/devices/.../infiniband_verbs/uverbs0", then a zero byte and the details.
    constexpr std::string_view kind = "/infiniband_verbs/";
    const std::string_view summary(message);
    const std::size_t at = summary.rfind(kind);
    if (!summary.starts_with("remove@") || at == std::string_view::npos) return false;
    name = {};
    summary.copy(name.data(), name.size() - 1, at + kind.size());
    return true;
}

}  // namespace rs::verbs
