#include "kernels/loops/narrowed_summation.hpp"

#include <cmath>

#include "kernels/sinks/epilogue.hpp"
#include "ptx/threads.hpp"

namespace kiln {

NarrowedSummation::NarrowedSummation(Frame& frame, std::span<const Product> products, const ptx::Accumulators& sums)
    : frame_(frame), products_(products), sums_(sums), summation_(sums, Sums::Promoted, DType::F16) {
  summation_.keep_last_slice();
}

void NarrowedSummation::start(const ptx::Address& scratch) {
  left_.fit_scale(block_maximum(frame_, scratch, left_.loaded_peak()));
  left_.store();
}

void NarrowedSummation::end(const ptx::Address& scratch) { peak_.set(block_maximum(frame_, scratch, peak_.get())); }

// An element that underflows is off by up to 2^-25, and its term by that times the other operand. Such errors add up
// with the root of the depth, and a result must be far above them.
void NarrowedSummation::finish(const Place& place, const ptx::Body& redo) {
  const ptx::Value least = peak_.get() * (0x1p-18F * std::sqrt(static_cast<float>(products_[0].depth.constant())));
  const ptx::Variable is_scaled(true);
  summation_.redo_if(frame_, summation_.has_result_below(least), [&] {
    is_scaled.set(false);
    redo();
  });
  ptx::if_then(is_scaled.get(), [&] { unscale(place); });
}

ptx::Value NarrowedSummation::inverse_scale(const Product::Operand& operand, const Dim& count, const ptx::Value& batch,
                                            const ptx::Value& number) {
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, frame_.index_type()); };
  const ptx::Value held = index(batch) * frame_.size(count) + ptx::min(index(number), frame_.size(count) - 1);
  return ptx::load(frame_.reads(operand.inverse_scales.value()).element(held, size_of(DType::F32)), DType::F32);
}

void NarrowedSummation::unscale(const Place& place) {
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, frame_.index_type()); };
  const Product& first = products_[0];
  ptx::Values of_rows;
  for (int row = 0; row < 2 * sums_.row_tiles(); ++row) {
    of_rows.push_back(first.left.inverse_scales
                          ? inverse_scale(first.left, first.rows, place.batch,
                                          index(place.row) + index(ptx::Accumulators::row_of(row)))
                          : left_.inverse_scale());
  }
  const int own_columns = 2 * sums_.column_tiles() / static_cast<int>(products_.size());
  const ptx::Value lane_column =
      index(place.column) + index(column_of_tile_row(ptx::Accumulators::first_column(), place.run));
  for (int column = 0; column < 2 * sums_.column_tiles(); ++column) {
    const ptx::Value further = column_of_tile_row(ptx::Accumulators::further_column(column % own_columns), place.run);
    const ptx::Value of_column =
        inverse_scale(products_[column / own_columns].right, first.columns, place.batch, lane_column + index(further));
    for (int row = 0; row < 2 * sums_.row_tiles(); ++row)
      sums_.at(row, column).set(sums_.at(row, column).get() * of_rows[row] * of_column);
  }
}

Work NarrowedSummation::work_to_finish(int row_tiles, int column_tiles, int warps) {
  constexpr double kInstructionsPerTile = 20;
  constexpr double kInstructionsToJoin = 90;
  return {.instructions = warps * (kInstructionsPerTile * row_tiles * column_tiles + kInstructionsToJoin),
          .barriers = 2,
          .shuffles = 16};
}

}  // namespace kiln
