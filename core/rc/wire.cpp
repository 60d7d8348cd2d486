#include "core/rc/wire.hpp"

#include <algorithm>
#include <boost/endian/conversion.hpp>

namespace rs::rc {
namespace {

constexpr std::uint8_t native_version = 1;
constexpr std::uint8_t lane_version = 0x4C;
constexpr std::uint8_t flag_big_endian = 0x01;
constexpr std::uint8_t flag_iomap = 0x02;
constexpr std::uint8_t flag_extended = 0x04;
constexpr std::uint8_t flag_knock = 0x08;
constexpr unsigned mtu_shift = 4;
constexpr unsigned largest_mtu = 5;
constexpr std::uint16_t magic = 0x7273;  // "rs"
constexpr std::size_t native_size = 40;
constexpr std::size_t lane_size = 56;
constexpr std::uint32_t max_slots = 65536;

template <typename T>
void put(std::byte* at, T value) {
    boost::endian::endian_store<T, sizeof(T), boost::endian::order::big>(
        reinterpret_cast<unsigned char*>(at), value);
}

template <typename T>
T get(const std::byte* at) {
    return boost::endian::endian_load<T, sizeof(T), boost::endian::order::big>(
        reinterpret_cast<const unsigned char*>(at));
}

void put_slot(std::byte* at, const Slot& slot) {
    put(at, slot.address);
    put(at + 8, slot.key);
    put(at + 12, slot.length);
}

Slot get_slot(const std::byte* at) {
    return {get<std::uint64_t>(at), get<std::uint32_t>(at + 8), get<std::uint32_t>(at + 12)};
}

std::uint8_t scale(std::uint32_t entries) {
    return entries <= 128 ? entries : 128 + std::min(entries / 256, 127U);
}

std::uint32_t unscale(std::uint8_t scaled) {
    return scaled <= 128 ? scaled : (scaled - 128) * 256;
}

}  // namespace

Slot swapped(const Slot& slot) {
    return {__builtin_bswap64(slot.address), __builtin_bswap32(slot.key),
            __builtin_bswap32(slot.length)};
}

IomapEntry swapped(const IomapEntry& entry) {
    return {__builtin_bswap64(entry.offset), swapped(entry.target)};
}

Slot load(const Slot& slot) {
    const std::uint32_t length = __atomic_load_n(&slot.length, __ATOMIC_ACQUIRE);
    if (length == 0) return {};
    return {__atomic_load_n(&slot.address, __ATOMIC_RELAXED),
            __atomic_load_n(&slot.key, __ATOMIC_RELAXED), length};
}

bool is_valid(const Slot& slot) {
    return slot.address + slot.length > slot.address;
}

std::uint32_t round_iomap_entries(std::uint32_t wanted) {
    return unscale(scale(wanted));
}

HelloBytes encode(const Hello& hello, bool ib_prefix) {
    HelloBytes out;
    const std::size_t start = ib_prefix ? ib_prefix_size : 0;
    std::byte* at = out.bytes.data() + start;
    put(at, hello.lane ? lane_version : native_version);
    put<std::uint8_t>(at + 1, flag_iomap | (hello.big_endian ? flag_big_endian : 0) |
                                  (hello.extension != 0 ? flag_extended : 0) |
                                  (hello.knock ? flag_knock : 0) | hello.mtu << mtu_shift);
    put(at + 2, hello.credits);
    if (hello.extension != 0) put(at + 4, magic);
    put(at + 6, hello.extension);
    put(at + 7, scale(hello.iomap_entries));
    put_slot(at + 8, hello.table);
    put_slot(at + 24, hello.buffer);
    if (hello.lane) {
        put(at + 40, hello.lane->server_port);
        put(at + 42, hello.declines);
        put(at + 44, hello.lane->digest);
        put(at + 48, hello.lane->token);
    }
    out.length = start + (hello.lane ? lane_size : native_size);
    return out;
}

std::optional<Hello> decode_hello(std::span<const std::byte> data, bool ib_prefix) {
    const std::size_t start = ib_prefix ? ib_prefix_size : 0;
    if (data.size() < start + native_size) return {};
    const std::byte* at = data.data() + start;
    const auto version = get<std::uint8_t>(at);
    const auto flags = get<std::uint8_t>(at + 1);

    Hello hello;
    hello.big_endian = (flags & flag_big_endian) != 0;
    hello.credits = get<std::uint16_t>(at + 2);
    if ((flags & flag_extended) != 0 && get<std::uint16_t>(at + 4) == magic) {
        hello.extension = get<std::uint8_t>(at + 6);
    }
    if (hello.extension == extension_version) {
        hello.knock = (flags & flag_knock) != 0;
        hello.mtu = flags >> mtu_shift;
        if (hello.mtu > largest_mtu) return {};
    }
    if ((flags & flag_iomap) != 0) hello.iomap_entries = unscale(get<std::uint8_t>(at + 7));
    hello.table = get_slot(at + 8);
    hello.buffer = get_slot(at + 24);
    if (version == lane_version && hello.extension != 0 && data.size() >= start + lane_size) {
        hello.lane = {get<std::uint16_t>(at + 40), get<std::uint32_t>(at + 44),
                      get<std::uint64_t>(at + 48)};
        hello.declines = get<std::uint8_t>(at + 42);
    } else if (version != native_version) {
        return {};
    }

    if (hello.credits == 0 || !is_valid(hello.buffer)) return {};
    if (hello.table.length < 2 || hello.table.length > max_slots) return {};
    const std::size_t tables =
        hello.table.length * sizeof(Slot) + hello.iomap_entries * sizeof(IomapEntry);
    if (!is_valid({hello.table.address, 0, static_cast<std::uint32_t>(tables)})) return {};
    return hello;
}

}  // namespace rs::rc
