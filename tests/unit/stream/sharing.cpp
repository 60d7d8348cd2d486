#include "core/socket/sharing.hpp"

#include "tests/unit/catch.hpp"

namespace rs {
namespace {

TEST_CASE("words that killed processes have left do not make new sockets look shared") {
    note_fork([] {});
    note_end_of_fork();
    int shared = 0;
    // More than two tables hold.
    for (int i = 0; i < 600'000; ++i) {
        Share share;
        share.assign();
        shared += share.contested() ? 1 : 0;
        share.join();
    }
    CHECK(shared == 0);
}

}  // namespace
}  // namespace rs
