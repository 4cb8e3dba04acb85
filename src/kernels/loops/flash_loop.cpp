#include "kernels/loops/flash_loop.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "base/integer.hpp"
#include "graph/access.hpp"
#include "graph/score.hpp"
#include "kernels/expressions/expression_cost.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "kernels/sources/narrowing_copies.hpp"
#include "ptx/threads.hpp"

namespace kiln {

using ptx::Values;

namespace {

constexpr int kLaneAxis = 3;

const Attention& attention_of(const StepContext& context) { return std::get<Attention>(context.anchor().primitive); }

// Neighbouring keys whose scores are computed together.
int score_lanes(const Attention& attention, int run) {
  return attention.cache ? 1 : static_cast<int>(std::gcd<int64_t>(run, attention.keys.divisor()));
}

Shape score_extents(const StepContext& context, int lanes) {
  const Shape& extents = context.group().extents;
  return {extents[kBatchAxis], extents[kRowAxis], floor_div(attention_of(context).keys, lanes), lanes};
}

Expr score_of_vector(const StepContext& context, const Expr& score, int lanes) {
  const Index axes = axes_of(score_extents(context, lanes));
  return score.at(Index{axes[0], axes[1], 0, axes[2] * lanes + axes[kLaneAxis], 0});
}

ptx::Value first_own_key(int run) { return ptx::lane_index() % 4 * run; }

// The most whose keys and values fit, of the numbers that divide the batch.
int64_t batches_in_l2(const StepContext& context, const Dim& batch) {
  constexpr int64_t kMost = 256;
  const Attention& attention = attention_of(context);
  const double bytes = context.count(attention.keys * (attention.head_size + context.group().extents[kColumnAxis])) *
                       size_of(attention.operand_type);
  const Machine& machine = context.machine();
  int64_t count = std::clamp<int64_t>(static_cast<int64_t>(machine.l2_for_bands * machine.l2_bytes / bytes), 1, kMost);
  while (!batch.is_multiple_of(count)) --count;
  return count;
}

// The sums start from the bits of a float whose last place is 1, so that a subtraction converts them.
void multiply_codes(const ptx::Accumulators& scores, const std::function<Values(int)>& queries,
                    const ptx::TilePlace& keys) {
  constexpr auto kShifter = static_cast<float>(kRoundingShifter);
  const ptx::Accumulators sums(scores.row_tiles(), scores.column_tiles(), ptx::Type::I32);
  for (const ptx::Variable& sum : sums.all()) sum.set(std::bit_cast<int>(kShifter));
  for (int step = 0; step < keys.tile.chunks_per_row() / ptx::kChunksPerStep; ++step) {
    const Values left = queries(step);
    ptx::multiply(sums, left, ptx::load_right(keys, scores.column_tiles(), step, DType::I8), DType::I8);
  }
  for (size_t number = 0; number < sums.all().size(); ++number)
    scores.all()[number].set(ptx::bitcast(sums.all()[number].get(), ptx::Type::F32) - kShifter);
}

}  // namespace

KeyRange unmasked_keys(Frame& frame, const ptx::Value& batch, const ptx::Value& first_row, int rows) {
  const Attention& attention = attention_of(frame.context());
  if (!attention.unmasked) return {0, frame.size(attention.keys, ptx::Type::I32)};
  ExpressionWriter writer(frame, kLaneAxis, 1, ptx::Accuracy::Full);
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, frame.index_type()); };
  const auto hull = [&](const Expr& bound, const ptx::Combine& combine) {
    Values bounds;
    for (int further = 0; further < rows; further += Attention::KeyBounds::kRows) {
      const ptx::Value row = ptx::min(index(first_row) + further, frame.size(frame.group().extents[kRowAxis]) - 1);
      const ptx::Value key = writer.evaluate(bound, {{index(batch), row.assume_natural(), index(0)}})[0];
      bounds.push_back(ptx::convert(key, ptx::Type::I32));
    }
    return ptx::fold(bounds, combine).assume_natural();
  };
  return {hull(attention.unmasked->first, ptx::min), hull(attention.unmasked->end, ptx::max)};
}

