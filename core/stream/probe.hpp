#pragma once

#include <array>
#include <optional>

#include "core/base/clock.hpp"

namespace rs::stream {

// TCP repeats a FIN, but not the reset that a dead peer's zero linger sends in its place. That may
// be lost, or lie beyond bytes that we have dropped. Its host answers a keepalive with another.
class Probe {
public:
    [[nodiscard]] bool has_begun() const { return count_ != 0; }
    [[nodiscard]] bool program_keeps_alive(int fd) const;
    // Returns when to call it again, if ever.
    std::optional<base::Duration> step(int fd);
    // Puts back the program's options, if one is under way.
    void end(int fd);

private:
    std::optional<std::array<int, 4>> programs_;
    unsigned count_ = 0;
};

}  // namespace rs::stream
