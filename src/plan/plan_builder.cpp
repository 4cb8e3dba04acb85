#include "plan/plan_builder.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/error.hpp"
#include "base/parallel.hpp"
#include "graph/access.hpp"
#include "passes/editing.hpp"
#include "plan/depth_first.hpp"

namespace kiln {
namespace {

class PlanBuilder {
 public:
  PlanBuilder(const Graph& graph, const KernelSettings& settings, Rankings& rankings, const CompileOptions& options,
              const Facts& facts)
      : graph_(graph),
        target_(rankings.target()),
        settings_(settings),
        rankings_(rankings),
        options_(options),
        facts_(facts),
        buffers_(graph.values.size(), -1) {
    plan_.stages.emplace_back();
    for (size_t number = 0; number < graph.outputs.size(); ++number) {
      const ValueId output = graph.outputs[number];
      if (graph[output].kind == ValueKind::Computed)
        buffers_[output] = add_buffer(Buffer::Kind::Output, static_cast<int>(number), bytes_of(output));
    }
  }

  Plan build(const std::vector<Group>& groups) {
    allow_updates_in_place();
    for (const Group& group : groups) {
      const Node& anchor = graph_.nodes[group.anchors[0]];
      if (const auto* read = std::get_if<ReadBack>(&anchor.primitive)) {
        const auto count = static_cast<int>(product(graph_[anchor.inputs[0]].shape).constant());
        plan_.stages.back().reads.push_back({buffer_of(anchor.inputs[0]), read->first_symbol, count});
      } else if (!is_empty(group) && !make_alias(group)) {
        if (!plan_.stages.back().reads.empty()) plan_.stages.emplace_back();
        add_step(group);
      }
    }
    solve_problems();
    if (options_.fuse) run_depth_first(plan_, target_.machine, options_);
    give_launches();
    keep_launched_kernels();
    choose_carve_out();
    return std::move(plan_);
  }

 private:
  // A problem's tactic and code, for all the layers that have it. Its launches name the plan's kernels.
  struct Solution {
    std::shared_ptr<const Problem> problem;
    std::string origins;  // of the first
    const RankedTactic* tactic = nullptr;
    int tactic_count = 0;
    bool may_widen = false;
    StepCode code;
    std::optional<StepCode> code_for_bands;
  };

  BufferId buffer_of(ValueId id) {
    const Value& value = graph_[id];
    if (value.within >= 0) return buffer_of(value.within);
    if (buffers_[id] < 0) {
      KILN_ASSERT(value.kind != ValueKind::Constant);
      const Buffer::Kind kind = value.kind == ValueKind::Input    ? Buffer::Kind::Input
                                : value.kind == ValueKind::Weight ? Buffer::Kind::Weight
                                                                  : Buffer::Kind::Scratch;
      buffers_[id] = add_buffer(kind, kind == Buffer::Kind::Scratch ? 0 : value.number, bytes_of(id));
    }
    return buffers_[id];
  }

  int add_kernel(Kernel kernel) {
    const auto [known, is_new] = kernel_numbers_.try_emplace(kernel.key, static_cast<int>(plan_.kernels.size()));
    if (is_new) plan_.kernels.push_back(std::move(kernel));
    return known->second;
  }

  // Bands leave some kernels without a launch.
  void keep_launched_kernels() {
    std::vector<Kernel> all = std::exchange(plan_.kernels, {});
    std::vector<int> numbers(all.size(), -1);
    for (Stage& stage : plan_.stages) {
      for (Step& step : stage.steps) {
        for (Launch& launch : step.launches) {
          if (numbers[launch.kernel] < 0) {
            numbers[launch.kernel] = static_cast<int>(plan_.kernels.size());
            plan_.kernels.push_back(std::move(all[launch.kernel]));
          }
          launch.kernel = numbers[launch.kernel];
        }
      }
    }
    for (const Kernel& kernel : plan_.kernels) {
      if (options_.dump) options_.dump(format("{}_{}.ptx", kernel.name, kernel.key.hex().substr(0, 8)), kernel.ptx);
    }
  }

  Dim bytes_of(ValueId id) const { return bytes_for(graph_[id].type, span_of(graph_[id])); }

  BufferId add_buffer(Buffer::Kind kind, int number, const Dim& bytes) {
    plan_.buffers.push_back({kind, number, bytes});
    return static_cast<BufferId>(plan_.buffers.size()) - 1;
  }

