#include "kernels/loops/summation.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>

#include "kernels/kernel_reports.hpp"
#include "ptx/math.hpp"
#include "ptx/small_float.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Values;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLeastNormalHalf = 0x1p-14F;
constexpr float kMostCancelling = 8;
constexpr unsigned kMagnitudesOfPair = 0x7fff7fff;
constexpr std::array<unsigned, 2> kSignsOfPair{0x8000, 0x80000000};
constexpr int kSampledRows = 2;  // of a lane

void add_zeros(std::vector<ptx::Variable>& words, int count) {
  for (int word = 0; word < count; ++word) words.emplace_back(ptx::Value::integer(ptx::Type::U32, 0));
}

ptx::Value has_bits(const ptx::Value& bits) { return (bits & kMagnitudesOfPair) != 0; }

ptx::Value pair_of(const ptx::Value& x) { return ptx::pack(Values(2, ptx::typed(x, ptx::Type::F32)), DType::F16)[0]; }

ptx::Value larger_of_pairs(const ptx::Value& a, const ptx::Value& b) { return ptx::largest_of_f16_pairs(Values{a, b}); }

ptx::Value has_no_sign(const Values& pairs) { return (ptx::fold(pairs, std::bit_or()) & ~kMagnitudesOfPair) == 0; }

// Whether something holds in any of some lanes, given as bits and a shift.
ptx::Value any_of(const ptx::Value& holds, unsigned lanes, const ptx::Value& shift) {
  return (ptx::ballot(holds) & (ptx::Value::integer(ptx::Type::U32, lanes) << ptx::convert(shift, ptx::Type::U32))) !=
         0;
}

// Four neighbouring lanes load a row, and have its sums.
ptx::Value any_in_row(const ptx::Value& holds) { return any_of(holds, 0xf, ptx::lane_index() / 4 * 4); }

// By the warp.
ptx::Value is_any_loaded(const std::vector<ptx::Variable>& bits) {
  return ptx::ballot(has_bits(ptx::fold(ptx::get_all(bits), std::bit_or()))) != 0;
}

// The full checks are long, so a warp makes them only if a quick one fails in some lane.
ptx::Value in_doubt(const ptx::Value& is_sound, const std::function<ptx::Value()>& is_spoilt) {
  const ptx::Variable verdict(false);
  ptx::if_then(ptx::ballot(~is_sound) != 0, [&] { verdict.set(is_spoilt()); });
  return verdict.get();
}

void report_redo(Frame& frame) {
  constexpr int kSamples = KernelReports::kSampledBlocks;
  const ptx::Value thread = ptx::thread_index();
  // In a short kernel all the others wait for one such block, so it counts for all.
  constexpr int kFewBlocksOfProcessor = 4;
  const ptx::Value is_sampled = (thread * (ptx::block_count() / kSamples) == ptx::block_index()) |
                                (ptx::block_count() <= kFewBlocksOfProcessor * frame.context().machine().processors);
  const size_t slot = KernelReports::slot_of(frame.context().identity());
  const ptx::Address start = frame.reports();
  const ptx::Address marks = start + static_cast<int>(offsetof(KernelReports, redone) + slot * sizeof(uint64_t));
  ptx::store(marks.element(thread, 1), DType::I8, 1, (thread == kSamples) | ((thread < kSamples) & is_sampled));
  ptx::store(start + static_cast<int>(offsetof(KernelReports, has_redone)), DType::I32, 1, thread == 0);
}

}  // namespace

Summation::Summation(const ptx::Accumulators& sums, Sums kind, DType type, bool is_rescaled)
    : sums_(sums), kind_(kind), type_(type) {
  if (kind == Sums::Half) add_zeros(half_sums_, 2 * sums.row_tiles() * sums.column_tiles());
  if (kind != Sums::Promoted) return;
  add_zeros(row_bits_, 2 * sums.row_tiles());
  add_zeros(column_bits_, sums.column_tiles());
  if (!is_rescaled) add_zeros(slice_peaks_, sums.column_tiles());
}

