#include "runtime/execution.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "runtime/services.hpp"

namespace kiln {
namespace {

constexpr size_t kMostReplays = 8;
// A replay that was used within this many runs does not make way for another shape.
constexpr int64_t kRecentRuns = 256;
constexpr int64_t kRunsUntilHot = 3;

// A handle can be reused for a new stream, and the per-thread stream has one handle for all threads.
unsigned long long id_of(CUstream stream) {
  unsigned long long id = 0;
  if (driver().cuStreamGetId) KILN_CUDA(cuStreamGetId, stream, &id);
  return id;
}

}  // namespace

Replay::Replay(Variant& owner, ProgramPtr program, Services& services)
    : variant(owner), binding(std::move(program)), outputs(owner.graph.outputs.size()) {
  const Program& own = binding.program();
  if (std::ranges::any_of(owner.weights, [](const Weight& weight) { return weight.on_host && !weight.looked_up; }))
    feed = std::make_unique<WeightFeed>(binding, owner.weights, services);
  for (int stage = 0; stage < std::ssize(own.sections); ++stage)
    launchers.emplace_back(binding, stage, services, feed.get());
  for (const BufferId id : own.weights) binding.set_address(id, owner.weights[own.plan.buffers[id].number].address());
}

Execution::Execution(Services& services, bool for_capture)
    : captured(for_capture), finished(make_event()), services_(services) {}

Execution::~Execution() { driver().cuEventSynchronize(finished.get()); }

Replay* Execution::find_replay(const Variant& wanted, bool needs_wide_indices) {
  for (auto replay = replays_.begin(); replay != replays_.end(); ++replay) {
    if (&(*replay)->variant != &wanted || (*replay)->key != key) continue;
    if (needs_wide_indices && !(*replay)->binding.program().wide_indices) continue;
    std::rotate(replays_.begin(), replay, replay + 1);
    return replays_.front().get();
  }
  return nullptr;
}

// A new shape patches the replay that follows new shapes. One that comes back gets its own, if there is room.
Replay& Execution::adopt(Variant& owner, ProgramPtr program) {
  if (Replay* same = find_replay(owner, false)) {
    if (&same->binding.program() == program.get()) return *same;
    discard(*same);
  }
  const auto follower = std::ranges::find_if(
      replays_, [&](const auto& replay) { return !replay->pinned && &replay->binding.program() == program.get(); });
  const bool has_follower = follower != replays_.end();
  const bool has_room = replays_.size() < kMostReplays || replays_.back()->last_run + kRecentRuns < runs;
  const bool recurs = has_recurred();
  if (has_follower && !(recurs && has_room)) {
    std::rotate(replays_.begin(), follower, follower + 1);
  } else {
    if (replays_.size() == kMostReplays) discard(*replays_.back());
    replays_.insert(replays_.begin(), std::make_unique<Replay>(owner, std::move(program), services_));
    replays_.front()->pinned = has_follower;
  }
  Replay& replay = *replays_.front();
  replay.key = key;
  replay.symbols = symbols;
  replay.checked = 0;
  replay.first_run = replay.last_run = runs;
  replay.runs = 0;
  replay.next_report = kRunsUntilHot;
  return replay;
}

bool Execution::has_recurred() {
  const uint64_t hash = Fingerprint::of({reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)}).low;
  if (std::ranges::find(recent_keys_, hash) != recent_keys_.end()) return true;
  recent_keys_[next_recent_++ % recent_keys_.size()] = hash;
  return false;
}

// The replay may be the last to hold kernels that are still running.
void Execution::discard(const Replay& replay) {
  wait_until_idle();
  std::erase_if(replays_, [&](const auto& other) { return other.get() == &replay; });
}

Block Execution::allocate(int64_t bytes) {
  try {
    return services_.allocator.allocate(bytes, stream, !captured);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::OutOfMemory || !services_.options.tune) throw;
  }
  Turns& turns = services_.turns;
  ++turns.runs_short_of_memory;
  const std::lock_guard tuner_has_let_go(turns.tuner);
  --turns.runs_short_of_memory;
  return services_.allocator.allocate(bytes, stream, !captured);
}

