#pragma once

#include <functional>

#include "graph/group.hpp"
#include "kernels/kernel_writer.hpp"

namespace kiln {

// A block of warpgroups that multiply and one warp that copies for them. The block may work through many tiles.
struct WarpRoles {
  int consumers = 1;
  // The consumers have tiles of their own, so that one's epilogue runs beside the other's products.
  bool take_turns = false;
  bool expands = false;  // a whole warpgroup produces, since weights pass through its registers

  int sharers() const { return take_turns ? 1 : consumers; }  // warpgroups that read a stage
  int warps() const { return 4 * consumers + (expands ? 4 : 1); }
  int threads() const { return 32 * warps(); }
  // Each quarter of the register file serves a quarter of the warps.
  int register_limit(int blocks_per_processor) const;
  int resident_blocks(int registers, int shared_bytes, const Target& target) const;
};

class TileSchedule {
 public:
  // The blocks take the `tiles` in turn, if there are fewer `blocks`. Those of a cluster count as one.
  TileSchedule(KernelWriter& kernel, const WarpRoles& roles, Dim tiles, Dim blocks, const ptx::Value& block);

  // Runs `set_up` and `produce` in one thread, or `produce` in all that expand, with a barrier of the block between
  // them. Consumers return from it, and if `in_cluster` have arrived at the cluster's barrier.
  void divide_roles(const ptx::Body& set_up, const ptx::Body& produce, bool in_cluster = false) const;

  const ptx::Value& warp() const { return warp_; }
  ptx::Value share() const;  // which of a stage's sharers this warpgroup is

  // `ordinal` counts the block's tiles.
  using TileBody = std::function<void(const ptx::Value& tile, const ptx::Value& ordinal)>;
  void for_each_tile(const TileBody& body) const { walk(0, 1, body); }
  void for_own_tiles(const TileBody& body) const;

  // Around a tile's products. Taking turns also keeps a consumer from waiting on a stage that is laps ahead.
  void await_turn(const ptx::Value& ordinal) const;
  void pass_turn(const ptx::Value& tile) const;

 private:
  void walk(const ptx::Value& first, int step, const TileBody& body) const;

  KernelWriter& kernel_;
  WarpRoles roles_;
  Dim tiles_;
  Dim blocks_;
  ptx::Value block_;
  ptx::Value warp_;
};

// For the cost models of these kernels.
double wgmma_cycles(int row_tiles, int columns);  // of a processor, for 64 elements of depth
double epilogue_cycles(const Group& group, int rows, int columns, int warpgroups);

}  // namespace kiln
