// A stream's POSIX calls, but for those that move or count its bytes.
#include "core/stream/socket.hpp"

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/stream/create.hpp"
#include "core/stream/options.hpp"
#include "rspreload.h"

namespace rs::stream {
namespace {

using status::Reason;

template <typename T>
int copy_option(const T& option, void* value, socklen_t* length) {
    *length = std::min<socklen_t>(*length, sizeof option);
    std::memcpy(value, &option, *length);
    return 0;
}

}  // namespace

// With its epoll registration, an unpromoted connection takes 512 bytes.
static_assert(sizeof(Stream) <= 320);

[[gnu::hot]] base::Ref<Socket> create(int fd, const config::Policy& policy) {
    return base::make_ref<Stream>(fd, policy);
}

base::Ref<Socket> create_with_options(int fd, const config::Policy& policy, bool listens) {
    base::Ref<Stream> stream = base::make_ref<Stream>(fd, policy);
    if (stream && listens) stream->become_listener();
    if (stream) stream->read_options();
    return stream;
}

[[gnu::hot]] Stream::Stream(int fd, const config::Policy& policy)
    : Socket(fd, true, policy), promoter_(policy) {
    set_review_every_call(Promoter::is_eager(policy));
    schedule_first_look();
}

[[gnu::hot]] Stream::~Stream() = default;

void Stream::become_listener() {
    const guest::Lock lock(mutex());
    if (policy().via_shm) carrier_.syn().ask_to_save(fd());
    phase_ = Phase::listening;
    set_review_every_call(false);
    status()->reason = Reason::listening;
}

void Stream::read_options() {
    int corked = 0;
    sys::get_option(fd(), IPPROTO_TCP, TCP_CORK, corked);
    corked_ = corked != 0;
    if (has_kernel_option(fd())) leave(Reason::socket_option);
}

int Stream::listen(int fd, int backlog) {
    // A connection that has been reset can listen, but not with a lane.
    if (managed() && !base::Address::peer_of(fd)) hand_over(Occasion::seal, Reason::socket_option);
    if (policy().via_shm) {
        // Before the first SYN can come.
        const guest::Lock lock(mutex());
        carrier_.syn().ask_to_save(fd);
    }
    const int result = Socket::listen(fd, backlog);
    if (result == 0) become_listener();
    return result;
}

[[gnu::hot]] int Stream::connect(int fd, const sockaddr* address, socklen_t length) {
    // This disconnects, and the kernel's counters start again.
    const bool disconnects = address != nullptr && length >= sizeof address->sa_family &&
                             address->sa_family == AF_UNSPEC;
    if (BOOST_UNLIKELY(disconnects)) hand_over(Occasion::seal, Reason::socket_option);
    if (!ever_promoted_ || disconnects) {
        const guest::Lock lock(mutex());
        if (phase_ == Phase::stood_in) phase_ = Phase::kernel;
        if (phase_ == Phase::kernel && !carrier_.is_client()) {
            carrier_.set_client();
            schedule_first_look();
        }
    }
    const base::Time began = base::now();
    const int result = Socket::connect(fd, address, length);
    if (result != -EALREADY && result != -EISCONN) {
        const guest::Lock lock(mutex());
        carrier_.syn().connected(began);
    }
    if ((result == 0 || result == -EINPROGRESS) && !disconnects) connecting_to({address, length});
    return result;
}

[[gnu::hot]] Accepted Stream::accept(int fd, sockaddr* address, socklen_t* length, int flags) {
    Accepted accepted = Socket::accept(fd, address, length, flags);
    if (accepted.fd < 0) return accepted;
    base::Ref<Stream> stream = base::make_ref<Stream>(accepted.fd, policy());
    if (stream) {
        stream->corked_ = corked_.load();
        stream->inherit_timeouts(*this);
        stream->carrier_.syn().inherit(carrier_.syn());
    }
    accepted.socket = std::move(stream);
    // It has inherited the option.
    if (accepted.socket && promoter_.pinned() == Reason::socket_option)
        accepted.socket->leave(Reason::socket_option);
    return accepted;
}

int Stream::shutdown(int fd, int how) {
    if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR) return Socket::shutdown(fd, how);
    // Its FIN would overtake the owner's bytes.
    if (BOOST_UNLIKELY(phase_ == Phase::behind_owner)) await_return(Occasion::blind_holder);
    {
        const guest::Lock lock(mutex());
        if (advance() == nullptr || carrier_.dead()) {
            const int result = carrier_.shutdown(how);
            if (result != 0 || phase_ == Phase::listening) return result;
            if (phase_ == Phase::lane && how != SHUT_RD)
                session_->resume().tell_holders(SharedLane::sent_fin);
            // Quietly: most connections end this way, and must cost nothing.
            promoter_.pin(Reason::shut_down);
            if (phase_ == Phase::searching) begin(Occasion::shut_write, Reason::shut_down);
            if (managed()) notify(POLLIN | POLLOUT);
            return 0;
        }
        // The kernel hears of each direction once that is its own again.
        if (how != SHUT_RD) begin(Occasion::shut_write, Reason::shut_down);
        notify(POLLIN | POLLOUT);
        if (how == SHUT_WR) return 0;
        if (phase_ != Phase::lane) return std::max(carrier_.shutdown(SHUT_RD), 0);
        begin(Occasion::shut_read, Reason::shut_down);
    }
    await_return(Occasion::shut_read);
    return 0;
}

