/* Socket options that librspreload adds. Without the library they fail, as unknown options do. */
#ifndef RSPRELOAD_H
#define RSPRELOAD_H

#include <stdint.h> /* NOLINT(modernize-deprecated-headers): this is a C header. */

#define RSPRELOAD_SOL 0x10001

/* getsockopt: fills a struct rspreload_info, or as much of it as fits. */
#define RSPRELOAD_INFO 1

/* setsockopt, with no value: takes the socket back to the kernel. It may be promoted again. */
#define RSPRELOAD_RETURN 2

struct rspreload_info {
    /* "kernel", "shm", "rc", "iwarp" or "ud". */
    char send_path[8];
    char receive_path[8];
    uint64_t lane_bytes_sent;
    uint64_t lane_bytes_received;
    /* Why the kernel carries the bytes: a stable name, then words. Empty on a lane. */
    char reason[32];
    char explanation[160];
    /* How often unread bytes went to TCP because the peer took none for a while. */
    uint64_t pauses;
    /* With the reason "peer_declined": the name of the peer's own reason, if it gave one. */
    char peer_reason[32];
};

#endif
