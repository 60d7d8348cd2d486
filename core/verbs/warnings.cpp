#include "core/verbs/warnings.hpp"

#include <cstdio>
#include <string_view>

#include "core/guest/loaded_object.hpp"
#include "core/guest/thread.hpp"
#include "core/status/log.hpp"

namespace rs::verbs {
namespace {

// What libibverbs takes for stderr.
constinit FILE* warnings = nullptr;

ssize_t pass_on(void* /*cookie*/, const char* bytes, std::size_t size) {
    if (guest::this_thread.foreign_depth == 0)
        return static_cast<ssize_t>(std::fwrite(bytes, 1, size, stderr));
    const std::string_view text(bytes, size);
    const std::string_view line = text.substr(0, text.find('\n'));
    status::log_info("%.*s", static_cast<int>(line.size()), line.data());
    return static_cast<ssize_t>(size);
}

}  // namespace

bool divert_warnings(const void* function) {
    if (warnings == nullptr) {
        warnings = fopencookie(nullptr, "w", {nullptr, pass_on, nullptr, nullptr});
        if (warnings == nullptr) return false;
        std::setbuf(warnings, nullptr);
    }
    guest::LoadedObject::containing(function).rebind("stderr", &warnings);
    return true;
}

}  // namespace rs::verbs
