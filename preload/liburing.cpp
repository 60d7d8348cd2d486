// liburing makes its system calls inline, so its own entry points are hooked. Requests are looked
// at as they are submitted. Any other way to give a ring a descriptor costs the process its lanes.
#include <dlfcn.h>

#include <algorithm>
#include <string_view>

#include "core/guest/loaded_object.hpp"
#include "core/process/ring.hpp"
#include "preload/entry.hpp"

using namespace rs;
using namespace rs::preload;

namespace {

// The start of `struct io_uring` in liburing.so.2, which programs have compiled into them.
struct LibraryRing {
    const unsigned* kernel_head;
    const unsigned* kernel_tail;
    const unsigned* mask;
    const void* other_queue_words[4];
    io_uring_sqe* requests;
    unsigned submitted;
    unsigned filled;
    std::byte rest_of_queues[120];
    unsigned flags;
    int fd;
    unsigned features;
};
static_assert(offsetof(LibraryRing, flags) == 192);

// Every argument of these functions fits a register, and none has more than six.
using Word = std::uintptr_t;
using LibraryCall = int (*)(void*, Word, Word, Word, Word, Word);

// It may have been loaded where RTLD_NEXT does not look.
LibraryCall find_in_liburing(const char* name, std::atomic<void*>& known) {
    void* function = known;
    if (function == nullptr) function = guest::next_dlsym()(RTLD_NEXT, name);
    for (const char* library : {"liburing.so.2", "liburing.so.1", "liburing-ffi.so.2"}) {
        if (function != nullptr) break;
        if (void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD))
            function = guest::next_dlsym()(handle, name);
    }
    // So that it is never unloaded.
    Dl_info place{};
    if (known == nullptr && function != nullptr && dladdr(function, &place) != 0)
        dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    known = function;
    return reinterpret_cast<LibraryCall>(function);
}

// Whether this release submits only through our hooks.
bool is_known_release(const void* function) {
    const auto library = guest::LoadedObject::containing(function);
    const auto self = guest::LoadedObject::containing(&role);
    return library.has_soname("liburing.so.2") &&
           std::ranges::all_of(library.functions(), [&](const auto& each) {
               const std::string_view name = each.name;
               const bool submits = name.find("submit") != std::string_view::npos ||
                                    name.find("enter") != std::string_view::npos;
               return !submits || self.function(each.name) != nullptr;
           });
}

constinit std::atomic<bool> rings_are_watched{true};

void stop_watching_rings() {
    rings_are_watched = false;
    process::give_up_on_rings();
}

void library_ring_created(const void* function, const LibraryRing& ring) {
    // Without this feature, a wait with a time-out submits too.
    constexpr unsigned feature_ext_arg = 1U << 8;
    if (!is_known_release(function) || (ring.features & feature_ext_arg) == 0)
        stop_watching_rings();
}

void before_submitting(const LibraryRing& ring) {
    if (!rings_are_watched) return;
    // It may have been made by syscall() and io_uring_queue_mmap.
    if (!process::is_plain_ring(ring.flags)) return stop_watching_rings();
    for (unsigned place = ring.submitted; place != ring.filled; ++place)
        process::review_library_request(ring.requests[place & *ring.mask]);
}

}  // namespace

// `before` runs before liburing's function, and `after` if that has succeeded.
#define RS_LIBURING(name, before, after)                                               \
    RS_EXPORT(int, name, (void* first, Word second, Word c, Word d, Word e, Word f)) { \
        static constinit std::atomic<void*> known{nullptr};                            \
        const LibraryCall function = find_in_liburing(#name, known);                   \
        if (function == nullptr) return -ENOSYS;                                       \
        if (takes_part()) quietly([&] { before; });                                    \
        const int result = function(first, second, c, d, e, f);                        \
        if (result >= 0 && takes_part()) quietly([&] { after; });                      \
        return result;                                                                 \
    }

#define RS_MAKES_RING(name) \
    RS_LIBURING(name, {}, library_ring_created(known, *reinterpret_cast<LibraryRing*>(second)))
RS_MAKES_RING(io_uring_queue_init)
RS_MAKES_RING(io_uring_queue_init_params)
RS_LIBURING(io_uring_queue_init_mem, {}, stop_watching_rings())
RS_LIBURING(io_uring_setup, {}, stop_watching_rings())

#define RS_SUBMITS(name) RS_LIBURING(name, before_submitting(*static_cast<LibraryRing*>(first)), {})
RS_SUBMITS(io_uring_submit)
RS_SUBMITS(io_uring_submit_and_get_events)
RS_SUBMITS(io_uring_submit_and_wait)
RS_SUBMITS(io_uring_submit_and_wait_min_timeout)
RS_SUBMITS(io_uring_submit_and_wait_reg)
RS_SUBMITS(io_uring_submit_and_wait_timeout)

#define RS_HIDES_REQUESTS(name) RS_LIBURING(name, stop_watching_rings(), {})
RS_HIDES_REQUESTS(io_uring_enter)
RS_HIDES_REQUESTS(io_uring_enter2)
RS_HIDES_REQUESTS(io_uring_register)
RS_HIDES_REQUESTS(io_uring_register_files)
RS_HIDES_REQUESTS(io_uring_register_files_sparse)
RS_HIDES_REQUESTS(io_uring_register_files_tags)
