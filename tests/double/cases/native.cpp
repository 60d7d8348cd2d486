// Native sockets: whom a listener admits, and AF_IB on an InfiniBand link, which the lab lacks.
#include <rdma/rsocket.h>

#include <cstring>

#include "core/native/create.hpp"
#include "core/native/ib_address.hpp"
#include "tests/double/cases/rig.hpp"

namespace rs::test_double {
namespace {

constexpr config::Policy policy{.require = true, .promote_after = {}};

// What the hooks would do for a program.
class Program {
public:
    explicit Program(int domain = AF_IB)
        : fd_(socket(AF_INET, SOCK_STREAM, 0)), socket_(native::create(fd_, domain, policy)) {
        socket_->use();
    }
    explicit Program(Accepted accepted) : fd_(accepted.fd), socket_(std::move(accepted.socket)) {}
    ~Program() {
        if (socket_) socket_->close();
        close(fd_);
    }
    Program(const Program&) = delete;
    Program& operator=(const Program&) = delete;

    int bind(const sockaddr_ib& name) { return socket_->bind(fd_, any(name), sizeof name); }
    int connect(const sockaddr_ib& name) { return socket_->connect(fd_, any(name), sizeof name); }
    int bind(const base::Address& name) { return socket_->bind(fd_, name.get(), name.length()); }
    int connect(const base::Address& name) {
        return socket_->connect(fd_, name.get(), name.length());
    }
    int tie_to(const std::string& name) {
        return socket_->set_option(fd_, SOL_SOCKET, SO_BINDTODEVICE, name.data(), name.size());
    }
    [[nodiscard]] std::uint16_t port() const { return base::Address::local_of(fd_).port(); }
    int listen() { return socket_->listen(fd_, 1); }
    Accepted accept() { return socket_->accept(fd_, nullptr, nullptr, 0); }
    sockaddr_ib name(decltype(&Socket::local_name) call) {
        sockaddr_ib result{};
        socklen_t length = sizeof result;
        CHECK((*socket_.*call)(fd_, reinterpret_cast<sockaddr*>(&result), &length) == 0);
        CHECK(length == sizeof result);
        return result;
    }
    ibv_path_data route() {
        ibv_path_data path{};
        socklen_t length = sizeof path;
        CHECK(socket_->get_option(fd_, SOL_RDMA, RDMA_ROUTE, &path, &length) == 0);
        return path;
    }
    int set_route(const ibv_path_data& path) {
        return socket_->set_option(fd_, SOL_RDMA, RDMA_ROUTE, &path, sizeof path);
    }
    bool reaches(Program& other) {
        char text[] = "hello";
        iovec vector{text, sizeof text};
        msghdr message{};
        message.msg_iov = &vector;
        message.msg_iovlen = 1;
        if (socket_->send(message, 0) != sizeof text) return false;
        text[0] = 0;
        return other.socket_->receive(message, MSG_WAITALL) == sizeof text && text[0] == 'h';
    }

private:
    static const sockaddr* any(const sockaddr_ib& name) {
        return reinterpret_cast<const sockaddr*>(&name);
    }

    int fd_;
    base::Ref<Socket> socket_;
};

bool has_gid(const sockaddr_ib& name, const ibv_gid& gid) {
    return std::memcmp(&name.sib_addr, &gid, sizeof gid) == 0;
}

TEST_CASE("a listener admits from another host only whom the kernel would", "[native]") {
    Rig rig(GENERATE(Link::roce, Link::iwarp, Link::infiniband), 0);
    const auto dial = [](const Program& listener) {
        return Program(AF_INET).connect(address(far_b, listener.port()));
    };
    {
        Program local(AF_INET);
        REQUIRE((local.bind(address("127.0.0.1")) == 0 && local.listen() == 0));
        CHECK(dial(local) == -ECONNREFUSED);

        Program open(AF_INET);
        REQUIRE((open.bind(address("0.0.0.0")) == 0 && open.listen() == 0));
        CHECK(dial(open) == 0);
        Program confined(AF_INET);
        REQUIRE(confined.bind(address("127.0.0.1")) == 0);
        CHECK(confined.connect(address(far_b, open.port())) < 0);
        // Before Linux 5.7 this needs a privilege.
        if (open.tie_to("lo") == 0) CHECK(dial(open) == -ECONNREFUSED);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a dial soon asks again for a neighbour whose answer was missed", "[native]") {
    Rig rig(GENERATE(Link::roce, Link::iwarp), 0);
    {
        Program listener(AF_INET);
        REQUIRE((listener.bind(address("0.0.0.0")) == 0 && listener.listen() == 0));
        rig.miss_neighbour();
        CHECK(Program(AF_INET).connect(address(far_b, listener.port())) == 0);
    }
    CHECK(rig.counts().address_wait_ms == 100);
    CHECK(rig.faults() == "");
}

TEST_CASE("a request from another host cannot claim a loopback address", "[native]") {
    Rig rig(GENERATE(Link::roce, Link::infiniband), 0);
    {
        Program listener(AF_INET);
        REQUIRE((listener.bind(address("0.0.0.0")) == 0 && listener.listen() == 0));
        // The rig's two cards have these two addresses.
        CHECK(Program(AF_INET).connect(address(host_b, listener.port())) == -ECONNREFUSED);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("AF_IB sockets connect on InfiniBand, by resolved and by given routes", "[native]") {
    if (!native::local_ports().empty()) {
        WARN("skipped: this host's real ports would decide how a GID is mapped");
        return;
    }
    Rig rig(Link::infiniband, 0);
    {
        sockaddr_ib target = native::ib_from_cm({});
        const ibv_gid gid = rig.gid(1);
        std::memcpy(&target.sib_addr, &gid, sizeof gid);
        Program listener;
        REQUIRE(listener.bind(target) == 0);
        target = listener.name(&Socket::local_name);
        CHECK(be64toh(target.sib_sid) >> 16 == RDMA_PS_TCP);
        CHECK((be64toh(target.sib_sid) & 0xffff) != 0);

        Program client;
        CHECK(client.connect(target) == -ECONNREFUSED);
        REQUIRE(listener.listen() == 0);
        REQUIRE(client.connect(target) == 0);
        Program server(listener.accept());
        CHECK((client.reaches(server) && server.reaches(client)));
        CHECK(has_gid(client.name(&Socket::peer_name), gid));
        CHECK(server.name(&Socket::local_name).sib_sid == target.sib_sid);

        const ibv_path_data path = client.route();
        CHECK(std::memcmp(&path.path.dgid, &gid, sizeof gid) == 0);
        const std::uint64_t queries = rig.counts().route_queries;
        Program routed;
        REQUIRE(routed.set_route(path) == 0);
        REQUIRE(routed.connect(target) == 0);
        Program second(listener.accept());
        CHECK(routed.reaches(second));
        CHECK(rig.counts().paths_given == 1);
        CHECK(rig.counts().route_queries == queries);

        Program misrouted;
        REQUIRE(misrouted.set_route({}) == 0);
        CHECK(misrouted.connect(target) < 0);
    }
    CHECK(rig.faults() == "");
}

}  // namespace
}  // namespace rs::test_double