Values locate_queries(Frame& frame, const Shape& grid) {
  const Attention& attention = attention_of(frame.context());
  const ptx::Value block = ptx::convert(ptx::block_index(), frame.index_type());
  if (!attention.unmasked && !attention.end_key.uses_axis(kRowAxis)) return frame.unflatten(block, grid);
  // Under a causal mask the last queries take longest, so they start first, in as many batches as share L2.
  const int64_t together = batches_in_l2(frame.context(), grid[0]);
  const Values place = frame.unflatten(block, Shape{floor_div(grid[0], together), grid[1], together});
  return {(place[0] * together + place[2]).assume_natural(), (frame.size(grid[1]) - 1 - place[1]).assume_natural()};
}

FlashLoop::FlashLoop(Frame& frame, const Queries& queries, Sums sums)
    : frame_(frame),
      attention_(attention_of(frame.context())),
      queries_(queries),
      tile_type_(narrows(attention_.operand_type, sums) ? DType::F16 : attention_.operand_type),
      row_writer_(frame, kLaneAxis, 1, ptx::Accuracy::Full),
      outputs_(queries.row_tiles,
               static_cast<int>(ceil_div(frame.group().extents[kColumnAxis].constant(), ptx::kMmaColumns)) /
                   queries.column_parts),
      softmax_(attention_.score, queries.row_tiles),
      summation_(outputs_, sums, attention_.operand_type, true) {
  if (narrows(attention_.operand_type, sums)) {
    summation_.keep_last_slice();
    softmax_.lift_weights();
  }
  const ptx::Value first_row = index(queries.block_first);
  const ptx::Value last_row = first_row + (queries.block_count - 1);
  widest_ = {bound_of(attention_.first_key, first_row), bound_of(attention_.end_key, last_row)};
  common_ = {bound_of(attention_.first_key, last_row), bound_of(attention_.end_key, first_row)};
  for (int row = 0; row < 2 * queries.row_tiles; ++row)
    ranges_.push_back({bound_of(attention_.first_key, own_row(row)), bound_of(attention_.end_key, own_row(row))});
  // A warp's rows lie in one group.
  if (attention_.clear) {
    const auto& [first, end] = attention_.clear->keys;
    const auto [score, parts] = hoist_loads(attention_.clear->score);
    clear_ = {{bound_of(first, index(queries.warp_first)), bound_of(end, index(queries.warp_first))}, score, {}};
    for (int row = 0; row < 2 * queries.row_tiles; ++row) {
      Values& levels = clear_->levels.emplace_back();
      for (const Expr& part : parts) levels.push_back(evaluate_for_row(part, own_row(row)));
    }
  }
}

ptx::Value FlashLoop::own_row(int number) const {
  return index(queries_.warp_first) + index(ptx::Accumulators::row_of(number));
}

ptx::Value FlashLoop::evaluate_for_row(const Expr& expr, const ptx::Value& row) {
  const ptx::Value held = ptx::min(row, frame_.size(frame_.group().extents[kRowAxis]) - 1).assume_natural();
  return row_writer_.evaluate(expr, {{index(queries_.batch), held, index(0)}})[0];
}

ptx::Value FlashLoop::bound_of(const Expr& bound, const ptx::Value& row) {
  if (bound.is_dim() && bound.axes() == 0) return frame_.size(bound.dim(), ptx::Type::I32);
  return ptx::convert(evaluate_for_row(bound, row), ptx::Type::I32).assume_natural();
}

void FlashLoop::score_column(ExpressionWriter& writer, const Expr& score, const Values& key_axes,
                             const ptx::Accumulators& products, int column, int lanes) const {
  const ptx::Value last_row = frame_.size(frame_.group().extents[kRowAxis]) - 1;
  for (int row = 0; row < 2 * products.row_tiles(); ++row) {
    ExpressionWriter::Site site{{index(queries_.batch), ptx::min(own_row(row), last_row).assume_natural()}, {Values{}}};
    site.axes.insert(site.axes.end(), key_axes.begin(), key_axes.end());
    for (int next = 0; next < lanes; ++next) site.results[0].push_back(products.at(row, column + next).get());
    const Values scores = writer.evaluate(score, site);
    for (int next = 0; next < lanes; ++next) products.at(row, column + next).set(scores[next]);
  }
}

