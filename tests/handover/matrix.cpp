// Every occasion, with every peer, bytes and buffers. Each cell runs on the kernel and then on a
// lane, and the two must agree. RSTEST_SAMPLE runs that many seeded cells of each case instead.
#include "tests/handover/director.hpp"
#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// The last takes the same occasion at the same moment.
enum class Peer : std::uint8_t { reading, not_reading, stopped, closed, killed, handing_over };
// Both directions are filled to the first refusal, or until they stay full.
enum class Bytes : std::uint8_t { none, some_unread, some_each_way, brim, full };
constexpr const char* bytes_names[] = {"no", "some unread", "some unread each way", "brim-full of",
                                       "full of"};
constexpr std::uint64_t some = 3000;

struct Cell {
    Occasion occasion;
    Peer peer;
    Bytes bytes;
    bool small_buffers;

    [[nodiscard]] std::string name() const {
        return std::string(occasion_names[static_cast<int>(occasion)]) + " with " +
               bytes_names[static_cast<int>(bytes)] + " bytes" +
               (small_buffers ? ", small buffers" : "");
    }
    [[nodiscard]] bool owner_is_killed() const {
        return occasion == Occasion::child_after_kill ||
               occasion == Occasion::elder_child_after_kill;
    }
    // Whether the holder after the occasion has no way to the lane's bytes but the peer's resend.
    [[nodiscard]] bool needs_resend() const {
        return goes_blind(occasion) || (lane_is_remote() && !between(occasion, Occasion::nothing,
                                                                     Occasion::smaller_buffer));
    }
    // A dead process has left bytes, and they are out of the next holder's reach.
    [[nodiscard]] bool may_reset() const {
        if (lane_is_remote()) return peer == Peer::killed || owner_is_killed();
        return (peer == Peer::killed && needs_elder(occasion)) ||
               (occasion == Occasion::elder_child_after_kill &&
                (bytes > Bytes::some_unread || peer == Peer::handing_over));
    }
};

struct Result {
    Outcome a;
    Outcome b;
    std::string story;
};

void put_bytes(Scene& scene, const Cell& cell) {
    if (cell.bytes == Bytes::some_each_way) scene.a.send(some);
    if (cell.bytes == Bytes::some_unread || cell.bytes == Bytes::some_each_way) scene.b.send(some);
    if (cell.bytes < Bytes::brim) return;
    const Command fill{cell.bytes == Bytes::full ? Command::Kind::settle : Command::Kind::fill};
    scene.a.tell(fill);
    scene.b.order(fill);
    scene.a.await(fill);
}

Result play(const Cell& cell, bool library, std::size_t& on_lane) {
    Scene scene;
    Actor& a = scene.a;
    Actor& b = scene.b;
    a->small_buffers = b->small_buffers = cell.small_buffers;
    a->has_elder = needs_elder(cell.occasion);
    b->has_elder = a->has_elder && cell.peer == Peer::handing_over;
    scene.connect(library);
    b->reading = cell.peer == Peer::reading;
    b.order({});
    put_bytes(scene, cell);
    on_lane += library && b->lane_bytes != 0;

    const Command command{Command::Kind::occasion, cell.occasion};
    // Over a network, a close that comes before the bytes is no reset.
    if (lane_is_remote() && cell.bytes < Bytes::brim) {
        if (closes(cell.occasion)) a.await_arrival(b->sent);
        if (cell.peer == Peer::closed) b.await_arrival(a->sent);
    }
    if (cell.peer == Peer::stopped) b.stop();
    if (cell.peer == Peer::closed) b.order({Command::Kind::occasion, Occasion::close});
    if (cell.peer == Peer::killed) b.kill();
    if (cell.peer == Peer::handing_over) b.tell(command);
    a.order(command);
    if (cell.peer == Peer::handing_over) b.await(command);

    if (cell.peer == Peer::stopped && a.is_open() && !cell.needs_resend() &&
        cell.bytes < Bytes::brim) {
        a->reading = true;
        a.order({});
        expect(eventually([&] { return a->received == b->sent; }), "the stopped peer's bytes");
    }
    // A child that cannot see the lane stays behind a stopped owner's backlog.
    const bool has_backlog = cell.bytes > Bytes::some_unread || cell.peer == Peer::handing_over;
    if (lane_is_remote() || (needs_elder(cell.occasion) && has_backlog)) a.resume();
    if (cell.peer != Peer::handing_over || lane_is_remote() || needs_elder(cell.occasion))
        b.resume();
    for (const auto& [from, to] : {std::pair(&a, &b), std::pair(&b, &a)}) {
        if (to->is_open() && !(*to)->read_is_shut && !(*from)->write_is_shut)
            (*from)->send_limit += some;
    }
    scene.finish();
    return {Scene::outcome(a, b), Scene::outcome(b, a), scene.describe()};
}

