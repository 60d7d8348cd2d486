#include "core/verbs/library.hpp"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "core/base/clock.hpp"
#include "core/base/sys.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/small_file.hpp"
#include "core/status/log.hpp"
#include "core/verbs/warnings.hpp"

namespace rs::verbs {
namespace {

constexpr const char* verbs_name = "libibverbs.so.1";
constexpr const char* cm_name = "librdmacm.so.1";

constinit Api loaded{};
constinit const Api* current = &loaded;
// A shortage can make dlopen fail as if the library were absent, so that is not believed for good.
constexpr base::Duration missing_for = std::chrono::seconds(1);
constinit std::atomic<base::Time> missing_until{base::Time{}};
// A forked child inherits these two.
constinit void* verbs_handle = nullptr;
constinit void* cm_handle = nullptr;

struct Use {
    unsigned count = 0;
    bool is_private = false;
    std::vector<ibv_context*> contexts;
};
constinit guest::PerProcess<Use> use;

bool replaced() {
    return current != &loaded;
}

// Every program asks as it starts, so this makes no guest::Fd, which would grow its table.
bool has_device() {
    const guest::DescriptorCreation creation;
    const int directory = sys::call_int(SYS_openat, AT_FDCWD, "/sys/class/infiniband_verbs",
                                        O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    // Short of descriptors we cannot tell, and the next step will give the true reason.
    if (directory < 0) return directory == -EMFILE || directory == -ENFILE;
    bool found = false;
    guest::for_each_entry<512>(directory, [&found](const dirent64& entry) {
        found = std::string_view(entry.d_name).starts_with("uverbs");
        return !found;
    });
    sys::call(SYS_close, directory);
    return found;
}

// For even one queue pair on a card, so that loading rdma-core would be in vain.
bool can_pin_too_little() {
    return pinning_limit() <= 32768;
}

template <typename Function>
bool find(void* handle, const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr) status::log_info("rdma-core is too old: it lacks %s", name);
    return function != nullptr;
}

bool find_verbs_functions(void* handle) {
    loaded.query_gid_ex =
        reinterpret_cast<decltype(loaded.query_gid_ex)>(dlsym(handle, "_ibv_query_gid_ex"));
    loaded.is_fork_initialized = reinterpret_cast<decltype(loaded.is_fork_initialized)>(
        dlsym(handle, "ibv_is_fork_initialized"));
#define RS_FIND(name) &&find(handle, #name, loaded.name)
    return find(handle, "ibv_reg_mr", loaded.reg_mr) &&
           find(handle, "ibv_query_port", loaded.query_port) RS_VERBS_FUNCTIONS(RS_FIND);
}

bool find_cm_functions(void* handle) {
    return handle != nullptr RS_CM_FUNCTIONS(RS_FIND);
#undef RS_FIND
}

// False if the device files are there, and no provider is for any of them.
bool has_provider(void* handle) {
    decltype(&::ibv_get_device_list) list = nullptr;
    decltype(&::ibv_free_device_list) free_list = nullptr;
    if (!find(handle, "ibv_get_device_list", list) ||
        !find(handle, "ibv_free_device_list", free_list)) {
        return false;
    }
    int count = 0;
    ibv_device** devices = list(&count);
    if (devices == nullptr) return false;
    free_list(devices);
    return count != 0 || sys::call(SYS_faccessat, AT_FDCWD, "/dev/infiniband", F_OK) != 0;
}

// A card's queues are the provider's private memory. Before Linux 5.12 a fork can leave the card
// with the child's copy of them, unless libibverbs keeps them from children.
void survive_forks() {
    if (api().is_fork_initialized != nullptr && api().is_fork_initialized() != IBV_FORK_DISABLED)
        return;
    if (api().ibv_fork_init() != 0)
        status::log_info("the program has registered memory, so RDMA may not survive a fork");
}

bool cm_is_loaded() {
    void* handle = dlopen(cm_name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle != nullptr) dlclose(handle);
    return handle != nullptr;
}

void close_cm() {
    if (cm_handle != nullptr) dlclose(std::exchange(cm_handle, nullptr));
}

bool open_libraries() {
    if (verbs_handle == nullptr) {
        void* handle = dlopen(verbs_name, RTLD_NOW | RTLD_LOCAL);
        if (handle == nullptr || !find_verbs_functions(handle) ||
            !divert_warnings(reinterpret_cast<void*>(loaded.ibv_open_device)) ||
            !has_provider(handle)) {
            return false;
        }
        verbs_handle = handle;
    }
    close_cm();  // the parent's, in a forked child
    use->is_private = !cm_is_loaded();
    cm_handle = dlopen(cm_name, RTLD_NOW | RTLD_LOCAL);
    return find_cm_functions(cm_handle);
}

void close_hidden(int& fd) {
    guest::unhide_descriptor(fd);
    sys::call(SYS_close, std::exchange(fd, -1));
}

}  // namespace

const Api& api() {
    return *current;
}

void replace_api(const Api* replacement) {
    current = replacement != nullptr ? replacement : &loaded;
}

status::Reason availability() {
    if (replaced()) return status::Reason::none;
    if (!has_device()) return status::Reason::no_rdma_device;
    return base::now() < missing_until.load() ? status::Reason::no_rdma_library
                                              : status::Reason::none;
}

status::Reason reason_for(int error) {
    switch (-error) {
        case ELIBACC:
            return status::Reason::no_rdma_library;
        case ENOMEM:
            return status::Reason::no_memory;
        case ENOBUFS:
            return status::Reason::no_pinned_memory;
        case EMFILE:
        case ENFILE:
            return status::Reason::no_descriptors;
        case EAGAIN:
            return status::Reason::no_thread;
        case ECONNREFUSED:
        case ECONNRESET:
            return status::Reason::rdma_refused;
        case ETIMEDOUT:
        case EHOSTUNREACH:
            return status::Reason::rdma_timeout;
        case EMSGSIZE:
        case ECOMM:
            return status::Reason::lane_failed;
        case EPROTO:
            return status::Reason::peer_misbehaved;
        case EADDRINUSE:
            return status::Reason::rdma_port_taken;
        default:
            return status::Reason::no_rdma_device;
    }
}

int load_library() {
    if (use->count == 0 && !replaced()) {
        if (can_pin_too_little()) return -ENOBUFS;
        if (guest::loader_was_interrupted()) return -ELIBACC;
        errno = 0;
        if (!open_libraries()) {
            if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) return -errno;
            missing_until = base::now() + missing_for;
            return -ELIBACC;
        }
    }
    if (use->count++ == 0) survive_forks();
    return 0;
}

