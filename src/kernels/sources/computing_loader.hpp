#pragma once

#include "kernels/expressions/expression_writer.hpp"
#include "kernels/frame/frame.hpp"
#include "kernels/sources/product.hpp"
#include "ptx/tiles.hpp"

namespace kiln {

// Whether a group's left operand is one that a ComputingLoader takes: bytes or 16-bit floats, each made from elements
// at its own place. Floats may also use statistics of their row.
bool suits_computing_loader(const StepContext& context);

// Fills tiles of a left operand that the group computes, through the registers of all the block's threads.
class ComputingLoader {
 public:
  ComputingLoader(Frame& frame, const Product& product, const ptx::SharedTile& tile, const ptx::Value& first_row);

  // Before any copy. The threads that share a row in the tiles go through all of it, so each keeps what it will need.
  void take_statistics();
  // Loads now, and leaves the rest to the next wait of `copies`.
  void copy(ptx::ChunkCopies& copies, const ptx::Address& to, const ptx::Value& depth_tile,
            const ptx::Value& wanted) const;

  // In a loop, the loads of a tile stay in registers for a whole turn. `advance` stores the tile that is on its way,
  // and starts the next.
  void start_ahead(const ptx::Value& depth_tile);
  void advance(const ptx::Address& to, const ptx::Value& depth_tile) const;

 private:
  // A thread has one chunk in each pass over the tile's rows.
  struct Pass {
    Expr body;
    std::vector<Expr> loads;  // that start early
    std::vector<ptx::Values> statistics;
  };
  using Loaded = std::vector<ptx::Values>;  // the words of those loads, pass after pass

  ptx::Value first_row_of(int pass) const;
  ptx::Value chunk_in(const ptx::Value& depth_tile) const;
  ExpressionWriter::Site site_of(int pass, const ptx::Value& depth_tile) const;
  ExpressionWriter new_writer() const;
  Loaded load(const ptx::Value& depth_tile) const;
  void store(const ptx::Address& to, const ptx::Value& depth_tile, const Loaded& loaded,
             const ptx::Value& wanted) const;
  ptx::Values words_of(ExpressionWriter& writer, const Pass& pass, ExpressionWriter::Site site,
                       std::span<const ptx::Values> loaded) const;

  Frame& frame_;
  const Product& product_;
  const ptx::SharedTile& tile_;
  int rows_per_pass_;
  bool has_whole_tiles_;
  ptx::Accuracy accuracy_;
  ptx::Value own_row_;
  ptx::Value own_chunk_;
  ptx::Value first_row_;
  std::vector<Pass> passes_;
  std::vector<std::vector<ptx::Variable>> ahead_;
};

// What a ComputingLoader takes.
class ComputingCost {
 public:
  ComputingCost(const StepContext& context, const Product& product);

  struct Tile {
    int rows;
    int chunks;  // of a row
    int warps;
  };
  bool allows(const Tile& tile) const;
  int registers(const Tile& tile) const;
  Work beyond_copies(const Tile& tile) const;
  Work of_statistics(const Tile& tile) const;

 private:
  const StepContext& context_;
  const Product& product_;
  Work of_chunk_;
  Work of_column_;  // what a thread's rows share
  std::vector<Expr> loads_;
};

}  // namespace kiln
