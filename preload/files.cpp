// Other calls that make descriptors. Ours must never cause their EMFILE, nor be taken for theirs.
#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <csignal>
#include <cstdarg>
#include <cstdio>

#include "preload/entry.hpp"
#include "preload/fresh.hpp"

using namespace rs::preload;

namespace {

int number_of(FILE* stream) {
    return fileno(opened(stream));
}

}  // namespace

#define RS_MAKES_DESCRIPTOR(name, parameters, arguments)                  \
    RS_HOOK(int, name, parameters) {                                      \
        return new_file(with_room([&] { return real::name arguments; })); \
    }

#define RS_MAKES_PAIR(name, parameters, arguments)                          \
    RS_HOOK(int, name, parameters) {                                        \
        const int result = with_room([&] { return real::name arguments; }); \
        if (result == 0) std::for_each(ends, ends + 2, new_file);           \
        return result;                                                      \
    }

#define RS_OPENS(name, parameters, ...)                                                   \
    RS_HOOK(int, name, parameters) {                                                      \
        va_list arguments;                                                                \
        va_start(arguments, flags);                                                       \
        const mode_t mode = __OPEN_NEEDS_MODE(flags) ? va_arg(arguments, mode_t) : 0;     \
        va_end(arguments);                                                                \
        return new_file(with_room([&] { return real::name(__VA_ARGS__, flags, mode); })); \
    }

#define RS_MAKES_STREAM(Type, name, parameters, arguments, descriptor_of)                 \
    RS_HOOK(Type*, name, parameters) {                                                    \
        auto* stream =                                                                    \
            with_room([&] { return real::name arguments; }, static_cast<Type*>(nullptr)); \
        if (stream != nullptr) new_file(descriptor_of(stream));                           \
        return stream;                                                                    \
    }

RS_OPENS(open, (const char* path, int flags, ...), path)
RS_OPENS(open64, (const char* path, int flags, ...), path)
RS_OPENS(openat, (int directory, const char* path, int flags, ...), directory, path)
RS_OPENS(openat64, (int directory, const char* path, int flags, ...), directory, path)
RS_MAKES_DESCRIPTOR(__open_2, (const char* path, int flags), (path, flags))
RS_MAKES_DESCRIPTOR(__open64_2, (const char* path, int flags), (path, flags))
RS_MAKES_DESCRIPTOR(__openat_2, (int directory, const char* path, int flags),
                    (directory, path, flags))
RS_MAKES_DESCRIPTOR(__openat64_2, (int directory, const char* path, int flags),
                    (directory, path, flags))
RS_MAKES_DESCRIPTOR(creat, (const char* path, mode_t mode), (path, mode))
RS_MAKES_DESCRIPTOR(creat64, (const char* path, mode_t mode), (path, mode))
RS_MAKES_PAIR(pipe, (int* ends), (ends))
RS_MAKES_PAIR(pipe2, (int* ends, int flags), (ends, flags))
RS_MAKES_PAIR(socketpair, (int domain, int type, int protocol, int* ends),
              (domain, type, protocol, ends))
RS_MAKES_DESCRIPTOR(eventfd, (unsigned count, int flags), (count, flags))
RS_MAKES_DESCRIPTOR(signalfd, (int fd, const sigset_t* mask, int flags), (fd, mask, flags))
RS_MAKES_DESCRIPTOR(timerfd_create, (int clock, int flags), (clock, flags))
RS_MAKES_DESCRIPTOR(inotify_init1, (int flags), (flags))
RS_MAKES_DESCRIPTOR(memfd_create, (const char* name, unsigned flags), (name, flags))
RS_MAKES_STREAM(FILE, fopen, (const char* path, const char* mode), (path, mode), number_of)
RS_MAKES_STREAM(FILE, fopen64, (const char* path, const char* mode), (path, mode), number_of)
RS_MAKES_STREAM(FILE, tmpfile, (), (), number_of)
RS_MAKES_STREAM(FILE, tmpfile64, (), (), number_of)
RS_MAKES_STREAM(DIR, opendir, (const char* path), (path), dirfd)
