#pragma once

#include "kernels/loops/summation.hpp"
#include "kernels/sources/narrowed_rows.hpp"
#include "kernels/sources/narrowing_copies.hpp"

namespace kiln {

// A product of F32 operands at the rate of F16 with promoted sums. Each column was scaled and narrowed beforehand.
// So was each row, or else the block scales the left operand to suit the first tile that it loads, and checks at the
// end that the scale suited all the others.
class NarrowedSummation {
 public:
  // The products are those of `with_narrowed_rows`.
  NarrowedSummation(Frame& frame, std::span<const Product> products, const ptx::Accumulators& sums);

  Summation& summation() { return summation_; }

  // For a left operand that the block narrows. All of it calls `start` once the first tile is loaded, which stores
  // that, and `end` after the last. `scratch` is a few words of shared memory that are free until the next barrier.
  NarrowingCopies& left() { return left_; }
  void start(const ptx::Address& scratch);
  void end(const ptx::Address& scratch);

  // That of a warp's first sum, and the run of its epilogue.
  struct Place {
    ptx::Value batch;
    ptx::Value row;
    ptx::Value column;
    int run;
  };
  // Leaves the sums unscaled, or clears them for `redo`, which must compute them the wide way. The whole block calls
  // it.
  void finish(const Place& place, const ptx::Body& redo);

  // What a block whose warps have so many tiles needs beyond promoted sums.
  static Work work_to_finish(int row_tiles, int column_tiles, int warps);

 private:
  ptx::Value load_record(BufferId records, const Dim& count, const ptx::Value& batch, const ptx::Value& first,
                         const ptx::Value& further, float beyond);
  ptx::Value row_scale(const Place& place, int own_row);
  ptx::Values column_records(const Place& place, std::optional<BufferId> Product::Operand::* records, float beyond);
  ptx::Value has_underflowed(const Place& place);

  Frame& frame_;
  std::span<const Product> products_;
  const ptx::Accumulators& sums_;
  Summation summation_;
  ptx::Variable peak_{kRowPeak};  // of the left operand, as scaled
  NarrowingCopies left_{peak_};
};

}  // namespace kiln
