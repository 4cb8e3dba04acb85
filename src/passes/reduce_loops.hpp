#pragma once

#include <vector>

#include "graph/graph.hpp"
#include "shape/loops.hpp"

namespace kiln {

// The loops of a Reduce node, in the order in which its input lies in memory.
struct ReduceLoops {
  ReduceLoops(const Graph& graph, const Node& node, const TypicalSizes& typical);

  // The node's axes, for a row and a place in it.
  Index axes_at(const Dim& row, const Dim& place) const;

  Digits digits;
  std::vector<int> order;  // slowest first, like the two below
  std::vector<int> kept;
  std::vector<int> reduced;
  bool rows_are_contiguous = false;
};

}  // namespace kiln
