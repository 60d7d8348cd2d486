// Ways to read, write and close a descriptor that stay inside libc or another library.
#include <aio.h>

#include <cstdarg>
#include <cstdio>
#include <span>

#include "core/process/table.hpp"
#include "preload/entry.hpp"
#include "preload/fresh.hpp"

using namespace rs;
using namespace rs::preload;

namespace {

// False, with errno set, if the descriptor cannot work without our hooks.
bool hand_over(int fd, status::Reason reason = status::Reason::stdio) {
    return !process::is_ours(fd) ||
           to_libc([&] { return process::let_go(fd, reason) ? 0 : -EOPNOTSUPP; }) == 0;
}

void before_closing(FILE* stream) {
    if (stream == nullptr) return;
    quietly([stream] {
        process::uninstall(fileno_unlocked(stream));
        process::stdio_numbers.remove(fileno_unlocked(stream));
    });
}

bool hand_over_all(aiocb* const* list, int count) {
    for (const aiocb* request : std::span(list, std::max(count, 0))) {
        if (request != nullptr && !hand_over(request->aio_fildes, status::Reason::async_io))
            return false;
    }
    return true;
}

}  // namespace

RS_HOOK(FILE*, fdopen, (int fd, const char* mode)) {
    return hand_over(fd) ? opened(real::fdopen(fd, mode)) : nullptr;
}

#define RS_CLOSES_STREAM(name)            \
    RS_HOOK(int, name, (FILE * stream)) { \
        before_closing(stream);           \
        return real::name(stream);        \
    }
RS_CLOSES_STREAM(fclose)
RS_CLOSES_STREAM(pclose)
RS_CLOSES_STREAM(endmntent)

RS_HOOK(FILE*, freopen, (const char* path, const char* mode, FILE* stream)) {
    before_closing(stream);
    return opened(real::freopen(path, mode, stream));
}

RS_HOOK(FILE*, freopen64, (const char* path, const char* mode, FILE* stream)) {
    before_closing(stream);
    return opened(real::freopen64(path, mode, stream));
}

RS_HOOK(int, vdprintf, (int fd, const char* format, va_list arguments)) {
    return hand_over(fd) ? real::vdprintf(fd, format, arguments) : -1;
}

RS_HOOK(int, __vdprintf_chk, (int fd, int level, const char* format, va_list arguments)) {
    return hand_over(fd) ? real::__vdprintf_chk(fd, level, format, arguments) : -1;
}

RS_EXPORT(int, dprintf, (int fd, const char* format, ...)) {
    va_list arguments;
    va_start(arguments, format);
    const int result = hook_vdprintf(fd, format, arguments);
    va_end(arguments);
    return result;
}

RS_EXPORT(int, __dprintf_chk, (int fd, int level, const char* format, ...)) {
    va_list arguments;
    va_start(arguments, format);
    const int result = hook___vdprintf_chk(fd, level, format, arguments);
    va_end(arguments);
    return result;
}

// libc's own writers and readers.
#define RS_USES_DESCRIPTOR(Result, name, parameters, arguments) \
    RS_HOOK(Result, name, parameters) {                         \
        return hand_over(fd) ? real::name arguments : -1;       \
    }
RS_USES_DESCRIPTOR(int, eventfd_read, (int fd, std::uint64_t* value), (fd, value))
RS_USES_DESCRIPTOR(int, eventfd_write, (int fd, std::uint64_t value), (fd, value))

RS_HOOK(void, backtrace_symbols_fd, (void* const* frames, int count, int fd)) {
    if (hand_over(fd)) real::backtrace_symbols_fd(frames, count, fd);
}

#define RS_ASYNC_IO(name)                                             \
    RS_HOOK(int, name, (aiocb * request)) {                           \
        return hand_over_all(&request, 1) ? real::name(request) : -1; \
    }
RS_ASYNC_IO(aio_read)
RS_ASYNC_IO(aio_read64)
RS_ASYNC_IO(aio_write)
RS_ASYNC_IO(aio_write64)

RS_HOOK(int, lio_listio, (int mode, aiocb* const* list, int count, sigevent* event)) {
    return hand_over_all(list, count) ? real::lio_listio(mode, list, count, event) : -1;
}

RS_HOOK(int, lio_listio64, (int mode, aiocb* const* list, int count, sigevent* event)) {
    return hand_over_all(list, count) ? real::lio_listio64(mode, list, count, event) : -1;
}
