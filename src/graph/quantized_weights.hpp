#pragma once

#include <optional>

#include "graph/graph.hpp"

namespace kiln {

// The right operand of a MatMul in the form (codes - zero) * scale, with codes of 4 or 8 bits.
struct QuantizedWeights {
  // Looks through the maps that make the operand.
  static std::optional<QuantizedWeights> find(const Graph& graph, const Expr& operand);
  // What pack_quantized_weights has left: rows of codes in whole chunks, and parameters that are constants or views,
  // each shared by whole runs of kRun elements.
  static std::optional<QuantizedWeights> packed_in(const Graph& graph, const MatMul& matmul);
  static constexpr int kRun = 8;

  Expr value() const;

  Expr codes;  // a view
  Expr zero;   // of any type
  Expr scale;
};

// Of an element of the right operand, as it is stored.
int weight_bits(const Graph& graph, const MatMul& matmul);

}  // namespace kiln
