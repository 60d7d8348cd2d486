// rc-bad-peer ADDRESS PORT SERVER_PID FAULT
//
// Dials a native listener through librdmacm, and commits one fault. It succeeds if a bad hello is
// refused, or if the listener's side hangs up on a bad message. The fault "none" must go
// unpunished, and "flood" is 100 bad hellos at once.
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <deque>
#include <optional>

#include "core/rc/wire.hpp"
#include "tests/support/net.hpp"
#include "tests/support/pattern.hpp"
#include "tests/support/process.hpp"

namespace {

using namespace rs::rc;
using namespace rs::test;

class Peer {
public:
    explicit Peer(Address address) : channel_(rdma_create_event_channel()) {
        expect(channel_ != nullptr, "an event channel");
        must(rdma_create_id(channel_, &id_, nullptr, RDMA_PS_TCP), "rdma_create_id");
        must(rdma_resolve_addr(id_, nullptr, address.get(), patience_ms), "rdma_resolve_addr");
        expect(next_event() == RDMA_CM_EVENT_ADDR_RESOLVED, "an address");
        must(rdma_resolve_route(id_, patience_ms), "rdma_resolve_route");
        expect(next_event() == RDMA_CM_EVENT_ROUTE_RESOLVED, "a route");

        ibv_qp_init_attr attributes{};
        attributes.qp_type = IBV_QPT_RC;
        attributes.cap = {depth, depth, 1, 1, sizeof(Slot)};
        attributes.sq_sig_all = 1;
        must(rdma_create_qp(id_, nullptr, &attributes), "rdma_create_qp");
        region_ = rdma_reg_write(id_, memory_, sizeof memory_);
        expect(region_ != nullptr, "a memory region");
        for (unsigned i = 0; i < depth; ++i) {
            must(rdma_post_recv(id_, nullptr, memory_ + 64, 4, region_), "rdma_post_recv");
        }
    }

    [[nodiscard]] Hello hello() const {
        Hello hello;
        hello.credits = depth / 2;
        hello.table = {reinterpret_cast<std::uintptr_t>(memory_), region_->rkey, 2};
        hello.buffer = {hello.table.address + 128, region_->rkey, 128};
        return hello;
    }

    std::optional<Hello> connect(const HelloBytes& bytes) {
        request(bytes);
        return answer();
    }

    void request(const HelloBytes& bytes) {
        rdma_conn_param parameters{};
        parameters.private_data = bytes.bytes.data();
        parameters.private_data_len = bytes.length;
        parameters.retry_count = parameters.rnr_retry_count = 7;
        must(rdma_connect(id_, &parameters), "rdma_connect");
    }

    // The listener's hello, unless it refuses.
    std::optional<Hello> answer() {
        const int event = next_event();
        expect(event == RDMA_CM_EVENT_REJECTED || reply_, "an answer");
        return reply_;
    }

    // Returns whether it completed without an error.
    bool send(Message message, const Slot& target = {}, const Slot& payload = {}) {
        ibv_sge piece{reinterpret_cast<std::uintptr_t>(&payload), target.length, 0};
        ibv_send_wr request{};
        request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
        request.send_flags = IBV_SEND_INLINE;
        request.sg_list = &piece;
        request.num_sge = target.length != 0 ? 1 : 0;
        request.imm_data = htonl(message.word());
        request.wr.rdma = {target.address, target.key};
        ibv_send_wr* refused = nullptr;
        ibv_wc completion{};
        return ibv_post_send(id_->qp, &request, &refused) == 0 &&
               rdma_get_send_comp(id_, &completion) == 1 && completion.status == IBV_WC_SUCCESS;
    }

    // Its type, or -1.
    int next_event(int wait_ms = patience_ms) {
        pollfd entry{channel_->fd, POLLIN, 0};
        if (poll(&entry, 1, wait_ms) != 1) return -1;
        rdma_cm_event* event = nullptr;
        must(rdma_get_cm_event(channel_, &event), "rdma_get_cm_event");
        const int type = event->event;
        if (type == RDMA_CM_EVENT_ESTABLISHED) {
            const rdma_conn_param& conn = event->param.conn;
            reply_ = decode_hello(
                {static_cast<const std::byte*>(conn.private_data), conn.private_data_len}, false);
        }
        rdma_ack_cm_event(event);
        return type;
    }

private:
    static constexpr unsigned depth = 64;

