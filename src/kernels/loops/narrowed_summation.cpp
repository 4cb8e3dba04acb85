#include "kernels/loops/narrowed_summation.hpp"

#include <limits>

#include "base/integer.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "ptx/threads.hpp"

namespace kiln {

NarrowedSummation::NarrowedSummation(Frame& frame, std::span<const Product> products, const ptx::Accumulators& sums)
    : frame_(frame), products_(products), sums_(sums), summation_(sums, Sums::Promoted, DType::F16) {
  summation_.keep_last_slice();
  summation_.ignore_zero_columns();
}

void NarrowedSummation::start(const ptx::Address& scratch) {
  left_.fit_scale(block_maximum(frame_, scratch, left_.loaded_peak()), kRowPeak);
  left_.store();
}

void NarrowedSummation::end(const ptx::Address& scratch) { peak_.set(block_maximum(frame_, scratch, peak_.get())); }

// At worst all errors have one direction, and each element of a row and each step's sum loses the most.
ptx::Value NarrowedSummation::has_underflowed(const Place& place) {
  // Before sm_80, an instruction sums half as many terms.
  const int64_t steps = ceil_div(products_[0].depth.constant(), frame_.context().target().sm >= 80 ? 16 : 8);
  const ptx::Values masses = column_records(place, &Product::Operand::masses, 0);
  ptx::Values limits = column_records(place, &Product::Operand::losses, -std::numeric_limits<float>::infinity());
  for (size_t column = 0; column < limits.size(); ++column)
    limits[column] = ptx::fma(limits[column], peak_.get() * (1 / kUnderflowShare),
                              masses[column] * (kMostUnderflow / kUnderflowShare));
  const float of_sums = static_cast<float>(steps) * (kMostUnderflow / kUnderflowShare);
  return summation_.has_result_below(ptx::Values(2 * sums_.row_tiles(), of_sums), limits);
}

void NarrowedSummation::finish(const Place& place, const ptx::Body& redo) {
  const ptx::Variable is_scaled(true);
  summation_.redo_if(frame_, has_underflowed(place), [&] {
    is_scaled.set(false);
    redo();
  });
  ptx::if_then(is_scaled.get(), [&] {
    const ptx::Values of_columns = column_records(place, &Product::Operand::inverse_scales, 0);
    for (int row = 0; row < 2 * sums_.row_tiles(); ++row) {
      const ptx::Value of_row = row_scale(place, row);
      for (int column = 0; column < std::ssize(of_columns); ++column)
        sums_.at(row, column).set(sums_.at(row, column).get() * of_row * of_columns[column]);
    }
  });
}

ptx::Value NarrowedSummation::load_record(BufferId records, const Dim& count, const ptx::Value& batch,
                                          const ptx::Value& first, const ptx::Value& further, float beyond) {
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, frame_.index_type()); };
  const ptx::Value number = index(first) + index(further);
  const ptx::Value exists = number < frame_.size(count);
  const ptx::Address record =
      frame_.reads(records).element(index(batch) * frame_.size(count) + number, size_of(DType::F32));
  const ptx::Value loaded = ptx::load(record, DType::F32, exists);
  return beyond == 0 ? loaded : ptx::select(exists, loaded, beyond);
}

ptx::Value NarrowedSummation::row_scale(const Place& place, int own_row) {
  const Product& product = products_[0];
  if (!product.left.inverse_scales) return left_.inverse_scale();
  return load_record(*product.left.inverse_scales, product.rows, place.batch, place.row,
                     ptx::Accumulators::row_of(own_row), 0);
}

ptx::Values NarrowedSummation::column_records(const Place& place, std::optional<BufferId> Product::Operand::* records,
                                              float beyond) {
  const ptx::Value first = column_of_tile_row(ptx::Accumulators::first_column(), place.run);
  ptx::Values loaded;
  for (const Product& product : products_) {
    for (int own = 0; own < 2 * sums_.column_tiles() / std::ssize(products_); ++own) {
      const ptx::Value further = first + column_of_tile_row(ptx::Accumulators::further_column(own), place.run);
      loaded.push_back(
          load_record((product.right.*records).value(), product.columns, place.batch, place.column, further, beyond));
    }
  }
  return loaded;
}

Work NarrowedSummation::work_to_finish(int row_tiles, int column_tiles, int warps) {
  constexpr double kInstructionsPerTile = 20;
  constexpr double kInstructionsToJoin = 90;
  return {.instructions = warps * (kInstructionsPerTile * row_tiles * column_tiles + kInstructionsToJoin),
          .barriers = 2,
          .shuffles = 16};
}

}  // namespace kiln
