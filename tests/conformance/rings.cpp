// An io_uring that is made and entered through syscall(), as libuv's is, or through liburing.
#include <liburing.h>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// liburing only maps it and fills in requests.
class SeenRing {
public:
    SeenRing() {
        io_uring_params parameters{};
        const long fd = syscall(SYS_io_uring_setup, 4, &parameters);
        if (fd < 0) skip("io_uring is switched off on this host");
        expect(io_uring_queue_mmap(static_cast<int>(fd), &parameters, &ring_) == 0, "its queues");
    }

    io_uring_sqe* request() {
        const unsigned place = *ring_.sq.ktail & *ring_.sq.kring_mask;
        ring_.sq.array[place] = place;
        return &ring_.sq.sqes[place];
    }
    // Submits that request, and gives its result.
    int run() {
        io_uring_smp_store_release(ring_.sq.ktail, *ring_.sq.ktail + 1);
        must(syscall(SYS_io_uring_enter, ring_.ring_fd, 1, 1, IORING_ENTER_GETEVENTS, 0, 0),
             "entry");
        const int outcome = ring_.cq.cqes[*ring_.cq.khead & *ring_.cq.kring_mask].res;
        io_uring_cq_advance(&ring_, 1);
        return outcome;
    }
    int control(const Epoll& set, int operation, int fd, std::uint32_t events) {
        epoll_event event{events, {.fd = fd}};
        io_uring_prep_epoll_ctl(request(), set.fd, fd, operation, &event);
        return run();
    }
    [[nodiscard]] int fd() const { return ring_.ring_fd; }

private:
    io_uring ring_{};
};

}  // namespace

TEST_CASE("a ring for files and epoll_ctl leaves the lanes alone", "[rings]") {
    SeenRing ring;
    const Pair p;
    const Fd file = file_with("text");
    char got[4];
    io_uring_prep_read(ring.request(), file, got, sizeof got, 0);
    REQUIRE(ring.run() == 4);

    const Epoll set;
    REQUIRE(ring.control(set, EPOLL_CTL_MOD, p.b, EPOLLIN) == -ENOENT);
    REQUIRE(ring.control(set, EPOLL_CTL_ADD, p.b, EPOLLIN) == 0);
    REQUIRE(ring.control(set, EPOLL_CTL_ADD, p.b, EPOLLOUT) == -EEXIST);
    REQUIRE(set.quiet());
    put(p.a, "x");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    REQUIRE(take(p.b, 1) == "x");
    REQUIRE(ring.control(set, EPOLL_CTL_MOD, p.b, EPOLLOUT) == 0);
    REQUIRE(set.wait_for(p.b) == EPOLLOUT);
    REQUIRE(ring.control(set, EPOLL_CTL_DEL, p.b, 0) == 0);
    REQUIRE(set.quiet());
}

TEST_CASE("a socket that is named in a ring goes back to the kernel, and no other", "[rings]") {
    SeenRing ring;
    const Pair other;
    Pair p(Start::leaves_lane);
    put(p.a, "one,");
    io_uring_prep_send(ring.request(), p.a, "two", 3, 0);
    REQUIRE(ring.run() == 3);
    io_uring_prep_close(ring.request(), p.a.release());
    REQUIRE(ring.run() == 0);
    REQUIRE(take_to_end(p.b) == "one,two");
    REQUIRE(talks(other.a, other.b));
}

TEST_CASE("a ring's registered files see the same stream", "[rings]") {
    SeenRing ring;
    const Pair p(Start::leaves_lane);
    put(p.a, "one,");
    const int fd = p.a;
    REQUIRE(syscall(SYS_io_uring_register, ring.fd(), IORING_REGISTER_FILES, &fd, 1) == 0);
    io_uring_prep_send(ring.request(), 0, "two", 3, 0);
    io_uring_sqe_set_flags(ring.request(), IOSQE_FIXED_FILE);
    REQUIRE(ring.run() == 3);
    REQUIRE(take(p.b, 7) == "one,two");
}

TEST_CASE("liburing costs only the sockets that are named in its requests", "[rings]") {
    io_uring ring{};
    if (io_uring_queue_init(4, &ring, 0) != 0) skip("io_uring is switched off on this host");
    if ((ring.features & IORING_FEAT_EXT_ARG) == 0) skip("this kernel's liburing submits unseen");
    const auto run = [&] {
        io_uring_cqe* done = nullptr;
        expect(io_uring_submit_and_wait(&ring, 1) == 1, "a submission");
        while (io_uring_wait_cqe(&ring, &done) != 0) continue;
        const int outcome = done->res;
        io_uring_cqe_seen(&ring, done);
        return outcome;
    };
    const Fd file = file_with("text");
    char got[4];
    const Pair p(Start::leaves_lane);
    {
        const Pair other;
        io_uring_prep_read(io_uring_get_sqe(&ring), file, got, sizeof got, 0);
        REQUIRE(run() == 4);
        put(p.a, "one,");
        io_uring_prep_send(io_uring_get_sqe(&ring), p.a, "two", 3, 0);
        REQUIRE(run() == 3);
        REQUIRE(take(p.b, 7) == "one,two");
        REQUIRE(talks(other.a, other.b));
    }
    Pair registered(Start::leaves_lane);
    put(registered.b, "last");
    await_queued(registered.a, 4);
    const int fd = registered.a;
    REQUIRE(io_uring_register_files(&ring, &fd, 1) == 0);
    registered.a.close();
    io_uring_sqe* request = io_uring_get_sqe(&ring);
    io_uring_prep_recv(request, 0, got, sizeof got, MSG_WAITALL);
    io_uring_sqe_set_flags(request, IOSQE_FIXED_FILE);
    REQUIRE(run() == 4);
    REQUIRE(std::string_view(got, 4) == "last");
}

TEST_CASE("a child that uses its parent's ring sees the same stream", "[rings]") {
    SeenRing ring;
    const Pair p(Start::leaves_lane);
    put(p.a, "one,");
    io_uring_prep_send(ring.request(), p.a, "two", 3, 0);
    REQUIRE(Child([&] { REQUIRE(ring.run() == 3); }).wait() == 0);
    REQUIRE(take(p.b, 7) == "one,two");
}

}  // namespace rs::test
