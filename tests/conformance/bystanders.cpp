// Threads that go on with their connections while another thread does something to the whole
// process.
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// Gives the descriptor that `make` returns, once the process has one to spare.
Fd despite_shortage(const std::function<int()>& make) {
    int fd = -1;
    expect(eventually([&] { return (fd = make()) >= 0; }), "a descriptor");
    return Fd(fd);
}

// A client's side of one connection, driven by edges.
class Conversation {
public:
    explicit Conversation(const Address& server)
        : fd_(despite_shortage(
              [&] { return socket(server.family(), SOCK_STREAM | SOCK_CLOEXEC, 0); })),
          set_(despite_shortage([] { return epoll_create1(EPOLL_CLOEXEC); })) {
        must(connect(fd_, server.get(), server.length), "connect");
        set_option(fd_, IPPROTO_TCP, TCP_NODELAY, 1);
        epoll_event event{EPOLLIN | EPOLLOUT | EPOLLET, {}};
        must(epoll_ctl(set_, EPOLL_CTL_ADD, fd_, &event), "epoll_ctl");
    }

    [[nodiscard]] int fd() const { return fd_; }

    void exchange(std::size_t size) {
        const std::string_view request = pattern(size, size);
        std::string reply(size, 0);
        for (std::size_t sent = 0, received = 0; received < size;) {
            const std::size_t before = sent + received;
            sent += moved(send(fd_, request.data() + sent, size - sent, MSG_DONTWAIT));
            received += moved(recv(fd_, reply.data() + received, size - received, MSG_DONTWAIT));
            if (sent + received == before) await_edge();
        }
        verify(size, reply);
    }

private:
    void await_edge() const {
        epoll_event event{};
        expect(epoll_wait(set_, &event, 1, patience_ms) != 0, "an edge");
    }

    Fd fd_;
    Fd set_;
};

// Fails if any connection ends in a reset, or stalls for good.
class Bystanders {
public:
    explicit Bystanders(unsigned size_bits) {
        for (unsigned seed = 0; seed < thread_count; ++seed)
            threads_.emplace_back([=, this] { return converse(Random(seed), size_bits), 0; });
    }
    ~Bystanders() {
        stops_ = true;
        for (Background& thread : threads_) eventually([&] { return thread.done(); });
    }

    [[nodiscard]] bool used_lane() const { return used_lane_; }
    void finish() {
        stops_ = true;
        for (Background& thread : threads_) thread.get();
        const auto all_ended = [this] { return endings_->clean + endings_->other == connections_; };
        REQUIRE(eventually(all_ended));
        REQUIRE(endings_->other == 0);
    }

private:
    static constexpr unsigned thread_count = 3;
    struct Endings {
        std::atomic<unsigned> clean;
        std::atomic<unsigned> other;
    };

    void converse(Random random, unsigned size_bits) {
        for (; !stops_; ++connections_) {
            Conversation conversation(listener_.address);
            for (std::size_t left = random.size(8); left != 0; --left)
                conversation.exchange(random.size(size_bits));
            if (on_path(conversation.fd())) used_lane_ = true;
        }
    }

    void serve() const {
        for (std::string bytes(1 << 16, 0);;) {
            const Fd fd = listener_.accept();
            set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
            long count = 0;
            while ((count = read(fd, bytes.data(), bytes.size())) > 0)
                put(fd, std::string_view(bytes).substr(0, count));
            ++(count == 0 ? endings_->clean : endings_->other);
        }
    }

    Listener listener_;
    Shared<Endings> endings_;
    Child server_{[this] {
        std::list<Background> threads;
        for (unsigned i = 0; i < thread_count; ++i)
            threads.emplace_back([this] { return serve(), 0; });
        sleep_forever();
    }};
    std::atomic<unsigned> connections_{0};
    std::atomic<bool> stops_{false};
    std::atomic<bool> used_lane_{false};
    std::list<Background> threads_;
};

void repeat_among_bystanders(unsigned size_bits, int rounds, const std::function<void()>& act) {
    restart_with({"RS_PROMOTE_AFTER"});
    Bystanders bystanders(size_bits);
    REQUIRE(eventually([&] { return bystanders.used_lane(); }));
    // Our timers run for a second or two. A busy machine may cause a few stalls of its own.
    int stalls = 0;
    for (int round = 0; round < rounds && stalls < 3; ++round) {
        sleep_ms(round % 3);
        const std::int64_t start = now_ms();
        act();
        stalls += now_ms() - start > 500 ? 1 : 0;
    }
    bystanders.finish();
    REQUIRE(stalls < 3);
}

}  // namespace

TEST_CASE("seteuid does not wait for other threads' connections", "[bystanders][one-host]") {
    repeat_among_bystanders(GENERATE(6, 19), 300, [] { must(seteuid(geteuid()), "seteuid"); });
}

TEST_CASE("a close during another thread's exec is no reset", "[bystanders]") {
    Remote remote([](int fd) {
        must(fcntl(fd, F_SETFD, FD_CLOEXEC), "F_SETFD");
        await_queued(fd, 1);
        std::atomic<int> supervisor{-1};
        Background execer([&] {
            supervisor =
                install_unseen_filter({SYS_execve}, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
            return execl("/bin/true", "true", nullptr);
        });
        REQUIRE(eventually([&] { return supervisor >= 0; }));
        await(supervisor, POLLIN);
        REQUIRE(take(fd, 1) == "x");
        close(fd);
        close(supervisor);
        REQUIRE(execer.get() == -1);
    });
    put(remote.fd, "x");
    REQUIRE(try_recv(remote.fd) == 0);
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("what is written during another thread's exec or exit arrives", "[bystanders]") {
    const long call = GENERATE(SYS_execve, SYS_exit_group);
    CAPTURE(call);
    constexpr std::size_t size = 20'000;
    const Listener listener;
    Remote remote([&](int earlier) {
        must(fcntl(earlier, F_SETFD, FD_CLOEXEC), "F_SETFD");
        std::atomic<int> supervisor{-1};
        const Background leaver([&] {
            supervisor = install_unseen_filter({call}, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
            if (call == SYS_exit_group) _exit(0);
            return execl("/bin/true", "true", nullptr);
        });
        REQUIRE(eventually([&] { return supervisor >= 0; }));
        seccomp_notif request{};
        must(ioctl(supervisor, SECCOMP_IOCTL_NOTIF_RECV, &request), "the held call");
        const Fd later = dial(listener.address);
        for (const int fd : {earlier, int{later}}) {
            for (int i = 0; i < 200; ++i, sleep_ms(1)) put(fd, "?"), take(fd, 1);
            put(fd, ".");
            put_pattern(fd, size);
        }
        seccomp_notif_resp answer{request.id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        must(ioctl(supervisor, SECCOMP_IOCTL_NOTIF_SEND, &answer), "letting it go on");
        sleep_forever();
    });
    const Fd later = listener.accept();
    for (const int fd : {int{remote.fd}, int{later}}) {
        while (take(fd, 1) == "?") put(fd, "!");
    }
    REQUIRE(remote.child.wait() == 0);
    for (const int fd : {int{remote.fd}, int{later}}) {
        take_pattern(fd, size);
        REQUIRE(try_recv(fd) == 0);
    }
}

TEST_CASE("running out of descriptors stalls no other thread", "[bystanders][one-host]") {
    set_limit(RLIMIT_NOFILE, 256);
    repeat_among_bystanders(19, 500, exhaust_descriptors);
}

}  // namespace rs::test
