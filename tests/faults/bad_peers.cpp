// Peers that break the shared-memory protocol, and strangers at the rendezvous. The formats are
// spelt out here, apart from the library's, so that a change to them is noticed.
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>
#include <sstream>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr std::size_t header_size = 1792;
constexpr std::size_t lane_size = (64 + 2 * 256 + 2 * 4096) << 10;
constexpr std::size_t link_size = 2 * 270336;
// A link's counters, its requests and its first bells.
constexpr std::size_t busy_part = 4 * 8448;

struct Message {
    enum Kind : std::uint32_t { hello = 1, offer, accept };
    std::uint32_t magic = 0x6d687372;
    std::uint32_t version = 7;
    std::uint32_t kind = hello;
    std::uint32_t is_client = 1;
    std::uint64_t process = 42;
    std::uint64_t link = 0;
    std::uint32_t syn[2] = {0, ~0U};
    std::uint64_t nonce = 0;
    std::uint32_t address_length = 0;
    sockaddr_in6 address{};
};

constexpr std::uint64_t dialler_bit = 1ULL << 32;

std::uint64_t inode_of(int fd) {
    struct stat status {};
    must(fstat(fd, &status), "fstat");
    return status.st_ino;
}

void enter_claim(int set, int socket, std::uint64_t tag) {
    epoll_event entry{0, {.u64 = tag}};
    must(unseen_call(SYS_epoll_ctl, set, EPOLL_CTL_ADD, socket, word(&entry)), "epoll_ctl");
}

// A dialler's end of a rendezvous, and the set in which it claims sockets.
struct Dialler {
    explicit Dialler(std::uint32_t name) : tag(std::uint64_t{name} << 33 | dialler_bit) {
        sockaddr_un own{AF_UNIX, {}};
        const int size = std::snprintf(own.sun_path + 1, 40, "rspreload/from/%08x", name);
        must(
            bind(fd, reinterpret_cast<sockaddr*>(&own), offsetof(sockaddr_un, sun_path) + 1 + size),
            "bind");
        tag |= inode_of(fd);
        claim(fd);
    }
    void claim(int socket) const { enter_claim(set, socket, tag); }

    Fd fd{must(socket(AF_UNIX, SOCK_SEQPACKET, 0), "socket")};
    Fd set{must(unseen_call(SYS_epoll_create1, 0), "epoll_create1")};
    std::uint64_t tag;
};

// A connection between the library and a socket that it does not know, whose part a test plays.
struct Meeting {
    Meeting() {
        std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "rspreload/shm/%s:%d/%s:%d",
                      loopback, Address::local(theirs).port(), loopback, listener.address.port());
        length = offsetof(sockaddr_un, sun_path) + 1 + std::strlen(name.sun_path + 1);
    }
    [[nodiscard]] Fd take_name() const {
        Fd fd(must(socket(AF_UNIX, SOCK_SEQPACKET, 0), "socket"));
        must(bind(fd, reinterpret_cast<const sockaddr*>(&name), length), "bind");
        must(listen(fd, 8), "listen");
        return fd;
    }
    [[nodiscard]] Dialler dial_name(std::uint32_t own_name = getpid()) const {
        Dialler dialler(own_name);
        const auto* address = reinterpret_cast<const sockaddr*>(&name);
        expect(eventually([&] { return connect(dialler.fd, address, length) == 0; }), "a listener");
        return dialler;
    }
    // With a wait, not with traffic, which would start a second search after a quick refusal.
    void start_search() const { events_now(ours); }
    // Why the search ended, once the connection has shown that it goes on over TCP.
    [[nodiscard]] std::string outcome() const {
        Info now;
        expect(eventually([&] { return (now = info(ours)).reason != "searching"; }), "an outcome");
        const std::uint64_t before = kernel_received(theirs);
        expect(talks(ours, theirs) && kernel_received(theirs) == before + 4, "an exchange by TCP");
        return now.reason;
    }

    static constexpr const char* loopback = "00000000000000000000ffff7f000001";
    Listener listener{"127.0.0.1"};
    Fd theirs = dial_unseen(listener.address);
    Fd ours = listener.accept();
    sockaddr_un name{AF_UNIX, {}};
    socklen_t length = 0;
};

