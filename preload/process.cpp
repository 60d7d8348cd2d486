// Forking, exiting, and changes to what the process may do. fork() itself is followed by atfork.
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <bit>
#include <cstdarg>
#include <cstdlib>

#include "core/base/pages.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/loaded_object.hpp"
#include "core/guest/locking.hpp"
#include "core/process/standby.hpp"
#include "core/process/table.hpp"
#include "preload/entry.hpp"
#include "preload/hooks.hpp"
#include "preload/jump.hpp"

using namespace rs;
using namespace rs::preload;

using ForkHandler = void (*)();

// Our part of a fork lies inside every handler that may call our hooks, and outside the
// allocator's, since the holders of our locks may call it. So we register between the two.
RS_HOOK(int, __register_atfork,
        (ForkHandler prepare, ForkHandler parent, ForkHandler child, void* owner)) {
    const ForkHandler any = prepare != nullptr ? prepare : child != nullptr ? child : parent;
    if (role != Role::bystander &&
        guest::LoadedObject::containing(reinterpret_cast<void*>(any)).function("malloc") ==
            nullptr &&
        takes_part()) {
        follow_forks();
    }
    return real::__register_atfork(prepare, parent, child, owner);
}

void rs::preload::follow_forks() {
    static constinit std::atomic<bool> following{false};
    if (following.exchange(true)) return;
    void* volatile first_allocation = std::malloc(1);
    std::free(first_allocation);
    real::__register_atfork(process::before_fork, process::after_fork_in_parent,
                            process::after_fork_in_child, nullptr);
}

RS_HOOK(pid_t, _Fork, ()) {
    if (!is_participant()) return real::_Fork();
    process::before_fork();
    const pid_t child = real::_Fork();
    quietly(child == 0 ? process::after_fork_in_child : process::after_fork_in_parent);
    return child;
}

RS_NEXT(pid_t, vfork, ())

// It returns twice on one stack.
RS_JUMPS(vfork, ()) {
    if (is_participant()) {
        quietly(process::before_vfork);
        guest::this_thread.may_be_vfork_child = true;
    }
    return real::vfork.get();
}

// A child that shares the descriptors and not the memory could close or use a socket unseen, and
// neither could keep a true table. So both go without lanes.
void rs::preload::before_clone(std::uint64_t flags) {
    if ((flags & CLONE_NEWNET) != 0) quietly(process::before_fork_to_other_network);
    if ((flags & CLONE_FILES) == 0) return process::before_fork();
    quietly([] { process::let_go_of_everything(status::Reason::shared_by_fork); });
}

void rs::preload::after_clone(std::uint64_t flags, bool is_child) {
    if ((flags & CLONE_FILES) == 0) {
        quietly(is_child ? process::after_fork_in_child : process::after_fork_in_parent);
    } else if (is_child) {
        step_aside();
    }
}

namespace {

struct CloneStart {
    int (*function)(void*);
    void* argument;
    int flags;
};

int start_forked_clone(void* copy) {
    const CloneStart start = *static_cast<CloneStart*>(copy);
    after_clone(start.flags, true);
    const int status = start.function(start.argument);
    quietly(process::before_exit);
    return status;
}

void need_single_thread() {
    if (is_participant()) quietly(process::before_losing_rights);
}

}  // namespace

RS_HOOK(int, clone, (int (*function)(void*), void* stack, int flags, void* argument, ...)) {
    va_list arguments;
    va_start(arguments, argument);
    void* parent_id = va_arg(arguments, void*);
    void* tls = va_arg(arguments, void*);
    void* child_id = va_arg(arguments, void*);
    va_end(arguments);
    if ((flags & CLONE_VM) != 0 || function == nullptr || !is_participant()) {
        if ((flags & CLONE_VFORK) != 0) rs_before_vfork();
        return real::clone(function, stack, flags, argument, parent_id, tls, child_id);
    }
    CloneStart start{function, argument, flags};
    before_clone(flags);
    const int child =
        real::clone(start_forked_clone, stack, flags, &start, parent_id, tls, child_id);
    after_clone(flags, false);
    return child;
}

// Its parent exits inside libc.
RS_HOOK(int, daemon, (int keep_directory, int keep_stdio)) {
    quietly(process::before_daemon);
    const int result = real::daemon(keep_directory, keep_stdio);
    quietly(process::after_daemon);
    return result;
}

#define RS_EXITS(name)                  \
    RS_HOOK(void, name, (int status)) { \
        quietly(process::before_exit);  \
        real::name(status);             \
        __builtin_unreachable();        \
    }
RS_EXITS(_exit)
RS_EXITS(_Exit)
RS_EXITS(quick_exit)

