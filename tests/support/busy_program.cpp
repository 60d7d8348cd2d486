// busy-program: talks to itself by TCP, with few kinds of system call, until a lane carries the
// bytes or has had ample time to. It exits with 0 if they stayed on TCP, 1 if not, and 2 on errors.
#include <linux/tcp.h>
#include <netinet/in.h>
#include <unistd.h>

int main() {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    auto* name = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    const int client = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, name, length) != 0 || listen(listener, 1) != 0 ||
        getsockname(listener, name, &length) != 0 || connect(client, name, length) != 0) {
        return 2;
    }
    const int server = accept(listener, nullptr, nullptr);
    for (unsigned sent = 1; sent <= 20'000; ++sent) {
        char byte = 'x';
        tcp_info info{};
        length = sizeof info;
        if (write(client, &byte, 1) != 1 || read(server, &byte, 1) != 1 ||
            write(server, &byte, 1) != 1 || read(client, &byte, 1) != 1 ||
            getsockopt(server, IPPROTO_TCP, TCP_INFO, &info, &length) != 0) {
            return 2;
        }
        if (info.tcpi_bytes_received < sent) return 1;
    }
    return 0;
}
