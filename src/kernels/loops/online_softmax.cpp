#include "kernels/loops/online_softmax.hpp"

#include <limits>
#include <numbers>

#include "graph/access.hpp"
#include "ptx/math.hpp"
#include "ptx/threads.hpp"

namespace kiln {

using ptx::Values;

namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr float kLog2E = std::numbers::log2e_v<float>;
constexpr int kLanesPerRow = 4;
constexpr int kVectorBytes = kChunkBytes * ptx::kWarpSize;

// A row with no key yet must not subtract infinity from itself.
ptx::Value finite(const ptx::Value& maximum) { return ptx::select(maximum == kMinusInfinity, 0.0F, maximum); }

ptx::Value larger(const ptx::Value& a, const ptx::Value& b) { return ptx::max(a, b); }
ptx::Value sum(const ptx::Value& a, const ptx::Value& b) { return a + b; }

Values row_of(const ptx::Accumulators& scores, int row) {
  Values values;
  for (int column = 0; column < 2 * scores.column_tiles(); ++column) values.push_back(scores.at(row, column).get());
  return values;
}

int statistics_bytes(int row_tiles, int warps) { return 2 * row_tiles * 4 * ptx::kWarpSize * warps; }

}  // namespace

std::optional<float> plain_scale(const Expr& score) {
  if (score.op() == Op::Result) return 1.0F;
  if (score.op() != Op::Mul && score.op() != Op::Div) return std::nullopt;
  const int variable = score.op() == Op::Mul && score.operand(0).op() == Op::Constant ? 1 : 0;
  const Expr& factor = score.operand(1 - variable);
  const std::optional<float> inner = plain_scale(score.operand(variable));
  if (!inner || factor.op() != Op::Constant || !(factor.scalar().real > 1e-9 && factor.scalar().real < 1e9))
    return std::nullopt;
  return static_cast<float>(score.op() == Op::Mul ? *inner * factor.scalar().real : *inner / factor.scalar().real);
}

OnlineSoftmax::OnlineSoftmax(const Expr& score, int row_tiles) : scale_(plain_scale(score)) {
  for (int row = 0; row < 2 * row_tiles; ++row) {
    maxima_.emplace_back(kMinusInfinity);
    sums_.emplace_back(0.0F);
  }
}

ptx::Value OnlineSoftmax::weight(const ptx::Value& score, const ptx::Value& maximum) const {
  // A mask may be the lowest float, which would overflow if it were scaled first.
  if (!scale_) return ptx::exp2_approximate((score - maximum) * kLog2E);
  return ptx::exp2_approximate(ptx::fma(score, *scale_ * kLog2E, maximum * (-*scale_ * kLog2E)));
}

// Rounding the product of a huge maximum and the scale would take the weights out of range, so such a one is subtracted
// from the scores first. Gives what is left to subtract.
Values OnlineSoftmax::subtract_huge_maxima(const ptx::Accumulators& scores) const {
  constexpr float kHugeExponent = 0x1p22F;
  Values maxima;
  for (const ptx::Variable& maximum : maxima_) maxima.push_back(finite(maximum.get()));
  if (!scale_) return maxima;
  std::vector<ptx::Variable> left;
  ptx::Value is_huge = false;
  for (const ptx::Value& maximum : maxima) {
    left.emplace_back(maximum);
    is_huge = is_huge | (ptx::abs(maximum) > kHugeExponent / (*scale_ * kLog2E));
  }
  ptx::if_then(ptx::ballot(is_huge) != 0, [&] {
    for (int row = 0; row < 2 * scores.row_tiles(); ++row) {
      for (int column = 0; column < 2 * scores.column_tiles(); ++column)
        scores.at(row, column).set(scores.at(row, column).get() - maxima[row]);
      left[row].set(0.0F);
    }
  });
  return ptx::get_all(left);
}

ptx::Value OnlineSoftmax::factor(const ptx::Value& old_maximum, const ptx::Value& maximum) const {
  return ptx::exp2_approximate((old_maximum - finite(maximum)) * (scale_.value_or(1) * kLog2E));
}

// Any number near the maximum serves as well, as long as no weight leaves the range of 16 bits.
OnlineSoftmax::Rescaling OnlineSoftmax::raise_maxima(const ptx::Accumulators& scores) {
  const float exponent_of_score = scale_.value_or(1) * kLog2E;
  Values factors;
  ptx::Value has_grown = false;
  for (int row = 0; row < 2 * scores.row_tiles(); ++row) {
    const ptx::Value before = maxima_[row].get();
    const ptx::Value largest = ptx::reduce_lanes(ptx::fold(row_of(scores, row), larger), larger, 1, kLanesPerRow);
    const ptx::Value grows = largest - before > kLargestExponent / exponent_of_score;
    const ptx::Value raised = least_exponent_ == 0 ? largest : largest - least_exponent_ / exponent_of_score;
    const ptx::Value maximum = ptx::select(grows, raised, before);
    maxima_[row].set(maximum);
    factors.push_back(factor(before, maximum));
    has_grown = has_grown | grows;
  }
  return {ptx::ballot(has_grown) != 0, factors};
}

