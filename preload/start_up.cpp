// Loading and unloading, and the allocator behind the library's own `new`.
#include <dlfcn.h>

#include <algorithm>

#include "core/guest/heap.hpp"
#include "core/guest/loaded_object.hpp"
#include "core/process/sockets.hpp"
#include "preload/entry.hpp"
#include "preload/hooks.hpp"

// The linker defines these around the section that RS_NEXT fills.
extern "C" {
extern rs::preload::NextSymbol next_symbols_begin[] __asm__("__start_rs_next");
extern rs::preload::NextSymbol next_symbols_end[] __asm__("__stop_rs_next");
}

namespace rs::preload {
namespace {

long not_implemented() {
    return fail(ENOSYS);
}

[[gnu::constructor]] void load() {
    quietly([] {
        resolve_next_symbols();
        publish_next_calls();
        if (!takes_part()) return say_why_not(process::refusal_of_program());
        follow_forks();
        process::adopt_datagram_sockets();
    });
}

[[gnu::destructor]] void unload() {
    quietly(process::before_exit);
}

void* allocate_or_throw(std::size_t size, std::size_t alignment) {
    void* memory = guest::allocate(size, alignment);
    if (memory == nullptr) throw std::bad_alloc();
    return memory;
}

constexpr std::size_t default_alignment = alignof(std::max_align_t);

}  // namespace

void* NextSymbol::resolve() {
    void* found = guest::next_dlsym()(RTLD_NEXT, name);
    if (found == nullptr) {
        dlerror();  // an older libc; the program must not find our error
        found = reinterpret_cast<void*>(not_implemented);
    } else if (const guest::LoadedObject* glibc = guest::glibc_object_of(found)) {
        // Before glibc 2.36, RTLD_NEXT gives the oldest version.
        if (void* newest = glibc->function(name)) found = newest;
    }
    // Another thread may have found it, and since pointed libc's entry at our hook.
    void* known = nullptr;
    return address.compare_exchange_strong(known, found) ? found : known;
}

bool NextSymbol::exists() {
    return get() != reinterpret_cast<void*>(not_implemented);
}

bool NextSymbol::is_neighbours() {
    return exists() && guest::glibc_object_of(get()) == nullptr;
}

std::span<NextSymbol> next_symbols() {
    return {+next_symbols_begin, +next_symbols_end};
}

bool is_defined_by_neighbour(std::string_view name) {
    return std::ranges::any_of(next_symbols(), [name](NextSymbol& symbol) {
        return symbol.name == name && symbol.is_neighbours();
    });
}

void resolve_next_symbols() {
    // dlsym is slow, and more so when it fails. A function that libc lacks waits until it is
    // called.
    for (NextSymbol& symbol : next_symbols()) {
        void* known = symbol.address;
        void* glibcs = known == nullptr ? guest::glibc_function(symbol.name) : nullptr;
        if (glibcs == nullptr) continue;
        if (guest::may_be_defined_between(symbol.name)) {
            symbol.resolve();
        } else {
            symbol.address.compare_exchange_strong(known, glibcs);
        }
    }
}

}  // namespace rs::preload

// gcc's AddressSanitizer refuses to start behind another library, unless it is told that it may.
// It still sees every call: see role.cpp.
RS_EXPORT(const char*, __asan_default_options, ()) {
    return "verify_asan_link_order=0";
}

// Hidden by the export map, so the program keeps its own. The array and sized forms call these.
using rs::preload::allocate_or_throw;
using rs::preload::default_alignment;

void* operator new(std::size_t size) {
    return allocate_or_throw(size, default_alignment);
}
void* operator new(std::size_t size, std::align_val_t alignment) {
    return allocate_or_throw(size, static_cast<std::size_t>(alignment));
}
// Throwing would call malloc.
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
    return rs::guest::allocate(size, default_alignment);
}
void* operator new[](std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
    return rs::guest::allocate(size, default_alignment);
}
void* operator new(std::size_t size, std::align_val_t alignment,
                   const std::nothrow_t& /*tag*/) noexcept {
    return rs::guest::allocate(size, static_cast<std::size_t>(alignment));
}
void operator delete(void* memory) noexcept {
    rs::guest::deallocate(memory);
}
void operator delete(void* memory, std::size_t /*size*/) noexcept {
    rs::guest::deallocate(memory);
}
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept {
    rs::guest::deallocate(memory);
}
void operator delete(void* memory, std::size_t /*size*/, std::align_val_t /*alignment*/) noexcept {
    rs::guest::deallocate(memory);
}
