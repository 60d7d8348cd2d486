#pragma once

#include <atomic>
#include <boost/config.hpp>
#include <cstdint>

namespace rs::base {

// A yes or no that is found on first need. Unlike a local static it takes no lock, so a signal
// handler may ask too. Threads that race each find it.
class CachedAnswer {
public:
    template <typename Find>
    bool get(Find find) {
        if (BOOST_UNLIKELY(state_ == State::unknown)) state_ = find() ? State::yes : State::no;
        return state_ == State::yes;
    }

private:
    enum class State : std::uint8_t { unknown, no, yes };
    std::atomic<State> state_{State::unknown};
};

}  // namespace rs::base
