#pragma once

#include "sim/machine/fault.hpp"

namespace kiln::sim {

// A surface object is the device address of one of these. Rows follow each other with no gap.
struct Surface {
  u64 address;
  u32 width;
  u32 height;
  u32 texel_bytes;
};

}  // namespace kiln::sim
