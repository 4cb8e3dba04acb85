#include <algorithm>
#include <bit>
#include <map>

#include "base/integer.hpp"
#include "graph/deviation.hpp"
#include "graph/identity.hpp"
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
constexpr int64_t kStarvingElements = 1 << 20;

// The first stages so far, by what they compute.
using PartialResults = std::map<Fingerprint, ValueId>;

Fingerprint key_of(const Reduce& partial, const Shape& shape) {
  return fingerprint_of(concatenate(shape, partial.extents))
      .then(partial.body.fingerprint())
      .then(static_cast<uint64_t>(partial.op));
}

bool uses_symbol(const Dim& size, int id) {
  std::vector<std::optional<Dim>> alone(id + 1);
  alone[id] = Dim(1);
  return id <= size.last_symbol() && size.given(alone) != size;
}

bool is_of_softmax(const Reduce& reduce) {
  bool has_exponential = false;
  visit(reduce.body, [&](const Expr& part) { has_exponential |= part.op() == Op::Exp; });
  return has_exponential || reduce.op == ReduceOp::Max;
}

// Whether free sizes can make the rows long while they are too few to fill the GPU, as a batch of one large image does.
// No guess at them can be trusted, so such a row gets pieces of a fixed length, and as many as it needs.
bool may_starve(const Graph& graph, const Reduce& reduce, const Dim& length, const Dim& width, int64_t enough_rows) {
  constexpr int64_t kLargeSize = 4096;
  if (length.is_constant()) return false;
  std::vector<int64_t> worst(graph.symbols.size(), 1);
  int sizes_of_rows = 0;
  for (int id = 0; id < std::ssize(worst); ++id) {
    if (uses_symbol(length, id)) worst[id] = kLargeSize;
    sizes_of_rows += uses_symbol(width, id) ? 1 : 0;
  }
  // One size may be a recording's length. A softmax runs over tokens, and splitting it takes four more launches.
  if (length.evaluate(worst) <= kElementsPerBlock && (sizes_of_rows > 1 || is_of_softmax(reduce))) return false;
  const int64_t rows = width.evaluate(worst);
  return rows > 0 && rows < enough_rows && length.range().max > kStarvingElements / rows;
}

// Whether the tensor would come from DRAM again, and its producer can take whole rows of the first stage instead.
bool is_left_to_producer(const Reduce& reduce, const ReduceLoops& loops, size_t rank, const Machine& machine,
                         const TypicalSizes& typical, const JoinsProducer& joins_producer) {
  constexpr double kLeastElements = 1 << 21;  // that pay for one more launch
  Group rows{.kind = Group::Kind::Rows, .extents = {loops.digits.count(loops.kept), loops.digits.count(loops.reduced)}};
  const auto elements = static_cast<double>(typical(product(rows.extents)));
  if (!joins_producer || loops.rows_are_contiguous ||
      elements < std::max(machine.usable_l2 * machine.l2_bytes / size_of(DType::F16), kLeastElements)) {
    return false;
  }
  const std::optional<Deviation> deviation = deviation_in(reduce.op, reduce.body, ~uint64_t{0} << rank);
  const Index axes = axes_of(rows.extents);
  const Expr& element = deviation && !deviation->exists ? deviation->element : reduce.body;
  rows.reductions = {{reduce.op, element.at(loops.axes_at(axes[0], axes[1]))}};
  return joins_producer(rows);
}

