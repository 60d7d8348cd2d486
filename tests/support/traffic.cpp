#include "tests/support/traffic.hpp"

#include <sys/uio.h>

#include "tests/support/lane.hpp"
#include "tests/support/net.hpp"

namespace rs::test {
namespace {

constexpr unsigned largest_size_bits = 18;

long transfer(bool sending, int fd, char* bytes, std::size_t size, int flags, Random& random) {
    if (random.one_in(2)) {
        return result(sending ? send(fd, bytes, size, flags) : recv(fd, bytes, size, flags));
    }
    const std::size_t cut = random.below(size + 1);
    iovec pieces[] = {{bytes, cut}, {bytes + cut, size - cut}};
    msghdr message = message_of(pieces, 2);
    return result(sending ? sendmsg(fd, &message, flags) : recvmsg(fd, &message, flags));
}

}  // namespace

Traffic::Traffic(int fd, std::uint64_t seed, Progress& progress)
    : fd_(fd),
      progress_(progress),
      send_random_(seed),
      receive_random_(~seed),
      size_bits_(send_random_.one_in(2) ? 10 : largest_size_bits),
      buffer_(std::size_t{1} << largest_size_bits, '\0') {}

long Traffic::send_some(int flags) {
    const std::string_view bytes = pattern(progress_.sent, send_random_.size(size_bits_));
    const long sent = transfer(true, fd_, const_cast<char*>(bytes.data()), bytes.size(),
                               flags | MSG_NOSIGNAL, send_random_);
    if (sent > 0) progress_.sent += sent;
    return sent;
}

long Traffic::receive_some(int flags) {
    const bool peek = receive_random_.one_in(8);
    const long got = transfer(false, fd_, buffer_.data(), receive_random_.size(largest_size_bits),
                              flags | (peek ? MSG_PEEK : 0), receive_random_);
    if (got <= 0) return got;
    verify(progress_.received, {buffer_.data(), static_cast<std::size_t>(got)});
    if (!peek) progress_.received += got;
    return got;
}

void Traffic::maybe_return() {
    const Info now = info(fd_);
    const bool on_lane = now.send_path == expected_path();
    if (on_lane && !on_lane_) {
        ++progress_.promotions;
        received_at_promotion_ = now.lane_received;
    }
    on_lane_ = on_lane && lane_expected();
    // On a busy machine, a lane could otherwise be gone before its reader has run.
    const bool in_use = on_lane && now.lane_received != received_at_promotion_;
    if (send_random_.one_in(in_use ? 40 : 1000)) request_return(fd_);
}

std::uint64_t first_seed() {
    return setting("RSTEST_SEED", 1);
}

}  // namespace rs::test
