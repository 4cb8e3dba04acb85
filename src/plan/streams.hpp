#pragma once

#include <span>
#include <vector>

#include "kernels/launch.hpp"

namespace kiln {

// Puts independent launches on parallel lanes. A lane runs its launches in order, and lane 0 is the main one. Running
// all launches in their own order is always valid too.
struct Lanes {
  struct Place {
    int lane = 0;
    std::vector<int> waits;  // launches on other lanes that must finish first
    // Every launch after this one starts only when this place's own has finished, so may reuse its memory.
    int overlaps_until = 0;
  };
  std::vector<Place> places;  // one for each launch
  int count = 1;              // of the lanes in use
};

Lanes assign_lanes(std::span<const Launch* const> launches, int most_lanes);

}  // namespace kiln
