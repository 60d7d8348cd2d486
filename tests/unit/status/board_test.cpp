#include "core/status/board.hpp"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "core/guest/fd.hpp"
#include "core/guest/resident.hpp"
#include "core/status/status.hpp"
#include "tests/unit/catch.hpp"

namespace rs::status {
namespace {

using namespace guest;

struct TestSocket {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    ~TestSocket() { close(fd); }

    [[nodiscard]] std::uint64_t inode() const {
        struct stat status {};
        fstat(fd, &status);
        return status.st_ino;
    }
};

int board_descriptor() {
    for (int fd = next_internal(0); fd >= 0; fd = next_internal(fd + 1)) {
        std::string target(64, '\0');
        const std::string link = "/proc/self/fd/" + std::to_string(fd);
        if (readlink(link.c_str(), target.data(), target.size()) < 0) continue;
        if (target.find(board_name) != std::string::npos) return fd;
    }
    return -1;
}

// What a reader of the board would add up for this socket.
std::uint64_t published_bytes(const TestSocket& socket) {
    const int fd = board_descriptor();
    const std::uint64_t inode = socket.inode();
    std::uint64_t total = 0;
    BoardRecord record;
    for (off_t at = sizeof(BoardHeader); pread(fd, &record, sizeof record, at) > 0;
         at += sizeof record) {
        if (record.inode == inode) total += record.figures.lane_sent.get();
    }
    return total;
}

// The same for the process.
std::uint64_t total_on_shm() {
    const int fd = board_descriptor();
    BoardHeader header;
    REQUIRE(pread(fd, &header, sizeof header, 0) > 0);
    BoardRecord record;
    for (off_t at = sizeof header; pread(fd, &record, sizeof record, at) > 0; at += sizeof record) {
        if (record.inode != 0) record.add_share_to(header.totals);
    }
    return header.totals.bytes[static_cast<unsigned>(Path::shm)];
}

TEST_CASE("status: bytes stay the lane's when a close is what returns it", "[status]") {
    const TestSocket socket;
    Status status;
    status.publish(socket.fd);
    const std::uint64_t before = total_on_shm();
    status.set(Path::shm, Path::shm, Reason::none);
    status->lane_sent.add(7);
    status.take_back(3);
    status.set(Path::kernel, Path::kernel, Reason::shut_down);
    CHECK(total_on_shm() == before + 7);
    status.retire(0);
    CHECK(total_on_shm() == before + 7);
}

TEST_CASE("status: figures survive the board's growth, and leave it on retiring", "[status]") {
    const TestSocket socket;
    std::deque<Status> statuses(3000);
    for (Status& status : statuses) {
        status->lane_sent.add(1);
        status.publish(socket.fd);
    }
    for (Status& status : statuses) status->lane_sent.add(2);
    CHECK(published_bytes(socket) == 9000);
    for (Status& status : statuses) status.retire(0);
    CHECK(published_bytes(socket) == 0);
    CHECK(statuses.front()->lane_sent.get() == 3);
}

TEST_CASE("status: the board gives up its descriptor only when that helps", "[status]") {
    const TestSocket socket;
    Status status;
    status.publish(socket.fd);
    const std::uint64_t before = total_on_shm();
    status.set(Path::shm, Path::shm, Reason::none);
    status->lane_sent.add(5);
    settle_residents(Resident::Occasion::vacate);
    REQUIRE(published_bytes(socket) == 5);

    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlimit tight{static_cast<rlim_t>(board_descriptor()) + 1, limit.rlim_max};
    REQUIRE(setrlimit(RLIMIT_NOFILE, &tight) == 0);
    std::vector<int> hoard;
    for (int fd = 0; (fd = dup(socket.fd)) >= 0;) hoard.push_back(fd);
    settle_residents(Resident::Occasion::vacate);
    for (const int fd : hoard) close(fd);
    setrlimit(RLIMIT_NOFILE, &limit);
    CHECK(board_descriptor() == -1);

    status->lane_sent.add(1);
    status.publish(socket.fd);
    CHECK(published_bytes(socket) == 6);
    CHECK(total_on_shm() == before + 6);
    status.retire(0);
    CHECK(total_on_shm() == before + 6);
}

TEST_CASE("status: threads never share a record", "[status][concurrent]") {
    const TestSocket socket;
    std::atomic<int> wrong{0};
    const auto churn = [&] {
        for (int round = 0; round < 5; ++round) {
            std::deque<Status> statuses(400);
            for (Status& status : statuses) status.publish(socket.fd);
            for (Status& status : statuses) status->lane_sent.add(1);
            for (Status& status : statuses) {
                if (status->lane_sent.get() != 1) ++wrong;
                status.retire(0);
            }
        }
    };
    std::thread threads[] = {std::thread(churn), std::thread(churn), std::thread(churn)};
    for (std::thread& thread : threads) thread.join();
    CHECK(wrong == 0);
    CHECK(published_bytes(socket) == 0);
}

}  // namespace
}  // namespace rs::status
