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
    // A search takes little longer than TCP needs for its head start, so a sender may wait for it.
    bool is_quick;
};

// Runs one search on the service thread. Call its methods under the socket's lock.
class Lookup final : public Search::Client {
public:
    Lookup(Owner& owner, Carrier& carrier, const Finder& finder, const Endpoints& endpoints);
    // 0 or -errno.
    int start(base::Time lent_since);
    void cancel();
    [[nodiscard]] const Finder& finder() const { return finder_; }
    // What to say if it has had no answer.
    [[nodiscard]] status::Reason unanswered() const { return unanswered_; }
    // Once, for a moment. The owner is told when that is over.
    void hold_writes();
    [[nodiscard]] bool holds_writes() const { return hold_began_ != base::never; }

private:
    void serve();
    void review_hold();
    void read_notice();
    void watch_for_notice();
    void lane_found(std::unique_ptr<Lane> lane) override;
    void lane_refused(status::Reason reason, bool tried) override;
    // Null if it has been cancelled.
    Owner* finish();

    std::atomic<Owner*> owner_;
    base::Ref<Socket> socket_;
    Carrier& carrier_;
    const Finder& finder_;
    Endpoints endpoints_;
    base::Time patient_until_ = base::now() + tuning::search_patience;
    base::Time hold_began_ = base::never;
    base::Time lent_since_ = base::never;
    std::uint64_t acknowledged_ = 0;
    base::Duration notice_delay_ = tuning::first_notice_look;
    std::atomic<status::Reason> unanswered_{finder_.when_unanswered};
    bool set_reuse_ = false;
    bool worth_a_wait_ = false;
    base::Ref<Search> search_;  // the service thread's
    reactor::Task task_{*this, [this] { serve(); }};
    reactor::Task hold_{*this, [this] { review_hold(); }};
    reactor::Task notice_{*this, [this] { watch_for_notice(); }};
};

// Call under the socket's lock, but for count() and pinned().
class Promoter {
public:
    explicit Promoter(const config::Policy& policy) { restart(policy); }

    static bool is_eager(const config::Policy& policy) {
        return policy.require || policy.promote_after == 0U;
    }
    // Whether the policy leaves the moment to us.
    static bool may_be_early(const config::Policy& policy) {
        return policy.via_shm && !policy.require && !policy.promote_after;
    }
    // Whether a look is due.
    bool count(std::size_t bytes) { return threshold_.count(bytes); }
    [[nodiscard]] bool due() const { return threshold_.reached(); }
    [[nodiscard]] Threshold::Limits traffic() const { return threshold_.traffic(); }
    [[nodiscard]] Threshold::Limits next_look() const { return threshold_.next(); }
    void look_at(Threshold::Limits traffic) { threshold_.set(traffic); }
    // Returns Reason::none with `lookup` started, or why not. The next look is when the sender's
    // head start is over. Programs that were started after `lent_since` may hold the socket.
    status::Reason start(Owner& owner, Carrier& carrier, base::Ref<Lookup>& lookup, bool early,
                         base::Time lent_since);

    void restart(const config::Policy& policy);
    // After restart(): the connection has shown that a lane pays, so its next call searches.
    void resume(const config::Policy& policy) { threshold_.count(limits(policy).bytes); }
    // After a search that came to nothing.
    void back_off(const config::Policy& policy, status::Reason reason);
    void retry_soon() { threshold_.retry_soon(); }
    void suspend() { threshold_.suspend(); }

    // If set, the socket stays on the kernel. The first reason stands.
    [[nodiscard]] status::Reason pinned() const { return pinned_; }
    void pin(status::Reason reason) {
        if (pinned_ == status::Reason::none) pinned_ = reason;
        if (pinned_ != reason) for_good_ = true;
    }
    void pin_for_good(status::Reason reason) {
        pin(reason);
        for_good_ = true;
    }
    // If so, it may be unpinned when that reason is over.
    [[nodiscard]] bool is_pinned_only_for(status::Reason reason) const {
        return pinned_ == reason && !for_good_;
    }
    void unpin() { pinned_ = status::Reason::none; }

private:
    [[nodiscard]] Threshold::Limits limits(const config::Policy& policy) const;
    status::Reason choose_finder(const Endpoints& endpoints);

    Threshold threshold_;
    std::atomic<status::Reason> pinned_{status::Reason::none};
    bool for_good_ : 1 = false;
    bool may_be_redirected_ : 1 = false;
    std::uint8_t finder_ : 6 = 0;  // the one that the last search chose
};

}  // namespace rs::stream
