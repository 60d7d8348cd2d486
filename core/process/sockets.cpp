#include "core/process/sockets.hpp"

#include <netinet/in.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "core/datagram/create.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/next.hpp"
#include "core/guest/settings.hpp"
#include "core/guest/small_file.hpp"
#include "core/native/create.hpp"
#include "core/process/stdio_numbers.hpp"
#include "core/process/table.hpp"
#include "core/status/log.hpp"
#include "core/stream/create.hpp"

namespace rs::process {
namespace {

constexpr int type_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

constinit std::atomic<status::Reason> forbidden{status::Reason::none};
constinit std::atomic<const char*> neighbours_function{nullptr};

bool is_supported(int domain, int type, int protocol) {
    if (domain == AF_IB) return true;
    if (domain != AF_INET && domain != AF_INET6) return false;
    return (type == SOCK_STREAM && (protocol == 0 || protocol == IPPROTO_TCP)) ||
           (type == SOCK_DGRAM && (protocol == 0 || protocol == IPPROTO_UDP));
}

bool makes_native(const config::Policy& policy) {
    return policy.is_native() && !policy.excludes();
}

void warn_about_settings() {
    static constinit std::atomic<bool> warned{false};
    if (warned.load(std::memory_order_relaxed) || warned.exchange(true)) return;
    for (const std::string& warning : guest::settings().warnings)
        status::log_warning("%s", warning.c_str());
}

// Puts a new socket in the table. False if it is a plain descriptor after all.
[[gnu::hot]] bool enter(int fd, const base::Ref<Socket>& socket) {
    if (!socket) {
        uninstall(fd);
        return false;
    }
    const status::Reason reason =
        stdio_numbers.contains(fd) ? status::Reason::stdio : forbidden.load();
    // Under a filter, even publishing the reason could be fatal.
    const bool skip = reason == status::Reason::seccomp && !socket->managed();
    if (skip || !install(fd, socket)) {
        socket->close();
        return false;
    }
    if (reason != status::Reason::none) socket->leave(reason);
    return true;
}

int open_infiniband(int type, const config::Policy& policy) {
    if ((type & ~type_flags) != SOCK_STREAM) {
        status::log_warning("AF_IB sockets must be streams; use AF_INET or AF_INET6 for datagrams");
        return -EPROTONOSUPPORT;
    }
    int fd = sys::call_int(SYS_socket, AF_INET6, type, 0);
    if (fd == -EAFNOSUPPORT) fd = sys::call_int(SYS_socket, AF_INET, type, 0);
    if (fd < 0 || enter(fd, native::create(fd, AF_IB, policy))) return fd;
    sys::call(SYS_close, fd);
    return -ENOMEM;
}

}  // namespace

[[gnu::hot]] const config::Policy* policy_for(int domain, int type, int protocol) {
    if (!is_supported(domain, type & ~type_flags, protocol) ||
        guest::this_thread.foreign_depth != 0 || guest::in_vfork_child()) {
        return nullptr;
    }
    const config::Policy* policy = guest::settings().policy_for(domain, type, protocol);
    // A native peer's datagrams have a header on any path.
    if (is_filtered())
        return (type & ~type_flags) == SOCK_DGRAM && policy != nullptr && makes_native(*policy)
                   ? policy
                   : nullptr;
    warn_about_settings();
    const status::Reason refusal = refusal_of(policy);
    if (BOOST_LIKELY(refusal == status::Reason::none)) return policy;
    if (refusal == status::Reason::other_library) {
        status::log_info("a socket stays on the kernel: another library defines %s()",
                         neighbours_function.load());
    } else {
        status::log_info("a socket stays on the kernel: %s", text_of(refusal));
    }
    return nullptr;
}

[[gnu::hot]] status::Reason refusal_of(const config::Policy* policy) {
    if (policy == nullptr) return status::Reason::no_rule;
    if (policy->excludes()) return status::Reason::excluded;
    // These two must not fall back in silence.
    const bool insists = policy->require || policy->is_native();
    if (insists) return status::Reason::none;
    if (neighbours_function != nullptr) return status::Reason::other_library;
    return guest::was_warned_of_filter() ? status::Reason::seccomp : status::Reason::none;
}

[[gnu::hot]] status::Reason refusal_of_program() {
    status::Reason refusal = status::Reason::no_rule;
    for (const config::Match& match : guest::settings().matches) {
        if (refusal != status::Reason::none) refusal = refusal_of(&match.policy);
    }
    return refusal;
}

bool may_make_native_sockets() {
    return std::ranges::any_of(guest::settings().matches, makes_native, &config::Match::policy);
}

void yield_to_neighbour(const char* function) {
    neighbours_function = function;
    forbid_lanes(status::Reason::other_library);
}

[[gnu::hot]] int open_socket(int domain, int type, int protocol, const config::Policy& policy) {
    if (domain == AF_IB) return open_infiniband(type, policy);
    const int fd = guest::call_next(guest::next_calls.socket, SYS_socket, domain, type, protocol);
    if (fd < 0) return fd;
    if ((type & ~type_flags) == SOCK_DGRAM) {
        enter(fd, datagram::create(fd, domain, policy));
    } else if (policy.is_native()) {
        enter(fd, native::create(fd, domain, policy));
    } else {
        enter(fd, stream::create(fd, policy));
    }
    return fd;
}

[[gnu::hot]] int accept_on(Socket& listener, int fd, sockaddr* address, socklen_t* length,
                           int flags) {
    const Accepted accepted = listener.accept(fd, address, length, flags);
    if (accepted.fd < 0) return accepted.fd;
    const bool needs_us = accepted.socket && accepted.socket->managed();
    if (enter(accepted.fd, accepted.socket) || !needs_us) return accepted.fd;
    sys::call(SYS_close, accepted.fd);
    return -ENOMEM;
}

void adopt_listener(int listener, int accepted) {
    int domain = 0;
    int protocol = 0;
    if (is_filtered() || guest::settings().matches.empty() ||
        sys::get_option(listener, SOL_SOCKET, SO_PROTOCOL, protocol) < 0 ||
        protocol != IPPROTO_TCP || sys::get_option(listener, SOL_SOCKET, SO_DOMAIN, domain) < 0) {
        return;
    }
    const config::Policy* policy = policy_for(domain, SOCK_STREAM, protocol);
    if (policy == nullptr || policy->is_native()) return;
    if (!is_ours(listener)) enter(listener, stream::create_with_options(listener, *policy, true));
    enter(accepted, stream::create_with_options(accepted, *policy, false));
}

void adopt_connection(int fd, bool is_client) {
    int domain = 0;
    if (sys::get_option(fd, SOL_SOCKET, SO_DOMAIN, domain) < 0) return;
    const config::Policy* policy = policy_for(domain, SOCK_STREAM, IPPROTO_TCP);
    // Its first bytes could not wait for a lane.
    if (policy == nullptr || policy->is_native() || policy->require) return;
    enter(fd, stream::create_received(fd, *policy, is_client));
}

void adopt_datagram_sockets() try {
    if (std::ranges::none_of(guest::settings().matches, datagram::may_be_inherited,
                             &config::Match::policy)) {
        return;
    }
    const std::vector<int> descriptors = guest::programs_descriptors();
    for (const int backlog : descriptors) {
        const std::optional<ino_t> inode = datagram::socket_of_backlog(backlog);
        if (!inode) continue;
        base::Ref<Socket> socket;
        for (const int fd : descriptors) {
            struct stat status {};
            int domain = 0;
            if (sys::call(SYS_fstat, fd, &status) < 0 || status.st_ino != *inode ||
                sys::get_option(fd, SOL_SOCKET, SO_DOMAIN, domain) < 0) {
                continue;
            }
            const config::Policy* policy = policy_for(domain, SOCK_DGRAM, IPPROTO_UDP);
            if (policy == nullptr) continue;
            if (!socket) socket = datagram::create_inherited(fd, domain, *policy, backlog);
            if (socket) install(fd, socket);
        }
        sys::call(SYS_close, backlog);
    }
} catch (const std::bad_alloc&) {
    status::log_warning("memory is short: inherited datagram sockets stay on the kernel");
}

void forbid_lanes(status::Reason reason) {
    if (!is_filtered()) forbidden = reason;
}

bool lanes_forbidden() {
    return forbidden != status::Reason::none;
}

bool is_filtered() {
    return forbidden == status::Reason::seccomp;
}

}  // namespace rs::process