bool Stream::seems_connected() {
    const guest::Lock lock(mutex());
    advance();
    return carrier_.takes_last_write();
}

int Stream::local_name(int fd, sockaddr* address, socklen_t* length) {
    const socklen_t room = length != nullptr ? *length : 0;
    const int result = Socket::local_name(fd, address, length);
    if (BOOST_LIKELY(result < 0 || phase_ != Phase::stood_in)) return result;
    *length = room;
    return details_->addresses.local.copy_out(address, length);
}

[[gnu::hot]] int Stream::peer_name(int fd, sockaddr* address, socklen_t* length) {
    const socklen_t room = length != nullptr ? *length : 0;
    const int result = Socket::peer_name(fd, address, length);
    const bool hides = result == 0 ? phase_ == Phase::stood_in
                                   : result == -ENOTCONN && managed() && address != nullptr &&
                                         length != nullptr && seems_connected();
    if (BOOST_LIKELY(!hides)) return result;
    *length = room;
    return details_->addresses.peer.copy_out(address, length);
}

int Stream::get_option(int fd, int level, int name, void* value, socklen_t* length) {
    if (level == SOL_SOCKET && (name == SO_LINGER || name == SO_ERROR) && managed() &&
        value != nullptr && length != nullptr) {
        const guest::Lock lock(mutex());
        advance();
        if (name == SO_LINGER && phase_ == Phase::lane &&
            session_->handover().sending() != Handover::Sending::done)
            return copy_option(session_->resume().program_linger(), value, length);
        if (name == SO_ERROR) {
            if (const std::optional<int> error = carrier_.take_error())
                return static_cast<int>(after_tcp(copy_option(*error, value, length)));
        }
    }
    if (BOOST_UNLIKELY(level == IPPROTO_TCP && (name == TCP_SAVE_SYN || name == TCP_SAVED_SYN))) {
        const guest::Lock lock(mutex());
        if (make_details()) {
            if (const auto result = carrier_.syn().get_option(name, value, length, details_->syn))
                return *result;
        }
    }
    const Need need = need_of_getting(level, name);
    if (need == Need::kernel) leave(Reason::socket_option);
    return after_call(need, Socket::get_option(fd, level, name, value, length));
}

int Stream::after_call(Need need, int result) {
    if (BOOST_UNLIKELY(need == Need::unknown) && result >= 0) leave(Reason::socket_option);
    return result;
}

