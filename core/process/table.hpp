// Which of the program's descriptors are ours.
#pragma once

#include "core/base/slots.hpp"
#include "core/socket/socket.hpp"

namespace rs::process {

// Each entry holds a reference.
extern constinit base::Slots<Description> descriptions;

// All that a descriptor which is not ours costs.
inline bool is_ours(int fd) {
    return descriptions.get(fd) != nullptr;
}

// As it stands: in a forked child, it may still be the parent's. See Description::use().
BOOST_FORCEINLINE base::Ref<Description> peek(int fd) {
    for (;;) {
        Description* found = descriptions.get(fd);
        if (BOOST_UNLIKELY(found == nullptr)) return {};
        if (BOOST_UNLIKELY(!found->try_retain())) continue;
        auto reference = base::Ref<Description>::adopt(found);
        if (BOOST_LIKELY(descriptions.get(fd) == found)) return reference;
    }
}

// Ready for use by this process, or empty.
template <typename T>
BOOST_FORCEINLINE base::Ref<T> find_as(int fd, Description::Kind kind) {
    base::Ref<Description> found = peek(fd);
    if (BOOST_UNLIKELY(!found || found->kind() != kind)) return {};
    found->use();
    // Its descriptors may no longer be the ones that the table describes.
    if (BOOST_UNLIKELY(guest::this_thread.may_be_vfork_child) && guest::in_vfork_child()) {
        if (found->used()) found->leave(status::Reason::shared_by_fork);
        return {};
    }
    return base::Ref<T>::adopt(static_cast<T*>(found.leak()));
}

BOOST_FORCEINLINE base::Ref<Socket> find_socket(int fd) {
    return find_as<Socket>(fd, Description::Kind::socket);
}

// As rs::next_descriptor.
int find_descriptor(const Description& description, int from);

// Enters a new descriptor. False if memory is short.
bool install(int fd, const base::Ref<Description>& description);
// Call just before the descriptor is closed.
void uninstall(int fd);
// The same for one that turns out to have been closed, and whose number is another file's now.
void forget_closed(int fd);

// For a process that takes no more part. It touches no description.
void abandon_table();
// What it had before a seccomp filter, for the library's own options. Close forgets an entry.
extern constinit base::Slots<Description> abandoned;

// Calls visit(fd, description) for each entry, as peek() finds it.
template <typename Visit>
[[gnu::hot]] void for_each_description(Visit visit) {
    for (int fd = descriptions.next(0); fd >= 0; fd = descriptions.next(fd + 1)) {
        if (const base::Ref<Description> found = peek(fd)) visit(fd, *found);
    }
}

// Calls visit(socket) for each socket that this process made or has touched.
template <typename Visit>
void for_each_own_socket(Visit visit) {
    for_each_description([&](int /*fd*/, Description& description) {
        if (description.kind() == Description::Kind::socket && description.adopted()) {
            visit(static_cast<Socket&>(description));
        }
    });
}

}  // namespace rs::process
