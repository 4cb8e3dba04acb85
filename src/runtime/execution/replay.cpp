#include "runtime/execution/replay.hpp"

#include <algorithm>

namespace kiln {

Replay::Replay(VariantPtr owner, ProgramPtr program)
    : variant(std::move(owner)), binding(std::move(program)), outputs(variant->graph.outputs.size()) {
  const Program& own = binding.program();
  const std::vector<Weight>& weights = variant->weights.list();
  if (std::ranges::any_of(weights, [](const Weight& weight) { return weight.on_host && !weight.looked_up; }))
    feed.emplace(own, weights);
  for (const BufferId id : own.weights) binding.set_address(id, weights[own.plan.buffers[id].number].address());
  stages.resize(own.plan.stages.size());
}

// The cost model has not seen the sizes of a generic plan, so each call is also taken to move all activations.
double Replay::most_microseconds(int stage, const Target& target) const {
  constexpr double kBusBytesPerMicrosecond = 10000;
  const Program::Section& section = binding.program().sections[stage];
  const double bytes = static_cast<double>(binding.scratch_bytes(stage)) * (section.end_call - section.first_call);
  double microseconds = 0;
  for (const Step& step : binding.program().plan.stages[stage].steps)
    microseconds += step.estimate.microseconds * step.growth(symbols);
  microseconds = std::max(microseconds, target.machine.dram_microseconds(bytes));
  for (const Upload& upload : feed ? feed->uploads() : std::span<const Upload>())
    microseconds += static_cast<double>(upload.bytes) / kBusBytesPerMicrosecond;
  return microseconds;
}

}  // namespace kiln