  // A state that nothing else reads may be updated where it is.
  void allow_updates_in_place() {
    const std::vector<std::vector<int>> readers = find_readers(graph_);
    for (const Node& node : graph_.nodes) {
      if (!carries_state(node.primitive) || std::ranges::count(node.inputs, node.inputs[0]) > 1) continue;
      for (size_t number = 0; number < node.inputs.size(); ++number) {
        const ValueId past = node.inputs[number];
        const BufferId present = buffers_[node.outputs[1 + number]];
        if (present >= 0 && graph_[past].kind == ValueKind::Input && readers[past].size() == 1)
          plan_.buffers[present].updated_input = graph_[past].number;
      }
    }
  }

  void choose_carve_out() {
    const auto wish =
        std::ranges::find_if(plan_.kernels, [](const Kernel& each) { return each.carve_out_percent >= 0; });
    if (target_.dependent_launch) plan_.carve_out_percent = wish == plan_.kernels.end() ? 100 : wish->carve_out_percent;
    for (Kernel& kernel : plan_.kernels) kernel.carve_out_percent = plan_.carve_out_percent;
    for (const Stage& stage : plan_.stages) {
      for (const Step& step : stage.steps) {
        if (plan_.carve_out_for(step.resources, target_.machine) == plan_.carve_out_percent) continue;
        // The resources describe only its main launch.
        for (const Launch& launch : step.launches) {
          Kernel& kernel = plan_.kernels[launch.kernel];
          if (kernel.shared_bytes == step.resources.shared_bytes) kernel.carve_out_percent = 100;
        }
      }
    }
  }

  void require_narrow(const Dim& size) {
    if (narrow_sizes_.insert(size.fingerprint()).second) plan_.narrow_sizes.push_back(size);
  }

  bool is_empty(const Group& group) const {
    return group.kind != Group::Kind::Opaque && std::ranges::all_of(values_written_by(graph_, group), [&](ValueId id) {
             return product(graph_[id].shape) == 0;
           });
  }

  // A copy that would move nothing, such as a reshape before a sort, shares its source's buffer.
  bool make_alias(const Group& group) {
    if (group.kind != Group::Kind::Pointwise || group.stores.size() != 1) return false;
    const Store& store = group.stores[0];
    if (group.extents[0] != product(graph_[store.value].shape)) return false;
    if (buffers_[store.value] >= 0 || !is_view(store.body) || store.body.storage_type() != graph_[store.value].type ||
        graph_[store.body.id()].start_bytes > 0 ||
        offset_of(graph_, store.body) != offset_of(graph_, store.value, store.position)) {
      return false;
    }
    buffers_[store.value] = buffer_of(store.body.id());
    return true;
  }

  const RankedTactic& choose(const Ranking& ranking, const Problem& problem) const {
    const std::vector<RankedTactic>& tactics = ranking.tactics;
    if (const auto tuned = facts_.tactics.find(problem.identity); tuned != facts_.tactics.end()) {
      if (const auto named = std::ranges::find(tactics, tuned->second, &RankedTactic::name); named != tactics.end())
        return *named;
    }
    return tactics[std::min<size_t>(facts_.tactic_rank, tactics.size() - 1)];
  }

  void choose_tactic(Solution& solution) {
    const Problem& problem = *solution.problem;
    const Ranking& ranking = rankings_.of(problem);
    if (ranking.tactics.empty())
      fail(ErrorKind::Unsupported, "no kernel for {} fits in {} bytes of shared memory", solution.origins,
           target_.shared_bytes_per_block);
    const auto is_promoted = [](const RankedTactic& each) { return has_promoted_sums(each.tactic.config); };
    const auto wide = std::ranges::find_if_not(ranking.tactics, is_promoted);
    const RankedTactic& best = choose(ranking, problem);
    const bool may_widen = is_promoted(best) && wide != ranking.tactics.end();
    const bool widens = may_widen && options_.needs_wide_sums && options_.needs_wide_sums(problem.identity);
    solution.tactic = widens ? &*wide : &best;
    solution.tactic_count = problem.can_be_timed() ? static_cast<int>(ranking.tactics.size()) : 1;
    solution.may_widen = may_widen && !widens;
  }