[[gnu::hot]] int Stream::set_option(int fd, int level, int name, const void* value,
                                    socklen_t length) {
    const Need need = need_of_setting(level, name, value, length);
    if (BOOST_UNLIKELY(need == Need::kernel)) {
        hand_over(replaces_stream(level, name) ? Occasion::seal : Occasion::blind_holder,
                  Reason::socket_option);
    }
    const bool lingers =
        level == SOL_SOCKET && name == SO_LINGER && value != nullptr && length >= sizeof(::linger);
    if (BOOST_LIKELY(!lingers && !changes_room(level, name))) {
        const int result = Socket::set_option(fd, level, name, value, length);
        if (BOOST_UNLIKELY(result == 0 && level == RSPRELOAD_SOL)) await_return(Occasion::request);
        if (level == IPPROTO_TCP && name == TCP_NODELAY && managed()) {
            const guest::Lock lock(mutex());
            if (phase_ == Phase::lane) session_->resume().fit_buffers();
        }
        if (BOOST_UNLIKELY(result == 0 && level == IPPROTO_TCP && name == TCP_CORK))
            set_cork(value);
        if (BOOST_UNLIKELY(level == IPPROTO_TCP && name == TCP_INQ))
            reports_queue_ = Setting::unknown;
        if (BOOST_UNLIKELY(result == 0 && level == IPPROTO_TCP && name == TCP_SAVE_SYN))
            carrier_.syn().reveal();
        return after_call(need, result);
    }
    // Under the lock, so that no commit comes between.
    const guest::Lock lock(mutex());
    // A child that takes the lane over would put back the linger that it was forked with.
    if (phase_ == Phase::lane && lingers && may_have_other_holders())
        begin(Occasion::request, Reason::shared_by_fork);
    if (phase_ == Phase::lane && lingers) {
        ::linger wanted{};
        std::memcpy(&wanted, value, sizeof wanted);
        set_linger(wanted);
        return 0;
    }
    // A resend can always borrow the largest buffer that the program could have set.
    if (phase_ == Phase::lane &&
        session_->resume().lane().backlog() > tcp::largest_send_buffer() / 2)
        begin(Occasion::room_changes, Reason::none);
    const int result = Socket::set_option(fd, level, name, value, length);
    if (phase_ == Phase::lane) {
        session_->resume().fit_buffers();
        carrier_.changed();
        notify(POLLOUT);
    }
    return result;
}

void Stream::set_linger(::linger value) {
    if (phase_ == Phase::lane) return session_->resume().set_program_linger(value);
    sys::set_option(fd(), SOL_SOCKET, SO_LINGER, value);
}

std::uint32_t Stream::ready(std::uint32_t wanted) {
    if (BOOST_LIKELY(phase_ == Phase::lane)) {
        const std::uint32_t events = session_->events(wanted);
        if (BOOST_UNLIKELY(session_->is_ending())) session_advanced();
        return events;
    }
    if (phase_ == Phase::behind_owner) follow_owner(share().ask_owner());
    const std::uint32_t events = carrier_.events();
    if (phase_ == Phase::searching && details_->lookup->holds_writes() && !carrier_.dead())
        return events & ~(POLLOUT | POLLWRNORM);
    if (phase_ != Phase::behind_owner) return events;
    return events & ~(POLLOUT | POLLWRNORM | POLLIN | POLLRDNORM);
}

bool Stream::kernel_misses_nothing() const {
    if (phase_ != Phase::lane) return carrier_.differs();
    const bool has_news = session_->receiver().in_lane() != 0 || session_->handover().shuts_read();
    return session_->safe_for_others() && (!has_news || carrier_.dead());
}

void Stream::arm(std::uint32_t wanted) {
    if (phase_ == Phase::lane) session_->arm(wanted);
}

bool Stream::arm_bell(std::uint32_t wanted, reactor::BellSet& bells) {
    return phase_ == Phase::lane && session_->arm_bell(wanted, bells);
}

reactor::SharedFutex Stream::arm_futex(std::uint32_t wanted) {
    return phase_ == Phase::lane ? session_->arm_futex(wanted) : reactor::SharedFutex{};
}

bool Stream::will_notify() {
    if (BOOST_LIKELY(phase_ != Phase::lane)) return phase_ != Phase::behind_owner;
    if (BOOST_LIKELY(!session_->disconnected())) return true;
    // Only the kernel has news now, unless we are waiting for another holder's resend.
    return session_->handover().sending() == Handover::Sending::done &&
           base::now() >= details_->unwatched_until && watch_kernel() == 0;
}

bool Stream::needs_service() {
    const guest::Lock lock(mutex());
    return share().claimed() || (phase_ == Phase::lane && !session_->disconnected());
}

bool Stream::awaits_bell(std::uint32_t wanted) const {
    return phase_ == Phase::lane && session_->awaits_bell(wanted);
}

reactor::Prospect Stream::prospect() const {
    return phase_ == Phase::lane ? session_->prospect() : reactor::Prospect::none;
}

}  // namespace rs::stream
