#include "core/guest/spawn.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <csignal>

#include "core/base/deep_stack.hpp"
#include "core/base/pages.hpp"
#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/loaded_object.hpp"

namespace rs::guest {
namespace {

// Not the default of 8 MiB: libc keeps the stack mapped after the thread, and mlockall counts it.
// Thread-local variables are taken out of it, so they are added.
constexpr std::size_t stack_size = 512 << 10;

struct Growth {
    std::atomic<bool> has_seen_thread{false};
    std::atomic<bool> started{false};
    std::atomic<bool> done{false};
};

constinit PerProcess<Growth> growth;

// Not by libc's flag, which stays down in a threaded program's forked child.
bool has_one_thread() {
    struct stat tasks {};
    sys::call(SYS_newfstatat, AT_FDCWD, "/proc/self/task", &tasks, 0);
    return tasks.st_nlink == 3;
}

void place_descriptor() {
    Fd().open([] { return sys::call(SYS_eventfd2, 0, EFD_CLOEXEC); });
}

void* grow_table(void* /*unused*/) {
    place_descriptor();
    growth->done = true;
    return nullptr;
}

void unlock_stack(pthread_t thread) {
    pthread_attr_t attributes;
    if (pthread_getattr_np(thread, &attributes) != 0) return;
    void* stack = nullptr;
    std::size_t size = 0;
    pthread_attr_getstack(&attributes, &stack, &size);
    pthread_attr_destroy(&attributes);
    sys::call(SYS_munlock, stack, size);
}

int create_thread(void* (*function)(void*), void* argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_size + static_tls_size());
    sigset_t all;
    sigset_t outer;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &outer);
    pthread_t thread{};
    const int error = pthread_create(&thread, &attributes, function, argument);
    if (error == 0 && base::program_locks_memory) unlock_stack(thread);
    if (error == 0) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &outer, nullptr);
    pthread_attr_destroy(&attributes);
    return -error;
}

}  // namespace

int spawn_thread(void* (*function)(void*), void* argument) {
    if (in_signal_handler() || in_vfork_child()) return -EAGAIN;
    if (!lanes_are_survivable()) return -EPERM;
    const Foreign foreign;
    int result = 0;
    base::on_deep_stack([&] { result = create_thread(function, argument); });
    return result;
}

// It is not marked as done, since the program may yet raise its limit. Doing it again is quick.
void before_program_thread() {
    if (!growth->has_seen_thread.exchange(true) && lanes_are_known_survivable() && has_one_thread())
        place_descriptor();
}

bool descriptor_table_is_ready() {
    if (!growth->started.exchange(true) &&
        (has_one_thread() || spawn_thread(grow_table, nullptr) < 0)) {
        growth->done = true;
    }
    return growth->done;
}

}  // namespace rs::guest
