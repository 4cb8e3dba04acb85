#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "graph/scalar.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

// Nothing for a node that is not worth comparing.
std::optional<Fingerprint> identity_of(const Graph& graph, const Node& node) {
  const std::vector<Expr> expressions = expressions_of(node.primitive);
  if (expressions.empty() || std::holds_alternative<Attention>(node.primitive) || node.outputs.size() > 1)
    return std::nullopt;
  const Value& output = graph[node.outputs[0]];
  Fingerprint identity{node.primitive.index(), static_cast<uint64_t>(output.type)};
  identity = identity.then(output.shape.size()).then(output.strides.size());
  if (const auto* reduce = std::get_if<Reduce>(&node.primitive))
    identity = identity.then(static_cast<uint64_t>(reduce->op));
  if (const auto* matmul = std::get_if<MatMul>(&node.primitive))
    identity = identity.then(static_cast<uint64_t>(matmul->operand_type));
  for (const Dim& size : concatenate(loop_extents(graph, node), output.strides))
    identity = identity.then(size.fingerprint());
  for (const Expr& expr : expressions) identity = identity.then(expr.fingerprint());
  return identity;
}

}  // namespace

void remove_dead_code(Graph& graph) {
  std::vector<bool> is_needed = find_outputs(graph);
  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool is_live =
        std::holds_alternative<ReadBack>(node->primitive) ||
        std::any_of(node->outputs.begin(), node->outputs.end(), [&](ValueId id) { return is_needed[id]; });
    for (const ValueId output : node->outputs) graph.values[output].number = -1;
    if (!is_live) continue;
    for (const ValueId value : values_read_by(*node)) is_needed[value] = true;
    kept.push_back(std::move(*node));
  }
  graph.nodes.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
  edit_nodes(graph, [](Node&) {});
}

void merge_duplicates(Graph& graph) {
  const std::vector<bool> is_output = find_outputs(graph);
  std::vector<ValueId> original(graph.values.size());
  std::iota(original.begin(), original.end(), 0);
  std::unordered_map<Fingerprint, ValueId, Fingerprint::Hasher> seen;
  // Exporters repeat a scale for each use, which would hide that the uses are the same.
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    const Value& value = graph[id];
    if (value.kind != ValueKind::Constant || !value.tensor.data || value.tensor.element_count() != 1) continue;
    const Fingerprint identity = constant(read_scalar(value.type, value.tensor.data.get())).fingerprint();
    original[id] =
        seen.try_emplace(identity.then(static_cast<uint64_t>(value.type)).then(value.rank()), id).first->second;
  }
  for (Node& node : graph.nodes) {
    replace_values(node, [&](ValueId id) { return original[id]; });
    const std::optional<Fingerprint> identity = identity_of(graph, node);
    if (!identity || is_output[node.outputs[0]]) continue;
    original[node.outputs[0]] = seen.try_emplace(*identity, node.outputs[0]).first->second;
  }
  remove_dead_code(graph);
}

void separate_outputs(Graph& graph) {
  std::vector<bool> needs_copy = find_constants(graph);
  for (ValueId& output : graph.outputs) {
    const ValueId source = output;
    const Node* producer = graph.producer(source);
    // An output is stored in row-major order, whatever a convolution or another reader would like.
    if (needs_copy[source] || !producer || std::holds_alternative<Conv>(producer->primitive)) {
      graph.origin = producer ? producer->origin : graph[source].name;
      output = graph.add_map(graph[source].type, graph[source].shape,
                             [&](const Index& at) { return graph.load(source, at); });
    }
    needs_copy[source] = true;
  }
}

void substitute_symbols(Graph& graph, std::span<const std::optional<Dim>> symbols) {
  if (std::none_of(symbols.begin(), symbols.end(), [](const std::optional<Dim>& value) { return value.has_value(); }))
    return;
  const auto substitute = [&](Shape& sizes) {
    for (Dim& size : sizes) size = size.given(symbols);
  };
  for (Value& value : graph.values) {
    substitute(value.shape);
    substitute(value.strides);
  }
  for (Node& node : graph.nodes) {
    for (Expr* expr : expressions_of(node.primitive)) {
      *expr = rewrite(
          *expr, [&](const Expr& part) { return part.op() == Op::Index ? Expr(part.dim().given(symbols)) : part; });
    }
    if (auto* reduce = std::get_if<Reduce>(&node.primitive)) substitute(reduce->extents);
    if (auto* conv = std::get_if<Conv>(&node.primitive)) substitute(conv->pads);
    if (auto* matmul = std::get_if<MatMul>(&node.primitive)) matmul->depth = matmul->depth.given(symbols);
    if (auto* attention = std::get_if<Attention>(&node.primitive)) attention->keys = attention->keys.given(symbols);
  }
  remove_dead_code(graph);
}

}  // namespace kiln
