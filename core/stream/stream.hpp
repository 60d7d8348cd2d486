#pragma once

#include "core/socket/socket.hpp"
#include "core/stream/promotion.hpp"
#include "core/stream/threshold.hpp"

namespace rs::stream {

// A TCP socket under the auto handshake: the kernel's until its traffic pays for a lane, and the
// kernel's again before it is shut down, closed, or leaves our sight.
class Stream final : public Socket {
public:
    Stream(int fd, const config::Policy& policy);

    // control.cpp
    int listen(int fd, int backlog) override;
    int connect(int fd, const sockaddr* address, socklen_t length) override;
    Accepted accept(int fd, sockaddr* address, socklen_t* length, int flags) override;
    int shutdown(int fd, int how) override;
    int get_option(int fd, int level, int name, void* value, socklen_t* length) override;
    int set_option(int fd, int level, int name, const void* value, socklen_t length) override;
    int ioctl(int fd, unsigned long request, void* argument) override;
    void become_listener();

    // promote.cpp
    int review_call(Direction direction, int flags, bool ancillary) override;
    void review_wait() override;
    void count_traffic(Direction direction, std::size_t bytes, const sockaddr* peer,
                       socklen_t length) override;
    // For Promotion. serve() takes the lock, and returns whether the promotion is still current.
    bool serve(Promotion& promotion);
    [[nodiscard]] bool is_current(const Promotion& promotion) const {
        return promotion_.get() == &promotion;
    }
    void attach(std::unique_ptr<Lane> lane);
    void search_failed(status::Reason reason, bool tried);

    // return.cpp
    bool leave(status::Reason reason) override;
    void evict(status::Reason reason) override;
    void await_return() override { await_return_until(base::never); }
    bool await_return_until(base::Time deadline);
    void process_exiting() override;

    // data.cpp
    std::uint32_t ready(std::uint32_t wanted) override;
    void arm(std::uint32_t wanted) override;
    [[nodiscard]] bool worth_spinning() const override;
    [[nodiscard]] bool awaits_bell(std::uint32_t wanted) const override;

private:
    // The rest runs under the lock, unless it says otherwise.

    // data.cpp
    ssize_t try_send(Cursor& data, const msghdr& message, int flags, std::size_t done) override;
    ssize_t try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) override;
    ssize_t send_by_either(Cursor& data, int flags, std::size_t done);
    ssize_t send_by_tcp(Cursor& data, int flags, std::size_t done);
    ssize_t receive_by_tcp(Cursor& data, int flags, std::size_t done);
    ssize_t receive_by_lane(Cursor& data, int flags, std::size_t skip);
    bool fin_means_reset();
    void count_managed_traffic(std::size_t bytes);
    // Polls the lane, and advances if the peer or the kernel has news. Null if there is no lane
    // (left).
    inline Promotion* refresh();
    Promotion* catch_up(Promotion* promotion, bool news);

    // control.cpp
    void await_resend(std::size_t bytes);

    // promote.cpp
    [[nodiscard]] bool eager() const { return policy().require || policy().promote_after == 0U; }
    [[nodiscard]] Threshold::Limits limits(bool by_shm) const;
    void consider_search();
    status::Reason start_search();
    // With no lock held.
    int insist_on_lane(Direction direction, int flags);

    // advance.cpp
    void advance();
    void advance_sender(const PeerState& peer, std::uint32_t kernel);
    void advance_receiver(const PeerState& peer, std::uint32_t kernel);
    void apply_shutdown();
    void report_paths();
    void abort_stream(status::Reason reason);
    void end_promotion(status::Reason reason);
    void hand_back_error();
    void become_unmanaged();
    void kernel_users_left() override { advance(); }
    void on_kernel_event(std::uint32_t events) override;

    // return.cpp
    void pin(status::Reason reason);
    void begin_return(status::Reason reason);
    void stop_sending();
    void hurry_receiver();
    void give_up_receiving();
    void prepare_to_close();
    bool replace_descriptor();
    void before_close() override;
    void on_close() override;
    ::linger program_linger();
    void set_program_linger(::linger value);
    void forget_parent() override;
    void owner_died() override;

    Promotion* with_lane() const {
        return promotion_ && promotion_->lane ? promotion_.get() : nullptr;
    }

    base::Ref<Promotion> promotion_;
    Threshold threshold_;
    // If set, it stays on the kernel for good.
    std::atomic<status::Reason> pinned_{status::Reason::none};
    std::atomic<bool> returning_{false};
    bool is_client_ = false;
    bool is_listener_ = false;
    bool by_shm_ = true;
    std::atomic<bool> ever_promoted_{false};
    std::atomic<bool> requirement_failed_{false};
    // An error that a resend took from the kernel socket, and that the program has yet to hear of.
    int pending_error_ = 0;
};

// How many of its flags are set. They are never cleared, so this tells whether any is new.
inline std::uint8_t flags_of(const PeerState& peer) {
    return peer.granted + peer.committed + peer.stopped_receiving + peer.stopped_sending +
           peer.resending + peer.gone + peer.corrupt;
}

BOOST_FORCEINLINE Promotion* Stream::refresh() {
    Promotion* promotion = with_lane();
    if (BOOST_UNLIKELY(promotion == nullptr)) return nullptr;
    const bool news = flags_of(promotion->lane->poll()) != promotion->peer_seen;
    const bool calm = !news && promotion->reason == status::Reason::none;
    return BOOST_LIKELY(calm && (kernel_events() & POLLIN) == 0) ? promotion
                                                                 : catch_up(promotion, news);
}

}  // namespace rs::stream
