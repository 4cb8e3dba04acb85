#pragma once

#include "kernels/frame/frame.hpp"
#include "ptx/tiles.hpp"
#include "target/resources.hpp"

namespace kiln {

// An attention's F32 keys and values, which a kernel of their own narrows to F16 once for all blocks of queries. The
// values of a batch are scaled to suit its first tile. Each tile of keys is followed by its values, and both lie as
// they will in shared memory.
class NarrowedKeys {
 public:
  // Launches that kernel.
  NarrowedKeys(StepContext& context, const ptx::SharedTile& keys, const ptx::SharedTile& values);

  // With all threads of the block. `first_key` starts a tile.
  void copy(Frame& frame, ptx::ChunkCopies& copies, const ptx::Address& stage, const ptx::Value& batch,
            const ptx::Value& first_key, const ptx::Value& wanted) const;

  struct Magnitudes {
    ptx::Value key_peak;    // of the thread's share of the tiles
    ptx::Value value_peak;  // likewise, as scaled
    ptx::Value value_loss;  // likewise
    ptx::Value inverse_scale;
  };
  // Of the tiles that have any of these keys.
  Magnitudes magnitudes(Frame& frame, const ptx::Value& batch, const ptx::Value& first_key,
                        const ptx::Value& end_key) const;

  // Adds that kernel's work to that of the attention's blocks.
  static void count(const StepContext& context, const ptx::SharedTile& keys, const ptx::SharedTile& values,
                    Resources& resources);

 private:
  ptx::Value number_of(Frame& frame, const ptx::Value& batch, const ptx::Value& tile) const;

  int tile_keys_;
  int stage_bytes_;
  Dim tiles_;  // of a batch
  BufferId stages_;
  BufferId magnitudes_;
};

}  // namespace kiln