void Summation::multiply(std::span<const ptx::Value> left, std::span<const ptx::Value> right) {
  multiply_noted(left, right);
  note_rows(left);
  note_columns(right);
}

void Summation::multiply_noted(std::span<const ptx::Value> left, std::span<const ptx::Value> right) {
  if (kind_ == Sums::Wide) return ptx::multiply(sums_, left, right, type_);
  if (kind_ == Sums::Half)
    return ptx::set_all(half_sums_, ptx::multiply_in_half(ptx::get_all(half_sums_), left, right));
  slice_ = ptx::multiply_in_half(slice_, left, right);
  if (++slice_steps_ == kSliceSteps) end_slice();
}

void Summation::note_rows(std::span<const ptx::Value> lines, int taps) const {
  const int tiles = sums_.row_tiles();
  for (int half = 0; is_promoted() && half < 2; ++half) {
    const auto with_lines = [&](ptx::Value bits, int first, int end) {
      for (int line = first; line < end; ++line) bits = bits | lines[4 * line + half] | lines[4 * line + half + 2];
      return bits;
    };
    // The lines that all tiles have are looked at once. Each tile has some more before those, and some after.
    const ptx::Value none = ptx::Value::integer(ptx::Type::U32, 0);
    const auto with_common = [&](int tile) {
      ptx::Value bits = with_lines(none, tiles - 1, taps);
      for (int line = tiles - 1; line-- > tile;) bits = with_lines(bits, line, line + 1);
      return bits;
    };
    for (int tile = 0; tile < tiles; ++tile) {
      const ptx::Variable& bits = row_bits_[2 * tile + half];
      bits.set(taps > tiles ? bits.get() | with_common(tile) | with_lines(none, taps, taps + tile)
                            : with_lines(bits.get(), tile, tile + taps));
    }
  }
}

void Summation::note_columns(std::span<const ptx::Value> right) const {
  for (size_t tile = 0; is_promoted() && tile < column_bits_.size(); ++tile)
    column_bits_[tile].set(column_bits_[tile].get() | right[2 * tile] | right[2 * tile + 1]);
}

void Summation::keep_last_slice() { add_zeros(last_slice_, 2 * sums_.row_tiles() * sums_.column_tiles()); }

void Summation::add_slice(Values slice) {
  slice_ = std::move(slice);
  end_slice();
}

void Summation::end_slice() {
  if (slice_.empty()) return;
  if (is_unrolled_) ++slices_;
  const bool is_first = slices_ == 1;
  const Values halves = ptx::unpack(slice_, DType::F16, 2 * static_cast<int>(slice_.size()));
  for (size_t number = 0; number < halves.size(); ++number)
    sums_.all()[number].set(is_first ? halves[number] : sums_.all()[number].get() + halves[number]);
  for (size_t tile = 0; tile < slice_peaks_.size(); ++tile) {
    Values pairs = is_first ? Values{} : Values{slice_peaks_[tile].get()};
    for (size_t word = 2 * tile; word < slice_.size(); word += 2 * slice_peaks_.size())
      pairs.insert(pairs.end(), {slice_[word], slice_[word + 1]});
    slice_peaks_[tile].set(ptx::largest_of_f16_pairs(pairs));
  }
  if (!last_slice_.empty()) ptx::set_all(last_slice_, slice_);
  slice_.clear();
  slice_steps_ = 0;
}

ptx::Value Summation::is_row_loaded(int row) const { return any_in_row(has_bits(row_bits_[row].get())); }

// Four neighbouring lanes load a column, and every fourth lane has its sums.
ptx::Value Summation::is_column_loaded(int column) const {
  return any_of(has_bits(column_bits_[column / 2].get()), 0xf, 4 * (ptx::Accumulators::first_column() + column % 2));
}

ptx::Value Summation::loaded_rows() const {
  ptx::Value count = 0;
  for (int row = 0; row < 2 * sums_.row_tiles(); ++row) count = count + ptx::select(is_row_loaded(row), 1, 0);
  return ptx::reduce_lanes(count, [](const ptx::Value& a, const ptx::Value& b) { return a + b; }, 4);
}

