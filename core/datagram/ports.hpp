#pragma once

#include <vector>

#include "core/ud/queue_pair.hpp"

namespace rs::datagram {

// A socket's queue pairs, one for each local address in use. Call under the socket's lock.
class Ports {
public:
    static constexpr std::size_t capacity = 16;

    // Queue pairs that have left the set. Its destructor closes them, so let it outlive the lock.
    class Leaving {
    public:
        Leaving() = default;
        Leaving(const Leaving&) = delete;
        Leaving& operator=(const Leaving&) = delete;
        ~Leaving() {
            for (const base::Ref<ud::QueuePair>& port : ports_) {
                if (port) port->close();
            }
        }
        void add(base::Ref<ud::QueuePair> port) {
            port->retire();
            ports_.at(count_++) = std::move(port);
        }

    private:
        std::array<base::Ref<ud::QueuePair>, capacity> ports_;
        std::size_t count_ = 0;
    };

    Ports() { ports_.reserve(capacity); }

    [[nodiscard]] std::size_t size() const { return ports_.size(); }
    [[nodiscard]] auto begin() const { return ports_.begin(); }
    [[nodiscard]] auto end() const { return ports_.end(); }

    // Null unless it is usable.
    [[nodiscard]] ud::QueuePair* find(const base::Address& local) const {
        for (const base::Ref<ud::QueuePair>& port : ports_) {
            if (port->usable() && port->local().same_host(local)) return port.get();
        }
        return nullptr;
    }
    void add(base::Ref<ud::QueuePair> port) { ports_.push_back(std::move(port)); }

    // Takes out those that have failed, or all of them.
    void remove(bool all, Leaving& leaving) {
        std::erase_if(ports_, [&](const base::Ref<ud::QueuePair>& port) {
            if (!all && port->usable()) return false;
            leaving.add(port);
            return true;
        });
    }

private:
    std::vector<base::Ref<ud::QueuePair>> ports_;
};

}  // namespace rs::datagram
