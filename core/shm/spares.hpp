// Gives a connection a lane on a link that is already there, in the program's own calls: a busy
// process's service thread gets little time. It is usually a spare, which an earlier one has left.
//
// The client posts a request on its warm links. The server finds it, claims a spare, and answers
// with its slot. Each checks the other's right to the connection as in a search.
#pragma once

#include <memory>

#include "core/shm/links.hpp"

namespace rs::shm {

// The client's side. Call under the socket's lock.
class SpareRequest {
public:
    SpareRequest() = default;
    ~SpareRequest() { withdraw(); }
    SpareRequest(const SpareRequest&) = delete;
    SpareRequest& operator=(const SpareRequest&) = delete;

    // The connection need not be established yet.
    void post(const Endpoints& endpoints);
    [[nodiscard]] bool posted() const { return !links_.empty(); }
    [[nodiscard]] bool is_answered() const;
    // Ends the request.
    std::unique_ptr<rs::Lane> take_answer(const Endpoints& endpoints);
    // The server sees the end of a lane that it has already answered with.
    void withdraw();
    // In a forked child.
    void forget();

private:
    std::unique_ptr<rs::Lane> end(const Endpoints* endpoints);

    Links::Some links_;
    std::uint64_t asking_ = 0;
    int socket_ = -1;
};

// The server's side. The first costs no system call.
bool any_spare_requested();
std::unique_ptr<rs::Lane> answer_spare_request(const Endpoints& endpoints);

}  // namespace rs::shm