// The warp's largest sums of each column, in pairs of F16, over so many rows of each lane.
Values Summation::column_peaks(int rows) const {
  Values own;
  for (int column = 0; column < 2 * sums_.column_tiles(); ++column) {
    Values sizes;
    for (int row = 0; row < rows; ++row) sizes.push_back(ptx::abs(sums_.at(row, column).get()));
    own.push_back(ptx::fold(sizes, ptx::max));
  }
  Values peaks = slices_ == 1 ? ptx::get_all(slice_peaks_) : ptx::pack(own, DType::F16);
  for (ptx::Value& pair : peaks) pair = ptx::reduce_lanes(pair, larger_of_pairs, 4);
  return peaks;
}

ptx::Value Summation::slice_peak(int column) const {
  return ptx::unpack(Values{slice_peaks_[column / 2].get()}, DType::F16, 2)[column % 2];
}

// A magnitude that those of a result's terms add up to at least.
ptx::Value Summation::evidence(int row, int column) const {
  const ptx::Variable& sum = sums_.at(row, column);
  if (last_slice_.empty()) return ptx::abs(sum.get());
  const auto number = static_cast<size_t>(&sum - sums_.all().data());
  const Values last = ptx::unpack(Values{last_slice_[number / 2].get()}, DType::F16, 2);
  return ptx::max(ptx::abs(sum.get()), ptx::abs(last[number % 2]));
}

ptx::Value Summation::has_small_line(const ptx::Value& least) const {
  const ptx::Value lane = ptx::lane_index();
  ptx::Value has_small_row = false;
  for (int row = 0; row < 2 * sums_.row_tiles(); ++row) {
    Values sizes;
    for (int column = 0; column < 2 * sums_.column_tiles(); ++column) sizes.push_back(evidence(row, column));
    has_small_row = has_small_row | (has_bits(row_bits_[row].get()) & ~any_in_row(ptx::fold(sizes, ptx::max) >= least));
  }
  ptx::Value has_small_column = false;
  for (int column = 0; column < 2 * sums_.column_tiles(); ++column) {
    ptx::Value peak = slice_peaks_.empty() ? ptx::Value(0.0F) : slice_peak(column);
    for (int row = 0; row < 2 * sums_.row_tiles(); ++row) peak = ptx::max(evidence(row, column), peak);
    has_small_column = has_small_column | (is_column_loaded(column) & ~any_of(peak >= least, 0x11111111, lane % 4));
  }
  return (has_small_row & is_any_loaded(column_bits_)) | (has_small_column & is_any_loaded(row_bits_));
}

ptx::Value Summation::has_result_below(const Values& row_limits, const Values& column_limits) const {
  ptx::Value is_below = false;
  for (int row = 0; row < 2 * sums_.row_tiles(); ++row) {
    Values margins;
    for (int column = 0; column < 2 * sums_.column_tiles(); ++column)
      margins.push_back(evidence(row, column) - column_limits[column]);
    is_below = is_below | (is_row_loaded(row) & (ptx::fold(margins, ptx::min) < row_limits[row]));
  }
  return is_below;
}

// Rows that are alike, as in padding or a flat part of an image, are one sample, and a few of its results are small by
// chance. Then it takes a third of the columns.
ptx::Value Summation::is_beyond_chance(const ptx::Value& cancelled_columns) const {
  constexpr int kLanesOfTwoRows = 8;
  ptx::Value columns = 0;
  ptx::Value likeness = 0;  // votes of the lane's first two rows
  for (int column = 0; column < 2 * sums_.column_tiles(); ++column) {
    const ptx::Value first = sums_.at(0, column).get();
    const ptx::Value far = sums_.at(1, column).get();
    // At an operand's edge, a nearer row stands in.
    const ptx::Value second = ptx::select(far == 0.0F, ptx::shuffle_xor(first, kLanesOfTwoRows), far);
    const ptx::Value vote = ptx::select(ptx::abs(first - second) * 2.0F < ptx::abs(second), 1, -1);
    columns = columns + ptx::select(first != 0.0F, 1, 0);
    likeness = likeness + ptx::select((far == 0.0F) & ((first == 0.0F) | (second == 0.0F)), 0, vote);
  }
  const ptx::Combine add = [](const ptx::Value& a, const ptx::Value& b) { return a + b; };
  return (ptx::reduce_lanes(likeness, add) <= 0) | (ptx::reduce_lanes(cancelled_columns * 3 - columns, add) > 0);
}

