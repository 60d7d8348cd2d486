#include "core/rc/poster.hpp"

#include <arpa/inet.h>

#include <cstring>

namespace rs::rc {
namespace {

constexpr std::uint32_t least_depth = 16;
constexpr std::uint32_t most_depth = 65534;
constexpr std::uint32_t repost_batch = 8;
constexpr std::uint32_t most_inline = 1024;
// Soft-iWARP lends TCP the pages of an unsignalled write of this size, and completes later requests
// while TCP has yet to read them. It copies a signalled one.
constexpr std::size_t least_lent_by_iwarp = 4096;

ibv_sge piece_of(const Buffer& buffer) {
    return {reinterpret_cast<std::uintptr_t>(buffer.data), static_cast<std::uint32_t>(buffer.size),
            buffer.lkey};
}

}  // namespace

int Poster::open(verbs::Device& device, ibv_pd* domain, std::uint8_t port, const Sizes& sizes) {
    iwarp_ = device.is_iwarp();
    ibv_qp_cap wanted{};
    wanted.max_send_wr = std::clamp(sizes.send_queue, least_depth, most_depth);
    wanted.max_recv_wr = std::clamp(sizes.receive_queue, least_depth, most_depth) + spare_receives;
    wanted.max_send_sge = wanted.max_recv_sge = 1;
    wanted.max_inline_data = std::min(sizes.inline_bytes, most_inline);
    if (const int error = queue_pair_.open(device, IBV_QPT_RC, port, wanted, domain)) return error;
    const bool deep_enough =
        capacity().max_send_wr >= least_depth && capacity().max_recv_wr >= spare_receives + 4;
    return deep_enough ? 0 : -EOPNOTSUPP;
}

std::size_t Poster::word_bytes() const {
    return iwarp_ ? 4 * std::size_t{capacity().max_recv_wr + capacity().max_send_wr} : 0;
}

void Poster::set_source(ibv_send_wr& request, ibv_sge& piece, const Buffer& source) const {
    if (source.size == 0) return;
    piece = piece_of(source);
    request.sg_list = &piece;
    request.num_sge = 1;
    if (source.size <= capacity().max_inline_data) request.send_flags = IBV_SEND_INLINE;
}

bool Poster::post(std::span<const Action> actions) {
    ibv_send_wr requests[2 * batch_size];
    ibv_sge pieces[2 * batch_size];
    std::size_t count = 0;
    const auto add = [&](ibv_wr_opcode opcode, const Buffer& source) -> ibv_send_wr& {
        // Clearing all 128 bytes takes a tenth of a small send, and no provider reads the rest.
        ibv_send_wr& request = requests[count];
        std::memset(&request, 0, offsetof(ibv_send_wr, wr) + sizeof request.wr.rdma);
        if (count != 0) requests[count - 1].next = &request;
        request.opcode = opcode;
        set_source(request, pieces[count++], source);
        return request;
    };
    for (const Action& action : actions) {
        const bool immediate = action.message && !iwarp_;
        const bool send = action.message && iwarp_;
        if (!send || action.source.size != 0) {
            ibv_send_wr& write =
                add(immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE, action.source);
            write.wr.rdma.remote_addr = action.address;
            write.wr.rdma.rkey = action.key;
            if (immediate) write.imm_data = htonl(action.message->word());
            if (iwarp_ && action.source.size >= least_lent_by_iwarp) {
                write.wr_id = unwanted_id;
                write.send_flags |= IBV_SEND_SIGNALED;
            }
        }
        if (send) {
            const Buffer source = word(capacity().max_recv_wr + sends_++ % capacity().max_send_wr);
            const std::uint32_t value = action.message->word();
            std::memcpy(source.data, &value, sizeof value);
            add(IBV_WR_SEND, source);
        }
        if (action.signalled) {
            requests[count - 1].wr_id = action.id;
            requests[count - 1].send_flags |= IBV_SEND_SIGNALED;
        }
    }
    counters_.work_requests += count;
    ++counters_.doorbells;
    return queue_pair_.post_send(requests[0]);
}

bool Poster::receives_due() const {
    const std::uint64_t missing = receives_taken_ + capacity().max_recv_wr - receives_posted_;
    return missing >= repost_batch;
}

bool Poster::post_receives() {
    constexpr std::size_t most = 64;
    ibv_recv_wr requests[most];
    ibv_sge pieces[most];
    const std::uint32_t depth = capacity().max_recv_wr;
    while (const std::size_t count = std::min(receives_taken_ + depth - receives_posted_, most)) {
        for (std::size_t i = 0; i < count; ++i, ++receives_posted_) {
            requests[i] = {receive_id, i + 1 < count ? &requests[i + 1] : nullptr, nullptr, 0};
            if (!iwarp_) continue;
            pieces[i] = piece_of(word(receives_posted_ % depth));
            requests[i].sg_list = &pieces[i];
            requests[i].num_sge = 1;
        }
        ++counters_.receive_posts;
        ibv_recv_wr* refused = nullptr;
        if (ibv_post_recv(queue_pair_.get(), requests, &refused) != 0) return false;
    }
    return true;
}

bool Poster::is_message(const ibv_wc& completion) const {
    if (iwarp_) return completion.opcode == IBV_WC_RECV && completion.byte_len == 4;
    return completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
}

Message Poster::take_message(std::uint32_t immediate, bool swap) {
    const std::uint64_t index = receives_taken_++;
    if (!iwarp_) return Message(ntohl(immediate));
    std::uint32_t value = 0;
    std::memcpy(&value, word(index % capacity().max_recv_wr).data, sizeof value);
    return Message(swap ? __builtin_bswap32(value) : value);
}

}  // namespace rs::rc
