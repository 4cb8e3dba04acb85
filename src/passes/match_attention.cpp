#include <algorithm>
#include <cmath>
#include <limits>

#include "base/integer.hpp"
#include "kernels/limits.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"
#include "passes/softmax_finder.hpp"

namespace kiln {
namespace {

constexpr int64_t kShortestPaddedHead = 8;
constexpr size_t kMostScoreLoads = 4;  // each is repeated for all of a thread's scores
constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// The kernel also scores keys that do not exist, which must not report a fault.
bool has_checks(const Expr& score) {
  bool found = false;
  visit(score, [&](const Expr& part) { found |= part.op() == Op::Check; });
  return found;
}

// Under a Branch, a position may be out of range.
bool is_conditional(const Expr& score, const Expr& load) {
  bool found = false;
  visit(score, [&](const Expr& part) {
    if (part.op() == Op::Branch) visit(part, [&](const Expr& inner) { found |= inner == load; });
  });
  return found;
}

Dim in_whole_chunks(const Dim& size, DType type) { return round_up(size, kChunkBytes / size_of(type)); }

bool is_head_size(const Dim& size, DType type) {
  return size.is_constant() && size != 0 &&
         (size.constant() >= kShortestPaddedHead || in_whole_chunks(size, type) == size);
}

// For few queries, as in a window, copying a head by words takes less than a pass that pads it.
Dim padded_head(const Dim& size, DType type, const Dim& queries) {
  constexpr int64_t kFewQueries = 256;
  constexpr int64_t kMostBytes = 128;
  const int64_t bytes = size.constant() * size_of(type);
  return queries.range().max <= kFewQueries && bytes <= kMostBytes && bytes % 4 == 0 ? size
                                                                                     : in_whole_chunks(size, type);
}

// A warp sums only so many columns, so wider values are cut into parts, each of which computes the scores anew.
struct ColumnParts {
  ColumnParts(int64_t columns, DType type)
      : count(ceil_div(columns, kMostAttentionColumns)),
        width(in_whole_chunks(ceil_div(columns, count), type).constant()) {}

  int64_t count;
  int64_t width;
};

// An attention in the axes of the node that it may replace.
struct Candidate {
  Attention attention;
  Shape shape;
  int column_axis;

  int key_axis() const { return static_cast<int>(shape.size()); }
  int role_of(int axis) const {
    if (axis == column_axis) return kColumnAxis;
    return attention.key.uses_axis(axis) || attention.value.uses_axis(axis) ? kBatchAxis : kRowAxis;
  }
  AxisMerger merger() const {
    std::vector<int> roles;
    for (int axis = 0; axis < key_axis(); ++axis) roles.push_back(role_of(axis));
    return {shape, roles, 3};
  }
  ColumnParts parts() const { return {shape[column_axis].constant(), attention.operand_type}; }
};

class AttentionMatcher {
 public:
  AttentionMatcher(Graph& graph, const Target& target, Precision precision)
      : graph_(graph), target_(target), precision_(precision), typical_(graph.symbols.size()), finder_(graph) {}

  void match(Node& node) {
    finder_.note(node);
    if (const auto* product = std::get_if<MatMul>(&node.primitive)) return match(node, MatMul(*product), nullptr);
    // The division by the sum may come after the product.
    const auto* map = std::get_if<Map>(&node.primitive);
    if (!map || (map->body.op() != Op::Div && map->body.op() != Op::Mul) || map->body.type() != DType::F32) return;
    const Expr body = map->body;
    for (int side = 0; side < (body.op() == Op::Mul ? 2 : 1); ++side) {
      const Expr sums = look_through_views(graph_, body.operand(side));
      const MatMul* source = is_view(sums) ? graph_.producer_as<MatMul>(sums.id()) : nullptr;
      if (!source || !is_float(source->a.type())) continue;
      const auto rank = static_cast<int>(graph_[node.outputs[0]].shape.size());
      const Index position = concatenate(*position_of(sums), Index{Dim::axis(rank, source->depth)});
      return match(node, {source->a.at(position), source->b.at(position), source->depth, source->operand_type},
                   [&](const Expr& weights) { return apply(body.op(), weights, body.operand(1 - side)); });
    }
  }

