// Loading and unloading rdma-core. For this layer only.
//
// librdmacm opens a context on each device that an identifier touches, and keeps it while it is
// loaded. Unloading it is the only way to give those descriptors back, and to give a forked child
// a copy that does not depend on its parent's. If the program has loaded it too, it stays, and so
// its contexts are left alone.
#pragma once

#include "core/guest/fd.hpp"
#include "core/verbs/api.hpp"

namespace rs::verbs {

// Calls that may make or close descriptors run inside one of these, and so does all of this file.
class ForeignCall {
    guest::DescriptorCreation creation_;
    guest::Foreign foreign_;
};

// Counted. 0 or -errno.
int load_library();
void unload_library();

// Hides the descriptors of a context that librdmacm has opened for us. It may be null.
void hide_cm_context(ibv_context* context);
// The hidden one whose device is named, for example, "uverbs0"; or null.
ibv_context* find_cm_context(const char* name);
// Its device has gone: closes them, and leaves the rest to librdmacm.
void drop_cm_context(ibv_context* context);

// Makes one of rdma-core's descriptors internal and non-blocking. 0 or -errno.
int hide_and_unblock(int& fd);
// -errno, for a call that has just failed and should have set it.
int last_error();

}  // namespace rs::verbs
