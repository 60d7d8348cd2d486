// One socket's UD queue pair for one local address, with its buffers and address handles.
#pragma once

#include <infiniband/sa.h>

#include <atomic>
#include <vector>

#include "core/base/address.hpp"
#include "core/socket/lane.hpp"
#include "core/ud/headers.hpp"
#include "core/verbs/cm.hpp"
#include "core/verbs/memory.hpp"
#include "core/verbs/path.hpp"

namespace rs::ud {

class QueuePair;

// A receive buffer that holds a message. Pass it to QueuePair::recycle() when done.
struct Message : base::ListNode<Message> {
    QueuePair* owner = nullptr;
    Bytes bytes;
    std::uint32_t source_queue_pair = 0;
    bool kept = false;
    // For the socket.
    base::Address source;
    std::uint64_t ticket = 0;
    std::uint32_t sequence = 0;
    std::uint16_t kernel_before = 0;
    base::Time hold_until{};
};
using Messages = base::List<Message, Message>;

// The way to a peer, as the CM found it.
struct Path {
    ibv_sa_path_rec record{};
    std::optional<ibv_ah_attr> attributes;  // the datagram service gives these ready-made
    std::size_t roce_room = SIZE_MAX;
    base::Marking marking;
};

struct Depths {
    static constexpr std::uint32_t most = 4096;

    std::uint32_t send = 0;
    std::uint32_t receive = 0;
    std::uint32_t inline_bytes = 0;
};

// An address handle. It may be dropped anywhere: QueuePair::sweep() destroys it once the device has
// finished with it.
class Route {
public:
    Route() = default;
    Route(Route&& other) noexcept { *this = std::move(other); }
    Route& operator=(Route&& other) noexcept;
    ~Route();

    // False if it is empty, or its queue pair has failed.
    [[nodiscard]] bool usable() const;
    [[nodiscard]] QueuePair& queue_pair() const { return *queue_pair_; }
    [[nodiscard]] std::size_t max_message() const { return max_message_; }
    // Sends `header`, then all of `payload`, which fit max_message(). Returns 0, -EIO, or -EAGAIN,
    // after which notify(POLLOUT) follows. An `urgent` one gets its receiver's attention(), in
    // place of a notify().
    int send(std::uint32_t remote_queue_pair, Bytes header, Cursor payload,
             bool urgent = false) const;

private:
    friend class QueuePair;

    struct Handle : base::ListNode<Handle> {
        verbs::Owner<ibv_ah> handle;
        std::uint64_t last_send = 0;
        std::atomic<bool> dropped{false};
    };

    base::Ref<QueuePair> queue_pair_;
    Handle* handle_ = nullptr;
    std::size_t max_message_ = 0;
};

// The listener gets notify() for arrivals and for room, and attention() when it fails or an urgent
// message has come.
class QueuePair : public base::RefCounted, private verbs::Consumer {
public:
    QueuePair(Listener& listener, const base::Address& local);

    // These four call malloc and may take milliseconds. The first two return 0 or -errno.
    // -EOPNOTSUPP if the device has no UD. It may settle for half of the receive buffers.
    int open(Depths depths);
    int make_route(const Path& path, Route& route);
    void sweep();
    // Must follow open(), even a failed one, and retire(). Collected messages stay readable.
    void close();

    [[nodiscard]] const base::Address& local() const { return local_; }
    [[nodiscard]] std::uint32_t number() const { return number_; }
    [[nodiscard]] std::size_t max_message() const { return mtu_; }
    [[nodiscard]] bool usable() const { return usable_.load(std::memory_order_relaxed); }

    // The rest is called under the socket's lock, and never calls malloc.

    // Appends what has arrived.
    void collect(Messages& messages);
    // For one that may be held for long. False if that would leave too few buffers for the words
    // that would end the wait.
    static bool keep(Message& message);
    [[nodiscard]] std::size_t receive_buffers() const { return slots_.size(); }
    static constexpr std::uint32_t most_reserved = 32;
    static void recycle(Message& message);
    // Asks for the next notify() to come without delay.
    void arm();
    [[nodiscard]] bool writable() const { return !full_.load(std::memory_order_relaxed); }
    // Waits, briefly, until the device has sent everything.
    void flush();
    // Ends its use, so that close() need not hold the socket's lock.
    void retire() { usable_ = false; }

private:
    friend class Route;

    using Handles = base::List<Route::Handle, Route::Handle>;

    // A receive buffer begins with room for a GRH, whether or not one comes.
    static constexpr std::size_t grh_size = 40;
    // Work request ids: a receive's is its slot, a send's is its sequence number with this bit.
    static constexpr std::uint64_t send_bit = 1ULL << 63;

    ~QueuePair() override;

    int open_device();
    int open_buffers(Depths& depths);
    int start();
    int attributes_for(const ibv_sa_path_rec& record, ibv_ah_attr& attributes);
    std::optional<std::uint8_t> find_gid(const ibv_gid& gid);

    [[nodiscard]] std::byte* receive_buffer(std::size_t slot) const {
        return receive_memory_.data() + slot * (grh_size + mtu_);
    }
    // Under the queue pair's lock.
    int send(Route::Handle& handle, std::uint32_t remote, Bytes header, Cursor payload, bool signal,
             bool urgent);
    void post_receives();
    [[nodiscard]] bool is_for_us(const std::byte* header) const;
    void on_completion(const ibv_wc& completion) override;
    void after_completions() override;
    void on_failure() override;

    Listener& listener_;
    base::Address local_;
    verbs::CmId id_;
    base::Ref<verbs::Device> device_;
    verbs::Memory send_memory_;
    verbs::Memory receive_memory_;
    verbs::QueuePair queue_pair_{*this};
    ibv_port_attr port_{};
    std::uint32_t number_ = 0;
    std::size_t mtu_ = 0;
    std::atomic<bool> usable_{false};
    std::atomic<bool> full_{false};

    std::vector<Message> slots_;
    Messages recycled_;  // under the socket's lock
    std::size_t recycled_count_ = 0;
    std::size_t kept_ = 0;

    // Under the queue pair's lock.
    Handles handles_;  // it owns them
    Messages arrived_;
    std::uint32_t edges_ = 0;
    bool urgent_ = false;
    std::uint64_t posted_ = 0;
    std::uint64_t signalled_ = 0;
    std::uint64_t completed_ = 0;
    Route::Handle* last_handle_ = nullptr;
    std::uint32_t last_remote_ = 0;
    base::Time full_since_{};
};

// Binds `id` in the CM's datagram port space, on a device that has UD. 0 or -errno.
int bind_datagram_id(verbs::CmId& id, const base::Address& local);

// Where the datagram service for a UDP address is. The CM wants a privilege for a port below 1024,
// which a server has dropped by the time it is busy.
inline base::Address service_address(const base::Address& address) {
    return address.port() < 1024 ? address.with_port(address.port() + 64512) : address;
}

// The reason to give for a -errno from this layer.
status::Reason reason_for(int error);

}  // namespace rs::ud
