#include "core/guest/bad_buffer.hpp"

#include <algorithm>
#include <cstring>
#include <span>

namespace rs::guest {
namespace {

bool is_in_buffers(const siginfo_t& info, const msghdr& message) {
    // An address that no page could have is not reported.
    if (info.si_code == SI_KERNEL) return true;
    // A wide access may be reported by its first byte, which is a little before the buffer.
    constexpr std::size_t widest = 64;
    const auto address = reinterpret_cast<std::uintptr_t>(info.si_addr);
    return info.si_code > 0 &&
           std::ranges::any_of(
               std::span(message.msg_iov, message.msg_iovlen), [=](const iovec& piece) {
                   return address + widest - reinterpret_cast<std::uintptr_t>(piece.iov_base) <
                          piece.iov_len + widest;
               });
}

// What the return from the handler would have put back.
void restore(const ucontext_t& context) {
#if defined(__x86_64__)
    asm volatile("ldmxcsr %0\n fldcw %1"
                 :
                 : "m"(context.uc_mcontext.fpregs->mxcsr), "m"(context.uc_mcontext.fpregs->cwd));
#endif
    std::uint64_t mask = 0;
    std::memcpy(&mask, &context.uc_sigmask, sizeof mask);
    // A signal that was deferred during this handler stays blocked.
    change_mask(SIG_SETMASK, mask | this_thread.deferred_signals);
}

}  // namespace

void throw_if_bad_buffer(const siginfo_t& info, const ucontext_t& context) {
    const msghdr* message = this_thread.copying;
    if (message == nullptr || !is_in_buffers(info, *message)) return;
    restore(context);
    throw BadBuffer{};
}

}  // namespace rs::guest
