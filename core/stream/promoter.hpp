// When a stream looks for a lane, where, and when it looks again.
#pragma once

#include <memory>

#include "core/reactor/service.hpp"
#include "core/stream/owner.hpp"
#include "core/stream/threshold.hpp"

namespace rs::stream {

// One kind of lane.
struct Finder {
    Threshold::Limits threshold;
    bool config::Policy::*allowed;
    // Reason::none if it is worth a search.
    status::Reason (*refusal)(const Endpoints& endpoints);
    base::Ref<Search> (*search)(const Endpoints& endpoints, base::Ref<Search::Client> client);
    std::unique_ptr<Resume> (*resume)(std::unique_ptr<Lane> lane, Carrier& carrier);
    status::Reason when_unanswered;
    // On iWARP, the RDMA CM can listen on the client's port only if its TCP socket allows it.
    bool shares_port;
};

// Runs one search on the service thread. Call its methods under the socket's lock.
class Lookup final : public Search::Client {
public:
    Lookup(Owner& owner, Carrier& carrier, const Finder& finder, const Endpoints& endpoints);
    // 0 or -errno.
    int start() { return task_.post(); }
    void cancel();
    [[nodiscard]] const Finder& finder() const { return finder_; }

private:
    void serve();
    void lane_found(std::unique_ptr<Lane> lane) override;
    void lane_refused(status::Reason reason, bool tried) override;
    // Null if it has been cancelled.
    Owner* finish();

    Owner* owner_;
    base::Ref<Socket> socket_;
    Carrier& carrier_;
    const Finder& finder_;
    Endpoints endpoints_;
    std::uint64_t acknowledged_ = 0;
    bool set_reuse_ = false;
    base::Ref<Search> search_;  // the service thread's
    reactor::Task task_{*this, [this] { serve(); }};
};

// Call under the socket's lock, but for count() and pinned().
class Promoter {
public:
    explicit Promoter(const config::Policy& policy) { restart(policy); }

    static bool is_eager(const config::Policy& policy) {
        return policy.require || policy.promote_after == 0U;
    }
    // Whether a search is due.
    bool count(std::size_t bytes) { return threshold_.count(bytes); }
    [[nodiscard]] bool due() const { return threshold_.reached(); }
    // Returns Reason::none with `lookup` started, or why not.
    status::Reason start(Owner& owner, Carrier& carrier, base::Ref<Lookup>& lookup);

    void restart(const config::Policy& policy);
    // After restart(): the connection has shown that a lane pays, so its next call searches.
    void resume(const config::Policy& policy) { threshold_.count(limits(policy).bytes); }
    // After a search that came to nothing.
    void back_off(const config::Policy& policy, status::Reason reason);
    void retry_soon() { threshold_.retry_soon(); }
    void suspend() { threshold_.suspend(); }

    // If set, the socket stays on the kernel for good. The first reason stands.
    [[nodiscard]] status::Reason pinned() const { return pinned_; }
    void pin(status::Reason reason) {
        if (pinned_ == status::Reason::none) pinned_ = reason;
    }

private:
    [[nodiscard]] Threshold::Limits limits(const config::Policy& policy) const;

    Threshold threshold_;
    std::atomic<status::Reason> pinned_{status::Reason::none};
    std::uint8_t finder_ = 0;  // the one that the last search chose
};

}  // namespace rs::stream