 private:
  // Either operand may be the weights. `divided`, if given, applies to them what the model does to the product.
  void match(Node& node, const MatMul& second, const std::function<Expr(const Expr&)>& divided) {
    for (const auto& [weights, value] : {std::pair{second.a, second.b}, std::pair{second.b, second.a}}) {
      if (!finder_.may_be_softmax(weights) || weights.type() != DType::F32) continue;
      Candidate candidate{
          {.value = look_through_views(graph_, value), .keys = second.depth, .operand_type = second.operand_type},
          graph_[node.outputs[0]].shape,
          -1};
      for (int axis = 0; axis < candidate.key_axis(); ++axis) {
        if (value.uses_axis(axis) && !weights.uses_axis(axis)) candidate.column_axis = axis;
      }
      if (candidate.column_axis < 0 || !is_head_size(candidate.shape[candidate.column_axis], second.operand_type))
        continue;
      const std::optional<Softmax> softmax =
          finder_.find(divided ? divided(weights) : weights, second.depth, candidate.key_axis(), second.operand_type);
      if (!softmax || !complete(candidate, *softmax)) continue;
      // With no keys, a division after the product is of zero by zero.
      const Expr is_undefined = divided ? less(second.depth, Dim(1)) : constant(DType::Bool, 0);
      return replace(node, candidate, select(is_undefined, constant(DType::F32, std::nan("")), softmax->factor));
    }
  }

  bool complete(Candidate& candidate, const Softmax& softmax) {
    Attention& attention = candidate.attention;
    if (softmax.score.uses_axis(candidate.column_axis) || !find_first_product(softmax.score, candidate)) return false;
    attention.zero_rows = softmax.zero_rows;
    return is_head_size(attention.head_size, attention.operand_type) && !has_checks(attention.score) &&
           loads_in(attention.score).size() <= kMostScoreLoads && is_worth_fusing(candidate) &&
           hide_keys(candidate, softmax.hidden);
  }

  bool is_worth_fusing(const Candidate& candidate) const {
    Attention padded = candidate.attention;
    const DType type = padded.operand_type;
    padded.head_size = in_whole_chunks(padded.head_size, type);
    const ColumnParts parts = candidate.parts();
    if (parts.count == 1 && !is_wide_attention(padded, parts.width)) {
      return has_attention_kernel(type, padded.head_size, target_, precision_) &&
             has_attention_kernel(type, parts.width, target_, precision_);
    }
    return has_wide_attention_kernel(padded, parts.width, target_, precision_) && is_faster_although_wide(candidate);
  }

  // A wide head leaves a processor room for one block with few queries, whose copies, loads of fragments and products
  // take turns. Its parts repeat the scores. Apart, the scores and the weights are each written and read.
  bool is_faster_although_wide(const Candidate& candidate) const {
    constexpr double kMostScoreBytes = 1 << 30;  // beyond this, memory counts for more than time
    constexpr double kQueriesOfBlock = 32;
    constexpr double kQueriesOfWarp = 16;
    const Machine& machine = target_.machine;
    const Attention& attention = candidate.attention;
    const Shape shape = candidate.merger().merged_shape();
    const auto count = [&](const Dim& size) { return static_cast<double>(typical_(size)); };
    const double scores = count(shape[kBatchAxis]) * count(shape[kRowAxis]) * count(attention.keys);
    const double head = count(attention.head_size);
    const double columns = count(shape[kColumnAxis]);
    const double element_bytes = size_of(attention.operand_type);
    const double bytes = 2 * scores * element_bytes;
    if (bytes > kMostScoreBytes) return true;

    const double rate =
        machine.total_rate_of(attention.operand_type == DType::F32 ? Multiplier::Tf32 : Multiplier::Half);
    const double best_rate = attention.operand_type == DType::F16 && promotes_sums(precision_)
                                 ? std::max(rate, machine.total_rate_of(Multiplier::HalfSums))
                                 : rate;
    const double repeated = head * count(candidate.parts().count);
    const double key_bytes = (repeated + columns) * element_bytes;
    const double fused =
        scores * (repeated / rate + columns / best_rate + key_bytes / kQueriesOfBlock / machine.l2_bytes_per_cycle +
                  key_bytes / kQueriesOfWarp / (machine.processors * machine.local_bytes));
    const double traffic = bytes < machine.l2_bytes * machine.usable_l2
                               ? machine.microseconds(2 * bytes / machine.l2_bytes_per_cycle)
                               : machine.dram_microseconds(2 * bytes);
    return machine.microseconds(fused) <
           machine.microseconds(scores * (head + columns) / best_rate + 2 * machine.latency.launch) + traffic;
  }

