// A session's timers, which watch its backlog and a silent peer, and free its lane's unused pages.
#include "core/base/tuning.hpp"
#include "core/guest/fork.hpp"
#include "core/reactor/cpu_quota.hpp"
#include "core/stream/session.hpp"

namespace rs::stream {
namespace {

struct Metronomes {
    reactor::Metronome ticks{tuning::tick};
    reactor::Metronome trusting_ticks{tuning::trusting_tick};
    reactor::Metronome idle{tuning::idle_time};
};

constinit guest::PerProcess<Metronomes> metronomes;

}  // namespace

void Session::stop_timers() {
    attention_.cancel();
    draining_tick_.cancel();
    late_edge_.cancel();
    if (probe_.has_begun()) next_probe_.cancel();
    probe_.end(carrier_.fd());
    metronomes->ticks.cancel(tick_);
    metronomes->trusting_ticks.cancel(trusting_tick_);
    metronomes->idle.cancel(slow_tick_);
    metronomes->idle.cancel(trim_);
}

void Session::start_ticking() {
    if (!disconnected_ && !std::exchange(ticking_, true)) metronomes->ticks.post(tick_);
}

void Session::tick_soon() {
    if (pace_.distrust()) ticking_ = false;
    start_ticking();
}

void Session::on_tick() {
    reactor::review_cpu_quota();
    const guest::Lock lock(socket_->mutex());
    if (!resume_ || disconnected_) return;
    ticking_ = false;
    // A forked child, or a peer with no link, cannot ring.
    refresh();
    const event::Ticked ticked = sender_.tick(handover_.sending(), base::now());
    run(ticked);
    sender_.review_backlog();
    using Next = TickPace::Next;
    Next next = pace_.after(ticked, lane_.written(), sends_);
    // Only a tick tells them that no bytes are in flight.
    if (next == Next::slow && sender_.has_elders()) next = Next::trusting;
    metronomes->idle.post(trim_);
    if (next != Next::after_write && handover_.sending() == Sending::lane &&
        !std::exchange(ticking_, true)) {
        if (next == Next::quick) metronomes->ticks.post(tick_);
        if (next == Next::trusting) metronomes->trusting_ticks.post(trusting_tick_);
        if (next == Next::slow) metronomes->idle.post(slow_tick_);
    }
    owner_.session_advanced();
}

void Session::probe() {
    const bool may_await_reset =
        handover_.receiving() != Receiving::over && (kernel_ & tcp::ended) == 0;
    if (!may_await_reset || disconnected_) return probe_.end(carrier_.fd());
    // The peer may be alive behind an outage, and ours would count among the program's own.
    if (handover_.lane_failed() && probe_.program_keeps_alive(carrier_.fd())) return;
    if (const auto delay = probe_.step(carrier_.fd())) next_probe_.post_after(*delay);
}

void Session::on_probe() {
    const guest::Lock lock(socket_->mutex());
    if (resume_) probe();
}

void Session::on_trim() {
    const guest::Lock lock(socket_->mutex());
    if (!resume_ || disconnected_) return;
    refresh();
    if (lane_.trim()) metronomes->idle.post(trim_);
    owner_.session_advanced();
}

}  // namespace rs::stream
