#pragma once

#include "kernels/frame/frame.hpp"
#include "ptx/tiles.hpp"

namespace kiln {

// Fills tiles with whole rows of a view that the anchor reads, with all threads of the block. Rows and chunks beyond
// the view's become zeros, since even a weight of zero would keep a NaN. Rows that are not whole chunks go by words.
class ViewLoader {
 public:
  struct Axes {
    int row;
    int inner;
  };
  // `run` sets the order of the rows, as for `column_of_tile_row`.
  ViewLoader(Frame& frame, const Expr& view, const Axes& axes, const ptx::SharedTile& tile, const ptx::Value& batch,
             int run = 2)
      : frame_(frame), view_(view), axes_(axes), tile_(tile), batch_(batch), run_(run) {}

  void copy(ptx::ChunkCopies& copies, const ptx::Address& to, const ptx::Value& first_row,
            const ptx::Value& wanted) const;

 private:
  Frame& frame_;
  const Expr& view_;
  Axes axes_;
  const ptx::SharedTile& tile_;
  ptx::Value batch_;
  int run_;
};

}  // namespace kiln
