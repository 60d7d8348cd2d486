#include "core/stream/precedent.hpp"

#include "tests/unit/catch.hpp"

namespace rs::stream {

TEST_CASE("two long connections make a precedent, and one short one ends it", "[precedent]") {
    using enum Precedent::Length;
    CHECK(Precedent::length_of({20, 1000}) == none_pays);
    CHECK(Precedent::length_of({100, 1000}) == spare_pays);
    CHECK(Precedent::length_of({2, 1'500'000}) == search_pays);
    Precedent precedent;
    precedent.record({2, 1'500'000});
    CHECK(precedent.expected() == none_pays);
    precedent.record({100, 1000});
    CHECK(precedent.expected() == spare_pays);
    precedent.record({20, 1000});
    CHECK(precedent.expected() == none_pays);
}

TEST_CASE("wasted searches become rare, but never stop", "[precedent]") {
    Precedent precedent;
    int searches = 0;
    for (int connection = 0; connection < 1000; ++connection) {
        if (!precedent.allows_search()) continue;
        ++searches;
        precedent.search_was_wasted(false);
    }
    CHECK(searches > 10);
    CHECK(searches < 25);
    precedent.search_paid();
    CHECK(precedent.allows_search());
}

TEST_CASE("doubt does not hold back long connections to a peer that answers", "[precedent]") {
    const bool answers = GENERATE(false, true);
    Precedent precedent;
    for (int i = 0; i < 5; ++i) precedent.search_was_wasted(answers);
    for (int i = 0; i < 2; ++i) precedent.record({10'000, 0});
    CHECK(precedent.allows_search() == answers);
}

}  // namespace rs::stream
