#include <algorithm>

#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {

void widen_odd_products(Graph& graph) {
  constexpr int64_t kVector = kChunkBytes / 2;
  constexpr int64_t kFewestColumns = 64;
  constexpr int64_t kLongestDepth = 256;  // beyond which the stores hardly count
  const std::vector<std::vector<int>> readers = find_readers(graph);
  const std::vector<bool> is_output = find_outputs(graph);
  for (Node& node : graph.nodes) {
    auto* matmul = std::get_if<MatMul>(&node.primitive);
    if (!matmul || bits_of(matmul->operand_type) != 16 || !is_view(matmul->b) ||
        !provably_le(matmul->depth, kLongestDepth))
      continue;
    const ValueId id = node.outputs[0];
    Value& result = graph.values[id];
    const Dim columns = result.shape[kColumnAxis];
    // A reader of each element may join the product, and other primitives take their sizes from their inputs.
    const auto needs_true_size = [&](int number) {
      const Node& reader = graph.nodes[number];
      const bool may_join =
          std::holds_alternative<Map>(reader.primitive) || std::holds_alternative<Reduce>(reader.primitive);
      return std::ranges::count(reader.inputs, id) > 0 ||
             (may_join && product(loop_extents(graph, reader)) == product(result.shape));
    };
    if (!columns.is_constant() || columns.constant() < kFewestColumns || columns.constant() % 2 == 0 || is_output[id] ||
        !result.strides.empty() || std::ranges::any_of(readers[id], needs_true_size)) {
      continue;
    }
    result.shape[kColumnAxis] = round_up(columns, kVector);
    Index axes = axes_of(loop_extents(graph, node));
    axes[kColumnAxis] = min(axes[kColumnAxis], columns - 1);
    matmul->b = matmul->b.at(axes);
  }
}

}  // namespace kiln
