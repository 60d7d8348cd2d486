#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/base/address.hpp"

namespace rs::datagram {

// A peer that has been idle this long is forgotten, and a socket goes dormant.
constexpr std::chrono::seconds idle_time{5};

// A socket's destinations and sources. It never grows, so a flood of addresses costs nothing more.
//
// A Peer has `address`, `calls` and `in_use()`. A newcomer replaces the least busy peer of its set
// that is not in use, and is not remembered if there is none.
template <typename Peer>
class PeerTable {
public:
    static constexpr std::size_t capacity = 256;
    static constexpr std::size_t ways = 8;

    // The seed keeps a remote host from choosing addresses that collide.
    explicit PeerTable(std::uint64_t seed) : seed_(seed) {}

    Peer* find(const base::Address& address) { return find(address, hash(address)); }

    Peer* find_or_add(const base::Address& address) {
        const std::uint32_t tag = hash(address);
        if (Peer* found = find(address, tag)) return found;
        Peer* victim = nullptr;
        for (std::size_t i = first_of(tag); i < first_of(tag) + ways; ++i) {
            Peer& peer = peers_[i];
            if (!peer.in_use() && (victim == nullptr || peer.calls < victim->calls)) victim = &peer;
        }
        if (victim == nullptr) return nullptr;
        erase(*victim);
        victim->address = address;
        tags_[index_of(*victim)] = tag;
        return victim;
    }

    void erase(Peer& peer) {
        tags_[index_of(peer)] = 0;
        peer = Peer();
    }

    [[nodiscard]] std::size_t index_of(const Peer& peer) const { return &peer - peers_.data(); }
    // Any index names some entry, which may be empty.
    Peer& operator[](std::size_t index) { return peers_[index % capacity]; }

    template <typename Visit>
    void for_each(Visit visit) {
        for (std::size_t i = 0; i < capacity; ++i) {
            if (tags_[i] != 0) visit(peers_[i]);
        }
    }

private:
    static std::size_t first_of(std::uint32_t tag) { return (tag >> 16) * ways % capacity; }

    // Never 0, which marks an empty entry.
    [[nodiscard]] std::uint32_t hash(const base::Address& address) const {
        const in6_addr host = address.as_v6();
        std::uint64_t words[3] = {0, 0, address.port()};
        std::memcpy(words, &host, sizeof host);
        std::uint64_t mixed = seed_;
        for (const std::uint64_t word : words) {
            mixed = (mixed ^ word) * 0x9e3779b97f4a7c15ULL;
            mixed ^= mixed >> 32;
        }
        return static_cast<std::uint32_t>(mixed) | 1U;
    }

    Peer* find(const base::Address& address, std::uint32_t tag) {
        for (std::size_t i = first_of(tag); i < first_of(tag) + ways; ++i) {
            if (tags_[i] == tag && peers_[i].address == address) return &peers_[i];
        }
        return nullptr;
    }

    std::uint64_t seed_;
    std::array<std::uint32_t, capacity> tags_{};
    std::array<Peer, capacity> peers_{};
};

}  // namespace rs::datagram
