#include "passes/dequantized.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

// With no zero point, and a scale that uses at most the first `scale_axes` axes.
std::optional<Dequantized> symmetric_bytes(const Graph& graph, ValueId value, int scale_axes) {
  std::optional<Dequantized> found = Dequantized::of(graph, graph.load(value, axes_of(graph[value].shape)));
  if (!found || !found->zero.is_constant(0) || found->parameter_axes() >> scale_axes != 0) return std::nullopt;
  const bool fits = found->type == DType::F8E4M3 || found->type == DType::F8E5M2 || found->type == DType::I8;
  return fits ? found : std::nullopt;
}

void keep_packed(Graph& graph, Node& node) {
  ValueId input = node.inputs[0];
  const Shape taps = graph[node.inputs[1]].shape;
  const std::optional<Dequantized> weights = symmetric_bytes(graph, node.inputs[1], 1);
  if (!weights || !product(std::span(taps).subspan(1)).is_multiple_of(kChunkBytes)) return;
  const Shape shape = graph[node.outputs[0]].shape;
  Expr scale = weights->scale().at(Index{axes_of(shape)[1]});

  // F16 holds any of these codes exactly, whatever type they were dequantised to.
  if (graph[input].type != DType::F16) {
    const std::optional<Dequantized> x = symmetric_bytes(graph, input, 0);
    if (!x || !taps[1].is_multiple_of(kChunkBytes / size_of(DType::F16))) return;
    input = graph.add_map(DType::F16, graph[input].shape, [&](const Index&) { return cast(x->codes, DType::F32); });
    scale = scale * x->scale();
  }
  const ValueId codes = graph.add_map(weights->type, taps,
                                      [&](const Index&) { return cast(weights->codes, compute_type(weights->type)); });
  graph.values[codes].strides = channels_last_strides(taps);
  const ValueId sums = graph.add_node(node.primitive, {input, codes}, {{DType::F32, shape}})[0];
  redefine(graph, node, [&](const Index& at) { return graph.load(sums, at) * scale; });
}

}  // namespace

void keep_filters_packed(Graph& graph, const Target& target) {
  // Warpgroups read their right operand from shared memory, where it cannot be expanded.
  if (!target.tensor_cores || target.warpgroup_mma) return;
  edit_nodes(graph, [&](Node& node) {
    const bool is_conv = std::holds_alternative<Conv>(node.primitive);
    if (is_conv && bits_of(graph[node.inputs[1]].type) > 8) keep_packed(graph, node);
  });
  remove_dead_code(graph);
}

}  // namespace kiln
