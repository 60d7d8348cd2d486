#include <fcntl.h>

#include <bit>
#include <boost/container/small_vector.hpp>

#include "core/base/on_jump.hpp"
#include "core/guest/small_file.hpp"
#include "core/process/poll.hpp"
#include "core/process/sockets.hpp"

namespace rs::process {
namespace {

using Word = unsigned long;
constexpr int word_bits = 8 * sizeof(Word);

// What select asks of poll for each set, and the answers that count as ready.
struct Meaning {
    fd_set* SelectSets::*set;
    short asked;
    short ready;
};

constexpr Meaning meanings[] = {
    {&SelectSets::read, POLLIN, POLLIN | POLLHUP | POLLERR | POLLNVAL},
    {&SelectSets::write, POLLOUT, POLLOUT | POLLERR | POLLNVAL},
    {&SelectSets::except, POLLPRI, POLLPRI | POLLNVAL},
};

// Not FD_ISSET: a set may be longer than FD_SETSIZE.
Word* words_of(const SelectSets& sets, const Meaning& meaning) {
    return reinterpret_cast<Word*>(sets.*meaning.set);
}

Word bit_of(int fd) {
    return Word{1} << (fd % word_bits);
}

template <typename Visit>
void for_each_fd(const SelectSets& sets, int end, Visit visit) {
    for (int base = 0; base < end; base += word_bits) {
        Word any = 0;
        for (const Meaning& meaning : meanings) {
            if (const Word* words = words_of(sets, meaning)) any |= words[base / word_bits];
        }
        for (; any != 0; any &= any - 1) {
            if (const int fd = base + std::countr_zero(any); fd < end) visit(fd);
        }
    }
}

short events_for(const SelectSets& sets, int fd) {
    int events = 0;
    for (const Meaning& meaning : meanings) {
        const Word* words = words_of(sets, meaning);
        if (words != nullptr && (words[fd / word_bits] & bit_of(fd)) != 0) events |= meaning.asked;
    }
    return static_cast<short>(events);
}

bool counts(const pollfd& request, const Meaning& meaning) {
    return (request.events & meaning.asked) != 0 && (request.revents & meaning.ready) != 0;
}

struct Requests : boost::container::small_vector<pollfd, 8> {
    void end() { free_storage(*this); }
};

// How many bits the answer has, or -EBADF if a descriptor was closed from the start. Drops those
// whose hang-up select does not report, which would keep poll from waiting.
int tally(std::span<pollfd> requests, bool has_waited) {
    int total = 0;
    for (pollfd& request : requests) {
        if ((request.revents & POLLNVAL) != 0 && !has_waited) return -EBADF;
        const int before = total;
        for (const Meaning& meaning : meanings) total += counts(request, meaning);
        if (total == before && request.revents != 0) request.fd = -1;
    }
    return total;
}

void store(const SelectSets& sets, std::span<const pollfd> requests) {
    for (const Meaning& meaning : meanings) {
        Word* words = words_of(sets, meaning);
        if (words == nullptr) continue;
        std::fill_n(words, (sets.count + word_bits - 1) / word_bits, 0);
        for (const pollfd& request : requests) {
            if (counts(request, meaning)) words[request.fd / word_bits] |= bit_of(request.fd);
        }
    }
}

}  // namespace

// The kernel's table holds the program's highest descriptor, and its length is a power of two.
int safe_select_count(int count) {
    if (count <= FD_SETSIZE || descriptions.end() == 0) return count;
    if (!guest::is_internal(count - 1) && sys::call(SYS_fcntl, count - 1, F_GETFD) >= 0)
        return count;
    const int end = is_filtered() ? -1 : guest::end_of_programs_descriptors(FD_SETSIZE);
    if (end >= 0) return std::min(count, static_cast<int>(std::bit_ceil<unsigned>(end)));
    // Without /proc: one who names the limit has not counted.
    if (static_cast<rlim_t>(count) < guest::descriptor_limit()) return count;
    return std::min(count, std::max(FD_SETSIZE, descriptions.end()));
}

bool any_is_ours(const SelectSets& sets) {
    bool found = false;
    for_each_fd(sets, std::min(sets.count, descriptions.end()),
                [&](int fd) { found = found || is_ours(fd); });
    return found;
}

int select(const SelectSets& sets, const WaitLimits& limits, timeval* left, Attempt direct) {
    std::size_t count = 0;
    for_each_fd(sets, sets.count, [&](int /*fd*/) { ++count; });
    Requests requests;
    const base::OnJump on_jump(requests, false);
    requests.reserve(count);
    for_each_fd(sets, sets.count, [&](int fd) {
        requests.push_back({fd, events_for(sets, fd), 0});
    });

    const bool timed = limits.timeout != nullptr;
    timespec timeout = timed ? *limits.timeout : timespec{};
    const base::Time deadline =
        timed && base::is_valid(timeout) ? base::now() + base::to_duration(timeout) : base::never;
    bool was_direct = false;
    const auto note_direct = [&] {
        was_direct = true;
        return direct();
    };
    for (bool has_waited = false;; has_waited = true) {
        const int polled = poll(requests.data(), count, {timed ? &timeout : nullptr, limits.mask},
                                note_direct, &has_waited);
        if (was_direct) return polled;
        if (timed) timeout = base::time_left(deadline);
        if (left != nullptr) *left = {timeout.tv_sec, timeout.tv_nsec / 1000};
        const int result = polled < 0 ? polled : tally({requests.data(), count}, has_waited);
        if (result == 0 && polled != 0) continue;
        if (result >= 0) store(sets, {requests.data(), count});
        return result;
    }
}

}  // namespace rs::process
