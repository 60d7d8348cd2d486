// datagram-program FD INITIALS: succeeds if the datagrams on an inherited socket begin with these
// bytes, one each.
#include <poll.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

int main(int /*argc*/, char** argv) {
    pollfd socket{static_cast<int>(std::strtol(argv[1], nullptr, 10)), POLLIN, 0};
    for (const char expected : std::string_view(argv[2])) {
        char initial = 0;
        if (poll(&socket, 1, 20000) != 1 || read(socket.fd, &initial, 1) != 1) return 1;
        if (initial != expected) return 2;
    }
    return 0;
}
