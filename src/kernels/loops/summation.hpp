#pragma once

#include <vector>

#include "kernels/config.hpp"
#include "kernels/frame/frame.hpp"
#include "kernels/sinks/partial_sums.hpp"
#include "ptx/mma.hpp"

namespace kiln {

// Adds up a warp's products on tensor cores, a step of the depth at a time, in one of the ways of `Sums`.
class Summation {
 public:
  static constexpr int kSliceSteps = 6;
  // With fewer, all of a row or a column is too often small by chance.
  static constexpr int kLeastLines = 8;

  // Sums that the caller rescales between slices say nothing of how far those cancel.
  Summation(const ptx::Accumulators& sums, Sums kind, DType type, bool is_rescaled = false);

  // For promoted sums, what lies beyond an operand's edge must be zeros.
  void multiply(std::span<const ptx::Value> left, std::span<const ptx::Value> right);
  // The same, for a caller that shows the operands to the next two.
  void multiply_noted(std::span<const ptx::Value> left, std::span<const ptx::Value> right);
  // For a window, the left operand has a tile more for each further tap.
  void note_rows(std::span<const ptx::Value> lines, int taps = 1) const;
  void note_columns(std::span<const ptx::Value> right) const;
  // Takes promoted sums of a whole slice that were made some other way, from operands that were noted.
  void add_slice(ptx::Values slice);
  bool is_promoted() const { return kind_ == Sums::Promoted; }
  // Before the scope of those steps ends.
  void end_slice();
  // Says, before the first step, that no loop or branch holds the steps.
  void unroll() { is_unrolled_ = true; }
  // For warps that share the depth. The first of them gets the sums, and all that their checks need.
  void join(const ptx::Address& buffer, const WarpSlices& warp);
  // The whole block must get here. If its promoted sums have lost digits in so many steps, it clears them and
  // runs `redo`, for which they are wide.
  void finish(Frame& frame, const ptx::Value& steps, const ptx::Body& redo);

  // For operands that were narrowed, whose results must all keep their digits. Called before the first step.
  void keep_last_slice();
  // Likewise, by a caller that knows the columns of zeros some other way.
  void ignore_zero_columns() { column_bits_.clear(); }
  // Whether the magnitudes of a result's terms may add up to less than the limits of its row and its column together.
  // The result and its last slice each show that they do not, and both are rarely small by chance.
  ptx::Value has_result_below(const ptx::Values& row_limits, const ptx::Values& column_limits) const;
  // Whether all the warp's sums of a row or of a column are below `least`.
  ptx::Value has_small_line(const ptx::Value& least) const;
  // As `finish`, given the thread's verdict on underflow.
  void redo_if(Frame& frame, const ptx::Value& has_underflowed, const ptx::Body& redo);

  // What a warp with so many tiles needs beyond wide sums.
  static int registers(Sums kind, int row_tiles, int column_tiles);
  static int words_to_join(Sums kind, int row_tiles, int column_tiles);              // of a thread, with the sums
  static Work work_of_steps(Sums kind, int steps, int row_tiles, int column_tiles);  // in one scope
  static Work work_to_finish(Sums kind, int row_tiles, int column_tiles);

 private:
  void widen();
  ptx::Values column_peaks(int rows) const;
  ptx::Value is_row_loaded(int row) const;
  ptx::Value is_column_loaded(int column) const;
  ptx::Value loaded_rows() const;
  ptx::Value evidence(int row, int column) const;
  ptx::Value slice_peak(int column) const;
  ptx::Value is_beyond_chance(const ptx::Value& cancelled_columns) const;
  ptx::Value has_overflowed() const;
  ptx::Value has_cancelled(const ptx::Values& sampled_peaks) const;
  ptx::Value has_underflowed(const ptx::Values& sampled_peaks, const ptx::Value& least) const;
  void redo_where(Frame& frame, const ptx::Value& is_spoilt, const ptx::Body& redo);

  const ptx::Accumulators& sums_;
  Sums kind_;
  DType type_;
  std::vector<ptx::Variable> half_sums_;  // pairs of neighbours
  ptx::Values slice_;                     // likewise
  int slice_steps_ = 0;
  bool is_unrolled_ = false;
  int slices_ = 0;  // counted only if unrolled
  // All bits of the lane's elements of each row. They tell a zero from a sum that underflowed.
  std::vector<ptx::Variable> row_bits_;
  std::vector<ptx::Variable> column_bits_;  // likewise, of its column in each tile
  std::vector<ptx::Variable> slice_peaks_;  // the largest slice of each of the lane's columns, in pairs
  std::vector<ptx::Variable> last_slice_;
  ptx::Value has_totals_ = true;
};

// The ways of summing fp16 products that the precision allows and the GPU gains from.
std::vector<Sums> sums_for(const StepContext& context, DType type, bool is_exact);
// F32 operands get promoted sums by being narrowed.
inline bool narrows(DType type, Sums kind) { return type == DType::F32 && kind == Sums::Promoted; }
// For a tactic's name.
const char* word_for(Sums kind);

}  // namespace kiln
