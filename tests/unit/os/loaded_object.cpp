#include "core/guest/loaded_object.hpp"

#include <dlfcn.h>

#include "tests/unit/catch.hpp"

namespace rs::guest {

TEST_CASE("loaded objects: glibc's functions are found in their default version", "[os]") {
    void* libc = dlopen("libc.so.6", RTLD_NOW);
    // Each of the first two has an older version with other behaviour.
    for (const char* name : {"posix_spawn", "quick_exit", "read"}) {
        INFO(name);
        void* function = glibc_function(name);
        CHECK(function == dlsym(libc, name));
        REQUIRE(glibc_object_of(function) != nullptr);
        CHECK(glibc_object_of(function)->may_define(name));
    }
    CHECK(glibc_function("no_such_function") == nullptr);
    CHECK(glibc_object_of(reinterpret_cast<void*>(&glibc_function)) == nullptr);
}

}  // namespace rs::guest