void tell(int fd, Message message, const std::vector<int>& memory = {},
          std::size_t size = sizeof(Message)) {
    std::string bytes(reinterpret_cast<char*>(&message), sizeof message);
    bytes.resize(size);
    iovec piece{bytes.data(), size};
    std::vector<char> control(memory.empty() ? 0 : CMSG_SPACE(memory.size() * sizeof(int)));
    msghdr header{nullptr, 0, &piece, 1, control.data(), control.size(), 0};
    if (cmsghdr* part = CMSG_FIRSTHDR(&header)) {
        *part = {CMSG_LEN(memory.size() * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        std::memcpy(CMSG_DATA(part), memory.data(), memory.size() * sizeof(int));
    }
    sendmsg(fd, &header, MSG_NOSIGNAL);  // the library may have hung up already
}

struct Heard {
    long bytes;
    bool memory;
    std::uint32_t kind;
};

Heard hear(int fd) {
    Message message;
    iovec piece{&message, sizeof message};
    msghdr header = message_of(&piece, 1);
    const long got = result(recvmsg(fd, &header, 0));
    return {std::max(got, 0L), (header.msg_flags & MSG_CTRUNC) != 0, message.kind};
}

// What a listener's entries in the library's set carry.
std::uint64_t listeners_tag(int fd) {
    sockaddr_un peer{};
    socklen_t length = sizeof peer;
    must(getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &length), "getpeername");
    return std::stoull(std::strrchr(peer.sun_path + 1, '/') + 1, nullptr, 16) << 33 | inode_of(fd);
}

Fd memory_of(std::size_t size, bool sealed = true) {
    Fd fd(must(memfd_create("offer", MFD_ALLOW_SEALING), "memfd_create"));
    must(ftruncate(fd, static_cast<off_t>(size)), "ftruncate");
    if (sealed) must(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "seals");
    return fd;
}

// A second mapping of it, which stays when the library lets go of its own.
std::uint64_t* mapping_named(const std::string& name, std::size_t size) {
    std::istringstream maps(read_file("/proc/self/maps"));
    for (std::string line; std::getline(maps, line);) {
        if (line.find("memfd:" + name) == std::string::npos) continue;
        auto* start = reinterpret_cast<void*>(std::stoull(line, nullptr, 16));
        return static_cast<std::uint64_t*>(mremap(start, 0, size, MREMAP_MAYMOVE));
    }
    fail("no mapping named " + name);
}

// Noise is easy to reject, so most values are near the true one, or at an edge.
void scribble(std::uint64_t* words, std::size_t count, Random& random) {
    constexpr std::size_t words_per_field_group = 16;
    const std::size_t group = random.below(count / words_per_field_group) * words_per_field_group;
    const std::atomic_ref word(
        words[random.one_in(4) ? random.below(count) : group + random.below(3)]);
    const std::uint64_t values[] = {random.next(),
                                    0,
                                    ~0ULL,
                                    random.below(64),
                                    word + random.size(23),
                                    word - random.size(23),
                                    word ^ 1ULL << random.below(64)};
    word = values[random.below(std::size(values))];
}

// Makes every kind of call on a connection whose bytes mean nothing. Returns false at its end.
bool poke(int fd, const Epoll& set, Random& random) {
    send(fd, pattern(0, 1).data(), random.size(19), MSG_DONTWAIT | MSG_NOSIGNAL);
    pollfd entry{fd, POLLIN, 0};
    poll(&entry, 1, 1);
    static_cast<void>(set.wait_for(fd, 0));
    ioctl_value(fd, FIONREAD);
    if (random.one_in(100)) request_return(fd);
    const long got = try_recv(fd, MSG_DONTWAIT | (random.one_in(4) ? MSG_PEEK : 0));
    return got > 0 || got == -EAGAIN;
}

}  // namespace