    rdma_event_channel* channel_;
    rdma_cm_id* id_ = nullptr;
    ibv_mr* region_ = nullptr;
    std::optional<Hello> reply_;
    alignas(8) std::byte memory_[256]{};
};

HelloBytes spoil(Hello hello, const std::string& fault) {
    if (fault == "hello-credits") hello.credits = 0;
    if (fault == "hello-slots") hello.table.length = 1;
    if (fault == "hello-buffer") hello.buffer.length = 0;
    if (fault == "lying-key") hello.table.key ^= 0x55;
    HelloBytes bytes = encode(hello, false);
    if (fault == "hello-version") bytes.bytes[0] = std::byte{2};
    return bytes;
}

void misbehave(Peer& peer, const Hello& server, pid_t server_pid, const std::string& fault) {
    if (fault == "count") {
        peer.send(Message(Type::data, server.buffer.length + 1));
    } else if (fault == "limit") {
        peer.send(Message(Type::credit, peer.hello().credits + 1000));
    } else if (fault == "slot") {
        peer.send(Message(Type::credit, peer.hello().credits),
                  {server.table.address + sizeof(Slot), server.table.key, sizeof(Slot)},
                  {UINT64_MAX, 1, 2});
    } else if (fault == "reach") {
        const Slot beyond{server.buffer.address + 2 * std::uint64_t{server.buffer.length},
                          server.buffer.key, 1};
        expect(!peer.send(Message(Type::ignored, 0), beyond), "a key that stops at the window");
    } else if (fault == "overrun") {
        // Running, it would return each credit before the next was used.
        must(kill(server_pid, SIGSTOP), "kill");
        expect(eventually([&] { return is_in_state(server_pid, 'T'); }), "a stop");
        for (unsigned i = 0; i <= server.credits; ++i) {
            Slot payload;
            payload.address = 0x0101010101010101ULL * static_cast<std::uint8_t>(pattern(i, 1)[0]);
            peer.send(Message(Type::data, 1), {server.buffer.address + i, server.buffer.key, 1},
                      payload);
        }
        must(kill(server_pid, SIGCONT), "kill");
    } else {
        expect(fault == "none" || fault == "lying-key", "a known fault");
    }
}

void flood(const Address& address) {
    std::deque<Peer> peers;
    while (peers.size() < 100) peers.emplace_back(address);
    for (Peer& peer : peers) peer.request(spoil(peer.hello(), "hello-credits"));
    for (Peer& peer : peers) expect(!peer.answer(), "a refusal of each");
}

}  // namespace

int main(int argc, char** argv) try {
    expect(argc == 5, "ADDRESS PORT SERVER_PID FAULT");
    const std::string fault = argv[4];
    const Address address(argv[1], std::stoi(argv[2]));
    if (fault == "flood") {
        flood(address);
        return 0;
    }
    Peer peer(address);
    const std::optional<Hello> server = peer.connect(spoil(peer.hello(), fault));
    expect(server.has_value() != fault.starts_with("hello-"), "a refusal of bad hellos only");
    if (!server) return 0;
    if (fault == "other-key") {
        Peer thief(address);
        expect(thief.connect(encode(thief.hello(), false)).has_value(), "a second connection");
        const Slot target{server->buffer.address, server->buffer.key, 1};
        expect(peer.send(Message(Type::ignored, 0), target), "a key that works for its owner");
        expect(!thief.send(Message(Type::ignored, 0), target), "a key that works for no other");
        return 0;
    }
    misbehave(peer, *server, std::stoi(argv[3]), fault);
    const bool hung_up =
        peer.next_event(fault == "none" ? 1000 : patience_ms) == RDMA_CM_EVENT_DISCONNECTED;
    expect(hung_up != (fault == "none"), "a hang-up on faults only");
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "rc-bad-peer: %s\n", error.what());
    return 1;
}