void OnlineSoftmax::exponentiate(const ptx::Accumulators& scores, const Values& factors) {
  const Values maxima = subtract_huge_maxima(scores);
  for (int row = 0; row < 2 * scores.row_tiles(); ++row) {
    Values weights = row_of(scores, row);
    for (int column = 0; column < 2 * scores.column_tiles(); ++column) {
      weights[column] = weight(weights[column], maxima[row]);
      scores.at(row, column).set(weights[column]);
    }
    sums_[row].set(ptx::fma(sums_[row].get(), factors[row], ptx::fold(weights, sum)));
  }
}

void OnlineSoftmax::weigh(const ptx::Accumulators& scores, const ptx::Accumulators& outputs) {
  const Rescaling rescaling = raise_maxima(scores);
  rescale(outputs, rescaling);
  exponentiate(scores, rescaling.factors);
}

OnlineSoftmax::Rescaling OnlineSoftmax::weigh(const ptx::Accumulators& scores) {
  const Rescaling rescaling = raise_maxima(scores);
  exponentiate(scores, rescaling.factors);
  return rescaling;
}

void OnlineSoftmax::rescale(const ptx::Accumulators& outputs, const Rescaling& rescaling) {
  ptx::if_then(rescaling.is_needed, [&] {
    for (int row = 0; row < 2 * outputs.row_tiles(); ++row) {
      for (int column = 0; column < 2 * outputs.column_tiles(); ++column)
        outputs.at(row, column).set(outputs.at(row, column).get() * rescaling.factors[row]);
    }
  });
}

int OnlineSoftmax::bytes_to_join(int row_tiles, int column_tiles, int owners, int slices) {
  if (slices == 1) return 0;
  return bytes_to_sum_across_warps(4 * row_tiles * column_tiles, owners, slices) +
         2 * statistics_bytes(row_tiles, owners * slices);
}

Work OnlineSoftmax::work_to_join(int row_tiles, int column_tiles, int owners, int slices) {
  if (slices == 1) return {};
  const int accumulators = 4 * row_tiles * column_tiles;
  return work_to_sum(accumulators, owners, slices, 1) +
         Work{.instructions = static_cast<double>(owners * slices * (accumulators + 4 * row_tiles * slices)),
              .barriers = 1};
}

void OnlineSoftmax::join_warps(Frame& frame, const ptx::Accumulators& outputs, const WarpSlices& warp,
                               const ptx::Body& next) {
  const auto& [owner, owners, slice, slices] = warp;
  if (slices == 1) return next();
  const int rows = 2 * outputs.row_tiles();
  const int warp_bytes = statistics_bytes(outputs.row_tiles(), 1);
  const ptx::Address maxima = frame.allocate(2 * owners * slices * warp_bytes) +
                              (owner * (slices * warp_bytes) + ptx::lane_index() * (4 * rows));
  const ptx::Address sums = maxima + owners * slices * warp_bytes;
  const Values own = ptx::get_all(maxima_);
  ptx::store_vector(maxima + slice * warp_bytes, DType::F32, own);
  ptx::sync_block();
  Values overall = own;
  for (int other = 0; other < slices; ++other) {
    const Values theirs = ptx::load_vector(maxima + other * warp_bytes, DType::F32, rows);
    for (int row = 0; row < rows; ++row) overall[row] = larger(overall[row], theirs[row]);
  }
  Values factors;
  for (int row = 0; row < rows; ++row) {
    factors.push_back(factor(own[row], overall[row]));
    sums_[row].set(sums_[row].get() * factors[row]);
    maxima_[row].set(overall[row]);
  }
  rescale(outputs, {true, factors});
  ptx::store_vector(sums + slice * warp_bytes, DType::F32, ptx::get_all(sums_));
  sum_across_warps(frame, outputs, warp, [&] {
    for (int other = 1; other < warp.slices; ++other) {
      const Values theirs = ptx::load_vector(sums + other * warp_bytes, DType::F32, rows);
      for (int row = 0; row < rows; ++row) sums_[row].set(sums_[row].get() + theirs[row]);
    }
    next();
  });
}

