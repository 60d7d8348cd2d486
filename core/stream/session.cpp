#include "core/stream/session.hpp"

#include "core/base/tuning.hpp"
#include "core/status/log.hpp"

namespace rs::stream {
namespace {

constexpr std::uint32_t input = POLLIN | POLLRDNORM;
constexpr std::uint32_t output = POLLOUT | POLLWRNORM;

std::uint32_t lane_events(std::uint32_t wanted) {
    return ((wanted & input) != 0 ? POLLIN : 0) | ((wanted & output) != 0 ? POLLOUT : 0);
}

bool goes_by_tcp(Handover::Sending sending) {
    return sending == Handover::Sending::tcp || sending == Handover::Sending::done;
}

}  // namespace

Session::Session(Owner& owner, Carrier& carrier, std::unique_ptr<Resume> resume,
                 std::uint64_t acknowledged, bool inherited)
    : socket_(&carrier.socket()),
      resume_(std::move(resume)),
      lane_(resume_->lane()),
      disconnected_(inherited),
      inherited_(inherited),
      receiver_(carrier, *resume_),
      handover_(inherited ? Handover::inherited(resume_->traits().when_gone)
                          : Handover(resume_->traits().when_gone)),
      owner_(owner),
      carrier_(carrier),
      sender_(carrier, *resume_, acknowledged) {
    lane_.attach(*this);
    // The peer's grant and commit wake nobody, and an idle socket's status should show them.
    start_ticking();
}

base::Ref<Session> Session::inherit(Owner& owner, Carrier& carrier, bool wanted) {
    std::unique_ptr<Resume> resume = resume_->inherit(carrier, wanted);
    if (!resume) return {};
    return base::make_ref<Session>(owner, carrier, std::move(resume), 0, true);
}

void Session::end() {
    if (handover_.finished() && !carrier_.differs()) resume_->retire();
    resume_.reset();
    if (!disconnected_) stop_timers();
}

void Session::disconnect() {
    if (std::exchange(disconnected_, true)) return;
    lane_.disconnect();
    stop_timers();
}

void Session::occur(Occasion occasion, status::Reason reason) {
    probe_.end(carrier_.fd());  // this process may be about to go
    // A stopped peer gets one moment, and not one for each of its connections.
    if (plan_for(occasion).receive != Plan::Receive::keep) {
        const base::Time start = std::min(base::now(), lane_.silent_since());
        grace_ends_ = std::min(grace_ends_, start + resume_->traits().grace);
    }
    run(event::Occurred{occasion, reason});
    // With the lane disconnected, a silent peer could no longer be told where the bytes resume.
    if (occasion == Occasion::vacate && base::now() >= grace_ends_ && receiver_.in_lane() == 0)
        run(event::Occurred{Occasion::second_holder, reason});
    // Only now, when the peer can write no more.
    if (occasion == Occasion::shut_read) resume_->tell_holders(SharedLane::shut_read);
}

void Session::post(Occasion occasion, status::Reason reason) {
    if (!disconnected_ && attention_.post() == 0) posted_ = {occasion, reason};
}

void Session::attention() {
    attention_.post();
    socket_->wake();
}

void Session::on_attention() {
    const guest::Lock lock(socket_->mutex());
    if (!resume_) return;
    if (const auto occurred = std::exchange(posted_, std::nullopt)) {
        occur(occurred->occasion, occurred->reason);
    } else {
        advance();
    }
    owner_.session_advanced();
}

BOOST_NOINLINE void Session::catch_up() {
    // TCP's earlier bytes keep the kernel readable, and that is no news.
    const bool reading_up =
        receiver_.source().tcp_first != 0 && lane_.poll().changes == changes_seen_ &&
        (socket_->kernel_events() & (POLLIN | tcp::ended)) == POLLIN &&
        handover_.receiving() == Receiving::open && handover_.sending() != Sending::resending &&
        handover_.sending() != Sending::draining;
    if (!reading_up) advance();
}

void Session::run(Event event) {
    const auto input_state = [this] {
        return std::tuple(handover_.receiving() == Receiving::over, receiver_.source().kind,
                          handover_.shuts_read(), carrier_.hung_up());
    };
    const auto output_state = [this] {
        return std::tuple(handover_.sending(), handover_.shuts_write());
    };
    const auto input_before = input_state();
    const auto output_before = output_state();
    for (Action action{}; (action = handover_.step(event)) != Action::none;)
        event = perform(action);
    note_state();
    const bool input_changed = input_state() != input_before;
    if (!input_changed && output_state() == output_before) return;
    if (handover_.receiving() == Receiving::over && lane_.readable() == 0) carrier_.clear_reset();
    // An edge-triggered waiter must hear of what a switch has made ready, and of nothing else.
    carrier_.changed();
    socket_->notify(edges_among((input_changed ? POLLIN : 0) | POLLOUT));
}

std::uint32_t Session::edges_among(std::uint32_t events) {
    if ((socket_->kernel_events() & tcp::dead) != 0 || handover_.shuts_read()) return events;
    if (!was_full_) events &= ~(output | POLLWRBAND);
    const bool repeats =
        (events & (POLLIN | POLLRDHUP)) == POLLIN && receiver_.has_only_resent_bytes();
    if (repeats && !disconnected_ && late_edge_.post_after(tuning::late_edge) == 0)
        events &= ~input;
    return events;
}

void Session::on_late_edge() {
    const guest::Lock lock(socket_->mutex());
    if (resume_ && receiver_.expect_edge()) socket_->notify(POLLIN);
}

Event Session::perform(Action action) {
    switch (action) {
        case Action::look_at_kernel:
            carrier_.changed();
            kernel_ = carrier_.kernel_events();
            return event::KernelSeen{(kernel_ & tcp::dead) != 0,
                                     socket_->kernel_in_use(Direction::send) || holds_back_,
                                     socket_->kernel_in_use(Direction::receive)};
        case Action::look_at_peer:
            peer_ = lane_.poll();
            changes_seen_ = peer_.changes;
            return peer_;
        case Action::follow_peer:
            return receiver_.follow(kernel_, peer_);
        case Action::ask:
        case Action::ask_exactly:
            resume_->ask(action == Action::ask_exactly);
            return event::News{};
        case Action::commit:
            return sender_.commit(peer_);
        case Action::resend:
            return sender_.resend(handover_.lane_failed());
        case Action::end_sending:
            resume_->end_sending();
            break;
        case Action::grant:
            // A resend then soon reaches the receiver's kernel, whether or not we read.
            tcp::grow_receive_buffer(carrier_.fd());
            resume_->fit_buffers();
            lane_.grant(tcp::arrived(carrier_.fd()));
            break;
        case Action::shut_write:
            if (carrier_.shutdown(SHUT_WR) == 0) resume_->tell_holders(SharedLane::sent_fin);
            break;
        case Action::shut_read:
            carrier_.shutdown(SHUT_RD);
            break;
        case Action::hang_up:
            carrier_.hang_up();
            break;
        case Action::reset:
            status::log_info("resetting the connection to %s: %s",
                             base::Address::peer_of(carrier_.fd()).text().data(),
                             text_of(handover_.reason()));
            resume_->release_linger();
            carrier_.reset();
            receiver_.give_up();
            break;
        case Action::none:
            break;
    }
    return event::Done{};
}

void Session::note_state() {
    const Source& source = receiver_.source();
    const Sending sending = handover_.sending();
    const Receiving receiving = handover_.receiving();
    alarms_ = tcp::dead;
    if (receiving != Receiving::over)
        alarms_ |= source.kind == Source::Kind::tcp ? tcp::ended : POLLIN;
    // Another holder may take the bytes, or finish the resend. TCP's queue may drain.
    restless_ = source.tcp_first != 0 || receiving == Receiving::closing ||
                sending == Sending::resending ||
                (sending == Sending::draining && handover_.may_commit());

    const std::uint32_t pauses = handover_.pauses();
    socket_->status()->pauses += pauses - std::exchange(pauses_counted_, pauses);
    if (sending == Sending::draining && !disconnected_) {
        draining_tick_.post_after(tuning::draining_tick);
    } else if (sending == Sending::resending || resume_->wants_tick()) {
        tick_soon();
    }
    if (BOOST_UNLIKELY(peer_.gone) && !probe_.has_begun()) probe();
    report();
}

void Session::report() {
    if (handover_.finished()) return;
    const bool sends = handover_.sending() == Sending::lane;
    const bool receives = receiver_.source().kind == Source::Kind::lane;
    status::Reason reason = handover_.reason();
    if (reason == status::Reason::none && !(sends && receives)) {
        const bool had_bytes = sends ? socket_->status()->receive_path != status::Path::kernel
                                     : socket_->status()->send_path != status::Path::kernel;
        const bool paused = had_bytes || socket_->status()->reason == status::Reason::paused;
        reason = paused ? status::Reason::paused : status::Reason::switching;
    }
    socket_->report(sends ? lane_.path() : status::Path::kernel,
                    receives ? lane_.path() : status::Path::kernel,
                    sends && receives ? status::Reason::none : reason);
}

tuning::Traffic Session::traffic() const {
    return {2 * sends_, lane_bytes() - earlier_bytes_};
}

std::uint64_t Session::lane_bytes() const {
    return socket_->status()->lane_sent.get() + socket_->status()->lane_received.get();
}

bool Session::safe_for_others() const {
    return handover_.sending() == Sending::done &&
           (handover_.receiving() == Receiving::over ||
            (handover_.receiving() == Receiving::closing && resume_->tcp_is_clean()));
}

void Session::note_full() {
    was_full_ = true;
    edges_when_full_ = socket_->edges(POLLOUT);
}

// A small write may fit before the socket counts as writable, and the edge is then still owed.
void Session::note_room() {
    if (BOOST_UNLIKELY(was_full_)) was_full_ = socket_->edges(POLLOUT) == edges_when_full_;
}

std::size_t Session::count_written(std::size_t count) {
    if (count == 0) return 0;
    socket_->status()->lane_sent.add(count);
    note_room();
    if (BOOST_UNLIKELY(pace_.is_slow()) && lane_.backlog() > tuning::usual_receive_buffer)
        tick_soon();
    start_ticking();
    return count;
}

std::size_t Session::send_cached(const FileRange& range) {
    refresh();
    if (handover_.sending() == Sending::tcp && handover_.may_commit()) run(event::Writing{});
    if (handover_.sending() == Sending::lane)
        return sender_.may_write() ? count_written(lane_.write_file(range)) : 0;
    if (handover_.sending() != Sending::tcp || handover_.shuts_write()) return 0;
    const std::size_t count = carrier_.send_file(
        {range.file, range.position, std::min(range.length, tuning::tcp_piece), range.scratch});
    if (count != 0) wrote_tcp(static_cast<ssize_t>(count));
    return count;
}

std::size_t Session::send_on_lane(Cursor& data) {
    return sender_.may_write() ? count_written(lane_.write(data)) : 0;
}

void Session::wrote_tcp(ssize_t result) {
    result == -EAGAIN ? note_full() : note_room();
    if (handover_.sending() == Sending::tcp && result > 0)
        run(event::WroteTcp{static_cast<std::size_t>(result)});
}

BOOST_NOINLINE ssize_t Session::send_by_either(Cursor& data, const msghdr& message, int flags,
                                               std::size_t done) {
    refresh();
    if (BOOST_UNLIKELY(handover_.sending() != Sending::lane) && handover_.may_commit())
        run(event::Writing{});
    if (handover_.sending() == Sending::lane && BOOST_UNLIKELY(!sender_.may_write()))
        occur(Occasion::second_holder, status::Reason::shared_by_fork);
    if (BOOST_LIKELY(handover_.sending() == Sending::lane)) {
        if (data.empty()) return 0;
        if (const std::size_t count = count_written(lane_.write(data)); count != 0)
            return static_cast<ssize_t>(count);
        refresh();
    }
    // On a busy machine the service thread may be late, and a writer would think itself blocked
    // for good.
    if (handover_.sending() == Sending::lane || handover_.sending() == Sending::draining)
        run(sender_.tick(handover_.sending(), base::now()));
    if (handover_.shuts_write()) return done != 0 ? 0 : raise_sigpipe(flags);
    if (goes_by_tcp(handover_.sending())) return send_by_tcp(data, message, flags, done);
    note_full();
    tick_soon();
    return data.empty() ? 0 : -EAGAIN;
}

ssize_t Session::send_by_tcp(Cursor& data, const msghdr& message, int flags, std::size_t done) {
    // In pieces, so that a grant is noticed in the middle of a long call.
    Cursor piece =
        data.first(handover_.sending() == Sending::tcp ? tuning::tcp_piece : data.remaining());
    const ssize_t result = carrier_.send(piece, message, flags, done);
    if (result > 0) data.advance(result);
    if (result == -ECONNRESET) {
        advance();
        return carrier_.hung_up() ? carrier_.send(data, message, flags, done) : result;
    }
    wrote_tcp(result);
    return result;
}

ssize_t Session::receive_once(Cursor& data, int flags, std::size_t done) {
    const std::size_t peeked = (flags & MSG_PEEK) != 0 ? done : 0;
    const Source& source = receiver_.source();
    receiver_.expect_edge();
    if (handover_.receiving() == Receiving::over) {
        const ssize_t count = carrier_.receive(data, flags, done);
        if (count > 0 && (flags & MSG_PEEK) == 0) resume_->count_tcp(count);
        return count;
    }
    if (receiver_.lane_is_next(peeked)) {
        const std::size_t count = receiver_.read_lane(data, flags, peeked - source.tcp_first);
        return count != 0 || data.empty() ? static_cast<ssize_t>(count) : -EAGAIN;
    }
    const ssize_t count = receiver_.read_tcp(data, flags, done);
    if (count > 0 && (flags & MSG_PEEK) == 0 && handover_.receiving() == Receiving::paused)
        run(event::ReadTcp{});
    return count;
}

// A short read tells the program that nothing more is waiting, so this goes on across a switch.
BOOST_NOINLINE ssize_t Session::receive_by_either(Cursor& data, int flags, std::size_t done) {
    const auto place = [this] {
        return std::tuple(handover_.receiving(), receiver_.source().kind, receiver_.on_lane());
    };
    std::size_t total = 0;
    ssize_t count = 0;
    for (int switches = 0; switches < 4; ++switches) {
        const auto before = place();
        count = receive_once(data, flags, done + total);
        total += std::max<ssize_t>(count, 0);
        if (data.empty() || (count <= 0 && count != -EAGAIN)) break;
        refresh();
        const std::size_t peeked = (flags & MSG_PEEK) != 0 ? done + total : 0;
        if (place() == before && !receiver_.lane_is_next(peeked)) break;
    }
    if (total != 0) return static_cast<ssize_t>(total);
    // A peek has seen all that there will be.
    const bool ends = (handover_.shuts_read() && !receiver_.source().more_comes) ||
                      (done != 0 && (kernel_ & tcp::ended) != 0);
    return count == -EAGAIN && ends ? 0 : count;
}

std::uint32_t Session::events(std::uint32_t wanted) {
    refresh();
    std::uint32_t events = carrier_.events();
    // A reset that came after refresh() may stand for a FIN.
    if (BOOST_UNLIKELY((events & ~kernel_ & tcp::dead) != 0)) {
        advance();
        events = carrier_.events();
    }
    const Source& source = receiver_.source();
    if (source.kind != Source::Kind::tcp && source.tcp_first == 0)
        events = (events & ~input) | (receiver_.in_lane() != 0 ? input : 0);
    if (BOOST_UNLIKELY(handover_.shuts_read()))
        events |= input | POLLRDHUP | (carrier_.has_sent_fin() ? POLLHUP : 0);
    if (BOOST_LIKELY(handover_.sending() == Sending::lane)) {
        events = (events & ~output) | (lane_.writable() ? output : 0);
    } else if (!goes_by_tcp(handover_.sending())) {
        events = (events & ~output) | (handover_.shuts_write() ? output : 0);
    }
    if ((events & POLLIN) == 0 && (wanted & input) != 0) receiver_.expect_edge();
    if (BOOST_UNLIKELY((events & POLLOUT) == 0)) note_full();
    return events;
}

void Session::arm(std::uint32_t wanted) {
    lane_.arm(lane_events(wanted));
}

bool Session::arm_bell(std::uint32_t wanted, reactor::BellSet& bells) {
    return lane_.arm_bell(lane_events(wanted), bells) && awaits_bell(wanted);
}

reactor::SharedFutex Session::arm_futex(std::uint32_t wanted) {
    if (awaits_bell(wanted)) return lane_.arm_futex(lane_events(wanted));
    arm(wanted);
    return {};
}

bool Session::awaits_bell(std::uint32_t wanted) const {
    return !is_ending() && ((wanted & output) == 0 || handover_.sending() == Sending::lane) &&
           ((wanted & input) == 0 || receiver_.on_lane());
}

reactor::Prospect Session::prospect() const {
    if (restless_ || (handover_.sending() != Sending::lane && !receiver_.on_lane()))
        return reactor::Prospect::none;
    return lane_.prospect();
}

}  // namespace rs::stream
