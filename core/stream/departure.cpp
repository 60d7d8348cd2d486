#include "core/stream/departure.hpp"

#include "core/base/tuning.hpp"
#include "core/guest/heirs.hpp"
#include "core/status/log.hpp"

namespace rs::stream {
namespace {

bool has_unread(const Session& session) {
    return session.receiver().in_lane() != 0;
}

// Whether TCP alone would give a holder the right bytes, if perhaps late.
bool is_clean(const Session& session) {
    return session.handover().receiving() == Handover::Receiving::over ||
           session.resume().tcp_is_clean();
}

// Whether the connection is going to a blind holder, with nobody to say where its bytes resume.
bool exposes_too_soon(const Plan& plan, const Session& session) {
    return plan.rest == Plan::Rest::expose && (!is_clean(session) || session.resume().is_held_up());
}

// The same for a relative that is using it, and would be reset if we left now.
bool leaves_too_soon(const Plan& plan, const Session& session, const Carrier& carrier) {
    return plan.rest == Plan::Rest::discard && !is_clean(session) &&
           carrier.socket().share().contested();
}

// Whether a holder would miss bytes, or the error after them, that only we still have.
bool is_stranded(const Session& session, const Carrier& carrier) {
    return is_clean(session) && (carrier.keeps_error() ||
                                 (has_unread(session) && (carrier.dead() || session.peer_gone())));
}

// Whether another process may be about to read the same lane. It would not get a stand-in.
bool has_relatives(const Session& session, const Carrier& carrier) {
    return session.is_inherited() ||
           (carrier.socket().may_have_other_holders() &&
            guest::children_may_hold(carrier.endpoints().inode, session.began()));
}

Conclusion give_up(Session& session, Carrier& carrier, const char* why) {
    status::log_info("resetting a connection that is being handed over: %s", why);
    session.resume().release_linger();
    carrier.reset();
    return Conclusion::lane_ends;
}

}  // namespace

void prepare_for(const Plan& plan, Session& session, Carrier& carrier, Undo& undo) {
    if (plan.rest != Plan::Rest::discard || carrier.socket().may_have_other_holders()) return;
    // Only a close: after an exit or exec has begun, the program may yet read.
    if (plan.lane == Plan::Lane::drop) session.resume().expect_no_reader();
    // The last close of a socket with unread bytes is a reset.
    session.refresh();
    if (!(has_unread(session) || session.resume().awaits_unread()) || undo.linger) return;
    undo.linger = session.resume().program_linger();
    session.resume().set_program_linger({1, 0});
}

bool must_wait(const Plan& plan, const Session& session, const Carrier& carrier) {
    if (session.has_posted()) return true;
    if (plan.grace == Plan::Grace::never) return false;
    // A connection that has ended gets no more resends, but the word on its last may be on its way.
    if (carrier.dead() && (plan.rest != Plan::Rest::expose || is_clean(session))) return false;
    const Handover& handover = session.handover();
    const base::Duration overdue = base::now() - session.grace_ends();
    if (exposes_too_soon(plan, session) || leaves_too_soon(plan, session, carrier))
        return overdue < tuning::longest_wait;
    if (plan.lane == Plan::Lane::disconnect && !is_clean(session) && !has_unread(session))
        return overdue < session.resume().traits().grace;
    if (overdue >= base::Duration::zero()) return false;
    if (plan.send == Plan::Send::end && handover.sending() != Handover::Sending::done) return true;
    const bool is_shared = carrier.socket().may_have_other_holders();
    const base::Duration waited = overdue + session.resume().traits().grace;
    if (plan.grace == Plan::Grace::brief && !is_shared && waited >= tuning::shm_grace) return false;
    if (plan.grace != Plan::Grace::if_unread)
        return handover.receiving() != Handover::Receiving::over;
    // With no other holder, unread bytes have already made the close a reset.
    return !is_clean(session) || (has_unread(session) && is_shared);
}

Conclusion conclude(const Plan& plan, Session& session, Carrier& carrier,
                    const Addresses& addresses, Undo& undo) {
    const bool exposes = plan.rest == Plan::Rest::expose;
    if (plan.rest == Plan::Rest::discard && !is_clean(session)) {
        // A record that the peer has yet to send must not cost it what we wrote.
        tcp::set_deaf(carrier.fd(), undo.deaf = true);
        session.advance();
    }
    // A stopped peer is holding it up, and the kernel and the socket's other holders must have it.
    if (session.handover().shuts_read() && is_clean(session) && !has_unread(session) &&
        !session.receiver().source().more_comes) {
        carrier.shutdown(SHUT_RD);
    }
    if (exposes_too_soon(plan, session))
        return give_up(session, carrier, "nobody can say where its bytes resume");
    if ((exposes || plan.rest == Plan::Rest::stand_in) && is_stranded(session, carrier)) {
        if (carrier.dead() && !carrier.socket().kernel_in_use(Direction::receive) &&
            (exposes || !has_relatives(session, carrier)) &&
            substitute_stand_in(session, carrier, addresses)) {
            return Conclusion::stood_in;
        }
        // While the kernel has the reset, a blind holder gets that, and we can still read on.
        if (exposes && (carrier.kernel_events() & POLLERR) == 0)
            return give_up(session, carrier, "its peer has died, and left unread bytes");
    }
    if (plan.lane == Plan::Lane::disconnect) session.disconnect();
    return plan.lane == Plan::Lane::drop ? Conclusion::lane_ends : Conclusion::lane_stays;
}

}  // namespace rs::stream
