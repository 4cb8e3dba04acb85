#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/interruptible_mutex.hpp"
#include "base/job_queue.hpp"
#include "base/stopwatch.hpp"
#include "runtime/model/plan_maker.hpp"

namespace kiln {

// A model's background work.
struct Background {
  JobQueue jobs;
  const bool can_tune;  // not without a stream, nor beside a renderer, which a measurement could cost a frame
  std::atomic<int> tuning_pauses = 0;

  bool may_tune() const { return can_tune && tuning_pauses == 0; }
};

// The plans of one prepared graph: the generic one, and specialised ones for what keeps coming back. It decides which
// to make and to keep.
class PlanSet {
 public:
  // `weights` need to be there only from the first call of `choose` or `anticipate` on.
  PlanSet(const Graph& graph, const std::vector<Weight>& weights, const ModelOptions& options, PlanMaker& maker,
          Background& background, const Logger& logger, std::string label);

  // Compiles what the first run will need: the plans that earlier processes ended with, and the generic one.
  void start(int threads, std::span<const int64_t> typical_symbols);
  // Then prepares for shapes that are expected. A background job runs only while `owner` keeps this object alive.
  void anticipate(std::span<const std::vector<int64_t>> shapes, std::weak_ptr<const void> owner);

  // The best plan for a shape that an execution has not just run. It may compile.
  ProgramPtr choose(std::span<const int64_t> symbols, bool wide_indices, bool capturing);
  // Reports a shape that repeats. Only a `persistent` one may push out another's plan.
  void note_repeats(std::span<const int64_t> symbols, bool persistent);
  // Changes whenever `choose` might give a better plan than before.
  uint64_t version() const { return version_.load(std::memory_order_acquire) + maker_.planner().widenings(); }

  // The plan for a specialty, made on the calling thread unless it exists.
  ProgramPtr make_now(const Specialty& specialty, bool tune);

  // Tunes the plans that were left untuned: for want of a stream or of memory, or beside a renderer.
  void tune_waiting_plans();

 private:
  struct Entry {
    Specialty specialty;
    std::string label;
    ProgramPtr program;  // null while it is being made, and if that failed
    bool finished = false;
    bool waits_for_tuning = false;
    bool is_widening = false;  // stays set if that fails
    int64_t last_used = 0;
    Tuning tuning;
    int interruptions = 0;  // of its tuning
    Stopwatch since_interruption;
  };
  using EntryPtr = std::shared_ptr<Entry>;

  // These need `mutex_` to be held.
  EntryPtr best_entry(std::span<const int64_t> symbols, bool only_ready);
  EntryPtr add_entry(Specialty specialty, bool may_evict);
  EntryPtr entry_for_new_shape(std::span<const int64_t> symbols);
  void resume_tuning_if_due(const EntryPtr& entry);
  void widen_if_due(const EntryPtr& entry);

  ProgramPtr generic(bool wide_indices, int threads);
  void specialize(std::span<const int64_t> symbols, bool has_run, bool may_evict);
  void begin(const EntryPtr& entry, bool capturing);
  void post(std::function<void()> job);
  void try_to_make(Entry& entry, bool may_tune);
  void note_failure(Entry& entry, const Error& error);
  void make(Entry& entry, bool may_tune);
  void restore(Entry& entry, int threads);
  void publish(Entry& entry, ProgramPtr program);
  void remember();

  const Graph& graph_;
  const std::vector<Weight>& weights_;
  const ModelOptions& options_;
  PlanMaker& maker_;
  Background& background_;
  const Logger& logger_;
  std::string label_;
  Specialize mode_;
  std::weak_ptr<const void> owner_;
  std::vector<int64_t> typical_symbols_;

  InterruptibleMutex generic_mutex_;
  std::array<ProgramPtr, 2> generic_;  // narrow and wide

  InterruptibleMutex eager_mutex_;  // makes other threads wait for a plan that one is making
  std::mutex mutex_;
  std::vector<EntryPtr> entries_;
  std::vector<std::vector<int64_t>> samples_;  // recent shapes that no specialised plan served
  int64_t clock_ = 0;
  int entries_made_ = 0;
  std::atomic<uint64_t> version_ = 0;
};

}  // namespace kiln
