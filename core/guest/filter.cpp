#include "core/guest/filter.hpp"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/futex.h>
#include <linux/netlink.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <memory>

#include "core/base/cached_answer.hpp"
#include "core/base/pages.hpp"
#include "core/base/sys.hpp"
#include "core/guest/filter_code.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/marks.hpp"
#include "core/guest/settings.hpp"
#include "core/guest/small_file.hpp"
#include "core/guest/thread.hpp"

namespace rs::guest {
namespace {

enum class Verdict : std::uint8_t { unknown, unfiltered, untried, survivable, fatal };
constinit std::atomic<Verdict> verdict{Verdict::unknown};

struct Trial {
    long number;
    long arguments[4] = {-1, -1, -1, -1};
};

constexpr long trial_flags = CLONE_FILES | CLONE_VFORK;
constexpr long socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;
// glibc's, but for CLONE_SIGHAND, without which the call fails.
constexpr long thread_flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_THREAD | CLONE_SYSVSEM |
                              CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;

// What the library calls, and glibc for its thread, whether or not the program does. Each fails or
// does nothing, and has the real values of the arguments that filters look at.
// clang-format off
constexpr Trial trials[] = {
    {SYS_socket, {AF_UNIX, SOCK_SEQPACKET | socket_flags, 0}},
    {SYS_socket, {AF_UNIX, SOCK_DGRAM | socket_flags, 0}},
    {SYS_socket, {AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG}},
    {SYS_socketpair, {AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, 0}},
    {SYS_bind}, {SYS_listen}, {SYS_connect}, {SYS_accept4}, {SYS_shutdown},
    {SYS_getsockname}, {SYS_getpeername}, {SYS_getsockopt}, {SYS_setsockopt},
    {SYS_sendto}, {SYS_sendmsg}, {SYS_recvfrom}, {SYS_recvmsg},

    {SYS_read}, {SYS_write}, {SYS_pread64}, {SYS_lseek}, {SYS_close}, {SYS_dup3}, {SYS_ioctl},
    {SYS_fcntl, {-1, F_DUPFD_CLOEXEC}}, {SYS_fcntl, {-1, F_ADD_SEALS}}, {SYS_getdents64},
    {SYS_fcntl, {-1, F_GETLK}}, {SYS_fcntl, {-1, F_OFD_SETLK}},
    {SYS_preadv2}, {SYS_vmsplice}, {SYS_fstat}, {SYS_fstatfs}, {SYS_ftruncate}, {SYS_memfd_create},
    {SYS_eventfd2}, {SYS_epoll_create1}, {SYS_epoll_ctl}, {SYS_epoll_pwait}, {SYS_ppoll},

    {SYS_mmap, {0, 0, PROT_READ | PROT_WRITE, MAP_SHARED}}, {SYS_munmap}, {SYS_mremap},
    {SYS_mprotect, {-1, 0, PROT_READ | PROT_WRITE}},
    {SYS_madvise, {-1, 0, MADV_DONTFORK}}, {SYS_madvise, {-1, 0, MADV_DOFORK}},
    {SYS_madvise, {-1, 0, MADV_DONTDUMP}}, {SYS_madvise, {-1, 0, MADV_NOHUGEPAGE}},
    {SYS_madvise, {-1, 0, MADV_REMOVE}}, {SYS_madvise, {-1, 0, MADV_DONTNEED}},
    {SYS_madvise, {-1, 0, MADV_POPULATE_WRITE}},

    {SYS_clone3}, {SYS_clone, {thread_flags}}, {SYS_set_robust_list}, {SYS_rseq},
    {SYS_prctl, {PR_SET_NAME}}, {SYS_futex, {0, FUTEX_WAKE_PRIVATE}}, {SYS_futex, {0, FUTEX_WAKE}},
    {SYS_nanosleep}, {SYS_sched_yield}, {SYS_getrandom}, {SYS_geteuid}, {SYS_getpid}, {SYS_gettid},
    {SYS_sched_getscheduler}, {SYS_capget}, {SYS_faccessat}, {SYS_readlinkat},
    {SYS_tkill}, {SYS_tgkill}, {SYS_rt_tgsigqueueinfo}, {SYS_rt_sigaction},
};
constexpr Trial directory_trials[] = {
    {SYS_socket, {AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0}},
    {SYS_socket, {AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0}},
    {SYS_fchmodat, {-1, -1, 0666}}, {SYS_unlinkat}, {SYS_statfs},
};
// What it takes to try those, and to warn of a later filter.
constexpr Trial means_of_trial[] = {
    {SYS_clone, {trial_flags}}, {SYS_wait4, {-1, 0, __WCLONE, 0}}, {SYS_exit, {0}},
    {SYS_prctl, {PR_SET_DUMPABLE, 0}}, {SYS_prlimit64, {0, RLIMIT_NOFILE, -1, 0}},
    {SYS_rt_sigprocmask, {SIG_BLOCK}},
    {SYS_prlimit64, {0, mark_resource, 0, -1}}, {SYS_prlimit64, {0, mark_resource, -1, 0}},
};
// clang-format on

bool kills_for_any(const sock_fprog& filter, std::span<const Trial> calls) {
#ifdef __x86_64__
    constexpr std::uint32_t architecture = AUDIT_ARCH_X86_64;
#else
    constexpr std::uint32_t architecture = AUDIT_ARCH_AARCH64;
#endif
    return std::ranges::any_of(calls, [&](const Trial& trial) {
        seccomp_data call{static_cast<int>(trial.number), architecture, 0, {}};
        std::ranges::copy(trial.arguments, call.args);
        return filter_kills({filter.filter, filter.len}, call);
    });
}

bool has_filter() {
    constexpr std::size_t size = 16 << 10;
    const std::unique_ptr<char[]> buffer(new (std::nothrow) char[size]);
    const std::string_view status =
        buffer ? read_file("/proc/thread-self/status", {buffer.get(), size}) : "";
    constexpr std::string_view key = "\nSeccomp:\t";
    const std::size_t at = status.find(key);
    if (at != std::string_view::npos) return !status.substr(at + key.size()).starts_with('0');
    return sys::call(SYS_prctl, PR_GET_SECCOMP) > 0;
}

// Where any other call is refused, a connection just stays on TCP.
bool is_needed_by_waits(long number) {
    constexpr long needed[] = {
        SYS_ppoll,    SYS_epoll_pwait, SYS_futex,  SYS_shutdown, SYS_sendto,           SYS_sendmsg,
        SYS_recvfrom, SYS_recvmsg,     SYS_getpid, SYS_gettid,   SYS_rt_tgsigqueueinfo};
    return std::ranges::find(needed, number) != std::end(needed);
}

// False if a lane could not do without one that is refused.
bool try_each(std::span<const Trial> calls) {
    for (const auto& [number, arguments] : calls) {
        const long result =
            sys::invoke(number, arguments[0], arguments[1], arguments[2], arguments[3]);
        if (number == SYS_socket && result >= 0) sys::call(SYS_close, result);
        const bool is_refused = result == -EPERM || result == -EACCES || result == -ENOSYS;
        if (is_refused && is_needed_by_waits(number)) return false;
    }
    return true;
}

// How far the child got. Even wait4 may kill, and a child that dies trying it is left a zombie.
enum class Progress : std::uint8_t { none, can_reap, passed };

[[noreturn]] void run_trials(volatile Progress& progress) {
    // No core dump if it dies, and no descriptor in the table that it shares with the program.
    sys::call(SYS_prctl, PR_SET_DUMPABLE, 0);
    if (sys::call(SYS_wait4, -1, nullptr, __WCLONE, nullptr) == -ECHILD)
        progress = Progress::can_reap;
    const rlimit none{0, 0};
    sys::call(SYS_prlimit64, 0, RLIMIT_NOFILE, &none, nullptr);
    const bool works =
        try_each(trials) && (settings().rendezvous_dir.empty() || try_each(directory_trials));
    if (works && progress == Progress::can_reap) progress = Progress::passed;
    sys::call(SYS_exit, 0);
    for (;;) sys::call(SYS_exit_group, 0);
}

// The child has no exit signal, so the program neither hears of it nor finds it with wait(). It
// shares the descriptor table, since a copy would hold open what the program closes.
Verdict try_in_child() {
    auto* progress =
        reinterpret_cast<Progress*>(base::map_pages(sizeof(Progress), MAP_SHARED | MAP_ANONYMOUS));
    if (progress == nullptr) return Verdict::untried;
    std::uint64_t outer = 0;
    change_mask(SIG_BLOCK, ~0ULL, &outer);
    const long child = sys::call(SYS_clone, trial_flags);
    if (child == 0) run_trials(*progress);
    const Progress reached = *progress;
    if (reached != Progress::none) sys::call(SYS_wait4, child, nullptr, __WCLONE, nullptr);
    change_mask(SIG_SETMASK, outer);
    sys::call(SYS_munmap, progress, sizeof(Progress));
    if (child == -EAGAIN || child == -ENOMEM) return Verdict::untried;
    return reached == Progress::passed ? Verdict::survivable : Verdict::fatal;
}

}  // namespace

void warn_heirs_of(const sock_fprog& filter) {
    // Once is enough, and under that filter a second time could be fatal.
    static constinit std::atomic<bool> has_warned{false};
    if (has_warned || filter.filter == nullptr || was_warned_of_filter()) return;
    const bool kills =
        kills_for_any(filter, trials) || kills_for_any(filter, means_of_trial) ||
        (!settings().rendezvous_dir.empty() && kills_for_any(filter, directory_trials));
    if (!kills) return;
    has_warned = !in_vfork_child();
    if (rlimit limit = sys::limit(mark_resource); put_mark(limit, Mark::fatal_filter))
        sys::call(SYS_prlimit64, 0, mark_resource, &limit, nullptr);
}

[[gnu::hot]] bool was_warned_of_filter() {
    static constinit base::CachedAnswer answer;
    return answer.get([] { return has_mark(sys::limit(mark_resource), Mark::fatal_filter); });
}

bool lanes_are_known_survivable() {
    if (verdict == Verdict::unknown) {
        Verdict expected = Verdict::unknown;
        Verdict found = Verdict::fatal;
        if (!was_warned_of_filter()) found = has_filter() ? Verdict::untried : Verdict::unfiltered;
        verdict.compare_exchange_strong(expected, found);
    }
    return verdict == Verdict::unfiltered || verdict == Verdict::survivable;
}

bool is_known_unfiltered() {
    return verdict == Verdict::unfiltered;
}

bool lanes_are_survivable() {
    if (!lanes_are_known_survivable() && verdict == Verdict::untried) verdict = try_in_child();
    return lanes_are_known_survivable();
}

}  // namespace rs::guest
