#include "core/ud/headers.hpp"

#include <boost/endian/buffers.hpp>
#include <boost/endian/conversion.hpp>
#include <cstring>

namespace rs::ud {
namespace {

constexpr std::uint32_t udp_tag = 0x55555555;
constexpr std::uint8_t udp_data = 0;
constexpr std::uint8_t udp_control = 7;
constexpr std::uint32_t queue_pair_mask = 0xffffff;

constexpr std::uint32_t lease_marker = 0x52535544;  // "RSUD"
// Never 4 or 6, so neither handshake can take the other's message for its own.
constexpr std::uint8_t lease_first_byte = 0xa0 | lease_version;
constexpr std::size_t request_size = 14;
constexpr std::size_t reply_size = 18;

// Appends big-endian fields.
class Writer {
public:
    Writer& number(std::size_t size, std::uint64_t value) {
        const boost::endian::big_uint64_buf_t big(value);
        std::memcpy(&out_.data[out_.size], big.data() + sizeof big - size, size);
        out_.size += size;
        return *this;
    }
    Writer& host(const base::Address& address) {
        const in6_addr host = address.as_v6();
        const std::size_t size = address.family() == AF_INET ? 4 : sizeof host;
        std::memcpy(&out_.data[out_.size], &host.s6_addr[sizeof host - size], size);
        out_.size += size;
        return *this;
    }
    [[nodiscard]] Encoded done() const { return out_; }

private:
    Encoded out_;
};

template <typename T>
T field(Bytes bytes, std::size_t offset) {
    return boost::endian::endian_load<T, sizeof(T), boost::endian::order::big>(
        reinterpret_cast<const unsigned char*>(&bytes[offset]));
}

std::uint8_t ip_version(int family) {
    return family == AF_INET ? 4 : 6;
}

}  // namespace

std::optional<UdpHeader> UdpHeader::parse(Bytes packet, int family) {
    const std::size_t size = size_for(family);
    if (packet.size() < size || field<std::uint32_t>(packet, 0) != udp_tag ||
        field<std::uint8_t>(packet, 4) != ip_version(family) ||
        field<std::uint8_t>(packet, 6) != size) {
        return std::nullopt;
    }
    return UdpHeader{.control = field<std::uint8_t>(packet, 5) != udp_data,
                     .queue_pair = field<std::uint32_t>(packet, 8) & queue_pair_mask,
                     .trial = static_cast<Trial>(field<std::uint8_t>(packet, 7) & 3)};
}

Encoded UdpHeader::encode(const base::Address& sender) const {
    return Writer()
        .number(4, udp_tag)
        .number(1, ip_version(sender.family()))
        .number(1, control ? udp_control : udp_data)
        .number(1, size_for(sender.family()))
        .number(1, static_cast<std::uint8_t>(trial))
        .number(4, queue_pair & queue_pair_mask)
        .host(sender)
        .done();
}

std::optional<SourceHeader> SourceHeader::parse(Bytes message) {
    if (message.size() < size_for(AF_INET)) return std::nullopt;
    const int version = field<std::uint8_t>(message, 0) & 0xf;
    const auto trial = static_cast<Trial>(field<std::uint8_t>(message, 0) >> 4);
    if (trial > Trial::full) return std::nullopt;
    const int family = version == 4 ? AF_INET : AF_INET6;
    const std::size_t length = size_for(family);
    if (version != ip_version(family) || field<std::uint8_t>(message, 1) != length ||
        message.size() < length) {
        return std::nullopt;
    }
    const in_port_t port = htons(field<std::uint16_t>(message, 2));
    if (family == AF_INET) {
        sockaddr_in v4{};
        v4.sin_family = AF_INET;
        v4.sin_port = port;
        std::memcpy(&v4.sin_addr, &message[4], sizeof v4.sin_addr);
        return SourceHeader{{reinterpret_cast<const sockaddr*>(&v4), sizeof v4}, length, trial};
    }
    sockaddr_in6 v6{};
    v6.sin6_family = AF_INET6;
    v6.sin6_port = port;
    std::memcpy(&v6.sin6_addr, &message[8], sizeof v6.sin6_addr);
    return SourceHeader{{reinterpret_cast<const sockaddr*>(&v6), sizeof v6}, length, trial};
}

Encoded SourceHeader::encode() const {
    Writer writer;
    writer.number(1, static_cast<unsigned>(trial) << 4 | ip_version(source.family()))
        .number(1, size_for(source.family()))
        .number(2, source.port());
    if (source.family() == AF_INET6) writer.number(4, 0);  // flow info
    return writer.host(source).done();
}

std::optional<LeaseHeader> LeaseHeader::parse(Bytes message) {
    if (message.size() < size || field<std::uint8_t>(message, 0) != lease_first_byte) {
        return std::nullopt;
    }
    const auto what = static_cast<Kind>(field<std::uint8_t>(message, 1));
    if (what > Kind::surrender) return std::nullopt;
    return LeaseHeader{what, field<std::uint16_t>(message, 2), field<std::uint64_t>(message, 4),
                       field<std::uint32_t>(message, 12)};
}

Encoded LeaseHeader::encode() const {
    return Writer()
        .number(1, lease_first_byte)
        .number(1, static_cast<std::uint8_t>(kind))
        .number(2, count)
        .number(8, ticket)
        .number(4, sequence)
        .done();
}

std::optional<LeaseRequest> LeaseRequest::parse(Bytes data) {
    if (data.size() < request_size || field<std::uint32_t>(data, 0) != lease_marker) {
        return std::nullopt;
    }
    return LeaseRequest{field<std::uint8_t>(data, 4), field<std::uint16_t>(data, 6),
                        field<std::uint32_t>(data, 8) & queue_pair_mask,
                        field<std::uint16_t>(data, 12)};
}

Encoded LeaseRequest::encode() const {
    return Writer()
        .number(4, lease_marker)
        .number(1, version)
        .number(1, 0)
        .number(2, source_port)
        .number(4, queue_pair)
        .number(2, target_port)
        .done();
}

std::optional<LeaseReply> LeaseReply::parse(Bytes data) {
    if (data.size() < reply_size || field<std::uint32_t>(data, 0) != lease_marker) {
        return std::nullopt;
    }
    if (field<std::uint8_t>(data, 4) != lease_version) return LeaseReply{Verdict::wrong_version};
    const LeaseReply reply{static_cast<Verdict>(field<std::uint8_t>(data, 5)),
                           field<std::uint16_t>(data, 6), field<std::uint64_t>(data, 8),
                           field<std::uint16_t>(data, 16)};
    if (reply.verdict > Verdict::wrong_version) return std::nullopt;
    if (reply.verdict == Verdict::granted &&
        (reply.max_message < LeaseHeader::size || reply.ticket == 0)) {
        return std::nullopt;
    }
    return reply;
}

Encoded LeaseReply::encode() const {
    return Writer()
        .number(4, lease_marker)
        .number(1, lease_version)
        .number(1, static_cast<std::uint8_t>(verdict))
        .number(2, max_message)
        .number(8, ticket)
        .number(2, buffers)
        .done();
}

}  // namespace rs::ud
