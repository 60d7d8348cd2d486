// The times and sizes of waiting, promotion and hand-over, each with its reason.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/clock.hpp"

namespace rs::tuning {

using namespace std::chrono_literals;

// Waiting.

// A spin that keeps the CPU may hold up another thread, so it lasts about as long as two switches
// between threads would. Failures shorten it to the time in which a spinning peer can answer.
inline constexpr base::Duration longest_spin = 4us;
inline constexpr base::Duration shortest_spin = 500ns;
// Two threads that spin for each other keep two CPUs from all others, for a whole time slice.
// That matters only while those yield: one that sleeps takes the CPU when it is woken.
inline constexpr base::Duration longest_turn = 100us;
// How long a waiter stays on a CPU that nobody else wants, unless `polling_time` says otherwise.
// It covers two wake-ups on a virtual machine, so that a pair that has slept can get back to
// spinning.
inline constexpr base::Duration idle_spin = 50us;
// A yield that runs another thread is a quarter as dear as a sleep and a wake-up.
inline constexpr unsigned most_useful_yields = 4;
// A thread goes without yields and long spins once the waits in which they only held up others
// outnumber the rest by this many. It can save up some of the rest.
inline constexpr int most_vain_waits = 6;
inline constexpr int saved_waits = 16;
// No yield that ran another thread is as short as this.
inline constexpr base::Duration shortest_switch = 1us;
// Other yields are judged by the quickest so far, but on a busy machine that too may have switched.
inline constexpr base::Duration slowest_empty_yield = 2us;
// Under the kernel's shortest time slice. A yield that took this long met a thread that never
// waits.
inline constexpr base::Duration lost_slice = 600us;
// One such loss is allowed in this many waits, each of which saves a few microseconds by yielding.
// A loss holds up every thread that yields on that CPU, and must stay out of their 99th percentile.
// A few can be saved up, for a passing disturbance.
inline constexpr int waits_for_lost_slice = 1024;
inline constexpr int saved_slices = 8;
// Beyond that, yields are banned. Trying again loses a few percent of this.
inline constexpr base::Duration yield_ban = 128ms;
// Two threads that spin for each other keep two CPUs for the work of one. That is a saving only if
// each works for less time than a switch takes, by a yield or by a sleep.
inline constexpr base::Duration quick_turn = 1500ns;
inline constexpr base::Duration quick_turn_after_sleep = 4us;
// Of the last 32. Interrupts and wake-ups lengthen some.
inline constexpr int most_slow_turns = 8;
// Moving a waiter off its peer's CPU costs about as much as ten waits there, so it comes after this
// many quick ones. In a crowd or behind a slow peer, the two would seldom be running together.
inline constexpr unsigned waits_to_part = 256;
inline constexpr base::Duration quick_wait = 50us;
inline constexpr unsigned slow_wait_weight = 4;
// From then on the clock picks one wait in this many, or the two ends would change places. A prime,
// since a clock may count in steps.
inline constexpr unsigned parting_odds = 61;
// The waiter gives the service thread this long to move it.
inline constexpr base::Duration longest_parting = 500us;
// It has paid if spins then answer this many waits. If not, the next try comes twice as late.
inline constexpr unsigned spins_worth_parting = 256;
inline constexpr unsigned most_vain_partings = 10;
// A spin looks at kernel descriptors this often: about as soon as a peer can finish a send to one,
// and follow it with a write to a lane.
inline constexpr base::Duration kernel_interval = 3us;
// The service thread passes on a lane's FIN or reset. A thread fetches them itself in each wait,
// until this many in a row have been answered by lanes alone, and then once in an interval.
inline constexpr unsigned busy_streak = 16;
inline constexpr base::Duration inbox_interval = 40us;
// Looking at an idle epoll member in each wait soon costs more than to have the peer ring for it.
inline constexpr std::uint8_t idle_looks_to_cool = 16;
inline constexpr base::Duration idle_time_to_cool = 300us;
// The same for a bell: a system call costs as much as this many looks at bells.
inline constexpr unsigned idle_bell_looks = 4096;
// Up to this many bells are all watched while their waiter is awake.
inline constexpr unsigned few_bells = 8;
// A set that has armed a socket with no bell keeps the inbox from the service thread for this many
// sleeps. Each costs two more system calls, and saves that socket's news a hop.
inline constexpr unsigned sleeps_with_inbox = 16;
// An epoll set is nested among its bells after this many sleeps with no new member. That makes the
// kernel walk all its members, so each next time waits twice as long.
inline constexpr std::uint64_t sleeps_to_nest = 32;
// Placing TCP's events among those of lanes takes about a microsecond for each member. It is done
// once a lane has waited twenty times that long, and long enough for the kernel's clock to tell.
inline constexpr base::Duration order_patience = 20us;
inline constexpr base::Duration shortest_jiffy = 1ms;
// A sleep among the bells lasts whole milliseconds, and may end this much later than it should.
inline constexpr base::Duration longest_overrun = 100us;
// How soon a change of the cgroup's CPU quota, tasks or memory is noticed.
inline constexpr base::Duration quota_interval = 1s;
// And one of a thread's scheduling policy. Well below any useful RLIMIT_RTTIME.
inline constexpr base::Duration policy_interval = 2ms;

// Memory.

// Lanes leave this part of a machine's or cgroup's memory for programs to grow into.
inline constexpr std::uint64_t reserve_part = 8;
inline constexpr std::uint64_t largest_reserve = 256 << 20;
// Of the rest, a process takes this part before it looks again.
inline constexpr std::uint64_t spare_part = 4;
// A look costs as much as a few dozen pages. The first allowance also stands in for a stale one.
inline constexpr std::int64_t first_allowance = 512 << 10;
// It takes more than the usual only where this many processes could.
inline constexpr std::uint64_t usual_allowance = 8 << 20;
inline constexpr std::uint64_t crowd_of_lookers = 64;
inline constexpr std::uint64_t ample_memory = 4ULL << 30;
// What each end of an idle lane takes, with the kernel's page tables.
inline constexpr std::size_t idle_lane_size = 32 << 10;

// Promotion.

struct Traffic {
    std::uint64_t calls;
    std::uint64_t bytes;

