#pragma once

#include <optional>
#include <vector>

#include "kernels/expression_writer.hpp"
#include "ptx/mma.hpp"

namespace kiln {

// The softmax of flash attention, for a warp's queries: it takes the scores a tile of keys at a time, and rescales the
// outputs so far whenever a row's maximum grows.
class OnlineSoftmax {
 public:
  // The warp's rows start at `first_row`, in tiles `row_tile_pitch` apart.
  OnlineSoftmax(KernelWriter& kernel, const Group& group, int row_tiles, const ptx::Value& batch,
                const ptx::Value& first_row, int row_tile_pitch = ptx::kMmaRows);

  // Turns the products for the keys from `first_key` into weights, in place. Gives the factor for each row's outputs.
  ptx::Values weigh(const ptx::Accumulators& products, const ptx::Value& first_key, int keys_per_tile);
  static void rescale(const ptx::Accumulators& outputs, const ptx::Values& factors);

  // Joins `slices` warps that had the same queries and other keys, through shared memory that nobody uses any more.
  // Slice 0 gets the whole and the others exit.
  void join_warps(const ptx::Accumulators& outputs, const ptx::Value& owner, int owners, const ptx::Value& slice,
                  int slices);
  static int bytes_to_join(int row_tiles, int column_tiles, int owners, int slices);

  void normalize(const ptx::Accumulators& outputs);

 private:
  void apply_score(const ptx::Accumulators& products, const ptx::Value& first_key);
  ptx::Value weight(const ptx::Value& score, const ptx::Value& maximum) const;

  KernelWriter& kernel_;
  const Group& group_;
  const Attention& attention_;
  std::optional<float> scale_;  // if the score is only that times the product, it joins the exponent's factor
  ptx::Value batch_;
  ptx::Value first_row_;
  int row_tile_pitch_;
  std::vector<ptx::Variable> maxima_;
  std::vector<ptx::Variable> sums_;  // of the lane's own columns
};

}  // namespace kiln
