// What a card does with posted work.
#include <algorithm>
#include <cstring>
#include <span>

#include "tests/double/world.hpp"

namespace rs::test_double {
namespace {

constexpr std::uint8_t unlimited_retries = 7;

// A small write lands in ascending order, word by word, and its target may be read meanwhile.
void place(std::byte* target, std::span<const std::byte> data) {
    if (data.size() > 64 || (reinterpret_cast<std::uintptr_t>(target) | data.size()) % 4 != 0) {
        std::memcpy(target, data.data(), data.size());
        return;
    }
    for (std::size_t at = 0; at < data.size(); at += 4) {
        std::uint32_t word = 0;
        std::memcpy(&word, &data[at], sizeof word);
        __atomic_store_n(reinterpret_cast<std::uint32_t*>(target + at), word, __ATOMIC_RELEASE);
    }
}

// A failed completion defines only wr_id, status and qp_num, so the rest is made misleading.
ibv_wc blank_completion(const Qp& qp, std::uint64_t id, ibv_wc_status status) {
    ibv_wc wc{};
    if (status != IBV_WC_SUCCESS) {
        wc.opcode = world().below(2) == 0 ? IBV_WC_SEND : IBV_WC_RECV;
        wc.byte_len = wc.imm_data = wc.wc_flags = ~0U;
    }
    wc.wr_id = id;
    wc.status = status;
    wc.qp_num = qp.qp_num;
    return wc;
}

bool is_write(const Send& send) {
    return send.request.opcode == IBV_WR_RDMA_WRITE ||
           send.request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

void finish_send(Qp& qp, ibv_wc_status status) {
    const Send& send = qp.sends.front();
    const bool signalled = qp.signal_all || (send.request.send_flags & IBV_SEND_SIGNALED) != 0;
    if (status == IBV_WC_RETRY_EXC_ERR) complete_arrivals(qp);
    if (status != IBV_WC_SUCCESS || (signalled && !qp.deaf)) {
        ibv_wc wc = blank_completion(qp, send.request.wr_id, status);
        if (status == IBV_WC_SUCCESS) wc.opcode = is_write(send) ? IBV_WC_RDMA_WRITE : IBV_WC_SEND;
        qp.late_sends.push_back({wc, true, false, send.sequence});
    }
    qp.sends.pop_front();
    if (status != IBV_WC_SUCCESS) break_qp(qp);
}

ibv_wc& finish_receive(Qp& qp, ibv_wc_status status) {
    qp.late_receives.push_back({blank_completion(qp, qp.receives.front().id, status)});
    qp.receives.pop_front();
    if (status != IBV_WC_SUCCESS) break_qp(qp);
    return qp.late_receives.back().wc;
}

// The card reads the buffers only now.
bool gather(const Qp& qp, const Send& send, Data& data) {
    if ((send.request.send_flags & IBV_SEND_INLINE) != 0) {
        data = send.as_posted;
        return true;
    }
    for (const ibv_sge& piece : send.pieces) {
        const std::byte* source = translate(qp.pd, piece, 0, false);
        if (source == nullptr) {
            world().violate("a send buffer was deregistered before the card had read it");
            return false;
        }
        data.insert(data.end(), source, source + piece.length);
    }
    if (data != send.as_posted)
        world().violate("a send buffer changed before the card had read it");
    return true;
}

ibv_wc_status scatter(const Qp& qp, const Data& data) {
    std::size_t done = 0;
    for (const ibv_sge& piece : qp.receives.front().pieces) {
        std::byte* target = translate(qp.pd, piece, IBV_ACCESS_LOCAL_WRITE, false);
        if (target == nullptr) {
            world().violate("a receive buffer is not registered for local writes");
            return IBV_WC_LOC_PROT_ERR;
        }
        const std::size_t size = std::min<std::size_t>(piece.length, data.size() - done);
        std::copy_n(data.data() + done, size, target);
        done += size;
    }
    return done == data.size() ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR;
}

ibv_wc& complete_receive(Qp& target, const Send& send, std::size_t size) {
    ibv_wc& wc = finish_receive(target, IBV_WC_SUCCESS);
    wc.opcode = is_write(send) ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    wc.byte_len = static_cast<std::uint32_t>(size);
    if (send.request.opcode != IBV_WR_SEND) {
        wc.wc_flags = IBV_WC_WITH_IMM;
        wc.imm_data = send.request.imm_data;
    }
    target.late_receives.back().solicited = (send.request.send_flags & IBV_SEND_SOLICITED) != 0;
    return wc;
}

// Nothing, if the send has to wait.
std::optional<ibv_wc_status> send_connected(Qp& qp, const Send& send) {
    Qp* peer = find_qp(qp.peer);
    if (peer == nullptr || peer->state == IBV_QPS_ERR || !card_of(qp.context).up() ||
        !card_of(peer->context).up()) {
        return IBV_WC_RETRY_EXC_ERR;
    }
    if (peer->state < IBV_QPS_RTR || qp.must_hear_first || peer->deaf) return std::nullopt;
    const bool needs_receive = send.request.opcode != IBV_WR_RDMA_WRITE;
    if (needs_receive && peer->receives.empty()) {
        if (card_of(qp.context).is(Link::iwarp)) {
            world().violate("a send found no receive on iWARP, which has no RNR retry");
            return IBV_WC_REM_OP_ERR;
        }
        if (qp.rnr_retries == unlimited_retries) return std::nullopt;
        return IBV_WC_RNR_RETRY_EXC_ERR;
    }
    Data data;
    if (!gather(qp, send, data)) return IBV_WC_LOC_PROT_ERR;
    if (card_of(qp.context).is(Link::roce)) {
        const std::size_t room = std::min({world().largest_packet, card_of(qp.context).mtu_bytes(),
                                           card_of(peer->context).mtu_bytes()});
        if (std::min(data.size(), qp.mtu) > room) return IBV_WC_RETRY_EXC_ERR;
        if (qp.mtu != peer->mtu && data.size() > std::min(qp.mtu, peer->mtu)) {
            world().violate("the two queue pairs have different MTUs");
            return IBV_WC_REM_INV_REQ_ERR;
        }
    }
    if (qp.traffic_class != 0) world().counts.marked_bytes += data.size();
    world().counts.bytes_by_level[qp.service_level % 16] += data.size();
    peer->must_hear_first = false;
    if (is_write(send) && (peer->access & IBV_ACCESS_REMOTE_WRITE) == 0) {
        world().violate("a write to a queue pair that does not allow remote writes");
        return IBV_WC_REM_INV_REQ_ERR;
    }
    if (!is_write(send)) {
        if (const ibv_wc_status status = scatter(*peer, data); status != IBV_WC_SUCCESS) {
            finish_receive(*peer, status);
            return IBV_WC_REM_INV_REQ_ERR;
        }
    } else if (!data.empty()) {
        const ibv_sge piece{send.request.wr.rdma.remote_addr,
                            static_cast<std::uint32_t>(data.size()), send.request.wr.rdma.rkey};
        std::byte* target = translate(peer->pd, piece, IBV_ACCESS_REMOTE_WRITE, true);
        if (target == nullptr) {
            world().violate("a write outside what its rkey allows");
            break_qp(*peer);
            return IBV_WC_REM_ACCESS_ERR;
        }
        place(target, data);
    }
    if (needs_receive) complete_receive(*peer, send, data.size());
    world().counts.bytes += data.size();
    return IBV_WC_SUCCESS;
}

bool reaches(const Card& from, const ibv_ah_attr& path, const Card& to) {
    if (!from.up() || !to.up() || from.spec.link != to.spec.link) return false;
    if (from.is(Link::infiniband)) return path.dlid == to.lid;
    return std::any_of(to.gids.begin(), to.gids.end(), [&path](const ibv_gid_entry& entry) {
        return std::memcmp(&entry.gid, &path.grh.dgid, sizeof entry.gid) == 0;
    });
}

ibv_wc_status send_datagram(Qp& qp, const Send& send) {
    Counts& counts = world().counts;
    const Card& card = card_of(qp.context);
    const ibv_ah_attr& path = static_cast<const Ah*>(send.request.wr.ud.ah)->attributes;
    Data data;
    if (!gather(qp, send, data)) return IBV_WC_LOC_PROT_ERR;
    Qp* peer = find_qp(send.request.wr.ud.remote_qpn);
    if (peer == nullptr || peer->qp_type != IBV_QPT_UD || peer->state < IBV_QPS_RTR ||
        peer->state == IBV_QPS_ERR || send.request.wr.ud.remote_qkey != peer->qkey ||
        peer->receives.empty() || !reaches(card, path, card_of(peer->context)) ||
        data.size() > std::min(world().largest_packet, card_of(peer->context).mtu_bytes())) {
        ++counts.datagrams_dropped;
        return IBV_WC_SUCCESS;
    }
    counts.bytes += data.size();
    if (path.grh.traffic_class != 0) counts.marked_bytes += data.size();
    counts.bytes_by_level[path.sl % 16] += data.size();
    data.insert(data.begin(), grh_size, std::byte{0xee});  // undefined without a GRH
    if (path.is_global != 0) {
        ibv_grh grh{};
        grh.hop_limit = path.grh.hop_limit;
        grh.sgid = card.gids[path.grh.sgid_index].gid;
        grh.dgid = path.grh.dgid;
        std::memcpy(data.data(), &grh, grh_size);
    }
    if (const ibv_wc_status status = scatter(*peer, data); status != IBV_WC_SUCCESS) {
        finish_receive(*peer, status);
        return IBV_WC_SUCCESS;
    }
    ibv_wc& wc = complete_receive(*peer, send, data.size());
    wc.src_qp = qp.qp_num;
    wc.slid = card.is(Link::infiniband) ? card.lid : 0;
    if (path.is_global != 0) wc.wc_flags |= IBV_WC_GRH;
    ++counts.datagrams;
    return IBV_WC_SUCCESS;
}

bool work(Qp& qp) {
    if (qp.state == IBV_QPS_ERR && !qp.receives.empty()) {
        finish_receive(qp, IBV_WC_WR_FLUSH_ERR);
        return true;
    }
    if (qp.sends.empty()) return false;
    std::optional<ibv_wc_status> status = IBV_WC_WR_FLUSH_ERR;
    if (qp.state != IBV_QPS_ERR) {
        status = qp.qp_type == IBV_QPT_UD ? send_datagram(qp, qp.sends.front())
                                          : send_connected(qp, qp.sends.front());
    }
    if (status) finish_send(qp, *status);
    return status.has_value();
}

bool publish_one(std::deque<Completion>& late, ibv_cq* cq) {
    if (late.empty()) return false;
    publish(*static_cast<Cq*>(cq), late.front());
    late.pop_front();
    return true;
}

}  // namespace

std::byte* translate(const ibv_pd* pd, const ibv_sge& piece, unsigned access, bool remote) {
    const Mr* mr = world().mrs.find_if(
        [&](const Mr& entry) { return (remote ? entry.rkey : entry.lkey) == piece.lkey; });
    if (mr == nullptr || mr->pd != pd || (mr->access & access) != access) return nullptr;
    const std::uint64_t offset = piece.addr - reinterpret_cast<std::uintptr_t>(mr->addr);
    if (offset > mr->length || piece.length > mr->length - offset) return nullptr;
    return static_cast<std::byte*>(mr->addr) + offset;
}

void complete_arrivals(Qp& qp) {
    while (publish_one(qp.late_receives, qp.recv_cq)) continue;
}

void break_qp(Qp& qp) {
    if (std::exchange(qp.state, IBV_QPS_ERR) == IBV_QPS_ERR) return;
    on_connection_broken(qp);
    wake_cards();
}

bool step(Qp& qp) {
    // An unplugged card completes nothing more: only the CM and the async event tell.
    if (card_of(qp.context).removed) return false;
    // The two queues keep no order between them, and a send completes well after it has arrived.
    const std::size_t choice = world().below(8);
    if (choice < 3 && publish_one(qp.late_receives, qp.recv_cq)) return true;
    if (choice == 3 && publish_one(qp.late_sends, qp.send_cq)) return true;
    return work(qp) || publish_one(qp.late_receives, qp.recv_cq) ||
           publish_one(qp.late_sends, qp.send_cq);
}

}  // namespace rs::test_double
