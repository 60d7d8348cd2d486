#pragma once

#include <memory>

#include "core/os/service.hpp"
#include "core/socket/lane.hpp"
#include "core/stream/receiver.hpp"
#include "core/stream/sender.hpp"

namespace rs::stream {

class Stream;

// What a stream has from the start of a search to the end of its lane, kept apart so that a stream
// which is never promoted stays small. Its fields are guarded by the stream's lock.
class alignas(64) Promotion final : public Search::Client, public Listener, public os::ListNode<> {
public:
    Promotion(Stream& owner, const Endpoints& ends, bool use_shm);
    ~Promotion() override;

    void lane_found(std::unique_ptr<Lane> found) override;
    void lane_refused(os::Reason why, bool tried) override;
    void notify(std::uint32_t events) override;
    void wake() override;
    void attention() override;

    // Has the service thread start or cancel the search, or advance the lane. 0 or -errno.
    int post() { return task_.post(); }
    void post_at(os::Time time) { task_.post_at(time); }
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
    bool closing = false;                  // the program has closed the socket, or is exiting
    bool shutdown_pending = false;         // SHUT_WR, until the sender has returned
    os::Reason reason = os::Reason::none;  // why it is returning
    os::Time give_up_at = os::never;
    os::Time await_fin_until = os::never;
    const Endpoints endpoints;
    const bool by_shm;

private:
    void serve();
    void search();
    void restore_reuse();

    os::Ref<Stream> stream_;
    os::Task task_{*this, [this] { serve(); }};
    // The service thread's.
    os::Ref<Search> search_;
    bool searched_ = false;
    bool set_reuse_ = false;

    friend class Orphans;
};

}  // namespace rs::stream
