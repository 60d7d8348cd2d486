// From the library's reasons at both ends to what the operator should do.
#pragma once

#include "tools/fabric/protocol.hpp"

namespace rs::fabric {

// Keeps the most telling reason that either end has given. One end often sees only the other's
// silence, and a search that is repeated hides why the last one failed.
class Diagnosis {
public:
    void hear(const std::string& host, const EndState& state);
    // Whether waiting longer is of no use.
    [[nodiscard]] bool is_final() const;
    [[nodiscard]] Failure failure() const;

private:
    // Into the table of causes, where the most telling come first.
    std::size_t rank_ = SIZE_MAX;
    std::string problem_ = "neither end found the other in time";
};

}  // namespace rs::fabric
