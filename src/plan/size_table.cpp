#include "plan/size_table.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "kernels/frame/argument_table.hpp"
#include "ptx/listing.hpp"

namespace kiln {
namespace {

std::optional<Dim> changing_size(const Argument& argument) {
  std::optional<Dim> size;
  if (const auto* integer = std::get_if<IntegerArgument>(&argument)) size = integer->value;
  if (const auto* divisor = std::get_if<DivisorArgument>(&argument)) size = divisor->divisor;
  return size && size->is_constant() ? std::nullopt : size;
}

bool changes(const Launch& launch) {
  return !std::ranges::all_of(launch.grid, &Dim::is_constant) ||
         std::ranges::any_of(launch.arguments, [](const Argument& each) { return changing_size(each).has_value(); });
}

class TableMaker {
 public:
  TableMaker(Plan& plan, const Target& target, std::span<const int64_t> typical_symbols)
      : plan_(plan),
        target_(target),
        typical_symbols_(typical_symbols),
        table_(static_cast<BufferId>(plan.buffers.size())),
        sources_(std::exchange(plan.kernels, {})) {}

  void run() {
    std::vector<Step>& steps = plan_.stages[0].steps;
    for (Step& step : steps) {
      for (Launch& launch : step.launches) redirect(launch);
    }
    if (values_.empty()) return;
    plan_.buffers.push_back({Buffer::Kind::Scratch, 0, 8 * std::ssize(values_)});
    Step first{{}, "the table of sizes"};
    write_table(table_, values_, target_, [&](Kernel kernel, Launch launch) {
      kernel.carve_out_percent = plan_.carve_out_percent;
      launch.kernel = add_kernel(std::move(kernel));
      first.launches.push_back(std::move(launch));
    });
    steps.insert(steps.begin(), std::move(first));
  }

 private:
  int add_kernel(Kernel kernel) {
    kernel.listing.reset();
    const auto [known, is_new] = numbers_.try_emplace(kernel.key, static_cast<int>(plan_.kernels.size()));
    if (is_new) plan_.kernels.push_back(std::move(kernel));
    return known->second;
  }

  int slot_of(const Dim& size, bool is_divisor) {
    const auto [known, is_new] =
        slots_.try_emplace(size.fingerprint().then(is_divisor ? 1 : 0), static_cast<int>(values_.size()));
    if (is_new && is_divisor) values_.emplace_back(DivisorArgument{size});
    if (is_new && !is_divisor) values_.emplace_back(IntegerArgument{size, 8});
    return known->second;
  }

  void redirect(Launch& launch) {
    constexpr int64_t kLargestGrid = 65535;
    Kernel kernel = sources_[launch.kernel];
    if (changes(launch) && kernel.listing) {
      ptx::TableSlots slots;
      int number = 0;
      for (Argument& argument : std::exchange(launch.arguments, {})) {
        if (const std::optional<Dim> size = changing_size(argument)) {
          slots.parameters[number] = slot_of(*size, std::holds_alternative<DivisorArgument>(argument));
        } else {
          launch.arguments.push_back(std::move(argument));
        }
        ++number;
      }
      for (size_t axis = 0; axis < launch.grid.size(); ++axis) {
        Dim& blocks = launch.grid[axis];
        if (blocks.is_constant()) continue;
        slots.grid[axis] = slot_of(blocks, false);
        blocks = min(blocks, 1) * max(blocks, std::min(2 * blocks.evaluate(typical_symbols_), kLargestGrid));
      }
      launch.arguments.emplace_back(AddressArgument{table_});
      launch.reads.push_back(table_);
      kernel.ptx = kernel.listing->text(slots);
      kernel.key = key_of(kernel);
    }
    launch.kernel = add_kernel(std::move(kernel));
  }

  Plan& plan_;
  const Target& target_;
  std::span<const int64_t> typical_symbols_;
  BufferId table_;
  std::vector<Kernel> sources_;
  std::map<Fingerprint, int> numbers_;
  std::map<Fingerprint, int> slots_;
  std::vector<Argument> values_;
};

}  // namespace

bool gains_from_size_table(const Plan& plan) {
  constexpr int kFewestLaunches = 16;
  constexpr double kMicrosecondsToPatch = 5;
  if (plan.stages.size() != 1 || !plan.stages[0].reads.empty()) return false;
  double microseconds = 0;
  int64_t changing = 0;
  for (const Step& step : plan.stages[0].steps) {
    microseconds += step.estimate.microseconds;
    changing += std::ranges::count_if(step.launches, changes);
  }
  return changing >= kFewestLaunches && microseconds < kMicrosecondsToPatch * static_cast<double>(changing);
}

void add_size_table(Plan& plan, const Target& target, std::span<const int64_t> typical_symbols) {
  if (plan.stages.size() == 1) TableMaker(plan, target, typical_symbols).run();
}

}  // namespace kiln
