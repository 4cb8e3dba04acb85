#pragma once

#include <vector>

#include "kernels/sources/computing_loader.hpp"
#include "kernels/sources/expanding_loader.hpp"
#include "kernels/sources/product.hpp"
#include "ptx/tiles.hpp"

namespace kiln {

// Fills tiles of one operand of a product, with all threads of the block. A thread keeps the same rows and the same
// chunk of each, so only the depth changes from tile to tile.
class OperandLoader {
 public:
  enum class Side : uint8_t { Left, Right };

  struct Rows {
    ptx::Value batch;
    ptx::Value first;
    int run = 2;             // of the epilogue, which sets the order of the right operand's rows
    bool is_padded = false;  // rows beyond the operand's last get zeros, rather than nothing
  };

  OperandLoader(Frame& kernel, const Product& product, Side side, const ptx::SharedTile& tile, int threads,
                const Rows& rows);

  bool is_weight() const;
  bool is_asynchronous() const { return ptx::target().has_async_copy() && !expanding_ && !computing_; }
  ComputingLoader* computing() { return computing_ ? &*computing_ : nullptr; }
  // Brings the depth tiles from `begin` to `end` into L2.
  void prefetch(const ptx::Value& begin, const ptx::Value& end) const;
  // Copies the tile number `depth_tile`, where `wanted`.
  void copy(ptx::ChunkCopies& copies, const ptx::Address& to, const ptx::Value& depth_tile,
            const ptx::Value& wanted) const;
  // Tiles that start anywhere in the depth, and lie behind each other in shared memory. Only these may have rows whose
  // chunks are not a power of two. The copies must be asynchronous.
  struct Tiles {
    int count;
    ptx::Value first_chunk;
    int chunks_apart;
    ptx::Value is_inside;  // the thread's chunk, which otherwise gets zeros
  };
  void copy_several(ptx::ChunkCopies& copies, const ptx::Address& to, const Tiles& tiles) const;

 private:
  struct Row {
    int tile_row;  // beyond the thread's first
    ptx::Address start;
    ptx::Value exists;  // if it is copied
    ptx::Value is_copied;
    ptx::Values corner;  // of its window in the input
  };
  Row window_row(const ptx::Address& start, const ptx::Value& pixel);

  KernelWriter& kernel_;
  const Product& product_;
  const Product::Operand& operand_;
  const Window* window_;
  const ptx::SharedTile& tile_;
  int element_bytes_;
  ptx::Value own_row_;
  ptx::Value own_chunk_;
  std::vector<Row> rows_;
  std::optional<ExpandingLoader> expanding_;
  std::optional<ComputingLoader> computing_;
};

}  // namespace kiln
