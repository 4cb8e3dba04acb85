// The figures of each card, and where they come from.
//
// Rated    Processors, boost clocks, memory bandwidth, L2 sizes and tensor rates are those of NVIDIA's specifications
//          and architecture whitepapers. The driver's own figures replace the first four for the GPU at hand.
// Limits   Warps, blocks, registers and shared memory are from the CUDA programming guide's table of capabilities.
// Fitted   Latencies and the rates that no specification gives were fitted to an H200 by bench/fit_machine.cpp.
// Assumed  No RTX card was measured. Their processors get the H200's fitted figures, and their L2 a guess.
#include "target/target.hpp"

namespace kiln {
namespace {

constexpr int kKiB = 1024;
constexpr int kMiB = 1024 * kKiB;

void set_rate(Machine& machine, Multiplier multiplier, double multiply_adds) {
  machine.multiply_adds[static_cast<size_t>(multiplier)] = multiply_adds;
}

// Fitted, but for the limits.
Machine fitted_processor() {
  return {.registers = 64 * kKiB,
          .reserved_shared_bytes = kKiB,
          .instructions = 2.4,
          .special_functions = 16,
          .local_bytes = 128,
          .global_bytes = 64,
          .global_lines = 0.77,
          .latency = {.launch = 1500,
                      .drain = 4000,
                      .block = 54,
                      .instruction = 1.2,
                      .shuffle = 34,
                      .barrier = 28,
                      .l2 = 400,
                      .dram = 780,
                      .copy = 500,
                      .tensor_copy = 750,
                      .fence = 4600,
                      .cluster_barrier = 1900,
                      .atomic = 4},  // assumed; it only cuts scatters for the watchdog
          .overlap = {.pipes = 4.6, .asynchronous_pipes = 3.3, .waits = 1.4, .blocks = 2.6, .memory = 2.5},
          .dram_efficiency = 0.79,
          .cluster_share = 0.91,
          .usable_l2 = 0.33,
          .l2_for_bands = 0.33};
}

// Not fitted: the tuner times a kernel only beside itself. Whole models of short kernels show it.
constexpr double kCrowdingCycles = 600;

struct Card {
  const char* name;
  int processors;
  double clock_ghz;
  double dram_gigabytes_per_second;
  int l2_mebibytes;
};

Machine machine_of(const Card& card) {
  Machine machine = fitted_processor();
  machine.name = card.name;
  machine.processors = card.processors;
  machine.clock_ghz = card.clock_ghz;
  machine.dram_gigabytes_per_second = card.dram_gigabytes_per_second;
  machine.l2_bytes = card.l2_mebibytes * kMiB;
  return machine;
}

Target geforce(int sm, const Card& card) {
  constexpr double kL2BytesPerProcessor = 40;  // assumed: two thirds of what is fitted to Hopper
  Target target{{.sm = sm, .fp8_mma = sm >= 89, .block_scaled_mma = sm >= 120, .dependent_launch = sm >= 120},
                machine_of(card)};
  Machine& machine = target.machine;
  machine.l2_bytes_per_cycle = kL2BytesPerProcessor * card.processors;
  machine.l2_for_bands *= 2;  // assumed: only Hopper's L2 is two halves that each keep a copy
  // Fitted to these cards' own tactics, on 48 of the H200's processors.
  machine.global_lines = 0.6;
  machine.latency.shuffle = 55;
  machine.latency.barrier = 45;
  machine.overlap.pipes = 3.4;
  machine.overlap.blocks = 3;
  machine.warps = 48;
  machine.latency.crowding = target.dependent_launch ? kCrowdingCycles : 0;
  machine.blocks = sm >= 89 ? 24 : 16;
  machine.shared_bytes = 100 * kKiB;
  set_rate(machine, Multiplier::Fma, 128);
  set_rate(machine, Multiplier::Tf32, 128);
  set_rate(machine, Multiplier::Half, 256);
  set_rate(machine, Multiplier::HalfSums, 512);
  set_rate(machine, Multiplier::Int8, 1024);
  set_rate(machine, Multiplier::Fp8, 512);
  set_rate(machine, Multiplier::BlockScaledFp8, 1024);
  set_rate(machine, Multiplier::BlockScaledFp4, 2048);
  if (sm == 75) {
    target.shared_bytes_per_block = machine.shared_bytes = 64 * kKiB;
    machine.reserved_shared_bytes = 0;
    machine.warps = 32;
    machine.local_bytes /= 2;
    set_rate(machine, Multiplier::Fma, 64);
  }
  return target;
}

// `half` is the rate of mma.sync on fp16, whatever the sums.
Target datacenter(const Isa& isa, const Card& card, double half, double l2_bytes_per_cycle) {
  Target target{isa, machine_of(card)};
  Machine& machine = target.machine;
  machine.l2_bytes_per_cycle = l2_bytes_per_cycle;
  machine.warps = 64;
  machine.latency.crowding = isa.dependent_launch ? kCrowdingCycles : 0;
  machine.blocks = 32;
  machine.shared_bytes = isa.shared_bytes_per_block + kKiB;
  set_rate(machine, Multiplier::Fma, isa.sm >= 90 ? 128 : 64);
  set_rate(machine, Multiplier::HalfSums, half);
  set_rate(machine, Multiplier::Int8, 2 * half);
  give_full_rate_sums(machine);
  // Hopper does FP8 mma.sync by way of fp16.
  set_rate(machine, Multiplier::Fp8, half);
  set_rate(machine, Multiplier::WarpgroupHalf, 2048);
  set_rate(machine, Multiplier::WarpgroupByte, 4096);
  return target;
}

Target hopper(const Card& card) {
  constexpr double kFittedHalfRate = 1260;
  constexpr double kFittedL2BytesPerCycle = 8000;
  return datacenter({.sm = 90,
                     .shared_bytes_per_block = 227 * kKiB,
                     .warpgroup_mma = true,
                     .fp8_mma = true,
                     .dependent_launch = true},
                    card, kFittedHalfRate, kFittedL2BytesPerCycle);
}

}  // namespace

void give_full_rate_sums(Machine& machine) {
  const double half = machine.rate_of(Multiplier::HalfSums);
  set_rate(machine, Multiplier::Tf32, half / 2);
  set_rate(machine, Multiplier::Half, half);
  set_rate(machine, Multiplier::Fp8, 2 * half);
}

std::span<const Target> known_cards() {
  // Never destroyed: a host may release a session from its own static destructors.
  static const auto* const kCards = new std::array{
      geforce(75, {"rtx2060", 30, 1.68, 336, 3}),
      geforce(86, {"rtx3060", 28, 1.78, 360, 3}),
      geforce(89, {"rtx4060-laptop", 24, 2.37, 256, 32}),
      geforce(89, {"rtx4070", 46, 2.48, 504, 36}),
      geforce(89, {"rtx4090", 128, 2.52, 1008, 72}),
      geforce(120, {"rtx5070", 48, 2.51, 672, 48}),
      geforce(120, {"rtx5090", 170, 2.41, 1792, 96}),
      datacenter({.sm = 80, .shared_bytes_per_block = 163 * kKiB}, {"a100", 108, 1.41, 1555, 40}, 1024, 3000),
      hopper({"h100", 132, 1.98, 3352, 50}),
      hopper({"h200", 132, 1.98, 4800, 60}),
  };
  return *kCards;
}

}  // namespace kiln
