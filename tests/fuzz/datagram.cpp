// Any bytes as each datagram header. What parses must survive being encoded and parsed again.
#include <algorithm>
#include <cstdlib>

#include "core/ud/headers.hpp"

namespace {

void require(bool condition) {
    if (!condition) std::abort();
}

template <typename Header>
void round_trip(rs::ud::Bytes input) {
    const std::optional<Header> header = Header::parse(input);
    if (!header) return;
    const rs::ud::Encoded encoded = header->encode();
    const std::optional<Header> again = Header::parse(encoded.bytes());
    require(encoded.size <= input.size() && again &&
            std::ranges::equal(again->encode().bytes(), encoded.bytes()));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    using namespace rs::ud;
    const Bytes input = std::as_bytes(std::span(data, size));
    round_trip<SourceHeader>(input);
    round_trip<LeaseHeader>(input);
    round_trip<LeaseRequest>(input);
    round_trip<LeaseReply>(input);
    // The sockets cut these sizes off a packet, or subtract them.
    if (const auto header = SourceHeader::parse(input)) require(header->size <= size);
    if (const auto reply = LeaseReply::parse(input)) {
        require(reply->verdict != LeaseReply::Verdict::granted ||
                reply->max_message >= LeaseHeader::size);
    }
    for (const int family : {AF_INET, AF_INET6}) {
        const auto header = UdpHeader::parse(input, family);
        require(!header || (size >= UdpHeader::size_for(family) && header->queue_pair < 1U << 24));
    }
    return 0;
}