  // Keys whose weights are cleared after the softmax, and whose scores are one number, count only in the sum.
  bool hide_keys(Candidate& candidate, const Expr& hidden) {
    if (hidden.is_constant(0)) return true;
    Attention& attention = candidate.attention;
    const Expr score = attention.score;
    if (score.op() != Op::Select || (score.operand(0) != hidden && ~score.operand(0) != hidden)) return false;
    const int side = score.operand(0) == hidden ? 1 : 2;
    const Expr& filler = score.operand(side);
    if (filler.op() != Op::Constant || !(filler.scalar().real < -kMinusInfinity)) return false;
    attention.score = select(hidden, constant(DType::F32, kMinusInfinity), score.operand(3 - side));
    if (filler.is_constant(kMinusInfinity)) {
      attention.zero_rows = ZeroRows::Masked;
      return true;
    }
    Shape rows = candidate.shape;
    for (int axis = 0; axis < candidate.key_axis(); ++axis) {
      if (!hidden.uses_axis(axis)) rows[axis] = 1;
    }
    const ValueId counts = graph_.add_reduce(
        ReduceOp::Sum, DType::F32, rows, {attention.keys},
        [&](const Index& at, const Index& key) { return cast(hidden.at(concatenate(at, key)), DType::F32); });
    attention.sink = filler + apply(Op::Log, graph_.load(counts, axes_of(rows)));
    return true;
  }

  // Looks through views, widening casts to another type than `wanted`, and multiplications by one number, which it
  // gathers in `scale`.
  Expr peel_scale(Expr operand, DType wanted, Expr& scale) const {
    while (true) {
      operand = look_through_views(graph_, operand);
      const std::optional<Expr> body = inline_load(graph_, operand);
      if (body && is_view(*body) && operand.storage_type() == DType::F32 && body->storage_type() == wanted) {
        operand = *body;
        continue;
      }
      if (!body || (body->op() != Op::Mul && body->op() != Op::Div)) return operand;
      const int tensor = body->op() == Op::Mul && !body->operand(0).has_loads() ? 1 : 0;
      const Expr& factor = body->operand(1 - tensor);
      const Expr& rest = body->operand(tensor);
      if (factor.has_loads() || factor.axes() != 0 || !is_view(rest) || rest.storage_type() != operand.storage_type())
        return operand;
      scale = apply(body->op(), scale, factor);
      operand = rest;
    }
  }

  std::optional<Candidate> with_first_product(Candidate candidate, const Expr& score, const Expr& load) const {
    Attention& attention = candidate.attention;
    const int key_axis = candidate.key_axis();
    const MatMul* first = is_view(load) ? graph_.producer_as<MatMul>(load.id()) : nullptr;
    if (!first || first->a.type() != DType::F32 || is_conditional(score, load)) return std::nullopt;
    const Index position = concatenate(*position_of(load), Index{Dim::axis(key_axis + 1, first->depth)});
    Expr query = first->a.at(position);
    Expr key = first->b.at(position);
    if (query.uses_axis(key_axis)) std::swap(query, key);
    if (query.uses_axis(key_axis) || !key.uses_axis(key_axis)) return std::nullopt;

    const DType type = attention.operand_type;
    Expr scale = constant(DType::F32, 1);
    attention.query = peel_scale(query, type, scale);
    attention.key = peel_scale(key, type, scale);
    const auto is_exact = [&](const Expr& operand) { return is_view(operand) && operand.storage_type() == type; };
    const bool widens = type == DType::F32 && bits_of(first->operand_type) == 16;
    if (first->operand_type != type && !widens && !(is_exact(attention.query) && is_exact(attention.key)))
      return std::nullopt;
    attention.head_size = first->depth;
    const Expr product = result(0, DType::F32) * scale;
    attention.score = rewrite(score, [&](const Expr& part) { return part == load ? product : part; });
    return candidate;
  }

