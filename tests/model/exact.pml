/*
 * One direction of a stream on shared memory (core/stream/resume_exact.cpp, core/shm/ring.cpp):
 * commits, pauses, a forked second holder, a reader that hands over to a blind one, and an owner
 * that is killed, or stopped for a while or for good, at any step. TCP's room is bounded, and may
 * shrink.
 *
 * Checked: the program reads 1, 2, 3... with nothing lost or repeated; a clean EOF comes only after
 * every byte that a send reported; only a blind reader gets an error, and only after a kill or a
 * shortage; nobody hangs, though the reader may wait for the sender to exit before it reads.
 *
 * CHILD=1 adds the second holder. Each BREAK_ macro puts back the logic of a fault, and must fail.
 */
#define BYTES 3
#define NONE 255
#ifdef BREAK_CAP
#define LIMIT BYTES
#else
#define LIMIT 2
#endif

/* TCP. A reset discards the send queue. */
chan queue = [BYTES] of { byte };
chan arrived = [BYTES] of { byte };
byte room = 2, tcp_written, tcp_received, tcp_read;
bool zero_linger, fin_queued, fin, rst;

/* The lane. */
byte ring[BYTES], written, consumed, tcp_offset, skew = NONE, resent_from = NONE;
bool closed, guarded, guard_ended;
byte claim = NONE; /* the turn that has the unread bytes */
#define claimed (claim != NONE)

/* core/stream/turn.cpp. Only the owner is ever stopped, so two turns are enough. */
byte turn, lock[2] = NONE;
bool in_send; /* the kernel has accepted the owner's turn, and has yet to take its bytes */

byte reported; /* bytes that a send has told the program it took */
byte holders = 1 + CHILD;
bool killed, stopped, for_good, shortage, owner_left, reader_left;

#define has_room (len(queue) < room)
inline put(value) { queue!value; tcp_written++ }

inline guard() { guarded = !guard_ended; zero_linger = true }

inline release() {
    if :: guarded -> zero_linger = false; guarded = false :: else fi
}

inline try_lock() { atomic { if :: lock[mine] == NONE -> lock[mine] = me :: else fi } }
inline unlock() { if :: lock[0] == me -> lock[0] = NONE :: lock[1] == me -> lock[1] = NONE :: else fi }

/* For the turn `mine`, or the next. Sets `taken`. */
inline take_turn() {
    try_lock();
#ifndef BREAK_LOCK
    if :: lock[mine] == 0 && mine == 0 && stopped -> atomic { turn = 1; mine = 1; try_lock() } :: else fi;
#endif
#ifdef BREAK_SECOND_LOOK
    taken = lock[mine] == me
#else
    taken = lock[mine] == me && (mine == 0 || lock[0] == NONE || (lock[0] == 0 && stopped))
#endif
}

#ifdef BREAK_TICKET
#define accepted true
#else
#define accepted (turn == mine)
#endif
#ifdef BREAK_OLD_VALUES
#define improve(word, value, better) word = value
#else
#define improve(word, value, better) if :: value better word -> word = value :: else fi
#endif
#ifdef BREAK_NAMELESS_CLAIM
#define claim_is_ours claimed
#else
#define claim_is_ours (claim == mine)
#endif

inline take_claim() {
    do
    :: atomic { from = consumed; seen = claim };
        my_skew = (seen == NONE -> tcp_offset + BYTES - from : skew);
        atomic {
            improve(skew, my_skew, <);
            if :: from < resent_from -> resent_from = from :: else fi
        };
        atomic {
            if
            :: from == written || (seen != NONE && seen > mine) -> break
            :: else -> if :: consumed == from && claim == seen -> claim = mine; break :: else fi
            fi
        }
    od
}

inline send_backlog() {
    do
    :: atomic { next != written && accepted -> in_send = in_send || me == 0 };
        atomic {
            in_send = in_send && me != 0;
            if
            :: has_room -> put(ring[next]); next++
#ifndef BREAK_CAP
            :: else -> break
#endif
            fi
        }
    :: atomic { next == written || !accepted -> break }
    od
}

/* Sets `whole`. */
inline resend() {
    if
    :: atomic { consumed == written -> whole = true }
    :: atomic { consumed != written -> whole = false; mine = turn };
        take_turn();
        if
        :: atomic { taken -> taken = false; next = tcp_written };
            take_claim();
            if
            :: atomic { from == written -> whole = true }
            :: atomic { from != written && turn == mine ->
                    next = next + BYTES - my_skew;
                    assert(next == from || (seen != NONE && next > from && next <= written));
                    seen = 0
                };
#ifdef BREAK_GUARD
                guard();
#endif
                send_backlog();
                atomic { improve(tcp_offset, next + my_skew - BYTES, >) };
                atomic {
                    if :: claim_is_ours && consumed == from -> consumed = next; claim = NONE :: else fi;
                    whole = next == written
                }
            :: else
            fi
        :: else
        fi;
        atomic { unlock(); mine = 0; from = 0; next = 0; seen = 0; my_skew = 0 }
    fi;
    if :: whole -> release() :: else fi
}

