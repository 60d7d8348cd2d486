// Blocking TCP connections, of which the library sees some and not others.
#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <span>
#include <string>

#include "rspreload.h"
#include "tools/common/system.hpp"

namespace rs::fabric {

// What ends a check.
struct Failure {
    std::string problem;
    std::string remedy;
};

// A plain socket stays on TCP, because the library does not know of it.
enum class Kind : bool { plain, preloaded };

struct Address {
    sockaddr_storage storage{};
    socklen_t length = sizeof storage;

    [[nodiscard]] const sockaddr* get() const {
        return reinterpret_cast<const sockaddr*>(&storage);
    }
    sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
    // Numeric, with no port.
    [[nodiscard]] std::string text() const;
};

// A call that is still blocked this many seconds from now fails.
void set_deadline(unsigned seconds);

// Every failure is thrown.
class Connection {
public:
    explicit Connection(tools::Descriptor socket);
    // Plain, to the first of the host's addresses that answers.
    static Connection dial(const std::string& host, unsigned port);
    static Connection dial(const Address& address, Kind kind);

    void send(std::span<const std::byte> bytes) const;
    void receive(std::span<std::byte> bytes) const;
    template <typename Message>
    void put(const Message& message) const {
        send(std::as_bytes(std::span(&message, 1)));
    }
    template <typename Message>
    [[nodiscard]] Message get() const {
        Message message{};
        receive(std::as_writable_bytes(std::span(&message, 1)));
        return message;
    }

    [[nodiscard]] Address local() const;
    [[nodiscard]] Address peer() const;
    [[nodiscard]] rspreload_info info() const;

private:
    tools::Descriptor socket_;
};

class Listener {
public:
    // Plain. With no host, on every address of both families.
    Listener(const std::string& host, unsigned port);
    Listener(const Address& address, Kind kind);

    [[nodiscard]] Connection accept() const;

private:
    tools::Descriptor socket_;
};

}  // namespace rs::fabric
