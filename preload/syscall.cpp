// syscall(), through which a program can make any of the calls that we hook.
#include <linux/aio_abi.h>
#include <linux/sched.h>
#include <linux/seccomp.h>

#include <array>
#include <cstdarg>
#include <optional>
#include <span>
#include <utility>

#include "core/base/cached_answer.hpp"
#include "core/base/on_jump.hpp"
#include "core/process/ring.hpp"
#include "core/process/table.hpp"
#include "preload/entry.hpp"
#include "preload/hooks.hpp"

using namespace rs;
using namespace rs::preload;

RS_NEXT(long, syscall, (long, ...))

namespace {

using Words = std::array<long, 6>;

template <typename T>
T from_word(long word) {
    if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<T>(word);
    } else {
        return static_cast<T>(word);
    }
}

// Most hooks are cancellation points, as libc's functions are. syscall() is not, and programs
// choose it for that.
template <typename Result, typename... Args>
long forward(Result (*hook)(Args...), const Words& words) {
    guest::NoCancellationPoint held;
    const base::OnJump on_jump(held);
    return [&]<std::size_t... i>(std::index_sequence<i...> /*indices*/)->long {
        return hook(from_word<Args>(words[i])...);
    }
    (std::index_sequence_for<Args...>());
}

long pass(long number, const Words& words) {
    return real::syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

// A hook calls the next definition. Another library's may be made of syscall(), and come back here.
template <long number>
bool leads_to_libc(std::string_view name) {
    static constinit base::CachedAnswer answer;
    return answer.get([name] { return !is_defined_by_neighbour(name); });
}

#define RS_FORWARD(name)                                  \
    case SYS_##name:                                      \
        if (!leads_to_libc<SYS_##name>(#name)) return {}; \
        return forward(hook_##name, words)

// Calls whose first argument is a descriptor, and which matter only if it is ours.
std::optional<long> on_our_descriptor(long number, const Words& words) {
    const auto fd = static_cast<int>(words[0]);
    switch (number) {
        RS_FORWARD(read);
        RS_FORWARD(readv);
        RS_FORWARD(recvfrom);
        RS_FORWARD(recvmsg);
        RS_FORWARD(recvmmsg);
        RS_FORWARD(write);
        RS_FORWARD(writev);
        RS_FORWARD(sendto);
        RS_FORWARD(bind);
        RS_FORWARD(listen);
        RS_FORWARD(connect);
        RS_FORWARD(accept);
        RS_FORWARD(accept4);
        RS_FORWARD(shutdown);
        RS_FORWARD(getsockname);
        RS_FORWARD(getpeername);
        RS_FORWARD(getsockopt);
        RS_FORWARD(setsockopt);
        RS_FORWARD(close);
        RS_FORWARD(dup);
        RS_FORWARD(epoll_pwait);
        RS_FORWARD(epoll_pwait2);
#ifdef SYS_epoll_wait
        RS_FORWARD(epoll_wait);
#endif
        case SYS_preadv2:
            return forward(hook_preadv2, {words[0], words[1], words[2], words[3], words[5]});
        case SYS_pwritev2:
            return forward(hook_pwritev2, {words[0], words[1], words[2], words[3], words[5]});
        case SYS_fcntl:
            if (!leads_to_libc<SYS_fcntl>("fcntl")) return {};
            return hook_fcntl(fd, static_cast<int>(words[1]), words[2]);
        case SYS_ioctl:
            return hook_ioctl(fd, words[1], words[2]);
        default:
            return {};
    }
}

// Unlike libc's ppoll and pselect, the system calls leave the time that remains, if they can.
template <typename Wait>
long leaving_time(long word, Wait wait) {
    auto* timeout = from_word<timespec*>(word);
    if (timeout == nullptr || !base::is_valid(*timeout) ||
        (timeout->tv_sec | timeout->tv_nsec) == 0)
        return wait();
    const base::Time deadline = base::now() + base::to_duration(*timeout);
    const long result = wait();
    const bool is_writable = sys::call(SYS_clock_gettime, CLOCK_MONOTONIC, timeout) == 0;
    if (is_writable) *timeout = base::time_left(deadline);
    return result;
}

// Calls that may name our descriptors anywhere. A socket() made this way stays a plain one.
std::optional<long> on_any_descriptor(long number, const Words& words) {
    switch (number) {
        RS_FORWARD(sendmsg);
        RS_FORWARD(sendmmsg);
        RS_FORWARD(sendfile);
        RS_FORWARD(splice);
        RS_FORWARD(dup3);
        RS_FORWARD(close_range);
        RS_FORWARD(epoll_ctl);
#ifdef SYS_poll
        RS_FORWARD(poll);
        RS_FORWARD(select);
        RS_FORWARD(dup2);
#endif
        case SYS_ppoll:
            return leaving_time(words[2], [&] { return forward(hook_ppoll, words); });
        case SYS_pselect6: {
            const long mask = words[5] != 0 ? *from_word<const long*>(words[5]) : 0;
            const Words plain{words[0], words[1], words[2], words[3], words[4], mask};
            return leaving_time(words[4], [&] { return forward(hook_pselect, plain); });
        }
        default:
            return {};
    }
}

long fork_by(long number, const Words& words, std::uint64_t flags) {
    if ((flags & CLONE_VM) != 0 || !is_participant()) return pass(number, words);
    before_clone(flags);
    const long child = pass(number, words);
    after_clone(flags, child == 0);
    return child;
}

// For a bystander too, since the programs that it starts may not be.
void before_filter_call(long number, const Words& words) {
    const auto* filter = from_word<const sock_fprog*>(words[2]);
    if (number == SYS_prctl) return before_prctl(words[0], words[1], filter);
    // Programs probe for filters with a null one, and libseccomp for strict mode with flags.
    if (words[0] == SECCOMP_SET_MODE_STRICT && words[1] == 0) before_filter(nullptr);
    if (words[0] == SECCOMP_SET_MODE_FILTER && filter != nullptr) before_filter(filter);
}

void before_process_call(long number, const Words& words) {
    switch (number) {
        case SYS_execve:
        case SYS_execveat:
            return process::before_exec();
        case SYS_exit_group:
            return process::before_exit();
        case SYS_exit:
            if (sys::call(SYS_gettid) == guest::process_id()) process::before_leader_ends();
            return;
        case SYS_unshare:
            return process::before_unshare(static_cast<int>(words[0]));
        case SYS_setns:
            return process::before_unshare(CLONE_NEWNET);
        case SYS_io_uring_register:
            return process::before_ring_registration(words[1]);
        case SYS_io_submit:
            if (words[2] == 0 || words[1] < 0) return;
            for (const iocb* request : std::span(from_word<iocb**>(words[2]), words[1])) {
                if (request != nullptr)
                    process::let_go(static_cast<int>(request->aio_fildes),
                                    status::Reason::async_io);
            }
            return;
        case SYS_setuid:
        case SYS_setgid:
        case SYS_setreuid:
        case SYS_setregid:
        case SYS_setresuid:
        case SYS_setresgid:
        case SYS_setgroups:
        case SYS_capset:
            return process::before_losing_rights();
        case SYS_landlock_restrict_self:
            process::before_losing_rights();
            [[fallthrough]];
        case SYS_chroot:
        case SYS_pivot_root:
            return process::before_losing_files();
        default:
            return;
    }
}

long dispatch(long number, const Words& words) {
    if (number == SYS_futex || guest::this_thread.critical_depth != 0) return pass(number, words);
    if (number == SYS_prctl || number == SYS_seccomp) before_filter_call(number, words);
    if (role == Role::bystander) return pass(number, words);
    const auto first = static_cast<int>(words[0]);
    if (process::is_ours(first) || (number == SYS_close && guest::is_internal(first))) {
        if (const auto result = on_our_descriptor(number, words)) return *result;
    }
    if (process::descriptions.end() != 0) {
        if (const auto result = on_any_descriptor(number, words)) return *result;
    }
    if (number == SYS_io_uring_enter) {
        return to_libc([&] {
            return process::enter_ring(first, words[1], words[3],
                                       [&] { return sys::from_libc(pass(number, words)); });
        });
    }
    if (number == SYS_mlockall && leads_to_libc<SYS_mlockall>("mlockall"))
        return hook_mlockall(first);
#ifdef SYS_fork
    if (number == SYS_fork) return fork_by(number, words, 0);
#endif
    if (number == SYS_clone) return fork_by(number, words, words[0]);
    if (number == SYS_clone3 && words[0] != 0) {
        // The flags are the first member of clone_args.
        return fork_by(number, words, *from_word<const std::uint64_t*>(words[0]));
    }
    quietly([&] { before_process_call(number, words); });
    const long result = pass(number, words);
    if (number == SYS_execve || number == SYS_execveat) quietly(process::after_failed_exec);
    if (number == SYS_io_uring_setup && result >= 0 && takes_part()) {
        quietly([&] {
            process::ring_created(static_cast<int>(result),
                                  *from_word<const io_uring_params*>(words[1]));
        });
    }
    return result;
}

}  // namespace

RS_EXPORT(long, syscall, (long number, ...)) {
    va_list arguments;
    va_start(arguments, number);
    Words words{};
    for (long& word : words) word = va_arg(arguments, long);
    va_end(arguments);
    return dispatch(number, words);
}
