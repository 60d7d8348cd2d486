#pragma once

#include <memory>

#include "core/reactor/service.hpp"
#include "core/socket/lane.hpp"
#include "core/stream/receiver.hpp"
#include "core/stream/sender.hpp"

namespace rs::stream {

class Stream;

// What a stream has from the start of a search to the end of its lane, kept apart so that a stream
// which is never promoted stays small. Its fields are guarded by the stream's lock.
class alignas(64) Promotion final : public Search::Client,
                                    public Listener,
                                    public base::ListNode<> {
public:
    Promotion(Stream& owner, const Endpoints& ends, bool use_shm);
    ~Promotion() override;

    void lane_found(std::unique_ptr<Lane> found) override;
    void lane_refused(status::Reason why, bool tried) override;
    void notify(std::uint32_t events) override;
    void wake() override;
    void attention() override;

    // Has the service thread start or cancel the search, or advance the lane. 0 or -errno.
    int post() { return task_.post(); }
    void post_at(base::Time time) { task_.post_at(time); }
    // Exit waits for those that are still returning after their stream was closed.
    void outlive_close();
    void end();

    std::unique_ptr<Lane> lane;
    Sender sender;
    Receiver receiver;
    // The peer's flags that the two have been advanced to.
    std::uint8_t peer_seen = 0;
    bool lane_failed = false;
    bool asked_to_leave = false;
    bool closing = false;           // the program has closed the socket, or is exiting
    bool shutdown_pending = false;  // SHUT_WR, until the sender has returned
    status::Reason reason = status::Reason::none;  // why it is returning
    base::Time give_up_at = base::never;
    base::Time await_fin_until = base::never;
    const Endpoints endpoints;
    const bool by_shm;

private:
    void serve();
    void search();
    void restore_reuse();

    base::Ref<Stream> stream_;
    reactor::Task task_{*this, [this] { serve(); }};
    // The service thread's.
    base::Ref<Search> search_;
    bool searched_ = false;
    bool set_reuse_ = false;

    friend class Orphans;
};

}  // namespace rs::stream
