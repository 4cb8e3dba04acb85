#include "runtime/execution/engine.hpp"

#include <random>

#include "base/error.hpp"
#include "base/stopwatch.hpp"
#include "runtime/diagnostics/trace.hpp"
#include "runtime/execution/flow.hpp"
#include "runtime/execution/prepared_runs.hpp"

namespace kiln {
namespace {

int64_t fresh_entropy() {
  std::random_device source;
  return static_cast<int64_t>(uint64_t{source()} << 32 | source());
}

EngineOptions with_session_parts(EngineOptions options) {
  if (!options.memory_budget) options.memory_budget = std::make_shared<MemoryBudget>(options.memory_budget_bytes);
  if (!options.stop_switch) options.stop_switch = std::make_shared<StopSwitch>();
  return options;
}

// What has been done since `earlier` was taken.
EngineStatistics compiled_since(const CompileCounters& counters, const EngineStatistics& earlier) {
  const auto milliseconds = [](int64_t microseconds) { return static_cast<double>(microseconds) / 1000; };
  return {.plans_compiled = counters.plans_compiled - earlier.plans_compiled,
          .kernels_compiled = counters.kernels_compiled - earlier.kernels_compiled,
          .kernel_cache_hits = counters.kernel_cache_hits - earlier.kernel_cache_hits,
          .problems_tuned = counters.problems_tuned - earlier.problems_tuned,
          .tuning_cache_hits = counters.tuning_cache_hits - earlier.tuning_cache_hits,
          .planning_ms = milliseconds(counters.planning_us) - earlier.planning_ms,
          .compiling_ms = milliseconds(counters.compiling_us) - earlier.compiling_ms,
          .tuning_ms = milliseconds(counters.tuning_us) - earlier.tuning_ms,
          .largest_shared_bytes = counters.largest_shared_bytes};
}

}  // namespace

struct Engine::State {
  State(const std::shared_ptr<GpuContext>& context, EngineOptions given)
      : options(with_session_parts(with_defaults(std::move(given), *context))),
        device(DeviceRuntime::of(context, options.memory_source)),
        trace(options.profile_file.empty() ? nullptr : Trace::open(options.profile_file)),
        profiling(trace != nullptr),
        seeds{options.deterministic ? 0 : fresh_entropy()},
        user{options.logger, options.as_given, options.memory_budget,
             [this] {
               if (executions) executions->require_movable_weights();
             },
             [this] {
               if (executions) executions->reset();
             }},
        activations(device->memory, options.memory_pool, options.logger) {
    activations.join(options.memory_budget);
    activations.last_resort = [this] { return model->evict_variants(); };
  }

  ~State() {
    if (!model) return;
    const RelaxedCaptureScope relaxed;
    {
      const auto pinned = model->pin_weights();
      executions.reset();
      model->detach(user);
    }
    model.reset();
    device->memory.trim();
  }

  void run(const RunRequest& request, CUstream stream) {
    const auto pinned = model->pin_weights_unless_cancelled();
    try {
      Variants* const graph = !model->regions() || is_capturing(stream) ? model->uncut() : nullptr;
      if (graph) return run_graph(*graph, *executions, stream, request);
    } catch (const NeedsRegions&) {
      model->switch_to_regions();
    }
    run_regions(*model, *executions, activations, seeds, options.max_loop_trips, stream, request);
  }

  void report(const std::vector<KernelEvent>& events) {
    if (trace && !trace->add_run(events))
      options.logger.log(Severity::Warning, "The profile {} could not be written.", options.profile_file);
    std::unique_lock lock(listener_mutex);
    const ProfileListener current = listener;
    lock.unlock();
    if (current) current(events);
  }

  const EngineOptions options;
  const std::shared_ptr<DeviceRuntime> device;
  const std::shared_ptr<Trace> trace;
  std::atomic<bool> profiling;
  RunSeeds seeds;
  const ModelUser user;
  Allocator activations;
  RunCounters counters;

  std::shared_ptr<CompiledModel> model;
  std::optional<ExecutionPool> executions;
  EngineStatistics compiled_before;
  double creation_ms = 0;

