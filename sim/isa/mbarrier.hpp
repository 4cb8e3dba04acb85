#pragma once

#include "sim/isa/access.hpp"

namespace kiln::sim {

// Fails unless mbarrier.init has made one there, and this thread is ordered after that.
Mbarrier& mbarrier_at(Warp& warp, SharedPlace place);
// For bytes that only those may use who have seen the current phase complete.
Stamp stamp_of_phase(const Mbarrier& mbarrier, u32 pc);
// Releases the warp's earlier accesses to those who wait for the current phase.
void arrive(Warp& warp, Mbarrier& mbarrier, s32 count);
void complete_bytes(Warp& warp, Mbarrier& mbarrier, s64 bytes);

}  // namespace kiln::sim
