// The timestamp of a connection's SYN, which names the connection through NAT.
//
// A listener has the kernel save each SYN. Reading one frees it, so a program that has asked for
// them too gets ours. Call under the socket's lock.
#pragma once

#include <optional>
#include <vector>

#include "core/socket/lane.hpp"

namespace rs::stream {

class Syn {
public:
    // Until the program reads it.
    using Copy = std::vector<std::uint8_t>;

    // For a listener, and for a connection that it has accepted.
    void ask_to_save(int fd);
    void inherit(const Syn& listener) { hidden_ = listener.hidden_; }
    // The program has set TCP_SAVE_SYN.
    void reveal() { hidden_ = false; }
    // For a server, before the next two.
    void fetch(int fd, Copy& copy);
    // The program's TCP_SAVE_SYN and TCP_SAVED_SYN. Empty if the kernel is to answer.
    std::optional<int> get_option(int name, void* value, socklen_t* length, Copy& copy) const;
    [[nodiscard]] SynStamp stamp(int fd) const;

    // For a client, after each connect(), with the time at which that began.
    void connected(base::Time began);

private:
    enum class Known : std::uint8_t { not_yet, stamp, connect_time, never };

    std::uint32_t time_ = 0;  // the timestamp, or our clock's milliseconds at the first connect()
    std::uint16_t took_ = 0;  // milliseconds from then to the end of the last
    Known known_ = Known::not_yet;
    bool hidden_ = false;  // only we have asked for it to be saved
};

}  // namespace rs::stream
