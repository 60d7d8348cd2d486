// How a link begins and ends. Every change of its phase but three is here: see post(),
// after_completions() and on_chore().
#include <cinttypes>

#include "core/rc/flushing.hpp"
#include "core/rc/history.hpp"
#include "core/rc/link.hpp"
#include "core/status/log.hpp"

namespace rs::rc {
namespace {

using std::chrono::milliseconds;

// An iWARP send completes when TCP has taken it, and hanging up can lose it. Our own kind hangs up
// on DISCONNECT, which is proof; rdma-core does not.
constexpr auto wait_for_hang_up = milliseconds(2000);
constexpr auto wait_without_proof = milliseconds(50);
// rdma-core may never send first, so towards it we then rely on the driver's own opening message.
// Sending at once would not do: Soft-iWARP fails a dial whose reply has more bytes behind it.
constexpr auto wait_for_first_word = milliseconds(100);
// A lane's last messages are a courtesy: the stream recovers without them.
constexpr auto lane_close_time = milliseconds(500);

}  // namespace

Link::Link()
    : poster_(*this),
      cm_(*this, [this](verbs::CmEvent& event) { on_cm_event(event); }),
      tick_(*this, [this] { on_tick(); }),
      keepalive_task_(*this, [this] { on_keepalive(); }),
      chore_(*this, [this] { on_chore(); }) {}

int Link::open(const Sizes& sizes, const std::optional<LaneName>& lane, Hello& hello) {
    if (const int error = cm_.device(device_)) return error;
    is_lane_ = lane.has_value();
    iwarp_ = device_->is_iwarp();
    iomap_entries_ = round_iomap_entries(sizes.iomap_entries);
    if (!is_lane_) flushing::enrol();
    if (const int error = verbs::Domain::open(*device_, domain_)) return error;
    if (const int error = poster_.open(*device_, domain_->get(), cm_.get()->port_num, sizes))
        return error;

    Protocol::Setup setup;
    setup.iwarp = iwarp_;
    setup.soft_device = device_->is_soft();
    setup.lane = lane;
    setup.send_queue = poster_.capacity().max_send_wr;
    setup.credits = poster_.credits();
    setup.iomap_entries = iomap_entries_;
    Buffer words;
    words.size = poster_.word_bytes();
    if (const int error = buffers_.open(*domain_, sizes, setup, words)) return error;
    if (const int error = cm_.advance(queue_pair(), IBV_QPS_INIT)) return error;

    const guest::Lock lock(mutex());
    hello = protocol_.open(setup);
    poster_.counters().largest_window = setup.window.size;
    poster_.set_words(words);
    return poster_.post_receives() ? 0 : -ENOMEM;
}

bool Link::start(const Hello& peer, bool accepted) {
    const guest::Lock lock(mutex());
    if (!protocol_.start(peer)) return false;
    accepted_ = accepted;
    for (; early_messages_ != 0; --early_messages_) receive(0);
    if (phase_ == Phase::opening) phase_ = Phase::connecting;
    return true;
}

void Link::establish() {
    handshake_ = nullptr;
    const guest::Lock lock(mutex());
    if (phase_ == Phase::ended) {
        chore_.post();
        return;
    }
    phase_ = iwarp_ && accepted_ ? Phase::listening : Phase::open;
    if (phase_ == Phase::listening && !protocol_.extended()) {
        listen_until_ = base::now() + wait_for_first_word;
        chore_.post_at(listen_until_);
    }
    keep_ticking();
    after_completions();
}

void Link::abandon() {
    handshake_ = nullptr;
    {
        const guest::Lock lock(mutex());
        phase_ = Phase::ended;
    }
    release_device();
}

void Link::try_path(std::size_t size, std::function<void(Trial)> done) {
    tried_ = std::move(done);
    const guest::Lock lock(mutex());
    trying_ = true;
    const Action trial = protocol_.trial(size);
    post({&trial, 1});
}

void Link::on_cm_event(verbs::CmEvent& event) {
    if (handshake_) {
        const verbs::CmId::Callback handler = handshake_;  // it may clear handshake_
        return handler(event);
    }
    if (!cm_) return;
    const bool removed = event.type == RDMA_CM_EVENT_DEVICE_REMOVAL;
    if (!removed && event.type != RDMA_CM_EVENT_DISCONNECTED &&
        event.type != RDMA_CM_EVENT_REJECTED) {
        return;
    }
    const guest::Lock lock(mutex());
    take_completions();
    end(removed ? "the device has gone" : "the peer has hung up");
}

void Link::abort() {
    const guest::Lock lock(mutex());
    end("it was aborted");
}

void Link::close() {
    const guest::Lock lock(mutex());
    listener_ = nullptr;
    if (std::exchange(closed_, true) || phase_ == Phase::ended) return;
    poster_.queue_pair().set_awaited(true);
    protocol_.inbound().end_at(is_lane_ ? protocol_.inbound().received() : 0);
    protocol_.finish(Message::disconnect);
    if (is_lane_) {
        protocol_.withhold();
        end_at_ = base::now() + lane_close_time;
        chore_.post_at(end_at_);
    } else {
        flushing_ = true;
        flushing::begin();
    }
    send();
    keep_ticking();
    take_completions();
    end_if_finished();
}

void Link::end_if_finished() {
    const bool established = phase_ == Phase::open || phase_ == Phase::listening;
    if (!established || !protocol_.finished()) return;
    if (protocol_.got_disconnect()) return end("the peer has closed it");
    if (!iwarp_) return end("it was closed");
    const bool proof_comes = protocol_.extended() && protocol_.sent_disconnect();
    end_at_ =
        std::min(end_at_, base::now() + (proof_comes ? wait_for_hang_up : wait_without_proof));
    chore_.post_at(end_at_);
}

void Link::end(const char* why) {
    if (phase_ == Phase::ended) return;
    phase_ = Phase::ended;
    if (const auto& lane = protocol_.lane()) {
        if (gives_up_ && cramped_ticks_ != 0) {
            history::starved(*lane);
        } else if (!protocol_.finished()) {
            history::failed(*lane, timed_out_ && !trying_ && !closed_);
        }
    }
    const Counters& counts = poster_.counters();
    status::log_debug("RDMA connection ended, because %s: writes=%" PRIu64 " work_requests=%" PRIu64
                      " doorbells=%" PRIu64 " signalled=%" PRIu64 " receive_posts=%" PRIu64
                      " largest_window=%zu",
                      why, counts.writes, counts.work_requests, counts.doorbells, counts.signalled,
                      counts.receive_posts, counts.largest_window);
    poster_.queue_pair().set_awaited(false);
    announce();
    chore_.post();
}

void Link::release_device() {
    const base::Ref<Link> self(this);
    base::List<Link, Link>::remove(*this);
    tick_.cancel();
    keepalive_task_.cancel();
    if (poster_.queue_pair()) cm_.disconnect();
    poster_.queue_pair().close();
    buffers_.deregister();
    base::Ref<verbs::Device> device;
    base::Ref<verbs::Domain> domain;
    bool was_flushing = false;
    {
        const guest::Lock lock(mutex());
        std::swap(device, device_);
        std::swap(domain, domain_);
        was_flushing = std::exchange(flushing_, false);
    }
    cm_.reset();
    if (was_flushing) flushing::end();
}

base::Ref<verbs::Domain> Link::live_domain() {
    const guest::Lock lock(mutex());
    return phase_ != Phase::ended ? domain_ : base::Ref<verbs::Domain>();
}

Sizes Link::sizes() {
    const guest::Lock lock(mutex());
    return {poster_.capacity().max_send_wr,     poster_.credits(),
            poster_.capacity().max_inline_data, iomap_entries_,
            buffers_.limit(Buffers::Use::ring), buffers_.limit(Buffers::Use::window)};
}

Counters Link::counters() {
    const guest::Lock lock(mutex());
    return poster_.counters();
}

}  // namespace rs::rc
