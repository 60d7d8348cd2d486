// The messages of the rendezvous, in host byte order, over a SOCK_SEQPACKET connection:
//
//   dialler: hello    listener: offer, with memfds    dialler: accept
//
// Once it has become a link, a message is one byte: 0 to ring bell 0, or the number of a new bell
// with its socket.
#pragma once

#include <cstdint>
#include <span>

#include "core/base/address.hpp"
#include "core/base/local_name.hpp"
#include "core/guest/mapping.hpp"
#include "core/shm/layout.hpp"

namespace rs::shm {

struct Message {
    enum class Kind : std::uint32_t { hello = 1, offer, accept, other_version };
    static constexpr std::uint32_t right_magic = 0x6d687372;  // "rshm"

    // These two keep their place in every version.
    std::uint32_t magic = right_magic;
    std::uint32_t version = shm::version;
    Kind kind{};
    std::uint32_t slot = 0;     // offer, accept: the sender's slot for this lane
    std::uint64_t inode = 0;    // hello, offer: of the sender's TCP socket
    std::uint64_t process = 0;  // hello, offer: a random number that names the sending process
    std::uint64_t link = 0;     // offer: the link to use. A new one comes with a second memfd.
};
static_assert(sizeof(Message) == 40);

// What came with an offer.
struct Memory {
    guest::Mapping lane;
    guest::Mapping link;
};

base::LocalName rendezvous_name(const base::Address& client, const base::Address& server);

// Both return 0 or -errno. A message from another version is -EPROTONOSUPPORT, a malformed one
// -EPROTO, and the end of the connection -ECONNRESET.
int send_message(int fd, const Message& message, std::span<const int> descriptors = {});
int receive_message(int fd, Message::Kind kind, Message& message, Memory& memory);

// Both return 0 or -errno.
int open_pair(guest::Fd& first, guest::Fd& second);
int send_bell(int fd, unsigned number, int socket);
// Returns the bell's number or -errno. `socket` stays empty if none came that can be used.
int receive_bell(int fd, guest::Fd& socket);

}  // namespace rs::shm