void Execution::replace(Block& block, int64_t bytes) {
  if (!may_allocate) {
    fail(ErrorKind::InvalidArgument,
         "the run needs {} bytes where {} were prepared: prepare its shapes, with the addresses of any tensors that "
         "overlap, are in host memory or are not aligned to 16 bytes",
         bytes, block.bytes());
  }
  const bool grows = block.bytes() > 0;
  if (grows) wait_until_idle();
  block = {};
  block = allocate(bytes);
  if (grows) services_.shared->memory.trim();
  if (!std::exchange(holds_memory, true) && !services_.options.persistent_scratch)
    services_.shared->memory.watch_for_idleness();
}

CUdeviceptr Execution::placeholder() {
  reserve(placeholder_, kOffsetAlignment);
  return placeholder_.address();
}

std::byte* Execution::mailbox(int64_t bytes) {
  if (bytes > mailbox_bytes_) {
    constexpr int64_t kPageBytes = 4096;
    mailbox_ = allocate_pinned(bytes + kPageBytes);
    mailbox_bytes_ = bytes + kPageBytes;
  }
  return mailbox_.get();
}

CUdeviceptr Execution::fault_word(const Graph& graph) {
  if (fault_address_ == 0) {
    fault_memory_ = allocate_pinned(kBufferAlignment);
    *reinterpret_cast<uint32_t*>(fault_memory_.get()) = 0;
    KILN_CUDA(cuMemHostGetDevicePointer, &fault_address_, fault_memory_.get(), 0);
  }
  faulting_graph_.store(&graph, std::memory_order_release);
  return fault_address_;
}

std::optional<std::string> Execution::take_fault() {
  const Graph* graph = faulting_graph_;
  if (!graph) return std::nullopt;
  const std::atomic_ref word(*reinterpret_cast<uint32_t*>(fault_memory_.get()));
  const uint32_t fault = word.load() == 0 ? 0 : word.exchange(0);
  if (fault == 0) return std::nullopt;
  return graph->faults.at(fault - 1);
}

void Execution::wait_until_idle() const { KILN_CUDA(cuEventSynchronize, finished.get()); }

bool Execution::is_idle() const { return driver().cuEventQuery(finished.get()) == CUDA_SUCCESS; }

void Execution::reset() {
  replays_.clear();
  memory = {};
  holds_memory = false;
  services_.shared->memory.trim();
}

ExecutionPool::ExecutionPool(Services& services) : services_(services) {
  services.turns.wait_for_runs = [this](CUstream stream) {
    const std::lock_guard lock(mutex_);
    for (const Slot& slot : slots_) KILN_CUDA(cuStreamWaitEvent, stream, slot.execution->finished.get(), 0);
  };
  services.shared->memory.add(*this);
  services.allocator.set_holder(this);
}

ExecutionPool::~ExecutionPool() { services_.shared->memory.remove(*this); }

Execution& ExecutionPool::lease(CUstream stream, bool capturing) {
  const unsigned long long id = capturing ? 0 : id_of(stream);
  const std::lock_guard lock(mutex_);
  const auto find_free = [&](const auto& suits) {
    return std::ranges::find_if(slots_, [&](const Slot& slot) {
      return !capturing && !slot.leased && !slot.execution->captured && suits(*slot.execution);
    });
  };
  auto slot =
      find_free([&](const Execution& execution) { return execution.stream == stream && execution.stream_id == id; });
  if (slot == slots_.end()) {
    slot = find_free([](const Execution& execution) { return execution.is_idle(); });
    if (slot == slots_.end()) slot = slots_.insert(slot, {std::make_unique<Execution>(services_, capturing)});
    keep_fault(*slot->execution);
    slot->execution->stream = stream;
    slot->execution->stream_id = id;
  }
  slot->leased = true;
  return *slot->execution;
}

void ExecutionPool::give_back(Execution& execution) {
  const std::lock_guard lock(mutex_);
  std::ranges::find_if(slots_, [&](const Slot& slot) { return slot.execution.get() == &execution; })->leased = false;
}

