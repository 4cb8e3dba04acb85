// A processor works through its blocks in waves. A wave takes what its blocks need of the processor's pipes, or what
// one block takes by itself with all its waits, whichever is longer. L2 and DRAM bound the whole kernel.
#include "target/estimate.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace kiln {
namespace {

constexpr int kSchedulers = 4;  // of a processor; each has a quarter of its pipes and registers
constexpr int kRegisterGranule = 8;

double blend(double exponent, std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, exponent);
  return std::pow(sum, 1 / exponent);
}

bool is_asynchronous(Multiplier multiplier) {
  return multiplier == Multiplier::WarpgroupHalf || multiplier == Multiplier::WarpgroupByte;
}

// The cycles for which some work keeps each pipe of a processor busy.
struct Pipes {
  Pipes(const Work& work, const Resources& resources, const Machine& machine)
      : tensor(work.multiply_adds * std::lerp(1 / machine.rate_of(resources.multiplier),
                                              1 / machine.rate_of(Multiplier::HalfSums), resources.half_sum_share)),
        instructions(
            std::max(work.instructions / machine.instructions, work.special_functions / machine.special_functions)),
        local(work.local_bytes / machine.local_bytes),
        global(std::max(work.global_bytes / machine.global_bytes, work.global_lines / machine.global_lines)),
        busy(blend(is_asynchronous(resources.multiplier) ? machine.overlap.asynchronous_pipes : machine.overlap.pipes,
                   {tensor, instructions, local, global})) {}

  double tensor;
  double instructions;
  double local;
  double global;
  double busy;
};

// A cluster needs its processors in one of the GPU's groups, so the larger ones leave some over.
double usable_processors(const Resources& resources, const Machine& machine) {
  return machine.processors * (resources.cluster_blocks > 2 ? machine.cluster_share : 1);
}

class Estimator {
 public:
  Estimator(const Resources& resources, const Machine& machine, std::optional<double> missed_bytes)
      : resources_(resources),
        machine_(machine),
        latency_(machine.latency),
        resident_(std::max(occupancy(resources.threads, resources.registers, resources.shared_bytes, machine), 1) *
                  std::max(resources.persistent_tiles, 1)),
        own_blocks_(std::ceil(resources.blocks / usable_processors(resources, machine))),
        once_(resources.once, resources, machine),
        turn_(resources.turn, resources, machine),
        l2_bytes_(resources.blocks * resources.block_work().global_bytes),
        missed_activation_bytes_(missed_bytes.value_or(
            resources.activation_bytes * miss_rate(resources.weight_bytes + resources.activation_bytes))) {}

  Estimate run() const {
    const double busy = once_.busy + resources_.turns * turn_.busy;
    const double processor = processor_cycles(busy);
    const double l2 = l2_bytes_ / machine_.l2_bytes_per_cycle;
    const double dram = (resources_.weight_bytes + missed_bytes()) * machine_.clock_ghz /
                        (machine_.dram_efficiency * machine_.dram_gigabytes_per_second);
    const double launch = resources_.launches * latency_.launch +
                          (2 * resources_.shared_bytes > machine_.shared_bytes ? latency_.crowding : 0);

    const auto total = [&](double Pipes::* pipe) {
      return own_blocks_ * (once_.*pipe + resources_.turns * turn_.*pipe);
    };
    const std::array<std::pair<double, Limit>, 8> limits{{
        {launch, Limit::Launch},
        {processor - own_blocks_ * busy, Limit::Latency},
        {total(&Pipes::tensor), resources_.multiplier == Multiplier::Fma ? Limit::Instructions : Limit::Tensor},
        {total(&Pipes::instructions), Limit::Instructions},
        {total(&Pipes::local), Limit::SharedMemory},
        {total(&Pipes::global), Limit::L2},
        {l2, Limit::L2},
        {dram, Limit::Dram},
    }};
    return {machine_.microseconds(launch + blend(machine_.overlap.memory, {processor, l2, dram})),
            std::ranges::max(limits).second, resources_.weight_bytes + missed_bytes()};
  }

