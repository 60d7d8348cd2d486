// A checked transfer over one blocking TCP socket, using only calls that rdma-core's preload knows.
//
//	native-transfer serve|fork-serve ADDRESS PORT CONNECTIONS
//	native-transfer bulk|volley ADDRESS PORT COUNT
//
// bulk sends COUNT bytes each way in writes of random sizes. volley makes COUNT round trips of
// seven one-byte writes, too few to be gathered. Every byte depends on its offset and direction.
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

enum class Mode : std::uint64_t { bulk = 1, volley };

struct Request {
    Mode mode;
    std::uint64_t count;
};

constexpr std::size_t largest_write = 200'000;
constexpr std::size_t period = 1'000'003;  // a prime, so that no ring's size divides it
unsigned char pattern[period + largest_write];
unsigned char received[largest_write];

void require(bool condition, const char* what) {
    if (condition) return;
    std::fprintf(stderr, "native-transfer: %s (errno: %m)\n", what);
    std::exit(1);
}

std::uint64_t next_random(std::uint64_t& state) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return state >> 33;
}

void make_pattern() {
    std::uint64_t state = 1;
    for (std::size_t i = 0; i < period; ++i) {
        pattern[i] = static_cast<unsigned char>(next_random(state));
    }
    std::memcpy(pattern + period, pattern, largest_write);
}

class Channel {
public:
    Channel(int fd, bool is_client)
        : fd_(fd), sent_(is_client ? 0 : period / 2), checked_(is_client ? period / 2 : 0) {}

    void send(std::uint64_t total, std::size_t largest) {
        while (total != 0) {
            const ssize_t done = write(fd_, pattern + sent_ % period, next_size(total, largest));
            require(done > 0, "write failed");
            sent_ += done;
            total -= done;
        }
    }
    void check(std::uint64_t total, std::size_t largest) {
        while (total != 0) {
            const ssize_t done = read(fd_, received, next_size(total, largest));
            require(done > 0, "the stream is short");
            require(std::memcmp(received, pattern + checked_ % period, done) == 0, "wrong bytes");
            checked_ += done;
            total -= done;
        }
    }

private:
    std::size_t next_size(std::uint64_t left, std::size_t largest) {
        const std::size_t scale = std::max<std::size_t>(largest >> next_random(random_) % 12, 1);
        return std::min<std::uint64_t>(left, 1 + next_random(random_) % scale);
    }

    int fd_;
    std::uint64_t sent_;
    std::uint64_t checked_;
    std::uint64_t random_ = 7;
};

void exchange(int fd, Request request, bool is_client) {
    Channel channel(fd, is_client);
    const std::uint64_t rounds = request.mode == Mode::volley ? request.count : 1;
    const std::uint64_t bytes = request.mode == Mode::volley ? 7 : request.count;
    const std::size_t largest = request.mode == Mode::bulk ? largest_write : 1;
    for (std::uint64_t round = 0; round < rounds; ++round) {
        if (is_client) channel.send(bytes, largest);
        channel.check(bytes, largest_write);
        if (!is_client) channel.send(bytes, largest);
    }
    if (is_client) require(shutdown(fd, SHUT_WR) == 0, "shutdown failed");
    require(read(fd, received, 1) == 0, "no end of stream");
    require(close(fd) == 0, "close failed");
}

void answer(int fd) {
    Request request{};
    require(recv(fd, &request, sizeof request, MSG_WAITALL) == sizeof request, "no request");
    exchange(fd, request, false);
}

void serve(int listener, const addrinfo& address, std::uint64_t connections, bool forking) {
    const int on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    require(bind(listener, address.ai_addr, address.ai_addrlen) == 0, "bind failed");
    require(listen(listener, 8) == 0, "listen failed");
    for (std::uint64_t i = 0; i < connections; ++i) {
        const int fd = accept(listener, nullptr, nullptr);
        require(fd >= 0, "accept failed");
        if (!forking) {
            answer(fd);
        } else if (fork() == 0) {
            answer(fd);
            std::exit(0);
        } else {
            close(fd);
        }
    }
    for (int status = 0; wait(&status) > 0;) require(status == 0, "a child failed");
}

}  // namespace

int main(int argc, char** argv) {
    require(argc == 5, "usage: serve|fork-serve|bulk|volley ADDRESS PORT COUNT");
    const std::string_view verb = argv[1];
    const std::uint64_t count = std::strtoull(argv[4], nullptr, 10);
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* address = nullptr;
    require(getaddrinfo(argv[2], argv[3], &hints, &address) == 0, "bad address");
    make_pattern();

    const int fd = socket(address->ai_family, SOCK_STREAM, 0);
    require(fd >= 0, "socket failed");
    if (verb.ends_with("serve")) {
        serve(fd, *address, count, verb == "fork-serve");
    } else {
        const Request request{verb == "volley" ? Mode::volley : Mode::bulk, count};
        require(connect(fd, address->ai_addr, address->ai_addrlen) == 0, "connect failed");
        require(write(fd, &request, sizeof request) == sizeof request, "write failed");
        exchange(fd, request, true);
    }
    freeaddrinfo(address);
}