  void add_kernels_of(StepCode& code) {
    for (Launch& launch : code.launches) {
      launch.kernel = add_kernel(std::move(code.kernels[launch.kernel]));
      for (const Dim& size : std::exchange(launch.narrow_sizes, {})) require_narrow(size);
    }
  }

  // Only the threads' work is in no fixed order, so the plan does not depend on them.
  void solve_problems() {
    std::vector<const Problem*> problems;
    for (const Solution* solution : in_order_) problems.push_back(solution->problem.get());
    rankings_.rank_together(problems, options_.threads);
    for (Solution* solution : in_order_) choose_tactic(*solution);
    parallel_for(in_order_.size(), options_.threads, [&](size_t number) {
      in_order_[number]->code = generate(*problems[number], in_order_[number]->tactic->tactic, target_);
    });
    for (Solution* solution : in_order_) {
      for (const Dim& size : solution->problem->narrow_sizes()) require_narrow(size);
      add_kernels_of(solution->code);
    }
    for (Stage& stage : plan_.stages) {
      for (Step& step : stage.steps) describe(step, solutions_.at(step.problem->identity));
    }
  }

  static void describe(Step& step, const Solution& solution) {
    step.launches = solution.code.launches;
    step.slabs = solution.code.slabs;
    step.tactic = solution.tactic->name;
    step.tactic_count = solution.tactic_count;
    step.resources = solution.tactic->tactic.resources;
    step.estimate = solution.tactic->estimate;
    step.may_widen = solution.may_widen;
    const Problem& problem = *solution.problem;
    if (problem.group.kind != Group::Kind::Tiles) return;
    const bool is_scan = std::holds_alternative<LinearAttention>(problem.graph.nodes[0].primitive);
    for (const Dim& size : concatenate(problem.group.extents, Shape{is_scan ? Dim(1) : problem.depth()})) {
      if (!size.is_constant())
        step.free_factors.emplace_back(size, std::max<int64_t>((*problem.settings.typical)(size), 1));
    }
  }

  std::string origins_of(const Group& group) const {
    std::vector<std::string> origins;
    for (const int node : group.nodes) {
      if (origins.empty() || origins.back() != graph_.nodes[node].origin) origins.push_back(graph_.nodes[node].origin);
    }
    return join(origins);
  }

  void add_step(const Group& group) {
    const auto [problem, tensors] = pose(graph_, group, settings_);
    const std::string origins = origins_of(group);
    const auto [solution, is_new] = solutions_.try_emplace(problem->identity, Solution{problem, origins});
    if (is_new) in_order_.push_back(&solution->second);
    Step step{.origins = origins, .problem = solution->second.problem};
    for (const ValueId id : tensors) {
      (std::ssize(step.operands) < problem->operand_count ? step.operands : step.results)
          .emplace_back(buffer_of(id), graph_[id].type);
    }
    plan_.stages.back().steps.push_back(std::move(step));
  }

  // Until now, a step's launches are its solution's, and name its problem's tensors.
  void give_launches() {
    for (Stage& stage : plan_.stages) {
      for (Step& step : stage.steps) {
        Solution& solution = solutions_.at(step.problem->identity);
        if (!step.bands.empty() && !solution.code_for_bands) {
          solution.code_for_bands = generate(*solution.problem, solution.tactic->tactic, target_, Launching::InBands);
          add_kernels_of(*solution.code_for_bands);
        }
        step.launches = plan_.place(step.bands.empty() ? solution.code : *solution.code_for_bands, step);
      }
    }
  }

  const Graph& graph_;
  const Target& target_;
  const KernelSettings& settings_;
  Rankings& rankings_;
  const CompileOptions& options_;
  const Facts& facts_;
  Plan plan_;
  std::vector<BufferId> buffers_;  // by value
  std::unordered_map<Fingerprint, int, Fingerprint::Hasher> kernel_numbers_;
  std::unordered_map<Fingerprint, Solution, Fingerprint::Hasher> solutions_;
  std::vector<Solution*> in_order_;  // of their first steps
  std::set<Fingerprint> narrow_sizes_;
};

}  // namespace

Plan build_plan(const Graph& graph, const std::vector<Group>& groups, const KernelSettings& settings,
                Rankings& rankings, const CompileOptions& options, const Facts& facts) {
  return PlanBuilder(graph, settings, rankings, options, facts).build(groups);
}

}  // namespace kiln
