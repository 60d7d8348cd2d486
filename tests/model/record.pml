/*
 * One direction of a stream on RC (core/stream/resume_record.cpp, core/rc/epochs.cpp): epochs,
 * reports, checkpoints and resends, over a lane that may fail at any step, with a sender that may
 * be killed, and a reader that hands over to a blind one. TCP's room is bounded.
 *
 * A message waits in the peer's queue while that is stopped, so a delivered STOP needs no answer.
 * The lane's two ways fail apart, so a message may be delivered and its acknowledgement lost. The
 * stream repeats itself, so that its bytes do not tell the reader where a resend starts.
 *
 * Checked: the program reads 1, 2, 3... and never a record; a clean EOF comes only after every byte;
 * an error only after a kill, or a failure that began after the warning was delivered;
 * nobody hangs. Each BREAK_ macro removes one rule, and must fail.
 */
#define BYTES 3
#define RECORD 100 /* plus the offset to resume from */
#define LIMIT 2
#ifdef BREAK_CAP
#define ROOM 1
#else
#define ROOM 3 /* the limit, and a record */
#endif

mtype = { grant, consumed, heard, stop, commit, data, checkpoint, settled, coming, plain };

chan tcp = [2 * BYTES + 2] of { byte };
chan forward = [8] of { mtype, byte }; /* delivered, and not yet taken in */
chan back = [8] of { mtype, byte };
byte tcp_written, reported;
bool fin, rst, zero_linger, killed, forward_cut, back_cut, exited;

#define has_room (len(tcp) < ROOM)
inline put(value) { tcp!value; tcp_written++ }
#define failed (forward_cut || back_cut)
#define post(lane, kind, value) atomic { if :: !lane##_cut -> lane!kind, value :: else fi }

/* Offsets are those of the stream's own bytes. */
inline take_in_answers() {
    do
    :: back?grant, _ -> granted = true
    :: back?consumed, value -> if :: on_lane -> known = value :: else fi
    :: back?heard, _ ->
        if :: proposed -> agreed = offer; proposed = false; post(forward, settled, 0) :: else fi
    :: back?stop, value -> asked = true; if :: on_lane && value > known -> known = value :: else fi
    :: empty(back) -> value = 0; break
    od
}

inline resend() {
    proposed = false;
#ifndef BREAK_ANNOUNCE
    if :: !asked -> post(forward, coming, 0) :: else fi;
#endif
    atomic { take_in_answers(); on_lane = false };
    if
    :: asked || known == agreed -> post(forward, plain, asked)
#ifndef BREAK_RECORD
    :: else -> put(RECORD + known)
#else
    :: else
#endif
    fi;
    do
    :: atomic { known < reported && has_room -> known++; put(known) }
    :: known == reported -> break
    od;
    zero_linger = false
}

active proctype sender() {
    byte known, agreed, offer, value, epochs;
    bool granted, on_lane, proposed, asked;
    {
        do
        :: atomic { nempty(back) -> take_in_answers() }
        :: atomic { granted && !on_lane && !asked && empty(tcp) && epochs < 2 ->
            epochs++; granted = false; on_lane = true; known = reported; agreed = reported;
#ifndef BREAK_GUARD
            zero_linger = true;
#endif
            post(forward, commit, 16 * tcp_written + reported) }
        :: atomic { on_lane && reported < BYTES && reported - known < LIMIT ->
            reported++; post(forward, data, reported) }
        :: atomic { !on_lane && reported < BYTES && has_room -> reported++; put(reported) }
        :: atomic { on_lane && known == reported && known != agreed && !proposed ->
            proposed = true; offer = known; post(forward, checkpoint, 0) }
        :: on_lane -> resend()
        :: !on_lane -> atomic { fin = true; exited = true }; break
        od
    } unless { killed }
}

active proctype killer() {
    /* It may also never come, or it would end every deadlock. */
    atomic {
        if
        :: !fin ->
            killed = true; forward_cut = true; back_cut = true; exited = true;
            if :: zero_linger -> rst = true :: else -> fin = true fi
        :: true
        fi
    }
}

