// The messages of the rendezvous, in host byte order, over a SOCK_SEQPACKET connection:
//
//   dialler: hello, with its Claims    listener: offer, with memfds    dialler: accept
//
// Once it has become a link, a message is one byte: 0 alone rings bell 0, 0 with a memfd brings a
// new lane, and any other number is that of a new bell, with its socket.
#pragma once

#include <cstdint>
#include <span>

#include "core/base/address.hpp"
#include "core/base/local_name.hpp"
#include "core/guest/mapping.hpp"
#include "core/shm/layout.hpp"
#include "core/socket/lane.hpp"

namespace rs::shm {

struct Message {
    enum class Kind : std::uint32_t { hello = 1, offer, accept, other_version, doubted };
    static constexpr std::uint32_t right_magic = 0x6d687372;  // "rshm"

    // These two keep their place in every version.
    std::uint32_t magic = right_magic;
    std::uint32_t version = shm::version;
    Kind kind{};
    // The rest is for a hello or an offer.
    std::uint32_t is_client = 0;
    std::uint64_t process = 0;  // a random number that names the sending process
    std::uint64_t link = 0;     // offer: the link to use. A new one comes with a second memfd.
    SynStamp syn{};
    std::uint64_t nonce = 0;  // offer, by way of the directory: what the datagram holds
    // The sender's own. A client that dials by way of the directory says where it awaits a
    // datagram.
    std::uint32_t address_length = 0;
    sockaddr_in6 address{};
};
static_assert(sizeof(Message) == 80);

// What came with a hello, or with an offer.
struct Enclosures {
    guest::Fd claims;
    guest::Mapping lane;
    guest::Mapping link;
};

base::LocalName rendezvous_name(const base::Address& client, const base::Address& server);

// Both return 0 or -errno. A message from another version is -EPROTONOSUPPORT, a malformed one
// -EPROTO, `doubted` -ENOTUNIQ, and the end of the connection -ECONNRESET.
int send_message(int fd, const Message& message, std::span<const int> descriptors = {});
int receive_message(int fd, Message::Kind kind, Message& message, Enclosures& enclosures);

struct LinkMessage {
    unsigned bell = 0;
    // Each stays empty unless one came that can be used.
    guest::Fd socket;
    guest::Mapping lane;
};

// These return 0 or -errno.
int create_lane_memory(guest::Fd& fd, guest::Mapping& mapping);
int create_link_memory(guest::Fd& fd, guest::Mapping& mapping);
int open_pair(guest::Fd& first, guest::Fd& second);
int send_on_link(int fd, unsigned bell, int descriptor);
int receive_on_link(int fd, bool wants_lane, LinkMessage& message);

}  // namespace rs::shm
