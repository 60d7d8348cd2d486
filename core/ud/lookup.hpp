#pragma once

#include <functional>
#include <optional>

#include "core/reactor/service.hpp"
#include "core/ud/queue_pair.hpp"

namespace rs::ud {

// Finds the path to a peer in the background, and may then ask its datagram service a question.
class Lookup : public base::RefCounted {
public:
    struct Result {
        // -ECONNREFUSED if the service refused, or there is none; else as for reason_for().
        int error = 0;
        Path path;
        std::uint32_t queue_pair = 0;
        Bytes answer;  // of a refusal too
    };
    // Called once, within a few seconds, on the service thread with no lock held.
    using Callback = std::function<void(Lookup& lookup, const Result& result)>;

    // Under any lock. It keeps `owner` alive until it ends. Empty if memory or threads are short.
    static base::Ref<Lookup> start(base::RefCounted& owner, const base::Address& local,
                                   const base::Address& peer,
                                   const std::optional<Encoded>& question, Callback callback,
                                   base::Marking marking = {});
    // Under any lock. The callback may still run if it is about to.
    void cancel();

    [[nodiscard]] const base::Address& local() const { return local_; }
    [[nodiscard]] const base::Address& peer() const { return peer_; }

    // For make_ref.
    Lookup(base::RefCounted& owner, const base::Address& local, const base::Address& peer,
           const std::optional<Encoded>& question, Callback callback);

private:
    void on_task();
    int begin();
    void on_event(const verbs::CmEvent& event);
    int advance(const verbs::CmEvent& event);
    void finish(int error);

    base::Ref<base::RefCounted> owner_;
    base::Address local_;
    base::Address peer_;
    std::optional<Encoded> question_;
    Callback callback_;
    Result result_;
    std::atomic<bool> cancelled_{false};
    verbs::CmId id_{*this, [this](verbs::CmEvent& event) { on_event(event); }};
    reactor::Task task_{*this, [this] { on_task(); }};
};

}  // namespace rs::ud
