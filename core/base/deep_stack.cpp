#include "core/base/deep_stack.hpp"

#include "core/base/pages.hpp"

// Not swapcontext, whose two contexts alone take 2 to 9 KiB of the stack that is short.
extern "C" [[gnu::visibility("hidden")]] void rs_call_on_stack(void* argument,
                                                               void (*function)(void*), void* top);

asm(R"(
    .pushsection .text
    .balign 16
    .globl rs_call_on_stack
    .hidden rs_call_on_stack
    .type rs_call_on_stack, %function
rs_call_on_stack:
    .cfi_startproc
)"
#if defined(__x86_64__)
    R"(
    push %rbp
    .cfi_def_cfa_offset 16
    .cfi_offset %rbp, -16
    mov %rsp, %rbp
    .cfi_def_cfa_register %rbp
    mov %rdx, %rsp
    call *%rsi
    leave
    .cfi_def_cfa %rsp, 8
    ret
)"
#else
    R"(
    stp x29, x30, [sp, -16]!
    .cfi_def_cfa_offset 16
    .cfi_offset 29, -16
    .cfi_offset 30, -8
    mov x29, sp
    .cfi_def_cfa_register 29
    mov sp, x2
    blr x1
    mov sp, x29
    ldp x29, x30, [sp], 16
    .cfi_def_cfa sp, 0
    ret
)"
#endif
    R"(
    .cfi_endproc
    .size rs_call_on_stack, . - rs_call_on_stack
    .popsection
)");

namespace rs::base {

void call_on_deep_stack(void (*function)(void*), void* argument) {
    constexpr std::size_t size = 128 << 10;
    std::byte* const stack = map_pages(size);
    if (stack == nullptr) return function(argument);
    rs_call_on_stack(argument, function, stack + size);
    sys::call(SYS_munmap, stack, size);
}

}  // namespace rs::base
