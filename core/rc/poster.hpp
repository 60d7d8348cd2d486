// Turns actions into work requests and completions into messages, for both kinds of device.
// Everything but open() and close() is called under the queue pair's lock.
#pragma once

#include <optional>
#include <span>

#include "core/rc/action.hpp"
#include "core/rc/connection.hpp"
#include "core/verbs/device.hpp"

namespace rs::rc {

class Poster {
public:
    static constexpr std::size_t batch_size = 16;
    // Receives beyond the credits: for uncharged messages, and those not yet posted again.
    static constexpr std::uint32_t spare_receives = 20;
    // Marks a send's completion that no action asked for.
    static constexpr std::uint64_t unwanted_id = UINT64_MAX;

    explicit Poster(verbs::Consumer& consumer) : queue_pair_(consumer) {}

    // 0 or -errno.
    int open(verbs::Device& device, ibv_pd* domain, std::uint8_t port, const Sizes& sizes);
    verbs::QueuePair& queue_pair() { return queue_pair_; }
    [[nodiscard]] const ibv_qp_cap& capacity() const { return queue_pair_.capacity(); }
    [[nodiscard]] std::uint16_t credits() const { return capacity().max_recv_wr - spare_receives; }
    // On iWARP a message is the payload of a send, and needs memory at both ends.
    [[nodiscard]] std::size_t word_bytes() const;
    void set_words(const Buffer& words) { words_ = words; }

    // These return false if the device refuses.
    [[nodiscard]] bool post(std::span<const Action> actions);
    [[nodiscard]] bool post_receives();
    [[nodiscard]] bool receives_due() const;

    static bool is_receive(const ibv_wc& completion) { return completion.wr_id == receive_id; }
    // Whether a successful receive is of the kind that this device uses for messages.
    [[nodiscard]] bool is_message(const ibv_wc& completion) const;
    // The next message received. `swap` says that the peer has the other byte order.
    Message take_message(std::uint32_t immediate, bool swap);

    Counters& counters() { return counters_; }

private:
    static constexpr std::uint64_t receive_id = 1ULL << 63;

    void set_source(ibv_send_wr& request, ibv_sge& piece, const Buffer& source) const;
    [[nodiscard]] Buffer word(std::size_t index) const { return words_.part(index * 4, 4); }

    verbs::QueuePair queue_pair_;
    bool iwarp_ = false;
    Buffer words_;
    std::uint64_t receives_posted_ = 0;
    std::uint64_t receives_taken_ = 0;
    std::uint64_t sends_ = 0;
    Counters counters_;
};

}  // namespace rs::rc
