#include "core/shm/wire.hpp"

#include <array>
#include <boost/algorithm/hex.hpp>
#include <cstring>

namespace rs::shm {
namespace {

constexpr std::size_t most_descriptors = 2;

struct Control {
    alignas(cmsghdr) char bytes[CMSG_SPACE(most_descriptors * sizeof(int))];
};

std::array<char, 33> hex_of(const base::Address& address) {
    std::array<char, 33> text{};
    const in6_addr bytes = address.as_v6();
    boost::algorithm::hex_lower(std::begin(bytes.s6_addr), std::end(bytes.s6_addr), text.data());
    return text;
}

// Calls use(index, descriptor) for each that came with a message, and closes them.
template <typename Use>
void take_descriptors(const msghdr& header, Use use) {
    const cmsghdr* part = CMSG_FIRSTHDR(&header);
    if (part == nullptr || part->cmsg_type != SCM_RIGHTS) return;
    for (std::size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= part->cmsg_len; ++i) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(part) + i * sizeof fd, sizeof fd);
        use(i, fd);
        sys::call(SYS_close, fd);
    }
}

int take_enclosures(const msghdr& header, Message::Kind kind, Enclosures& enclosures) {
    int result = 0;
    take_descriptors(header, [&](std::size_t index, int fd) {
        if (kind == Message::Kind::hello) {
            result = enclosures.claims.duplicate(fd);
            return;
        }
        guest::Mapping& mapping = index == 0 ? enclosures.lane : enclosures.link;
        const std::size_t size = index == 0 ? lane_size : link_size;
        if (!guest::is_sealed_memory(fd, size)) {
            result = -EPROTO;
        } else if (mapping = guest::Mapping::shared(fd, size); !mapping) {
            result = -ENOMEM;
        }
    });
    return result;
}

int send_with(int fd, iovec vector, std::span<const int> descriptors) {
    msghdr header{nullptr, 0, &vector, 1, nullptr, 0, 0};
    Control control{};
    if (!descriptors.empty()) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
        cmsghdr* part = CMSG_FIRSTHDR(&header);
        part->cmsg_len = CMSG_LEN(descriptors.size_bytes());
        part->cmsg_level = SOL_SOCKET;
        part->cmsg_type = SCM_RIGHTS;
        std::memcpy(CMSG_DATA(part), descriptors.data(), descriptors.size_bytes());
    }
    return std::min(0, sys::call_int(SYS_sendmsg, fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL));
}

int create_memory(guest::Fd& fd, const char* name, std::size_t size, guest::Mapping& mapping) {
    if (const int result = guest::create_sealed_memory(fd, name, size); result < 0) return result;
    mapping = guest::Mapping::shared(fd.get(), size);
    return mapping ? 0 : -ENOMEM;
}

}  // namespace

base::LocalName rendezvous_name(const base::Address& client, const base::Address& server) {
    return base::LocalName("rspreload/shm/%s:%u/%s:%u", hex_of(client).data(), client.port(),
                           hex_of(server).data(), server.port());
}

int send_message(int fd, const Message& message, std::span<const int> descriptors) {
    return send_with(fd, {const_cast<Message*>(&message), sizeof message}, descriptors);
}

int receive_message(int fd, Message::Kind kind, Message& message, Enclosures& enclosures) {
    iovec vector{&message, sizeof message};
    Control control{};
    msghdr header{nullptr, 0, &vector, 1, &control, sizeof control, 0};
    const guest::DescriptorCreation creation;
    const long length = sys::call(SYS_recvmsg, fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length < 0) return static_cast<int>(length);
    const int taken = take_enclosures(header, kind, enclosures);
    if (length == 0) return -ECONNRESET;
    if (length < 8 || message.magic != Message::right_magic) return -EPROTO;
    if (message.version != version) return -EPROTONOSUPPORT;
    if ((header.msg_flags & MSG_CTRUNC) != 0) return -EMFILE;
    if (message.kind == Message::Kind::doubted) return -ENOTUNIQ;
    const bool well_formed =
        length == sizeof message && (header.msg_flags & MSG_TRUNC) == 0 && message.kind == kind;
    return well_formed ? taken : -EPROTO;
}

int create_lane_memory(guest::Fd& fd, guest::Mapping& mapping) {
    if (const int result = create_memory(fd, "rspreload-lane", lane_size, mapping); result < 0)
        return result;
    return guest::populate(mapping.data(), sizeof(Header)) ? 0 : -ENOMEM;
}

int create_link_memory(guest::Fd& fd, guest::Mapping& mapping) {
    if (const int result = create_memory(fd, "rspreload-link", link_size, mapping); result < 0)
        return result;
    // Up to the second bell, which has its pages when it is first used.
    const auto populate = [&](unsigned side) {
        return guest::populate(mapping.data() + side * sizeof(LinkEnd),
                               offsetof(LinkEnd, chimes) + sizeof(Chimes));
    };
    return populate(0) && populate(1) ? 0 : -ENOMEM;
}

int open_pair(guest::Fd& first, guest::Fd& second) {
    int ends[2];
    const guest::DescriptorCreation creation;
    int result = sys::call_int(SYS_socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, +ends);
    if (result < 0) return result;
    result = first.duplicate(ends[0]);
    if (result == 0) result = second.duplicate(ends[1]);
    for (const int end : ends) sys::call(SYS_close, end);
    return result;
}

int send_on_link(int fd, unsigned bell, int descriptor) {
    auto byte = static_cast<std::uint8_t>(bell);
    return send_with(fd, {&byte, 1}, {&descriptor, 1});
}

int receive_on_link(int fd, bool wants_lane, LinkMessage& message) {
    std::uint8_t number = 0;
    iovec vector{&number, 1};
    Control control{};
    msghdr header{nullptr, 0, &vector, 1, &control, sizeof control, 0};
    const guest::DescriptorCreation creation;
    const int length = sys::call_int(SYS_recvmsg, fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length < 0) return length;
    take_descriptors(header, [&](std::size_t /*index*/, int received) {
        int family = 0;
        if (number != 0) sys::get_option(received, SOL_SOCKET, SO_DOMAIN, family);
        if (family == AF_UNIX) message.socket.duplicate(received);
        if (number == 0 && wants_lane && guest::is_sealed_memory(received, lane_size))
            message.lane = guest::Mapping::shared(received, lane_size);
    });
    if (length == 0) return -ECONNRESET;
    message.bell = number;
    return number < LinkEnd::most_bells ? 0 : -EPROTO;
}

}  // namespace rs::shm
