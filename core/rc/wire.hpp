// The formats of the rsocket stream protocol. See docs/developer/protocol-rdma.md.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace rs::rc {

inline constexpr bool host_is_big_endian = std::endian::native == std::endian::big;

enum class Type : std::uint8_t {
    data = 0,
    data_and_credits = 1,  // extension
    ignored = 2,
    consumed = 3,  // extension
    credit = 4,
    reserved = 5,
    iomap = 6,
    control = 7,
};

// The top five bits of a CONTROL value. All but the first are extensions.
enum class Control : std::uint8_t {
    standard,
    recall,
    recalled,
    report_every,
    grant,
    commit_high,
    commit_middle,
    commit_low,
    checkpoint,
    checkpoint_heard,
    checkpoint_settled,
    // These cost no credit, because a peer that is stopped returns none.
    resend_coming,
    resend_plain,
    ask,
    stopping,
    stop,
    // Native, and charged.
    parting,
    parting_heard,
};

class Message {
public:
    static constexpr std::uint32_t max_value = (1U << 29) - 1;
    static constexpr std::uint32_t max_operand = (1U << 24) - 1;
    static constexpr std::uint32_t max_count = (1U << 21) - 1;  // with credits
    static constexpr std::uint32_t has_slot = 1U << 16;         // in a CREDIT; an extension
    static constexpr std::uint32_t disconnect = 0;
    static constexpr std::uint32_t shutdown = 2;

    constexpr explicit Message(std::uint32_t word) : word_(word) {}
    constexpr Message(Type type, std::uint32_t value)
        : word_(static_cast<std::uint32_t>(type) << 29 | value) {}
    constexpr Message(Control control, std::uint64_t operand)
        : Message(Type::control, static_cast<std::uint32_t>(control) << 24 |
                                     static_cast<std::uint32_t>(operand & max_operand)) {}
    static constexpr Message data(std::uint32_t count, std::uint8_t credits) {
        return {credits != 0 ? Type::data_and_credits : Type::data,
                static_cast<std::uint32_t>(credits) << 21 | count};
    }

    [[nodiscard]] constexpr std::uint32_t word() const { return word_; }
    [[nodiscard]] constexpr Type type() const { return static_cast<Type>(word_ >> 29); }
    [[nodiscard]] constexpr std::uint32_t value() const { return word_ & max_value; }
    [[nodiscard]] constexpr Control control() const { return static_cast<Control>(value() >> 24); }
    [[nodiscard]] constexpr std::uint32_t operand() const { return word_ & max_operand; }
    [[nodiscard]] constexpr std::uint32_t count() const { return word_ & max_count; }
    [[nodiscard]] constexpr std::uint8_t credits() const { return value() >> 21; }

private:
    std::uint32_t word_;
};

// Table entries, which are in their owner's byte order.
struct Slot {
    std::uint64_t address = 0;
    std::uint32_t key = 0;
    std::uint32_t length = 0;
};
static_assert(sizeof(Slot) == 16 && offsetof(Slot, key) == 8 && offsetof(Slot, length) == 12);

struct IomapEntry {
    std::uint64_t offset = 0;
    Slot target;
};
static_assert(sizeof(IomapEntry) == 24 && offsetof(IomapEntry, target) == 8);

Slot swapped(const Slot& slot);
IomapEntry swapped(const IomapEntry& entry);
// Reads an entry that the device may be writing. The length lands last, so it is read first.
Slot load(const Slot& slot);
// Whether it is not empty and does not wrap round the address space.
bool is_valid(const Slot& slot);

// The number of iomap entries that a hello can announce, at most `wanted`.
std::uint32_t round_iomap_entries(std::uint32_t wanted);

// Ties a lane to its TCP connection.
struct LaneName {
    std::uint16_t server_port = 0;
    std::uint32_t digest = 0;  // of both addresses and ports
    std::uint64_t token = 0;

    bool operator==(const LaneName& other) const = default;
};

inline constexpr std::uint8_t extension_version = 3;
inline constexpr std::size_t ib_prefix_size = 36;

struct Hello {
    bool big_endian = host_is_big_endian;
    std::uint8_t extension = 0;  // the version of our extensions; 0 from rdma-core
    // An ibv_mtu, or 0: the most that the dialler's port takes, and in the reply what both use.
    std::uint8_t mtu = 0;
    bool knock = false;  // it names no queue pair, and only asks whether the listener is there
    // In a knock: the status::Reason for which the dialler wants no lane, or 0.
    std::uint8_t declines = 0;
    std::uint16_t credits = 0;
    std::uint32_t iomap_entries = 0;
    Slot table;  // its length counts slots
    Slot buffer;
    std::optional<LaneName> lane;
};

struct HelloBytes {
    std::array<std::byte, ib_prefix_size + 56> bytes{};
    std::uint8_t length = 0;
};

HelloBytes encode(const Hello& hello, bool ib_prefix);
// Empty unless it is a whole hello, of either kind, whose values can work.
std::optional<Hello> decode_hello(std::span<const std::byte> data, bool ib_prefix);

// The private data of a refusal: "another lane version", and "I am here" to a knock.
using Refusal = std::array<std::byte, 4>;
inline constexpr Refusal version_refusal = {std::byte{'r'}, std::byte{'s'}, std::byte{'v'}, {}};
inline constexpr Refusal knock_answer = {std::byte{'r'}, std::byte{'s'}, std::byte{'k'}, {}};
// "I want no lane", with a status::Reason.
constexpr Refusal declination(std::uint8_t reason) {
    return {std::byte{'r'}, std::byte{'s'}, std::byte{'d'}, std::byte{reason}};
}

}  // namespace rs::rc
