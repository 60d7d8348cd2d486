#include "core/guest/settings.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "core/base/sys.hpp"
#include "core/guest/fork.hpp"

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void* __libc_stack_end;

namespace rs::guest {
namespace {

// From argv[1] on. A hook may need them before our constructor is given them. The kernel put argv
// where the stack began, and the loader, if it was run by name, has skipped some.
const char* const* arguments() {
    const auto* const* word = static_cast<const char* const*>(__libc_stack_end) + 1;
    while (*word != nullptr && *word != program_invocation_name) ++word;
    return *word == nullptr ? nullptr : word + 1;
}

// Never destroyed: hooks run after destructors.
struct StartUp {
    config::Settings settings;
    struct stat first_stderr {};
    std::array<char, 16> first_name{};

    StartUp() {
        sys::call(SYS_newfstatat, STDERR_FILENO, "", &first_stderr, AT_EMPTY_PATH);
        try {
            settings = config::load(program_invocation_name, environ, arguments());
        } catch (const std::bad_alloc&) {
            settings.matches.clear();
        }
        if (settings.print_stats) sys::call(SYS_prctl, PR_GET_NAME, first_name.data());
    }
};

alignas(StartUp) constinit std::byte start_up_storage[sizeof(StartUp)]{};
constinit std::atomic<std::uint32_t> start_up_epoch{0};
constinit std::atomic<const StartUp*> start_up_result{nullptr};

[[gnu::hot]] const StartUp& start_up() {
    if (BOOST_UNLIKELY(start_up_result.load(std::memory_order_acquire) == nullptr)) {
        build_once(start_up_epoch, start_up_storage,
                   [](void* storage) { start_up_result = new (storage) StartUp(); });
    }
    return *start_up_result.load(std::memory_order_acquire);
}

}  // namespace

[[gnu::hot]] const config::Settings& settings() {
    return start_up().settings;
}

const struct stat& first_stderr() {
    return start_up().first_stderr;
}

const std::array<char, 16>& first_name() {
    return start_up().first_name;
}

}  // namespace rs::guest