    constexpr Traffic operator+(Traffic more) const {
        return {calls + more.calls, bytes + more.bytes};
    }
    [[nodiscard]] constexpr bool reaches(Traffic mark) const {
        return calls >= mark.calls || bytes >= mark.bytes;
    }
};

// Early enough for most of a middling connection's bytes, and late enough that a search adds little
// to the cost of one that ends next.
inline constexpr Traffic shm_threshold{128, 256 << 10};
inline constexpr Traffic rdma_threshold{1000, 2 << 20};
// A client that NAT may have redirected looks here whether its server has begun a search.
inline constexpr Traffic redirect_probe{160, 384 << 10};
// A search and a new link cost each process a thread, and pay on a connection of this length.
inline constexpr Traffic search_payoff{512, 4 << 20};
// To get, map twice and free a page costs what a lane saves on this many pages of traffic.
inline constexpr unsigned fresh_page_cost = 12;
// A spare lane costs each end dozens of system calls, and pays on a connection of this length.
inline constexpr Traffic spare_payoff{52, 1 << 20};
// A client with no precedent asks for a spare here, just before one of the server's looks.
inline constexpr Traffic first_request{28, 192 << 10};
// A server looks for a request at least this often, and a client waits a little longer for it.
inline constexpr Traffic look_interval{16, 128 << 10};
inline constexpr Traffic request_patience{24, 256 << 10};
// A client that expects to last, and has no link to ask, starts its search here.
inline constexpr Traffic early_search{8, 64 << 10};
// This many connections to one server, all past `first_request`, are expected to last.
inline constexpr std::uint32_t least_pool = 16;
// Further connections to one server wait for these, whose link may serve them too.
inline constexpr std::uint8_t most_searches = 8;
// From here on a server looks whether its client is searching. That costs as much as a few calls.
inline constexpr Traffic first_probe{32, 256 << 10};
// A process for each connection leaves no spare, and pays dearly for code that it runs only once.
// After this many short connections, it looks only when a search would pay.
inline constexpr std::uint8_t short_run = 8;
// Where searches have not paid, most connections wait for twice the length at which they would.
inline constexpr Traffic latest_search = search_payoff + search_payoff;
// One in this many still tries, so that a change is noticed.
inline constexpr std::uint8_t longest_doubt = 255;
// A spare lane, its link and the service thread are kept for one to two of these. Making them again
// is a small cost to a program that connects less often.
inline constexpr base::Duration spare_time = 500ms;
// A client asks this many links at most, and a server looks at this many for requests.
inline constexpr std::size_t most_links_asked = 16;
inline constexpr std::size_t most_links_heard = 256;

// TCP takes megabytes in less time than a search needs. So a long call goes in pieces, and after a
// head start the sender waits for the lane. A reader needs about that long for the head start, so
// one that has no library loses little. One that has answered, or is behind, gets longer.
inline constexpr std::size_t tcp_piece = 127 << 10;  // 128 would add a third, tiny packet
// Before a search, a call of this length loses less by going whole than by waking its reader more.
inline constexpr std::size_t longest_whole_call = 512 << 10;
inline constexpr std::size_t search_head_start = 1 << 20;
inline constexpr base::Duration search_hold = 2ms;
inline constexpr std::size_t grant_head_start = 128 << 10;
inline constexpr base::Duration longest_hold = 10ms;

// How long a search waits for the peer to come, and then for each answer.
inline constexpr base::Duration search_patience = 2s;
// Where no event says that the peer has come, it looks again after this, and after twice as long.
inline constexpr base::Duration first_retry = 500us;
// Each search that listens costs a descriptor.
inline constexpr unsigned most_listeners = 256;
inline constexpr unsigned most_strangers = 64;
// A sweep of the directory stops after this many live entries, so that other processes' searches do
// not slow ours. It is then left alone for this many times as long as the sweep took.
inline constexpr unsigned most_live_entries = 32;
inline constexpr int sweep_rest = 100;

// A search that succeeds is over by then. One that is not looks for the peer's notice.
inline constexpr base::Duration first_notice_look = 1ms;
// A connection that the off switch has kept from a lane searches again this often, at both ends
// together. A search listens for half of it.
inline constexpr base::Duration search_turn = 4s;

// A shared-memory lane is mostly untouched address space, which a program under a lower limit may
// need.
inline constexpr std::uint64_t least_address_space = 16ULL << 30;

// How long `require` holds up a connection's first call. A search takes at most 3 s.
inline constexpr base::Duration require_limit = 5s;

// Backlogs and hand-overs.

// How often a backlog is looked at. All lanes share the same moments, and so the wake-ups.
inline constexpr base::Duration tick = 30ms;
// A lane whose reader has kept up for this many ticks is looked at less often.
inline constexpr unsigned ticks_to_trust = 4;
inline constexpr base::Duration trusting_tick = 150ms;
// With writes this far apart, even those looks cost more than the lane saves. After this many such
// ticks it is looked at once in `idle_time`, while the peer's buffer could hold its backlog.
inline constexpr base::Duration sparse_gap = 15ms;
inline constexpr unsigned sparse_ticks_to_trust = 8;
// The kernel has no event for "the send queue is empty", and the reader is waiting behind it.
inline constexpr base::Duration draining_tick = 2ms;
// Pages are freed once they have gone unused for this long. Touching them again costs page faults.
inline constexpr base::Duration idle_time = 1s;

// A reader that takes nothing for this long has not merely lost its time slice.
inline constexpr base::Duration stall = 50ms;
// Unless it has many lanes, and takes them in turn. A pause would then only add to its load. This
// is the time for a megabyte or two.
inline constexpr base::Duration readers_turn = 500us;
inline constexpr base::Duration longest_stall = 1s;
// On RC a reader reports each quarter of a full ring, and otherwise twice a second. A soft device
// can take longer than `stall` over that quarter.
inline constexpr base::Duration unreported_stall = 2s;
// After a pause in which the reader took nothing at all, the next commit waits for this many times
// more writes. So a waiter that we cannot see is late a few times, and then hardly ever. The
// same goes for holding writes back behind a queue that does not drain.
inline constexpr unsigned back_off = 8;
inline constexpr unsigned longest_back_off = 1 << 20;
// A reader that we cannot see spends a lane's epoll edge on an empty TCP queue, and needs another.
// To any other reader that is one too many, so it comes only if resent bytes lie unread this long.
inline constexpr base::Duration late_edge = 2s;
// An epoll set that has had no wait for one to two of these may have a waiter that we cannot see.
// Finding out wakes the service thread, so it is rare.
inline constexpr base::Duration unattended_time = 2s;

// How long a call waits for a running peer to move readable bytes into TCP, so that they stay
// readable. A peer that is stopped costs this much, once, and nothing else.
inline constexpr base::Duration shm_grace = 50ms;
inline constexpr base::Duration rdma_grace = 500ms;
// A resend takes the unread bytes for as long as one system call does.
inline constexpr base::Duration resend_time = 20ms;
// A dying process closes its descriptors one by one, so its reset may come before its link's end.
inline constexpr base::Duration dying_time = 250ms;
// If no reset follows, the peer's host is asked for one, ever more rarely, for about as long as it
// would have repeated a FIN. The kernel sends a keepalive only after a silent second.
inline constexpr base::Duration first_probe_delay = 1100ms;
inline constexpr unsigned most_probes = 7;
// A word from the peer that was on its way when its device took our STOP has come by then.
inline constexpr base::Duration crossing_time = 20ms;
// Where going on unanswered could give wrong bytes, we wait this long, and then reset.
inline constexpr base::Duration longest_wait = 60s;
// A fork that has not copied the descriptors by then is waiting in libc, perhaps for this thread.
inline constexpr base::Duration longest_fork = 100ms;
// After the program has needed our descriptors or a single thread, we leave it alone this long.
inline constexpr base::Duration vacancy = 1s;
// To look for an epoll set in other programs holds up its waiter, so that is done ever more rarely.
inline constexpr base::Duration longest_refusal = 10min;

// The kernel's own tuning never goes below this, so the program has asked for a smaller buffer.
inline constexpr std::size_t least_tuned_send_buffer = 46080;
// The kernel's default, before the growth that a grant asks for.
inline constexpr std::size_t usual_receive_buffer = 128 << 10;
// A sendfile looks for signals, and at its file, after each of these: about a millisecond's worth.
inline constexpr std::size_t file_piece = 4 << 20;
// TCP takes a whole segment beyond TCP_NOTSENT_LOWAT.
inline constexpr std::size_t largest_segment = 64 << 10;

}  // namespace rs::tuning
