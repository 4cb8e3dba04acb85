#include "fusion/chains.hpp"

#include <algorithm>

#include "fusion/merges.hpp"
#include "fusion/pieces.hpp"
#include "graph/access.hpp"
#include "kernels/limits.hpp"

namespace kiln {
namespace {

constexpr size_t kMostProducts = 6;
constexpr int64_t kLargestWindow = 9;
constexpr int64_t kChunk = kChunkBytes / 2;

// A single column would leave no trace of its stage in an index.
bool suits_a_stage(const Dim& columns) { return columns.is_constant() && columns.constant() > 1; }

Index axes_at(const Dim& rows, const Dim& columns) { return axes_of(Shape{1, rows, columns}); }

Group source_stage(const Group& group, const Dim& rows, const Dim& columns, const Index& axes) {
  Group chain{.kind = Group::Kind::Chain, .extents = {1, rows, columns}, .nodes = group.nodes, .stages = {{columns}}};
  for (const Reduction& reduction : group.reductions)
    chain.reductions.push_back({reduction.op, reduction.body.at(axes)});
  for (const Store& store : group.stores)
    chain.stores.push_back({store.value, at(store.position, axes), store.body.at(axes), store.once_per_row});
  return chain;
}

// Without the zeros that pad a packed operand.
Dim filled_depth(const Graph& graph, const MatMul& matmul) {
  const ValueId operand = matmul.a.id();
  if (!graph.producer_as<Map>(operand) || graph[operand].rank() == 0) return matmul.depth;
  const Shape& shape = graph[operand].shape;
  const Piece last = cut_into_pieces(graph, *graph.producer(operand)).back();
  const bool is_padding = last.body.is_constant(0) && shape.back() == matmul.depth &&
                          position_of(matmul.a)->back() == Dim::axis(kDepthAxis, matmul.depth) &&
                          std::equal(shape.begin(), shape.end() - 1, last.shape.begin()) &&
                          last.position.back() - Dim::axis(graph[operand].rank() - 1, last.shape.back()) ==
                              matmul.depth - last.shape.back();
  return is_padding && provably_lt(last.shape.back(), kChunk) ? matmul.depth - last.shape.back() : matmul.depth;
}

// The Pointwise group that spells the windows out.
Group without_windows(const Group& stencil) {
  Group group{.kind = Group::Kind::Pointwise, .extents = {stencil.extents[0]}, .nodes = stencil.nodes};
  const Dim row = Dim::axis(0, stencil.extents[0]);
  std::vector<Expr> totals;
  const auto spelt_out = [&](const Expr& body, int64_t tap) {
    return rewrite(body.at(Index{row, tap}),
                   [&](const Expr& part) { return part.op() == Op::Result ? totals[part.id()] : part; });
  };
  for (const Reduction& reduction : stencil.reductions) {
    Expr total = spelt_out(reduction.body, 0);
    for (int64_t tap = 1; tap < stencil.extents[1].constant(); ++tap)
      total = apply(combiner_of(reduction.op), total, spelt_out(reduction.body, tap));
    totals.push_back(total);
  }
  for (const Store& store : stencil.stores)
    group.stores.push_back({store.value, store.position, spelt_out(store.body, 0)});
  return group;
}

bool is_small_stencil(const Group& group) {
  const Range window = group.extents.back().range();
  return group.kind == Group::Kind::Rows && !group.rows_are_contiguous && window.min == window.max && window.min > 0 &&
         window.max <= kLargestWindow && std::ranges::all_of(group.stores, &Store::once_per_row);
}

// With its elements in the rows that `next` has.
std::optional<Group> as_chain_before(const Graph& graph, const Group& group, const Group& next) {
  if (group.columns) return std::nullopt;
  if (is_small_stencil(group)) return as_chain_before(graph, without_windows(group), next);
  if (group.kind != Group::Kind::Pointwise) return as_chain(graph, group);
  const Dim& rows = next.extents[kRowAxis];
  const Dim& columns = next.stages[0].columns;
  if (group.extents[0] != rows * columns) return std::nullopt;
  const Index axes = axes_at(rows, columns);
  return source_stage(group, rows, columns, {axes[kRowAxis] * columns + axes[kColumnAxis]});
}

}  // namespace

std::optional<Group> as_chain(const Graph& graph, const Group& group, Padding padding) {
  if (group.kind == Group::Kind::Chain) return group;
  if (group.columns) return std::nullopt;
  if (group.kind == Group::Kind::Rows && suits_a_stage(group.extents[1])) {
    const Index axes = axes_at(group.extents[0], group.extents[1]);
    return source_stage(group, group.extents[0], group.extents[1], {axes[kRowAxis], axes[kColumnAxis]});
  }
  if (group.kind != Group::Kind::Tiles || group.left || !suits_a_stage(group.extents[kColumnAxis]) ||
      !std::ranges::all_of(group.anchors, [&](int anchor) { return can_be_chained(graph, graph.nodes[anchor]); })) {
    return std::nullopt;
  }
  const auto& matmul = std::get<MatMul>(graph.nodes[group.anchors[0]].primitive);
  const Dim depth = padding == Padding::Dropped ? filled_depth(graph, matmul) : matmul.depth;
  const Index axes = axes_at(group.extents[kRowAxis], depth);
  Group chain = group;
  chain.kind = Group::Kind::Chain;
  chain.stages = {{depth, 0, matmul.a.at(Index{0, axes[kRowAxis], 0, axes[kColumnAxis]})},
                  {group.extents[kColumnAxis], static_cast<int>(group.anchors.size())}};
  for (Reduction& reduction : chain.reductions) reduction.stage = 1;
  for (Store& store : chain.stores) store.stage = 1;
  return chain;
}

void drop_padding(Group& chain) {
  const auto is_first = [](const auto& part) { return part.stage == 0; };
  if (chain.stages.empty() || std::ranges::any_of(chain.stores, is_first) ||
      std::ranges::any_of(chain.reductions, is_first))
    return;
  Group::Stage& first = chain.stages[0];
  const Expr& operand = first.operand;
  if (!operand || operand.op() != Op::Branch || operand.operand(0).op() != Op::Lt || !operand.operand(2).is_constant(0))
    return;
  const Expr& column = operand.operand(0).operand(0);
  const Expr& end = operand.operand(0).operand(1);
  if (column != Expr(Dim::axis(kColumnAxis, first.columns)) || !end.is_dim() || !suits_a_stage(end.dim()) ||
      !provably_lt(first.columns - end.dim(), kChunk)) {
    return;
  }
  first = {end.dim(), 0, operand.operand(1).at(axes_at(chain.extents[kRowAxis], end.dim()))};
}

std::optional<Group> chained(const Graph& graph, const Group& first, const Group& second) {
  const std::optional<Group> start = as_chain_before(graph, first, second);
  if (!start || start->extents != Shape{1, second.extents[kRowAxis], second.stages[0].columns} ||
      start->anchors.size() + second.anchors.size() > kMostProducts) {
    return std::nullopt;
  }
  std::optional<Group> chain = appended(graph, *start, second, {});
  if (!chain) return std::nullopt;
  chain->extents = second.extents;
  chain->anchors.insert(chain->anchors.end(), second.anchors.begin(), second.anchors.end());
  return chain;
}

}  // namespace kiln
