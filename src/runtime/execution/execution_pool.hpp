#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/stopwatch.hpp"
#include "runtime/execution/execution.hpp"

namespace kiln {

// An engine's executions: for each graph, as many as have been in flight at once.
class ExecutionPool final : MemoryHolder, VariantHolder {
 public:
  ExecutionPool(CompiledModel& model, const EngineOptions& options, Allocator& allocator, RunCounters& counters);
  ~ExecutionPool();  // waits for the GPU

  // A stream that is being captured has no id.
  Execution& lease(Variants& graph, CUstream stream, std::optional<unsigned long long> id);
  void give_back(Execution& execution);
  // Throws if an execution is prepared or has been captured.
  void require_movable_weights();
  // After that, and while no run is in progress: waits for the GPU, and makes every execution as good as new.
  void reset();

  // A new execution, for a caller that moves it from stream to stream itself.
  Execution& lease_for_good(Variants& graph);
  void set_stream(Execution& execution, CUstream stream, unsigned long long id);
  void remove(const Execution& execution);

  // Waits for a leased execution's earlier runs, and keeps their fault for take_fault.
  void set_fault_aside(Execution& execution);
  void expect_faults(Execution& execution, const Variant& variant);
  bool may_have_faults() const { return may_have_faults_; }
  std::optional<std::string> take_fault(CUstream stream);
  std::optional<std::string> take_any_fault();
  void collect_redos();  // of the runs that have ended; a lease does so for its own execution

  // For memory that a run has freed by itself: it goes from the context's pool to the driver when activations would.
  void note_freed_memory();
  void release_unused(bool wait) override;

 private:
  struct Slot {
    std::unique_ptr<Execution> execution;
    std::shared_ptr<void> capture;  // shared with the app's graph; null if the driver does not tell when that goes
    int64_t runs_seen = -1;
    Stopwatch since_seen;
  };
  struct Fault {
    CUstream stream;
    unsigned long long stream_id;
    std::string message;
  };
  int release_idle() override;
  void keep_only_latest_variants() override;
  bool has_idled(const Stopwatch& since_use) const;
  void release(const std::function<bool(Slot&)>& wanted, bool only_idle);
  template <typename Wanted>
  std::optional<std::string> take_first_fault(const Wanted& is_wanted);

  // These need `mutex_` to be held.
  Slot& add_slot(Variants& graph, Execution::Mode mode);
  void remove_ended_captures();
  void keep_fault(Execution& execution);

  CompiledModel& model_;
  const EngineOptions& options_;
  Allocator& allocator_;
  RunCounters& counters_;
  std::mutex mutex_;
  std::vector<Slot> slots_;
  std::vector<Fault> faults_;
  std::atomic<bool> may_have_faults_ = false;  // from the first run whose kernels can report any
  std::optional<Stopwatch> since_freed_;       // until that memory is trimmed
};

}  // namespace kiln