ptx::Value Summation::has_overflowed() const {
  constexpr unsigned kCarriesOutOfInfinity = 0x04000400;
  if (!slice_peaks_.empty())
    return ~has_no_sign({ptx::largest_of_f16_pairs(ptx::get_all(slice_peaks_)) + kCarriesOutOfInfinity});
  Values sizes;
  for (const ptx::Variable& sum : sums_.all()) sizes.push_back(ptx::abs(sum.get()));
  return ~(ptx::fold(sizes, std::plus()) < kInfinity);
}

// A column that is far smaller than its slices has kept little but their rounding errors.
ptx::Value Summation::has_cancelled(const Values& sampled_peaks) const {
  if (slice_peaks_.empty() || slices_ == 1) return false;
  const auto margins = [&](Values peaks) {
    for (size_t tile = 0; tile < peaks.size(); ++tile) {
      peaks[tile] = ptx::subtract_f16_pairs(
          peaks[tile], ptx::multiply_f16_pairs(slice_peaks_[tile].get(), pair_of(1 / kMostCancelling)));
    }
    return peaks;
  };
  return in_doubt(has_no_sign(margins(sampled_peaks)), [&] {
    ptx::Value cancelled = 0;
    for (const ptx::Value& margin : margins(column_peaks(2 * sums_.row_tiles()))) {
      for (const unsigned sign : kSignsOfPair) cancelled = cancelled + ptx::select((margin & sign) != 0, 1, 0);
    }
    return in_doubt(cancelled == 0, [&] { return (loaded_rows() >= kLeastLines) & is_beyond_chance(cancelled); });
  });
}

// A few of the sums mostly show that no line is small.
ptx::Value Summation::has_underflowed(const Values& sampled_peaks, const ptx::Value& least) const {
  constexpr int kSampledColumns = 4;
  Values margins;
  for (const ptx::Value& pair : sampled_peaks) margins.push_back(ptx::subtract_f16_pairs(pair, pair_of(least)));
  Values is_large;  // for each row
  ptx::Value has_sound_rows = true;
  for (int row = 0; row < 2 * sums_.row_tiles(); ++row) {
    Values sizes;
    for (int column = 0; column < std::min(2 * sums_.column_tiles(), kSampledColumns); ++column)
      sizes.push_back(ptx::abs(sums_.at(row, column).get()));
    is_large.push_back(ptx::fold(sizes, ptx::max) >= least);
    has_sound_rows = has_sound_rows & (is_large.back() | ~has_bits(row_bits_[row].get()));
  }
  // What lies beyond an operand's edge is zeros. A short kernel waits for the tiles there, so they must not take long.
  return in_doubt(has_sound_rows & has_no_sign(margins), [&] {
    ptx::Value is_sound = true;
    for (int row = 0; row < 2 * sums_.row_tiles(); ++row)
      is_sound = is_sound & (any_in_row(is_large[row]) | ~has_bits(row_bits_[row].get()));
    for (int column = 0; column < 2 * sums_.column_tiles(); ++column)
      is_sound = is_sound & (((margins[column / 2] & kSignsOfPair[column % 2]) == 0) | ~is_column_loaded(column));
    const ptx::Value is_empty = ~is_any_loaded(row_bits_) | ~is_any_loaded(column_bits_);
    return in_doubt(is_sound | is_empty, [&] { return has_small_line(least); });
  });
}

void Summation::redo_if(Frame& frame, const ptx::Value& has_underflowed, const ptx::Body& redo) {
  redo_where(frame, has_underflowed | has_overflowed() | has_cancelled(column_peaks(kSampledRows)), redo);
}

void Summation::redo_where(Frame& frame, const ptx::Value& is_spoilt, const ptx::Body& redo) {
  kind_ = Sums::Wide;
  ptx::if_then(ptx::sync_block_any(is_spoilt), [&] {
    report_redo(frame);
    for (const ptx::Variable& sum : sums_.all()) sum.set(0.0F);
    redo();
  });
}

