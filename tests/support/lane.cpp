#include "tests/support/lane.hpp"

#include <linux/tcp.h>
#include <rspreload.h>
#include <sys/syscall.h>

#include <exception>

namespace rs::test {
namespace {

constexpr std::size_t probe_size = 3000;
constexpr std::uint8_t established = 1;

tcp_info kernel_info(int fd) {
    tcp_info figures{};
    socklen_t length = sizeof figures;
    unseen_call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, word(&figures), word(&length));
    return figures;
}

bool is_on_path(const Info& now) {
    return now.send_path == expected_path() && now.receive_path == expected_path();
}

// Whether a probe that has just been read came by the expected path. One whose reader was held up
// comes by TCP, so callers try again.
bool probe_took_path(int fd, std::uint64_t kernel_before) {
    const std::uint64_t carried = kernel_received(fd) - kernel_before;
    return lane_expected() ? carried == 0 : carried >= probe_size;
}

std::string probe_reply(bool took_path) {
    return took_path ? long_pattern(probe_size) : std::string(probe_size, 'n');
}

bool probe(int from, int to) {
    const std::uint64_t before = kernel_received(to);
    put_pattern(from, probe_size);
    take_pattern(to, probe_size);
    return probe_took_path(to, before);
}

}  // namespace

Info info(int fd) {
    rspreload_info raw{};
    socklen_t length = sizeof raw;
    if (getsockopt(fd, RSPRELOAD_SOL, RSPRELOAD_INFO, &raw, &length) != 0) return {};
    return {raw.send_path,       raw.receive_path,        raw.reason, raw.explanation,
            raw.lane_bytes_sent, raw.lane_bytes_received, raw.pauses};
}

std::string describe(int fd) {
    const Info now = info(fd);
    return "sends by " + now.send_path + ", receives by " + now.receive_path + " (" + now.reason +
           ")";
}

bool on_path(int fd) {
    return is_on_path(info(fd));
}

void request_return(int fd) {
    if (lane_expected())
        must(setsockopt(fd, RSPRELOAD_SOL, RSPRELOAD_RETURN, nullptr, 0), "RETURN");
}

long result_of_death() {
    return expected_path() == "rc" || expected_path() == "iwarp" ? -ECONNRESET : 0;
}

std::uint64_t kernel_received(int fd) {
    return kernel_info(fd).tcpi_bytes_received;
}

void promote(int a, int b) {
    const bool promoted = eventually(
        [&] { return talks(a, b) && on_path(a) && on_path(b) && probe(a, b) && probe(b, a); });
    if (!promoted) fail("no promotion: one end " + describe(a) + ", the other " + describe(b));
}

void lead_promotion(int fd) {
    const bool promoted = eventually([&] {
        put(fd, "?");
        if (take(fd, 1) != "y" || !on_path(fd)) return false;
        const std::uint64_t before = kernel_received(fd);
        put(fd, "!");
        put_pattern(fd, probe_size);
        const std::string reply = take(fd, probe_size);
        if (reply == probe_reply(false)) return false;
        expect(reply == probe_reply(true), "the probe's bytes");
        return probe_took_path(fd, before);
    });
    if (!promoted) fail("no promotion: the leader " + describe(fd));
    // The follower may leave the lane as soon as it has this, so it comes after our proof.
    put(fd, ".");
}

void follow_promotion(int fd) {
    std::uint64_t before = 0;
    for (std::string word; (word = take(fd, 1)) != ".";) {
        if (word == "?") {
            before = kernel_received(fd);
            put(fd, on_path(fd) ? "y" : "n");
        } else {
            take_pattern(fd, probe_size);
            put(fd, probe_reply(probe_took_path(fd, before)));
        }
    }
}

Pair::Pair(Start start, const std::string& host)
    : must_stay_(start == Start::on_lane && lane_expected()) {
    const Listener listener(host);
    a = dial(listener.address);
    b = listener.accept();
    if (start != Start::unpromoted) promote(a, b);
    kernel_bytes_ = kernel_received(a) + kernel_received(b);
}

Pair::~Pair() noexcept(false) {
    if (!must_stay_ || std::uncaught_exceptions() != 0) return;
    if (kernel_info(a).tcpi_state != established || kernel_info(b).tcpi_state != established)
        return;
    if (kernel_received(a) + kernel_received(b) == kernel_bytes_) return;
    // Bytes that a case leaves unread go to TCP, but the lane must still be there.
    const auto attached = [](int fd) {
        const Info now = info(fd);
        return is_on_path(now) || now.reason == "paused";
    };
    if (info(a).pauses + info(b).pauses != 0 && attached(a) && attached(b)) return;
    fail("it left the lane: one end " + describe(a) + ", the other " + describe(b));
}

Remote::Remote(const std::function<void(int)>& body) {
    Listener listener;
    child = Child([&] {
        listener.fd.close();
        const int own = dial(listener.address).release();
        follow_promotion(own);
        body(own);
    });
    fd = listener.accept();
    lead_promotion(fd);
}

Remote idle_peer(const std::string& text) {
    Remote remote([&](int fd) {
        put(fd, "." + text);
        sleep_forever();
    });
    take(remote.fd, 1);
    await_queued(remote.fd, static_cast<int>(text.size()));
    return remote;
}

}  // namespace rs::test
