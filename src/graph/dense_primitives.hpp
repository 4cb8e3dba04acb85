#pragma once

#include <cstdint>
#include <optional>

#include "graph/primitives.hpp"

// The primitives that are not fused. They read their node's inputs and write its outputs as dense row-major tensors.
namespace kiln {

// [outer, length, inner] -> the running `op` along the middle axis.
struct Scan {
  ReduceOp op = ReduceOp::Sum;
  bool exclusive = false;
  bool reverse = false;
};

// [rows, length] -> the first `count` values [rows, count] of each row in order, and their I64 positions. Equal values
// keep their order, and NaN is the largest.
struct Sort {
  bool descending = false;
};

// base (any shape), I64 targets [n], updates [n] -> base, with element number targets[i] replaced by or combined with
// updates[i]. A negative target is skipped, and the others are in range.
struct Scatter {
  std::optional<ReduceOp> op;
};

// Bool [n] -> I64 [n] that starts with the positions of the true elements in order, and their I64 count [].
struct Compact {};

}  // namespace kiln
