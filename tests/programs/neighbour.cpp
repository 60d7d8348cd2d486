// Another preloaded library, of the awkward kind. It uses sockets in its constructor, inside
// malloc and inside socket(), and wraps some of the same calls.
#include <dlfcn.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

extern "C" void* __libc_malloc(size_t);

namespace {

[[gnu::tls_model("initial-exec")]] thread_local bool busy = false;

template <typename Function>
Function* next(Function*, const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

void use_a_socket() {
    if (busy) return;
    busy = true;
    const int saved = errno;
    pollfd entry{socket(AF_INET, SOCK_STREAM, 0), POLLIN, 0};
    if (entry.fd >= 0) {
        if (poll(&entry, 1, 0) != 1 || entry.revents != POLLHUP) abort();
        close(entry.fd);
    }
    errno = saved;
    busy = false;
}

[[gnu::constructor]] void start() {
    use_a_socket();
}

}  // namespace

extern "C" void* malloc(size_t size) {
    [[gnu::tls_model("initial-exec")]] static thread_local unsigned calls = 0;
    if (calls++ % 1024 == 0) use_a_socket();
    return __libc_malloc(size);
}

extern "C" int socket(int domain, int type, int protocol) {
    use_a_socket();
    return next(socket, "socket")(domain, type, protocol);
}

extern "C" ssize_t send(int fd, const void* bytes, size_t size, int flags) {
    return next(send, "send")(fd, bytes, size, flags);
}

extern "C" int close(int fd) {
    return next(close, "close")(fd);
}
