#include "runtime/model/plan_maker.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "graph/identity.hpp"
#include "plan/size_table.hpp"
#include "runtime/tuning/trial.hpp"

namespace kiln {
namespace {

constexpr int kTriedLanes = 3;

Plan with_any_table(Plan plan, const Specialty& specialty, const Target& target) {
  if (specialty.has_size_table) add_size_table(plan, target, specialty.symbols);
  return plan;
}

}  // namespace

ProgramPtr PlanMaker::make_generic(const Graph& graph, const Facts& facts, const std::string& label, int threads) {
  return load(graph, planner_.compile(graph, facts, label), "generic", facts.wide_indices, default_lanes(), threads);
}

Tuning PlanMaker::make(const Order& order, Specialty& specialty) {
  const Graph& graph = order.graph;
  specialty.lanes = default_lanes();
  specialty.tactics.clear();
  const auto compile = [&](bool is_final) {
    return planner_.compile(graph, specialty.facts(graph), is_final ? order.label : "");
  };
  const auto publish = [&](const Plan& plan, const char* kind) {
    ProgramPtr program = load(graph, with_any_table(plan, specialty, planner_.target()), kind, specialty.wide_indices,
                              specialty.lanes, options_.planning_threads());
    order.publish(program);
    return program;
  };
  Plan plan = compile(!order.tunes);
  if (!fits_narrow_indices(find_checkpoints(graph, plan).front(), specialty.symbols)) {
    specialty.wide_indices = true;
    plan = compile(!order.tunes);
  }
  if (!specialty.has_size_table && specialty.free_count(graph) > 0 && gains_from_size_table(plan)) {
    specialty.has_size_table = true;
    plan = compile(!order.tunes);
  }
  if (!order.tunes || order.wants_untuned) publish(plan, "specialized");
  if (!order.tunes) return {};

  const ContextScope scope(kernels_.context());
  const RelaxedCaptureScope relaxed;
  Tuning tuning;
  try {
    const size_t stages = specialty.read_back_known ? plan.stages.size() : 1;
    tuning = tuner_.tune({order.weights, plan, specialty.symbols, stages, order.label, order.settled});
  } catch (const Error&) {
    if (!order.wants_untuned && order.settled.empty()) publish(plan, "specialized");
    throw;
  }
  specialty.tactics = tuning.tactics;
  if (!specialty.tactics.empty() || diagnostics_.dumps()) plan = compile(true);
  const ProgramPtr program = publish(plan, tuning.is_complete ? "tuned" : "specialized");
  if (ProgramPtr branched =
          tuning.is_complete ? with_branches_if_faster(order, program, std::move(plan), specialty) : nullptr) {
    specialty.lanes = kTriedLanes;
    order.publish(std::move(branched));
  }
  return tuning;
}

// Where the app leaves the choice to Kiln, a measurement makes it: branches overlap kernels, but cost more to join.
ProgramPtr PlanMaker::with_branches_if_faster(const Order& order, const ProgramPtr& in_line, Plan plan,
                                              const Specialty& specialty) {
  if (options_.max_aux_streams >= 0 || options_.app_aux_streams > 0 || !options_.cuda_graphs) return nullptr;
  if (!can_race(plan, order.weights)) return nullptr;
  // Branches make a graph dearer to patch.
  if (specialty.free_count(order.graph) > 0) return nullptr;
  ProgramPtr branched = load(order.graph, std::move(plan), "tuned", specialty.wide_indices, kTriedLanes, 1);
  const bool pays =
      branched->sections[0].lanes.count > 1 && tuner_.branches_pay(in_line, branched, order.weights, specialty.symbols);
  return pays ? branched : nullptr;
}

ProgramPtr PlanMaker::restore(const Graph& graph, const Specialty& specialty, const std::string& label, int threads,
                              const char* kind) {
  if (!kind) kind = options_.tune ? "tuned" : "specialized";
  Plan plan = with_any_table(planner_.compile(graph, specialty.facts(graph), label), specialty, planner_.target());
  const int lanes = options_.app_aux_streams == 0 ? specialty.lanes : default_lanes();
  return load(graph, std::move(plan), kind, specialty.wide_indices, lanes, threads);
}

ProgramPtr PlanMaker::load(const Graph& graph, Plan plan, const char* kind, bool wide_indices, int lanes, int threads) {
  diagnostics_.report.note_plan(kind, plan);
  std::vector<KernelPtr> kernels = kernels_.load(plan.kernels, threads);
  auto program = std::make_shared<Program>(std::move(plan), std::move(kernels), lanes);
  program->checkpoints = find_checkpoints(graph, program->plan);
  program->kind = kind;
  program->wide_indices = wide_indices;
  return program;
}

int PlanMaker::default_lanes() const {
  constexpr int kMostLanes = 16;
  const int aux = options_.app_aux_streams > 0 ? options_.app_aux_streams : options_.max_aux_streams;
  return 1 + std::clamp(aux, 0, kMostLanes - 1);
}

// A record only says which plans to make, so models that differ in their weights alone may share it.
Fingerprint PlanMaker::record_key(const Graph& graph) const {
  return planner_.key().then(structure_of(graph)).then(options_.max_aux_streams).then(options_.tuning_memory_bytes);
}

std::vector<Specialty> PlanMaker::recall(const Graph& graph) {
  return keeps_records() ? parse_specialties(cache_.load(record_key(graph)).value_or(""), graph)
                         : std::vector<Specialty>();
}

void PlanMaker::remember(const Graph& graph, std::span<const Specialty> specialties) {
  if (keeps_records() && !specialties.empty()) cache_.store(record_key(graph), to_text(specialties));
}

}  // namespace kiln