// The last to arrive merges all shares, in their order.
void OnlineSoftmax::join_blocks(Frame& frame, const ptx::Accumulators& outputs, const BlockSlices& warp,
                                const ptx::Body& next) {
  const ptx::Variable has_whole(true);
  ptx::if_then(warp.busy_slices > 1, [&] {
    const Values own = state(outputs);
    const int share_bytes = static_cast<int>(own.size()) / 4 * kVectorBytes;
    const ptx::Address shares = frame.writes(frame.context().add_scratch(int64_t{warp.most_warps} * share_bytes))
                                    .element(warp.owner * warp.slices, share_bytes) +
                                ptx::lane_index() * kChunkBytes;
    for (size_t first = 0; first < own.size(); first += 4) {
      ptx::store_vector(shares.element(warp.slice, share_bytes) + static_cast<int>(first) / 4 * kVectorBytes,
                        DType::F32, std::span(own).subspan(first, 4), warp.has_query);
    }
    const ptx::Address counters = frame.writes(frame.context().add_counters(int64_t{warp.most_warps} * 4));
    has_whole.set(arrives_last(counters.element(warp.owner, 4), warp.busy_slices));
    ptx::if_then(has_whole.get(), [&] { merge_shares(outputs, shares.in(ptx::Space::Coherent), warp); });
  });
  ptx::if_then(has_whole.get(), next);
}

void OnlineSoftmax::merge_shares(const ptx::Accumulators& outputs, const ptx::Address& shares,
                                 const BlockSlices& warp) {
  constexpr int kVectorsInFlight = 36;
  const auto vectors = static_cast<int>(2 * maxima_.size() + outputs.all().size()) / 4;
  const int in_flight = std::clamp(kVectorsInFlight / vectors, 1, 4);
  clear(outputs);
  ptx::for_range(0, warp.busy_slices, in_flight, [&](const ptx::Value& first) {
    std::vector<Values> others(in_flight);
    for (int next = 0; next < in_flight; ++next) {
      for (int vector = 0; vector < vectors; ++vector) {
        const Values part =
            ptx::load_vector(shares.element(first + next, vectors * kVectorBytes) + vector * kVectorBytes, DType::F32,
                             4, warp.has_query & (first + next < warp.busy_slices));
        others[next].insert(others[next].end(), part.begin(), part.end());
      }
    }
    for (int next = 0; next < in_flight; ++next)
      ptx::if_then(first + next < warp.busy_slices, [&] { merge(outputs, others[next]); });
  });
}

Values OnlineSoftmax::state(const ptx::Accumulators& outputs) const {
  Values state = ptx::get_all(maxima_);
  for (const Values& more : {ptx::get_all(sums_), ptx::get_all(outputs.all())})
    state.insert(state.end(), more.begin(), more.end());
  return state;
}

void OnlineSoftmax::merge(const ptx::Accumulators& outputs, std::span<const ptx::Value> state) {
  const size_t rows = maxima_.size();
  for (size_t row = 0; row < rows; ++row) {
    const ptx::Value maximum = larger(maxima_[row].get(), state[row]);
    const ptx::Value ours = factor(maxima_[row].get(), maximum);
    const ptx::Value theirs = factor(state[row], maximum);
    maxima_[row].set(maximum);
    sums_[row].set(sums_[row].get() * ours + state[rows + row] * theirs);
    for (int column = 0; column < 2 * outputs.column_tiles(); ++column) {
      const ptx::Variable& output = outputs.at(static_cast<int>(row), column);
      output.set(output.get() * ours + state[2 * rows + (&output - outputs.all().data())] * theirs);
    }
  }
}

ptx::Value OnlineSoftmax::total(int row) const { return ptx::reduce_lanes(sums_[row].get(), sum, 1, kLanesPerRow); }

void OnlineSoftmax::clear(const ptx::Accumulators& outputs) {
  for (const ptx::Variable& maximum : maxima_) maximum.set(kMinusInfinity);
  for (const ptx::Variable& total : sums_) total.set(0.0F);
  for (const ptx::Variable& output : outputs.all()) output.set(0.0F);
}

void OnlineSoftmax::add_sinks(const ptx::Accumulators& outputs, const Values& scores) {
  Values state;
  for (const ptx::Value& score : scores) state.push_back(score * (1 / scale_.value_or(1)));
  state.resize(2 * scores.size(), 1.0F / kLanesPerRow);
  state.resize(state.size() + outputs.all().size(), 0.0F);
  merge(outputs, state);
}

void OnlineSoftmax::normalize(const ptx::Accumulators& outputs, ZeroRows zero_rows, const ptx::Value& has_no_keys) {
  for (int row = 0; row < 2 * outputs.row_tiles(); ++row) {
    const ptx::Value total = this->total(row);
    const ptx::Value inverse = ptx::divide(ptx::Value::real(ptx::Type::F32, 1), total, ptx::Accuracy::Half);
    ptx::Value is_zero = has_no_keys;
    if (zero_rows != ZeroRows::None)
      is_zero = is_zero | (zero_rows == ZeroRows::Masked ? total == 0.0F : ~(total > 0.0F));
    for (int column = 0; column < 2 * outputs.column_tiles(); ++column) {
      outputs.at(row, column).set(ptx::select(is_zero, 0.0F, outputs.at(row, column).get() * inverse));
    }
  }
}

}  // namespace kiln
