// Look-ups that would skip our hooks: in a library loaded with RTLD_DEEPBIND, on a handle of
// libc's, or by version. Each needs dlopen or dlvsym, so before the first of those, libc's own
// symbol table is pointed at the hooks. A program that calls neither pays nothing. RTLD_NEXT, in a
// library that comes after ours, needs only dlsym, and gets the hook from that. So does a look-up
// on a handle of liburing's.
#include <dlfcn.h>

#include <algorithm>
#include <string_view>

#include "core/guest/fork.hpp"
#include "core/guest/loaded_object.hpp"
#include "preload/entry.hpp"
#include "preload/jump.hpp"
#include "preload/role.hpp"

using namespace rs;
using namespace rs::preload;

RS_NEXT(void*, dlopen, (const char*, int))
RS_NEXT(void*, dlvsym, (void*, const char*, const char*))
RS_NEXT(void*, dlmopen, (Lmid_t, const char*, int))

namespace {

using Redirections = std::vector<guest::LoadedObject::Redirection>;

enum class Reach : std::uint8_t { untried, whole, partial };
constinit std::atomic<Reach> libc_reach{Reach::untried};
constinit guest::PerProcess<guest::Mutex> redirecting;

// A name that another library defines after ours keeps its entry: that library finds libc's
// function by it, and would otherwise call itself.
Reach list_redirections(const guest::LoadedObject& object, Redirections& list) {
    Reach reach = Reach::whole;
    const auto self = guest::LoadedObject::containing(&libc_reach);
    for (const auto& [name, hook] : self.functions()) {
        const std::vector<Elf64_Sym*> symbols = object.symbols_of(name);
        if (symbols.empty()) continue;
        const void* next = guest::next_dlsym()(RTLD_NEXT, name);
        if (guest::glibc_object_of(next) != nullptr) {
            for (Elf64_Sym* symbol : symbols) list.push_back({symbol, hook});
        } else if (next != hook) {
            reach = Reach::partial;
        }
    }
    return reach;
}

void redirect_glibc() {
    if (libc_reach != Reach::untried) return;
    resolve_next_symbols();
    Reach reach = Reach::whole;
    for (const guest::LoadedObject& object : guest::glibc_objects()) {
        // Outside our lock, since the caller of another dlopen may hold the loader's.
        Redirections list;
        reach = std::max(reach, list_redirections(object, list));
        const guest::Lock lock(redirecting.get());
        if (object.redirect(list) < 0) reach = Reach::partial;
    }
    libc_reach = reach;
}

bool is_glibc(const char* path) {
    const char* name = path + (std::string_view(path).rfind('/') + 1);
    return std::ranges::any_of(guest::glibc_objects(), [name](const guest::LoadedObject& object) {
        return object.has_soname(name);
    });
}

void before_loading(Lmid_t space, const char* path, int flags) {
    // The libraries that we load ourselves look nothing up this way.
    if (path == nullptr || guest::this_thread.critical_depth != 0 || !takes_part()) return;
    quietly(redirect_glibc);
    // Another namespace has a libc of its own.
    if (space != LM_ID_BASE ||
        (libc_reach != Reach::whole && ((flags & RTLD_DEEPBIND) != 0 || is_glibc(path)))) {
        quietly([] { process::let_go_of_everything(status::Reason::other_library); });
    }
}

// Whether a look-up would find a function that we hook, and not our hook. Another library's own
// definition of a libc function is no such case, since that library may be the one that asks.
bool skips_hook(void* handle, const char* name) {
    if (role == Role::bystander || handle == RTLD_DEFAULT) return false;
    if (handle != RTLD_NEXT &&
        !(is_participant() && std::string_view(name).starts_with("io_uring_")))
        return false;
    const guest::Definitions found = guest::definitions_of(name);
    if (handle != RTLD_NEXT) return found.ours != nullptr;
    return found.ours != nullptr && found.in_glibc && !found.elsewhere && !found.in_doubt;
}

// The real look-up comes first, for its result in dlerror().
void* find_hook(void* handle, const char* name) {
    const void* real = guest::next_dlsym()(handle == RTLD_NEXT ? RTLD_DEFAULT : handle, name);
    return real != nullptr ? guest::definitions_of(name).ours : nullptr;
}

}  // namespace

// These search from their caller's place, which they know by the return address.
RS_JUMPS(dlopen, (const char* path, int flags)) {
    before_loading(LM_ID_BASE, path, flags);
    return real::dlopen.get();
}

RS_JUMPS(dlmopen, (Lmid_t space, const char* path, int flags)) {
    before_loading(space, path, flags);
    return real::dlmopen.get();
}

RS_JUMPS(dlsym, (void* handle, const char* name)) {
    return reinterpret_cast<void*>(skips_hook(handle, name) ? find_hook : guest::next_dlsym());
}

RS_JUMPS(dlvsym, ()) {
    // A sanitizer calls it while its own versions of libc's functions, which we call, lead nowhere.
    if (role == Role::undecided) return guest::next_dlsym()(RTLD_NEXT, "dlvsym");
    if (is_participant() && guest::this_thread.critical_depth == 0) quietly(redirect_glibc);
    return real::dlvsym.get();
}
