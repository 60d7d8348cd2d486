// What each occasion asks of a stream.
#pragma once

#include <cstdint>
#include <iterator>

#include "core/socket/occasion.hpp"

namespace rs::stream {

struct Plan {
    // What becomes of unsent bytes. They are always resent at once, without the peer's help.
    enum class Send : std::uint8_t { keep, pause, end };
    // What becomes of unread bytes: the peer is asked to resend them, and they stay readable until
    // it has. `end_exactly` also wants TCP to hold nothing that only we could take out.
    enum class Receive : std::uint8_t { keep, end, end_exactly };
    // When the call gives the peer a moment to do that. `brief` is like `always`, but if the socket
    // has no other holder, an RC peer's moment is as short as on shared memory.
    enum class Grace : std::uint8_t { never, if_unread, brief, always };
    // What becomes of the bytes that the peer has then still not resent.
    enum class Rest : std::uint8_t {
        stay,      // readable through our hooks
        stand_in,  // the same, but a dead peer's go into a stand-in, if no relative needs them
        expose,    // a dead peer's go into a stand-in, or the connection is reset
        discard,   // nobody here will read them
    };
    enum class Lane : std::uint8_t { keep, disconnect, drop };

    Send send;
    Receive receive;
    Grace grace;
    Rest rest;
    Lane lane;
    bool closes = false;  // the descriptor is sure to be closed
};

namespace detail {

using S = Plan::Send;
using R = Plan::Receive;
using G = Plan::Grace;
using U = Plan::Rest;
using L = Plan::Lane;

// clang-format off
inline constexpr Plan plans[] = {
    /* room_changes  */ {S::pause, R::keep,        G::never,     U::stay,     L::keep},
    /* fork          */ {S::keep,  R::keep,        G::never,     U::stand_in, L::keep},
    /* request       */ {S::end,   R::end,         G::always,    U::stay,     L::keep},
    /* second_holder */ {S::end,   R::end_exactly, G::never,     U::stay,     L::keep},
    /* vacate        */ {S::end,   R::end,         G::always,    U::stay,     L::disconnect},
    /* shut_write    */ {S::end,   R::keep,        G::never,     U::stay,     L::keep},
    /* shut_read     */ {S::keep,  R::end,         G::brief,     U::stay,     L::keep},
    /* blind_holder  */ {S::end,   R::end_exactly, G::always,    U::expose,   L::keep},
    /* seal          */ {S::end,   R::end_exactly, G::always,    U::expose,   L::drop},
    /* close         */ {S::end,   R::end_exactly, G::if_unread, U::discard,  L::drop, true},
    /* exit          */ {S::end,   R::end_exactly, G::if_unread, U::discard,  L::keep, true},
    /* exec          */ {S::end,   R::end_exactly, G::if_unread, U::discard,  L::keep},
};
// clang-format on
static_assert(std::size(plans) == static_cast<std::size_t>(Occasion::exec) + 1);

}  // namespace detail

constexpr const Plan& plan_for(Occasion occasion) {
    return detail::plans[static_cast<std::size_t>(occasion)];
}

// Whether the socket stays on the kernel afterwards.
constexpr bool is_for_good(Occasion occasion) {
    return occasion >= Occasion::shut_write && occasion != Occasion::exec;
}

}  // namespace rs::stream
