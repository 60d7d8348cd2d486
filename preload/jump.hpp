// Entry points that leave no frame on the stack.
#pragma once

#if defined(__x86_64__)
#define RS_CALL_THEN_JUMP(function)                                                 \
    "endbr64\n"                                                                     \
    "push %rdi\n .cfi_adjust_cfa_offset 8\n push %rsi\n .cfi_adjust_cfa_offset 8\n" \
    "push %rdx\n .cfi_adjust_cfa_offset 8\n"                                        \
    "call " function                                                                \
    "\n"                                                                            \
    "pop %rdx\n .cfi_adjust_cfa_offset -8\n pop %rsi\n .cfi_adjust_cfa_offset -8\n" \
    "pop %rdi\n .cfi_adjust_cfa_offset -8\n"                                        \
    "jmp *%rax\n"
#else
#define RS_CALL_THEN_JUMP(function)                                             \
    "hint 34\n"                                                                 \
    "stp x29, x30, [sp, -48]!\n .cfi_def_cfa_offset 48\n .cfi_offset 30, -40\n" \
    "stp x0, x1, [sp, 16]\n str x2, [sp, 32]\n"                                 \
    "bl " function                                                              \
    "\n"                                                                        \
    "mov x16, x0\n ldp x0, x1, [sp, 16]\n ldr x2, [sp, 32]\n"                   \
    "ldp x29, x30, [sp], 48\n .cfi_def_cfa_offset 0\n .cfi_restore 30\n"        \
    "br x16\n"
#endif

// Defines and exports `name`, which takes up to three integers or pointers. The body that follows
// gets them, and returns the function to which the entry point then jumps with them.
#define RS_JUMPS(name, parameters)                                                                 \
    asm(".pushsection .text\n .balign 16\n .globl " #name "\n .type " #name ", %function\n" #name  \
        ":\n .cfi_startproc\n" RS_CALL_THEN_JUMP("rs_before_" #name) ".cfi_endproc\n .size " #name \
                                                                     ", . - " #name                \
                                                                     "\n .popsection");            \
    extern "C" [[gnu::used]] void* rs_before_##name parameters
