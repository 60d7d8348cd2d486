// The two ends of the datagram cases.
#pragma once

#include <future>

#include "core/datagram/create.hpp"
#include "core/ud/lookup.hpp"
#include "tests/double/cases/hooks.hpp"
#include "tests/double/cases/rig.hpp"

namespace rs::test_double {

using config::Handshake;

inline constexpr config::Policy automatic{.via_shm = false, .promote_after = 0};
inline constexpr config::Policy native{.handshake = Handshake::native, .promote_after = 0};
inline constexpr config::Policy plain{.via_shm = false, .via_rdma = false, .promote_after = 0};

// A bound socket, called as the hooks call it.
class Udp {
public:
    Udp(const config::Policy& policy, const base::Address& name)
        : fd_(socket(AF_INET, SOCK_DGRAM, 0)), socket_(datagram::create(fd_, AF_INET, policy)) {
        socket_->use();
        const timeval patience{20, 0};
        socket_->set_option(fd_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
        REQUIRE(socket_->bind(fd_, name.get(), name.length()) == 0);
    }
    Udp(const config::Policy& policy, const char* host) : Udp(policy, address(host)) {}
    Udp(const Udp&) = delete;
    Udp& operator=(const Udp&) = delete;
    ~Udp() {
        socket_->close();
        close(fd_);
    }

    [[nodiscard]] base::Address name() const { return base::Address::local_of(fd_); }
    [[nodiscard]] int fd() const { return fd_; }
    Socket* operator->() const { return socket_.get(); }

    ssize_t send(const base::Address& to, std::string text) {
        iovec piece{text.data(), text.size()};
        msghdr message{const_cast<sockaddr*>(to.get()), to.length(), &piece, 1, nullptr, 0, 0};
        return as_hook(*socket_, Direction::send, message, 0);
    }
    // Empty if there is none.
    std::string receive(int flags = 0) {
        char buffer[4096];
        sockaddr_in from{};
        iovec piece{buffer, sizeof buffer};
        msghdr message{&from, sizeof from, &piece, 1, nullptr, 0, 0};
        const ssize_t size = as_hook(*socket_, Direction::receive, message, flags);
        source = {reinterpret_cast<sockaddr*>(&from), sizeof from};
        return {buffer, static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
    }
    // As recv does: the result is its size.
    ssize_t receive_without_source() {
        char buffer[4096];
        iovec piece{buffer, sizeof buffer};
        msghdr message{nullptr, 0, &piece, 1, nullptr, 0, 0};
        return as_hook(*socket_, Direction::receive, message, 0);
    }
    [[nodiscard]] rspreload_info info() const { return info_of(*socket_); }
    [[nodiscard]] std::string reason() const { return info().reason; }

    base::Address source;

private:
    int fd_;
    base::Ref<Socket> socket_;
};

inline std::string payload(std::uint64_t key, std::size_t size) {
    std::string text(size, 0);
    for (std::size_t i = 0; i < size; ++i) text[i] = static_cast<char>(pattern(key, i));
    return text;
}

inline bool passes(Udp& from, Udp& to) {
    return from.send(to.name(), "ping") == 4 && to.receive() == "ping" && to.source == from.name();
}

inline std::vector<int> send_numbers(Udp& from, Udp& to, int count, base::Duration gap = {}) {
    std::vector<int> numbers;
    for (int i = 0; i < count; ++i, std::this_thread::sleep_for(gap)) {
        if (from.send(to.name(), std::to_string(i)) > 0) numbers.push_back(i);
    }
    return numbers;
}

// Exchanges datagrams, none of which may be lost, until `done`.
template <typename Done>
bool talk_until(Udp& a, Udp& b, Done done) {
    bool lost = false;
    return eventually([&] { return (lost = !passes(a, b) || !passes(b, a)) || done(); }) && !lost;
}

inline bool promote(Udp& a, Udp& b) {
    const std::uint64_t at_a = a.info().lane_bytes_received;
    const std::uint64_t at_b = b.info().lane_bytes_received;
    return talk_until(a, b, [&] {
        return a.info().lane_bytes_received > at_a && b.info().lane_bytes_received > at_b;
    });
}

// A peer that is driven by hand, at host A.
class HandPeer {
public:
    explicit HandPeer(const base::Address& target) : target_(target) {
        REQUIRE(port->open({16, 16, 0}) == 0);
        REQUIRE(port->make_route(look_up(std::nullopt).first.path, route_) == 0);
    }
    HandPeer(const HandPeer&) = delete;
    HandPeer& operator=(const HandPeer&) = delete;
    ~HandPeer() { port->close(); }

    // The result's `answer` is gone, so it comes parsed.
    using Answer = std::pair<ud::Lookup::Result, std::optional<ud::LeaseReply>>;
    Answer look_up(const std::optional<ud::Encoded>& question) {
        auto promise = std::make_shared<std::promise<Answer>>();
        ud::Lookup::start(*port, address(host_a), target_, question,
                          [promise](ud::Lookup& /*lookup*/, const ud::Lookup::Result& result) {
                              promise->set_value({result, ud::LeaseReply::parse(result.answer)});
                          });
        return promise->get_future().get();
    }
    // Asks for a lease in the name of `source`.
    Answer ask(const Udp& source, std::uint8_t version = ud::lease_version) {
        return look_up(
            ud::LeaseRequest{version, source.name().port(), port->number(), target_.port()}
                .encode());
    }
    void send(std::uint32_t queue_pair, ud::Bytes header, std::string text) {
        const iovec piece{text.data(), text.size()};
        REQUIRE(route_.send(queue_pair, header, {&piece, text.size()}) == 0);
        port->flush();
    }
    // Whether such a word is among those that have come since the last call.
    bool hears(ud::LeaseHeader::Kind kind) {
        ud::Messages arrived;
        port->collect(arrived);
        bool found = false;
        while (ud::Message* message = arrived.pop_front()) {
            const auto header = ud::LeaseHeader::parse(message->bytes);
            found = found || (header && header->kind == kind);
            ud::QueuePair::recycle(*message);
        }
        return found;
    }

    Bell bell;
    base::Ref<ud::QueuePair> port = base::make_ref<ud::QueuePair>(bell, address(host_a));

private:
    base::Address target_;
    ud::Route route_;
};

inline std::string text_of(ud::Bytes bytes) {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline ud::Bytes bytes_of(const std::string& text) {
    return std::as_bytes(std::span(text));
}

}  // namespace rs::test_double
