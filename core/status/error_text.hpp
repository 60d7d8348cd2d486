#pragma once

#include <cstdio>
#include <cstring>

namespace rs::status {

// The words for a positive errno value.
inline const char* error_text(int error) {
    // strerror takes the locale's locks.
#if __GLIBC_PREREQ(2, 32)
    const char* text = strerrordesc_np(error);
#else
    const char* text = error >= 0 && error < _sys_nerr ? _sys_errlist[error] : nullptr;
#endif
    return text != nullptr ? text : "Unknown error";
}

}  // namespace rs::status
