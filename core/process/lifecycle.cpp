#include "core/process/lifecycle.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>

#include "core/guest/fdinfo.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/heirs.hpp"
#include "core/guest/resident.hpp"
#include "core/guest/settings.hpp"
#include "core/process/epoll.hpp"
#include "core/process/epoll_set.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"
#include "core/reactor/service.hpp"
#include "core/socket/closing.hpp"
#include "core/status/board.hpp"
#include "core/status/log_sink.hpp"
#include "core/status/off_switch.hpp"
#include "core/status/status_summary.hpp"

namespace rs::process {
namespace {

using namespace std::chrono_literals;

constexpr base::Duration join_limit = 2s;

// Its destructor runs however the thread ends: pthread_exit, thrd_exit, cancellation, or a return
// in the child of another thread's fork.
constinit pthread_key_t leader_key = 0;
constinit bool has_leader_key = false;
constinit std::atomic<bool> sets_are_vacated{false};

void follow_leader() {
    if (has_leader_key) pthread_setspecific(leader_key, &leader_key);
}

template <typename Visit>
[[gnu::hot]] void for_each_open_socket(Visit visit) {
    for_each_own_socket(visit);
    for (const base::Ref<Socket>& socket : closing::sockets()) visit(*socket);
}

template <typename Visit>
void for_each_own_set(Visit visit) {
    for_each_description([&](int /*fd*/, Description& description) {
        if (description.kind() == Description::Kind::epoll && description.used())
            visit(static_cast<EpollSet&>(description));
    });
}

void answer_knock() {
    for_each_description([](int /*fd*/, Description& description) {
        if (description.contested()) description.evict(status::Reason::shared_by_fork);
    });
    if (!status::read_off_switch()) return;
    for_each_open_socket([](Socket& socket) {
        if (socket.has_kernel_path()) socket.evict(status::Reason::switched_off);
    });
}

// In two passes, so that the peers work on all of them at once.
void return_all(status::Reason reason) {
    for_each_open_socket([reason](Socket& socket) { socket.evict(reason); });
    for_each_open_socket([reason](Socket& socket) { socket.await_return(occasion_for(reason)); });
}

// Whether we have had a socket, and this is not a child that a bare clone made behind our back.
[[gnu::hot]] bool speaks_for_sockets() {
    return descriptions.end() != 0 && !guest::in_vfork_child() &&
           (is_filtered() || sys::call(SYS_getpid) == guest::process_id());
}

// Under the program's own filter any call could be fatal, and only a native socket still needs one.
bool must_keep_still() {
    if (!is_filtered()) return false;
    bool is_needed = false;
    for_each_own_socket([&](Socket& socket) { is_needed |= socket.managed(); });
    return !is_needed;
}

[[gnu::hot]] void before_any_fork() {
    guest::process_id();
    if (guest::in_vfork_child()) return;
    for_each_own_socket([](Socket& socket) {
        if (socket.managed()) socket.process_forking();
    });
}

void use_all() {
    for_each_description([](int /*fd*/, Description& description) { description.use(); });
}

bool leave(Description& description, status::Reason reason) {
    description.use();
    return !description.used() || description.leave(reason);
}

}  // namespace

void start_up() {
    guest::process_id();
    set_knock_handler(answer_knock);
    next_descriptor = find_descriptor;
    has_leader_key =
        pthread_key_create(&leader_key, [](void* /*value*/) { before_leader_ends(); }) == 0;
    if (sys::call(SYS_gettid) == guest::process_id()) follow_leader();
}

void before_leader_ends() {
    let_go_of_everything(status::Reason::single_thread);
}

void before_vfork() {
    before_any_fork();
    if (guest::in_vfork_child()) return;
    for_each_description(
        [](int /*fd*/, Description& description) { description.prepare_for_vfork(); });
}

[[gnu::hot]] void before_fork() {
    before_any_fork();
    if (descriptions.end() != 0 && !must_keep_still()) {
        if (sets_are_vacated.exchange(false))
            for_each_own_set([](EpollSet& set) { set.expect_children(); });
        note_fork([] {
            for_each_description(
                [](int /*fd*/, Description& description) { description.prepare_for_fork(); });
        });
    }
    guest::before_fork();
}

void before_fork_to_other_network() {
    for_each_description([](int /*fd*/, Description& description) {
        leave(description, status::Reason::shared_by_fork);
    });
}

[[gnu::hot]] void after_fork_in_parent() {
    note_end_of_fork();
    guest::after_fork_in_parent();
}

[[gnu::hot]] void after_fork_in_child() {
    note_end_of_fork();
    guest::after_fork_in_child();
    follow_leader();
}

bool let_go(int fd, status::Reason reason) {
    const base::Ref<Description> description = peek(fd);
    return !description || leave(*description, reason);
}

void let_go_of_everything(status::Reason reason) {
    if (!guest::in_vfork_child()) {
        forbid_lanes(reason);
        return_all(reason);
    }
    for_each_description(
        [reason](int /*fd*/, Description& description) { leave(description, reason); });
    vacate(reason);
    if (reason == status::Reason::seccomp) status::keep_board_mapped();
}

bool before_filter(const sock_fprog* filter) {
    if (filter != nullptr) guest::warn_heirs_of(*filter);
    if (is_filtered()) return false;
    let_go_of_everything(status::Reason::seccomp);
    bool is_needed = guest::in_vfork_child() || may_make_native_sockets();
    for_each_open_socket([&](Socket& socket) { is_needed |= !socket.is_plain(); });
    if (is_needed) return false;
    status::let_log_go();
    guest::let_fdinfo_go();
    return true;
}

void before_spawn() {
    guest::spawn_begins();
    if (must_keep_still()) return;
    const auto inherited = [](int fd) { return sys::call(SYS_fcntl, fd, F_GETFD) == 0; };
    // All peers get their moment at the same time.
    for_each_description([&](int fd, Description& description) {
        if (description.kind() != Description::Kind::socket || !inherited(fd)) return;
        description.use();
        if (description.used() && static_cast<Socket&>(description).is_stream())
            description.evict(status::Reason::exec);
    });
    for_each_description([&](int fd, Description& description) {
        if (inherited(fd) && !lend_set(description)) leave(description, status::Reason::exec);
        if (description.kind() == Description::Kind::socket)
            static_cast<Socket&>(description).process_spawning();
    });
}

void after_spawn() {
    guest::spawn_ends();
}

void before_exec() {
    if (speaks_for_sockets()) reactor::process_may_end();
    before_spawn();
    if (guest::in_vfork_child()) return;
    for_each_open_socket([](Socket& socket) { socket.process_execing(); });
    for_each_open_socket([](Socket& socket) { socket.await_return(Occasion::exec); });
    for_each_own_set([](EpollSet& set) { set.mirror_for_next_program(true); });
    guest::settle_residents(guest::Resident::Occasion::exit);
}

void after_failed_exec() {
    after_spawn();
    if (guest::in_vfork_child()) return;
    for_each_open_socket([](Socket& socket) { socket.exec_failed(); });
    for_each_own_set([](EpollSet& set) { set.mirror_for_next_program(false); });
    reactor::process_goes_on();
}

[[gnu::hot]] void before_exit() {
    // A crash handler, on top of our locks. The peers see what they see of a killed process.
    if (guest::this_thread.critical_depth != 0) return;
    if (speaks_for_sockets()) {
        reactor::process_may_end();
    } else if (descriptions.end() != 0 || guest::in_vfork_child()) {
        return;
    }
    for_each_open_socket([](Socket& socket) { socket.process_exiting(); });
    for_each_open_socket([](Socket& socket) {
        socket.await_return(Occasion::exit);
        socket.retire_status();
    });
    guest::settle_residents(guest::Resident::Occasion::exit);
    for_each_description([](int /*fd*/, Description& description) { description.quit(); });
    if (!is_filtered()) status::print_summary(refusal_of_program());
}

void before_daemon() {
    reactor::process_may_end();
    return_all(status::Reason::requested);
    // The child may not see the lanes that are left, and we will not be there to answer it.
    for_each_open_socket([](Socket& socket) {
        if (socket.is_stream()) socket.evict(status::Reason::shared_by_fork);
    });
    for_each_open_socket([](Socket& socket) {
        if (socket.is_stream()) socket.await_return(Occasion::blind_holder);
    });
    guest::settle_residents(guest::Resident::Occasion::exit);
    for_each_description([](int /*fd*/, Description& description) { description.quit(); });
}

void after_daemon() {
    reactor::process_goes_on();
}

void before_descriptor_limit(unsigned long limit) {
    // poll refuses more entries than the limit, and a lane's waiter needs two beside the socket.
    if (limit < 3 && !guest::in_vfork_child()) let_go_of_everything(status::Reason::no_descriptors);
    // A forked child needs a descriptor to knock on its parent's door.
    if (limit <= static_cast<unsigned long>(descriptions.end()) && !guest::in_vfork_child())
        use_all();
}

void before_unshare(int flags) {
    // Later, the child that tries a filter would be the namespace's first process, and end it.
    if ((flags & CLONE_NEWPID) != 0 && !is_filtered()) guest::lanes_are_survivable();
    // From another network namespace, a forked child could not reach its parent's door.
    if ((flags & CLONE_NEWNET) != 0) use_all();
    // Our thread would go on with the old descriptors, and a new one with the caller's.
    if ((flags & CLONE_FILES) != 0) let_go_of_everything(status::Reason::single_thread);
    vacate(status::Reason::single_thread);
}

void before_losing_files() {
    status::hold_log_open();
    if (!lanes_forbidden()) guest::hold_fdinfo_open();
}

void before_losing_rights() {
    status::hold_log_open();
    if (!lanes_forbidden() && guest::fdinfo_is_private()) guest::hold_fdinfo_open();
    vacate(status::Reason::single_thread);
}

void vacate(status::Reason reason) {
    if (guest::next_internal(0) < 0 || guest::this_thread.critical_depth != 0 ||
        guest::this_thread.is_service || guest::in_vfork_child()) {
        return;
    }
    const reactor::Dismissal dismissal;
    // The second round is for the peers that have let their moment pass.
    for_each_open_socket([reason](Socket& socket) { socket.evict(reason); });
    for_each_open_socket([](Socket& socket) { socket.await_return(Occasion::request); });
    return_all(reason);
    guest::settle_residents(guest::Resident::Occasion::vacate);
    bool still_needed = false;
    for_each_open_socket([&](Socket& socket) { still_needed |= socket.needs_service(); });
    if (still_needed) return;
    for_each_own_set([](EpollSet& set) { set.vacate(); });
    sets_are_vacated = true;
    // A lane that another thread was still closing becomes a spare after the caches were emptied.
    const base::Time deadline = base::now() + join_limit;
    while (!dismissal.await(base::now() + 1ms) && base::now() < deadline)
        guest::settle_residents(guest::Resident::Occasion::vacate);
}

void shed_memory() {
    vacate(status::Reason::requested);
    if (guest::in_vfork_child()) return;
    for_each_description([](int /*fd*/, Description& description) {
        if (!description.used()) description.fold_inherited();
    });
}

bool make_room() {
    // rdma-core, called by us, makes descriptors under a lock that giving them up needs.
    if (guest::this_thread.foreign_depth != 0 || !guest::internal_within_limit()) return false;
    vacate(status::Reason::no_descriptors);
    status::let_log_go();
    guest::let_fdinfo_go();
    return true;
}

}  // namespace rs::process
