#pragma once

#include <functional>

#include "core/ud/queue_pair.hpp"

namespace rs::ud {

// The CM's datagram service at one address and port. Use it on the service thread only.
class Responder : public base::RefCounted {
public:
    struct Answer {
        Encoded data;
        std::uint32_t queue_pair = 0;  // 0 refuses
    };
    // Called with no lock held. `host` is the address that the question came from.
    using Callback = std::function<Answer(const base::Address& local, const base::Address& host,
                                          Bytes question)>;

    Responder(const base::Address& local, Callback callback)
        : local_(local), callback_(std::move(callback)) {}

    // 0 or -errno, as for bind_datagram_id().
    int open();
    // Must follow a successful open().
    void close() { id_.reset(); }

    [[nodiscard]] const base::Address& local() const { return local_; }
    // False once its device has gone.
    [[nodiscard]] bool is_open() const { return static_cast<bool>(id_); }

private:
    void on_event(verbs::CmEvent& event);

    base::Address local_;
    Callback callback_;
    Encoded refusal_;
    verbs::CmId id_{*this, [this](verbs::CmEvent& event) { on_event(event); }};
};

}  // namespace rs::ud
