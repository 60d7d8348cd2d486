#include "tools/stat/switch.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>
#include <thread>

#include "config/text.hpp"
#include "core/base/clock.hpp"
#include "core/status/off_switch.hpp"
#include "tools/common/system.hpp"
#include "tools/stat/process.hpp"
#include "tools/stat/rows.hpp"

namespace rs::tools {
namespace {

using namespace std::chrono_literals;

constexpr base::Duration return_limit = 5s;
constexpr base::Duration look_interval = 50ms;
// Each finds the children that were forked before their parent had been switched.
constexpr int most_rounds = 20;

// Returns 0 or an errno value.
int write_limit(int pid, bool off) {
    rlimit limit{};
    if (prlimit(pid, guest::mark_resource, nullptr, &limit) != 0) return errno;
    if (status::says_off(limit) == off || has_mark(limit, guest::Mark::fatal_filter)) return 0;
    if (!put_mark(limit, off ? guest::Mark::switched_off : guest::Mark::none)) return ERANGE;
    return prlimit(pid, guest::mark_resource, &limit, nullptr) == 0 ? 0 : errno;
}

// Root often lacks CAP_SYS_RESOURCE, as in containers, and does not need it under the process's
// own real ids.
int set_switch(const Process& process, bool off) {
    const int error = write_limit(process.pid, off);
    struct stat owner {};
    if (error != EPERM || geteuid() != 0 || stat(process.directory.c_str(), &owner) != 0)
        return error;
    const uid_t user = getuid();
    const gid_t group = getgid();
    const bool changed =
        setresgid(owner.st_gid, -1, -1) == 0 && setresuid(owner.st_uid, -1, -1) == 0;
    const int result = changed ? write_limit(process.pid, off) : error;
    return setresuid(user, -1, -1) == 0 && setresgid(group, -1, -1) == 0 ? result : errno;
}

// False if its door is in a network namespace that we cannot enter.
bool knock(const Process& process) {
    const std::string table = read_all(process.directory + "/net/unix");
    for (std::string_view rest = table; !rest.empty();) {
        std::string_view line = config::take_until(rest, '\n');
        enum { inode = 6, path = 7 };
        std::string_view fields[path + 1];
        for (std::string_view& field : fields) field = config::take_word(line);
        if (!fields[path].starts_with(std::string("@") + status::door_prefix) ||
            !process.sockets.contains(config::parse_number(fields[inode]).value_or(0))) {
            continue;
        }
        const Descriptor fd = open_socket_beside(process.directory, AF_UNIX, SOCK_DGRAM, 0);
        if (!fd) return false;
        sockaddr_un address{AF_UNIX, {}};
        const std::size_t length =
            fields[path].copy(address.sun_path + 1, sizeof address.sun_path - 1, 1);
        sendto(fd.get(), "", 0, MSG_DONTWAIT, reinterpret_cast<const sockaddr*>(&address),
               offsetof(sockaddr_un, sun_path) + 1 + length);
    }
    return true;
}

// A process's sockets that are on a lane.
struct Lanes {
    unsigned sending = 0;
    unsigned only_receiving = 0;
    unsigned native = 0;
};

Lanes lanes_of(int pid, const Snapshot& snapshot) {
    Lanes lanes;
    for (const Row& row : snapshot.rows) {
        const bool sends = row.send_path != status::Path::kernel;
        if (row.pid != pid || (!sends && row.receive_path == status::Path::kernel)) continue;
        ++(row.is_native ? lanes.native : sends ? lanes.sending : lanes.only_receiving);
    }
    return lanes;
}

std::string sockets_text(unsigned count, const char* kind = "") {
    return std::to_string(count) + " " + kind + (count == 1 ? "socket" : "sockets");
}

class Switcher {
public:
    explicit Switcher(bool off) : off_(off) {}

    // Whether it is a preloaded process, and new to us.
    bool add(int pid, bool was_named) {
        if (pid == getpid() || seen_.contains(pid)) return false;
        std::string why_not;
        const std::optional<Process> process = find_process(pid, why_not);
        if (!process) {
            if (was_named) fail(pid, why_not);
            return false;
        }
        seen_.insert(pid);
        const int error = set_switch(*process, off_);
        if (error == 0) switched_.push_back(pid);
        if (error == ERANGE) {
            fail(pid, "its hard 'ulimit -x' is 0, which leaves no room for the switch");
        } else if (error != 0 && (was_named || error != ESRCH)) {
            fail(pid, std::string("it cannot be switched: ") + std::strerror(error));
        }
        return true;
    }

    Switching finish() {
        if (switched_.empty()) {
            if (outcome_.problems.empty()) outcome_.report = "no preloaded process was found\n";
            return outcome_;
        }
        const Snapshot last = off_ ? await_returns() : take_snapshot(switched_);
        for (const ProcessRow& process : last.processes) {
            const std::string state = off_ ? judge(process, lanes_of(process.pid, last)) : "on";
            if (state.empty()) continue;
            outcome_.report += std::to_string(process.pid) + " " + printable(process.program) +
                               ": " + state + "\n";
        }
        return outcome_;
    }

private:
    void fail(int pid, const std::string& why) {
        outcome_.problems.push_back("process " + std::to_string(pid) + ": " + why);
    }

    Snapshot await_returns() {
        // Its descriptors are listed afresh: a door that opens after that finds the switch off.
        for (const int pid : switched_) {
            std::string why_not;
            const std::optional<Process> process = find_process(pid, why_not);
            if (process && !knock(*process)) out_of_reach_.insert(pid);
        }
        for (const base::Time deadline = base::now() + return_limit;;) {
            std::this_thread::sleep_for(look_interval);
            Snapshot snapshot = take_snapshot(switched_);
            const bool done = std::ranges::all_of(switched_, [&](int pid) {
                const Lanes lanes = lanes_of(pid, snapshot);
                return lanes.sending + lanes.only_receiving == 0 || out_of_reach_.contains(pid);
            });
            if (done || base::now() >= deadline) return snapshot;
        }
    }

    // Empty after a problem.
    std::string judge(const ProcessRow& process, const Lanes& lanes) {
        if (process.release.empty() || !process.totals) {
            fail(process.pid,
                 "its library has been replaced or is of another release, and may "
                 "not know the switch");
        } else if (out_of_reach_.contains(process.pid)) {
            fail(process.pid, "its lanes go on: repeat this as root, or in its network namespace");
        } else if (lanes.sending != 0) {
            fail(process.pid, "it has yet to return " + sockets_text(lanes.sending) +
                                  "; if it is stopped, it will when it continues");
        } else {
            std::string state = "off";
            if (lanes.only_receiving != 0)
                state += "; the peer has yet to answer for " + sockets_text(lanes.only_receiving);
            if (lanes.native != 0)
                state += ", but for " + sockets_text(lanes.native, "native ") + " on RDMA";
            return state;
        }
        return {};
    }

    bool off_;
    std::set<int> seen_;
    std::vector<int> switched_;
    std::set<int> out_of_reach_;
    Switching outcome_;
};

}  // namespace

Switching switch_lanes(const std::vector<int>& pids, bool off) {
    Switcher switcher(off);
    for (const int pid : pids) switcher.add(pid, true);
    bool found_more = pids.empty();
    for (int round = 0; round < most_rounds && std::exchange(found_more, false); ++round) {
        for (const int pid : all_pids()) found_more |= switcher.add(pid, false);
    }
    return switcher.finish();
}

}  // namespace rs::tools
