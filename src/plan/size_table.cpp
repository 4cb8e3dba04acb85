#include "plan/size_table.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "ptx/memory.hpp"
#include "ptx/size_table.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr size_t kMostSlots = 500;  // a kernel's parameters have 4 KiB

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
    Step first{{fill()}, "the table of sizes"};
    if (target_.dependent_launch) first.launches.push_back(gate());
    steps.insert(steps.begin(), std::move(first));
  }

 private:
  int add_kernel(Kernel kernel) {
    if (!kernel.launcher) kernel.key = Fingerprint::of(kernel.ptx).then(kernel.shared_bytes);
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
    const bool has_maps = std::ranges::any_of(
        launch.arguments, [](const Argument& each) { return std::holds_alternative<TensorMapArgument>(each); });
    if (changes(launch) && !has_maps && !kernel.launcher && kernel.cluster_blocks == 1 &&
        values_.size() + launch.arguments.size() + launch.grid.size() <= kMostSlots) {
      ptx::TableSlots slots;
      for (int number = 0; number < std::ssize(launch.arguments); ++number) {
        Argument& argument = launch.arguments[number];
        const std::optional<Dim> size = changing_size(argument);
        if (!size) continue;
        slots.parameters[number] = slot_of(*size, std::holds_alternative<DivisorArgument>(argument));
        argument = IntegerArgument{0, 8};
      }
      for (size_t axis = 0; axis < launch.grid.size(); ++axis) {
        Dim& blocks = launch.grid[axis];
        if (blocks.is_constant()) continue;
        slots.grid[axis] = slot_of(blocks, false);
        blocks = min(blocks, 1) * max(blocks, std::min(2 * blocks.evaluate(typical_symbols_), kLargestGrid));
      }
      launch.arguments.emplace_back(AddressArgument{table_});
      launch.reads.push_back(table_);
      kernel.ptx = ptx::with_sizes_from_table(std::move(kernel.ptx), slots);
    }
    launch.kernel = add_kernel(std::move(kernel));
  }

  Launch finish(ptx::Builder& builder, const std::string& name) {
    const int carve_out = plan_.kernels.front().carve_out_percent;
    Launch launch{
        add_kernel({.name = name, .ptx = builder.finish({name, 1}), .threads = 1, .carve_out_percent = carve_out})};
    launch.arguments = {AddressArgument{table_}};
    launch.writes = {table_};
    return launch;
  }

  Launch fill() {
    ptx::Builder builder(target_);
    const ptx::Address table{ptx::Space::Global, builder.parameter(ptx::Type::U64)};
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    for (int slot = 0; slot < std::ssize(values_); ++slot)
      ptx::store(table + 8 * slot, DType::U64, builder.parameter(ptx::Type::U64));
    Launch launch = finish(builder, "write_sizes");
    launch.arguments.insert(launch.arguments.end(), values_.begin(), values_.end());
    return launch;
  }

  // Kernels read the table before they wait for their predecessors, so none may start until it is written.
  Launch gate() {
    ptx::Builder builder(target_);
    builder.parameter(ptx::Type::U64);
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    return finish(builder, "await_sizes");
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
  constexpr double kCyclesToPatch = 7000;
  if (plan.stages.size() != 1 || !plan.stages[0].reads.empty()) return false;
  double cycles = 0;
  int64_t changing = 0;
  for (const Step& step : plan.stages[0].steps) {
    cycles += step.cycles;
    changing += std::ranges::count_if(step.launches, changes);
  }
  return changing >= kFewestLaunches && cycles < kCyclesToPatch * static_cast<double>(changing);
}

void add_size_table(Plan& plan, const Target& target, std::span<const int64_t> typical_symbols) {
  if (plan.stages.size() == 1) TableMaker(plan, target, typical_symbols).run();
}

}  // namespace kiln
