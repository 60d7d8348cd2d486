#include "core/socket/precedent.hpp"

#include "tests/unit/catch.hpp"

namespace rs::stream {

TEST_CASE("two long connections make a precedent, and one short one ends it", "[precedent]") {
    using enum Precedent::Length;
    CHECK(Precedent::length_of({20, 1000}) == none_pays);
    CHECK(Precedent::length_of({100, 1000}) == spare_pays);
    CHECK(Precedent::length_of({2, 5'000'000}) == search_pays);
    Precedent precedent;
    precedent.record({2, 5'000'000});
    CHECK(precedent.expected() == none_pays);
    precedent.record({100, 1000});
    CHECK(precedent.expected() == spare_pays);
    precedent.record({20, 1000});
    CHECK(precedent.expected() == none_pays);
}

TEST_CASE("wasted searches become rare, but never stop", "[precedent]") {
    Precedent precedent;
    int searches = 0;
    for (int connection = 0; connection < 4000; ++connection) {
        if (!precedent.allows_search()) continue;
        ++searches;
        precedent.judge_search({200, 0}, {});
    }
    CHECK(searches > 10);
    CHECK(searches < 25);
    precedent.judge_spare({100, 0});
    CHECK(!precedent.allows_search());
    for (int spare = 0; spare < 5; ++spare) precedent.judge_spare({100, 0});
    CHECK(precedent.allows_search());
}

TEST_CASE("spares that carry little become rare, however many connections are open",
          "[precedent]") {
    Precedent precedent;
    int spares = 0;
    for (int round = 0; round < 80; ++round) {
        int taken = 0;
        for (int connection = 0; connection < 50; ++connection) taken += precedent.allows_spare();
        for (int i = 0; i < taken; ++i) precedent.judge_spare({4, 200'000});
        if (round != 0) spares += taken;
    }
    CHECK(spares > 10);
    CHECK(spares < 25);
    precedent.judge_spare({4, 2'000'000});
    CHECK((precedent.allows_spare() && precedent.allows_spare()));
}

TEST_CASE("doubt holds back long connections only if length was not the trouble", "[precedent]") {
    constexpr tuning::Traffic lengthy{10'000, 0};
    constexpr tuning::Traffic brief{200, 0};
    const auto allows_after = [&](tuning::Traffic whole, std::optional<tuning::Traffic> by_lane) {
        Precedent precedent;
        for (int i = 0; i < 5; ++i) precedent.judge_search(whole, by_lane);
        for (int i = 0; i < 2; ++i) precedent.record(lengthy);
        return precedent.allows_search();
    };
    CHECK(allows_after(brief, brief));
    CHECK(!allows_after(brief, {}));
    CHECK(!allows_after(lengthy, brief));
}

TEST_CASE("connections are short after a run of such, until one is long", "[precedent]") {
    Precedent precedent;
    for (int i = 0; i < 1000; ++i) {
        CHECK(precedent.are_short() == (i >= tuning::short_run));
        precedent.record({200, 1000});
    }
    precedent.record({2, 5'000'000});
    CHECK(!precedent.are_short());
}

TEST_CASE("a doubted connection searches well past the end of a wasted lane", "[precedent]") {
    constexpr std::uint64_t mebibyte = 1 << 20;
    Precedent precedent;
    precedent.judge_search({100, 12 * mebibyte}, tuning::Traffic{});
    CHECK(precedent.latest_search().bytes == 24 * mebibyte);
    precedent.judge_search({100, 12 * mebibyte}, {});
    CHECK(precedent.latest_search().bytes == tuning::latest_search.bytes);
}

}  // namespace rs::stream
