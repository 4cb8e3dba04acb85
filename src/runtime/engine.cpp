#include "runtime/engine.hpp"

#include "base/stopwatch.hpp"
#include "runtime/run.hpp"
#include "runtime/services.hpp"
#include "runtime/trace.hpp"

namespace kiln {

class Engine::Implementation {
 public:
  Implementation(const Model& model, const std::shared_ptr<GpuContext>& context, EngineOptions options,
                 std::optional<Prepared> first)
      : services(context, std::move(options)),
        trace(services.options.profile_file.empty() ? nullptr : Trace::open(services.options.profile_file)),
        profiling(trace != nullptr),
        executions(services),
        variants(model, services, std::move(first)) {}

  ~Implementation() {
    services.background.stop();
    executions.clear();
  }

  void run_profiled(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream) {
    std::vector<KernelEvent> events;
    Run(services, variants, executions, inputs, outputs, stream, &events).execute();
    if (trace && !trace->add_run(events)) {
      services.logger().log(Severity::Warning, "The profile {} could not be written.", services.options.profile_file);
    }
    const std::lock_guard lock(listener_mutex);
    if (listener) listener(events);
  }

  Services services;
  std::shared_ptr<Trace> trace;
  std::atomic<bool> profiling;
  ExecutionPool executions;
  Variants variants;
  double creation_ms = 0;
  std::mutex listener_mutex;
  ProfileListener listener;
};

Engine::Engine(const Model& model, std::shared_ptr<GpuContext> context, EngineOptions options) {
  const Stopwatch watch;
  std::optional<Prepared> first = context->is_ready() ? std::nullopt : prepare_ahead(model, context->device(), options);
  const ContextScope scope(*context);
  const RelaxedCaptureScope relaxed;
  implementation_ = std::make_unique<Implementation>(model, context, std::move(options), std::move(first));
  implementation_->creation_ms = watch.milliseconds();
  const EngineStatistics made = statistics();
  implementation_->services.logger().log(
      Severity::Info, "Ready after {:.0f} ms: {} kernels compiled, {} from the cache, {} bytes of weights.",
      made.creation_ms, made.kernels_compiled, made.kernel_cache_hits, made.weight_bytes);
}

Engine::~Engine() {
  const RelaxedCaptureScope relaxed;
  implementation_.reset();
}

void Engine::run(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream) {
  Implementation& self = *implementation_;
  const ContextScope scope(self.services.context());
  if (self.profiling.load(std::memory_order_relaxed)) return self.run_profiled(inputs, outputs, stream);
  Run(self.services, self.variants, self.executions, inputs, outputs, stream, nullptr).execute();
}

bool Engine::reads_on_host(int input) const { return implementation_->variants.reads_on_host(input); }

std::optional<std::string> Engine::take_fault(CUstream stream) {
  return implementation_->executions.take_fault(stream);
}

bool Engine::settled() const { return implementation_->services.background.wait_until_idle(0); }

bool Engine::wait_until_settled(int64_t timeout_ms) {
  if (!implementation_->services.background.wait_until_idle(timeout_ms)) return false;
  const ContextScope scope(implementation_->services.context());
  implementation_->variants.tune_waiting_plans();
  return true;
}

void Engine::trim() {
  const ContextScope scope(implementation_->services.context());
  implementation_->executions.release_unused(false);
}

void Engine::set_memory_budget(int64_t bytes) {
  const ContextScope scope(implementation_->services.context());
  Allocator& allocator = implementation_->services.allocator;
  allocator.set_budget(bytes);
  if (allocator.over_budget()) implementation_->executions.release_unused(true);
}

EngineStatistics Engine::statistics() const {
  const Services& services = implementation_->services;
  const Counters& counters = services.counters;
  const auto milliseconds = [](int64_t microseconds) { return static_cast<double>(microseconds) / 1000; };
  return {.runs = counters.runs,
          .graph_launches = counters.graph_launches,
          .graphs_built = counters.graphs_built,
          .nodes_patched = counters.nodes_patched,
          .plans_compiled = counters.plans_compiled,
          .kernels_compiled = counters.kernels_compiled,
          .kernel_cache_hits = counters.kernel_cache_hits,
          .problems_tuned = counters.problems_tuned,
          .tuning_cache_hits = counters.tuning_cache_hits,
          .creation_ms = implementation_->creation_ms,
          .planning_ms = milliseconds(counters.planning_us),
          .compiling_ms = milliseconds(counters.compiling_us),
          .tuning_ms = milliseconds(counters.tuning_us),
          .weight_bytes = services.allocator.weight_bytes(),
          .scratch_bytes = services.allocator.block_bytes(),
          .plan = counters.plan.load(),
          .settled = settled()};
}

void Engine::set_profile_listener(ProfileListener listener) {
  Implementation& self = *implementation_;
  const std::lock_guard lock(self.listener_mutex);
  self.listener = std::move(listener);
  self.profiling = self.trace || self.listener;
}

}  // namespace kiln
