#include "core/process/epoll_member.hpp"

#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/process/epoll_set.hpp"
#include "core/process/table.hpp"

namespace rs::process {
namespace {

constexpr std::uint32_t allowed_with_exclusive =
    EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE;

}  // namespace

[[gnu::hot]] EpollMember::EpollMember(EpollSet& set, Socket& socket, int fd)
    : set_(&set), socket_(&socket), fd_(fd), is_connection_(socket.is_connection()) {}

[[gnu::hot]] EpollMember::~EpollMember() = default;

EpollMember* EpollMember::find(Socket& socket, const EpollSet* set, int fd) {
    for (Registration& registration : socket.registrations()) {
        auto& member = static_cast<EpollMember&>(registration);
        if (member.fd_ == fd && (set == nullptr || member.set_.get() == set)) return &member;
    }
    return nullptr;
}

EpollMember* EpollMember::find_or_make(Socket& socket, EpollSet& set, int fd) {
    if (EpollMember* member = find(socket, &set, fd)) return member;
    // The socket's list holds this first reference.
    auto* member = new (std::nothrow) EpollMember(set, socket, fd);
    if (member == nullptr) return nullptr;
    socket.registrations().push_back(*member);
    set.add(*member);
    return member;
}

bool EpollMember::registered_as(Socket& socket, int fd) {
    const guest::Lock lock(socket.mutex());
    return find(socket, nullptr, fd) != nullptr;
}

[[gnu::hot]] int EpollMember::control(EpollSet& set, int operation, Socket& socket, int fd,
                                      const epoll_event& event) {
    const guest::Lock lock(socket.mutex());
    EpollMember* member = find_or_make(socket, set, fd);
    if (member == nullptr) return -ENOMEM;
    const bool was_in_kernel = member->in_kernel();
    const int result = member->apply(operation, event);
    bool changed = was_in_kernel != member->in_kernel();
    if (member->state_ == State::absent) member->socket_closed();
    if (BOOST_LIKELY(!socket.managed())) return result;
    for (Registration& registration : socket.registrations()) {
        auto& other = static_cast<EpollMember&>(registration);
        if (operation == EPOLL_CTL_ADD && other.take_over_if_fired()) changed = true;
    }
    if (changed) socket.registrations_changed();
    return result;
}

int EpollMember::apply(int operation, const epoll_event& event) {
    if (BOOST_UNLIKELY(socket_->managed()) && state_ == State::absent &&
        operation == EPOLL_CTL_ADD) {
        // Only the kernel knows what a relative has registered.
        if (is_shared() && tell_kernel(operation, {0, event.data}) == -EEXIST) return -EEXIST;
        if (is_shared()) tell_kernel(EPOLL_CTL_DEL, {});
        if (hold()) state_ = State::deleted;
    }
    // Armed in the kernel even for a moment, a one-shot could fire there as well as here.
    if (BOOST_UNLIKELY(socket_->managed()) && state_ == State::kernel &&
        operation == EPOLL_CTL_MOD && check(operation, event) == 0) {
        take_over();
    }
    if (BOOST_LIKELY(state_ == State::absent || state_ == State::kernel))
        return apply_in_kernel(operation, event);

    if (const int result = check(operation, event); result < 0) return result;
    if (state_ == State::parked && (operation == EPOLL_CTL_DEL || !socket_->managed() || !hold()))
        return apply_parked(operation, event);
    if (operation == EPOLL_CTL_DEL) {
        become(State::deleted);
    } else {
        state_ = State::ours;
        event_ = event;
        remove_mirror();
        report_afresh();
        update_mirror();
    }
    return 0;
}

// A process related by fork may have armed it since.
int EpollMember::apply_parked(int operation, const epoll_event& event) {
    const int result = apply_in_kernel(operation, event);
    if (result != -ENOENT) return result;
    if (operation == EPOLL_CTL_MOD) return apply_in_kernel(EPOLL_CTL_ADD, event);
    become(State::absent);
    return 0;
}

// The kernel's checks, in the kernel's order.
int EpollMember::check(int operation, const epoll_event& event) const {
    if (operation != EPOLL_CTL_DEL && (event.events & EPOLLEXCLUSIVE) != 0 &&
        (operation == EPOLL_CTL_MOD || (event.events & ~allowed_with_exclusive) != 0)) {
        return -EINVAL;
    }
    const bool present = state_ != State::deleted;
    if (operation == EPOLL_CTL_ADD) return present ? -EEXIST : 0;
    if (operation != EPOLL_CTL_MOD && operation != EPOLL_CTL_DEL) return -EINVAL;
    if (!present) return -ENOENT;
    return operation == EPOLL_CTL_MOD && (event_.events & EPOLLEXCLUSIVE) != 0 ? -EINVAL : 0;
}

int EpollMember::apply_in_kernel(int operation, const epoll_event& event) {
    if (const int result = tell_kernel(operation, event); BOOST_UNLIKELY(result < 0)) return result;
    event_ = event;
    state_ = operation == EPOLL_CTL_DEL ? State::absent : State::kernel;
    return 0;
}

int EpollMember::tell_kernel(int operation, epoll_event event) const {
    if (operation == EPOLL_CTL_ADD) set_->unnest();
    return sys::call_int(SYS_epoll_ctl, set_->fd(), operation, fd_, &event);
}

// A native socket has no kernel to fall back on, so it is taken over whoever else sees the set.
bool EpollMember::hold() {
    refused_ = !set_->hold(!socket_->has_kernel_path());
    return !refused_;
}

void EpollMember::take_over() {
    if (!hold()) return;
    mirrored_ = needs_mirror();
    if (!mirrored_) tell_kernel(EPOLL_CTL_DEL, {});
    set_->note_move();
    state_ = State::ours;
    report_afresh();
}

bool EpollMember::needs_mirror() const {
    return set_->mirrors().wanted() && socket_->has_kernel_path();
}

void EpollMember::update_mirror() {
    BOOST_LIKELY(!needs_mirror()) ? remove_mirror() : add_mirror();
}

void EpollMember::add_mirror() {
    if (!mirrored_ && state_ == State::ours && !disarmed_)
        mirrored_ = tell_kernel(EPOLL_CTL_ADD, event_) == 0;
}

void EpollMember::remove_mirror() {
    if (BOOST_UNLIKELY(std::exchange(mirrored_, false))) tell_kernel(EPOLL_CTL_DEL, {});
}

// A program that has moved on to another set may never arm this one again.
bool EpollMember::take_over_if_fired() {
    if (!in_kernel() || (event_.events & EPOLLONESHOT) == 0) return false;
    bool is_elsewhere = false;
    for (const Registration& other : socket_->registrations()) is_elsewhere |= &other != this;
    if (!is_elsewhere || !set_->has_disarmed(fd_) || !hold()) return false;
    tell_kernel(EPOLL_CTL_DEL, {});
    state_ = State::ours;
    disarmed_ = true;
    return true;
}

void EpollMember::become(State state) {
    remove_mirror();
    if (state != State::deleted) has_asked_place_ = false;
    const auto holds = [](State which) { return which == State::ours || which == State::deleted; };
    if (std::exchange(cold_, false)) socket_->remove_watcher(*this);
    if (holds(std::exchange(state_, state)) && !holds(state)) set_->drop_hold();
}

void EpollMember::report_afresh() {
    fresh_ = true;
    disarmed_ = false;
    idle_looks_ = 0;
    wake();
}

// Others who wait on a hidden set hear only from the kernel, and a stopped or dead peer can keep a
// socket managed for good.
bool EpollMember::is_ours_to_answer() const {
    return socket_->managed() && !(set_->hidden() && socket_->kernel_misses_nothing());
}

void EpollMember::review() {
    const guest::Lock lock(socket_->mutex());
    if (socket_->managed() && socket_->registrations().linked(*this)) mode_changed();
}

void EpollMember::mirror_for_next_program(bool wanted) {
    const guest::Lock lock(socket_->mutex());
    wanted && socket_->has_kernel_path() ? add_mirror() : update_mirror();
}

void EpollMember::mode_changed() {
    if (is_ours_to_answer()) {
        // A one-shot may have fired in the kernel, so it mostly waits for the next epoll_ctl.
        if (state_ == State::kernel && (event_.events & EPOLLONESHOT) == 0) take_over();
        take_over_if_fired();
    } else if (state_ == State::deleted) {
        socket_closed();
    } else {
        if ((state_ == State::kernel || mirrored_) && (event_.events & EPOLLET) != 0 &&
            !socket_->managed())
            socket_->renew_edges();
        if (state_ == State::ours) give_back();
    }
}

// Adding it makes the kernel report what is ready, so no edge is lost. If the kernel has no room,
// the member is stranded: nothing can wake it, so every wait looks at it, and tries this again.
void EpollMember::give_back() {
    set_->note_move();
    const bool is_there = std::exchange(mirrored_, false);
    // The program has closed that number, and kept a copy.
    if (descriptions.get(fd_) != socket_.get() && !is_there) fd_ = socket_->fd();
    const int result = disarmed_ || is_there ? 0 : tell_kernel(EPOLL_CTL_ADD, event_);
    if (result != -ENOSPC && result != -ENOMEM) {
        become(disarmed_ ? State::parked : State::kernel);
    } else {
        report_afresh();
    }
}

bool EpollMember::stuck() const {
    return state_ == State::kernel && (refused_ || set_->hidden());
}

bool EpollMember::is_shared() const {
    return socket_->forked_since_birth() && set_->forked_since_birth() &&
           socket_->has_kernel_path();
}

// A registration lasts as long as any process has both the set and the socket.
void EpollMember::leave_to_relatives() {
    // If the socket was closed behind our back, its number may be another file's.
    if (disarmed_ || !is_shared() || socket_->fd() == -1) return;
    if (!std::exchange(mirrored_, false)) tell_kernel(EPOLL_CTL_ADD, event_);
}

void EpollMember::inherit(bool owner_has_died) {
    if (state_ == State::absent || state_ == State::deleted) return;
    if (peek(fd_).get() != socket_.get() || !socket_->has_kernel_path()) return;
    // One that was still the kernel's at the fork may have been taken over since.
    if (owner_has_died && (state_ == State::kernel || !disarmed_))
        tell_kernel(EPOLL_CTL_ADD, event_);
    if ((event_.events & EPOLLONESHOT) == 0 || state_ == State::kernel) return;
    // Whether or not it has fired, this process may arm it again.
    socket_->adopt();
    const guest::Lock lock(socket_->mutex());
    EpollMember* heir = find_or_make(*socket_, *set_, fd_);
    if (heir == nullptr) return;
    heir->event_ = event_;
    heir->disarmed_ = true;
    heir->state_ = State::parked;
}

[[gnu::hot]] void EpollMember::socket_closed() {
    if (BOOST_UNLIKELY(state_ == State::ours)) leave_to_relatives();
    become(State::absent);
    socket_->registrations().remove(*this);
    set_->remove(*this);
    release();
}

void EpollMember::detach() {
    const guest::Lock lock(socket_->mutex());
    if (!socket_->registrations().linked(*this)) return;
    socket_closed();
    if (socket_->managed()) socket_->registrations_changed();
}

void EpollMember::wake() {
    if (!queued_.load() && !queued_.exchange(true)) set_->enqueue(*this);
}

// What there is to report. It stays pending until seen_edges_ and fresh_ are updated.
std::uint32_t EpollMember::pending_events() {
    const std::uint32_t wanted = event_.events;
    if ((wanted & EPOLLET) != 0) {
        // Only for its edges. The program does not learn from this that nothing is readable.
        socket_->ready(wanted & ~(EPOLLIN | EPOLLRDNORM));
        const std::uint32_t edges = socket_->edges(wanted);
        if (edges == seen_edges_ && !fresh_) return 0;
        seen_edges_ = edges;
    }
    std::uint32_t ready = socket_->ready(wanted);
    // ready() may have ended the lane, and given the registration back to the kernel.
    ready = state_ == State::ours ? ready & (wanted | EPOLLERR | EPOLLHUP) : 0;
    fresh_ = ready != 0;
    return ready;
}

EpollMember::Look EpollMember::look(epoll_event* event, base::Time time, Cooling cooling) {
    const guest::Lock lock(socket_->mutex());
    if (BOOST_UNLIKELY(stranded())) give_back();
    if (state_ != State::ours || disarmed_) {
        queued_ = false;
        ready_since_ = keeps_place_ = base::never;
        polled_line_ = nullptr;
        return {};
    }
    if (idle_looks_ == 0) last_active_ = time;
    const bool idle = idle_looks_ == tuning::idle_looks_to_cool &&
                      time - last_active_ > tuning::idle_time_to_cool;
    bool cool = cooling == Cooling::always || (cooling == Cooling::if_idle && idle);
    const bool must_look_again = cool && (stranded() || !socket_->will_notify());
    cool = cool && !must_look_again;
    if (cool) {
        queued_ = false;
        if (!std::exchange(cold_, true)) socket_->add_watcher(*this);
        set_->arm(*socket_, event_.events);
    } else if (std::exchange(cold_, false)) {
        socket_->remove_watcher(*this);
    }

    if (polled_line_ == nullptr) polled_line_ = socket_->polled_line();
    const std::uint32_t ready = pending_events();
    // Asking makes the peer read the clock at each write, which one member alone can do without.
    const bool several = set_->holds_several();
    const bool was_alone = std::exchange(hot_alone_, !several && !cool);
    const bool needs_place =
        (several || set_->has_quiet_connections()) &&
        (!has_asked_place_ || ((ready & EPOLLIN) != 0 && keeps_place_ == base::never));
    has_asked_place_ = has_asked_place_ || needs_place;
    const std::optional<base::Time> stamp = needs_place ? socket_->arrival(time) : std::nullopt;
    // Bytes with no stamp have come by RDMA, and go first, as the kernel's members do. But if
    // this member was alone at the last look, the others were the kernel's.
    const base::Time arrival =
        stamp.value_or((ready & EPOLLIN) != 0 && !was_alone ? base::Time{} : time);
    if (ready == 0) {
        idle_looks_ += idle_looks_ < tuning::idle_looks_to_cool;
        ready_since_ = keeps_place_ = base::never;
    } else {
        idle_looks_ = 0;
        keeps_place_ = ready_since_ = keeps_place_ != base::never ? keeps_place_ : arrival;
        if (event != nullptr) {
            // The kernel puts a level-triggered member back at the end of its list.
            keeps_place_ = (event_.events & (EPOLLET | EPOLLONESHOT)) == 0 ? time : base::never;
            *event = {ready, event_.data};
            fresh_ = false;
            disarmed_ = (event_.events & EPOLLONESHOT) != 0;
        }
    }
    if (cool && (ready != 0 || stranded())) wake();
    return {ready != 0 && event != nullptr, !cool, socket_->prospect(), must_look_again};
}

}  // namespace rs::process
