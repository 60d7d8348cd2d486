// The two ends of the stream cases.
#pragma once

#include <poll.h>

#include <future>
#include <mutex>
#include <random>

#include "core/rc/acceptor.hpp"
#include "core/rc/dial.hpp"
#include "core/rc/search.hpp"
#include "tests/double/cases/rig.hpp"

namespace rs::test_double {

using namespace std::chrono_literals;

enum class Outcome : std::uint8_t { complete, broken, wrong_bytes, stuck };

// What arrives from the service thread.
template <typename T>
class Slot {
public:
    void fill(std::unique_ptr<T> value) {
        const std::lock_guard lock(mutex_);
        value_ = std::move(value);
        filled_ = true;
    }
    [[nodiscard]] bool filled() const { return filled_; }
    std::unique_ptr<T> take() {
        const std::lock_guard lock(mutex_);
        return std::move(value_);
    }

private:
    std::mutex mutex_;
    std::unique_ptr<T> value_;
    std::atomic<bool> filled_{false};
};

template <typename T>
struct Ends {
    explicit operator bool() const { return a && b; }
    void attach() {
        if (a) a->attach(*bell_a);
        if (b) b->attach(*bell_b);
    }

    std::unique_ptr<Bell> bell_a = std::make_unique<Bell>();
    std::unique_ptr<Bell> bell_b = std::make_unique<Bell>();
    std::unique_ptr<T> a;
    std::unique_ptr<T> b;
};

inline sockaddr_storage stored(const base::Address& name) {
    sockaddr_storage storage{};
    std::memcpy(&storage, name.get(), name.length());
    return storage;
}

inline Ends<rc::Connection> connect(const sockaddr_storage& server, const rc::Sizes& sizes) {
    Ends<rc::Connection> ends;
    const auto dialled = std::make_shared<Slot<rc::Connection>>();
    const auto accepted = std::make_shared<Slot<rc::Connection>>();
    base::Ref<rc::Acceptor> acceptor;
    base::Ref<rc::Dial> dial;
    if (rc::bind(server, {}, acceptor) != 0) return ends;
    if (acceptor->listen(4, sizes, [accepted](auto end) { accepted->fill(std::move(end)); }) == 0 &&
        rc::dial(
            {.target = acceptor->local_address(), .sizes = sizes, .route = {}, .timeout = 10s},
            [dialled](auto end, int /*error*/) { dialled->fill(std::move(end)); }, dial) == 0) {
        eventually([&] { return dialled->filled(); });
        ends.a = dialled->take();
        if (ends.a) eventually([&] { return accepted->filled() || ends.a->poll().reset; });
    }
    acceptor->close();
    ends.b = accepted->take();
    ends.attach();
    return ends;
}

class Seeker final : public Search::Client {
public:
    explicit Seeker(bool is_client, std::uint16_t port = 40000, std::uint8_t traffic_class = 0,
                    int priority = 0) {
        const base::Address client = address(far_a, port);
        const base::Address server = address(far_b, 80);
        endpoints_ = {is_client ? client : server, is_client ? server : client, is_client, {}};
        endpoints_.policy.require = true;
        endpoints_.marking = {traffic_class, priority};
        start_.post();
    }
    void lane_found(std::unique_ptr<Lane> lane) override { end(std::move(lane)); }
    void lane_refused(status::Reason why, bool /*tried*/) override {
        reason = why;
        end(nullptr);
    }
    void give_up() { cancel_.post(); }

    Slot<Lane> found;
    std::atomic<status::Reason> reason{};

private:
    void end(std::unique_ptr<Lane> lane) {
        search_ = {};
        found.fill(std::move(lane));
    }