inline drop_descriptor() {
    holders--;
    unlock();
    if
    :: holders == 0 && zero_linger ->
        do :: nempty(queue) -> queue?_ :: empty(queue) -> break od;
        rst = true
    :: holders == 0 && !zero_linger -> fin_queued = true
    :: else
    fi
}

active proctype owner() provided (!stopped) {
    byte me = 0, mine, from, next, seen, my_skew;
    bool on_lane, resending, taken, whole;
    {
        do
        :: !on_lane && !resending && !closed && empty(queue) -> /* commit */
            from = tcp_written;
            atomic { skew = NONE; resent_from = NONE; tcp_offset = from; from = 0 };
#ifndef BREAK_GUARD
            guard();
#endif
            if
            :: closed -> zero_linger = false; guarded = false
            :: else -> on_lane = true
            fi
#ifdef BREAK_PLAIN_STORE
        :: on_lane && !closed && reported < BYTES && written - consumed < LIMIT ->
            atomic { if :: reported < BYTES -> reported++; ring[written] = reported; written++ :: else fi }
#else
        :: atomic { on_lane && !closed && reported < BYTES && written - consumed < LIMIT ->
            reported++; ring[written] = reported; written++ }
#endif
        :: atomic { !on_lane && !resending && !fin_queued && reported < BYTES && has_room ->
            reported++; put(reported) }
        :: on_lane || resending -> /* a pause, or any occasion */
            on_lane = false;
            resend();
            resending = !whole
        :: true -> /* exit */
#ifdef BREAK_ABANDON
            release();
#else
            if :: on_lane || resending -> resend() :: else fi;
#endif
            closed = true;
            break
        od
    } unless { killed };
    atomic { owner_left = true; drop_descriptor() }
}

#ifdef BREAK_LOCK
#define is_held_up (lock[0] == 0)
#else
#define is_held_up (lock[turn] == 0 && (turn == 1 || !stopped))
#endif

active [CHILD] proctype child() {
    byte me = 1, mine, from, next, seen, my_skew;
    bool taken, whole;
#ifdef BREAK_WAIT_FOR_OWNER
    owner_left;
#endif
    closed = true;
    do
    /* Trying for ever would hide a hang. */
    :: !whole && (consumed == written || !is_held_up) ->
        resend();
        if :: whole -> atomic { guarded = false; guard_ended = true } :: else fi
    :: atomic { whole && reported < BYTES && has_room -> reported++; put(reported) }
    :: atomic { whole -> fin_queued = true }; break /* shutdown */
    od;
    atomic { drop_descriptor() }
}

active proctype signals() {
    atomic {
        if
        :: !owner_left -> killed = true
        :: CHILD && !owner_left && !in_send -> stopped = true; if :: for_good = true :: true fi
        :: true /* or they would end every deadlock */
        fi
    };
    atomic { !for_good || reader_left -> stopped = false }
}

active proctype memory() {
    atomic { shortage = true; room = 1 }
}

active proctype network() {
    byte value;
end:
    do
    :: atomic { nempty(queue) && len(arrived) < 1 -> queue?value; arrived!value; value = 0; tcp_received++ }
    :: atomic { empty(queue) && fin_queued && !fin && !rst -> fin = true }
    od
}

inline deliver() { assert(got == expected + 1); expected++; got = 0 }

#define unread (!claimed && consumed != written)
#define ended (fin || rst)

active proctype reader() {
    byte got, expected, seen;
    bool blind, judged, whole_stream;
    if
    :: !CHILD -> owner_left
    :: true
    fi;
    do
    :: atomic { nempty(arrived) && (blind || !unread || tcp_read < tcp_offset) ->
        arrived?got; tcp_read++; deliver() }
    :: atomic { !blind && unread && tcp_read >= tcp_offset -> seen = consumed; got = ring[seen] };
        atomic {
            if
            :: !claimed && consumed == seen -> consumed++; deliver()
#ifdef BREAK_IGNORED_SWAP
            :: else -> deliver()
#else
            :: else -> got = 0
#endif
            fi;
            seen = 0
        }
    /* A dead peer's bytes go into a stand-in, which reads as the lane does. */
    :: atomic { !blind && !rst -> closed = true; blind = true }
    :: atomic { !blind && rst && !judged ->
        judged = true;
        whole_stream = guarded;
#ifndef BREAK_RECOVER
        if
        :: guarded && (claimed || tcp_received < tcp_offset) ->
            consumed = tcp_received + BYTES - skew;
            assert(consumed >= resent_from && consumed <= written);
            tcp_offset = tcp_received;
            claim = NONE
        :: else
        fi
#endif
    }
    :: atomic { empty(arrived) && (fin || (rst && (blind || judged))) &&
                (blind || !unread || tcp_read < tcp_offset) ->
        if
        :: fin || whole_stream -> assert(expected == reported)
        :: else -> assert((blind || CHILD) && (killed || shortage))
        fi };
        break
    od;
    reader_left = true
}
