#include "core/shm/lane.hpp"

#include <poll.h>
#include <sched.h>

#include "core/base/futex.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/fork.hpp"

namespace rs::shm {
namespace {

using namespace std::chrono_literals;

// A flood is this many small reads in a row, each this soon after the last, with no write between.
constexpr unsigned flood_reads = 8;
constexpr std::size_t small_read = 4096;
constexpr base::Duration flood_interval = 3000ns;
constexpr base::Duration flood_pause = 2000ns;

}  // namespace

Lane::Lane(base::Ref<Port> port, unsigned side, base::Ref<Link> link)
    : port_(std::move(port)),
      header_(port_->header()),
      side_(side),
      self_(header().ends[side]),
      other_(header().ends[1 - side]),
      link_(std::move(link)),
      forks_at_start_(guest::fork_mark()),
      reader_(in(), rings_of(1 - side)),
      writer_(out(), rings_of(side), port_->pages) {
    self_.cpu.store(-1, std::memory_order_relaxed);
}

Lane::~Lane() {
    // First, so that no later fork can see it.
    if (listener_ != nullptr) port_->memory.keep_from_children();
    const bool is_ours_alone = guest::no_fork_since(forks_at_start_);
    // A child that never uses the socket would keep every page.
    for (const unsigned side : {0U, 1U}) {
        if (!is_ours_alone && header().pipes[side].is_spent()) rings_of(side).free_pages();
    }
    if (!link_) return;
    // A spare may serve short connections for good, and none of them lasts until a trim.
    if (const base::Time time = base::now(); time >= port_->next_trim && out().is_spent()) {
        port_->next_trim = time + tuning::idle_time;
        writer_.trim();
    }
    port_->pages = writer_.pages();
    leave_link(may_be_spare_ && header().slots[1 - side_] != 0 && !peer_.corrupt && is_ours_alone);
}

Rings Lane::rings_of(unsigned side) const {
    return {port_->memory.data() + main_offset(side), port_->memory.data() + spill_offset(side)};
}

bool Lane::join(base::Ref<Link> link) {
    if (!link->add(*port_)) return false;
    link_ = std::move(link);
    return true;
}

void Lane::attach(Listener& listener) {
    listener_ = &listener;
    port_->memory.pass_to_children();
    if (link_) link_->listen(*port_, listener);
}

void Lane::disconnect() {
    if (link_) leave_link(false);
}

void Lane::stop_showing() {
    if (shown_socket_ >= 0) link_->stop_showing(std::exchange(shown_socket_, -1));
}

void Lane::leave_link(bool as_spare) {
    stop_showing();
    self_.gone = 1;
    // A peer that has left needs no word.
    if (other_.gone == 0) announce();
    const base::Ref<Link> link = std::exchange(link_, {});
    if (as_spare) return link->keep_spare(port_);
    header().spare |= Header::dropped;
    link->remove(*port_);
}

void Lane::tell_holders(Deed deed) {
    self_.deeds |= deed;
    // A holder that knows of bytes does not look for news before it takes them.
    if (deed == took_unread) in().consumed = in().written & ~Pipe::closed;
    header().changes.fetch_add(1);
}

void Lane::retire() {
    if (!inherited_) self_.retired = 1;
}

std::unique_ptr<SharedLane> Lane::inherit(bool wanted) {
    wanted = wanted && self_.retired == 0;
    guest::Mapping memory = std::move(port_->memory);
    wanted = wanted && memory.resize(lane_size);
    base::Ref<Port> port = wanted ? base::make_ref<Port>(std::move(memory)) : base::Ref<Port>();
    std::unique_ptr<Lane> heir(port ? new (std::nothrow) Lane(std::move(port), side_) : nullptr);
    if (!heir) return {};
    heir->inherited_ = true;
    heir->writer_.close();
    return heir;
}

void Lane::fold() {
    port_->memory.resize(sizeof(Header));
}

BOOST_NOINLINE void Lane::sound(Alarms alarms) {
    if ((alarms & futex_alarm) != 0) reactor::SharedFutex::wake(header().futexes[1 - side_]);
    for (alarms &= ~futex_alarm; alarms != 0 && link_; alarms &= alarms - 1)
        link_->ring(std::countr_zero(alarms), *port_, Signal::wake);
}

// For news that the peer must act on even if its program makes no call. With no link, it finds out
// at its next write or look at its backlog, or from TCP.
void Lane::announce() {
    header().changes.fetch_add(1);
    if (link_) link_->ring(0, *port_, Signal::attention);
}

void Lane::wake_writer() {
    if (in().writer_alarms != 0) sound(in().writer_alarms.exchange(0));
}

// Each look takes the writer's cache lines from it. In a flood of small writes, a reader that stays
// away for a moment lets the writer run several times as fast, and gets more for each miss.
void Lane::pace_reader(std::size_t bytes_read) {
    if (bytes_read > small_read || reader_.readable() != 0 || ++reads_since_write_ < flood_reads)
        return;
    const base::Time time = base::now();
    if (time - std::exchange(last_drained_, time) < flood_interval && !peer_is_on_this_cpu()) {
        next_poll_ = time + flood_pause;
    }
}

BOOST_FORCEINLINE bool Lane::has_news() const {
    return header().changes.load() != changes_seen_ ||
           port_->peer_gone.load(std::memory_order_acquire) > peer_.gone;
}

const PeerState& Lane::poll() {
    if (BOOST_UNLIKELY(next_poll_ != base::Time{})) {
        while (base::now() < next_poll_) base::cpu_relax();
        next_poll_ = {};
    }
    if (reader_.poll()) listener_->notify(POLLIN);
    if (BOOST_UNLIKELY(has_news() || reader_.stale())) take_in_news();
    if (BOOST_UNLIKELY(wants_room_) && writer_.has_room()) {
        wants_room_ = false;
        listener_->notify(POLLOUT);
    }
    if (BOOST_UNLIKELY(reader_.corrupt() || writer_.corrupt())) {
        peer_.corrupt = true;
        ++peer_.changes;
    }
    return peer_;
}

BOOST_NOINLINE void Lane::take_in_news() {
    changes_seen_ = header().changes;
    ++peer_.changes;
    peer_.gone = peer_.gone || port_->peer_gone || other_.gone != 0;
    peer_.grants = out().grants;
    if (peer_.grants != 0) stop_showing();
    peer_.granted_at = out().granted_at;
    peer_.wants_return = (out().written & Pipe::closed) != 0;
}

std::optional<bool> Lane::check_gone() {
    if (link_) link_->check_peer();
    const bool gone = poll().gone;
    return gone || link_ ? std::optional(gone) : std::nullopt;
}

BOOST_FORCEINLINE void Lane::note_cpu() {
    const int cpu = sched_getcpu();
    if (BOOST_UNLIKELY(cpu != cpu_)) self_.cpu.store(cpu_ = cpu, std::memory_order_relaxed);
}

BOOST_FORCEINLINE void Lane::note_write() {
    if (std::exchange(reads_since_write_, 0) != 0) writer_.peer_answered();
    note_cpu();
}

bool Lane::peer_is_on_this_cpu() const {
    return other_.cpu.load(std::memory_order_relaxed) == sched_getcpu();
}

reactor::Prospect Lane::prospect() const {
    if (!peer_is_on_this_cpu()) return reactor::Prospect::other_cpu;
    const std::uint32_t quick = reactor::Spinner::is_quick() ? 1 : 0;
    if (self_.is_quick.load(std::memory_order_relaxed) != quick) self_.is_quick = quick;
    return quick != 0 && other_.is_quick.load(std::memory_order_relaxed) != 0
               ? reactor::Prospect::quick_on_same_cpu
               : reactor::Prospect::same_cpu;
}

void Lane::set_alarm(std::uint32_t events, Alarms alarm) {
    note_cpu();
    if ((events & POLLIN) != 0) in().reader_alarms.fetch_or(alarm);
    if ((events & POLLOUT) != 0) out().writer_alarms.fetch_or(alarm);
    // The caller's next look must not be ordered before this.
    std::atomic_thread_fence(std::memory_order_seq_cst);
}

void Lane::arm(std::uint32_t events) {
    set_alarm(events, 1);
}

bool Lane::arm_bell(std::uint32_t events, reactor::BellSet& bells) {
    const unsigned bell = link_ ? link_->bell_for(bells) : 0;
    set_alarm(events, 1U << bell);
    return bell != 0;
}

reactor::SharedFutex Lane::arm_futex(std::uint32_t events) {
    reactor::SharedFutex futex(header().futexes[side_], *port_);
    set_alarm(events, futex_alarm);
    return futex;
}

void Lane::grant(std::uint64_t received) {
    in().granted_at = received & PeerState::offset_mask;
    in().grants.fetch_add(1);
    header().changes.fetch_add(1);
    wake_writer();  // nobody else waits for this
}

void Lane::ask_return() {
    in().written.fetch_or(Pipe::closed);
    announce();
}

Lane::Incoming Lane::incoming() {
    // In the reverse of the order in which a resend changes them.
    const bool guarded = in().guard == Pipe::guarded;
    const std::uint32_t ended_epochs = in().ended_epochs;
    const std::uint64_t known = reader_.consumed() + reader_.readable();
    reader_.reload();
    if (reader_.readable() != 0 && reader_.consumed() + reader_.readable() != known)
        listener_->notify(POLLIN);
    // A resend, and a commit after it, may have come and gone meanwhile.
    const std::uint32_t commits = in().commits;
    const bool steady = in().ended_epochs == ended_epochs;
    return {
        .tcp_offset = reader_.tcp_offset(),
        .committed = steady && commits != ended_epochs && in().tcp_offset == reader_.tcp_offset(),
        .resending = reader_.claimed(),
        .closed = reader_.closed(),
        .guarded = guarded,
        .awaits_grant = ended_epochs == in().grants,
        .has_elders = other_.has_elders != 0};
}

std::optional<base::Time> Lane::arrival(base::Time time) {
    if (!std::exchange(wants_stamps_, true)) in().wants_stamps = 1;
    return writer_.stamps().first(in(), reader_.consumed(), reader_.readable(), time);
}

std::optional<base::Time> Lane::arrival_of_resent(base::Time time) {
    const std::uint64_t from = in().resent_from;
    if (from >= reader_.consumed()) return {};
    return writer_.stamps().first(in(), from, reader_.consumed() - from, time);
}

std::size_t Lane::read(Cursor& data, ReadMode mode, std::size_t skip) {
    if (mode == ReadMode::peek) return reader_.peek(data, skip);
    note_cpu();
    std::size_t done = 0;
    // A large write that is still being published is worth following.
    while (!data.empty() && (reader_.readable() != 0 || (done >= piece_size && reader_.poll()))) {
        Alarms alarms = 0;
        done += reader_.consume(data, mode == ReadMode::discard, alarms);
        if (BOOST_UNLIKELY(alarms != 0)) sound(alarms);
    }
    // What that poll found has had no edge.
    if (done >= piece_size && reader_.readable() != 0) listener_->notify(POLLIN);
    pace_reader(done);
    return done;
}

void Lane::commit(std::uint64_t tcp_offset) {
    writer_.commit(tcp_offset);
    out().commits.fetch_add(1);
    header().changes.fetch_add(1);  // the first write wakes the reader
}

bool Lane::writable() {
    if (BOOST_LIKELY(writer_.has_room())) return true;
    want_room();
    return writer_.has_room();
}

// Whoever waits may have set an alarm while there was still room.
void Lane::want_room() {
    wants_room_ = true;
    writer_.want_room();
}

void Lane::refuse_write() {
    if (!writer_.starved()) return want_room();
    peer_.shortage = status::Reason::no_memory;
    ++peer_.changes;
}

std::size_t Lane::write(Cursor& data) {
    note_write();
    const bool may_spin = other_.cpu.load(std::memory_order_relaxed) != cpu_;
    std::size_t done = 0;
    while (!data.empty()) {
        Alarms alarms = 0;
        const std::size_t count = writer_.write(data, may_spin, alarms);
        if (BOOST_UNLIKELY(alarms != 0)) sound(alarms);
        if (count == 0) {
            refuse_write();
            break;
        }
        done += count;
    }
    return done;
}

std::size_t Lane::write_file(const FileRange& range) {
    note_write();
    std::size_t done = 0;
    for (std::size_t count = 1; count != 0 && done < range.length; done += count) {
        Alarms alarms = 0;
        count = writer_.write_file({range.file, range.position + static_cast<off_t>(done),
                                    range.length - done, range.scratch},
                                   !peer_is_on_this_cpu(), alarms);
        if (alarms != 0) sound(alarms);
    }
    return done;
}

bool Lane::write_small(std::span<const std::byte> bytes) {
    note_write();
    if (!writer_.fits_in_page(bytes.size()) || has_news()) return false;
    Alarms alarms = 0;
    const bool written = writer_.write_in_page(bytes, alarms);
    if (BOOST_UNLIKELY(alarms != 0)) sound(alarms);
    return written;
}

Lane::Claim Lane::claim(unsigned turn) {
    wants_room_ = false;
    const Claim claim = writer_.claim(turn);
    header().changes.fetch_add(1);  // resent() rings
    return claim;
}

void Lane::resent(const Claim& claim, std::uint64_t up_to) {
    writer_.resent(claim, up_to);
    if (up_to == writer_.written()) out().ended_epochs = out().commits.load();
    announce();
}

void Lane::close_sending() {
    writer_.close();
    out().guard = Pipe::guard_ended;
    announce();
}

void Lane::set_guarded(bool guarded) {
    Pipe::Guard before = guarded ? Pipe::unguarded : Pipe::guarded;
    out().guard.compare_exchange_strong(before, guarded ? Pipe::guarded : Pipe::unguarded);
    if (!guarded) return announce();
    header().changes.fetch_add(1);
}

}  // namespace rs::shm
