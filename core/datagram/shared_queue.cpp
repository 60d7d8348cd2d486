#include "core/datagram/shared_queue.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "core/base/sys.hpp"

namespace rs::datagram {

bool SharedQueue::open(int socket, config::Handshake handshake) {
    if (memory_) return true;
    guest::Fd made;
    struct stat status {};
    if (sys::call(SYS_fstat, socket, &status) == 0 &&
        guest::create_sealed_memory(made, "rspreload-datagrams", sizeof(Layout)) == 0 &&
        inherit(made.get())) {
        layout().label = {mark, status.st_ino, handshake};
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

std::optional<SharedQueue::Label> SharedQueue::label_of(int fd) {
    Label label{};
    if (!guest::is_sealed_memory(fd, sizeof(Layout))) return {};
    sys::call(SYS_pread64, fd, &label, sizeof label, 0);
    return label.mark == mark ? std::optional(label) : std::nullopt;
}

bool SharedQueue::inherit(int fd) {
    memory_ = guest::Mapping::shared(fd, sizeof(Layout));
    if (memory_ && !guest::populate(memory_.data(), offsetof(Layout, entries) + sizeof(Entry)))
        memory_ = {};
    if (!memory_) return false;
    memory_.pass_to_children();
    file_.duplicate(fd);
    return true;
}

bool SharedQueue::add(const ud::Message& message) {
    Layout& queue = layout();
    if (queue.adding.exchange(true)) return false;
    const std::uint64_t place = queue.added;
    const bool has_room =
        place - queue.taken < capacity && guest::populate(&entry(place), sizeof(Entry));
    if (has_room) {
        Entry& added = entry(place);
        added.source = message.source;
        added.size = message.bytes.size();
        added.kernel_before = message.kernel_before;
        std::copy_n(message.bytes.data(), added.payload().size(), added.bytes);
        queue.added = place + 1;
    }
    queue.adding = false;
    return has_room;
}

void SharedQueue::kernel_read(const base::Address& source) {
    if (empty()) return;
    const std::uint64_t first = layout().taken;
    const std::uint64_t count = std::min<std::uint64_t>(layout().added - first, capacity);
    for (std::uint64_t i = 0; i < count; ++i) {
        Entry& waiting = entry(first + i);
        std::uint16_t before = waiting.kernel_before;
        if (before == 0 || waiting.source != source) continue;
        waiting.kernel_before.compare_exchange_strong(before, before - 1);
        return;
    }
}

}  // namespace rs::datagram
