#include "core/guest/heirs.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <vector>

#include "core/base/deep_stack.hpp"
#include "core/base/random.hpp"
#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/small_file.hpp"

namespace rs::guest {
namespace {

constinit std::atomic<std::uint32_t> spawns_begun{0};
constinit std::atomic<std::uint32_t> spawns_in_progress{0};

template <typename Number>
Number number_at(std::string_view text) {
    Number number = 0;
    std::from_chars(text.begin(), text.end(), number);
    return number;
}

using ProcPath = std::array<char, 40>;

ProcPath path_in_proc(pid_t id, const char* name, const char* rest = "") {
    ProcPath path{};
    static_cast<void>(
        std::snprintf(path.data(), path.size(), "/proc/%d/%.8s%.10s", id, name, rest));
    return path;
}

// Calls visit(directory, name) for each entry that is a number. Returns 0 or -errno.
template <typename Visit>
int for_each_numbered(const char* path, Visit visit) {
    Fd directory;
    const int result = directory.open(
        [path] { return sys::call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC); });
    if (result < 0) return result;
    return for_each_entry<2048>(directory.get(), [&](const dirent64& entry) {
        if (entry.d_name[0] >= '0' && entry.d_name[0] <= '9') visit(directory.get(), +entry.d_name);
        return true;
    });
}

bool has_ended(long error) {
    return error == -ENOENT || error == -ESRCH;
}

struct Relative {
    pid_t id;
    pid_t parent;
    base::Time started_by;
    bool is_zombie;
    bool has_threads;
};

// From /proc/ID/stat. Empty if it cannot be read.
std::optional<Relative> describe(const char* path) {
    char buffer[512];
    const std::string_view line = read_file(path, buffer);
    const std::size_t name_end = line.rfind(") ");
    if (name_end == std::string_view::npos) return {};
    std::array<std::string_view, 20> fields;
    std::string_view rest = line.substr(name_end + 2);
    for (std::string_view& field : fields) {
        field = rest.substr(0, rest.find(' '));
        if (field.size() == rest.size()) return {};
        rest.remove_prefix(field.size() + 1);
    }
    const base::Duration tick = base::Duration(std::chrono::seconds(1)) / sysconf(_SC_CLK_TCK);
    return Relative{number_at<pid_t>(line), number_at<pid_t>(fields[1]),
                    base::Time((number_at<long>(fields[19]) + 1) * tick), fields[0] == "Z",
                    fields[17] != "1"};
}

enum class Kinship : std::uint8_t { none, perhaps_orphan, descendant };

// Every process, by id.
class Family {
public:
    // False if one is hidden from us.
    bool read() {
        members_.clear();
        bool whole = true;
        const int result = for_each_numbered("/proc", [&](int /*directory*/, const char* name) {
            const auto id = number_at<pid_t>(name);
            if (const auto member = describe(path_in_proc(id, "stat").data())) {
                members_.push_back(*member);
            } else if (sys::call(SYS_faccessat, AT_FDCWD, path_in_proc(id, "").data(), F_OK) == 0) {
                whole = false;
            }
        });
        std::ranges::sort(members_, {}, &Relative::id);
        const std::optional<Relative> self = describe("/proc/self/stat");
        // It may be another namespace's /proc, or one with hidepid.
        return result == 0 && whole && self && self->id == process_id() && find(1) != nullptr;
    }

    // An orphan goes to one of our ancestors, and cannot be told from that one's own children.
    [[nodiscard]] Kinship kinship(const Relative& member, base::Time since) const {
        if (is_in_our_line(member.id)) return Kinship::none;
        const Relative* next = &member;
        for (std::size_t steps = 0; next != nullptr && steps < members_.size(); ++steps) {
            // However old: it could have waited between vfork and exec.
            if (next->parent == process_id()) return Kinship::descendant;
            if (next->started_by < since || next->parent == 0) return Kinship::none;
            if (is_in_our_line(next->parent)) break;
            next = find(next->parent);
        }
        return Kinship::perhaps_orphan;
    }
    [[nodiscard]] bool is_in_our_line(pid_t id) const {
        const Relative* next = find(process_id());
        for (std::size_t steps = 0; next != nullptr && steps < members_.size(); ++steps) {
            if (next->id == id) return true;
            next = find(next->parent);
        }
        return id == 1;
    }
    [[nodiscard]] const std::vector<Relative>& members() const { return members_; }

private:
    [[nodiscard]] const Relative* find(pid_t id) const {
        const auto found = std::ranges::lower_bound(members_, id, {}, &Relative::id);
        return found != members_.end() && found->id == id ? &*found : nullptr;
    }

