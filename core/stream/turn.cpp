#include "core/stream/turn.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>

#include "core/base/sys.hpp"
#include "core/guest/small_file.hpp"
#include "core/stream/custody.hpp"

namespace rs::stream {
namespace {

using Turns = SharedLane::Turns;

// Each turn has a record lock on the socket, far from any that a program would take. The kernel
// releases it at its process's death. Its length is the id of the thread that has it.
struct flock lock_for(unsigned turn, short type, long thread) {
    const off_t start = custody::first_lock + (off_t{turn} << 32);
    return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = thread, .l_pid = 0};
}

enum class Holder : std::uint8_t { none, stopped, may_be_sending };

Holder holder_of(int fd, unsigned turn) {
    struct flock lock = lock_for(turn, F_WRLCK, 1);
    if (sys::call(SYS_fcntl, fd, F_GETLK, &lock) < 0 || lock.l_type == F_UNLCK) return Holder::none;
    char path[48];
    static_cast<void>(
        std::snprintf(path, sizeof path, "/proc/%d/task/%ld/stat", lock.l_pid, lock.l_len));
    char buffer[64];
    const std::string_view line = guest::read_file(path, buffer);
    const std::string_view state = line.substr(std::min(line.rfind(')'), line.size()), 3);
    // A send that does not block is never in these states. The last is a frozen cgroup's.
    return state == ") T" || state == ") t" || state == ") S" ? Holder::stopped
                                                              : Holder::may_be_sending;
}

}  // namespace

Turn::Turn(int fd, Turns& turns, bool contested)
    : fd_(fd), turns_(turns), number_(current()), taken_(!contested || take()) {}

Turn::~Turn() {
    const struct flock all = lock_for(number_, F_UNLCK, INT32_MAX);
    if (locked_) sys::call(SYS_fcntl, fd_, F_SETLK, &all);
}

unsigned Turn::current() const {
    return std::clamp(turns_.current.load(), Turns::first, Turns::last);
}

bool Turn::lock() {
    const struct flock ours = lock_for(number_, F_WRLCK, sys::call(SYS_gettid));
    const long result = sys::call(SYS_fcntl, fd_, F_SETLK, &ours);
    return locked_ = result != -EAGAIN && result != -EACCES;
}

bool Turn::take() {
    if (!lock()) {
        if (number_ == Turns::last || holder_of(fd_, number_) != Holder::stopped) return false;
        std::size_t theirs = number_++;
        turns_.current.compare_exchange_strong(theirs, number_);
        if (!lock()) return false;
    }
    // One may have continued, and begun its send, just before it lost its turn.
    for (unsigned earlier = Turns::first; earlier < number_; ++earlier) {
        if (holder_of(fd_, earlier) == Holder::may_be_sending) return false;
    }
    return true;
}

msghdr Turn::ticket() const {
    msghdr message{};
    message.msg_control = &turns_;
    message.msg_controllen = number_;
    return message;
}

}  // namespace rs::stream
