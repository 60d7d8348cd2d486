// rc-duplex serve|serve-forked|serve-mixed|dial ADDRESS PORT STATE_FILE
//
// Sends and verifies the test pattern in both directions. STATE_FILE always holds the two paths,
// the bytes sent and received, those received by a lane, and how the stream stands. SIGUSR1 pauses
// or resumes sending; SIGTERM ends it, and the peer then ends its own.
#include <grp.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <thread>
#include <vector>

#include "tests/support/lane.hpp"

namespace {

using namespace rs::test;

std::atomic<bool> paused{false};
std::atomic<bool> finishing{false};

class Duplex {
public:
    Duplex(Fd fd, std::string state_file) : fd_(std::move(fd)), file_(std::move(state_file)) {}

    int run() {
        try {
            while (reading_ || writing_) step();
            record("finished");
            return 0;
        } catch (const std::exception& error) {
            record(error.what());
            return 1;
        }
    }

private:
    void step() {
        if (writing_ && (finishing || !reading_)) {
            must(shutdown(fd_, SHUT_WR), "shutdown");
            writing_ = false;
        }
        const int wanted = (reading_ ? POLLIN : 0) | (may_send() ? POLLOUT : 0);
        pollfd entry{fd_, static_cast<short>(wanted), 0};
        if (poll(&entry, 1, 100) > 0) {
            if (reading_ && (entry.revents & ~POLLOUT) != 0) receive();
            if ((entry.revents & POLLOUT) != 0) send_some();
        }
        if (now_ms() >= next_record_) record("running");
    }

    // Each end looks for a lane at a count of its own traffic. At an emulated host's speed, full
    // TCP buffers would put the two counts many seconds apart.
    [[nodiscard]] bool may_send() const {
        return writing_ && !paused && (on_lane_ || sent_ < received_ + (256 << 10));
    }

    void receive() {
        const long count = result(recv(fd_, buffer_.data(), random_.size(17), MSG_DONTWAIT));
        if (!moved(count)) return;
        verify(received_, {buffer_.data(), static_cast<std::size_t>(count)});
        received_ += count;
        reading_ = count != 0;
    }

    void send_some() {
        const std::string_view bytes = pattern(sent_, random_.size(16));
        const long count =
            result(send(fd_, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL));
        if (moved(count)) sent_ += count;
    }

    static bool moved(long count) {
        if (count >= 0 || count == -EAGAIN || count == -EINTR) return count >= 0;
        throw std::runtime_error(strerrorname_np(static_cast<int>(-count)));
    }

    void record(const char* how) {
        const Info now = info(fd_);
        on_lane_ = now.send_path != "kernel";
        std::ofstream(file_ + ".new")
            << now.send_path << ' ' << now.receive_path << ' ' << sent_ << ' ' << received_ << ' '
            << now.lane_received << ' ' << how << ' ' << now.reason << '\n';
        must(std::rename((file_ + ".new").c_str(), file_.c_str()), "rename");
        next_record_ = now_ms() + 100;
    }

    Fd fd_;
    std::string file_;
    Random random_{1};
    std::vector<char> buffer_ = std::vector<char>(1 << 17);
    std::uint64_t sent_ = 0;
    std::uint64_t received_ = 0;
    std::int64_t next_record_ = 0;
    bool on_lane_ = false;
    bool reading_ = true;
    bool writing_ = true;
};

// Connection n, from 1, has the state file STATE_FILE.n. The first ones get a thread, and the rest
// a child that drops its privileges.
[[noreturn]] void serve(const Address& address, const std::string& file, int first_forked) {
    constexpr uid_t nobody = 65534;
    const Fd listener = tcp_socket(address.family());
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    must(bind(listener, address.get(), address.length), "bind");
    must(listen(listener, 16), "listen");
    for (int number = 1;; ++number) {
        Duplex duplex(Fd(must(accept(listener, nullptr, nullptr), "accept")),
                      file + "." + std::to_string(number));
        if (number < first_forked) {
            std::thread(&Duplex::run, std::move(duplex)).detach();
        } else if (must(fork(), "fork") == 0) {
            if (getuid() == 0)
                must(setgroups(0, nullptr) | setgid(nobody) | setuid(nobody), "setuid");
            _exit(duplex.run());
        }
    }
}

}  // namespace

int main(int argc, char** argv) try {
    expect(argc == 5, "serve|serve-forked|serve-mixed|dial ADDRESS PORT STATE_FILE");
    const std::string role = argv[1];
    const Address address(argv[2], std::stoi(argv[3]));
    std::signal(SIGUSR1, [](int /*signal*/) { paused = !paused; });
    if (role == "serve") serve(address, argv[4], INT_MAX);
    if (role == "serve-forked") serve(address, argv[4], 1);
    if (role == "serve-mixed") serve(address, argv[4], 2);
    std::signal(SIGTERM, [](int /*signal*/) { finishing = true; });
    return Duplex(dial(address), argv[4]).run();
} catch (const std::exception& error) {
    std::fprintf(stderr, "rc-duplex: %s\n", error.what());
    return 2;
}
