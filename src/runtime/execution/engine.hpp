#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/hash.hpp"
#include "cuda/context.hpp"
#include "model/model.hpp"
#include "runtime/diagnostics/statistics.hpp"
#include "runtime/options.hpp"
#include "runtime/run_arguments.hpp"

namespace kiln {

class KernelLoader;
class PreparedRuns;

// One session's use of a compiled model: its executions, their memory, and its counts. Every method may be called from
// many threads at once, with any context current, and reports failure by throwing. After an error it still works.
class Engine {
 public:
  // The model's initializers need to live only until this returns. For `identity`, see CompiledModel::open.
  Engine(const Model& model, std::shared_ptr<GpuContext> context, EngineOptions options,
         std::optional<Fingerprint> identity = std::nullopt);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Queues the work on `stream`, which belongs to the engine's context, and normally returns without waiting for it.
  // `inputs` are the model's, in order. Those on the device must be ready in stream order; those on the host are read
  // before this returns.
  void run(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream, const RunControl& control = {});

  // Whether the host needs this input's elements. Passing it in host memory then saves a wait for the GPU.
  bool reads_on_host(int input) const;

  // What a kernel of a finished run on `stream` reported, such as an index out of range: bad input, to be reported as
  // InvalidArgument. Call it after synchronising the stream. It gives each fault once, and calls the driver only if
  // there is one.
  std::optional<std::string> take_fault(CUstream stream);
  // The same for a run on any stream, which may be gone by now.
  std::optional<std::string> take_any_fault();
  bool may_have_faults() const;  // false until a run has had kernels that can report one

  // Whether no compiling or tuning is under way or waiting.
  bool settled() const;
  // Waits for that, without limit if the time is negative. It then does any tuning that has been put off.
  bool wait_until_settled(int64_t timeout_ms = -1);

  // Gives back the activations of every execution that is not running.
  void trim();
  void set_memory_budget(int64_t bytes);  // for all engines of the session
  // Moves the weights, for all engines that share the compiled model.
  void set_weight_budget(const WeightBudget& budget);
  void check_weight_budget(const WeightBudget& budget);  // throws if that would refuse it, and changes nothing

  std::unique_ptr<PreparedRuns> make_prepared_runs();
  // For kernels that work beside its runs, with the same target and cache.
  KernelLoader& kernels() const;

  EngineStatistics statistics() const;

  // While a listener is set, runs are profiled as with `profile_file`, and it is called at the end of each, under no
  // lock.
  using ProfileListener = std::function<void(const std::vector<KernelEvent>&)>;
  void set_profile_listener(ProfileListener listener);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kiln
