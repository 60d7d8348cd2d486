// An epoll set that another process has too.
#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

enum class Parting : std::uint8_t { close_socket, close_set, exit, exec, kill };

void part(Parting parting, int fd, Epoll& set) {
    if (parting == Parting::close_socket) close(fd);
    if (parting == Parting::close_set) set.fd.close();
    if (parting == Parting::exit) _exit(0);
    if (parting == Parting::exec) execlp("true", "true", nullptr);
    if (parting == Parting::kill) raise(SIGKILL);
}

// Keeps a request of a random size in flight on each of its connections to an echo server.
class EventLoop {
public:
    EventLoop(const Address& server, std::size_t count, std::uint64_t seed) : random_(seed) {
        must(fcntl(set_.fd, F_SETFD, FD_CLOEXEC), "F_SETFD");
        while (connections_.size() < count) {
            Connection& connection = connections_.emplace_back(dial(server, SOCK_CLOEXEC));
            follow_promotion(connection.fd);
            set_option(connection.fd, IPPROTO_TCP, TCP_NODELAY, 1);
            epoll_event event{EPOLLIN | EPOLLOUT | EPOLLET, {&connection}};
            must(epoll_ctl(set_.fd, EPOLL_CTL_ADD, connection.fd, &event), "epoll_ctl");
        }
    }

    void start(unsigned requests) {
        for (Connection& connection : connections_) {
            connection.requests = requests;
            serve(connection);
        }
    }
    // False once every reply has come.
    bool step() {
        if (std::ranges::all_of(connections_, &Connection::is_done)) return false;
        epoll_event event{};
        expect(epoll_wait(set_.fd, &event, 1, patience_ms) == 1, "an edge");
        serve(*static_cast<Connection*>(event.data.ptr));
        return true;
    }

private:
    struct Connection {
        explicit Connection(Fd connected) : fd(std::move(connected)) {}
        [[nodiscard]] bool is_done() const { return requests == 0 && received == due; }

        Fd fd;
        unsigned requests = 0;
        std::uint64_t due = 0;
        std::uint64_t sent = 0;
        std::uint64_t received = 0;
    };

    void serve(Connection& c) {
        std::string reply(1 << 17, 0);
        const std::size_t count = moved(recv(c.fd, reply.data(), reply.size(), MSG_DONTWAIT));
        verify(c.received, std::string_view(reply).substr(0, count));
        c.received += count;
        if (c.received == c.due && c.requests != 0) {
            --c.requests;
            c.due += random_.size(16);
        }
        const std::string_view rest = pattern(c.sent, c.due - c.sent);
        if (!rest.empty()) c.sent += moved(send(c.fd, rest.data(), rest.size(), MSG_DONTWAIT));
    }

    Random random_;
    Epoll set_;
    std::list<Connection> connections_;
};

}  // namespace

TEST_CASE("a set that another process inherits or receives reports there", "[epoll]") {
    const Pair p(Start::leaves_lane);
    Epoll set;
    const UnixPair channel;
    Child child;
    SECTION("by fork") {
        set.add(p.b, EPOLLIN);
        child = Child([&] { REQUIRE(set.wait_for(p.b) == EPOLLIN); });
    }
    SECTION("by SCM_RIGHTS") {
        child = Child([&] {
            set.fd = receive_descriptor(channel.b);
            REQUIRE(set.wait_for(p.b) == EPOLLIN);
        });
        set.add(p.b, EPOLLIN);
        send_descriptor(channel.a, set.fd);
    }
    put(p.a, "x");
    REQUIRE(child.wait() == 0);
    REQUIRE(take(p.b, 1) == "x");
}

