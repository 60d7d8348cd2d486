#pragma once

#include "core/socket/socket.hpp"
#include "core/stream/cork.hpp"
#include "core/stream/departure.hpp"
#include "core/stream/early.hpp"
#include "core/stream/options.hpp"
#include "core/stream/promoter.hpp"

namespace rs::stream {

// A TCP socket under the auto handshake: the kernel's until its traffic pays for a lane, and the
// kernel's again before anything that a lane cannot do.
class Stream final : public Socket, private Owner {
public:
    Stream(int fd, const config::Policy& policy);
    ~Stream() override;

    int listen(int fd, int backlog) override;
    int connect(int fd, const sockaddr* address, socklen_t length) override;
    Accepted accept(int fd, sockaddr* address, socklen_t* length, int flags) override;
    int shutdown(int fd, int how) override;
    int local_name(int fd, sockaddr* address, socklen_t* length) override;
    int peer_name(int fd, sockaddr* address, socklen_t* length) override;
    int get_option(int fd, int level, int name, void* value, socklen_t* length) override;
    int set_option(int fd, int level, int name, const void* value, socklen_t length) override;
    int ioctl(int fd, unsigned long request, void* argument) override;
    void become_listener();
    void read_options();
    void become_received(bool is_client);

    [[nodiscard]] bool has_kernel_path() const override { return true; }
    [[nodiscard]] bool is_connection() const override { return phase_ != Phase::listening; }
    [[nodiscard]] bool kernel_misses_nothing() const override;
    std::uint32_t ready(std::uint32_t wanted) override;
    std::optional<base::Time> arrival(base::Time time) override {
        return phase_ == Phase::lane ? session_->arrival(time) : tcp::last_arrival(fd());
    }
    [[nodiscard]] const void* polled_line() const override {
        return phase_ == Phase::lane ? session_->polled_line() : nullptr;
    }
    void arm(std::uint32_t wanted) override;
    bool arm_bell(std::uint32_t wanted, reactor::BellSet& bells) override;
    reactor::SharedFutex arm_futex(std::uint32_t wanted) override;
    bool will_notify() override;
    void fold_inherited() override;
    bool needs_service() override;
    bool is_plain() override { return Socket::is_plain() && phase_ != Phase::stood_in; }
    [[nodiscard]] reactor::Prospect prospect() const override;
    [[nodiscard]] bool awaits_bell(std::uint32_t wanted) const override;

    int review_call(Direction direction, int flags, bool ancillary) override;
    void review_wait() override;
    bool takes_long_call(std::size_t length) override;
    std::size_t send_cached(const FileRange& range) override;
    ssize_t send_from_pipe(int pipe, std::span<std::byte> scratch, std::size_t done) override;
    void count_traffic(Direction direction, std::size_t bytes, const sockaddr* peer,
                       socklen_t length) override;

    bool leave(status::Reason reason) override;
    void evict(status::Reason reason) override;
    void await_return(Occasion occasion) override;
    void process_forking() override;
    void process_execing() override;
    void exec_failed() override;
    void keep_error(ssize_t result) override;
    void process_exiting() override;
    void discard_inherited() override;

private:
    enum class Phase : std::uint8_t {
        kernel,
        listening,
        searching,  // with a Lookup
        lane,       // with session_
        // A process related by fork has a lane that this one cannot see, with bytes in flight.
        // Until it has returned that, the socket is neither readable nor writable.
        behind_owner,
        stood_in,
    };

    // Who else holds it, apart from processes related by fork.
    enum class Holding : std::uint8_t {
        alone,
        lent,      // programs that this one has started may
        offered,   // whoever receives the one copy that was sent
        received,  // the giver, until it releases it
    };

