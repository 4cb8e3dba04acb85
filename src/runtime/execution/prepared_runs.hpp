#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/execution/run.hpp"

namespace kiln {

// Runs that never allocate, compile or wait, and that can be queued a slice at a time. It keeps activations of its own,
// serves one thread at a time, and must go before its engine.
class PreparedRuns {
 public:
  PreparedRuns(Variants& graph, ExecutionPool& pool, RunSeeds& seeds);
  ~PreparedRuns();
  PreparedRuns(const PreparedRuns&) = delete;
  PreparedRuns& operator=(const PreparedRuns&) = delete;

  // Does all the slow work for these shapes, and launches no kernel unless asked to `tune`. A tensor on the GPU need
  // have no address yet. Sizes that differ from one call to the next may then take any value that needs no more memory.
  void prepare(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream, bool tune);

  // Binds a run. Its tensors must stay as they are until it has finished on the GPU.
  void begin(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream);
  // Queues about so much of the GPU's time, and at least one kernel. Gives true once the whole run is queued.
  bool step(double microseconds);
  // What the latest step is expected to take; 0 if it had no limit.
  double slice_microseconds() const { return slice_microseconds_; }
  // Drops what has not been queued. The outputs are then undefined.
  void cancel();
  bool is_under_way() const { return current_ != nullptr; }
  void require_no_run(const char* action) const;

  // All of a run at once. While the app captures the stream, it is recorded as the engine's other runs are.
  void run(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream);

 private:
  struct Schedule;
  class Rehearsal;

  const GpuContext& context() const { return *execution_.model.device().context; }
  void move_to(CUstream stream);
  Schedule* find_schedule(std::span<const int64_t> symbols) const;

  ExecutionPool& pool_;
  RunSeeds& seeds_;
  Execution& execution_;
  std::shared_ptr<void> tuning_pause_;
  VariantPtr variant_;
  std::vector<Rehearsal> rehearsals_;
  std::vector<std::unique_ptr<Schedule>> schedules_;

  std::optional<Run> run_;
  Schedule* current_ = nullptr;
  Submitter* submitter_ = nullptr;  // that one's
  int next_call_ = 0;
  double slice_microseconds_ = 0;
};

}  // namespace kiln
