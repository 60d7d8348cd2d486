// What earlier lanes and dials have shown, so that a bad path or host is not paid for again.
#pragma once

#include <array>

#include "core/base/address.hpp"
#include "core/base/clock.hpp"
#include "core/rc/wire.hpp"

namespace rs::rc {

// A set of hosts that forgets each after a while, and the oldest when it is full.
class Hosts {
public:
    explicit Hosts(base::Duration memory) : memory_(memory) {}

    void add(const base::Address& host, base::Time now);
    void remove(const base::Address& host);
    [[nodiscard]] bool contains(const base::Address& host, base::Time now) const;

private:
    struct Entry {
        base::Address host;
        base::Time until{};
    };

    base::Duration memory_;
    std::array<Entry, 64> entries_{};
};

// How each connection's last lane ended. It may forget one. For any thread, under any lock.
namespace history {

struct Past {
    bool failed = false;
    bool starved = false;      // it was too short of pinned memory to beat TCP
    bool unheard = false;      // on iWARP, nothing listened for a whole search
    base::Time rests_until{};  // no lane is to be made before this
};

// `stalled` if the stream had to wait for the device to give up.
void failed(const LaneName& name, bool stalled);
void starved(const LaneName& name);
void unheard(const LaneName& name);
// It has a lane again.
void recovered(const LaneName& name);
Past of(const LaneName& name);

}  // namespace history
}  // namespace rs::rc
