#pragma once

#include "core/shm/spares.hpp"
#include "core/socket/precedent.hpp"
#include "core/stream/carrier.hpp"

namespace rs::stream {

// Promotion within one host, ahead of the threshold or after it, as earlier connections advise.
// Its looks are cheap enough for the program's own calls. Call under the socket's lock.
class Early {
public:
    using Traffic = tuning::Traffic;

    struct Advice {
        std::unique_ptr<Lane> spare;
        bool search = false;
        Traffic next_look{};  // if it is neither
    };

    // For a connection that has no Early yet: when it first looks, and whether that needs one.
    static Traffic first_look(bool is_client);
    static bool has_nothing_to_do(bool is_client, Traffic traffic);
    static Traffic look_after(Traffic traffic);
    static bool expects_gain(const base::Address& server);

    // For a client that expects gain, before its first call. Returns when to look.
    Traffic expect(Carrier& carrier, const base::Address& server);
    Advice look(Carrier& carrier, Traffic traffic);
    // The TCP socket's count from before the peer could have had the spare.
    [[nodiscard]] std::uint64_t acknowledged() const { return acknowledged_; }
    [[nodiscard]] bool advises_search() const { return searching_; }
    [[nodiscard]] bool doubts() const { return stage_ == Stage::doubting; }
    // The ordinary threshold applies from now on.
    [[nodiscard]] bool is_over() const { return stage_ >= Stage::searched; }

    // The socket has stopped searching, or must not have a lane.
    void stop();
    // At the end of the connection or of its first lane.
    void conclude(Traffic by_tcp, std::optional<Traffic> by_lane, std::size_t footprint = 0);
    // In a forked child.
    void forget();

private:
    enum class Stage : std::uint8_t {
        fresh,
        doubting,         // searches have not paid here, so this connection waits longer
        doubting_spares,  // and not even those have
        searched,
        took_spare,
        left_alone,
        concluded,
    };

    // This process's connections to one destination, or from one listener.
    struct Company {
        // Many that are open at once, and have all had some traffic, are a pool, and will last too.
        std::atomic<std::uint32_t> open;
        std::atomic<std::uint16_t> searching;
        std::atomic<bool> has_had_one;
    };

    void place(const base::Address& server, bool as_client);
    void join(const Carrier& carrier);
    // Asked of the kernel until the connection is up.
    const Endpoints& endpoints_of(const Carrier& carrier);
    // `dialled` is for a connection that may not be up yet.
    void request_spare(Carrier& carrier, const base::Address* dialled, Traffic traffic);
    Advice take(std::unique_ptr<Lane> spare);
    Advice search();
    Advice consider_search(Carrier& carrier, Traffic traffic);

    shm::SpareRequest request_;
    Endpoints endpoints_;
    Precedent* precedent_ = nullptr;
    Company* company_ = nullptr;
    std::uint64_t acknowledged_ = 0;
    Traffic patient_until_{};  // with the request, once it has been posted
    Traffic next_probe_ = tuning::first_probe;
    Stage stage_ = Stage::fresh;
    bool has_asked_ = false;
    bool joined_ = false;
    bool searching_ = false;
};

}  // namespace rs::stream
