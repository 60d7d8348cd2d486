/*
 * One direction of a stream on shared memory (core/stream/resume_exact.cpp, core/shm/ring.cpp):
 * commits, pauses, a forked second holder, a reader that hands over to a blind one, and an owner
 * that is stopped for good or killed at any step. TCP's room is bounded, and may shrink.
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
byte ring[BYTES], written, consumed, tcp_offset, skew, resent_from = NONE;
bool closed, claimed, guarded, guard_ended;
byte lock = NONE;

byte reported; /* bytes that a send has told the program it took */
byte holders = 1 + CHILD;
bool killed, stopped, shortage, owner_left;

#define has_room (len(queue) < room)
inline put(value) { queue!value; tcp_written++ }

inline guard() { guarded = !guard_ended; zero_linger = true }

inline release() {
    if :: guarded -> zero_linger = false; guarded = false :: else fi
}

/* Sets `whole`. */
inline resend() {
    whole = false;
    atomic { if :: lock == NONE -> lock = me :: else fi };
    if
    :: lock == me ->
        atomic {
            if
            :: claimed -> from = tcp_written - skew + BYTES /* its claimant died */
            :: else ->
                from = consumed;
                skew = tcp_offset + BYTES - consumed;
                if :: resent_from == NONE -> resent_from = consumed :: else fi;
                claimed = consumed != written
            fi
        };
#ifdef BREAK_GUARD
        if :: from != written -> guard() :: else fi;
#endif
        do
        :: atomic { from != written && has_room -> put(ring[from]); from++ }
#ifndef BREAK_CAP
        :: from != written && !has_room -> break
#endif
        :: from == written -> break
        od;
        if
        :: claimed -> tcp_offset = from + skew - BYTES; atomic { consumed = from; claimed = false }
        :: else
        fi;
        whole = from == written;
        from = 0;
        if :: whole -> release() :: else fi;
        lock = NONE
    :: else -> if :: consumed == written -> whole = true; release() :: else fi
    fi
}

inline drop_descriptor() {
    holders--;
    if :: lock == me -> lock = NONE :: else fi;
    if
    :: holders == 0 && zero_linger ->
        do :: nempty(queue) -> queue?_ :: empty(queue) -> break od;
        rst = true
    :: holders == 0 && !zero_linger -> fin_queued = true
    :: else
    fi
}

active proctype owner() {
    byte me = 0, from;
    bool on_lane, resending, whole;
    {
        do
        :: !on_lane && !resending && !closed && empty(queue) -> /* commit */
            from = tcp_written;
#ifndef BREAK_GUARD
            guard();
#endif
            if
            :: closed -> zero_linger = false; guarded = false; from = 0
            :: else -> atomic { resent_from = NONE; tcp_offset = from; from = 0; on_lane = true }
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
        :: CHILD && !resending -> stopped = true; end: false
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

active [CHILD] proctype child() {
    byte me = 1, from;
    bool whole;
#ifdef BREAK_WAIT_FOR_OWNER
    owner_left;
#endif
    closed = true;
    do
    :: !whole -> resend(); if :: whole -> atomic { guarded = false; guard_ended = true } :: else fi
    :: atomic { whole && reported < BYTES && has_room -> reported++; put(reported) }
    :: atomic { whole -> fin_queued = true }; break /* shutdown */
    od;
    atomic { drop_descriptor() }
}

active proctype killer() {
    /* It may also never come, or it would end every deadlock. */
    atomic { if :: !owner_left && !stopped -> killed = true :: true fi }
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
            claimed = false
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
    od
}
