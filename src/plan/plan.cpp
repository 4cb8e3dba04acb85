#include "plan/plan.hpp"

#include <algorithm>

#include "base/format.hpp"
#include "kernels/kernel_reports.hpp"
#include "kernels/tactic.hpp"

namespace kiln {
namespace {

void add_band(const Step& step, const Band& band, std::vector<OrderedLaunch>& order) {
  const std::span<const Launch> launches = step.launches;
  const Launch& whole = launches[step.slabs.launch];
  if (&band == &step.bands.front()) {
    for (const Launch& launch : launches.first(step.slabs.launch)) order.push_back({&step, launch});
  }
  if (band.blocks > 0) {
    OrderedLaunch& part = order.emplace_back(OrderedLaunch{&step, whole});
    part.share = static_cast<double>(band.blocks) / static_cast<double>(whole.grid[0].constant());
    part.launch.grid[0] = band.blocks;
    std::get<IntegerArgument>(part.launch.arguments[0]).value = band.first_block;
    if (step.slabs.lines > 0) std::get<IntegerArgument>(part.launch.arguments[1]).value = step.lag;
  }
  if (&band != &step.bands.back()) return;
  for (const Launch& launch : launches.subspan(step.slabs.launch + 1)) order.push_back({&step, launch});
}

}  // namespace

std::string Step::tactic_with_bands() const {
  return bands.empty() ? tactic : format("{} wavefront bands={}", tactic, bands.size());
}

double Step::growth(std::span<const int64_t> symbols) const {
  double factor = 1;
  for (const auto& [size, estimated] : free_factors) factor *= static_cast<double>(size.evaluate(symbols)) / estimated;
  return factor;
}

std::vector<Launch> Plan::place(const StepCode& code, const Step& step) {
  const auto add = [&](Buffer::Kind kind, const Dim& bytes) {
    buffers.push_back({kind, 0, bytes});
    return static_cast<BufferId>(buffers.size()) - 1;
  };
  std::vector<BufferId> ids;
  for (const auto& [buffer, type] : step.operands) ids.push_back(buffer);
  for (const auto& [buffer, type] : step.results) ids.push_back(buffer);
  for (const Buffer& own : std::span(code.buffers).subspan(ids.size())) {
    const bool is_reports = own.kind == Buffer::Kind::Reports;
    if (is_reports && reports < 0) reports = add(own.kind, int64_t{sizeof(KernelReports)});
    ids.push_back(is_reports ? reports : add(own.kind, own.bytes));
  }
  std::vector<Launch> launches = code.launches;
  for (Launch& launch : launches) replace_buffers(launch, ids);
  return launches;
}

int Plan::carve_out_for(const Resources& resources, const Machine& machine) const {
  if (carve_out_percent < 0 || resources.shared_bytes == 0 || resources.registers == 0) return carve_out_percent;
  const auto resident_blocks = [&](int percent) {
    Machine carved = machine;
    carved.shared_bytes = machine.shared_bytes * percent / 100;
    const int room = std::max(occupancy(resources.threads, resources.registers, resources.shared_bytes, carved), 1);
    return std::min<double>(room * machine.processors, resources.blocks);
  };
  return resident_blocks(carve_out_percent) < resident_blocks(100) ? 100 : carve_out_percent;
}

std::vector<OrderedLaunch> Stage::launches_in_order() const {
  std::vector<OrderedLaunch> order;
  std::vector<std::pair<const Step*, const Band*>> run;
  for (size_t number = 0; number < steps.size(); ++number) {
    const Step& step = steps[number];
    if (step.bands.empty()) {
      for (const Launch& launch : step.launches) order.push_back({&step, launch});
    }
    for (const Band& band : step.bands) run.emplace_back(&step, &band);
    if (number + 1 < steps.size() && steps[number + 1].takes_turns_with_previous) continue;
    std::ranges::stable_sort(run, {}, [](const auto& each) { return each.second->round; });
    for (const auto& [owner, band] : run) add_band(*owner, *band, order);
    run.clear();
  }
  return order;
}

}  // namespace kiln
