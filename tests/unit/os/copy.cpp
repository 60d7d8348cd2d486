#include "core/base/copy.hpp"

#include <algorithm>

#include "core/guest/mapping.hpp"
#include "tests/unit/catch.hpp"

TEST_CASE("a copy moves exactly its bytes, at every alignment", "[os]") {
    using Copy = void (*)(std::byte*, const std::byte*, std::size_t);
    const Copy copy = GENERATE(Copy{rs::base::copy_large}, Copy{rs::base::copy_past_cache});
    const std::size_t size = GENERATE(0, 1, 63, 64, 65, 2048, 4099);
    constexpr std::size_t room = 8192;
    constexpr std::byte untouched{0xff};
    const rs::guest::Mapping memory = rs::guest::Mapping::anonymous(2 * room);
    std::byte* const source = memory.data();
    std::byte* const target = source + room;
    for (std::size_t i = 0; i < room; ++i) source[i] = static_cast<std::byte>(i % 251);

    int wrong = 0;
    for (const std::size_t from : {0, 1, 16, 63}) {
        for (std::size_t to = 0; to < 130; ++to) {
            std::memset(target, static_cast<int>(untouched), room);
            copy(target + to, source + from, size);
            const auto left =
                static_cast<std::size_t>(std::count(target, target + room, untouched));
            if (left != room - size || std::memcmp(target + to, source + from, size) != 0) ++wrong;
        }
    }
    CHECK(wrong == 0);
}