    // The rest runs under the lock, unless it says otherwise.
    ssize_t try_send(Cursor& data, const msghdr& message, int flags, std::size_t done) override;
    ssize_t try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) override;
    void fill_control(msghdr& message) override;  // with no lock held
    int count_queued();
    ssize_t send_with_lane(Cursor& data, const msghdr& message, int flags, std::size_t done);
    ssize_t send_corked(Cursor& data, const msghdr& message, int flags, std::size_t done);
    ssize_t splice_by_tcp(int pipe, std::size_t length);
    void release_cork();
    void set_cork(const void* value);       // with no lock held
    int after_call(Need need, int result);  // with no lock held
    ssize_t after_tcp(ssize_t result);
    void set_linger(::linger value);
    bool seems_connected();  // though its peer's death has reset it; with no lock held

    void schedule_first_look();
    void connecting_to(const base::Address& server);  // with no lock held
    void expect_gain(const base::Address& server);
    [[nodiscard]] bool may_promote_within(std::size_t length) const;
    ssize_t send_by_kernel(Cursor& data, const msghdr& message, int flags, std::size_t done);
    ssize_t after_send_by_kernel(ssize_t result);
    void hold_writes();
    void hold_ended() override;
    bool make_details();
    void consider_search();
    void start_search();
    void found(std::unique_ptr<Resume> resume, std::uint64_t acknowledged) override;
    void not_found(status::Reason reason, bool tried) override;
    int insist_on_lane(Direction direction, int flags);  // with no lock held

    [[nodiscard]] bool awaits_rule() const {
        return policy().undecided != 0 && phase_ != Phase::listening &&
               promoter_.pinned() != status::Reason::seccomp;
    }
    void choose_rule();
    void stay_pinned();
    // False if the switch is on.
    bool stays_off();
    bool awaits_turn();
    void look_for_turn();
    void plan_next_search(status::Reason reason);
    // What to show for a search that has ended with `reason`, or could not begin.
    status::Reason true_reason(status::Reason reason);
    void post_notice(status::Reason reason);

    // Takes in the news. Null if there is no lane (left).
    Session* advance();
    void session_advanced() override;
    void end_session();
    void end_claim(bool is_whole);
    void renew_edges() override;
    void settle_on_kernel();
    void kernel_users_left() override { advance(); }
    void on_kernel_event(std::uint32_t events) override;

    void hand_over(Occasion occasion, status::Reason reason);  // with no lock held
    void begin(Occasion occasion, status::Reason reason);
    void finish(Occasion occasion);
    void before_close() override;
    void on_close() override;
    void restore_linger();

    // For Reason::exec and Reason::passed, before the socket is pinned.
    void gains_holder(status::Reason reason);
    void release_to_recipient();
    [[nodiscard]] bool may_be_regained() const;
    bool regain();

    void forget_parent() override;
    void meet_owner() override;  // with no lock held
    void follow_owner(Share::Owner owner);

    base::Ref<Session> session_;
    // Only for a socket that has looked for a lane, so that the others stay small.
    struct Details;
    std::unique_ptr<Details> details_;
    [[no_unique_address]] Promoter promoter_;
    std::atomic<bool> corked_{false};
    // TCP_INQ, which may come from the listener, so the kernel is asked on first need.
    enum class Setting : std::uint8_t { unknown, off, on };
    std::atomic<Setting> reports_queue_{Setting::unknown};
    Holding holding_ : 2 = Holding::alone;
    bool in_hold_ : 1 = false;  // Details::cork has had a write, and no release
    [[no_unique_address]] Carrier carrier_{*this};
    std::atomic<Phase> phase_{Phase::kernel};
    std::atomic<bool> ever_promoted_{false};
    std::atomic<bool> requirement_failed_{false};
};

struct Stream::Details {
    Addresses addresses;
    base::Ref<Lookup> lookup{};
    Early early;
    // In a forked child, until its first use: the parent's, which is never destroyed here.
    Session* inherited = nullptr;
    base::Time unwatched_until{};
    base::Time lent_since = base::never;
    status::Reason before_search = status::Reason::below_threshold;
    std::uint8_t notice = 0;
    // Either end may be switched on again at any time. So it also searches once in each turn of
    // the clock, and not only when its traffic reaches `backed_off`.
    bool takes_turns = false;
    std::uint32_t last_turn = 0;
    tuning::Traffic backed_off{};
    Syn::Copy syn;
    Undo undo;
    Cork cork;
};

}  // namespace rs::stream
