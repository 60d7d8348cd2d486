/*
 * Arming, ringing and answering on the shared-memory lane (core/shm/ring.cpp and link.cpp), with two
 * lanes on one link. No wake-up may be lost: the reader must get every byte, with no timer to help.
 *
 * Each BREAK_ macro removes one rule, and must fail.
 */
#define BYTES 2

byte written[2];
bool armed[2], bell[2], rung, woken;
chan link = [4] of { bit };

active [2] proctype writer() {
    bool ring;
    do
    :: written[_pid] < BYTES ->
        written[_pid]++;
        atomic { ring = armed[_pid]; armed[_pid] = false };
        if
        :: ring ->
            bell[_pid] = true;
            atomic { ring = !rung; rung = true };
            if :: ring -> link!1 :: else fi
        :: else
        fi
    :: else -> break
    od
}

active proctype inbox() {
end:
    do
    :: link?_ ->
#ifndef BREAK_ORDER
        rung = false;
#endif
        atomic { woken = woken || bell[0]; bell[0] = false };
        atomic { woken = woken || bell[1]; bell[1] = false };
#ifdef BREAK_ORDER
        rung = false;
#endif
    od
}

active proctype reader() {
    byte consumed[2];
    do
    :: consumed[0] < written[0] -> consumed[0]++
    :: consumed[1] < written[1] -> consumed[1]++
    :: consumed[0] == BYTES && consumed[1] == BYTES -> break
    :: else ->
        woken = false;
        armed[0] = true;
        armed[1] = true;
#ifdef BREAK_RECHECK
        woken
#else
        if
        :: consumed[0] == written[0] && consumed[1] == written[1] -> woken
        :: else
        fi
#endif
    od
}
