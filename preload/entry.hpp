// How an entry point is defined, and how it turns the core's results into libc's.
#pragma once

#include <pthread.h>

#include <atomic>
#include <boost/config.hpp>
#include <cerrno>
#include <new>
#include <span>
#include <string_view>

#include "core/base/sys.hpp"
#include "core/guest/thread.hpp"
#include "core/process/lifecycle.hpp"
#include "preload/role.hpp"

namespace rs::preload {

// The definition that follows ours. Each is found at start-up, because dlsym is not safe in a
// signal handler, or earlier if a hook is called earlier.
struct NextSymbol {
    const char* name;
    std::atomic<void*> address{nullptr};

    void* get() {
        void* known = address.load(std::memory_order_relaxed);
        return BOOST_LIKELY(known != nullptr) ? known : resolve();
    }
    void* resolve();
    // False if libc is too old to have it. A call then fails with ENOSYS.
    bool exists();
    // Whether it belongs to a library other than libc.
    bool is_neighbours();
};

template <typename Function>
struct Next : NextSymbol {
    Function* pointer() { return reinterpret_cast<Function*>(get()); }
    template <typename... Args>
    BOOST_FORCEINLINE auto operator()(Args... args) {
        void* known = address.load(std::memory_order_relaxed);
        return BOOST_LIKELY(known != nullptr) ? reinterpret_cast<Function*>(known)(args...)
                                              : call_early(args...);
    }
    template <typename... Args>
    [[gnu::cold]] BOOST_NOINLINE auto call_early(Args... args) {
        return pointer()(args...);
    }
};

std::span<NextSymbol> next_symbols();
void resolve_next_symbols();
// Whether the hook of that name leads to a library other than libc.
bool is_defined_by_neighbour(std::string_view name);

// A thread that may be cancelled at any instruction would die with our locks held. For this scope
// it is cancelled only where it waits.
class DeferredCancellation {
public:
    BOOST_FORCEINLINE DeferredCancellation() {
        if (BOOST_UNLIKELY(was_asynchronous_))
            pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, nullptr);
    }
    // Not a destructor, which would cost every call a clean-up.
    BOOST_FORCEINLINE void end() const {
        // NOLINTNEXTLINE(cert-pos47-c,concurrency-thread-canceltype-asynchronous)
        if (BOOST_UNLIKELY(was_asynchronous_))
            pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
    }

private:
    bool was_asynchronous_ = guest::this_thread.cancels_at_once;
};

// Runs core code that returns a value or -errno. Cancellation unwinds through it.
template <typename Call>
BOOST_FORCEINLINE auto to_libc(Call call) -> decltype(call()) {
    decltype(call()) result = -ENOMEM;
    const DeferredCancellation deferred;
    try {
        result = call();
    } catch (const std::bad_alloc&) {
        result = -ENOMEM;
    }
    deferred.end();
    if (BOOST_LIKELY(result >= 0)) return result;
    errno = static_cast<int>(-result);
    return -1;
}

// Runs core code whose failure the program need not hear of.
template <typename Call>
[[gnu::hot]] void quietly(Call call) {
    const int saved = errno;
    to_libc([&] {
        call();
        return 0;
    });
    errno = saved;
}

inline int fail(int error) {
    errno = error;
    return -1;
}

// Runs a libc-style call that makes a descriptor, and again if ours were in its way.
template <typename Call, typename Result = decltype(std::declval<Call>()())>
Result with_room(Call call, Result failure = -1) {
    const Result result = call();
    if (BOOST_LIKELY(result != failure) || errno != EMFILE) return result;
    bool freed = false;
    quietly([&] { freed = process::make_room(); });
    return freed ? call() : result;
}

}  // namespace rs::preload

// Defines and exports `name`. In C++ it is called hook_<name>, which keeps it clear of the
// attributes, redirections and inline versions that libc's headers give the name.
#define RS_EXPORT(Result, name, parameters)                                      \
    extern "C" BOOST_SYMBOL_EXPORT Result hook_##name parameters __asm__(#name); \
    Result hook_##name parameters

// Declares real::name, the next definition of `name`.
#define RS_NEXT(Result, name, parameters)                                                          \
    namespace real {                                                                               \
    [[gnu::section("rs_next"), gnu::used]] static constinit ::rs::preload::Next<Result parameters> \
        name{{#name}};                                                                             \
    }

// Both.
#define RS_HOOK(Result, name, parameters) \
    RS_NEXT(Result, name, parameters)     \
    RS_EXPORT(Result, name, parameters)
