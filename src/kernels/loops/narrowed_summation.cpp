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
  summation_.redo_if(frame_, summation_.has_result_below(least, column_scales(place)), [&] {
    is_scaled.set(false);
    redo();
  });
  ptx::if_then(is_scaled.get(), [&] {
    const ptx::Values of_columns = column_scales(place);
    for (int row = 0; row < 2 * sums_.row_tiles(); ++row) {
      const ptx::Value of_row = row_scale(place, row);
      for (int column = 0; column < std::ssize(of_columns); ++column)
        sums_.at(row, column).set(sums_.at(row, column).get() * of_row * of_columns[column]);
    }
  });
}

// Zero beyond the last.
ptx::Value NarrowedSummation::load_scale(const Product::Operand& operand, const Dim& count, const ptx::Value& batch,
                                         const ptx::Value& first, const ptx::Value& further) {
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, frame_.index_type()); };
  const ptx::Value number = index(first) + index(further);
  const ptx::Address scales = frame_.reads(operand.inverse_scales.value());
  return ptx::load(scales.element(index(batch) * frame_.size(count) + number, size_of(DType::F32)), DType::F32,
                   number < frame_.size(count));
}

ptx::Value NarrowedSummation::row_scale(const Place& place, int own_row) {
  const Product& product = products_[0];
  if (!product.left.inverse_scales) return left_.inverse_scale();
  return load_scale(product.left, product.rows, place.batch, place.row, ptx::Accumulators::row_of(own_row));
}

ptx::Values NarrowedSummation::column_scales(const Place& place) {
  const ptx::Value first = column_of_tile_row(ptx::Accumulators::first_column(), place.run);
  ptx::Values scales;
  for (const Product& product : products_) {
    for (int own = 0; own < 2 * sums_.column_tiles() / std::ssize(products_); ++own) {
      const ptx::Value further = first + column_of_tile_row(ptx::Accumulators::further_column(own), place.run);
      scales.push_back(load_scale(product.right, product.columns, place.batch, place.column, further));
    }
  }
  return scales;
}

Work NarrowedSummation::work_to_finish(int row_tiles, int column_tiles, int warps) {
  constexpr double kInstructionsPerTile = 20;
  constexpr double kInstructionsToJoin = 90;
  return {.instructions = warps * (kInstructionsPerTile * row_tiles * column_tiles + kInstructionsToJoin),
          .barriers = 2,
          .shuffles = 16};
}

}  // namespace kiln
