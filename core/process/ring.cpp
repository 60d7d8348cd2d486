#include "core/process/ring.hpp"

#include <sys/epoll.h>

#include "core/guest/mapping.hpp"
#include "core/process/epoll.hpp"
#include "core/process/lifecycle.hpp"
#include "core/process/passing.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"

namespace rs::process {
namespace {

// Linux's numbers, which the headers of an older one lack.
constexpr unsigned setup_no_array = 1U << 16;  // IORING_SETUP_NO_SQARRAY
// Those that leave the submission queue as we read it: not SQPOLL, SQE128, NO_MMAP or a later one.
constexpr unsigned plain_setup_flags = 0b11'1011'1111'1101 | setup_no_array;
constexpr unsigned enter_registered_ring = 1U << 4;

enum Operation : std::uint8_t {
    op_sendmsg = 9,
    op_close = 19,
    op_files_update = 20,
    op_epoll_ctl = 29,
    op_splice = 30,
    op_tee = 33,
    op_msg_ring = 40,
    op_sendmsg_zero_copy = 48,
    op_last_known = 57,  // IORING_OP_LISTEN
};

// Our own view of the submission queue. It keeps the ring alive, so it goes with the descriptor.
class Ring final : public Description {
public:
    Ring(int fd, const io_uring_params& parameters)
        : Description(Kind::ring, fd),
          offsets_(parameters.sq_off),
          size_(parameters.sq_entries),
          has_array_((parameters.flags & setup_no_array) == 0),
          queue_(guest::Mapping::of_device(
              fd, IORING_OFF_SQ_RING,
              std::max<std::size_t>(has_array_ ? offsets_.array + size_ * sizeof(unsigned) : 0,
                                    std::max(offsets_.head, offsets_.tail) + sizeof(unsigned)))),
          requests_(guest::Mapping::of_device(fd, IORING_OFF_SQES, size_ * sizeof(io_uring_sqe))) {}

    [[nodiscard]] bool is_mapped() const { return queue_ && requests_; }

    // Calls visit(request) for the first `limit` that the kernel has yet to take.
    template <typename Visit>
    void for_each_waiting(unsigned limit, Visit visit) {
        const unsigned head = word(offsets_.head);
        const unsigned count = std::min({limit, word(offsets_.tail) - head, size_});
        for (unsigned i = 0; i < count; ++i) {
            const unsigned place = (head + i) & (size_ - 1);
            const unsigned index = has_array_ ? word(offsets_.array + place * sizeof place) : place;
            if (index < size_) visit(reinterpret_cast<io_uring_sqe*>(requests_.data())[index]);
        }
    }

    // Whoever else gets the ring can name only its own descriptors in it.
    bool leave(status::Reason /*reason*/) override { return true; }
    void switch_descriptor(int other) override { set_fd(other); }
    void close() override {}

private:
    // The mappings are not inherited.
    void forget_parent() override {
        queue_.abandon();
        requests_.abandon();
    }
    [[nodiscard]] unsigned word(std::size_t offset) const {
        return __atomic_load_n(reinterpret_cast<const unsigned*>(queue_.data() + offset),
                               __ATOMIC_ACQUIRE);
    }

