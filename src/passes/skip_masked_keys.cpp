// A mask shows in the score that a product of zero would get, however it is spelt. Where that is far enough below the
// row's best, the weight is exactly zero, provided that queries and keys are moderate and values are finite.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/integer.hpp"
#include "graph/score.hpp"
#include "kernels/ranking.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

constexpr int64_t kGroup = Attention::KeyBounds::kRows;
constexpr double kMaskedScore = -8192;  // the mildest mask in use is -10,000
constexpr double kLeastBestScore = -512;
constexpr double kVanishingExponent = 160;  // e to minus this is zero in fp32
constexpr double kMostShift = (kLeastBestScore - kMaskedScore - kVanishingExponent) / 2;
// The mask may turn out to hide nothing, so finding out must be cheap beside the attention.
constexpr double kMostOverhead = 0.15;

class MaskedKeys {
 public:
  MaskedKeys(Graph& graph, Attention& attention, const Shape& shape)
      : graph_(graph),
        attention_(attention),
        batch_(shape[kBatchAxis].constant()),
        rows_(shape[kRowAxis].constant()),
        columns_(shape[kColumnAxis].constant()),
        keys_(attention.keys.constant()),
        head_(attention.head_size.constant()),
        mask_(rewrite(attention.score,
                      [](const Expr& part) { return part.op() == Op::Result ? constant(DType::F32, 0) : part; })) {}

  void run(const Machine& machine, bool is_forced) {
    if (!mask_.uses_axis(kKeyAxis)) return;
    const double slope = steepest_slope(attention_.score);
    const std::optional<BareScore> bare = mask_.has_loads() ? without_mask(attention_.score) : std::nullopt;
    const double affordable = is_forced ? HUGE_VAL : kMostOverhead * microseconds_to_attend(machine);
    const double launches = machine.microseconds(2 * machine.latency.launch);
    const bool skips = std::isfinite(slope) && launches + microseconds_to_read_operands(machine) < affordable;
    const bool clears = bare && launches < affordable;
    if (!skips && !clears) return;
    find_repeats(clears ? bare->is_clear : mask_);
    // A bias of each head's own would take as long to search as to apply.
    if (mask_.has_loads() && sharers_ == 1 && period_ == rows_) return;

    const ValueId best = largest_in_rows(mask_);
    const auto is_unmasked = [&](const Index& at, const Dim& key) { return ~is_masked(best, at, key); };
    const ValueId first = first_key_where(is_unmasked);
    if (clears) {
      // A window that lies in padding hides all keys alike, and then none can be skipped.
      const auto level_of = [&](const Expr& bias) { return of_row(largest_in_rows(bias)); };
      const BareScore level = skips && period_ > 1 ? with_level_biases(attention_.score, level_of) : *bare;
      const ValueId end = first_key_where([&](const Index& at, const Dim& key) {
        return less_equal(cast(graph_.load(first, at), DType::I64), key) & ~at_row(level.is_clear, at, key);
      });
      attention_.clear = {{of_group(ReduceOp::Max, first), of_group(ReduceOp::Min, end)}, level.bare};
    }
    if (!skips) return;
    const ValueId end = reduce(ReduceOp::Max, DType::I32, mask_rows(), keys_, [&](const Index& at, const Dim& key) {
      return select(is_unmasked(at, key), cast(key + 1, DType::I32), integer_constant(DType::I32, 0));
    });
    const Attention::KeyBounds bounds{of_group(ReduceOp::Min, first), of_group(ReduceOp::Max, end)};
    const Expr is_moderate =
        less(graph_.load(largest_product(), Index{Dim::axis(kBatchAxis, batch_)}) * constant(DType::F32, slope),
             constant(DType::F32, kMostShift));
    attention_.unmasked = {select(is_moderate, bounds.first, Dim(0)), select(is_moderate, bounds.end, Dim(keys_))};
  }

 private:
  using OfKey = std::function<Expr(const Index& row, const Dim& key)>;

  double microseconds_to_attend(const Machine& machine) const {
    constexpr double kInstructionsPerScore = 12;  // with a mask
    constexpr int kLanes = 32;
    const double scores = static_cast<double>(batch_) * static_cast<double>(rows_ * keys_);
    const Multiplier multiplier = attention_.operand_type == DType::F32 ? Multiplier::Tf32 : Multiplier::Half;
    return machine.microseconds(scores * static_cast<double>(head_ + columns_) / machine.total_rate_of(multiplier) +
                                scores * kInstructionsPerScore / (kLanes * machine.instructions * machine.processors));
  }

  double microseconds_to_read_operands(const Machine& machine) const {
    const int64_t of_batch = (rows_ * head_ + keys_ * (head_ + columns_)) * size_of(attention_.operand_type);
    return machine.dram_microseconds(static_cast<double>(batch_) * static_cast<double>(of_batch));
  }