// Keys beyond the last are scored as the last.
void FlashLoop::score_any_tile(const Expr& of_key, const ptx::Accumulators& products, const Keys& keys) const {
  const int lanes = score_lanes(attention_, keys.run);
  const Expr score = score_of_vector(frame_.context(), of_key, lanes);
  ExpressionWriter writer(frame_, kLaneAxis, lanes, ptx::Accuracy::Full);
  const ptx::Value last_vector = (index(end_key()) - 1).assume_natural() / lanes;
  for (int column = 0; column < 2 * products.column_tiles(); column += lanes) {
    const ptx::Value key = (index(keys.first) + index(first_own_key(keys.run))).assume_natural() / lanes +
                           further_column(column, keys.run) / lanes;
    score_column(writer, score, {ptx::min(key, last_vector).assume_natural()}, products, column, lanes);
  }
}

// With the columns as constants in the expression, addresses differ by constants, and keys that share a bias load it
// once.
void FlashLoop::score_whole_tile(const Expr& of_key, const ptx::Accumulators& products, const Keys& keys) const {
  constexpr int kLanesOfRow = 4;
  const int lanes = score_lanes(attention_, keys.run);
  const Shape& extents = frame_.group().extents;
  const Index axes = axes_of(
      Shape{extents[kBatchAxis], extents[kRowAxis], floor_div(attention_.keys, keys.count), kLanesOfRow, lanes});
  const Dim first_key = axes[2] * keys.count + axes[3] * keys.run + axes[4];
  const Values key_axes{index(keys.first.assume_natural() / keys.count), index(ptx::lane_index() % kLanesOfRow)};
  ExpressionWriter writer(frame_, kLaneAxis + 1, lanes, ptx::Accuracy::Full);
  for (int column = 0; column < 2 * products.column_tiles(); column += lanes) {
    const Dim key = first_key + further_column(column, keys.run);
    score_column(writer, of_key.at(Index{axes[0], axes[1], 0, key, 0}), key_axes, products, column, lanes);
  }
}

void FlashLoop::apply_score(const Expr& score, const ptx::Accumulators& products, const Keys& keys) const {
  const auto any = [&] { score_any_tile(score, products, keys); };
  const auto whole = [&] { score_whole_tile(score, products, keys); };
  if (attention_.cache || !score.uses_axis(kKeyAxis) || attention_.keys.range().min < keys.count) return any();
  const Expr& end = attention_.end_key;
  if (end.is_dim() && end.dim().is_multiple_of(keys.block_count)) return whole();
  // Both forms take longer to compile than the generic plan may.
  if (!frame_.context().specialized()) return any();
  ptx::if_else(keys.count <= end_key() - keys.first, whole, any);
}

void FlashLoop::score_clear_tile(const ptx::Accumulators& products) const {
  ExpressionWriter writer(frame_, kLaneAxis, 1, ptx::Accuracy::Full);
  const ptx::Value last_row = frame_.size(frame_.group().extents[kRowAxis]) - 1;
  for (int row = 0; row < 2 * products.row_tiles(); ++row) {
    ExpressionWriter::Site site{{index(queries_.batch), ptx::min(own_row(row), last_row).assume_natural(), index(0)},
                                {Values{}}};
    for (const ptx::Value& level : clear_->levels[row]) site.results.push_back({level});
    for (int column = 0; column < 2 * products.column_tiles(); ++column) {
      site.results[0] = {products.at(row, column).get()};
      products.at(row, column).set(writer.evaluate(clear_->score, site)[0]);
    }
  }
}

