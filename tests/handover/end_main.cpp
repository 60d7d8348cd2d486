// handover-end SOCKET CONTROL LEDGER: takes over an end, as a program without the library.
#include <string>

#include "tests/handover/end.hpp"

int main(int /*argc*/, char** argv) {
    rs::test::serve_end(std::stoi(argv[1]), std::stoi(argv[2]), std::stoi(argv[3]), true);
}
