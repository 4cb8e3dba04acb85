#pragma once

#include <functional>
#include <vector>

#include "kernels/loops/copy_ring.hpp"
#include "kernels/sources/weight_reader.hpp"

namespace kiln {

// Brings the rows of a product whose weights go straight to registers through shared memory, a step at a time.
class StagedRows {
 public:
  struct Layout {
    int rows;
    int slices;  // of the depth, each with steps of its own
    int runs;    // of a piece of weights
    int stages;

    int chunks() const { return slices * runs * kPiecesPerStep; }           // of a row
    int row_bytes() const { return chunks() * 16 | (runs == 1 ? 64 : 0); }  // which leaves no runs to swizzle
    int stage_bytes() const { return rows * row_bytes(); }
    int bytes() const { return stages * stage_bytes(); }
  };
  struct Depth {
    ptx::Value first_piece;  // of the block
    int steps;               // of each slice
    int pieces;              // of a line; those beyond count as zeros
  };
  // Starts the first copies. All threads of the block take part, here and in `await`.
  StagedRows(const Layout& layout, const Depth& depth, const ptx::Address& memory, int threads,
             const std::function<ptx::Address(const ptx::Value& row)>& locate_row);

  // For each step in turn.
  void await(const ptx::Value& step);
  // A lane's chunk of its row, in each tile of eight.
  ptx::Values load(const ptx::Value& step, const ptx::Value& slice, int run) const;

 private:
  ptx::Value bytes_to(const ptx::Value& row, const ptx::Value& slice, const ptx::Value& piece,
                      const ptx::Value& run) const;
  void copy(const ptx::Address& stage, const ptx::Value& step, const ptx::Value& wanted);

  Layout layout_;
  Depth depth_;
  CopyRing ring_;
  int rows_per_pass_;
  ptx::Value own_row_;
  ptx::Value own_piece_;  // in the first step
  ptx::Value own_bytes_;  // into a stage
  std::vector<ptx::Address> sources_;
};

}  // namespace kiln