TEST_CASE("a peer that scribbles over the mapping harms only its own connection", "[bad-peers]") {
    const std::uint64_t rounds = setting("RSTEST_ROUNDS", 1000) / 4;
    const Remote bystander([](int fd) { echo(fd); });
    const std::uint64_t bystander_kernel_bytes = kernel_received(bystander.fd);
    std::uint64_t caught = 0;
    for (std::uint64_t seed = first_seed(); seed < first_seed() + rounds; ++seed) {
        INFO("RSTEST_SEED=" << seed);
        Random random(seed);
        Remote scribbler([&](int fd) {
            std::uint64_t* lane = mapping_named("rspreload-lane", header_size);
            std::uint64_t* bells = mapping_named("rspreload-link", link_size);
            for (int step = 0; step < 20; ++step) {
                send(fd, pattern(0, 1).data(), random.size(19), MSG_DONTWAIT | MSG_NOSIGNAL);
                scribble(lane, header_size / 8, random);
                scribble(bells + random.below(2) * link_size / 16, busy_part / 8, random);
                usleep(100);
            }
            raise(SIGKILL);
        });
        const Epoll set;
        set.add(scribbler.fd, EPOLLIN | EPOLLOUT | EPOLLET);
        await(scribbler.fd, POLLIN);  // it has its mappings, which a return would take away
        while (poke(scribbler.fd, set, random)) expect(echoes(bystander.fd), "an echo");
        caught += info(scribbler.fd).reason == "peer_misbehaved" ? 1 : 0;
        REQUIRE(scribbler.child.wait() == -SIGKILL);
    }
    std::printf("%lu peers, %lu of them caught and reset\n", rounds, caught);
    REQUIRE(caught > 0);
    // If it is held up for long, a pause takes a few of its echoes through TCP.
    REQUIRE(kernel_received(bystander.fd) - bystander_kernel_bytes <
            info(bystander.fd).lane_received / 20);
    REQUIRE(eventually([&] { return echoes(bystander.fd) && on_path(bystander.fd); }));
}

TEST_CASE("a linked process gets no lane for a connection that is not its own", "[bad-peers]") {
    restart_with({"RS_PROMOTE_AFTER"});
    skip_unless_root();
    const Listener listener;
    const Fd client = dial_unseen(listener.address);
    const Fd server = listener.accept();
    const Gate asked;
    const uid_t user = GENERATE(0, 65533);
    const Child stranger([&] {
        become_user(user);
        const Fd own = dial(listener.address);
        follow_promotion(own);
        // It asks in the true client's name, in every place where the server could look.
        const std::uint64_t ports =
            Address::local(client).port() * 65536L + listener.address.port();
        std::uint64_t* link = mapping_named("rspreload-link", link_size);
        for (std::uint64_t* end : {link, link + link_size / 16}) {
            end[16] = 1;
            for (std::size_t request = 0; request < 512; ++request) {
                end[17 + 2 * request] = ports << 32 | 1;
                end[18 + 2 * request] = ~0ULL;
            }
        }
        asked.open();
        sleep_forever();
    });
    const Fd linked = listener.accept();
    lead_promotion(linked);
    asked.wait();
    for (int i = 0; i < 100; ++i) REQUIRE(talks(client, server));
    REQUIRE(info(server).reason == "below_threshold");
}

TEST_CASE("only a true hello is offered memory", "[bad-peers]") {
    const Meeting meeting;
    meeting.start_search();
    const Dialler dialler = meeting.dial_name();
    dialler.claim(meeting.theirs);
    Message hello;
    std::size_t size = sizeof hello;
    std::string reason = "peer_misbehaved";
    SECTION("a true one, then a false acceptance") {
        tell(dialler.fd, hello, {dialler.set});
        REQUIRE(hear(dialler.fd).memory);
        hello.kind = Message::offer;
    }
    SECTION("another version's") {
        hello.version = 999;
        reason = "peer_version";
    }
    SECTION("wrong magic") {
        hello.magic = 0;
    }
    SECTION("wrong kind") {
        hello.kind = Message::accept;
    }
    SECTION("short") {
        size = 12;
    }
    SECTION("long") {
        size = 4096;
    }
    tell(dialler.fd, hello, {}, size);
    REQUIRE(!hear(dialler.fd).memory);
    REQUIRE(meeting.outcome() == reason);
}

TEST_CASE("a peer that dials and says nothing delays no byte", "[bad-peers]") {
    const Meeting meeting;
    meeting.start_search();
    const Dialler dialler = meeting.dial_name();
    REQUIRE(talks(meeting.ours, meeting.theirs));
    REQUIRE(hear(dialler.fd).bytes == 0);
    REQUIRE(meeting.outcome() == "peer_silent");
}

