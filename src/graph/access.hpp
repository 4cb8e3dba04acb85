#pragma once

#include <optional>
#include <vector>

#include "graph/graph.hpp"
#include "shape/loops.hpp"

// Where expressions touch memory.
namespace kiln {

std::vector<Expr> loads_in(const Expr& expr);  // without repeats
// The loads that always happen, at positions that depend on no data.
std::vector<Expr> unconditional_loads(const Expr& expr);

// The element offset that a Load reads, leaving out any part of its position that depends on data.
Dim offset_of(const Graph& graph, const Expr& load);
Dim offset_of(const Graph& graph, ValueId value, std::span<const Dim> position);

// The elements from a value's first to its last, padding included.
Dim span_of(const Value& value);
Dim bytes_for(DType type, const Dim& elements);
// In bytes, from the start of the memory that it lies in.
Dim end_of(const Value& value);

// The load that should decide the order of loops: the one from the largest tensor.
std::optional<Expr> dominant_load(const Graph& graph, const Expr& expr, const TypicalSizes& typical);

// Whether an expression only re-indexes a value.
bool is_view(const Expr& expr);

// Tensor-core kernels copy rows in pieces of this size.
inline constexpr int kChunkBytes = 16;

// Whether `operand` is a view whose elements along `axis` are adjacent, from an aligned start.
bool has_aligned_rows(const Graph& graph, const Expr& operand, int axis);

}  // namespace kiln
