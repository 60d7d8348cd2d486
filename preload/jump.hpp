// Entry points that leave no frame on the stack.
#pragma once

#if defined(__x86_64__)
// One register is pushed twice, which aligns the stack.
#define RS_CALL_THEN_JUMP(function)                                                           \
    "endbr64\n"                                                                               \
    ".irp r, rdi, rsi, rdx, rcx, r8, r9, r9\n push %\\r\n .cfi_adjust_cfa_offset 8\n .endr\n" \
    "call " function                                                                          \
    "\n"                                                                                      \
    ".irp r, r9, r9, r8, rcx, rdx, rsi, rdi\n pop %\\r\n .cfi_adjust_cfa_offset -8\n .endr\n" \
    "jmp *%rax\n"
#else
#define RS_CALL_THEN_JUMP(function)                                             \
    "hint 34\n"                                                                 \
    "stp x29, x30, [sp, -80]!\n .cfi_def_cfa_offset 80\n .cfi_offset 30, -72\n" \
    "stp x0, x1, [sp, 16]\n stp x2, x3, [sp, 32]\n"                             \
    "stp x4, x5, [sp, 48]\n stp x6, x7, [sp, 64]\n"                             \
    "bl " function                                                              \
    "\n"                                                                        \
    "mov x16, x0\n ldp x0, x1, [sp, 16]\n ldp x2, x3, [sp, 32]\n"               \
    "ldp x4, x5, [sp, 48]\n ldp x6, x7, [sp, 64]\n"                             \
    "ldp x29, x30, [sp], 80\n .cfi_def_cfa_offset 0\n .cfi_restore 30\n"        \
    "br x16\n"
#endif

// Defines and exports `name`, which takes integers or pointers. The body that follows gets them,
// and returns the function to which the entry point then jumps with them.
#define RS_JUMPS(name, parameters)                                                                 \
    asm(".pushsection .text\n .balign 16\n .globl " #name "\n .type " #name ", %function\n" #name  \
        ":\n .cfi_startproc\n" RS_CALL_THEN_JUMP("rs_before_" #name) ".cfi_endproc\n .size " #name \
                                                                     ", . - " #name                \
                                                                     "\n .popsection");            \
    extern "C" [[gnu::used]] void* rs_before_##name parameters