void unload_library() {
    if (--use->count != 0 || replaced()) return;
    close_cm();
    if (cm_is_loaded()) return;
    for (ibv_context* context : use->contexts) {
        guest::unhide_descriptor(context->cmd_fd);
        guest::unhide_descriptor(context->async_fd);
        loaded.ibv_close_device(context);
    }
    use->contexts.clear();
}

void hide_cm_context(ibv_context* context) {
    if (context == nullptr || !use->is_private || context->cmd_fd < 0) return;
    std::vector<ibv_context*>& known = use->contexts;
    if (std::find(known.begin(), known.end(), context) != known.end()) return;
    known.push_back(context);
    // Left at a low number, they still work.
    guest::hide_descriptor(context->cmd_fd);
    guest::hide_descriptor(context->async_fd);
}

ibv_context* find_cm_context(const char* name) {
    for (ibv_context* context : use->contexts) {
        if (std::strcmp(context->device->dev_name, name) == 0) return context;
    }
    return nullptr;
}

void drop_cm_context(ibv_context* context) {
    if (std::erase(use->contexts, context) == 0) return;
    close_hidden(context->cmd_fd);
    close_hidden(context->async_fd);
}

int hide_and_unblock(int& fd) {
    const int error = sys::call_int(SYS_fcntl, fd, F_SETFL, O_NONBLOCK);
    return error != 0 ? error : guest::hide_descriptor(fd);
}

int last_error() {
    return errno > 0 ? -errno : -EIO;
}

}  // namespace rs::verbs
