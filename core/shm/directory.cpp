#include "core/shm/directory.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <cstring>

#include "core/base/tuning.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/resident.hpp"
#include "core/guest/settings.hpp"
#include "core/guest/small_file.hpp"
#include "core/status/log.hpp"

namespace rs::shm {
namespace {

constexpr std::string_view entry_prefix = "rs-";
constexpr std::size_t entry_length = 23;
static_assert(config::longest_rendezvous_dir + entry_length + 2 == sizeof sockaddr_un::sun_path);

const char* directory() {
    return guest::settings().rendezvous_dir.c_str();
}

base::LocalName entry_name(const base::Address& client) {
    const in6_addr host = client.as_v6();
    char name[entry_length + 1];
    std::snprintf(name, sizeof name, "%s%08x%08x%04x", entry_prefix.data(),
                  ntohl(host.s6_addr32[0] ^ host.s6_addr32[2]),
                  ntohl(host.s6_addr32[1] ^ host.s6_addr32[3]), client.port());
    return base::LocalName::path(directory(), name);
}

int unlink_entry(const base::LocalName& name) {
    return sys::call_int(SYS_unlinkat, AT_FDCWD, name.text().data(), 0);
}

// A link could lead to any socket of ours.
int check_is_socket(const base::LocalName& name) {
    struct stat status {};
    const int result =
        sys::call_int(SYS_newfstatat, AT_FDCWD, name.text().data(), &status, AT_SYMLINK_NOFOLLOW);
    return result == 0 && !S_ISSOCK(status.st_mode) ? -EEXIST : result;
}

// Returns 0 if the name is free now, -ENOTUNIQ if a live server has it, or another -errno.
int remove_if_dead(const base::LocalName& name) {
    int result = check_is_socket(name);
    if (result == 0) {
        // A socket of the wrong type tells the living from the dead, and disturbs neither.
        guest::Fd probe;
        if (result = probe.open([] { return base::open_local_socket(SOCK_DGRAM); }); result < 0)
            return result;
        result = name.connect(probe.get());
        if (result != -ECONNREFUSED && result != -EACCES && result != -ENOENT) return -ENOTUNIQ;
        result = unlink_entry(name);
    }
    return result == -ENOENT ? 0 : result;
}

// The umask has had its say, and the client may be any user. Never through a link.
void open_to_all(const base::LocalName& name) {
    guest::Fd file;
    file.open([&] {
        return sys::call(SYS_openat, AT_FDCWD, name.text().data(), O_PATH | O_NOFOLLOW | O_CLOEXEC);
    });
    const guest::DescriptorCreation creation;
    struct stat status {};
    if (sys::call(SYS_fstat, file.get(), &status) < 0 || !S_ISSOCK(status.st_mode)) return;
    char path[40];
    std::snprintf(path, sizeof path, "/proc/thread-self/fd/%d", file.get());
    sys::call(SYS_fchmodat, AT_FDCWD, +path, 0666);
}

int blame_directory(int error) {
    if (error == -ENOTUNIQ || error == -EMFILE || error == -ENFILE || error == -ENOMEM)
        return error;
    static constinit std::atomic<bool> warned{false};
    (warned.exchange(true) ? status::log_debug : status::log_warning)(
        "RS_RENDEZVOUS_DIR: %s: %s; connections to other containers stay on TCP", directory(),
        error == -EEXIST ? "something else has an entry's name" : status::error_text(-error));
    return -ENOMEDIUM;
}

}  // namespace

// This process's entries, which it removes before it exits.
class Entries final : private guest::Resident {
public:
    static Entries& get() {
        static constinit guest::PerProcess<Entries> entries;
        return entries.get();
    }

    int add(Entry& entry, int fd) {
        guest::enrol(*this);
        const guest::Lock lock(mutex_);
        const int result = entry.name_.bind(fd);
        if (result == 0) live_.push_back(entry);
        return result;
    }
    void remove(Entry& entry) {
        const guest::Lock lock(mutex_);
        if (live_.linked(entry)) unlink(entry);
    }

    void sweep() {
        const base::Time start = base::now();
        if (start < next_sweep_) return;
        guest::Fd list;
        list.open(
            [] { return sys::call(SYS_openat, AT_FDCWD, directory(), O_DIRECTORY | O_CLOEXEC); });
        sys::call(SYS_lseek, list.get(), position_, SEEK_SET);
        position_ = sweep_from_here(list);
        const base::Time end = base::now();
        next_sweep_ = end + (end - start) * tuning::sweep_rest;
    }

private:
    void settle(Occasion occasion) override {
        const guest::Lock lock(mutex_);
        while (occasion == Occasion::exit && !live_.empty()) unlink(*live_.begin());
    }
    void unlink(Entry& entry) {
        live_.remove(entry);
        unlink_entry(entry.name_);
    }

    // Returns where the next sweep is to start.
    static off_t sweep_from_here(const guest::Fd& list) {
        unsigned kept = 0;
        off_t next = 0;
        guest::for_each_entry<2048>(list.get(), [&](const dirent64& entry) {
            const std::string_view name = entry.d_name;
            if (name.size() != entry_length || !name.starts_with(entry_prefix)) return true;
            const int result = remove_if_dead(base::LocalName::path(directory(), name.data()));
            if (result != -ENOTUNIQ || ++kept != tuning::most_live_entries) return true;
            next = entry.d_off;
            return false;
        });
        return next;
    }

    guest::Mutex mutex_;
    base::List<Entry> live_;
    off_t position_ = 0;
    base::Time next_sweep_{};
};

bool has_directory() {
    return !guest::settings().rendezvous_dir.empty();
}

int check_directory() {
    int result = sys::call_int(SYS_faccessat, AT_FDCWD, directory(), W_OK | X_OK);
    struct statfs room {};
    if (result == 0) sys::call(SYS_statfs, directory(), &room);
    if (room.f_files != 0 && room.f_ffree == 0) result = -ENOSPC;
    return result < 0 ? blame_directory(result) : 0;
}

int dial_entry(int fd, const base::Address& client) {
    const base::LocalName name = entry_name(client);
    int result = check_is_socket(name);
    if (result < 0 && result != -ENOENT) return blame_directory(result);
    if (result == 0) result = name.connect(fd);
    // It may be dead, or not ready yet.
    return result < 0 ? -ENOENT : 0;
}

int Entry::create(int fd, const base::Address& client) {
    name_ = entry_name(client);
    Entries& entries = Entries::get();
    entries.sweep();
    int result = entries.add(*this, fd);
    if (result == -EADDRINUSE && (result = remove_if_dead(name_)) == 0)
        result = entries.add(*this, fd);
    if (result < 0) return blame_directory(result == -EADDRINUSE ? -ENOTUNIQ : result);
    open_to_all(name_);
    return 0;
}

void Entry::remove() {
    if (has_directory()) Entries::get().remove(*this);
}

}  // namespace rs::shm