active proctype fabric() {
    if :: forward_cut = true :: back_cut = true :: true fi
}

inline deliver() { assert(got == expected + 1); expected++; got = 0 }

inline take_in_messages() {
    do
    :: forward?commit, got ->
        commit_offset = got / 16; base = got % 16; sure = base; received = base; start = base;
        said = 0; fresh = true
    :: forward?data, received
    :: forward?checkpoint, _ -> base = received; if :: in_epoch -> post(back, heard, 0) :: else fi
    :: forward?settled, _ -> sure = base
    :: forward?coming, _ -> said = 1
    :: forward?plain, got -> said = 2 + got
    :: empty(forward) -> got = 0; break
    od;
    if
    :: fresh -> fresh = false; in_epoch = tcp_read <= commit_offset; may_grant = !in_epoch
    :: else
    fi
}

inline end_epoch(count) { duplicates = count; in_epoch = false; may_grant = true }

inline send_stop() { stop_delivered = !failed; post(back, stop, expected) }

#define ended (fin || rst)
#define at_lane (in_epoch && tcp_read == commit_offset)
#define in_doubt (stopping && said < 2 && expected != base && (tcp?[eval(base + 1)] || tcp?[eval(expected + 1)]))

active proctype reader() {
    byte got, expected, tcp_read, commit_offset, start, base, sure, received, duplicates, said, told;
    bool may_grant = true, fresh, in_epoch, stopping, warned, holds_stop, stop_delivered, blind;
    if
    :: post(back, grant, 0); may_grant = false; exited /* it reads only after that */
    :: true
    fi;
    do
    :: atomic { nempty(forward) && !blind -> take_in_messages() }
    :: atomic { may_grant && !stopping && duplicates == 0 && !ended -> may_grant = false; post(back, grant, 0) }

    /* The program reads. */
    :: atomic { nempty(tcp) && duplicates == 0 && !at_lane -> tcp?got; tcp_read++; deliver() }
    :: atomic { at_lane && !stopping && expected < received -> got = expected + 1; deliver() }
    :: atomic { at_lane && !stopping && expected > start && told != expected ->
        told = expected; post(back, consumed, expected) }

    /* find_resend, which may not have heard the latest */
    :: atomic { at_lane && nempty(tcp) && !in_doubt ->
        tcp?<got>;
        if
        :: got >= RECORD -> end_epoch(1 + expected - (got - RECORD))
        :: got < RECORD && said == 3 -> end_epoch(0)
        :: else -> end_epoch(expected - base)
        fi;
        got = 0 }
    :: atomic { at_lane && in_doubt && failed && empty(forward) ->
        forward_cut = true; back_cut = true;
        if :: warned && !holds_stop -> goto gave_up :: else -> end_epoch(expected - base) fi }
    :: atomic { duplicates != 0 && nempty(tcp) -> tcp?_; tcp_read++; duplicates-- }
    :: atomic { (duplicates != 0 || (at_lane && (stopping || expected >= received))) && empty(tcp) && ended ->
        assert(rst || duplicates == 0); end_epoch(0) }

    /* It hands over. */
    :: atomic { !stopping ->
        stopping = true;
        if
#ifndef BREAK_WARNING
        :: at_lane && expected != base -> post(back, consumed, expected); warned = !failed; holds_stop = warned
#endif
        :: else -> warned = !failed; send_stop()
        fi }
    :: atomic { holds_stop -> holds_stop = false; send_stop() }
    :: atomic { stopping && !blind && empty(forward) && duplicates == 0 &&
#ifndef BREAK_STOP
                (!in_epoch || expected == sure || said == 3 || (stop_delivered && said == 0)) &&
#endif
                true -> blind = true; in_epoch = false }

    :: atomic { !in_epoch && duplicates == 0 && empty(tcp) && ended && (blind || empty(forward)) ->
        if
        :: rst -> assert(killed)
        :: else -> assert(expected == reported)
        fi };
        break
    od;
gave_up:
    skip
}
