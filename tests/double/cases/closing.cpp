// Whole TCP sockets on an RC lane, whose messages TCP's can be made to overtake.
#include "core/base/sys.hpp"
#include "core/stream/create.hpp"
#include "rspreload.h"
#include "tests/double/cases/rig.hpp"

namespace rs::test_double {
namespace {

constexpr config::Policy eager{.via_shm = false, .promote_after = 0};

// What the hooks would do for a program.
class Tcp {
public:
    explicit Tcp(int fd) : fd_(fd), socket_(stream::create(fd, eager)) { socket_->use(); }
    ~Tcp() { close(); }
    Tcp(const Tcp&) = delete;
    Tcp& operator=(const Tcp&) = delete;

    Socket* operator->() const { return socket_.get(); }
    [[nodiscard]] int fd() const { return fd_; }
    void close() {
        if (!socket_) return;
        std::exchange(socket_, {})->close();
        ::close(fd_);
    }
    // Once both directions could be on the lane, and neither has carried a byte.
    bool is_promoted() {
        socket_->review_wait();
        rspreload_info info{};
        socklen_t length = sizeof info;
        socket_->get_option(fd_, RSPRELOAD_SOL, RSPRELOAD_INFO, &info, &length);
        return info.reason[0] == 0;
    }
    ssize_t send(std::string text) {
        iovec piece{text.data(), text.size()};
        return socket_->send({nullptr, 0, &piece, 1, nullptr, 0, 0}, 0);
    }
    // The bytes, or else the result as a number.
    std::string receive() {
        char buffer[64];
        iovec piece{buffer, sizeof buffer};
        msghdr message{nullptr, 0, &piece, 1, nullptr, 0, 0};
        const ssize_t size = socket_->managed() ? socket_->receive(message, 0)
                                                : sys::call(SYS_recvmsg, fd_, &message, 0);
        return size > 0 ? std::string(buffer, size) : std::to_string(size);
    }

private:
    int fd_;
    base::Ref<Socket> socket_;
};

int bound_to(const char* host) {
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    const base::Address name = address(host);
    REQUIRE(bind(fd, name.get(), name.length()) == 0);
    return fd;
}

}  // namespace

TEST_CASE("a close is no reset for bytes that were read, and then resent", "[rc]") {
    Rig rig(Link::roce, 0);
    {
        const int listener = bound_to(host_b);
        REQUIRE(listen(listener, 1) == 0);
        const base::Address name = base::Address::local_of(listener);
        Tcp client(bound_to(host_a));
        REQUIRE(client->connect(client.fd(), name.get(), name.length()) == 0);
        Tcp server(accept(listener, nullptr, nullptr));
        close(listener);
        REQUIRE(eventually([&] { return int{client.is_promoted()} + server.is_promoted() == 2; }));
        REQUIRE(client.send("request") == 7);
        REQUIRE(server.receive() == "request");

        // The server's STOP and the client's resend cross. A close leaves only microseconds for
        // that between its own two steps, and a failed exec leaves as long as the case needs.
        rig.pause(true);
        REQUIRE(server.send("reply") == 5);
        server->process_execing();
        server->exec_failed();
        client->evict(status::Reason::requested);
        server.close();
        rig.pause(false);

        CHECK(client.receive() == "reply");
        CHECK(client.receive() == "0");
    }
    CHECK(rig.faults() == "");
}

}  // namespace rs::test_double
