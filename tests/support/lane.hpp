// Connections that are on the expected path, with the kernel's counters as proof.
// On the kernel's run, the same calls do the same exchanges and expect no lane.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "tests/support/net.hpp"
#include "tests/support/pattern.hpp"
#include "tests/support/process.hpp"

namespace rs::test {

// RSPRELOAD_INFO. A socket that the library does not know is on "kernel", with no reason.
struct Info {
    std::string send_path = "kernel";
    std::string receive_path = "kernel";
    std::string reason;
    std::string explanation;
    std::uint64_t lane_sent = 0;
    std::uint64_t lane_received = 0;
    std::uint64_t pauses = 0;
};
Info info(int fd);
// Its paths and the reason, for a failure's message.
std::string describe(int fd);
// Whether both directions are on expected_path().
bool on_path(int fd);
// RSPRELOAD_RETURN. Does nothing on the kernel's run.
void request_return(int fd);

// What recv gives after the peer is killed with nothing unread: 0, as the kernel does, but
// -ECONNRESET over RDMA, where bytes in flight die with their sender.
long result_of_death();

// What the kernel's TCP has received on this socket, asked behind the library's back.
std::uint64_t kernel_received(int fd);

// Exchanges bytes until both ends are on the expected path, and proves it. Both must be drained.
void promote(int a, int b);
// The same between two processes or threads: one leads and the other follows.
void lead_promotion(int fd);
void follow_promotion(int fd);

enum class Start : std::uint8_t {
    on_lane,      // promoted, and still there at the end, unless it was shut down or closed
    leaves_lane,  // promoted, and free to return
    unpromoted,   // connected, with no call made yet
};

// Both ends of a connection, in this process. `a` called connect.
class Pair {
public:
    explicit Pair(Start start = Start::on_lane, const std::string& host = host4());
    Pair(const Pair&) = delete;
    Pair& operator=(const Pair&) = delete;
    // Throws if Start::on_lane was promised and the kernel carried bytes, other than by a pause.
    ~Pair() noexcept(false);

    Fd a;
    Fd b;

private:
    bool must_stay_;
    std::uint64_t kernel_bytes_ = 0;
};

// A promoted connection to a child process, which dials, runs `body` and exits without closing.
struct Remote {
    explicit Remote(const std::function<void(int)>& body);

    Fd fd;
    Child child;
};

// One that has read all that it was sent, and has written `text`, which is unread.
Remote idle_peer(const std::string& text);

}  // namespace rs::test