void FlashLoop::hide_unseen(const ptx::Accumulators& scores, const Keys& keys) {
  const bool has_start = !attention_.first_key.is_constant(0);
  const Expr& end = attention_.end_key;
  if (!has_start && end.is_dim() && end.dim().is_multiple_of(keys.block_count)) return;
  const ptx::Value is_at_edge =
      (common_.end - keys.first < keys.count) | (has_start ? keys.first < common_.first : ptx::Value(false));
  ptx::if_then(is_at_edge, [&] {
    const ptx::Value own_first = keys.first + first_own_key(keys.run);
    for (int column = 0; column < 2 * scores.column_tiles(); ++column) {
      const int further = further_column(column, keys.run);
      for (int row = 0; row < 2 * scores.row_tiles(); ++row) {
        ptx::Value is_seen = further < ranges_[row].end - own_first;
        if (has_start) is_seen = is_seen & (further >= ranges_[row].first - own_first);
        const ptx::Variable& score = scores.at(row, column);
        score.set(ptx::select(is_seen, score.get(), -std::numeric_limits<float>::infinity()));
      }
    }
  });
}

void FlashLoop::make_scores(const ptx::Accumulators& products, const Keys& keys) {
  const auto apply = [&] { apply_score(attention_.score, products, keys); };
  if (clear_) {
    ptx::if_else((clear_->keys.first <= keys.first) & (keys.count <= clear_->keys.end - keys.first),
                 [&] { score_clear_tile(products); }, apply);
  } else if (!softmax_.takes_products()) {
    apply();
  }
  hide_unseen(products, keys);
}

void FlashLoop::attend(const Keys& keys, const Products& products) {
  const ptx::Accumulators scores(queries_.row_tiles, keys.count / ptx::kMmaColumns);
  products.score(scores);
  make_scores(scores, keys);
  softmax_.weigh(scores, outputs_);
  products.accumulate(scores);
}

FlashLoop::Products FlashLoop::on_mma(std::function<Values(int)> queries, const ptx::TilePlace& query_place,
                                      const ptx::TilePlace& keys, const ptx::TilePlace& values) {
  const DType type = tile_type_;
  const bool has_exact_scores =
      type == DType::F32 && (attention_.is_exact || attention_.head_size.constant() <= kLongestExactDepth);
  const auto score = [=, this, queries = std::move(queries)](const ptx::Accumulators& scores) {
    if (score_type(attention_) == DType::I8) return multiply_codes(scores, queries, keys);
    for (int step = 0; step < keys.tile.chunks_per_row() / ptx::kChunksPerStep; ++step) {
      if (has_exact_scores) {
        ptx::multiply_plainly(scores, query_place, keys, step, type);
        continue;
      }
      const Values left = queries(step);
      ptx::multiply(scores, left, ptx::load_right(keys, scores.column_tiles(), step, type), type);
    }
  };
  const auto accumulate = [=, this](const ptx::Accumulators& weights) {
    const int bytes = weights.column_tiles() * ptx::kMmaColumns * size_of(type);
    for (int step = 0; step < bytes / (ptx::kChunksPerStep * kChunkBytes); ++step) {
      const Values right = ptx::load_right_transposed(values, outputs_.column_tiles(), step, type);
      summation_.multiply(ptx::as_left(weights, step, type), right);
    }
    summation_.end_slice();
  };
  if (type != DType::F32) return {score, accumulate};
  const auto accumulate_plainly = [=, this](const ptx::Accumulators& weights, int key_count) {
    for (int step = 0; step < std::min(weights.column_tiles(), key_count / ptx::kMmaColumns); ++step)
      ptx::multiply_results_plainly(outputs_, weights, values, step);
  };
  // Values of so few channels are coordinates or colours.
  constexpr int64_t kMostExactChannels = 4;
  if (attention_.is_exact || frame_.group().extents[kColumnAxis].constant() <= kMostExactChannels)
    return {score, [=](const ptx::Accumulators& weights) { accumulate_plainly(weights, values.tile.rows()); }};
  if (!attention_.cache && attention_.keys.range().min > kLongestExactDepth) return {score, accumulate};
  return {score, [=, this](const ptx::Accumulators& weights) {
            constexpr int kFewKeys = kLongestExactDepth;
            ptx::if_else(
                end_key() <= kFewKeys, [&] { accumulate_plainly(weights, kFewKeys); }, [&] { accumulate(weights); });
          }};
}

