#pragma once

#include <memory>
#include <vector>

#include "kernels/dense/generators.hpp"

namespace kiln::dense {

// How a block multiplies a state by the weights of some gates, for a tile of units and sequences. Operands go straight
// from memory to registers, since a block uses each of them about once.
class RecurrentProduct {
 public:
  // Places are of the index type, and addresses are those of the tile's first row.
  struct Tile {
    ptx::Address weights;  // [gates, units, units]
    int gates;
    ptx::Value unit_count;  // these two may exceed the tile
    ptx::Value sequence_count;
  };
  // A result that the thread ends up with, from the tile's corner.
  struct Cell {
    ptx::Value unit;
    ptx::Value sequence;
    ptx::Value exists = true;
  };

  static std::unique_ptr<RecurrentProduct> choose(const Job& job, DType weight_type, int units, int gates,
                                                  const Dim& batch);
  virtual ~RecurrentProduct() = default;

  virtual int tile_units() const = 0;
  virtual int tile_sequences() const = 0;
  virtual int shared_bytes() const = 0;
  virtual std::vector<Cell> cells(ptx::Type index_type) const = 0;

  // Loads as many of the weights as registers allow.
  virtual void fetch(const Tile& tile) = 0;
  // `state` is [sequences, units]. Gives, for each gate, a value for each cell.
  virtual std::vector<ptx::Values> multiply(const Tile& tile, const ptx::Address& state) = 0;
};

}  // namespace kiln::dense
