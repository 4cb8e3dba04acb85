#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace kiln {

// The instructions that multiply matrices, by their operands and sums.
enum class Multiplier : uint8_t {
  Fma,  // no tensor cores
  Tf32,
  Half,      // fp16 or bf16, with fp32 sums
  HalfSums,  // fp16, with fp16 sums
  Int8,
  Fp8,
  BlockScaledFp8,
  BlockScaledFp4,
  WarpgroupHalf,
  WarpgroupByte,
};
inline constexpr size_t kMultipliers = static_cast<size_t>(Multiplier::WarpgroupByte) + 1;

// How large and how fast a GPU is. Rates are for each cycle, and latencies in cycles. cards.cpp has the figures.
struct Machine {
  std::string name;
  int processors = 0;
  double clock_ghz = 0;
  double dram_gigabytes_per_second = 0;  // as rated
  int l2_bytes = 0;
  double l2_bytes_per_cycle = 0;  // of the whole GPU

  // Of one processor.
  int warps = 0;
  int blocks = 0;
  int registers = 0;
  int shared_bytes = 0;
  int reserved_shared_bytes = 0;  // for each block
  std::array<double, kMultipliers> multiply_adds{};
  double instructions = 0;       // of a warp
  double special_functions = 0;  // of a thread: exponentials, reciprocals and the like
  double local_bytes = 0;        // from shared memory and L1
  double global_bytes = 0;       // from and to L2
  double global_lines = 0;       // of 128 bytes, however little of each is used

  struct Latencies {
    double launch = 0;    // from one kernel's end to the next one's first instruction
    double crowding = 0;  // more for a kernel that has no room to start early, where others do
    double drain = 0;     // what cutting a large kernel in two costs, as the GPU empties and fills again
    double block = 0;     // for a processor to start one more
    double instruction = 0;
    double shuffle = 0;
    double barrier = 0;
    double l2 = 0;
    double dram = 0;
    double copy = 0;  // what a stage of copies takes beyond one trip to memory
    double tensor_copy = 0;
    double fence = 0;
    double cluster_barrier = 0;
    double atomic = 0;  // from one update of a word to the next
  };
  Latencies latency;

  // Limits that bind together overlap only in part. The larger an exponent, the nearer their blend is to their maximum.
  struct Overlaps {
    double pipes = 0;               // of one processor
    double asynchronous_pipes = 0;  // the same around warpgroup instructions
    double waits = 0;               // of one block, with its work
    double blocks = 0;              // that share a processor
    double memory = 0;              // L2 and DRAM, with the processors
  };
  Overlaps overlap;
  double dram_efficiency = 0;  // the share of the rated bandwidth that kernels get
  double cluster_share = 0;    // of the processors, that clusters of four and more can use
  double usable_l2 = 0;        // the share that keeps one kernel's data
  double l2_for_bands = 0;     // the share that keeps what was used last

  double rate_of(Multiplier multiplier) const { return multiply_adds[static_cast<size_t>(multiplier)]; }
  double total_rate_of(Multiplier multiplier) const { return processors * rate_of(multiplier); }
  double dram_microseconds(double bytes) const { return bytes / dram_gigabytes_per_second / 1000; }
  double microseconds(double cycles) const { return cycles / clock_ghz / 1000; }
};

}  // namespace kiln
