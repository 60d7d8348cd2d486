#include "core/datagram/shared_queue.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "core/base/sys.hpp"

namespace rs::datagram {

bool SharedQueue::open(int socket) {
    if (memory_) return true;
    guest::Fd made;
    struct stat status {};
    if (sys::call(SYS_fstat, socket, &status) == 0 &&
        guest::create_sealed_memory(made, "rspreload-datagrams", sizeof(Layout)) == 0 &&
        inherit(made.get())) {
        layout().label = {mark, status.st_ino};
        return true;
    }
    // With no file to be had, forked children can still share it.
    memory_ = guest::Mapping::shared_anonymous(sizeof(Layout));
    if (memory_) memory_.pass_to_children();
    return is_open();
}

void SharedQueue::close() {
    memory_ = {};
    file_.reset();
}

void SharedQueue::bequeath(bool inherited) const {
    if (file_) sys::call(SYS_fcntl, file_.get(), F_SETFD, inherited ? 0 : FD_CLOEXEC);
}

std::optional<ino_t> SharedQueue::socket_of(int fd) {
    Label label{};
    if (!guest::is_sealed_memory(fd, sizeof(Layout))) return {};
    sys::call(SYS_pread64, fd, &label, sizeof label, 0);
    return label.mark == mark ? std::optional(label.socket) : std::nullopt;
}

bool SharedQueue::inherit(int fd) {
    memory_ = guest::Mapping::shared(fd, sizeof(Layout));
    if (!memory_) return false;
    memory_.pass_to_children();
    file_.duplicate(fd);
    return true;
}

}  // namespace rs::datagram