TEST_CASE("a child keeps the registrations that its parent lets go of", "[epoll][fork]") {
    const Parting parting = GENERATE(Parting::close_socket, Parting::close_set, Parting::exit,
                                     Parting::exec, Parting::kill);
    const std::uint32_t trigger = GENERATE(0U, +EPOLLET, +EPOLLONESHOT);
    const bool has_fired = GENERATE(false, true);
    CAPTURE(parting, trigger, has_fired);
    if (parting == Parting::kill && result_of_death() != 0) return;
    const Gate has_parted;
    const Gate child_starts;
    Remote remote([&](int fd) {
        must(fcntl(fd, F_SETFD, FD_CLOEXEC), "F_SETFD");
        Epoll set;
        must(fcntl(set.fd, F_SETFD, FD_CLOEXEC), "F_SETFD");
        set.add(fd, EPOLLIN | trigger);
        REQUIRE(set.wait_for(fd) == EPOLLIN);
        REQUIRE(take(fd, 1) == "a");
        if (!has_fired) set.modify(fd, EPOLLIN | trigger);
        REQUIRE(set.wait_for(fd, 0) == 0);
        if (must(fork(), "fork") != 0) {
            part(parting, fd, set);
            has_parted.open();
            sleep_forever();
        }
        child_starts.wait();
        REQUIRE(set.control(EPOLL_CTL_ADD, fd) == -EEXIST);
        if (has_fired && trigger == EPOLLONESHOT) {
            REQUIRE(set.quiet());
            set.modify(fd, EPOLLIN | trigger);
        }
        REQUIRE(set.wait_for(fd) == EPOLLIN);
        const std::string request = take(fd, 1);
        REQUIRE(set.control(EPOLL_CTL_DEL, fd) == 0);
        put(fd, request);
    });
    put(remote.fd, "a");
    if (parting <= Parting::close_set) {
        has_parted.wait();
    } else {
        remote.child.wait();
    }
    child_starts.open();
    put(remote.fd, "b");
    REQUIRE(take(remote.fd, 1) == "b");
}

TEST_CASE("a busy event loop goes on in its child", "[epoll][fork]") {
    const std::string way = GENERATE("exit", "exec", "close", "daemon");
    const std::uint64_t seed = GENERATE(0U, 1U) + first_seed();
    CAPTURE(way, seed);
    constexpr std::size_t count = 12;
    const Listener listener;
    const Shared<std::atomic<bool>> finished;
    Child parent([&] {
        EventLoop loop(listener.address, count, seed);
        loop.start(12);
        for (int i = 0; i < 40; ++i) loop.step();
        if (way == "daemon") {
            must(daemon(1, 1), "daemon");
        } else if (must(fork(), "fork") != 0) {
            if (way == "exit") _exit(0);
            if (way == "exec") execlp("true", "true", nullptr);
            return;
        }
        while (loop.step()) {
        }
        *finished = true;
    });
    std::list<Fd> accepted;
    std::list<Background> echoes;
    while (echoes.size() < count) {
        const int fd = accepted.emplace_back(listener.accept());
        lead_promotion(fd);
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        echoes.emplace_back([fd] { return echo(fd), 0; });
    }
    REQUIRE(parent.wait() == 0);
    for (Background& thread : echoes) thread.get();
    REQUIRE(*finished);
}

TEST_CASE("a child that was refused behind its stopped parent gets an edge", "[epoll][fork]") {
    const Listener listener;
    const Gate child_starts;
    Child parent([&] {
        const Fd fd = dial(listener.address);
        Epoll set;
        set.add(fd, EPOLLOUT | EPOLLET);
        Child child([&] {
            child_starts.wait();
            while (result(send(fd, "c", 1, MSG_DONTWAIT)) == -EAGAIN)
                REQUIRE(set.wait_for(fd) == EPOLLOUT);
        });
        set.fd.close();
        follow_promotion(fd);
        put(fd, "ab");
        raise(SIGSTOP);
        REQUIRE(child.wait() == 0);
    });
    const Fd fd = listener.accept();
    lead_promotion(fd);
    REQUIRE(eventually([&] { return is_in_state(parent.pid(), 'T'); }));
    child_starts.open();
    // Longer than the child waits for an answer.
    sleep_ms(800);
    parent.resume();
    REQUIRE(parent.wait() == 0);
    REQUIRE(take(fd, 3) == "abc");
}

TEST_CASE("a parent and its child take turns to arm a one-shot", "[epoll][fork]") {
    const Pair p(Start::leaves_lane);
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLONESHOT);
    put(p.a, "x");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    const auto fires_again = [&] {
        set.modify(p.b, EPOLLIN | EPOLLONESHOT);
        REQUIRE(set.wait_for(p.b) == EPOLLIN);
        REQUIRE(set.quiet());
    };
    REQUIRE(Child(fires_again).wait() == 0);
    fires_again();
}

TEST_CASE("a child does not bring back a registration that its parent deleted", "[epoll][fork]") {
    const Pair p(Start::leaves_lane);
    const Epoll set;
    set.add(p.b, EPOLLIN);
    put(p.a, "x");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    const Gate deleted;
    Child child([&] {
        deleted.wait();
        REQUIRE(set.quiet());
    });
    REQUIRE(set.control(EPOLL_CTL_DEL, p.b) == 0);
    deleted.open();
    REQUIRE(child.wait() == 0);
    REQUIRE(set.quiet());
}

}  // namespace rs::test
