#pragma once

#include <vector>

#include "sim/machine/tensor_map.hpp"

namespace kiln::sim {

// The global side of a bulk copy, as rows in the order in which they lie in shared memory.
struct Box {
  static constexpr u64 outside = 0;

  u32 row_bytes = 0;
  // The part of each row that is inside the tensor.
  u32 first_byte = 0;
  u32 byte_count = 0;
  // The address of that part, or `outside`.
  std::vector<u64> rows;

  u64 bytes() const { return rows.size() * row_bytes; }
};

// The innermost dimension comes first: for im2col, (c, w, h, d, n) and offsets (w, h, d).
using Coordinates = std::array<s64, 5>;

Box tiled_box(const TensorMap& map, const Coordinates& start);
Box im2col_box(const TensorMap& map, const Coordinates& start, const Coordinates& offsets);

}  // namespace kiln::sim
