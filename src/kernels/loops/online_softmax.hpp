#pragma once

#include <optional>
#include <vector>

#include "kernels/sinks/partial_sums.hpp"

namespace kiln {

// The positive factor, if the score is only that times the product.
std::optional<float> plain_scale(const Expr& score);

// The softmax of flash attention, for a warp's queries: it takes the scores a tile of keys at a time, and rescales the
// outputs so far when a row's maximum has grown by much, which soon becomes rare.
class OnlineSoftmax {
 public:
  static constexpr int kLargestExponent = 6;
  static constexpr float kLargestWeight = 1 << kLargestExponent;

  OnlineSoftmax(const Expr& score, int row_tiles);

  // Makes a row's largest weight at least 32 rather than 1, so that F16 holds smaller ones. Rescaling is less rare
  // then.
  void lift_weights() { least_exponent_ = kLargestExponent - 1; }

  // If the score is only a factor times the product, the product may stand for it.
  bool takes_products() const { return scale_.has_value(); }

  struct Rescaling {
    ptx::Value is_needed;  // the same in the whole warp
    ptx::Values factors;   // of each row
  };
  // Turns scores into weights, in place. The second form is for outputs that may not be touched yet.
  void weigh(const ptx::Accumulators& scores, const ptx::Accumulators& outputs);
  Rescaling weigh(const ptx::Accumulators& scores);
  static void rescale(const ptx::Accumulators& outputs, const Rescaling& rescaling);

  // These join warps that had the same queries and other keys, and run `next` in the one that gets the whole.
  void join_warps(Frame& frame, const ptx::Accumulators& outputs, const WarpSlices& warp, const ptx::Body& next);
  static int bytes_to_join(int row_tiles, int column_tiles, int owners, int slices);
  static Work work_to_join(int row_tiles, int column_tiles, int owners, int slices);
  struct BlockSlices {
    ptx::Value owner;
    int most_warps;  // of all owners and slices
    ptx::Value slice;
    ptx::Value slices;
    ptx::Value busy_slices;  // the first ones; the others never get here
    ptx::Value has_query;    // of a lane
  };
  void join_blocks(Frame& frame, const ptx::Accumulators& outputs, const BlockSlices& warp, const ptx::Body& next);

  ptx::Value total(int row) const;  // of the warp's weights
  void clear(const ptx::Accumulators& outputs);

  // Adds, for each row, a key that has a score and no value.
  void add_sinks(const ptx::Accumulators& outputs, const ptx::Values& scores);

  void normalize(const ptx::Accumulators& outputs, ZeroRows zero_rows, const ptx::Value& has_no_keys = false);

 private:
  // All that a lane knows, as a multiple of four F32s, and the way to add another's.
  ptx::Values state(const ptx::Accumulators& outputs) const;
  void merge(const ptx::Accumulators& outputs, std::span<const ptx::Value> state);
  void merge_shares(const ptx::Accumulators& outputs, const ptx::Address& shares, const BlockSlices& warp);
  Rescaling raise_maxima(const ptx::Accumulators& scores);
  ptx::Values subtract_huge_maxima(const ptx::Accumulators& scores) const;
  void exponentiate(const ptx::Accumulators& scores, const ptx::Values& factors);
  ptx::Value weight(const ptx::Value& score, const ptx::Value& maximum) const;
  ptx::Value factor(const ptx::Value& old_maximum, const ptx::Value& maximum) const;

  std::optional<float> scale_;  // it joins the exponent's factor
  float least_exponent_ = 0;
  std::vector<ptx::Variable> maxima_;
  std::vector<ptx::Variable> sums_;  // of the lane's own columns
};

}  // namespace kiln
