#pragma once

#include <utility>

#include "target/machine.hpp"

namespace kiln {

inline constexpr int kLineBytes = 128;     // of the caches
inline constexpr double kManyBytes = 4e6;  // a kernel that moves more should use half of the processors

// What one block does in some stretch of a kernel.
struct Work {
  double multiply_adds = 0;
  double instructions = 0;       // of a warp, matrix instructions included
  double special_functions = 0;  // of a thread
  double local_bytes = 0;        // through shared memory and L1
  double global_bytes = 0;       // from and to L2
  double global_lines = 0;       // that the accesses of a warp touch

  // What a warp waits for, one after another.
  double trips = 0;  // to global memory
  double barriers = 0;
  double shuffles = 0;  // and products that need the one before
  double fences = 0;    // handing results to another block, through global memory
  double cluster_barriers = 0;

  Work& operator+=(const Work& more);
  friend Work operator+(Work a, const Work& b) { return a += b; }
  friend Work operator*(Work work, double factor);
};

inline constexpr std::array<std::pair<const char*, double Work::*>, sizeof(Work) / sizeof(double)> kWorkCounts{{
    {"multiply_adds", &Work::multiply_adds},
    {"instructions", &Work::instructions},
    {"special_functions", &Work::special_functions},
    {"local_bytes", &Work::local_bytes},
    {"global_bytes", &Work::global_bytes},
    {"global_lines", &Work::global_lines},
    {"trips", &Work::trips},
    {"barriers", &Work::barriers},
    {"shuffles", &Work::shuffles},
    {"fences", &Work::fences},
    {"cluster_barriers", &Work::cluster_barriers},
}};
static_assert(kWorkCounts.back().second != nullptr);

// All that a kernel's time depends on, as counts. No rate or latency goes into them.
struct Resources {
  double blocks = 0;  // or the tiles that persistent blocks share out
  int threads = 0;
  int registers = 0;  // of a thread; a guess
  int shared_bytes = 0;
  int cluster_blocks = 1;
  int launches = 1;
  Multiplier multiplier = Multiplier::Fma;
  double half_sum_share = 0;  // of the multiply-adds, which run as Multiplier::HalfSums instead

  Work once;  // before and after the main loop
  Work turn;  // of that loop
  double turns = 0;
  double turns_ahead = 1;  // how long before its use a turn's data is asked for

  // For blocks that stay, whose copying warp runs ahead into the next tile: how many tiles one multiplies at once.
  int persistent_tiles = 0;
  bool uses_tensor_copies = false;

  // Each byte counts once.
  double weight_bytes = 0;
  double activation_bytes = 0;
  bool prefetches_weights = false;  // into L2, at its start
  // An operand that the kernel goes through several times, and must fetch again unless L2 holds it.
  double reused_bytes = 0;
  double passes = 1;
  double copy_bytes = 0;  // of scratch, for converted operands; infinite if it grows with free sizes

  int warps() const { return threads / 32; }
  Work block_work() const { return once + turn * turns; }
};

}  // namespace kiln