void split(Graph& graph, Node& node, const Target& target, const TypicalSizes& typical,
           const JoinsProducer& joins_producer, PartialResults& earlier) {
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
  const bool is_whole = is_left_to_producer(reduce, loops, shape.size(), target.machine, typical, joins_producer);
  const int64_t processors = target.machine.processors;
  const int64_t enough_rows = (loops.rows_are_contiguous ? 8 : 2 * kCacheLineElements) * processors / 2;
  const bool grows = !is_whole && may_starve(graph, reduce, length, width, enough_rows);
  const int64_t unsplit_blocks = deferred.empty() ? blocks : typical(loops.digits.count(rows));
  const bool starves = 2 * unsplit_blocks < processors && work * blocks >= kStarvingElements / 2;
  const bool is_enough = !starves && (work <= kElementsPerBlock || unsplit_blocks >= 2 * processors);
  if ((is_enough && !grows && !is_whole) || blocks == 0) return;
  const int64_t wide_blocks = loops.rows_are_contiguous ? blocks : ceil_div(typical(width), 4 * kCacheLineElements);
  const int64_t most = std::min(typical(length) * typical(width) / wide_blocks / kSmallestPiece,
                                ceil_div(8 * int64_t{target.machine.processors}, wide_blocks));
  const auto count =
      is_whole ? 1 : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(most, 2))));
  const Dim piece_length = grows ? Dim(kSmallestPiece / (loops.rows_are_contiguous ? 1 : kColumnsPerBlock))
                                 : round_up(ceil_div(length, count), loops.rows_are_contiguous ? 8 : 1);
  const Dim pieces = grows ? ceil_div(length, piece_length) : Dim(count);

  // With the pieces of a row adjacent, the second stage reads runs of memory.
  const Dim deferred_count = loops.digits.count(deferred);
  const DType type = reduce.body.type();
  const Shape partial_shape{loops.digits.count(rows), pieces, deferred_count};
  const Index piece = axes_of(partial_shape);
  const Dim place = piece[1] * piece_length + Dim::axis(3, piece_length);
  const Index whole = loops.axes_at(piece[0] * deferred_count + piece[2], place);
  const auto over_piece = [&](const Expr& element) {
    return Reduce{reduce.op, {piece_length}, branch(less(place, length), element, identity_of(reduce.op, type))};
  };

  // Squared deviations are first taken from each piece's own mean, so that they need not wait for the row's. One pass
  // over memory then gives both, and unlike a sum of plain squares nothing cancels, wherever an outlier lies.
  const auto piece_count = [&](const Dim& number) {
    return cast(clamp(length - number * piece_length, 0, piece_length), type);
  };
  std::optional<Deviation> deviation = deviation_in(reduce.op, reduce.body, ~uint64_t{0} << shape.size());
  const auto sums =
      deviation ? earlier.find(key_of(over_piece(deviation->element.at(whole)), partial_shape)) : earlier.end();
  const ValueId partial_sums = sums == earlier.end() || deviation->exists ? -1 : sums->second;
  // A variance around some other centre must wait for that, so no producer can take it.
  if (is_whole && deviation && partial_sums < 0) return split(graph, node, target, typical, nullptr, earlier);
  const auto piece_mean = [&](const Index& at) {
    return graph.load(partial_sums, at) / apply(Op::Max, piece_count(at[1]), constant(type, 1));
  };
  const auto squared = [](const Expr& x) { return x * x; };
  const Reduce first =
      over_piece(partial_sums < 0 ? reduce.body.at(whole) : squared(deviation->element.at(whole) - piece_mean(piece)));
  const ValueId partial = graph.add_node(first, {}, {{type, partial_shape}})[0];
  graph.values[partial].strides = row_major_strides(partial_shape);
  earlier.emplace(key_of(first, partial_shape), partial);

  // Any numbering of the rows will do, so long as both stages agree.
  Index row_values;
  const Dim row = Dim::axis(0, partial_shape[0]);
  loops.digits.assign(rows, row, row_values);
  const Index position = at(std::span(loops.digits.axes).first(shape.size()), row_values);
  const std::optional<Index> row_of = invert(Shape{partial_shape[0]}, flatten(position, shape),
                                             {product(shape), flatten(axes_of(shape), shape)}, {}, 0, typical);
  if (!row_of) return;
  const Shape extents{pieces, deferred_count};
  const Index part = concatenate(*row_of, axes_of(extents, static_cast<int>(shape.size())));
  Expr second = graph.load(partial, part);
  if (partial_sums >= 0) {
    const Expr count = piece_count(part[1]);
    second = second + select(less(constant(type, 0), count), count * squared(piece_mean(part) - deviation->center),
                             constant(type, 0));
  }
  node.primitive = Reduce{reduce.op, extents, second};
}

}  // namespace

void split_reductions(Graph& graph, const Target& target, const TypicalSizes& typical,
                      const JoinsProducer& joins_producer) {
  PartialResults earlier;
  edit_nodes(graph, [&](Node& node) {
    if (std::holds_alternative<Reduce>(node.primitive) && !graph[node.outputs[0]].extreme)
      split(graph, node, target, typical, joins_producer, earlier);
  });
  remove_dead_code(graph);
}

}  // namespace kiln
