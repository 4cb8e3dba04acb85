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

std::optional<Group> in_rows(const Group& map, const Dim& rows, const Dim& columns) {
  if (map.extents[0] != rows * columns) return std::nullopt;
  const Index axes = axes_at(rows, columns);
  return source_stage(map, rows, columns, {axes[kRowAxis] * columns + axes[kColumnAxis]});
}

// With its elements in the rows that `next` has.
std::optional<Group> as_chain_before(const Graph& graph, const Group& group, const Group& next) {
  if (group.columns) return std::nullopt;
  if (is_small_stencil(group)) return as_chain_before(graph, without_windows(group), next);
  if (group.kind != Group::Kind::Pointwise) return as_chain(graph, group);
  return in_rows(group, next.extents[kRowAxis], next.stages[0].columns);
}

// The chain that computes the row `row` in the place of each of its own.
Group with_rows_at(Group chain, const Dim& row) {
  const auto axes_of_stage = [&](size_t stage) {
    return Index{0, row, Dim::axis(kColumnAxis, chain.stages[stage].columns)};
  };
  for (size_t stage = 0; stage < chain.stages.size(); ++stage) {
    if (Expr& operand = chain.stages[stage].operand) operand = operand.at(axes_of_stage(stage));
  }
  for (Reduction& reduction : chain.reductions) reduction.body = reduction.body.at(axes_of_stage(reduction.stage));
  for (Store& store : chain.stores) {
    store.position = at(store.position, axes_of_stage(store.stage));
    store.body = store.body.at(axes_of_stage(store.stage));
  }
  return chain;
}

// Which row of a tensor an offset is in, if it goes through a whole row and the tensor has as many as the chain.
std::optional<Dim> row_at(const Dim& offset, const Value& tensor, const Index& axes, const Dim& rows) {
  const Dim pitch = floor_div(span_of(tensor), rows);
  const Dim row = floor_div(offset.at(Index{0, axes[kRowAxis], 0}), pitch);
  return pitch * rows == span_of(tensor) && row * pitch + axes[kColumnAxis] == offset ? std::optional(row)
                                                                                      : std::nullopt;
}

// What a chain evaluates first.
const Expr& start_of(const Group& chain) {
  if (!chain.reductions.empty() && chain.reductions[0].stage == 0) return chain.reductions[0].body;
  return chain.stages[0].operand ? chain.stages[0].operand : chain.stores[0].body;
}

// Rows are independent, so either chain may take the other's order, as around a partition into windows. A store
// reaches every row once, whereas a load may miss some.
void align_rows(const Graph& graph, Group& first, Group& second, Stores stores) {
  const Dim& rows = second.extents[kRowAxis];
  if (!rows.is_constant() || rows.constant() < 2) return;
  const Index axes = axes_at(rows, second.stages[0].columns);
  for (const Expr& load : unconditional_loads(start_of(second))) {
    const Value& tensor = graph[load.id()];
    const auto store = std::ranges::find(first.stores, load.id(), &Store::value);
    if (store == first.stores.end() || store->once_per_row || store->stage + 1 != std::ssize(first.stages) ||
        !is_view(load) || !span_of(tensor).is_constant() || !provably_le(rows, span_of(tensor))) {
      continue;
    }
    const std::optional<Dim> written = row_at(offset_of(graph, store->value, store->position), tensor, axes, rows);
    const std::optional<Dim> read = row_at(offset_of(graph, load), tensor, axes, rows);
    if (!written || !read || written == read) return;
    const Dim own = read->at(Index{0, Dim::axis(0, rows)});
    if (const std::optional<Index> row =
            invert(Shape{rows}, own, {rows, *written}, {}, own, TypicalSizes(graph.symbols.size()))) {
      second = with_rows_at(std::move(second), row->front());
    } else if (written == axes[kRowAxis] && stores == Stores::Unread) {
      first = with_rows_at(std::move(first), *read);
    }
    return;
  }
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

std::optional<Group> as_chain_after(const Graph& graph, const Group& group, const Group& previous, Padding padding) {
  if (group.kind != Group::Kind::Pointwise) return as_chain(graph, group, padding);
  // A view may share its source's buffer, and then costs nothing.
  const auto computes_floats = [&](const Store& store) {
    const DType type = graph[store.value].type;
    return !is_view(store.body) && is_float(type) && (bits_of(type) == 16 || bits_of(type) == 32);
  };
  if ((previous.kind != Group::Kind::Tiles && previous.kind != Group::Kind::Chain) ||
      !suits_a_stage(previous.extents[kColumnAxis]) || !std::ranges::all_of(group.stores, computes_floats)) {
    return std::nullopt;
  }
  return in_rows(group, previous.extents[kRowAxis], previous.extents[kColumnAxis]);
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

std::optional<Group> chained(const Graph& graph, const Group& first, Group second, Stores stores) {
  std::optional<Group> start = as_chain_before(graph, first, second);
  if (!start || start->extents != Shape{1, second.extents[kRowAxis], second.stages[0].columns} ||
      start->anchors.size() + second.anchors.size() > kMostProducts) {
    return std::nullopt;
  }
  align_rows(graph, *start, second, stores);
  std::optional<Group> chain = appended(graph, *start, second, {});
  if (!chain) return std::nullopt;
  chain->extents = second.extents;
  chain->anchors.insert(chain->anchors.end(), second.anchors.begin(), second.anchors.end());
  return chain;
}

}  // namespace kiln
