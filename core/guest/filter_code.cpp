#include "core/guest/filter_code.hpp"

#include <cstdint>
#include <cstring>
#include <optional>

namespace rs::guest {
namespace {

using Word = std::uint32_t;

bool is_fatal(Word answer) {
    switch (answer & SECCOMP_RET_ACTION_FULL) {
        case SECCOMP_RET_ALLOW:
        case SECCOMP_RET_LOG:
        case SECCOMP_RET_TRACE:
        case 0x7fc00000U:  // SECCOMP_RET_USER_NOTIF, which RHEL 8's headers may lack
        case SECCOMP_RET_ERRNO:
            return false;
        default:
            return true;
    }
}

// Empty after a division by zero, which ends the filter with the answer 0.
std::optional<Word> compute(unsigned operation, Word a, Word b) {
    // clang-format off
    switch (operation) {
        case BPF_ADD: return a + b;
        case BPF_SUB: return a - b;
        case BPF_MUL: return a * b;
        case BPF_DIV: return b != 0 ? std::optional(a / b) : std::nullopt;
        case BPF_AND: return a & b;
        case BPF_OR:  return a | b;
        case BPF_XOR: return a ^ b;
        case BPF_LSH: return a << b % 32;
        case BPF_RSH: return a >> b % 32;
        default:      return -a;
    }
    // clang-format on
}

Word jump_length(const sock_filter& step, Word a, Word b) {
    // clang-format off
    switch (BPF_OP(step.code)) {
        case BPF_JA:  return step.k;
        case BPF_JEQ: return a == b ? step.jt : step.jf;
        case BPF_JGT: return a > b ? step.jt : step.jf;
        case BPF_JGE: return a >= b ? step.jt : step.jf;
        default:      return (a & b) != 0 ? step.jt : step.jf;
    }
    // clang-format on
}

}  // namespace

bool filter_kills(std::span<const sock_filter> code, const seccomp_data& call) {
    Word data[sizeof call / sizeof(Word)];
    std::memcpy(data, &call, sizeof call);
    Word memory[BPF_MEMWORDS]{};
    Word a = 0;
    Word x = 0;
    for (std::size_t at = 0; at < code.size(); ++at) {
        const sock_filter& step = code[at];
        const unsigned kind = BPF_CLASS(step.code);
        Word& cell = memory[step.k % BPF_MEMWORDS];
        const Word operand = BPF_SRC(step.code) == BPF_X ? x : step.k;
        if (kind == BPF_RET) return is_fatal(BPF_RVAL(step.code) == BPF_A ? a : step.k);
        if (kind == BPF_LD || kind == BPF_LDX) {
            const unsigned mode = BPF_MODE(step.code);
            if (mode == BPF_ABS && step.k >= sizeof call) return false;
            Word& target = kind == BPF_LD ? a : x;
            target = step.k;
            if (mode == BPF_ABS) target = data[step.k / sizeof(Word)];
            if (mode == BPF_MEM) target = cell;
            if (mode == BPF_LEN) target = sizeof call;
        } else if (kind == BPF_ST || kind == BPF_STX) {
            cell = kind == BPF_ST ? a : x;
        } else if (kind == BPF_JMP) {
            at += jump_length(step, a, operand);
        } else if (kind == BPF_ALU) {
            const std::optional<Word> result = compute(BPF_OP(step.code), a, operand);
            if (!result) return true;
            a = *result;
        } else {
            BPF_MISCOP(step.code) == BPF_TAX ? x = a : a = x;
        }
    }
    return false;
}

}  // namespace rs::guest
