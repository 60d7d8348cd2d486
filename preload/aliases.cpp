// glibc's other names for the functions that we hook.
#include "core/guest/loaded_object.hpp"
#include "preload/entry.hpp"
#include "preload/jump.hpp"

using namespace rs;
using namespace rs::preload;

namespace {

// A library after ours that defines `name` may reach libc by the alias, and has come from our hook.
void* meaning_of(NextSymbol& alias, const char* name, std::atomic<void*>& known) {
    if (known == nullptr)
        known = is_defined_by_neighbour(name) ? alias.get() : guest::definitions_of(name).ours;
    return known;
}

}  // namespace

#define RS_ALIAS(alias, name)                               \
    RS_NEXT(void, alias, ())                                \
    RS_JUMPS(alias, ()) {                                   \
        static constinit std::atomic<void*> known{nullptr}; \
        return meaning_of(real::alias, #name, known);       \
    }
RS_ALIAS(_IO_fclose, fclose)
RS_ALIAS(_IO_fdopen, fdopen)
RS_ALIAS(_IO_fopen, fopen)
RS_ALIAS(_IO_popen, popen)
RS_ALIAS(__backtrace_symbols_fd, backtrace_symbols_fd)
RS_ALIAS(__clone, clone)
RS_ALIAS(__close, close)
RS_ALIAS(__connect, connect)
RS_ALIAS(__dup2, dup2)
RS_ALIAS(__endmntent, endmntent)
RS_ALIAS(__fcntl, fcntl)
RS_ALIAS(__open, open)
RS_ALIAS(__open64, open64)
RS_ALIAS(__pipe, pipe)
RS_ALIAS(__poll, poll)
RS_ALIAS(__read, read)
RS_ALIAS(__select, select)
RS_ALIAS(__send, send)
RS_ALIAS(__sigaction, sigaction)
RS_ALIAS(__vfork, vfork)
RS_ALIAS(__write, write)
