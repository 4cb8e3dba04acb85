#include "runtime/execution/execution_pool.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace kiln {
namespace {

// Nobody asks for the fault of a stream that is gone.
constexpr size_t kMostKeptFaults = 256;

}  // namespace

using Mode = Execution::Mode;

ExecutionPool::ExecutionPool(CompiledModel& model, const EngineOptions& options, Allocator& allocator,
                             RunCounters& counters)
    : model_(model), options_(options), allocator_(allocator), counters_(counters) {
  model.device().memory.add(*this, options.memory_budget.get());
  model.add(*this);
}

ExecutionPool::~ExecutionPool() {
  model_.remove(*this);
  model_.device().memory.remove(*this);
}

Execution& ExecutionPool::lease(Variants& graph, CUstream stream, std::optional<unsigned long long> id) {
  const std::lock_guard lock(mutex_);
  const auto find_free = [&](const auto& suits) -> Execution* {
    for (const Slot& slot : slots_) {
      Execution& each = *slot.execution;
      if (&each.variants == &graph && !each.is_leased() && each.mode == Mode::Ordinary && suits(each)) return &each;
    }
    return nullptr;
  };
  Execution* execution = nullptr;
  if (!id) {
    remove_ended_captures();
    Slot& slot = add_slot(graph, Mode::Captured);
    if (auto token = std::make_shared<bool>(); tie_to_capture(stream, token)) slot.capture = std::move(token);
    execution = slot.execution.get();
  } else {
    execution = find_free([&](const Execution& each) { return each.stream == stream && each.stream_id == id; });
    if (!execution) {
      execution = find_free([](const Execution& each) { return each.is_idle(); });
      if (!execution) execution = add_slot(graph, Mode::Ordinary).execution.get();
      keep_fault(*execution);
    }
  }
  execution->collect_redos();
  execution->stream = stream;
  execution->stream_id = id.value_or(0);
  execution->lessee = std::this_thread::get_id();
  return *execution;
}

ExecutionPool::Slot& ExecutionPool::add_slot(Variants& graph, Mode mode) {
  return slots_.emplace_back(Slot{std::make_unique<Execution>(model_, graph, options_, allocator_, counters_, mode)});
}

void ExecutionPool::remove_ended_captures() {
  std::erase_if(slots_, [&](const Slot& slot) {
    if (slot.capture.use_count() != 1 || slot.execution->is_leased()) return false;
    keep_fault(*slot.execution);
    return true;
  });
}

void ExecutionPool::give_back(Execution& execution) {
  const std::lock_guard lock(mutex_);
  execution.lessee = {};
}

void ExecutionPool::require_movable_weights() {
  const std::lock_guard lock(mutex_);
  remove_ended_captures();
  if (std::ranges::any_of(slots_, [](const Slot& slot) { return slot.execution->mode != Mode::Ordinary; }))
    fail(ErrorKind::InvalidArgument, "the weights cannot move while a prepared or captured run refers to them");
}

void ExecutionPool::reset() {
  const std::lock_guard lock(mutex_);
  for (const Slot& slot : slots_) {
    slot.execution->wait_until_idle();
    slot.execution->reset();
  }
}

Execution& ExecutionPool::lease_for_good(Variants& graph) {
  const std::lock_guard lock(mutex_);
  return *add_slot(graph, Mode::Prepared).execution;
}

void ExecutionPool::set_stream(Execution& execution, CUstream stream, unsigned long long id) {
  const std::lock_guard lock(mutex_);
  keep_fault(execution);
  execution.stream = stream;
  execution.stream_id = id;
}

void ExecutionPool::remove(const Execution& execution) {
  std::unique_lock lock(mutex_);
  const auto slot = std::ranges::find_if(slots_, [&](const Slot& each) { return each.execution.get() == &execution; });
  std::unique_ptr<Execution> removed = std::move(slot->execution);
  slots_.erase(slot);
  lock.unlock();
  removed.reset();
  allocator_.trim();
}

void ExecutionPool::set_fault_aside(Execution& execution) {
  execution.wait_until_idle();
  const std::lock_guard lock(mutex_);
  keep_fault(execution);
}

void ExecutionPool::expect_faults(Execution& execution, const Variant& variant) {
  const std::lock_guard lock(mutex_);
  execution.expect_faults(variant.faults);
  if (!variant.faults->empty()) may_have_faults_ = true;
}

// Like the word itself, this holds one fault for each stream.
void ExecutionPool::keep_fault(Execution& execution) {
  std::optional<std::string> fault = execution.take_fault();
  const auto is_same_stream = [&](const Fault& kept) {
    return kept.stream == execution.stream && kept.stream_id == execution.stream_id;
  };
  if (!fault || std::ranges::any_of(faults_, is_same_stream)) return;
  if (faults_.size() == kMostKeptFaults) faults_.erase(faults_.begin());
  faults_.push_back({execution.stream, execution.stream_id, std::move(*fault)});
}