void Summation::widen() {
  if (kind_ != Sums::Half) return;
  ptx::set_all(sums_.all(), ptx::unpack(ptx::get_all(half_sums_), DType::F16, static_cast<int>(sums_.all().size())));
  kind_ = Sums::Wide;
}

void Summation::join(const ptx::Address& buffer, const WarpSlices& warp) {
  widen();
  std::vector<Partials> partials{{sums_.all(), std::plus()}};
  if (is_promoted()) {
    partials.insert(partials.end(),
                    {{slice_peaks_, larger_of_pairs}, {row_bits_, std::bit_or()}, {column_bits_, std::bit_or()}});
  }
  join_across_warps(buffer, partials, warp);
  has_totals_ = warp.slice == 0;
  slices_ *= warp.slices;
}

void Summation::finish(Frame& frame, const ptx::Value& steps, const ptx::Body& redo) {
  widen();
  if (kind_ != Sums::Promoted) return;
  // Underflow costs each step up to half of the least subnormal, which is lost in fp16's own rounding unless a whole
  // row or column of the warp's sums is small.
  const ptx::Value least = ptx::sqrt(ptx::convert(steps, ptx::Type::F32), ptx::Accuracy::Half) * kLeastNormalHalf;
  const ptx::Variable is_spoilt(false);
  ptx::if_then(has_totals_, [&] {
    const Values peaks = column_peaks(kSampledRows);
    is_spoilt.set(has_overflowed() | has_cancelled(peaks) | has_underflowed(peaks, least));
  });
  redo_where(frame, is_spoilt.get(), redo);
}

int Summation::words_to_join(Sums kind, int row_tiles, int column_tiles) {
  return 4 * row_tiles * column_tiles + (kind == Sums::Promoted ? 2 * (row_tiles + column_tiles) : 0);
}

int Summation::registers(Sums kind, int row_tiles, int column_tiles) {
  constexpr int kToRedo = 16;  // what the second loop keeps alive through the first
  return kind == Sums::Promoted ? 2 * row_tiles * column_tiles + 2 * row_tiles + 2 * column_tiles + kToRedo : 0;
}

Work Summation::work_of_steps(Sums kind, int steps, int row_tiles, int column_tiles) {
  constexpr double kInstructionsToPromote = 10;  // a tile: a conversion, an addition and half a maximum for each sum
  if (kind != Sums::Promoted) return {};
  const int slices = (steps + kSliceSteps - 1) / kSliceSteps;
  return {.instructions =
              kInstructionsToPromote * slices * row_tiles * column_tiles + steps * (2 * row_tiles + column_tiles)};
}

Work Summation::work_to_finish(Sums kind, int row_tiles, int column_tiles) {
  constexpr double kInstructionsPerLine = 6;
  constexpr double kInstructionsToAgree = 20;
  if (kind != Sums::Promoted) return {};
  return {.instructions = kInstructionsToAgree + kInstructionsPerLine * 2 * (row_tiles + column_tiles), .shuffles = 3};
}

std::vector<Sums> sums_for(const StepContext& context, DType type, bool is_exact) {
  const Machine& machine = context.machine();
  const auto has_lines = [&](int axis) {
    return context.count(context.group().extents[axis]) >= Summation::kLeastLines;
  };
  // The generic plan is compiled while the app waits, and serves only until a better one is there.
  const bool may_promote = type == DType::F16 && !is_exact && promotes_sums(context.precision()) &&
                           context.specialized() && context.target().tensor_cores &&
                           machine.rate_of(Multiplier::HalfSums) > machine.rate_of(Multiplier::Half) &&
                           has_lines(kRowAxis) && has_lines(kColumnAxis);
  return may_promote ? std::vector{Sums::Wide, Sums::Promoted} : std::vector{Sums::Wide};
}

const char* word_for(Sums kind) {
  return kind == Sums::Half ? " sums=fp16" : kind == Sums::Promoted ? " promoted" : "";
}

}  // namespace kiln
