#pragma once

#include <string>
#include <vector>

#include "kernels/launch.hpp"
#include "kernels/sweep.hpp"
#include "target/estimate.hpp"

namespace kiln {

struct StepCode;

// Some blocks of the launch that has a step's slabs.
struct Band {
  int round;
  int64_t first_block;
  int64_t blocks;
};

// The launches of one fused group.
struct Step {
  std::vector<Launch> launches;
  std::string origins;  // the ONNX nodes that it computes

  std::shared_ptr<const Problem> problem;  // null for a step that computes no node
  std::string tactic;
  int tactic_count = 1;  // that the tuner may try
  Resources resources;
  Estimate estimate;
  std::vector<std::pair<Dim, double>> free_factors;  // of a product's work, with the values that were estimated
  bool may_widen = false;                            // it has promoted sums, and a tactic without them
  std::vector<std::pair<BufferId, DType>> operands;  // in the problem's order
  std::vector<std::pair<BufferId, DType>> results;

  Slabs slabs;
  // If there are any, the code is for Launching::InBands. Steps that take turns launch their bands round by round.
  std::vector<Band> bands;
  int lag = 0;  // see Slabs
  bool takes_turns_with_previous = false;

  std::string tactic_with_bands() const;
  // How many times the estimated multiply-adds it has with these symbols.
  double growth(std::span<const int64_t> symbols) const;
};

struct OrderedLaunch {
  const Step* step;
  Launch launch;
  double share = 1;  // of the work that the launch would have without bands
};

// Copies `count` I64 elements to the host, as the values of consecutive symbols.
struct SymbolRead {
  BufferId buffer;
  int first_symbol;
  int count;
};

// Steps that run without the host. They, and the buffers that they use, depend only on symbols known before the stage.
struct Stage {
  std::vector<Step> steps;
  std::vector<SymbolRead> reads;  // after the steps

  std::vector<OrderedLaunch> launches_in_order() const;
};

// How to run a graph. Symbols, requirements, faults, guards and the outputs' shapes are the graph's.
// If the target has dependent launch, every kernel waits for its predecessor by itself, and may be launched early.
struct Plan {
  std::vector<Kernel> kernels;  // all different
  std::vector<Buffer> buffers;
  std::vector<Stage> stages;
  // The plan indexes with 32 bits, and is valid only while each of these is below 2^31.
  std::vector<Dim> narrow_sizes;
  // A kernel can start early on a processor only if it splits that one's memory as the kernel before it does. So all
  // get this share of the shared memory, but for those that would have room for fewer blocks. -1 leaves it to the
  // driver.
  int carve_out_percent = -1;
  BufferId reports = -1;  // once a step needs them

  // The launches of code for the step's problem, on the step's tensors and on new buffers for the rest.
  std::vector<Launch> place(const StepCode& code, const Step& step);
  int carve_out_for(const Resources& resources, const Machine& machine) const;
};

}  // namespace kiln