    Endpoints endpoints_;
    base::Ref<Search> search_;
    reactor::Task start_{
        *this, [this] { search_ = rc::start_search(endpoints_, base::Ref<Client>(this)); }};
    reactor::Task cancel_{*this, [this] {
                              if (!search_) return;
                              search_->cancel();
                              end(nullptr);
                          }};
};

// A connection's earlier lanes bear on its next, so each is a new one unless a case says otherwise.
inline std::uint16_t fresh_port() {
    static std::uint16_t count = 0;
    return 10000 + count++ % 20000;
}

inline Ends<Lane> meet(const Fabric& rig, std::uint16_t port = fresh_port(),
                       std::uint8_t traffic_class = 0, int priority = 0) {
    const base::Ref<Seeker> client = base::make_ref<Seeker>(true, port, std::uint8_t{0}, priority);
    const base::Ref<Seeker> server = base::make_ref<Seeker>(false, port, traffic_class, priority);
    eventually([&] {
        const int finished = int{client->found.filled()} + int{server->found.filled()};
        // After a failure, the other end would wait for seconds.
        if (finished == 1 && !rig.failed_call().empty()) {
            client->give_up();
            server->give_up();
        }
        return finished == 2;
    });
    Ends<Lane> ends;
    ends.a = client->found.take();
    ends.b = server->found.take();
    ends.attach();
    return ends;
}

inline bool start(rc::Connection& /*end*/) {
    return true;
}
inline bool start(Lane& end) {
    end.grant(0);
    if (!eventually([&] { return end.poll().grants != 0 || end.poll().gone; })) return false;
    end.commit(0);
    return true;
}
inline bool is_broken(rc::Connection& end) {
    return end.poll().reset;
}
inline bool is_broken(Lane& end) {
    return end.poll().gone || end.poll().corrupt;
}

// Sends and receives `total` bytes in seeded pieces, and sleeps only as a socket would.
template <typename End>
Outcome run(End& end, const Bell& bell, std::uint64_t seed, std::size_t total) {
    if (!start(end)) return Outcome::stuck;
    std::mt19937_64 random(seed);
    std::vector<std::byte> buffer(1 << 16);
    const iovec whole{buffer.data(), buffer.size()};
    const auto some = [&](std::size_t left) {
        return Cursor(&whole, std::min(left, 1 + random() % (std::size_t{1} << random() % 17)));
    };
    std::size_t sent = 0;
    std::size_t received = 0;
    for (bool armed = false; sent < total || received < total;) {
        const unsigned rings = bell.rings;
        if (armed) end.arm(POLLIN | POLLOUT);
        const bool broken = is_broken(end);
        Cursor in = some(total - received);
        const std::size_t got = end.read(in, ReadMode::consume, 0);
        for (std::size_t i = 0; i < got; ++i) {
            if (buffer[i] != pattern(seed ^ 1, received++)) return Outcome::wrong_bytes;
        }
        if (broken && got == 0) return Outcome::broken;
        Cursor out = some(end.writable() ? total - sent : 0);
        for (std::size_t i = 0; i < out.remaining(); ++i) buffer[i] = pattern(seed, sent + i);
        const std::size_t put = out.empty() ? 0 : end.write(out);
        sent += put;
        if (got + put == 0 && armed && !eventually([&] { return bell.rings != rings; })) {
            return Outcome::stuck;
        }
        armed = got + put == 0;
    }
    return Outcome::complete;
}

// The worse of the two ends' outcomes. An end that breaks is closed, as a socket would close it.
template <typename End>
Outcome duplex(Ends<End>& ends, std::uint64_t seed, std::size_t total) {
    const auto side = [total](std::unique_ptr<End>& end, const Bell& bell, std::uint64_t key) {
        const Outcome outcome = run(*end, bell, key, total);
        if (outcome != Outcome::complete) end.reset();
        return outcome;
    };
    auto other =
        std::async(std::launch::async, [&] { return side(ends.b, *ends.bell_b, 2 * seed + 1); });
    const Outcome own = side(ends.a, *ends.bell_a, 2 * seed);
    return std::max(own, other.get());
}

}  // namespace rs::test_double
