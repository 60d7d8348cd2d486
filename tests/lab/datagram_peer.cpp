// The two ends of datagram.sh's own exchanges. Each client mode prints what it saw, or fails.
//
//   echo PORT                      also obeys "age", "die" and "usage"
//   talk PORT ROUNDS SIZE HOST...  one socket for all hosts; no datagram may be lost
//   ride PORT ROUNDS SIZE HOST...  the same, but only the rounds that go by UD count
//   stay PORT HOST REASON          talks until that is why it is on UDP, and then stays there
//   restart PORT HOST              kills it once on UD, and loses nothing to a successor 2 s old
//   outage PORT HOST BREAK MEND    runs the two commands, and is served by UDP in between
//   wall PORT HOST BLOCK           runs the command, after which answers must stop
//   flood PORT HOST SOURCES        prints the server's growth in KiB and in descriptors
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <optional>

#include "tests/support/lane.hpp"

namespace rs::test {
namespace {

Fd udp_socket(int family) {
    return Fd(must(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket"));
}

std::optional<std::string> receive(int fd, Address& from) {
    static char buffer[1 << 16];
    from = {};
    const ssize_t size = recvfrom(fd, buffer, sizeof buffer, 0, from.get(), &from.length);
    if (size < 0) return std::nullopt;
    return std::string(buffer, static_cast<std::size_t>(size));
}

void send_to(int fd, const Address& to, const std::string& text) {
    must(sendto(fd, text.data(), text.size(), 0, to.get(), to.length), "sendto");
}

[[noreturn]] void serve(int port) {
    const Address name("::", port);
    const Fd fd = udp_socket(AF_INET6);
    must(bind(fd, name.get(), name.length), "bind");
    const std::int64_t born = now_ms();
    for (Address from;;) {
        std::string text = receive(fd, from).value_or("");
        if (text == "die") raise(SIGKILL);
        if (text == "age") text += std::to_string(now_ms() - born);
        if (text == "usage")
            text = std::to_string(resident_kib()) + ' ' + std::to_string(descriptor_count());
        send_to(fd, from, text);
    }
}

class Client {
public:
    explicit Client(int family) : fd_(udp_socket(family)) {
        set_timeout(fd_, SO_RCVTIMEO, patience_ms);
    }

    [[nodiscard]] int fd() const { return fd_; }

    // Skips late answers to earlier questions.
    bool echoed(const Address& server, std::size_t size = 32) {
        std::string text = std::to_string(++serial_);
        while (text.size() < size) text += static_cast<char>(serial_ + text.size() * 31);
        send_to(fd_, server, text);
        Address from;
        for (std::optional<std::string> answer; (answer = receive(fd_, from));) {
            if (answer == text) return from.text() == server.text();
        }
        return false;
    }
    // Until a datagram has gone by UD each way.
    void promote(const Address& server, std::size_t size = 32) {
        const Info before = info(fd_);
        for (const std::int64_t start = now_ms();
             info(fd_).lane_sent == before.lane_sent ||
             info(fd_).lane_received == before.lane_received;) {
            expect(echoed(server, size), "a datagram was lost");
            expect(now_ms() - start < 3 * patience_ms, info(fd_).explanation.c_str());
        }
    }
    // Asks every 20 ms until the answer begins with `text`, and returns the rest of it.
    std::string insist(const Address& server, const std::string& text) {
        std::string answer;
        Address from;
        set_timeout(fd_, SO_RCVTIMEO, 20);
        const auto answered = [&] {
            send_to(fd_, server, text);
            return (answer = receive(fd_, from).value_or("")).starts_with(text);
        };
        expect(eventually(answered), "the server is out of reach");
        set_timeout(fd_, SO_RCVTIMEO, patience_ms);
        return answer.substr(text.size());
    }

private:
    Fd fd_;
    std::size_t serial_ = 0;
};

void run(const std::string& command) {
    // NOLINTNEXTLINE(cert-env33-c): running the script's command is the point.
    expect(std::system(("unset LD_PRELOAD; " + command).c_str()) == 0, command.c_str());
}

void talk(Client& client, const std::vector<Address>& servers, int rounds, std::size_t size) {
    for (const Address& server : servers) {
        if (lane_expected()) client.promote(server);
    }
    for (int round = 0; round < rounds; ++round) {
        for (const Address& server : servers)
            expect(client.echoed(server, size), "a datagram was lost");
    }
}

// On a loaded machine a lease lapses now and then.
void ride(Client& client, const std::vector<Address>& servers, int rounds, std::size_t size) {
    for (int round = 0; round < rounds; ++round) {
        for (const Address& server : servers) client.promote(server, size);
    }
}

// The search takes as long as the machine makes it.
void stay(Client& client, const Address& server, const std::string& reason) {
    for (const std::int64_t start = now_ms(); info(client.fd()).reason != reason;) {
        expect(client.echoed(server), "a datagram was lost");
        expect(now_ms() - start < 3 * patience_ms, describe(client.fd()).c_str());
    }
    // For long enough that a refused socket tries again.
    const std::int64_t end = now_ms() + 5000;
    for (int round = 0; round < 1000 || now_ms() < end; ++round) {
        expect(client.echoed(server, 64), "a datagram was lost");
        const Info now = info(client.fd());
        expect(now.reason == reason && now.send_path == "kernel" && now.receive_path == "kernel" &&
                   now.lane_sent + now.lane_received == 0,
               ("the same state, and not " + now.reason).c_str());
    }
}

void flood(const Address& server, int sources) {
    const auto usage = [&server] {
        Client client(server.family());
        send_to(client.fd(), server, "usage");
        Address from;
        const std::string text = receive(client.fd(), from).value_or("");
        return std::pair(std::stol(text), std::stol(text.substr(text.find(' '))));
    };
    const auto wave = [&server](int count) {
        for (int i = 0; i < count; ++i) expect(Client(server.family()).echoed(server), "no answer");
    };
    wave(sources / 4);
    const auto before = usage();
    wave(sources);
    const auto after = usage();
    std::printf("%ld %ld\n", after.first - before.first, after.second - before.second);
}

void act(const std::vector<std::string>& words) {
    const std::string& mode = words.at(0);
    const int port = std::stoi(words.at(1));
    if (mode == "echo") serve(port);
    const bool has_rounds = mode == "talk" || mode == "ride";
    std::vector<Address> servers{Address(words.at(has_rounds ? 4 : 2), port)};
    const Address server = servers.front();
    if (mode == "flood") return flood(server, std::stoi(words.at(3)));
    Client client(server.family());
    if (mode == "stay") return stay(client, server, words.at(3));
    if (has_rounds) {
        for (std::size_t i = 5; i < words.size(); ++i) servers.emplace_back(words[i], port);
        const auto play = mode == "talk" ? talk : ride;
        return play(client, servers, std::stoi(words.at(2)), std::stoul(words.at(3)));
    }
    client.promote(server);
    if (mode == "restart") {
        send_to(client.fd(), server, "die");
        while (std::stoi(client.insist(server, "age")) < 2000) continue;
        client.promote(server);
    } else if (mode == "outage") {
        run(words.at(3));
        sleep_ms(2000);  // the server's lease runs out
        for (int i = 0; i < 100; ++i) expect(client.echoed(server), "a datagram was lost");
        run(words.at(4));
        client.promote(server);
    } else {
        expect(mode == "wall", "unknown mode");
        run(words.at(3));
        const std::int64_t start = now_ms();
        std::int64_t last_answer = start;
        set_timeout(client.fd(), SO_RCVTIMEO, 100);
        while (now_ms() - last_answer < 2000 && now_ms() - start < patience_ms) {
            if (client.echoed(server)) last_answer = now_ms();
        }
        std::printf("%ld\n", last_answer - start);
    }
}

}  // namespace
}  // namespace rs::test

int main(int argc, char** argv) {
    try {
        rs::test::act({argv + 1, argv + argc});
    } catch (const std::exception& error) {
        std::fprintf(stderr, "datagram-peer: %s\n", error.what());
        return 1;
    }
    return 0;
}
