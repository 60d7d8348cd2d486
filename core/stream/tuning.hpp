// The stream's times and sizes, each with its reason.
#pragma once

#include <cstddef>

#include "core/base/tuning.hpp"

namespace rs::stream::tuning {

using namespace rs::tuning;

// How long `require` holds up a connection's first call. A search takes at most 3 s.
inline constexpr base::Duration require_limit = 5s;

// How often a backlog is looked at. All lanes share the same moments, and so the wake-ups.
inline constexpr base::Duration tick = 30ms;
// A lane whose reader has kept up for this many ticks is looked at less often, because a server
// with a process for each connection pays for each of those wake-ups.
inline constexpr unsigned ticks_to_trust = 4;
inline constexpr base::Duration trusting_tick = 150ms;
// The kernel has no event for "the send queue is empty", and the reader is waiting behind it.
inline constexpr base::Duration draining_tick = 2ms;
// Pages are freed after this long without a write. Touching them again costs page faults.
inline constexpr base::Duration idle_time = 1s;

// A reader that takes nothing for this long has not merely lost its time slice.
inline constexpr base::Duration stall = 50ms;
// On RC a reader reports each quarter of a full ring, and otherwise twice a second. A soft device
// can take longer than `stall` over that quarter.
inline constexpr base::Duration unreported_stall = 2s;
// After a pause in which the reader took nothing at all, the next commit waits for this many times
// more writes. So a waiter that we cannot see is late a few times, and then hardly ever. The
// same goes for holding writes back behind a queue that does not drain.
inline constexpr unsigned back_off = 8;
inline constexpr unsigned longest_back_off = 1 << 20;

// How long a call waits for a running peer to move readable bytes into TCP, so that they stay
// readable. A peer that is stopped costs this much, once, and nothing else.
inline constexpr base::Duration shm_grace = 50ms;
inline constexpr base::Duration rdma_grace = 500ms;
// A resend takes the unread bytes for as long as one system call does.
inline constexpr base::Duration resend_time = 20ms;
// A dying process closes its descriptors one by one, so its reset may come before its link's end.
inline constexpr base::Duration dying_time = 250ms;
// A word from the peer that was on its way when its device took our STOP has come by then.
inline constexpr base::Duration crossing_time = 20ms;
// Where going on unanswered could give wrong bytes, we wait this long, and then reset.
inline constexpr base::Duration longest_wait = 60s;
// After the program has needed our descriptors or a single thread, we leave it alone this long.
inline constexpr base::Duration vacancy = 1s;

// The kernel's own tuning never goes below this, so the program has asked for a smaller buffer.
inline constexpr std::size_t least_tuned_send_buffer = 46080;
// The kernel's default, before the growth that a grant asks for.
inline constexpr std::size_t usual_receive_buffer = 128 << 10;
// TCP takes a whole segment beyond TCP_NOTSENT_LOWAT.
inline constexpr std::size_t largest_segment = 64 << 10;

}  // namespace rs::stream::tuning
