// Libraries that share a process with ours. The build makes one for each of these macros.
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#if defined(DEEP_BOUND)
// For RTLD_DEEPBIND: it answers one byte, and closes.
extern "C" int answer_and_close(int fd) {
    pollfd entry{fd, POLLIN, 0};
    char byte = 0;
    if (poll(&entry, 1, 0) != 1 || recv(fd, &byte, 1, MSG_DONTWAIT) != 1) return -1;
    return write(fd, &byte, 1) == 1 ? close(fd) : -1;
}

#elif defined(DEFINES_CLOSE)
// It reads what is left, so that the close is no reset.
extern "C" int close(int fd) {
    for (char rest[64]; recv(fd, rest, sizeof rest, MSG_DONTWAIT) > 0;) continue;
    return reinterpret_cast<decltype(&close)>(dlsym(RTLD_NEXT, "close"))(fd);
}

#elif defined(DEFINES_RECV)
extern "C" {
long neighbour_calls = 0;
}

extern "C" ssize_t recv(int fd, void* buffer, size_t length, int flags) {
    ++neighbour_calls;
    return reinterpret_cast<decltype(&recv)>(dlsym(RTLD_NEXT, "recv"))(fd, buffer, length, flags);
}

#elif defined(DEFINES_SIGACTION)
// As the JVM's libjsig does, it remembers the handler that it was given.
extern "C" {
void (*neighbour_handler)(int) = nullptr;
}

extern "C" int sigaction(int number, const struct sigaction* action, struct sigaction* old) {
    if (action != nullptr) neighbour_handler = action->sa_handler;
    using Call = int (*)(int, const struct sigaction*, struct sigaction*);
    return reinterpret_cast<Call>(dlsym(RTLD_NEXT, "sigaction"))(number, action, old);
}

#elif defined(FINDS_NEXT)
// It looks as its constructor runs, which is before ours, and defines no write of its own.
extern "C" {
void* neighbour_write = dlsym(RTLD_NEXT, "write");
}

#elif defined(FOLLOWS_LOCKS)
// As a race detector does.
extern "C" int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
    using Call = int (*)(pthread_cond_t*, pthread_mutex_t*);
    return reinterpret_cast<Call>(dlsym(RTLD_NEXT, "pthread_cond_wait"))(condition, mutex);
}

#elif defined(MAKES_CALLS)
// As a shim for an old libc does.
extern "C" int accept4(int fd, sockaddr* address, socklen_t* length, int flags) {
    return static_cast<int>(syscall(SYS_accept4, fd, address, length, flags));
}

extern "C" int dup2(int fd, int target) noexcept {
    return dup3(fd, target, 0);
}

extern "C" int __connect(int fd, const sockaddr* address, socklen_t length);
extern "C" int connect(int fd, const sockaddr* address, socklen_t length) {
    return __connect(fd, address, length);
}

#elif defined(HANDLES_FORK)
// Its constructor runs before ours. The test says what its handlers do.
extern "C" {
void (*neighbour_before_fork)() = [] {};
void (*neighbour_in_child)() = [] {};
}

[[gnu::constructor]] static void follow_forks() {
    pthread_atfork([] { neighbour_before_fork(); }, nullptr, [] { neighbour_in_child(); });
}
#endif
