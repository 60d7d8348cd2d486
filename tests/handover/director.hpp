// Starts the two ends of a connection, each in a process group of its own, and steers them.
#pragma once

#include <string>

#include "tests/handover/end.hpp"
#include "tests/support/net.hpp"

namespace rs::test {

class Actor {
public:
    Actor();
    ~Actor();
    Actor(const Actor&) = delete;
    Actor& operator=(const Actor&) = delete;

    Ledger* operator->() const { return ledger_; }
    // Without `library`, its socket is one that the library does not know.
    void start(Listener& listener, bool dials, bool library);

    void tell(Command command) const;
    // Throws unless the answer comes in time. After an occasion that closes, ends the former
    // holders too.
    void await(Command command);
    void order(Command command) {
        tell(command);
        await(command);
    }
    void send(std::uint64_t count);
    // Until it has read, or could read, that many bytes in all.
    void await_arrival(std::uint64_t count);
    void stop() const;
    void resume() const;
    // Every process that holds it.
    void kill();
    [[nodiscard]] bool is_open() const { return group_ != 0; }
    [[nodiscard]] std::string describe() const;

private:
    Fd memory_;
    Ledger* ledger_;
    Fd control_;
    pid_t group_ = 0;
};

// What one end got of the other's bytes.
struct Outcome {
    bool whole;
    bool clean;  // an EOF, and no call gave an error before it

    bool operator==(const Outcome&) const = default;
};

struct Scene {
    Actor a;
    Actor b;

    // Once the ledgers have their settings. With the library, it ends on a lane.
    void connect(bool library);
    // Each open end sends what it has been told to, shuts down writing, and reads to the end.
    void finish();
    static Outcome outcome(const Actor& reader, const Actor& writer);
    [[nodiscard]] std::string describe() const;
};

// Whether the lane's bytes die with their process, and a forked child cannot see them.
bool lane_is_remote();

}  // namespace rs::test