std::optional<std::string> ExecutionPool::take_fault(CUstream stream) {
  std::optional<unsigned long long> id;
  // A captured run has no id, since it may be launched on any stream.
  return take_first_fault([&](CUstream handle, unsigned long long its_id) {
    if (handle != stream) return false;
    if (its_id == 0) return true;
    const ContextScope scope(*model_.device().context);
    if (!id) id = is_capturing(stream) ? 0 : stream_id(stream);
    return its_id == *id;
  });
}

std::optional<std::string> ExecutionPool::take_any_fault() {
  return take_first_fault([](CUstream, unsigned long long) { return true; });
}

template <typename Wanted>
std::optional<std::string> ExecutionPool::take_first_fault(const Wanted& is_wanted) {
  if (!may_have_faults_) return std::nullopt;
  const std::lock_guard lock(mutex_);
  for (const Slot& slot : slots_) {
    Execution& execution = *slot.execution;
    if (execution.has_fault() && is_wanted(execution.stream, execution.stream_id)) keep_fault(execution);
  }
  const auto kept =
      std::ranges::find_if(faults_, [&](const Fault& each) { return is_wanted(each.stream, each.stream_id); });
  if (kept == faults_.end()) return std::nullopt;
  std::string message = std::move(kept->message);
  faults_.erase(kept);
  return message;
}

void ExecutionPool::collect_redos() {
  const std::lock_guard lock(mutex_);
  for (const Slot& slot : slots_) slot.execution->collect_redos();
}

void ExecutionPool::keep_only_latest_variants() {
  const std::lock_guard lock(mutex_);
  for (const Slot& slot : slots_) {
    Execution& execution = *slot.execution;
    if (execution.mode == Mode::Ordinary && (!execution.is_leased() || execution.lessee == std::this_thread::get_id()))
      execution.discard_other_variants();
  }
}

void ExecutionPool::note_freed_memory() {
  std::unique_lock lock(mutex_);
  const bool is_watched = std::exchange(since_freed_, Stopwatch()).has_value();
  lock.unlock();
  if (!is_watched && !options_.persistent_scratch) model_.device().memory.watch_for_idleness();
}

bool ExecutionPool::has_idled(const Stopwatch& since_use) const {
  return !options_.persistent_scratch && since_use.milliseconds() >= options_.idle_trim_ms * 0.75;
}

// Replays stay: the next run finds new addresses and patches its graphs.
void ExecutionPool::release(const std::function<bool(Slot&)>& wanted, bool only_idle) {
  std::vector<Execution::Memory> freed;
  bool has_untrimmed = false;
  {
    const std::lock_guard lock(mutex_);
    has_untrimmed = since_freed_ && (!only_idle || has_idled(*since_freed_));
    if (has_untrimmed) since_freed_.reset();
    remove_ended_captures();
    for (Slot& slot : slots_) {
      Execution& execution = *slot.execution;
      if (execution.is_leased() || execution.mode != Mode::Ordinary || !execution.holds_memory || !wanted(slot))
        continue;
      freed.push_back(std::exchange(execution.memory, {}));
      execution.holds_memory = false;
    }
  }
  if (freed.empty() && !has_untrimmed) return;
  freed.clear();
  allocator_.trim();
}

void ExecutionPool::release_unused(bool wait) {
  const auto is_unused = [&](Slot& slot) {
    if (wait) driver().cuEventSynchronize(slot.execution->finished.get());
    return slot.execution->is_idle();
  };
  release(is_unused, false);
}

// Runs read no clock: an execution is idle when its count of runs has stood still for long enough.
int ExecutionPool::release_idle() {
  const auto is_idle = [&](Slot& slot) {
    if (std::exchange(slot.runs_seen, slot.execution->runs) != slot.execution->runs) slot.since_seen = {};
    return has_idled(slot.since_seen) && slot.execution->is_idle();
  };
  release(is_idle, true);
  constexpr int kCapturePauseMs = 250;
  const std::lock_guard lock(mutex_);
  const bool may_hold_memory =
      since_freed_ || std::ranges::any_of(slots_, [](const Slot& slot) {
        return slot.execution->mode == Mode::Ordinary && (slot.execution->is_leased() || slot.execution->holds_memory);
      });
  if (may_hold_memory && !options_.persistent_scratch) return std::max(options_.idle_trim_ms / 8, 1);
  return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.capture != nullptr; }) ? kCapturePauseMs : -1;
}

}  // namespace kiln
