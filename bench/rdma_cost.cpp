// rdma-cost [SECONDS]: the processor time that the library adds to a 64-byte RDMA message.
//
// Native sockets connect on the verbs double, whose data path is then replaced by one that only
// copies the bytes and queues a completion. Each thread drives both ends of its own connection.
#include <arpa/inet.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <thread>

#include "core/native/create.hpp"
#include "tests/double/world.hpp"

namespace {

using namespace rs;

constexpr std::size_t message_size = 64;
constexpr config::Policy policy{.require = true, .promote_after = {}};

void require(bool condition, const char* what) {
    if (condition) return;
    std::fprintf(stderr, "rdma-cost: %s\n", what);
    _exit(1);
}

// One writer and one reader at a time, each under its own queue pair's lock.
class Completions {
public:
    void push(std::uint64_t id, ibv_wc_opcode opcode, std::uint32_t immediate) {
        const unsigned end = end_.load(std::memory_order_relaxed);
        ibv_wc& entry = entries_[end % entries_.size()];
        entry.wr_id = id;
        entry.opcode = opcode;
        entry.imm_data = immediate;
        end_.store(end + 1, std::memory_order_release);
    }
    int pop(int limit, ibv_wc* out) {
        int count = 0;
        for (; count < limit && first_ != end_.load(std::memory_order_acquire); ++count)
            out[count] = entries_[first_++ % entries_.size()];
        return count;
    }

private:
    std::array<ibv_wc, 1024> entries_{};
    std::atomic<unsigned> end_{0};
    unsigned first_ = 0;
};

struct alignas(128) FreeQueuePair {
    Completions sent;
    Completions received;
    std::uint64_t receive_id = 0;  // the library gives all of them the same
    FreeQueuePair* peer = nullptr;
};

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** /*refused*/) {
    auto& self = *static_cast<FreeQueuePair*>(qp->qp_context);
    for (; request != nullptr; request = request->next) {
        if (request->num_sge != 0) {
            std::memcpy(reinterpret_cast<void*>(request->wr.rdma.remote_addr),
                        reinterpret_cast<void*>(request->sg_list->addr), request->sg_list->length);
        }
        if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
            self.peer->received.push(self.peer->receive_id, IBV_WC_RECV_RDMA_WITH_IMM,
                                     request->imm_data);
        if ((request->send_flags & IBV_SEND_SIGNALED) != 0)
            self.sent.push(request->wr_id, IBV_WC_RDMA_WRITE, 0);
    }
    return 0;
}

int poll_cq(ibv_cq* cq, int limit, ibv_wc* out) {
    auto& self = *static_cast<FreeQueuePair*>(cq->cq_context);
    const int count = self.received.pop(limit, out);
    return count + self.sent.pop(limit - count, out + count);
}

// Call once the connections are quiet.
void make_the_double_free(std::deque<FreeQueuePair>& all) {
    const test_double::Call call("make_the_double_free");
    const test_double::World& world = test_double::world();
    for (const auto& qp : world.qps) {
        qp->qp_context = qp->send_cq->cq_context = &all.emplace_back();
        all.back().receive_id = qp->receives.front().id;
    }
    for (const auto& qp : world.qps) {
        static_cast<FreeQueuePair*>(qp->qp_context)->peer =
            static_cast<FreeQueuePair*>(test_double::find_qp(qp->peer)->qp_context);
        ibv_context_ops& operations = qp->context->ops;
        operations.post_send = post_send;
        operations.poll_cq = poll_cq;
        operations.post_recv = [](ibv_qp*, ibv_recv_wr*, ibv_recv_wr**) { return 0; };
        operations.req_notify_cq = [](ibv_cq*, int) { return 0; };
    }
}

struct Connection {
    base::Ref<Socket> client;
    base::Ref<Socket> server;
};

