#pragma once

#include <optional>
#include <span>

#include "kernels/loops/copy_ring.hpp"
#include "kernels/loops/summation.hpp"
#include "kernels/sources/operand_loader.hpp"
#include "ptx/mma.hpp"

namespace kiln {

class NarrowedSummation;

struct MmaTiling : MmaConfig {
  int owners() const { return warps_along_rows * warps_along_columns; }  // warps that have sums of their own
  int warps() const { return owners() * warps_along_depth; }
  int warp_rows() const { return rows / warps_along_rows; }
  int warp_columns() const { return columns / warps_along_columns; }                 // of each product
  int steps() const { return chunks / ptx::kChunksPerStep / warps_along_depth; }     // of a warp, in one stage
  int accumulators() const { return products * warp_rows() * warp_columns() / 32; }  // of a thread
  int row_tiles() const { return warp_rows() / ptx::kMmaRows; }                      // of a warp
  int column_tiles() const { return products * warp_columns() / ptx::kMmaColumns; }  // of a warp, over all products
  int stage_rows() const { return rows + products * columns; }
  int copied_rows() const { return stage_rows() * chunks / (32 * warps()); }  // by a thread, for one stage
  int ring_bytes() const { return stages * stage_rows() * chunks * 16; }
  int join_bytes() const;  // for the sums of warps that share the depth, in the ring's place
  int registers() const;   // an estimate
};

// A warp's place in a block's tile.
struct WarpPlace {
  explicit WarpPlace(const MmaTiling& tiling);

  ptx::Value row;
  ptx::Value column;
  ptx::Value chunk;
  ptx::Value owner;
  ptx::Value slice;  // of the depth
};

// Multiplies a left operand by one or more right ones, over some of the depth, through a ring of copies. The sums have
// each product's column tiles after those of the one before.
class MmaLoop {
 public:
  struct Tile {
    ptx::Value batch;
    ptx::Value first_row;
    ptx::Value first_column;
    ptx::Value split;
    ptx::Value is_first_row;
  };
  MmaLoop(Frame& frame, const MmaTiling& tiling, std::span<const Product> products, const Tile& tile, int run);

  // Weights do not depend on the previous kernel, so the first of these may come before the wait for it.
  void start_weights();
  void start_activations();
  // Of warps that share the depth, the first gets the sums. Loads that start `before_checks` overlap with those.
  void multiply(const ptx::Accumulators& sums, const ptx::Body& before_checks = {});

  // All of the above for F32 operands with promoted sums. A block whose scales do not suit runs a wide loop as well,
  // on the operands as they were.
  static void multiply_narrowed(Frame& frame, const MmaTiling& tiling, std::span<const Product> narrowed_products,
                                const Tile& tile, int run, const ptx::Accumulators& sums);

  // Of one turn.
  static Work work(const MmaTiling& tiling, const Product& product, const StepContext& context);

 private:
  struct Fragments {
    ptx::Values left;
    ptx::Values right;
  };

  bool is_resident() const { return own_tiles_.is_constant() && own_tiles_.constant() <= tiling_.stages; }
  bool computes_ahead() const;
  bool refills_at_once() const;
  int early_stages() const;
  bool has_early_weights() const;
  ptx::Value has_tile(int number) const;
  ptx::Address right_in(const ptx::Address& stage, size_t product) const;
  void copy_right(const ptx::Address& stage, const ptx::Value& turn, const ptx::Value& wanted);
  Fragments load_fragments(const ptx::Address& stage, int step) const;
  void multiply_stage(const ptx::Accumulators& sums, const ptx::Address& stage);
  void multiply_copies(const ptx::Accumulators& sums);
  void multiply_resident(const ptx::Accumulators& sums);
  void multiply_looking_ahead();
  void multiply_again(const ptx::Accumulators& sums);
  void multiply_through_registers(NarrowedSummation& narrowed, const ptx::Accumulators& sums);

  Frame& frame_;
  const MmaTiling& tiling_;
  const Product& product_;  // the first
  DType tile_type_;
  WarpPlace warp_;
  ptx::SharedTile left_tile_;
  ptx::SharedTile right_tile_;
  Dim all_tiles_;
  Dim own_tiles_;
  CopyRing ring_;
  CopyRing::Turns turns_;
  ptx::Value is_first_row_;
  std::vector<OperandLoader> rights_;
  OperandLoader left_;
  Summation* summation_ = nullptr;
};

// The work of `steps` steps of a warp that multiplies so many tiles, but for loading their fragments.
Work work_of_steps(double steps, int row_tiles, int column_tiles, DType type, const Isa& isa);
// And that of loading the fragments of so many rows.
Work work_of_fragments(double rows, DType type);
Multiplier multiplier_for(DType type);

}  // namespace kiln
