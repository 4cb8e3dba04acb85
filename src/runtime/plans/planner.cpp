#include "runtime/plans/planner.hpp"

#include <algorithm>

#include "base/cancellation.hpp"
#include "base/stopwatch.hpp"
#include "runtime/cache/build_id.hpp"

namespace kiln {

CompileOptions compile_options_of(const ModelOptions& options) {
  return {.precision = options.precision,
          .fuse = options.fuse,
          .tactics = {options.tactic_filter, options.disabled_tactics, options.max_workspace_bytes},
          .threads = std::max(options.compile_threads, 1)};
}

// Any other build of Kiln may generate other code for a tactic of the same name. The driver's version is left out, so
// that results which an app ships outlast its users' updates.
Planner::Planner(const ModelOptions& options, const Device& device, Target target, Diagnostics& diagnostics)
    : options_(options),
      diagnostics_(diagnostics),
      target_(std::move(target)),
      key_(Fingerprint::of(format("{} {} {} {} {} {} {} {} {} {}", options.tactic_filter,
                                  join(options.disabled_tactics), build_id(), driver().simulated, device.name,
                                  target_.description(), static_cast<int>(options.precision), options.fuse,
                                  options.max_workspace_bytes, options.tune ? options.tuning_candidates : 0))) {}

CompileOptions Planner::compile_options(const std::string& label) const {
  CompileOptions result = compile_options_of(options_);
  result.needs_wide_sums = [this](const Fingerprint& problem) {
    return is_wide_[KernelReports::slot_of(problem)].load();
  };
  if (!label.empty() && diagnostics_.dumps()) {
    result.dump = [this, label](std::string_view name, std::string_view text) {
      diagnostics_.dump(format("{}.{}", label, name), text);
    };
  }
  return result;
}

// With deterministic results, those of a run must not depend on the runs before it.
void Planner::widen(size_t slot) {
  if (!options_.deterministic && !is_wide_[slot].exchange(true)) ++widenings_;
}

bool Planner::would_widen(const Plan& plan) const {
  return widenings_ > 0 && std::ranges::any_of(plan.stages, [&](const Stage& stage) {
           return std::ranges::any_of(stage.steps, [&](const Step& step) {
             return step.may_widen && is_wide_[KernelReports::slot_of(step.problem->identity)];
           });
         });
}

Plan Planner::compile(const Graph& graph, const Facts& facts, const std::string& label) const {
  throw_if_cancelled();
  const Stopwatch watch;
  Plan plan = kiln::compile(graph, target_, compile_options(label), facts);
  ++diagnostics_.counters.plans_compiled;
  diagnostics_.counters.planning_us += watch.microseconds();
  return plan;
}

}  // namespace kiln
