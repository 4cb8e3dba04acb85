#include "kernels/watchdog.hpp"

#include <algorithm>

#include "ptx/listing.hpp"
#include "target/estimate.hpp"

namespace kiln {
namespace {

// What one more block adds to a kernel that fills the GPU.
double block_microseconds(Resources resources, const Machine& machine) {
  constexpr double kBlocksPerProcessor = 1024;
  const double blocks = kBlocksPerProcessor * machine.processors;
  const double factor = blocks / std::max(resources.blocks, 1.0);
  resources.blocks = blocks;
  resources.weight_bytes *= factor;
  resources.activation_bytes *= factor;
  return estimate(resources, machine).microseconds / blocks;
}

Dim parts_of(const Launch& launch, const Problem& problem, double block_us) {
  constexpr double kMostWork = 0x1p50;
  const Dim depth = problem.depth().is_constant() ? Dim(1) : problem.depth();
  // The resources were counted at this depth, and a block's time grows at most in proportion.
  const int64_t typical = std::max<int64_t>((*problem.settings.typical)(depth), 1);
  const double work = kLongestLaunchMicroseconds / block_us * static_cast<double>(typical);
  return ceil_div(product(launch.grid) * max(depth, typical), static_cast<int64_t>(std::clamp(work, 1.0, kMostWork)));
}

}  // namespace

void take_place_from_arguments(Kernel& kernel, Launch& launch) {
  using Input = ptx::Listing::Input;
  ptx::Listing listing = *kernel.listing;
  listing.inputs.insert(listing.inputs.begin(), {Input::Kind::FirstBlock});
  launch.arguments.insert(launch.arguments.begin(), IntegerArgument{0, 4});
  if (const auto count = std::ranges::find(listing.inputs, "%nctaid.x", &Input::name); count != listing.inputs.end()) {
    *count = {Input::Kind::Parameter, count->value};
    std::rotate(count, count + 1, listing.inputs.end());
    launch.arguments.emplace_back(IntegerArgument{launch.grid[0], 4});
  }
  kernel.ptx = listing.text();
  kernel.key = key_of(kernel);
  kernel.listing = std::make_shared<const ptx::Listing>(std::move(listing));
}

// Blocks never wait for later ones, so they need not run together. The dense kernels, whose time depends on their
// data, ask for parts themselves. Clusters and blocks that stay are for GPUs without displays.
void split_long_launches(StepCode& code, const Problem& problem, const Resources& resources, const Machine& machine) {
  const bool is_regular =
      problem.group.kind != Group::Kind::Opaque && resources.persistent_tiles == 0 && resources.cluster_blocks == 1;
  for (Launch& launch : code.launches) {
    Kernel& kernel = code.kernels[launch.kernel];
    if (is_regular) launch.parts = parts_of(launch, problem, block_microseconds(resources, machine));
    if (!kernel.listing || launch.parts.range().max <= 1) launch.parts = 1;
    if (launch.parts != 1) take_place_from_arguments(kernel, launch);
  }
}

}  // namespace kiln