    io_sqring_offsets offsets_;
    unsigned size_;
    bool has_array_;
    guest::Mapping queue_;
    guest::Mapping requests_;
};

// Makes the request's epoll_ctl ourselves, since a lane's registration is not in the kernel's set,
// and leaves in its place one with the same result. `scratch` must outlive the submission.
void control_epoll(io_uring_sqe& request, guest::Fd& scratch) {
    const int set = request.fd;
    const auto member = static_cast<int>(request.off);
    const auto operation = static_cast<int>(request.len);
    auto* event = reinterpret_cast<epoll_event*>(request.addr);
    const int result = epoll_control(set, operation, member, event, [&] {
        return sys::call(SYS_epoll_ctl, set, operation, member, event);
    });
    if (result == 0) {
        const std::uint64_t user_data = request.user_data;
        request = {};
        request.opcode = IORING_OP_NOP;
        request.user_data = user_data;
    }
    // Any other error the kernel finds too. This one it finds only in a set that has the member.
    if (result != -EEXIST) return;
    if (!scratch) scratch.open([] { return sys::call(SYS_epoll_create1, EPOLL_CLOEXEC); });
    epoll_event nothing{};
    const long added = sys::call(SYS_epoll_ctl, scratch.get(), EPOLL_CTL_ADD, member, &nothing);
    if (added == 0 || added == -EEXIST) {
        request.fd = scratch.get();
    } else {
        let_go(member, status::Reason::async_io);
    }
}

// `in_order` is false if the request has to wait for others, or has any other flag.
void review_request(io_uring_sqe& request, bool in_order, guest::Fd& scratch) {
    constexpr status::Reason reason = status::Reason::async_io;
    switch (request.opcode) {
        case op_epoll_ctl:
            if (!is_ours(static_cast<int>(request.off))) return;
            if (in_order) return control_epoll(request, scratch);
            // We could no longer tell what the set holds.
            let_go(request.fd, reason);
            let_go(static_cast<int>(request.off), reason);
            return;
        case op_sendmsg:
        case op_sendmsg_zero_copy:
            if (const auto* message = reinterpret_cast<const msghdr*>(request.addr);
                message != nullptr && message->msg_control != nullptr) {
                let_go_of_rights(*message);
            }
            break;
        case op_splice:
        case op_tee:
            let_go(static_cast<int>(request.splice_fd_in), reason);
            break;
        case op_files_update:
        case op_msg_ring:
            return give_up_on_rings();
        case IORING_OP_NOP:
            return;
        default:
            if (request.opcode > op_last_known) return give_up_on_rings();
    }
    if ((request.flags & IOSQE_FIXED_FILE) != 0) return;
    let_go(request.fd, reason);
    if (request.opcode == op_close) uninstall(request.fd);
}

}  // namespace

void give_up_on_rings() {
    static constinit std::atomic<bool> done{false};
    if (done) return;
    let_go_of_everything(status::Reason::async_io);
    done = !guest::in_vfork_child();
}

bool is_plain_ring(unsigned flags) {
    return (flags & ~plain_setup_flags) == 0;
}

void review_library_request(io_uring_sqe& request) {
    guest::Fd unused;
    if (!is_filtered()) review_request(request, false, unused);
}

void ring_created(int fd, const io_uring_params& parameters) {
    if (is_filtered() || guest::in_vfork_child()) return;
    base::Ref<Ring> ring;
    if (is_plain_ring(parameters.flags)) ring = base::make_ref<Ring>(fd, parameters);
    if (!ring || !ring->is_mapped() || !install(fd, ring)) give_up_on_rings();
}

long enter_ring(int fd, unsigned to_submit, unsigned flags, Attempt direct) {
    guest::Fd scratch;
    if (to_submit == 0 || is_filtered()) return direct();
    const auto ring = (flags & enter_registered_ring) == 0
                          ? find_as<Ring>(fd, Description::Kind::ring)
                          : base::Ref<Ring>();
    if (ring && ring->is_mapped()) {
        bool follows_link = false;
        ring->for_each_waiting(to_submit, [&](io_uring_sqe& request) {
            const bool in_order = !follows_link && request.flags == 0;
            follows_link = (request.flags & (IOSQE_IO_LINK | IOSQE_IO_HARDLINK)) != 0;
            review_request(request, in_order, scratch);
        });
    } else {
        give_up_on_rings();
    }
    return direct();
}

void before_ring_registration(unsigned operation) {
    // Any but these might give the ring a descriptor, or another queue.
    if (operation != IORING_REGISTER_BUFFERS && operation != IORING_UNREGISTER_BUFFERS &&
        operation != IORING_REGISTER_EVENTFD && operation != IORING_UNREGISTER_EVENTFD &&
        operation != IORING_REGISTER_PROBE) {
        give_up_on_rings();
    }
}

}  // namespace rs::process
