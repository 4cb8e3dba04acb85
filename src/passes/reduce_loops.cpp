#include "passes/reduce_loops.hpp"

#include "graph/access.hpp"

namespace kiln {
namespace {

// Threads that share a shorter run than this would mostly idle.
constexpr int64_t kShortestRun = 8;

Dim leading_offset(const Graph& graph, const Node& node, const TypicalSizes& typical) {
  const std::optional<Expr> load = dominant_load(graph, std::get<Reduce>(node.primitive).body, typical);
  const Shape extents = loop_extents(graph, node);
  return load ? offset_of(graph, *load) : flatten(axes_of(extents), extents);
}

}  // namespace

ReduceLoops::ReduceLoops(const Graph& graph, const Node& node, const TypicalSizes& typical)
    : digits(loop_extents(graph, node), Shape{leading_offset(graph, node, typical)}),
      order(digits.slowest_first(leading_offset(graph, node, typical), typical)) {
  const int rank = graph[node.outputs[0]].rank();
  int64_t run = 1;
  for (const int digit : order) {
    const bool is_kept = digits.origin[digit] < rank;
    (is_kept ? kept : reduced).push_back(digit);
    run = is_kept ? 1 : run * typical(digits.extents[digit]);
  }
  rows_are_contiguous = kept.empty() || run >= kShortestRun;
}

Index ReduceLoops::axes_at(const Dim& row, const Dim& place) const {
  Index values;
  digits.assign(kept, row, values);
  digits.assign(reduced, place, values);
  return at(digits.axes, values);
}

}  // namespace kiln