void ExecutionPool::clear() {
  const std::lock_guard lock(mutex_);
  slots_.clear();
}

void ExecutionPool::reset() {
  const std::lock_guard lock(mutex_);
  if (std::ranges::any_of(slots_, [](const Slot& slot) { return slot.leased || slot.execution->captured; }))
    fail(ErrorKind::InvalidArgument, "the weights cannot move while a prepared or captured run refers to them");
  for (const Slot& slot : slots_) {
    slot.execution->wait_until_idle();
    slot.execution->reset();
  }
}

Execution& ExecutionPool::lease_for_good() {
  const std::lock_guard lock(mutex_);
  return *slots_.emplace_back(Slot{std::make_unique<Execution>(services_, false), true}).execution;
}

void ExecutionPool::set_stream(Execution& execution, CUstream stream) {
  const std::lock_guard lock(mutex_);
  keep_fault(execution);
  execution.stream = stream;
}

void ExecutionPool::remove(const Execution& execution) {
  std::unique_lock lock(mutex_);
  const auto slot = std::ranges::find_if(slots_, [&](const Slot& each) { return each.execution.get() == &execution; });
  std::unique_ptr<Execution> removed = std::move(slot->execution);
  slots_.erase(slot);
  lock.unlock();
  removed.reset();
  services_.shared->memory.trim();
}

void ExecutionPool::set_fault_aside(Execution& execution) {
  execution.wait_until_idle();
  const std::lock_guard lock(mutex_);
  keep_fault(execution);
}

// Like the word itself, this holds one fault for each stream.
void ExecutionPool::keep_fault(Execution& execution) {
  std::optional<std::string> fault = execution.take_fault();
  if (!fault || std::ranges::any_of(faults_, [&](const auto& kept) { return kept.first == execution.stream; })) return;
  faults_.emplace_back(execution.stream, std::move(*fault));
}

std::optional<std::string> ExecutionPool::take_fault(CUstream stream) {
  const std::lock_guard lock(mutex_);
  for (const Slot& slot : slots_) {
    if (slot.execution->stream == stream) keep_fault(*slot.execution);
  }
  const auto kept = std::ranges::find_if(faults_, [&](const auto& each) { return each.first == stream; });
  if (kept == faults_.end()) return std::nullopt;
  std::string fault = std::move(kept->second);
  faults_.erase(kept);
  return fault;
}

// Replays stay: the next run finds new addresses and patches its graphs.
void ExecutionPool::release(const std::function<bool(Slot&)>& wanted) {
  std::vector<Execution::Memory> freed;
  {
    const std::lock_guard lock(mutex_);
    for (Slot& slot : slots_) {
      Execution& execution = *slot.execution;
      if (slot.leased || execution.captured || !execution.holds_memory || !wanted(slot)) continue;
      freed.push_back(std::exchange(execution.memory, {}));
      execution.holds_memory = false;
    }
  }
  if (freed.empty()) return;
  freed.clear();
  services_.shared->memory.trim();
}

void ExecutionPool::release_unused(bool wait) {
  release([&](Slot& slot) {
    if (wait) driver().cuEventSynchronize(slot.execution->finished.get());
    return slot.execution->is_idle();
  });
}

// Runs read no clock: an execution is idle when its count of runs has stood still for long enough.
int ExecutionPool::release_idle() {
  const EngineOptions& options = services_.options;
  if (options.persistent_scratch) return -1;
  release([&](Slot& slot) {
    if (std::exchange(slot.runs_seen, slot.execution->runs) != slot.execution->runs) slot.since_seen = {};
    return slot.since_seen.milliseconds() >= options.idle_trim_ms * 0.75 && slot.execution->is_idle();
  });
  const std::lock_guard lock(mutex_);
  const bool may_hold_memory = std::ranges::any_of(slots_, [](const Slot& slot) {
    return slot.leased || (slot.execution->holds_memory && !slot.execution->captured);
  });
  return may_hold_memory ? std::max(options.idle_trim_ms / 8, 1) : -1;
}

}  // namespace kiln