 private:
  // `busy` is how long one block needs the pipes.
  double processor_cycles(double busy) const {
    const double first_trip = trip(resources_.weight_bytes);
    const bool is_prefetched = resources_.prefetches_weights && miss_rate(resources_.weight_bytes) == 0;
    const double later_trip = is_prefetched ? trip(0) : first_trip;
    // A block that stays asks for a tile's first data during the tile before.
    const double hidden_trips = resources_.persistent_tiles > 0 ? 1 : 0;
    // Outside a pipelined loop all warps are in one phase, so those of a scheduler hide nothing from each other.
    const double alone = duration_of(resources_.once, once_, std::min(resources_.warps(), kSchedulers),
                                     (resources_.once.trips - hidden_trips) * first_trip) +
                         resources_.turns * duration_of(resources_.turn, turn_, resources_.warps(),
                                                        resources_.turn.trips * later_trip / resources_.turns_ahead);
    const double overlap = machine_.overlap.blocks;
    const auto wave = [&](double blocks) {
      return blocks == 0 ? 0 : blend(overlap, {alone, busy * std::pow(std::pow(blocks, overlap) - 1, 1 / overlap)});
    };
    const double waves = std::floor(own_blocks_ / resident_);
    const double work = waves * wave(resident_) + wave(own_blocks_ - waves * resident_);
    return hidden_trips > 0 ? work + first_trip : blend(overlap, {work, own_blocks_ * latency_.block});
  }

  // The share of some bytes that has left L2 by the time they are read.
  double miss_rate(double bytes) const {
    return std::max(1 - machine_.usable_l2 * machine_.l2_bytes / std::max(bytes, 1.0), 0.0);
  }

  // What DRAM moves besides reading the weights once.
  double missed_bytes() const {
    const double passes = std::min(resources_.passes, std::ceil(own_blocks_ / resident_));
    return missed_activation_bytes_ +
           resources_.reused_bytes * std::max(passes - 1, 0.0) * miss_rate(resources_.reused_bytes);
  }

  double trip(double cold_weight_bytes) const {
    const double cold_share = std::min((cold_weight_bytes + missed_bytes()) / std::max(l2_bytes_, 1.0), 1.0);
    return std::lerp(latency_.l2, latency_.dram, cold_share) + (resources_.uses_tensor_copies ? latency_.tensor_copy
                                                                : resources_.turns > 0        ? latency_.copy
                                                                                              : 0);
  }

  // Of a block that has the processor to itself.
  double duration_of(const Work& work, const Pipes& pipes, int parallel_warps, double trips) const {
    const double warp = work.instructions / parallel_warps * latency_.instruction +
                        pipes.tensor * std::max(1.0, static_cast<double>(kSchedulers) / resources_.warps());
    return blend(machine_.overlap.waits, {std::max(pipes.busy, warp), trips}) + work.barriers * latency_.barrier +
           work.shuffles * latency_.shuffle + work.fences * latency_.fence +
           work.cluster_barriers * latency_.cluster_barrier;
  }

  const Resources& resources_;
  const Machine& machine_;
  const Machine::Latencies& latency_;
  double resident_;    // blocks, or tiles of blocks that stay
  double own_blocks_;  // of the busiest processor
  Pipes once_;
  Pipes turn_;
  double l2_bytes_;
  double missed_activation_bytes_;
};

}  // namespace

std::string_view name_of(Limit limit) {
  constexpr std::array<std::string_view, 7> kNames{"launch",        "latency", "tensor cores", "instructions",
                                                   "shared memory", "L2",      "DRAM"};
  return kNames[static_cast<size_t>(limit)];
}

Estimate estimate(const Resources& resources, const Machine& machine, std::optional<double> missed_bytes) {
  return Estimator(resources, machine, missed_bytes).run();
}

int occupancy(int threads, int registers, int shared_bytes, const Machine& machine) {
  const int warps = (threads + 31) / 32;
  const int warp_registers = 32 * ((registers + kRegisterGranule - 1) / kRegisterGranule * kRegisterGranule);
  const int by_registers = machine.registers / kSchedulers / warp_registers * kSchedulers / warps;
  const int by_memory = machine.shared_bytes / std::max(shared_bytes + machine.reserved_shared_bytes, 1);
  return std::min({machine.blocks, machine.warps / warps, by_registers, by_memory});
}

}  // namespace kiln
