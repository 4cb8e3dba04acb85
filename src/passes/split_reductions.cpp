#include <algorithm>
#include <bit>

#include "base/integer.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"
#include "passes/reduce_loops.hpp"

namespace kiln {
namespace {

// One block gets through this many elements in about the time that another launch costs.
constexpr int64_t kElementsPerBlock = 32768;
constexpr int64_t kSmallestPiece = 4096;
constexpr int64_t kColumnsPerBlock = 16;
constexpr int64_t kCacheLineElements = 64;

void split(Graph& graph, Node& node, const Target& target, const TypicalSizes& typical) {
  const Reduce reduce = std::get<Reduce>(node.primitive);
  const Shape shape = graph[node.outputs[0]].shape;
  ReduceLoops loops(graph, node, typical);
  if (loops.reduced.empty()) return;

  // Short runs that interleave with those of other rows, as in a group norm with channels last, are summed last.
  const std::vector<int> rows = loops.kept;
  std::vector<int> deferred;
  const int fastest = loops.order.back();
  if (loops.reduced.size() > 1 && !rows.empty() && fastest == loops.reduced.back() &&
      loops.order.end()[-2] == rows.back() && typical(loops.digits.extents[fastest]) < kCacheLineElements) {
    deferred = {fastest};
    loops.reduced.pop_back();
    loops.kept.push_back(fastest);
    loops.rows_are_contiguous = false;
  }

  const Dim length = loops.digits.count(loops.reduced);
  const Dim width = loops.digits.count(loops.kept);
  const int64_t rows_per_block =
      loops.rows_are_contiguous ? 1 : std::clamp<int64_t>(typical(width), 1, kColumnsPerBlock);
  const int64_t blocks = ceil_div(typical(width), rows_per_block);
  const int64_t work = typical(length) * rows_per_block;
  if (work <= kElementsPerBlock || blocks >= 2 * int64_t{target.processors} || blocks == 0) return;
  const int64_t wide_blocks = loops.rows_are_contiguous ? blocks : ceil_div(typical(width), 4 * kCacheLineElements);
  const int64_t most = std::min(typical(length) * typical(width) / wide_blocks / kSmallestPiece,
                                ceil_div(8 * int64_t{target.processors}, wide_blocks));
  const auto pieces = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(most, 2))));
  const Dim piece_length = round_up(ceil_div(length, pieces), loops.rows_are_contiguous ? 8 : 1);

  // With the pieces of a row adjacent, the second stage reads runs of memory.
  const Dim deferred_count = loops.digits.count(deferred);
  const DType type = reduce.body.type();
  const Shape partial_shape{loops.digits.count(rows), pieces, deferred_count};
  const ValueId partial =
      graph.add_reduce(reduce.op, type, partial_shape, {piece_length}, [&](const Index& at, const Index& within) {
        const Dim place = at[1] * piece_length + within[0];
        return branch(less(place, length), reduce.body.at(loops.axes_at(at[0] * deferred_count + at[2], place)),
                      identity_of(reduce.op, type));
      });
  graph.values[partial].strides = row_major_strides(partial_shape);

  // Any numbering of the rows will do, so long as both stages agree.
  Index row_values;
  const Dim row = Dim::axis(0, partial_shape[0]);
  loops.digits.assign(rows, row, row_values);
  const Index position = at(std::span(loops.digits.axes).first(shape.size()), row_values);
  const std::optional<Index> row_of = invert(Shape{partial_shape[0]}, flatten(position, shape),
                                             {product(shape), flatten(axes_of(shape), shape)}, {}, 0, typical);
  if (!row_of) return;
  const Shape extents{pieces, deferred_count};
  node.primitive = Reduce{reduce.op, extents,
                          graph.load(partial, concatenate(*row_of, axes_of(extents, static_cast<int>(shape.size()))))};
}

}  // namespace

void split_reductions(Graph& graph, const Target& target, const TypicalSizes& typical) {
  edit_nodes(graph, [&](Node& node) {
    if (std::holds_alternative<Reduce>(node.primitive)) split(graph, node, target, typical);
  });
  remove_dead_code(graph);
}

}  // namespace kiln
