// A stream that unrelated processes or other programs hold too, until they have let go of it.
#include "core/guest/filter.hpp"
#include "core/guest/heirs.hpp"
#include "core/stream/create.hpp"
#include "core/stream/custody.hpp"
#include "core/stream/socket.hpp"

namespace rs::stream {

using status::Reason;

base::Ref<Socket> create_received(int fd, const config::Policy& policy, bool is_client) {
    base::Ref<Stream> stream = base::make_ref<Stream>(fd, policy);
    if (stream) stream->become_received(is_client);
    return stream;
}

void Stream::become_received(bool is_client) {
    const guest::Lock lock(mutex());
    if (is_client) carrier_.set_client();
    schedule_first_look();
    holding_ = Holding::received;
    promoter_.pin(Reason::unknown_history);
    status()->reason = Reason::unknown_history;
}

void Stream::gains_holder(Reason reason) {
    if (reason == Reason::exec) {
        if (holding_ == Holding::lent) return;
        if (holding_ != Holding::alone || !make_details()) return promoter_.pin_for_good(reason);
        holding_ = Holding::lent;
        details_->lent_since = guest::birth_clock();
    } else if (holding_ == Holding::alone && promoter_.pinned() == Reason::none &&
               !forked_since_birth() && !guest::in_vfork_child() && guest::lanes_are_survivable()) {
        holding_ = Holding::offered;
        custody::offer(fd(), carrier_.is_client());
    } else {
        // The giver of a received one may yet release it.
        if (holding_ == Holding::received) custody::mark_strayed(fd());
        promoter_.pin_for_good(reason);
    }
}

void Stream::release_to_recipient() {
    if (promoter_.is_pinned_only_for(Reason::passed) && !managed() && !forked_since_birth() &&
        !corked_ && !kernel_in_use(Direction::send) && !kernel_in_use(Direction::receive)) {
        custody::release(fd(), carrier_.is_client());
    }
}

[[gnu::hot]] bool Stream::may_be_regained() const {
    return holding_ == Holding::lent ? promoter_.is_pinned_only_for(Reason::exec)
                                     : holding_ == Holding::received &&
                                           promoter_.is_pinned_only_for(Reason::unknown_history);
}

bool Stream::regain() {
    if (holding_ == Holding::received) {
        const std::optional<custody::Offer> offer = custody::offer_on(fd());
        if (!offer || !offer->released || custody::has_strayed(fd())) return false;
        holding_ = Holding::alone;
        status()->reason = Reason::below_threshold;
    }
    // For one that is lent, the search begins by looking for the programs that inherited it.
    promoter_.unpin();
    return true;
}

}  // namespace rs::stream
