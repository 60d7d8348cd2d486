/*
 * Waking on the shared-memory lane (core/shm/lane.cpp and ringer.cpp, core/reactor/bell_set.cpp). One
 * thread waits for two lanes by a bell, and two threads are blocked on a third. No wake-up may be
 * lost: the readers must get every byte, with no timer to help.
 *
 * Each BREAK_ macro removes one rule, and must fail.
 */
#define BYTES 2

#ifndef FUTEX

mtype = { watched, rung, unwatched };
mtype bell = unwatched;
byte written[2];
bool armed[2], chime[2];
chan socket = [4] of { bit };

active [2] proctype writer() {
    bool ring;
    do
    :: written[_pid] < BYTES ->
        written[_pid]++;
        atomic { ring = armed[_pid]; armed[_pid] = false };
        if
        :: ring ->
            chime[_pid] = true;
            atomic { ring = (bell == unwatched); bell = rung };
            if :: ring -> socket!1 :: else fi
        :: else
        fi
    :: else -> break
    od
}

inline take_chimes() {
    atomic { queued[0] = queued[0] || chime[0]; chime[0] = false };
    atomic { queued[1] = queued[1] || chime[1]; chime[1] = false }
}

inline answer(next) {
#ifdef BREAK_ORDER
    take_chimes();
    bell = next
#else
    atomic { was_rung = (bell == rung); bell = next };
    if :: was_rung -> take_chimes() :: else fi
#endif
}

/* A member that is not queued is cold, and is not looked at. */
inline look(lane) {
    if
    :: consumed[lane] < written[lane] -> consumed[lane]++
    :: else ->
        queued[lane] = false;
        armed[lane] = true;
#ifndef BREAK_RECHECK
        queued[lane] = consumed[lane] < written[lane]
#endif
    fi
}

active proctype waiter() {
    byte consumed[2];
    bool queued[2] = true, hot, was_rung;
    do
    :: consumed[0] == BYTES && consumed[1] == BYTES -> break
    :: queued[0] -> look(0)
    :: queued[1] -> look(1)
    :: hot && bell == rung -> answer(watched)
    :: hot && !queued[0] && !queued[1] -> answer(unwatched); hot = false
    :: socket?_ -> hot = true
    od
}

#else

byte written, consumed, futex;
bool alarm;

active proctype writer() {
    bool sound;
    do
    :: written < BYTES ->
        written++;
        atomic { sound = alarm; alarm = false };
        if :: sound -> futex++ :: else fi
    :: else -> break
    od
}

active [BYTES] proctype reader() {
    byte seen;
    do
    ::
#ifndef BREAK_SEEN
        seen = futex;
#endif
        alarm = true;
        if
        :: atomic { consumed < written -> consumed++ }; break
        :: else
        fi;
#ifdef BREAK_SEEN
        seen = futex;
#endif
        futex != seen
    od
}

#endif
