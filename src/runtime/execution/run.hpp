#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "runtime/execution/binder.hpp"
#include "runtime/execution/execution_pool.hpp"

namespace kiln {

// Gives each of an engine's runs of a graph its own seed.
struct RunSeeds {
  RunSeed next() { return {count.fetch_add(1, std::memory_order_relaxed), entropy}; }

  const int64_t entropy;  // for random operators without a seed
  std::atomic<int64_t> count = 0;
};

struct RunRequest {
  std::span<const RunInput> inputs;
  OutputAllocator& outputs;
  RunSeed seed;
  const RunControl* control = nullptr;          // only an ordinary execution needs one
  std::vector<KernelEvent>* profile = nullptr;  // gets the kernels' times
};

// Runs a graph on an execution that it leases for the time of the call. The model's context must be current.
void run_graph(Variants& graph, ExecutionPool& pool, CUstream stream, const RunRequest& request);

// One run of a graph, whose inputs have been checked: it finds the variant and the replay, and walks through the
// stages.
class Run {
 public:
  Run(Execution& execution, ExecutionPool& pool, const RunRequest& request);

  void execute();
  bool has_queued_work() const { return queued_; }

  // The parts of a run, for a caller that submits the commands itself. None waits for the GPU.
  // These two leave the run's key and symbols in the execution. Only the first may compile.
  VariantPtr find_variant();
  bool suits(Variant& variant);
  void bind(Replay& replay);  // of a program with one stage
  void finish();

 private:
  VariantPtr likeliest_variant();
  VariantPtr variant_for(const Assumptions& assumptions, bool exactly);
  // Null means that all is well. Otherwise the run must start again, in that variant.
  VariantPtr attempt(const VariantPtr& variant);
  VariantPtr redirect(const Variant& variant, const Checkpoint& checkpoint, std::span<const int64_t> symbols);
  VariantPtr pass_checkpoint(Replay& replay, size_t stage);

  void read_key(const Variant& variant);
  void report_if_hot(Replay& replay);
  void expect_faults(const Replay& replay);
  void launch(Replay& replay, int stage);
  void submit_paced(Submitter& submitter, SliceClock& clock, const Program::Section& section);
  bool needs_pacing(Replay& replay, int stage) const;
  void read_back(Replay& replay, int stage);

  Execution& execution_;
  ExecutionPool& pool_;
  const RunRequest request_;
  Binder binder_;

  bool queued_ = false;
  bool needs_wide_indices_ = false;
  size_t answers_known_ = 0;
};

}  // namespace kiln
