#pragma once

#include <atomic>

#include "core/reactor/service.hpp"

namespace rs::process {

class EpollSet;

// When an epoll set's members have mirrors in the kernel: while nobody waits for it through us.
// See EpollMember.
class EpollMirrors {
public:
    explicit EpollMirrors(EpollSet& set);

    // Ask after EpollSet::hold().
    [[nodiscard]] bool wanted() const { return wanted_; }
    // Under the set's queue lock, as it comes to hold a member.
    void first_held();
    // Around a wait with our members, which must not meet a mirror.
    void begin_wait();
    void end_wait();
    [[nodiscard]] bool has_waits() const { return waits_ != 0; }
    // A wait that the kernel answers alone.
    void note_kernel_wait() {
        if (BOOST_UNLIKELY(wanted_)) wanted_ = false;
    }
    void close() { review_.cancel(); }
    void forget_parent();

private:
    reactor::Task make_review();
    void review();
    void update_members();

    EpollSet& set_;
    std::atomic<unsigned> waits_{0};
    std::atomic<bool> attended_{false};  // a wait has ended since the last review
    // Until a wait begins, and until it has removed them.
    std::atomic<bool> wanted_{true};
    std::atomic<bool> may_exist_{true};
    reactor::Task review_;
};

}  // namespace rs::process
