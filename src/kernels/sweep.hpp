#pragma once

#include <algorithm>
#include <vector>

#include "kernels/problem.hpp"

// Which bytes a range of a kernel's blocks may touch, so that a plan can run the next kernel before this one is
// through.
namespace kiln {

// Says that a launch's blocks go through its group's rows in order: each `blocks` of them compute the next `rows`.
struct Slabs {
  int64_t blocks = 0;  // 0 if they do not
  int64_t rows = 0;
  int64_t image_rows = 0;  // unless 0, a new slab starts after each so many rows
  // Unless 0, a slab is so many lines of one image, and all slabs can start some lines early. With that lag, one needs
  // no line of the slab below from the kernel before.
  int lines = 0;
  // Its number in the step. Those before it read only weights, and write only the step's own buffers.
  size_t launch = 0;
  bool finishes_columns = false;  // of the group's statistics, which is otherwise left to later launches
};

inline constexpr Range kNoBytes{std::numeric_limits<int64_t>::max(), -1};

inline Range hull(const Range& a, const Range& b) { return {std::min(a.min, b.min), std::max(a.max, b.max)}; }

struct Sweep {
  struct Access {
    int tensor;
    bool writes;
    std::vector<Range> bytes;  // for each slab; never too few
  };

  int slabs() const { return static_cast<int>(first_blocks.size()) - 1; }

  std::vector<int64_t> first_blocks;  // of each slab, and then the number of all
  std::vector<Access> accesses;
};

bool has_constant_sizes(const Problem& problem);

// These take a problem with constant sizes.
int lines_read_below(const Problem& problem);  // by a convolution's window
Sweep sweep_of(const Problem& problem, const Slabs& slabs, int lag);

}  // namespace kiln
