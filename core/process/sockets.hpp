// Making sockets. Each function returns a descriptor or -errno.
#pragma once

#include <sys/socket.h>

#include "core/socket/socket.hpp"

namespace rs::process {

// The policy for the program's socket() call, or null if the socket is left to the kernel.
const config::Policy* policy_for(int domain, int type, int protocol);

// Why the sockets of a policy, or of none, are left to the kernel. Reason::none if they are not.
status::Reason refusal_of(const config::Policy* policy);
// The same for all of this program's.
status::Reason refusal_of_program();
// A library after ours defines `function`, and would miss the calls that a lane answers.
void yield_to_neighbour(const char* function);

// `policy` lives as long as the process.
int open_socket(int domain, int type, int protocol, const config::Policy& policy);

int accept_on(Socket& listener, int fd, sockaddr* address, socklen_t* length, int flags);

// `accepted` came from a listener that we did not make, such as one that was inherited across exec.
// The listener's past is unknown, but its connections start in our sight.
void adopt_listener(int listener, int accepted);
// `fd` has been received from a process that offers it: see stream/custody.hpp.
void adopt_connection(int fd, bool is_client);
// At start-up: the datagram sockets that an earlier program has left with a backlog's file.
void adopt_datagram_sockets();

// From now on, new sockets stay on the kernel.
void forbid_lanes(status::Reason reason);
bool lanes_forbidden();
// By any rule that names this program.
bool may_make_native_sockets();
// Whether the program has installed a seccomp filter, under which any call of ours could be fatal.
bool is_filtered();

}  // namespace rs::process
