#pragma once

#include <span>

#include "ptx/memory.hpp"

// Tensor copies (TMA), the barriers that they complete on, and clusters. From sm_90.
namespace kiln::ptx {

// Buffers that one thread fills and several warps read, in turns that are numbered from 0.
class StageRing {
 public:
  StageRing(const Address& barriers, int stages) : barriers_(barriers), stages_(stages) {}
  static int bytes_for(int stages) { return 16 * stages; }

  // By one thread, before publish_barriers and a barrier of the block.
  void initialize(int reading_warps, int writing_warps = 0) const;
  Value stage_of(const Value& turn) const { return turn.assume_natural() % stages_; }

  // For the thread that fills.
  void wait_until_free(const Value& turn) const;
  void expect(const Value& turn, int bytes) const;
  Address arrival(const Value& turn) const { return barriers_ + stage_of(turn) * 16; }

  // For whole warps that have filled their part with ordinary stores.
  void hand_over(const Value& turn) const;

  // For whole warps that read.
  void wait_until_full(const Value& turn) const;
  void release(const Value& turn, const Value& guard = true) const;

 private:
  Value lap_parity(const Value& turn) const { return turn.assume_natural() / stages_ % 2; }

  Address barriers_;
  int stages_;
};

void publish_barriers();

// True in one lane of the warp, in a way that lets the assembler issue tensor copies without a loop over lanes.
Value elect_one_lane();

void prefetch_tensor_map(const Value& map);
// Coordinates are I32, innermost first.
void copy_box(const Address& to, const Value& map, std::span<const Value> coordinates, const Address& arrival);
void prefetch_box(const Value& map, std::span<const Value> coordinates);
// Consecutive pixels of a convolution's input, each moved by `shifts` within its window.
void copy_pixels(const Address& to, const Value& map, std::span<const Value> coordinates, std::span<const Value> shifts,
                 const Address& arrival);

void arrive_at_cluster();
void wait_for_cluster();
Address in_block_of_cluster(const Address& own, const Value& block);

}  // namespace kiln::ptx
