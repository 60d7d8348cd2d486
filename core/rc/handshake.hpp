// Sets up a link through the RDMA CM, from either end. On the service thread, but for
// Handshake::dial and cancel().
#pragma once

#include <functional>

#include "core/rc/dial.hpp"
#include "core/rc/link.hpp"
#include "core/verbs/path.hpp"

namespace rs::rc {

// Whether a handshake's error is this process's own lack of something.
inline bool is_shortage(int error) {
    return error == -ENOBUFS || error == -ENOMEM || error == -EMFILE || error == -ENFILE;
}

class Handshake final : public Dial {
public:
    // Called once, from a later callback, unless cancelled. Whoever gets a link must close() it.
    // -EPROTONOSUPPORT means that the peer has another lane version, and -EISCONN answers a knock.
    // If the path loses a full packet it is -EMSGSIZE, after which the next handshake with that
    // host uses small ones; and -ECOMM if it loses those too.
    using Done = std::function<void(const base::Ref<Link>& link, int error)>;

    // 0 or -errno.
    static int dial(DialRequest request, const std::optional<LaneName>& lane, Done done,
                    base::Ref<Dial>& started);
    // Answers a CONNECT_REQUEST whose hello is `peer`. Empty if memory is short.
    static base::Ref<Handshake> accept(verbs::CmEvent& event, const Hello& peer, const Sizes& sizes,
                                       Done done);
    void cancel() override;
    [[nodiscard]] status::Reason declined() const override { return declined_; }
    [[nodiscard]] const std::vector<ibv_path_data>& route() const override {
        return request_.route;
    }

    Handshake(base::Ref<Link> link, Done done);

private:
    enum class Step : std::uint8_t {
        starting,
        resolving_address,
        resolving_route,
        connecting,
        accepting,
        proving,
        done,
    };

    // Each an ibv_mtu, or 0 on iWARP.
    struct Mtus {
        std::uint8_t port = 0;
        std::uint8_t path = 0;  // as far as this host knows
    };

    void on_task();
    void on_event(verbs::CmEvent& event);
    int advance(verbs::CmEvent& event);
    int resolve_address();
    int resolve_route();
    void keep_route();
    int connect();
    int on_reply(verbs::CmEvent& event);
    int answer(const rdma_conn_param& asked, const Hello& peer, const Sizes& sizes);
    int make_ready();
    int find_mtus(Mtus& mtus);
    void prove();
    void on_trial(Link::Trial trial);
    bool start_again();
    bool wait_for_listener();
    rdma_conn_param parameters(const HelloBytes& hello);
    void divert_events();
    void restart_timer();
    void finish(int error);

    base::Ref<Link> link_;
    Done done_;
    DialRequest request_;
    std::optional<LaneName> lane_;
    std::optional<Hello> hello_;  // a dialler's, once its link is open
    base::Address peer_;
    std::uint8_t mtu_ = 0;      // an ibv_mtu
    bool peer_proves_ = false;  // it is this library, and sends a trial too
    bool first_of_two_ = false;
    Step step_ = Step::starting;
    status::Reason declined_ = status::Reason::none;
    int error_ = -ETIMEDOUT;
    std::atomic<bool> cancelled_{false};
    reactor::Task task_;
};

}  // namespace rs::rc
