// The writer's side of the status board. Each function may be called under any socket's lock.
#pragma once

#include "core/status/board_layout.hpp"

namespace rs::status {

// A fresh record, whose address stays valid until it is released. Null if there is no room.
BoardRecord* take_record();
// Its share goes into the totals.
void release_record(BoardRecord* record);

// Holds the process's totals for a change, which rsocket-stat sees whole or not at all. Without a
// board they are kept in private, and cost no system call.
class TotalsChange {
public:
    TotalsChange();
    ~TotalsChange() noexcept(false);
    TotalsChange(const TotalsChange&) = delete;
    TotalsChange& operator=(const TotalsChange&) = delete;

    ProcessTotals* operator->() const { return totals_; }

private:
    ProcessTotals* totals_;
};

// From now on release_record() makes no system call, which a seccomp filter could punish.
void keep_board_mapped();

// Changes whenever the board's descriptor is given up. Records taken before that still work, but
// rsocket-stat no longer sees them.
std::uint32_t board_generation();

}  // namespace rs::status
