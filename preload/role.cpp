#include "preload/role.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <string_view>

#include "core/base/clock.hpp"
#include "core/guest/loaded_object.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"
#include "core/status/sign.hpp"
#include "preload/entry.hpp"

namespace rs::preload {
namespace {

// The calls that a lane answers itself or ends before, and those that must show a handler as it was
// installed.
// clang-format off
constexpr std::string_view answered_here[] = {
    "read", "readv", "preadv2", "preadv64v2", "recv", "recvfrom", "recvmsg", "recvmmsg",
    "__read_chk", "__recv_chk", "__recvfrom_chk",
    "write", "writev", "pwritev2", "pwritev64v2", "send", "sendto", "sendmsg", "sendmmsg",
    "sendfile", "sendfile64",
    "poll", "ppoll", "__poll_chk", "__ppoll_chk", "select", "pselect",
    "epoll_ctl", "epoll_wait", "epoll_pwait", "epoll_pwait2",
    "shutdown", "close", "ioctl", "sigaction", "signal",
};
// clang-format on

// A definition after ours, and not libc's, that a lane would keep from its calls. Null if none.
NextSymbol* find_neighbour() {
    resolve_next_symbols();
    for (NextSymbol& symbol : next_symbols()) {
        if (symbol.address != nullptr && symbol.is_neighbours() &&
            std::ranges::count(answered_here, symbol.name) != 0)
            return &symbol;
    }
    return nullptr;
}

// A library such as libfaketime changes the program's clock, but not the kernel's time-outs.
void use_glibcs_clock() {
    if (void* function = guest::glibc_function("clock_gettime"))
        base::read_clock = reinterpret_cast<base::ClockCall>(function);
}

void become_participant() {
    guest::forget_parent_process();  // a bystander does not hear of forks
    use_glibcs_clock();
    process::start_up();
    role = Role::participant;
    wrap_earlier_handlers();
}

}  // namespace

bool decide_role() {
    // dlsym may call a malloc that makes sockets.
    [[gnu::tls_model("initial-exec")]] static constinit thread_local bool deciding = false;
    if (std::exchange(deciding, true)) return false;
    const int saved = errno;
    if (const NextSymbol* symbol = find_neighbour()) process::yield_to_neighbour(symbol->name);
    // It follows the program's locks, as a race detector does, and could not follow ours.
    if (const char* wait = "pthread_cond_wait"; guest::definitions_of(wait).elsewhere)
        process::yield_to_neighbour(wait);
    if (process::refusal_of_program() == status::Reason::none) {
        become_participant();
    } else {
        role = Role::bystander;
    }
    errno = saved;
    deciding = false;
    return is_participant();
}

void say_why_not(status::Reason reason) {
    Dl_info library{};
    if (dladdr(reinterpret_cast<void*>(say_why_not), &library) != 0)
        status::put_up_sign(library.dli_fname, reason);
}

void step_aside() {
    role = Role::bystander;
    process::abandon_table();
    unwrap_handlers();
}

void insist_on_taking_part() {
    if (takes_part()) return;
    become_participant();
    follow_forks();
}

}  // namespace rs::preload
