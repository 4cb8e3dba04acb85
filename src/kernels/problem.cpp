#include "kernels/problem.hpp"

#include <algorithm>
#include <utility>

#include "graph/access.hpp"
#include "graph/identity.hpp"

namespace kiln {
namespace {

// Leaves room for the last block to reach past the end.
constexpr int64_t kIndexMargin = int64_t{1} << 20;
constexpr int64_t kLargestNarrowCount = (int64_t{1} << 31) - kIndexMargin;

Shape counts_of(const Problem& problem) {
  Shape counts = problem.group.extents;
  for (ValueId id = 0; id < problem.tensor_count(); ++id) counts.push_back(span_of(problem.graph[id]));
  return counts;
}

Fingerprint identity_of(const Problem& problem) {
  const KernelSettings& settings = problem.settings;
  Fingerprint identity = structure_of(problem.graph).then(fingerprint_of(problem.group)).then(problem.operand_count);
  for (const Node& anchor : problem.graph.nodes) {
    if (std::holds_alternative<CustomCall>(anchor.primitive))
      identity = identity.then(identity_of(problem.graph, anchor));
  }
  identity = identity.then(static_cast<uint64_t>(settings.precision));
  for (const bool flag : {settings.specialized, settings.wide_indices, settings.avoid_tensor_maps})
    identity = identity.then(flag ? 1 : 0);
  return identity;
}

class Closure {
 public:
  Closure(const Graph& graph, const Group& group)
      : graph_(graph), read_(values_read_by(graph, group)), written_(values_written_by(graph, group)) {
    problem_.group = group;
  }

  PosedProblem pose(const KernelSettings& settings) && {
    add_anchors(problem_.group);
    const auto renumber = [&](ValueId id) { return number_of(id); };
    std::ranges::for_each(read_, renumber);
    problem_.operand_count = static_cast<int>(values_.size());
    std::ranges::for_each(written_, renumber);
    const std::vector<ValueId> tensors = values_;
    problem_.result_count = static_cast<int>(tensors.size()) - problem_.operand_count;
    // What a group computes for itself is no tensor, but its shape is still needed.
    for (Node& anchor : problem_.graph.nodes) {
      replace_values(anchor, renumber);
      std::ranges::transform(anchor.outputs, anchor.outputs.begin(), renumber);
    }
    renumber_values(problem_.group);

    problem_.settings = settings;
    problem_.settings.wide_indices |= std::ranges::any_of(
        counts_of(problem_), [](const Dim& count) { return count.range().min > kLargestNarrowCount; });
    problem_.identity = identity_of(problem_);
    return {std::make_shared<const Problem>(std::move(problem_)), tensors};
  }

 private:
  // A producer's follow the group's own, and are numbered from 0 again.
  void add_anchors(Group& group) {
    group.nodes.clear();
    if (!group.runs_anchors()) group.anchors.clear();
    for (int number = 0; number < std::ssize(group.anchors); ++number)
      add_anchor(group, graph_.nodes[std::exchange(group.anchors[number], number)]);
    for (Group& producer : group.producer) add_anchors(producer);
  }

  void renumber_values(Group& group) {
    for (Expr* expr : expressions_of(group))
      *expr = with_values_replaced(*expr, [&](ValueId id) { return number_of(id); });
    for (Store* store : stores_of(group)) store->value = number_of(store->value);
    if (group.left && group.left->source >= 0) group.left->source = number_of(group.left->source);
    for (Group& producer : group.producer) renumber_values(producer);
  }

  void add_anchor(const Group& group, const Node& node) {
    Node& anchor = problem_.graph.nodes.emplace_back(Node{node.primitive, node.inputs, node.outputs});
    auto* matmul = std::get_if<MatMul>(&anchor.primitive);
    if (matmul && group.computes_left_operands()) matmul->a = constant(DType::F32, 0);
    // Only a cache is fetched early for being an input, so other problems do not tell inputs apart.
    if (cache_of(anchor.primitive)) caches_ = anchor.inputs;
  }

  ValueId number_of(ValueId id) {
    const auto number = static_cast<ValueId>(std::ranges::find(values_, id) - values_.begin());
    if (number < std::ssize(values_)) return number;
    values_.push_back(id);
    const Value& value = graph_[id];
    const bool keeps_kind = value.kind == ValueKind::Weight || std::ranges::count(caches_, id) > 0;
    problem_.graph.values.push_back(
        {.type = value.type,
         .shape = value.shape,
         .kind = keeps_kind ? value.kind : ValueKind::Computed,
         .strides = strides_of(value) == row_major_strides(value.shape) ? Shape{} : value.strides,
         .start_bytes = value.start_bytes,
         .extreme = value.extreme});
    return number;
  }

  const Graph& graph_;
  std::vector<ValueId> read_;
  std::vector<ValueId> written_;
  Problem problem_;
  std::vector<ValueId> values_;
  std::vector<ValueId> caches_;
};

}  // namespace

bool Problem::can_be_timed() const {
  return std::ranges::none_of(graph.nodes, [](const Node& node) {
    const auto* attention = std::get_if<Attention>(&node.primitive);
    return (attention && attention->cache) || std::holds_alternative<RoutedMatMul>(node.primitive);
  });
}

Dim Problem::depth() const {
  if (group.kind == Group::Kind::Rows) return group.extents[1];
  if (group.kind != Group::Kind::Tiles) return 1;
  const Primitive& anchor = graph.nodes[0].primitive;
  if (const auto* attention = std::get_if<Attention>(&anchor)) return attention->keys;
  if (std::holds_alternative<LinearAttention>(anchor)) return group.extents[kRowAxis];
  const auto* matmul = std::get_if<MatMul>(&anchor);
  return matmul ? matmul->depth : Dim(1);
}

Shape Problem::narrow_sizes() const {
  Shape sizes;
  for (const Dim& count : counts_of(*this)) {
    if (!settings.wide_indices && count.range().max > kLargestNarrowCount) sizes.push_back(count + kIndexMargin);
  }
  return sizes;
}

PosedProblem pose(const Graph& graph, const Group& group, const KernelSettings& settings) {
  return Closure(graph, group).pose(settings);
}

}  // namespace kiln