void FlashLoop::check_sums(const ptx::Body& redo) {
  constexpr int kStepKeys = 16;
  summation_.finish(frame_, ptx::max(end_key() - first_key(), 0) / kStepKeys + 1, [&] {
    softmax_.clear(outputs_);
    redo();
  });
}

// What the values have lost is known, so each result is held to that. Weights are too many to measure, and all may have
// lost the most: no single result could be held to that without often failing by chance, so rows and columns are.
void FlashLoop::check_sums(const Narrowing& narrowing, const ptx::Body& redo) {
  const ptx::Value keys = ptx::convert(ptx::max(end_key() - first_key(), 1), ptx::Type::F32);
  const ptx::Value for_weights = keys * ptx::max(narrowing.value_peak, 1.0F) * (kMostUnderflow / kUnderflowShare);
  Values for_values;
  for (int row = 0; row < 2 * queries_.row_tiles; ++row) {
    for_values.push_back(
        ptx::min(narrowing.value_loss * OnlineSoftmax::kLargestWeight, softmax_.total(row) * kMostUnderflow) *
        (1 / kUnderflowShare));
  }
  const ptx::Value has_underflowed = summation_.has_small_line(for_weights) |
                                     summation_.has_result_below(for_values, Values(2 * outputs_.column_tiles(), 0.0F));
  const ptx::Variable unscaling(narrowing.inverse_scale);
  tile_type_ = DType::F32;
  summation_.redo_if(frame_, narrowing.has_spoilt_scores | has_underflowed, [&] {
    unscaling.set(1.0F);
    softmax_.clear(outputs_);
    redo();
  });
  for (const ptx::Variable& output : outputs_.all()) output.set(output.get() * unscaling.get());
}

void FlashLoop::finish() {
  if (!attention_.sink.is_constant(-std::numeric_limits<double>::infinity())) {
    Values sinks;
    for (int row = 0; row < 2 * queries_.row_tiles; ++row)
      sinks.push_back(evaluate_for_row(attention_.sink, own_row(row)));
    softmax_.add_sinks(outputs_, sinks);
  }
  const bool has_keys = attention_.cache || attention_.keys.range().min > 0;
  softmax_.normalize(outputs_, attention_.zero_rows, has_keys ? ptx::Value(false) : frame_.size(attention_.keys) == 0);
}

int longest_key_run(const Attention& attention) {
  constexpr int kRunOfChunk = 8;
  const bool loads_along_keys =
      std::ranges::any_of(loads_in(attention.score), [](const Expr& load) { return load.uses_axis(kKeyAxis); });
  return loads_along_keys && size_of(attention.operand_type) == 2 ? std::max(score_lanes(attention, kRunOfChunk), 2)
                                                                  : 2;
}

SoftmaxCost::SoftmaxCost(const StepContext& context) {
  // A maximum, a scaling, an exponential, a sum, and half a conversion.
  constexpr double kInstructionsPerScore = 4.5;
  const Attention& attention = attention_of(context);
  per_score_ = {.instructions = kInstructionsPerScore, .special_functions = ptx::kWarpSize};
  if (plain_scale(attention.score)) return;
  const int lanes = score_lanes(attention, 2);
  const ExpressionCost score(context, score_extents(context, lanes), {1, 2},
                             std::array{score_of_vector(context, attention.score, lanes)}, {});
  per_score_ += score.of_warp(8, 4) * (1.0 / lanes) + Work{.instructions = 2};
}

Work SoftmaxCost::of_tiles(int warps, int row_tiles, int keys) const {
  constexpr double kInstructionsPerRow = 16;
  constexpr double kLoopInstructions = 12;
  const Work warp = per_score_ * (row_tiles * keys / 2.0) +
                    Work{.instructions = 2 * row_tiles * kInstructionsPerRow + kLoopInstructions};
  return warp * warps + Work{.shuffles = 3};
}

}  // namespace kiln