TEST_CASE("an offer is taken only from the holder, and with memory that cannot fault",
          "[bad-peers]") {
    const Meeting meeting;
    const Fd name = meeting.take_name();
    meeting.start_search();
    const Fd fd(must(accept(name, nullptr, nullptr), "accept"));
    const Fd set = receive_descriptor(fd);
    Fd lane = memory_of(lane_size);
    Fd bells = memory_of(link_size);
    int claimed = meeting.theirs;
    std::string reason = "peer_misbehaved";
    SECTION("a sound one is accepted") {
        reason = "";
    }
    SECTION("its sender holds another socket") {
        claimed = name;
        reason = "peer_untrusted";
    }
    SECTION("it can shrink") {
        lane = memory_of(lane_size, false);
    }
    SECTION("it is too small") {
        lane = memory_of(4096);
    }
    SECTION("its bells are too small") {
        bells = memory_of(0);
    }
    SECTION("it is no memory") {
        lane = Fd(open("/dev/null", O_RDWR));
    }
    enter_claim(set, fd, listeners_tag(fd));
    enter_claim(set, claimed, listeners_tag(fd));
    tell(fd, {.kind = Message::offer, .link = 1}, {lane, bells});
    REQUIRE((hear(fd).kind == Message::accept) == reason.empty());
    if (!reason.empty()) REQUIRE(meeting.outcome() == reason);
}

// Each has our own user id, which counts for nothing.
TEST_CASE("a stranger who dials gets nothing, and does not keep the peer out", "[bad-peers]") {
    // Each section runs in the same process, so the chroot comes last and stays.
    if (GENERATE(false, true) && access("/proc", F_OK) == 0) {
        skip_unless_root();
        enter_chroot();
    }
    const Meeting meeting;
    meeting.start_search();
    const auto is_refused = [](const Dialler& dialler, const std::vector<int>& enclosed) {
        tell(dialler.fd, {}, enclosed);
        return !hear(dialler.fd).memory;
    };
    const std::uint32_t name = 2 * getpid();
    const Dialler silent = meeting.dial_name(name + 1);
    SECTION("it claims nothing") {
        const Dialler stranger = meeting.dial_name(name);
        REQUIRE(is_refused(stranger, {stranger.set}));
    }
    SECTION("it sends no set") {
        REQUIRE(is_refused(meeting.dial_name(name), {}));
        REQUIRE(is_refused(meeting.dial_name(name + 2), {memory_of(1)}));
    }
    SECTION("it passes on the holder's set") {
        const Dialler holder(name + 2);
        holder.claim(meeting.theirs);
        REQUIRE(is_refused(meeting.dial_name(name), {holder.set}));
    }
    SECTION("it takes the name of a holder that has given up") {
        Dialler holder(name);
        holder.claim(meeting.theirs);
        holder.fd = Fd();
        REQUIRE(is_refused(meeting.dial_name(name), {holder.set}));
    }
    REQUIRE(talks(meeting.ours, meeting.theirs));
    const Dialler holder = meeting.dial_name();
    holder.claim(meeting.theirs);
    tell(holder.fd, {}, {holder.set});
    REQUIRE(hear(holder.fd).memory);
}

TEST_CASE("a process that has no /proc takes nobody's word, and says so", "[bad-peers]") {
    skip_unless_root();
    enter_chroot();
    Child forked_inside([] {
        const Meeting meeting;
        meeting.start_search();
        const Dialler holder = meeting.dial_name();
        holder.claim(meeting.theirs);
        tell(holder.fd, {}, {holder.set});
        expect(!hear(holder.fd).memory, "no offer");
        expect(meeting.outcome() == "no_proc", "the reason");
    });
    REQUIRE(forked_inside.wait() == 0);
}

TEST_CASE("killing both ends leaves no name and no file", "[bad-peers]") {
    enter_private_network();
    REQUIRE(unshare(CLONE_NEWNS) == 0);
    REQUIRE(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0);
    const char* const places[] = {"/dev/shm", "/run", "/tmp"};
    for (const char* place : places) REQUIRE(mount("test", place, "tmpfs", 0, nullptr) == 0);
    const Gate busy;
    Child both([&] {
        const Pair promoted;
        const Meeting searching;
        searching.start_search();
        const Dialler dialler = searching.dial_name();
        expect(read_file("/proc/self/net/unix").find("rspreload") != std::string::npos, "a name");
        busy.open();
        sleep_forever();
    });
    busy.wait();
    both.kill();
    REQUIRE(read_file("/proc/self/net/unix").find("rspreload") == std::string::npos);
    for (const char* place : places) REQUIRE(list_directory(place).empty());
}

}  // namespace rs::test