Connection connect_pair() {
    const auto make = [] {
        base::Ref<Socket> made = native::create(socket(AF_INET, SOCK_STREAM, 0), AF_INET, policy);
        made->use();
        return made;
    };
    const base::Ref<Socket> listener = make();
    const base::Ref<Socket> client = make();
    require(listener->listen(listener->fd(), 1) == 0, "cannot listen");
    const std::uint16_t port = base::Address::local_of(listener->fd()).port();
    const sockaddr_in name{AF_INET, htons(port), {inet_addr("192.0.2.3")}, {}};
    require(
        client->connect(client->fd(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0,
        "cannot connect");
    return {client, listener->accept(listener->fd(), nullptr, nullptr, 0).socket};
}

void pass(Socket& from, Socket& to) {
    char bytes[message_size]{};
    iovec piece{bytes, sizeof bytes};
    msghdr message{nullptr, 0, &piece, 1, nullptr, 0, 0};
    require(from.send(message, 0) == message_size && to.receive(message, 0) == message_size,
            "a message did not pass");
}

// What a program would do on verbs: copy in, post, poll, copy out, post a receive.
void pass_bare(ibv_qp& from, ibv_qp& to) {
    char bytes[message_size]{};
    char source[message_size];
    char target[message_size];
    std::memcpy(source, bytes, sizeof bytes);
    ibv_sge piece{reinterpret_cast<std::uintptr_t>(source), message_size, 0};
    ibv_send_wr request{};
    request.sg_list = &piece;
    request.num_sge = 1;
    request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request.wr.rdma.remote_addr = reinterpret_cast<std::uintptr_t>(target);
    ibv_wc completion;
    require(ibv_post_send(&from, &request, nullptr) == 0 &&
                ibv_poll_cq(to.recv_cq, 1, &completion) == 1,
            "a bare message did not pass");
    std::memcpy(bytes, target, sizeof bytes);
    asm volatile("" : : "r"(bytes) : "memory");
    ibv_recv_wr receive{};
    ibv_post_recv(&to, &receive, nullptr);
}

// A new thread would stay on its parent's for much of a lap.
void pin_to_nth_processor(unsigned nth) {
    cpu_set_t set;
    sched_getaffinity(0, sizeof set, &set);
    for (unsigned cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &set) && seen++ != nth) CPU_CLR(cpu, &set);
    }
    sched_setaffinity(0, sizeof set, &set);
}

// Messages a second, in the best of many short laps: other programs can only slow one down.
template <typename RoundTrip>
double rate(unsigned threads, double seconds, RoundTrip round_trip) {
    std::array<double, 100> laps{};
    const std::chrono::duration<double> lap_time(seconds / laps.size());
    for (double& lap : laps) {
        std::atomic<std::uint64_t> messages{0};
        std::vector<std::jthread> running;
        const base::Time start = base::now();
        const auto end = start + lap_time;
        for (unsigned index = 0; index < threads; ++index) {
            running.emplace_back([&, index] {
                pin_to_nth_processor(index);
                for (; base::now() < end; messages += 2000) {
                    for (int i = 0; i < 1000; ++i) round_trip(index);
                }
            });
        }
        running.clear();
        lap = static_cast<double>(messages) /
              std::chrono::duration<double>(base::now() - start).count();
    }
    return std::ranges::max(laps);
}

}  // namespace

int main(int argc, char** argv) {
    const double seconds = argc > 1 ? std::strtod(argv[1], nullptr) : 2;
    test_double::Fabric fabric(0);
    for (const char* address : {"192.0.2.2", "192.0.2.3"})
        fabric.add_card({.addresses = {address}, .max_inline = 220});
    const std::array<Connection, 2> connections = {connect_pair(), connect_pair()};
    std::this_thread::sleep_for(std::chrono::seconds(3));  // the links' upkeep ends
    std::deque<FreeQueuePair> free_queue_pairs;
    make_the_double_free(free_queue_pairs);

    std::array<ibv_qp, 4> bare{};
    std::array<ibv_cq, 4> queues{};
    for (std::size_t i = 0; i < bare.size(); ++i) {
        bare[i].context = queues[i].context = test_double::world().qps[0].context;
        bare[i].qp_context = queues[i].cq_context = &free_queue_pairs.emplace_back();
        bare[i].recv_cq = &queues[i];
    }
    for (std::size_t i = 0; i < bare.size(); ++i)
        static_cast<FreeQueuePair*>(bare[i].qp_context)->peer =
            static_cast<FreeQueuePair*>(bare[i ^ 1].qp_context);

    const auto ours = [&connections](unsigned index) {
        pass(*connections[index].client, *connections[index].server);
        pass(*connections[index].server, *connections[index].client);
    };
    const auto verbs = [&bare](std::size_t index) {
        pass_bare(bare[2 * index], bare[2 * index + 1]);
        pass_bare(bare[2 * index + 1], bare[2 * index]);
    };
    const auto report = [seconds](const char* name, auto round_trip) {
        const double one = rate(1, seconds, round_trip);
        std::printf("%s: %.0f ns for a send and a receive; two threads reach %.2f times one\n",
                    name, 1e9 / one, rate(2, seconds, round_trip) / one);
    };
    report("bare verbs", verbs);
    report("a socket", ours);
    std::fflush(stdout);
    _exit(0);
}