    std::vector<Relative> members_;
};

// All epoll sets have one inode, so a set is known by the offset of a lock, which fdinfo shows.
// These offsets are above any socket's inode.
constexpr std::uint64_t first_set_mark = 1ULL << 62;

void list_set_marks(pid_t id, const char* descriptor, std::vector<std::uint64_t>& marks) {
    char buffer[1024];
    std::string_view text = read_file(path_in_proc(id, "fdinfo/", descriptor).data(), buffer);
    for (std::size_t at = 0; (at = text.find("OFDLCK")) != std::string_view::npos;) {
        text.remove_prefix(at + 1);
        const std::string_view line = text.substr(0, text.find('\n'));
        marks.push_back(number_at<std::uint64_t>(line.substr(line.rfind(' ') + 1)));
    }
}

// Adds the inodes of its sockets, and the marks of its sets. False if they cannot all be read.
bool list_holdings(const Relative& heir, std::vector<std::uint64_t>& inodes) {
    // The descriptors of a first thread that has ended are not shown.
    if (heir.is_zombie) return !heir.has_threads;
    bool whole = true;
    const int result =
        for_each_numbered(path_in_proc(heir.id, "fd").data(), [&](int directory, const char* name) {
            constexpr std::string_view prefix = "socket:[";
            char buffer[32];
            const long length = sys::call(SYS_readlinkat, directory, name, +buffer, sizeof buffer);
            const std::string_view target(buffer, std::max(length, 0L));
            if (target.starts_with(prefix))
                inodes.push_back(number_at<std::uint64_t>(target.substr(prefix.size())));
            if (target == "anon_inode:[eventpoll]") list_set_marks(heir.id, name, inodes);
            whole = whole && (length >= 0 || has_ended(length));
        });
    return whole && (result == 0 || has_ended(result));
}

// One look serves many sockets. A socket that no heir had cannot reach one without another spawn.
class Survey {
public:
    // A process that cannot be read holds everything, if it is at least this close.
    explicit Survey(Kinship doubted = Kinship::perhaps_orphan) : doubted_(doubted) {}

    bool may_hold(std::uint64_t inode, base::Time since) {
        if (clears(inode, since)) return false;
        const base::Time start = base::now();
        if (start < next_look_ && spawns_ == spawns_begun && since >= since_) return true;
        spawns_ = spawns_begun;
        since_ = since;
        try {
            complete_ = spawns_in_progress == 0 && look();
        } catch (const std::bad_alloc&) {
            complete_ = false;
        }
        // No more than a twentieth of the thread's time goes on asking the same again.
        next_look_ = start + 20 * (base::now() - start);
        return !clears(inode, since);
    }

private:
    [[nodiscard]] bool clears(std::uint64_t inode, base::Time since) const {
        return complete_ && spawns_ == spawns_begun && since >= since_ &&
               std::ranges::find(inodes_, inode) == inodes_.end();
    }

    // An heir may fork and end, or move a descriptor, while it is looked at. So they are looked at
    // until a round finds no new descendant or orphan.
    bool look() {
        constexpr int most_rounds = 8;
        inodes_.clear();
        std::vector<pid_t> seen;
        Family family;
        for (int round = 0; round < most_rounds && family.read(); ++round) {
            const std::size_t known = seen.size();
            for (const Relative& member : family.members()) {
                const Kinship kinship = family.kinship(member, since_);
                if (kinship == Kinship::none) continue;
                if (!list_holdings(member, inodes_) && kinship >= doubted_) return false;
                if ((kinship == Kinship::descendant || family.is_in_our_line(member.parent)) &&
                    std::ranges::find(seen, member.id) == seen.end()) {
                    seen.push_back(member.id);
                }
            }
            if (round != 0 && seen.size() == known) return true;
        }
        return false;
    }

    Kinship doubted_;
    std::vector<std::uint64_t> inodes_;
    base::Time since_ = base::never;
    base::Time next_look_{};
    std::uint32_t spawns_ = 0;
    bool complete_ = false;
};

constinit PerProcess<Survey> survey;

struct Children {
    Mutex mutex;
    std::uint32_t forks = 0;
    Survey survey{Kinship::descendant};
};
constinit PerProcess<Children> children;

}  // namespace

// A vfork child does not come back from its exec, and can be seen already.
void spawn_begins() {
    if (!in_vfork_child()) ++spawns_in_progress;
    ++spawns_begun;
}

void spawn_ends() {
    if (!in_vfork_child()) --spawns_in_progress;
}

bool heirs_may_hold(std::uint64_t inode, base::Time since) {
    return survey->may_hold(inode, since);
}

bool children_may_hold(std::uint64_t inode, base::Time since) {
    const Lock lock(children->mutex);
    if (!no_fork_since(std::exchange(children->forks, fork_mark())))
        children->survey = Survey(Kinship::descendant);
    bool held = true;
    base::on_deep_stack([&] { held = children->survey.may_hold(inode, since); });
    return held;
}

bool heirs_may_hold_set(int fd, base::Time since) {
    const std::uint64_t mark = first_set_mark + base::random_number() % (first_set_mark / 2);
    struct flock lock {};
    lock.l_type = F_RDLCK;
    lock.l_start = static_cast<off_t>(mark);
    lock.l_len = 1;
    if (sys::call(SYS_fcntl, fd, F_OFD_SETLK, &lock) < 0) return true;
    bool held = true;
    // A server's set is older than other users' services. An orphan that has become such a user
    // could only wait there for sockets that it does not hold.
    base::on_deep_stack([&] { held = Survey(Kinship::descendant).may_hold(mark, since); });
    lock.l_type = F_UNLCK;
    sys::call(SYS_fcntl, fd, F_OFD_SETLK, &lock);
    return held;
}

}  // namespace rs::guest
