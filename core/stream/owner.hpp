#pragma once

#include "core/stream/resume.hpp"

namespace rs::stream {

// The stream, as its parts on the service thread call it, under the socket's lock.
class Owner {
public:
    // A Lookup makes at most one of these two calls. `acknowledged` is the TCP socket's count from
    // before the search, and `tried` is as for Search::Client::lane_refused.
    virtual void found(std::unique_ptr<Resume> resume, std::uint64_t acknowledged) = 0;
    virtual void not_found(status::Reason reason, bool tried) = 0;
    virtual void hold_ended() = 0;
    virtual void session_advanced() = 0;

protected:
    ~Owner() = default;
};

}  // namespace rs::stream
