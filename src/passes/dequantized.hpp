#pragma once

#include <optional>
#include <vector>

#include "graph/graph.hpp"

namespace kiln {

// An expression as (codes - zero) * factors, less any rounding to 16 bits on the way.
struct Dequantized {
  DType type;  // of the codes
  Expr codes;  // a view, perhaps under Branches that stand for padding
  Expr zero;   // a code, as I32; 0 for floats
  std::vector<Expr> factors;

  static std::optional<Dequantized> of(const Graph& graph, const Expr& expr);
  Expr scale() const;  // F32
  uint64_t parameter_axes() const { return zero.axes() | scale().axes(); }
};

// `shape` with 1 along the axes that an expression does not use.
Shape extents_used_by(const Expr& expr, Shape shape);
// An expression over `shape` as the load of a value of its own, which is computed at load if it is constant.
Expr computed_apart(Graph& graph, const Expr& expr, const Shape& shape);

}  // namespace kiln
