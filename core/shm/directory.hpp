// RS_RENDEZVOUS_DIR, where the ends of a connection meet when they are in different network
// namespaces. The server listens on a socket file that is named by the client's address.
//
// These run on the service thread, and return 0 or -errno: -ENOMEDIUM if the directory is at fault.
#pragma once

#include "core/base/address.hpp"
#include "core/base/list.hpp"
#include "core/base/local_name.hpp"

namespace rs::shm {

bool has_directory();
// Whether a server could make an entry.
int check_directory();
// -ENOENT if no server listens.
int dial_entry(int fd, const base::Address& client);

// A server's file. The next process that makes one removes those of killed processes.
class Entry : public base::ListNode<> {
public:
    Entry() = default;
    ~Entry() { remove(); }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    // Binds `fd`. -ENOTUNIQ if another server claims a client with the same address.
    int create(int fd, const base::Address& client);
    void remove();

private:
    friend class Entries;

    base::LocalName name_{"%s", ""};
};

}  // namespace rs::shm
