// The double itself: a rule that it never enforced would prove nothing about the library.
#include <cstring>

#include "tests/double/calls.hpp"
#include "tests/double/cases/rig.hpp"

namespace rs::test_double {
namespace {

// An RC queue pair that is connected to itself, with two entries in each queue.
class Loop {
public:
    explicit Loop(Link link) : rig(link, 0) {
        rdma_event_channel* events = rdma::create_event_channel();
        rdma_cm_id* id = nullptr;
        rdma::create_id(events, &id, nullptr, RDMA_PS_TCP);
        rdma::bind_addr(id, const_cast<sockaddr*>(address(host_a).get()));
        context = ibv::open_device(id->verbs->device);
        rdma::destroy_id(id);
        rdma::destroy_event_channel(events);

        pd = ibv::alloc_pd(context);
        mr = ibv::reg_mr(pd, buffer, 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        cq = ibv::create_cq(context, 1, nullptr, nullptr, 0);
        ibv_qp_init_attr wanted{nullptr, cq, cq, nullptr, {2, 2, 1, 1, 0}, IBV_QPT_RC, 0};
        qp = ibv::create_qp(pd, &wanted);
        ibv_qp_attr attributes{};
        attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
        attributes.dest_qp_num = qp->qp_num;
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            attributes.qp_state = state;
            ibv::modify_qp(qp, &attributes, state == IBV_QPS_INIT ? ~0 : ~IBV_QP_PORT);
        }
        REQUIRE(rig.violations() == "");
    }
    Loop(const Loop&) = delete;
    Loop& operator=(const Loop&) = delete;
    ~Loop() {
        ibv::destroy_qp(qp);
        ibv::destroy_cq(cq);
        ibv::dereg_mr(mr);
        ibv::dealloc_pd(pd);
        ibv::close_device(context);
    }

    // The source is the buffer's first four bytes.
    int post(ibv_wr_opcode opcode, unsigned flags = 0, std::size_t offset = 4) {
        const auto base = reinterpret_cast<std::uintptr_t>(buffer);
        ibv_sge piece{base, 4, lkey};
        ibv_send_wr request{};
        request.sg_list = &piece;
        request.num_sge = 1;
        request.opcode = opcode;
        request.send_flags = flags;
        request.wr.rdma = {base + offset, mr->rkey};
        if (lkey == 0) piece.lkey = mr->lkey;
        ibv_send_wr* refused = nullptr;
        return ibv_post_send(qp, &request, &refused);
    }
    bool reports(const char* words) const {
        return eventually([&] { return rig.violations().find(words) != std::string::npos; });
    }

    Rig rig;
    char buffer[16]{};
    std::uint32_t lkey = 0;
    ibv_context* context;
    ibv_pd* pd;
    ibv_mr* mr;
    ibv_cq* cq;
    ibv_qp* qp;
};

}  // namespace

TEST_CASE("the double reports what a card would not forgive", "[double]") {
    Loop loop(Link::iwarp);
    SECTION("a buffer that is reused early") {
        loop.rig.pause(true);
        loop.post(IBV_WR_RDMA_WRITE);
        loop.buffer[0] = 'x';
        loop.rig.pause(false);
        CHECK(loop.reports("changed before the card had read it"));
    }
    SECTION("unsignalled sends that fill the queue") {
        CHECK((loop.post(IBV_WR_RDMA_WRITE) == 0 && loop.post(IBV_WR_RDMA_WRITE) == 0));
        REQUIRE(eventually([&] { return loop.rig.counts().bytes == 8; }));
        CHECK(loop.post(IBV_WR_RDMA_WRITE) == ENOMEM);
        CHECK(loop.reports("send queue is full"));
    }
    SECTION("a completion queue that overruns") {
        loop.post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
        loop.post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
        CHECK(loop.reports("overran"));
    }
    SECTION("inline data beyond the limit") {
        CHECK(loop.post(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE) != 0);
        CHECK(loop.reports("more inline data"));
    }
    SECTION("a write one byte past its region") {
        loop.post(IBV_WR_RDMA_WRITE, 0, 5);
        CHECK(loop.reports("outside what its rkey allows"));
    }
    SECTION("an rkey used as an lkey") {
        loop.lkey = loop.mr->rkey;
        CHECK(loop.post(IBV_WR_RDMA_WRITE) != 0);
        CHECK(loop.reports("lkey does not cover"));
    }
    SECTION("a send with no receive, on iWARP") {
        loop.post(IBV_WR_SEND);
        CHECK(loop.reports("no RNR retry"));
    }
    SECTION("an immediate, on iWARP") {
        CHECK(loop.post(IBV_WR_RDMA_WRITE_WITH_IMM) != 0);
        CHECK(loop.reports("lacks this opcode"));
    }
    SECTION("destruction in the wrong order") {
        CHECK((ibv::destroy_cq(loop.cq) == EBUSY && ibv::dealloc_pd(loop.pd) == EBUSY));
        CHECK(loop.reports("a queue pair still uses it"));
        CHECK(loop.rig.live_objects() == "context=1 pd=1 cq=1 qp=1 mr=1");
    }
    SECTION("an object from before a fork") {
        CHECK(in_child([&] { return loop.post(IBV_WR_RDMA_WRITE) != 0 && loop.reports("fork"); }));
    }
}

}  // namespace rs::test_double