// How much of a full socket gets through before a reset, or a shutdown of reading, is chance.
bool agrees(const Cell& cell, Outcome ours, Outcome kernel) {
    if (ours == kernel) return true;
    const bool shuts_read =
        cell.occasion == Occasion::shut_read || cell.occasion == Occasion::shut_both;
    if (cell.bytes >= Bytes::brim && shuts_read) return true;
    if (!ours.clean && cell.may_reset()) return true;
    // An elder cannot be given a reset without losing the bytes in front of it.
    if (!ours.clean && !kernel.clean && needs_elder(cell.occasion)) return true;
    // Whether a close finds bytes unread is a race with a peer that reads, or closes too.
    const bool by_chance = cell.bytes >= Bytes::brim && !kernel.clean;
    return by_chance && (ours.whole || !ours.clean);
}

void check_all(Peer peer) {
    skip_unless_lane();
    std::vector<Cell> cells;
    for (std::size_t occasion = 0; occasion < std::size(occasion_names); ++occasion) {
        for (std::size_t bytes = 0; bytes < std::size(bytes_names); ++bytes) {
            for (const bool small : {false, true})
                cells.push_back(
                    {static_cast<Occasion>(occasion), peer, static_cast<Bytes>(bytes), small});
        }
    }
    if (const char* only = std::getenv("RSTEST_CELL"))
        std::erase_if(cells, [only](const Cell& cell) { return !cell.name().starts_with(only); });
    std::size_t with_bytes = 0;
    std::size_t on_lane = 0;
    Random random(first_seed() * 8 + static_cast<unsigned>(peer));
    for (std::size_t left = setting("RSTEST_SAMPLE", cells.size()); left != 0; --left) {
        std::swap(cells[random.below(cells.size())], cells.back());
        const Cell cell = cells.back();
        cells.pop_back();
        with_bytes += cell.bytes != Bytes::none;
        INFO(cell.name());
        try {
            const Result kernel = play(cell, false, on_lane);
            const Result ours = play(cell, true, on_lane);
            INFO("kernel: " << kernel.story << "\nours:   " << ours.story);
            CHECK((agrees(cell, ours.a, kernel.a) && agrees(cell, ours.b, kernel.b)));
        } catch (const std::exception& error) {
            FAIL_CHECK(error.what());
        }
    }
    // On a busy machine, a pause now and then comes first.
    CHECK(on_lane >= with_bytes * 3 / 4);
}

}  // namespace

TEST_CASE("every occasion, while the peer reads", "[matrix]") {
    check_all(Peer::reading);
}

TEST_CASE("every occasion, while the peer does not read", "[matrix]") {
    check_all(Peer::not_reading);
}

TEST_CASE("every occasion, while the peer is stopped", "[matrix]") {
    check_all(Peer::stopped);
}

TEST_CASE("every occasion, after the peer has closed", "[matrix]") {
    check_all(Peer::closed);
}

TEST_CASE("every occasion, after the peer was killed", "[matrix]") {
    check_all(Peer::killed);
}

TEST_CASE("every occasion, at both ends at once", "[matrix]") {
    check_all(Peer::handing_over);
}

}  // namespace rs::test