// The kernel refuses these in a threaded process, or applies them to one thread only, or has libc
// abort when our thread's capabilities differ from the caller's.
#define RS_NEEDS_SINGLE_THREAD(name, parameters, arguments) \
    RS_HOOK(int, name, parameters) {                        \
        need_single_thread();                               \
        return real::name arguments;                        \
    }
RS_NEEDS_SINGLE_THREAD(setuid, (uid_t id), (id))
RS_NEEDS_SINGLE_THREAD(setgid, (gid_t id), (id))
RS_NEEDS_SINGLE_THREAD(seteuid, (uid_t id), (id))
RS_NEEDS_SINGLE_THREAD(setegid, (gid_t id), (id))
RS_NEEDS_SINGLE_THREAD(setreuid, (uid_t id, uid_t effective), (id, effective))
RS_NEEDS_SINGLE_THREAD(setregid, (gid_t id, gid_t effective), (id, effective))
RS_NEEDS_SINGLE_THREAD(setresuid, (uid_t id, uid_t effective, uid_t saved), (id, effective, saved))
RS_NEEDS_SINGLE_THREAD(setresgid, (gid_t id, gid_t effective, gid_t saved), (id, effective, saved))
RS_NEEDS_SINGLE_THREAD(setgroups, (size_t count, const gid_t* groups), (count, groups))
RS_NEEDS_SINGLE_THREAD(initgroups, (const char* user, gid_t group), (user, group))
RS_NEEDS_SINGLE_THREAD(capset, (void* header, const void* data), (header, data))

RS_HOOK(int, chroot, (const char* path)) {
    if (is_participant()) quietly(process::before_losing_files);
    return real::chroot(path);
}

RS_HOOK(int, unshare, (int flags)) {
    if (is_participant()) quietly([flags] { process::before_unshare(flags); });
    return real::unshare(flags);
}

RS_HOOK(int, setns, (int fd, int type)) {
    quietly([type] { process::before_unshare(type == 0 ? CLONE_NEWNET : type); });
    return real::setns(fd, type);
}

RS_HOOK(int, mlockall, (int flags)) {
    if (!takes_part()) return real::mlockall(flags);
    // Lanes come back by themselves, unlocked.
    if ((flags & MCL_CURRENT) != 0) quietly(process::shed_memory);
    base::program_locks_memory = true;
    return to_libc(
        [flags] { return guest::after_locking_all(flags, sys::from_libc(real::mlockall(flags))); });
}

// Any call of ours could then be fatal, even one that holds a signal back.
void rs::preload::before_filter(const sock_fprog* filter) {
    quietly([filter] {
        if (!process::before_filter(filter) || !is_participant()) return;
        say_why_not(status::Reason::seccomp);
        step_aside();
    });
}

[[gnu::hot]] void rs::preload::before_prctl(long option, long mode, const sock_fprog* filter) {
    if (option == PR_SET_SECCOMP) {
        // Programs probe for filters with a null one.
        const bool has_code = mode == SECCOMP_MODE_FILTER;
        if (!has_code || filter != nullptr) before_filter(has_code ? filter : nullptr);
    } else if (option == PR_SET_KEEPCAPS || option == PR_SET_SECUREBITS ||
               option == PR_CAPBSET_DROP) {
        need_single_thread();
    }
}

RS_HOOK(int, prctl, (int option, ...)) {
    va_list arguments;
    va_start(arguments, option);
    unsigned long values[4];
    for (unsigned long& value : values) value = va_arg(arguments, unsigned long);
    va_end(arguments);
    before_prctl(option, static_cast<long>(values[0]), std::bit_cast<const sock_fprog*>(values[1]));
    return real::prctl(option, values[0], values[1], values[2], values[3]);
}

namespace {

void before_limit(int resource, const rlimit* limit) {
    if (limit == nullptr || !is_participant()) return;
    if (resource == RLIMIT_NPROC && limit->rlim_cur == 0) quietly(process::keep_service_on_standby);
    if (resource == RLIMIT_AS && limit->rlim_cur < tuning::least_address_space)
        quietly(process::shed_memory);
    if (resource == RLIMIT_NOFILE)
        quietly([=] { process::before_descriptor_limit(limit->rlim_cur); });
}

}  // namespace

#define RS_SETS_LIMIT(name, parameters, arguments) \
    RS_HOOK(int, name, parameters) {               \
        before_limit(resource, limit);             \
        return real::name arguments;               \
    }
RS_SETS_LIMIT(setrlimit, (int resource, const rlimit* limit), (resource, limit))
RS_SETS_LIMIT(setrlimit64, (int resource, const rlimit* limit), (resource, limit))
RS_SETS_LIMIT(prlimit, (pid_t id, int resource, const rlimit* limit, rlimit* old),
              (id, resource, limit, old))
RS_SETS_LIMIT(prlimit64, (pid_t id, int resource, const rlimit* limit, rlimit* old),
              (id, resource, limit, old))
