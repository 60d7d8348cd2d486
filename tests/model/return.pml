/*
 * One direction of an auto stream: promotion, return by either end, the sender's death, and the
 * failure of an RC lane, in every order. It follows core/stream/sender.cpp and receiver.cpp.
 *
 * Checked: the program reads 1, 2, 3... with nothing lost, repeated or foreign; a clean EOF comes
 * only after every byte that a send reported; an error comes only after a death; nobody hangs.
 *
 * EXACT=1 is shared memory, EXACT=0 is RC. Each BREAK_ macro removes one rule, and must fail.
 */
#define BYTES 3
#define RECORD 100 /* plus the offset to resume from */

chan tcp = [8] of { byte };
byte tcp_written;
bool fin, rst, guarded, died;
byte reported; /* bytes that send has told the program it took */

/* The lane. Lane byte i is stream byte commit_offset + i + 1. */
bool granted, committed, stopped_receiving, stopped_sending, resending, gone, frozen;
byte commit_offset, written, arrived, shared_consumed;
/* On RC, a commit is a message, and may be late or lost. */
bool commit_arrived;

mtype = { kernel, waiting, lane, resuming, returned };

inline put(value) { atomic { tcp!value; tcp_written++ } }

inline stop_sending() {
    if
    :: state == lane ->
#ifndef BREAK_GUARD
        if :: written != shared_consumed -> guarded = true :: else fi;
#endif
        atomic { frozen = EXACT; from = shared_consumed };
        stopped_sending = EXACT;
        resending = EXACT;
#ifndef BREAK_RECORD
        if :: !EXACT && from != 0 -> put(RECORD + from) :: else fi;
#endif
        do
        :: from < written -> from++; put(commit_offset + from)
        :: else -> break
        od;
        guarded = false
    :: state == kernel -> stopped_sending = EXACT; resending = EXACT
    :: else
    fi;
    state = returned
}

active proctype sender() {
    mtype state = kernel;
    byte from;
    {
        do
        :: state == kernel && granted ->
            guarded = !EXACT;
            commit_offset = tcp_written;
            atomic { committed = true; commit_arrived = EXACT };
            state = lane
        :: reported < BYTES && state != lane -> put(reported + 1); reported++
        :: reported < BYTES && state == lane ->
            atomic { written++; if :: EXACT -> arrived = written :: else fi };
#ifndef BREAK_RECHECK
            if :: EXACT && stopped_receiving -> stop_sending() :: else fi;
#endif
            reported++
        :: state != returned -> stop_sending() /* asked for, or for reasons of its own */
        :: reported == BYTES -> stop_sending(); fin = true; break
        od
    } unless { died }
}

active proctype killer() {
end:
    atomic {
        !fin -> died = true;
        if :: guarded -> rst = true :: else -> fin = true fi;
        gone = true
    }
}

/* RC delivers in order, until it fails. */
active proctype fabric() {
end:
    do
    :: atomic { !EXACT && !gone && committed && !commit_arrived -> commit_arrived = true }
    :: atomic { !EXACT && !gone && commit_arrived && arrived < written -> arrived++ }
    :: atomic { !EXACT && !gone -> gone = true }
    od
}

#define ended (fin || rst)
#define drained (consumed == arrived)
#define has_stop (stopped || stopped_sending)

inline deliver() { assert(got == expected + 1); expected++ }

active proctype receiver() {
    mtype state = kernel;
    byte got, expected, tcp_offset, tcp_left, consumed, duplicates;
    bool stopped, expects_record;
    do
    :: state == kernel -> granted = true; state = waiting
    :: state != returned && !stopped -> /* Receiver::stop */
        atomic { stopped = true; frozen = EXACT };
        stopped_receiving = true;
        if :: state == kernel -> state = returned :: else fi

    :: atomic { state == waiting && !commit_arrived && (stopped || gone || stopped_sending || (!EXACT && ended)) ->
        state = returned }
    :: atomic { state == waiting && commit_arrived ->
        if
        :: commit_offset < tcp_offset -> state = returned
        :: else -> tcp_left = commit_offset - tcp_offset; state = lane
        fi }

    /* The program reads. */
    :: atomic { nempty(tcp) && (state == kernel || state == waiting || state == returned) ->
        tcp?got; tcp_offset++; deliver() }
    :: atomic { nempty(tcp) && state == lane && tcp_left != 0 -> tcp?got; tcp_left--; deliver() }
    :: state == lane && tcp_left == 0 && !drained ->
        atomic { consumed++; got = commit_offset + consumed; deliver() };
        /* On RC the sender hears of it late, or never. */
        if
        :: atomic { EXACT -> if :: !frozen -> shared_consumed = consumed :: else fi }
        :: !EXACT -> shared_consumed = consumed
        :: !EXACT
        fi

    /* follow_exact */
    :: atomic { EXACT && state == lane && resending && len(tcp) != 0 ->
#ifndef BREAK_DUPLICATES
        duplicates = consumed - shared_consumed;
#endif
        state = resuming }
    :: atomic { EXACT && state == lane && !(resending && len(tcp) != 0) && drained &&
        ((has_stop && consumed == shared_consumed) || ended || (gone && !resending)) -> state = returned }

    /* follow_inexact */
    :: atomic { !EXACT && state == lane && consumed == 0 && (stopped || len(tcp) > tcp_left) -> state = returned }
    :: atomic { !EXACT && state == lane && consumed != 0 && len(tcp) > tcp_left ->
        expects_record = true; state = resuming }
    :: atomic { !EXACT && state == lane && len(tcp) <= tcp_left && ended && drained ->
        assert(rst || consumed == 0); state = returned }

    /* resume */
    :: atomic { state == resuming && expects_record && nempty(tcp) ->
        tcp?<got>;
        expects_record = false;
        if
        :: got == commit_offset + 1 -> duplicates = consumed
        :: else -> assert(got > RECORD); tcp?got; duplicates = consumed - (got - RECORD)
        fi }
    :: atomic { state == resuming && !expects_record && duplicates != 0 && nempty(tcp) -> tcp?got; duplicates-- }
    :: atomic { state == resuming && !expects_record && duplicates == 0 -> state = returned }
    :: atomic { state == resuming && duplicates != 0 && empty(tcp) && ended -> assert(rst); state = returned }

    :: atomic { state == returned && empty(tcp) && ended ->
        if
        :: rst -> assert(died)
        :: else -> assert(expected >= reported)
        fi;
        break }
    od
}
