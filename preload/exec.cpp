// Starting other programs. Inside libc these do not call one another, so each needs its own hook.
#include <alloca.h>
#include <spawn.h>
#include <unistd.h>
#include <wordexp.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "core/process/passing.hpp"
#include "core/process/table.hpp"
#include "preload/entry.hpp"
#include "preload/fresh.hpp"

using namespace rs;
using namespace rs::preload;

using Strings = char* const*;

#define RS_EXECS(name, parameters, arguments)    \
    RS_HOOK(int, name, parameters) {             \
        quietly(process::before_exec);           \
        const int result = real::name arguments; \
        quietly(process::after_failed_exec);     \
        return result;                           \
    }

RS_EXECS(execve, (const char* path, Strings argv, Strings envp), (path, argv, envp))
RS_EXECS(execv, (const char* path, Strings argv), (path, argv))
RS_EXECS(execvp, (const char* file, Strings argv), (file, argv))
RS_EXECS(execvpe, (const char* file, Strings argv, Strings envp), (file, argv, envp))
RS_EXECS(fexecve, (int fd, Strings argv, Strings envp), (fd, argv, envp))
RS_EXECS(execveat, (int directory, const char* path, Strings argv, Strings envp, int flags),
         (directory, path, argv, envp, flags))

namespace {

// Gathers execl's arguments on the stack, since this may be a vfork child, and calls `run`.
template <typename Run>
int with_argv(const char* first, va_list arguments, Run run) {
    va_list counting;
    va_copy(counting, arguments);
    std::size_t count = 1;
    for (const char* next = first; next != nullptr; next = va_arg(counting, const char*)) ++count;
    va_end(counting);

    auto** argv = static_cast<char**>(alloca(count * sizeof(char*)));
    argv[0] = const_cast<char*>(first);
    for (std::size_t i = 1; i < count; ++i) argv[i] = va_arg(arguments, char*);
    return run(argv, arguments);
}

}  // namespace

#define RS_EXECS_LIST(name, call)                                                            \
    RS_EXPORT(int, name, (const char* path, const char* first, ...)) {                       \
        va_list arguments;                                                                   \
        va_start(arguments, first);                                                          \
        const int result =                                                                   \
            with_argv(first, arguments,                                                      \
                      [path](Strings argv, [[maybe_unused]] va_list rest) { return call; }); \
        va_end(arguments);                                                                   \
        return result;                                                                       \
    }

RS_EXECS_LIST(execl, hook_execv(path, argv))
RS_EXECS_LIST(execlp, hook_execvp(path, argv))
RS_EXECS_LIST(execle, hook_execve(path, argv, va_arg(rest, Strings)))

#define RS_SPAWNS(Result, name, parameters, arguments) \
    RS_HOOK(Result, name, parameters) {                \
        quietly(process::before_spawn);                \
        const auto outcome = real::name arguments;     \
        process::after_spawn();                        \
        return outcome;                                \
    }

namespace {

// The copy is inherited even if the descriptor is close-on-exec. False if it cannot work there.
bool before_copy(int fd) {
    bool works = true;
    quietly([&] {
        if (process::is_ours(fd)) process::disown(fd);
        works = process::let_go(fd, status::Reason::exec);
    });
    return works;
}

// A socket may have taken a number since the action for it was added.
bool before_copies(const posix_spawn_file_actions_t* actions) {
    // As glibc keeps them. It has no call that lists them.
    struct Action {
        enum : int { close, copy } kind;
        alignas(8) int fd;
        std::byte rest[20];
    };
    if (actions == nullptr || !is_participant()) return true;
    const std::span all(reinterpret_cast<const Action*>(actions->__actions), actions->__used);
    return std::ranges::all_of(
        all, [](const Action& it) { return it.kind != Action::copy || before_copy(it.fd); });
}

}  // namespace

// The last two are from glibc 2.39. A program that finds ours on an older one must get an error
// number, not -1.
#define RS_POSIX_SPAWNS(name)                                                          \
    RS_HOOK(int, name,                                                                 \
            (void* child, const char* path, const posix_spawn_file_actions_t* actions, \
             const posix_spawnattr_t* attributes, Strings argv, Strings envp)) {       \
        if (!real::name.exists()) return ENOSYS;                                       \
        if (!before_copies(actions)) return EOPNOTSUPP;                                \
        quietly(process::before_spawn);                                                \
        const int result = real::name(child, path, actions, attributes, argv, envp);   \
        process::after_spawn();                                                        \
        return result;                                                                 \
    }
RS_POSIX_SPAWNS(posix_spawn)
RS_POSIX_SPAWNS(posix_spawnp)
RS_POSIX_SPAWNS(pidfd_spawn)
RS_POSIX_SPAWNS(pidfd_spawnp)

RS_SPAWNS(int, system, (const char* command), (command))
RS_SPAWNS(int, wordexp, (const char* words, wordexp_t* result, int flags), (words, result, flags))

RS_HOOK(FILE*, popen, (const char* command, const char* mode)) {
    quietly(process::before_spawn);
    FILE* stream = opened(real::popen(command, mode));
    process::after_spawn();
    return stream;
}

RS_HOOK(int, posix_spawn_file_actions_adddup2,
        (posix_spawn_file_actions_t * actions, int fd, int target)) {
    return before_copy(fd) ? real::posix_spawn_file_actions_adddup2(actions, fd, target)
                           : EOPNOTSUPP;
}
