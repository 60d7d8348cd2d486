#include "core/process/table.hpp"

#include "core/process/epoll_member.hpp"
#include "core/process/sockets.hpp"
#include "core/socket/closing.hpp"

namespace rs::process {
namespace {

// `fd` was closed behind our back, so it cannot be used to take leave.
void drop_stale(Description& stale, int fd) {
    if (stale.fd() == fd) stale.switch_descriptor(find_descriptor(stale, 0));
    if (stale.drop_descriptor() == 0 && stale.adopted()) stale.close();
    if (stale.adopted()) stale.release();
}

[[gnu::hot]] void vacate_slot(int fd) {
    Description* description = descriptions.slot(fd)->exchange(nullptr);
    if (description == nullptr) return;
    if (description->drop_descriptor() != 0) {
        if (description->fd() == fd)
            description->switch_descriptor(find_descriptor(*description, 0));
    } else if (description->adopted()) {
        description->close();
    } else {
        description->discard_inherited();
    }
    // What a forked child never touched is the parent's, and must not be destroyed.
    if (description->adopted()) description->release();
}

}  // namespace

constinit base::Slots<Description> descriptions;
constinit base::Slots<Description> abandoned;

int find_descriptor(const Description& description, int from) {
    int fd = descriptions.next(from);
    while (fd >= 0 && descriptions.get(fd) != &description) fd = descriptions.next(fd + 1);
    return fd;
}

[[gnu::hot]] bool install(int fd, const base::Ref<Description>& description) {
    auto* slot = descriptions.slot(fd);
    if (slot == nullptr) return false;
    description->add_descriptor();
    description->retain();
    if (Description* stale = slot->exchange(description.get())) drop_stale(*stale, fd);
    // The process's first fork may have come while it was being made, and not have found it.
    if (BOOST_UNLIKELY(description->may_have_other_holders()) && description->adopted())
        description->prepare_for_fork();
    return true;
}

void forget_closed(int fd) {
    if (!is_ours(fd) || guest::in_vfork_child()) return;
    if (Description* stale = descriptions.slot(fd)->exchange(nullptr)) drop_stale(*stale, fd);
}

void abandon_table() {
    for (int fd = descriptions.next(0); fd >= 0; fd = descriptions.next(fd + 1)) {
        Description* description = descriptions.slot(fd)->exchange(nullptr);
        if (auto* slot = is_filtered() ? abandoned.slot(fd) : nullptr) slot->store(description);
    }
}

[[gnu::hot]] void uninstall(int fd) {
    if (!is_ours(fd) || guest::in_vfork_child()) return;
    const base::Ref<Description> description = peek(fd);
    if (!description) return;
    if (description->kind() != Description::Kind::socket || !description->adopted())
        return vacate_slot(fd);
    auto& socket = static_cast<Socket&>(*description);
    // The kernel keeps such a registration, under a number by which we could not restore it.
    if (BOOST_UNLIKELY(socket.has_copies()) && EpollMember::registered_as(socket, fd))
        socket.leave(status::Reason::epoll_hidden);
    if (BOOST_LIKELY(!socket.managed())) return vacate_slot(fd);
    closing::begin(socket);
    vacate_slot(fd);
    closing::end(socket);
}

}  // namespace rs::process