  // A relative bias may be a product too. The scores are the one whose keys the most queries share.
  bool find_first_product(const Expr& score, Candidate& candidate) const {
    const auto rows = [&](const Candidate& each) { return typical_(each.merger().merged_shape()[kRowAxis]); };
    std::optional<Candidate> best;
    for (const Expr& load : loads_in(score)) {
      const std::optional<Candidate> next = with_first_product(candidate, score, load);
      if (next && (!best || rows(*next) > rows(*best))) best = next;
    }
    if (best) candidate = *best;
    return best.has_value();
  }

  // Fills the rows of queries, keys and values up with zeros.
  static void pad_heads(Attention& attention, const Shape& shape, int64_t columns) {
    const Shape sizes = concatenate(shape, Shape{attention.keys, attention.head_size});
    attention.head_size = padded_head(attention.head_size, attention.operand_type, shape[kRowAxis]);
    const Index axes = axes_of(Shape{shape[kBatchAxis], shape[kRowAxis], columns, attention.keys, attention.head_size});
    for (const auto& [operand, axis] : {std::pair{&attention.query, kHeadAxis}, std::pair{&attention.key, kHeadAxis},
                                        std::pair{&attention.value, kColumnAxis}}) {
      *operand = branch(less(axes[axis], sizes[axis]), operand->at(axes), constant(attention.operand_type, 0));
    }
  }

  static void move_axes(Attention& attention, const Index& output) {
    const Index axes = concatenate(output, axes_of(Shape{attention.keys, attention.head_size}, kKeyAxis));
    for (Expr* expr : {&attention.query, &attention.key, &attention.value, &attention.score, &attention.sink})
      *expr = expr->at(axes);
  }

  void replace(Node& node, const Candidate& candidate, const Expr& factor) {
    const AxisMerger merger = candidate.merger();
    const Shape& merged = merger.merged_shape();
    Attention attention = candidate.attention;
    const int64_t parts = candidate.parts().count;
    const int64_t width = parts > 1
                              ? candidate.parts().width
                              : padded_head(merged[kColumnAxis], attention.operand_type, merged[kRowAxis]).constant();
    move_axes(attention, merger.split(axes_of(merged)));
    pad_heads(attention, merged, parts * width);
    const Shape shape{merged[kBatchAxis] * parts, merged[kRowAxis], width};
    const Index own = axes_of(shape);
    if (parts > 1) move_axes(attention, {floor_div(own[0], parts), own[1], mod(own[0], parts) * width + own[2]});

    const DType type = factor.is_constant(1) ? graph_[node.outputs[0]].type : DType::F32;
    const ValueId sums = graph_.add_node(std::move(attention), {}, {{type, shape}})[0];
    redefine(graph_, node, [&](const Index& position) {
      const Index at = merger.merge(position);
      const Index place = parts == 1 ? at : Index{at[0] * parts + floor_div(at[2], width), at[1], mod(at[2], width)};
      return graph_.load(sums, place) * factor;
    });
  }

  Graph& graph_;
  const Target& target_;
  Precision precision_;
  TypicalSizes typical_;
  SoftmaxFinder finder_;
};

}  // namespace

void match_attention(Graph& graph, const Target& target, Precision precision) {
  AttentionMatcher matcher(graph, target, precision);
  edit_nodes(graph, [&](Node& node) { matcher.match(node); });
  remove_dead_code(graph);
}

}  // namespace kiln
