#pragma once

#include <optional>
#include <vector>

#include "graph/group.hpp"
#include "kernels/config.hpp"
#include "kernels/frame/kernel_writer.hpp"

namespace kiln {

// The left operand of a convolution: a row is an output pixel, and its depth runs over the window, then the channels.
struct Window {
  Shape pixels;   // of the output: the batch, then each spatial axis
  Shape input;    // likewise
  Shape strides;  // of `input`, in elements
  Shape size;
  Dim channels;  // of one group
  Conv conv;
};

// A MatMul or a Conv as a batch of products of two matrices whose rows run along the depth. The codes of
// a ScaledMatMul count as bytes.
struct Product {
  struct Operand {
    ValueId value;                           // or a buffer of the step's own
    Dim offset;                              // of a row, in the axes of the group; with a window, only the batch's part
    std::optional<BufferId> inverse_scales;  // of a copy narrowed to F16: an F32 a row
    std::optional<BufferId> masses;          // likewise, of weights: NarrowingCopies::loaded_mass, as scaled
    std::optional<BufferId> losses;  // likewise, to underflow, if it is of weights; -infinity for a row of zeros
  };

  explicit Product(const StepContext& context, size_t anchor = 0);
  static std::vector<Product> all_of(const StepContext& context);

  bool runs_on_tensor_cores(const StepContext& context) const;
  std::vector<Sums> ways_to_sum(const StepContext& context) const;
  bool may_be_narrowed(const StepContext& context) const;
  DType tile_type(Sums sums) const { return sums == Sums::Promoted ? DType::F16 : type; }  // in shared memory

  int row_elements() const;  // of a tile that tensor copies fill

  // Whether there are so few rows that the time goes into waiting for weights, all of which fit in L2.
  bool streams_weights(const StepContext& context) const;

  Dim batch;
  Dim rows;
  Dim columns;
  Dim depth;
  DType type;
  bool is_exact = false;
  Operand left{};  // unless the group computes it
  Operand right;
  std::optional<DType> right_codes;  // if `right` holds bytes that need only be widened to F16
  std::optional<Window> window;
  const MatMul* quantized = nullptr;  // set if `right` holds only codes
};

// Which tile a block computes. Tiles that run together share their operands' rows in L2.
class TileOrder {
 public:
  TileOrder(const Product& product, int tile_rows, int tile_columns, const StepContext& context);

  struct Tile {
    ptx::Value batch;
    ptx::Value row;  // in tiles
    ptx::Value column;
  };
  Dim count() const { return kiln::product(shape_); }
  Dim rows_in_band() const { return shape_[3]; }  // in tiles
  Dim tiles_in_band() const { return shape_[2] * shape_[3]; }
  // Notes the operand that this order goes through again and again.
  void count_reuse(const Product& product, const StepContext& context, Resources& resources) const;
  Tile locate(KernelWriter& kernel, const ptx::Value& number) const;

 private:
  Shape shape_;  // batch, bands of rows, columns, rows of a band
};

}  // namespace kiln