  std::mutex listener_mutex;
  ProfileListener listener;
};

Engine::Engine(const Model& model, std::shared_ptr<GpuContext> context, EngineOptions options,
               std::optional<Fingerprint> identity)
    : state_(std::make_unique<State>(context, std::move(options))) {
  const Stopwatch watch;
  State& self = *state_;
  const RelaxedCaptureScope relaxed;
  CompiledModel::Opened opened = CompiledModel::open(model, self.device, self.options, self.user, identity);
  self.model = std::move(opened.model);
  if (!opened.is_new) self.compiled_before = compiled_since(self.model->diagnostics().counters, {});
  {
    const auto pinned = self.model->pin_weights();
    self.executions.emplace(*self.model, self.options, self.activations, self.counters);
    if (!opened.is_new) self.activations.require_room_for(self.model->weight_bytes());
  }
  self.creation_ms = watch.milliseconds();
  const EngineStatistics made = statistics();
  self.options.logger.log(Severity::Info,
                          "Ready after {:.0f} ms: {} kernels compiled, {} from the cache, {} bytes of weights.",
                          made.creation_ms, made.kernels_compiled, made.kernel_cache_hits, made.weight_bytes);
}

Engine::~Engine() = default;

void Engine::run(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream,
                 const RunControl& control) {
  State& self = *state_;
  const StopScope stoppable(*self.options.stop_switch, control);
  const ContextScope scope(*self.device->context);
  const bool profiles = self.profiling.load(std::memory_order_relaxed);
  std::vector<KernelEvent> events;
  self.counters.runs.fetch_add(1, std::memory_order_relaxed);
  self.run({inputs, outputs, self.seeds.next(), &control, profiles ? &events : nullptr}, stream);
  self.device->context->flush(stream);
  if (profiles) self.report(events);
}

bool Engine::reads_on_host(int input) const {
  return !state_->model->regions() && state_->model->whole().reads_on_host(input);
}

bool Engine::may_have_faults() const { return state_->executions->may_have_faults(); }

std::optional<std::string> Engine::take_fault(CUstream stream) { return state_->executions->take_fault(stream); }

std::optional<std::string> Engine::take_any_fault() { return state_->executions->take_any_fault(); }

bool Engine::settled() const { return state_->model->wait_until_idle(0); }

bool Engine::wait_until_settled(int64_t timeout_ms) {
  if (!state_->model->wait_until_idle(timeout_ms)) return false;
  state_->model->tune_waiting_plans();
  return true;
}

void Engine::trim() {
  const ContextScope scope(*state_->device->context);
  state_->executions->release_unused(false);
}

void Engine::set_memory_budget(int64_t bytes) {
  MemoryBudget& budget = *state_->options.memory_budget;
  budget.limit = bytes;
  const ContextScope scope(*state_->device->context);
  if (budget.is_exceeded()) state_->executions->release_unused(true);
}

void Engine::set_weight_budget(const WeightBudget& budget) {
  const ContextScope scope(*state_->device->context);
  const RelaxedCaptureScope relaxed;
  state_->model->set_weight_budget(budget);
}

void Engine::check_weight_budget(const WeightBudget& budget) {
  const ContextScope scope(*state_->device->context);
  const RelaxedCaptureScope relaxed;
  state_->model->check_weight_budget(budget);
}

std::unique_ptr<PreparedRuns> Engine::make_prepared_runs() {
  State& self = *state_;
  const ContextScope scope(*self.device->context);
  const auto pinned = self.model->pin_weights();
  try {
    if (Variants* const graph = self.model->uncut())
      return std::make_unique<PreparedRuns>(*graph, *self.executions, self.seeds);
  } catch (const NeedsRegions&) {  // NOLINT(bugprone-empty-catch): refused below
  }
  fail(ErrorKind::Unsupported,
       "the model has loops or branches that the host drives, so its runs must wait for the GPU");
}

KernelLoader& Engine::kernels() const { return state_->model->kernels(); }

EngineStatistics Engine::statistics() const {
  const State& self = *state_;
  EngineStatistics result = compiled_since(self.model->diagnostics().counters, self.compiled_before);
  result.runs = self.counters.runs;
  result.graph_launches = self.counters.graph_launches;
  result.graphs_built = self.counters.graphs_built;
  result.nodes_patched = self.counters.nodes_patched;
  state_->executions->collect_redos();
  result.steps_redone = self.counters.steps_redone;
  result.creation_ms = self.creation_ms;
  result.weight_bytes = self.model->weight_bytes();
  result.streamed_weight_bytes = self.model->streamed_weight_bytes();
  result.scratch_bytes = self.activations.block_bytes();
  result.plan = self.counters.plan.load();
  result.settled = settled();
  return result;
}

void Engine::set_profile_listener(ProfileListener listener) {
  State& self = *state_;
  const std::lock_guard lock(self.listener_mutex);
  self.listener = std::move(listener);
  self.profiling = self.trace || self.listener;
}

}  // namespace kiln