  // Heads have become part of the batch, and query heads that share their keys part of the rows.
  void find_repeats(const Expr& condition) {
    const auto ignores_axis_0 = [&](const Dim& batch, const Dim& row) {
      const Index place{batch, row, 0, Dim::axis(kKeyAxis, keys_), 0};
      return !mask_.at(place).uses_axis(0) && !condition.at(place).uses_axis(0);
    };
    for (sharers_ = batch_; sharers_ > 1; --sharers_) {
      if (batch_ % sharers_ == 0 &&
          ignores_axis_0(Dim::axis(1, batch_ / sharers_) * sharers_ + Dim::axis(0, sharers_), Dim::axis(2, rows_)))
        break;
    }
    for (period_ = mask_.uses_axis(kRowAxis) || condition.uses_axis(kRowAxis) ? kGroup : 1; period_ < rows_;
         period_ += kGroup) {
      if (period_ == 1 ||
          (rows_ % period_ == 0 &&
           ignores_axis_0(Dim::axis(1, batch_), Dim::axis(0, rows_ / period_) * period_ + Dim::axis(2, period_))))
        return;
    }
    period_ = rows_;
  }

  ValueId reduce(ReduceOp op, DType type, const Shape& shape, int64_t extent, const OfKey& body) {
    const ValueId result = graph_.add_reduce(op, type, shape, {extent},
                                             [&](const Index& at, const Index& inner) { return body(at, inner[0]); });
    graph_.values[result].strides = row_major_strides(shape);
    return result;
  }

  // Those that differ.
  Shape mask_rows() const { return {batch_ / sharers_, period_}; }
  Expr at_row(const Expr& expr, const Index& at, const Dim& key) const {
    return expr.at(Index{at[0] * sharers_, at[1], 0, key, 0});
  }

  ValueId largest_in_rows(const Expr& expr) {
    return reduce(ReduceOp::Max, expr.type(), mask_rows(), keys_,
                  [&](const Index& at, const Dim& key) { return at_row(expr, at, key); });
  }

  // In the attention's axes.
  Expr of_row(ValueId of_rows) const {
    return graph_.load(
        of_rows, Index{floor_div(Dim::axis(kBatchAxis, batch_), sharers_), mod(Dim::axis(kRowAxis, rows_), period_)});
  }

  Expr is_masked(ValueId best_scores, const Index& at, const Dim& key) const {
    const auto number = [](double value) { return constant(DType::F32, value); };
    const Expr best = graph_.load(best_scores, at);
    return equal(best, number(-std::numeric_limits<double>::infinity())) |
           (less_equal(number(kLeastBestScore), best) & less(at_row(mask_, at, key), number(kMaskedScore)));
  }

  // For each of the mask's rows. Where there is none, it is the end.
  ValueId first_key_where(const OfKey& holds) {
    return reduce(ReduceOp::Min, DType::I32, mask_rows(), keys_, [&](const Index& at, const Dim& key) {
      return select(holds(at, key), cast(key, DType::I32), integer_constant(DType::I32, keys_));
    });
  }

  // The least or the greatest in a query's group of rows, in the attention's axes.
  Expr of_group(ReduceOp op, ValueId of_rows) {
    const ValueId of_groups =
        reduce(op, DType::I32, {batch_ / sharers_, ceil_div(period_, kGroup)}, std::min(kGroup, period_),
               [&](const Index& at, const Dim& row) {
                 return graph_.load(of_rows, Index{at[0], min(at[1] * kGroup + row, period_ - 1)});
               });
    const Index group{floor_div(Dim::axis(kBatchAxis, batch_), sharers_),
                      floor_div(mod(Dim::axis(kRowAxis, rows_), period_), kGroup)};
    return cast(graph_.load(of_groups, group), DType::I64);
  }

  // For each batch, a bound on the magnitude of any query times any key. It is not finite if a value is not.
  ValueId largest_product() {
    const int64_t tokens = std::max(rows_, keys_);
    const ValueId squares = reduce(
        ReduceOp::Sum, DType::F32, {batch_, tokens}, std::max(head_, columns_), [&](const Index& at, const Dim& inner) {
          const auto element = [&](const Expr& operand, int64_t count, int64_t width) {
            return branch(less(at[1], Dim(count)) & less(inner, Dim(width)),
                          operand.at(Index{at[0], at[1], inner, at[1], inner}), constant(DType::F32, 0));
          };
          const Expr query = element(attention_.query, rows_, head_);
          const Expr key = element(attention_.key, keys_, head_);
          const Expr value = element(attention_.value, keys_, columns_);
          return query * query + key * key + (value - value);
        });
    return reduce(ReduceOp::Max, DType::F32, {batch_}, tokens,
                  [&](const Index& at, const Dim& token) { return graph_.load(squares, Index{at[0], token}); });
  }

  Graph& graph_;
  Attention& attention_;
  int64_t batch_;
  int64_t rows_;
  int64_t columns_;
  int64_t keys_;
  int64_t head_;
  Expr mask_;
  int64_t sharers_ = 1;  // neighbouring batches with one mask
  int64_t period_ = 1;   // of the mask, in rows
};

}  // namespace

void skip_masked_keys(Graph& graph, const Target& target, const TacticRules& rules) {
  const std::string word = "skipping";
  if (std::ranges::count(rules.disabled, word) > 0) return;
  bool has_searched = false;
  edit_nodes(graph, [&](Node& node) {
    auto* attention = std::get_if<Attention>(&node.primitive);
    if (!attention || attention->cache || !is_float(attention->query.type())) return;
    const Shape shape = graph[node.outputs[0]].shape;
    const Dim scores = product(shape) * attention->keys;
    if (!scores.is_constant() || scores == 0) return;
    MaskedKeys(graph, *attention, shape).run(target.machine, has_words(rules.filter, word));
    has_searched |= attention->unmasked || attention->clear;
  });
  // Layers share their masks.
  if (has_searched) merge_duplicates(graph);
}

}  // namespace kiln
