#pragma once

#include <string>
#include <vector>

#include "graph/graph.hpp"

namespace kiln {

struct Store {
  ValueId value;
  Index position;
  Expr body;
  bool once_per_row = false;  // in a Rows group: does not run over axis 1
};

struct Reduction {
  ReduceOp op;
  Expr body;
};

// Nodes that run as one kernel: at most one anchor, and the maps and reductions that are fused into it.
struct Group {
  enum class Kind : uint8_t {
    Pointwise,  // one axis
    Rows,       // axis 0 runs over rows, and reductions over axis 1; reduction n gives Result n
    Tiles,      // axes batch, row and column over the output of a MatMul, Conv or Attention, which is Result 0
    Stream,     // the same axes, for MatMuls of a few rows with weights; product n is Result n
    Opaque,     // a node that stands alone
  };

  Kind kind;
  int anchor = -1;  // the node that started it
  Shape extents;
  std::vector<Reduction> reductions;  // each may use the results of those before it
  std::vector<Store> stores;
  bool rows_are_contiguous = false;  // in a Rows group: memory runs along axis 1, rather than axis 0
  std::vector<int> nodes;

  // In a Stream group. The products share their left operand, which is computed from `reductions` as in a Rows group.
  std::vector<int> products;
  Expr left;
};

// The shared memory that a Stream group needs for one row of its left operand, beyond the row itself.
inline constexpr int kStreamBytesPerRow = 2048;

// The axes of a Tiles group, and of a MatMul or an Attention once passes have given them rank 3.
inline constexpr int kBatchAxis = 0;
inline constexpr int kRowAxis = 1;
inline constexpr int kColumnAxis = 2;
inline constexpr int kDepthAxis = 3;  // a MatMul's k
inline constexpr int kKeyAxis = 3;
inline constexpr int kHeadAxis = 4;

std::string to_string(const Group& group);

}  // namespace kiln
