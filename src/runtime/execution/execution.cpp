#include "runtime/execution/execution.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace kiln {
namespace {

constexpr size_t kMostReplays = 8;
// A replay that was used within this many runs does not make way for another shape.
constexpr int64_t kRecentRuns = 256;
constexpr int64_t kRunsUntilHot = 3;

}  // namespace

Execution::Execution(CompiledModel& compiled, Variants& graph, const EngineOptions& engine_options,
                     Allocator& allocator, RunCounters& run_counters, Mode use)
    : model(compiled),
      variants(graph),
      options(engine_options),
      counters(run_counters),
      mode(use),
      finished(make_event()),
      host_copies(compiled.device().staging),
      allocator_(allocator) {
  model.gate().add(finished.get());
}

Execution::~Execution() {
  model.gate().remove(finished.get());
  driver().cuEventSynchronize(finished.get());
}

Replay* Execution::find_replay(const Variant& wanted, bool needs_wide_indices) {
  for (auto replay = replays_.begin(); replay != replays_.end(); ++replay) {
    if ((*replay)->variant.get() != &wanted || (*replay)->key != key) continue;
    if (needs_wide_indices && !(*replay)->binding.program().wide_indices) continue;
    std::rotate(replays_.begin(), replay, replay + 1);
    return replays_.front().get();
  }
  return nullptr;
}

// A new shape patches the replay that follows new shapes. One that comes back gets its own, if there is room.
Replay& Execution::adopt(const VariantPtr& owner, ProgramPtr program) {
  // The variant's weights may have found their room in the budget of another session.
  const int64_t weight_bytes = model.weight_bytes();
  if (weight_bytes > budgeted_weight_bytes_) allocator_.require_room_for(weight_bytes - budgeted_weight_bytes_);
  budgeted_weight_bytes_ = std::min(weight_bytes, model.weight_bytes());  // making room may have evicted some

  if (Replay* same = find_replay(*owner, false)) {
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
    replays_.insert(replays_.begin(), std::make_unique<Replay>(owner, std::move(program)));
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

void Execution::discard_other_variants() {
  if (replays_.empty()) return;
  wait_until_idle();
  const Variant* const latest = replays_.front()->variant.get();
  std::erase_if(replays_, [&](const auto& replay) { return replay->variant.get() != latest; });
}

Submitter& Execution::refreshed_submitter(Replay& replay, int stage) {
  Replay::Stage& own = replay.stages[stage];
  if (!own.submitter) {
    own.profiler.reset();
    const bool has_graphs = options.cuda_graphs && mode != Mode::Captured;
    own.submitter.emplace(
        CommandList(replay.binding, stage, replay.feed ? replay.feed->uploads() : std::span<const Upload>()),
        SubmitOptions{.graphs = !has_graphs              ? GraphUse::None
                                : mode == Mode::Prepared ? GraphUse::Fixed
                                                         : GraphUse::Adaptive,
                      .dependent_launch = options.dependent_launch,
                      .captures_custom_calls = mode == Mode::Ordinary && options.user_aux_streams.empty(),
                      .aux_streams = options.user_aux_streams,
                      .upload_stream = replay.feed ? copy_stream() : nullptr,
                      .counters = &counters,
                      .logger = options.logger});
  }
  own.submitter->note_changes(replay.binding.refresh(stage));
  return *own.submitter;
}

CUstream Execution::copy_stream() {
  if (!options.user_aux_streams.empty()) return options.user_aux_streams.back();
  if (!copy_stream_ && options.max_aux_streams != 0) copy_stream_ = make_stream(options.high_priority);
  return copy_stream_.get();
}

StageProfiler& Execution::profiler(Replay& replay, int stage) {
  Replay::Stage& own = replay.stages[stage];
  own.submitter.reset();
  return own.profiler ? *own.profiler
                      : own.profiler.emplace(replay.binding, stage, model.kernels(), allocator_, stream);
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
  block = allocator_.allocate(bytes, stream, mode != Mode::Captured);
  if (grows) allocator_.trim();
  if (!std::exchange(holds_memory, true) && (!options.persistent_scratch || mode == Mode::Captured))
    model.device().memory.watch_for_idleness();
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

void Execution::need_host(const char* reason) const {
  if (mode == Mode::Captured)
    fail(ErrorKind::InvalidArgument, "the stream is being captured, which rules out {}", reason);
  if (mode == Mode::Prepared)
    fail(ErrorKind::InvalidArgument, "a prepared run never waits for the GPU, which rules out {}", reason);
}

void Execution::expect_faults(std::shared_ptr<const std::vector<std::string>> messages) {
  if (reports_address_ == 0) {
    reports_ = allocate_pinned(sizeof(KernelReports));
    kernel_reports() = {};
    KILN_CUDA(cuMemHostGetDevicePointer, &reports_address_, reports_.get(), 0);
  }
  fault_messages_ = std::move(messages);
}

void Execution::collect_redos() {
  if (!fault_messages_) return;
  const auto widen = [&](size_t slot) { model.planner().widen(slot); };
  if (const int steps = redo_watch_.collect(kernel_reports(), counters.runs, widen)) counters.steps_redone += steps;
}

bool Execution::has_fault() const { return fault_messages_ && std::atomic_ref(kernel_reports().fault).load() != 0; }

std::optional<std::string> Execution::take_fault() {
  const uint32_t fault = has_fault() ? std::atomic_ref(kernel_reports().fault).exchange(0) : 0;
  if (fault == 0) return std::nullopt;
  return fault_messages_->at(fault - 1);
}

void Execution::wait_until_idle() const { KILN_CUDA(cuEventSynchronize, finished.get()); }

bool Execution::is_idle() const { return driver().cuEventQuery(finished.get()) == CUDA_SUCCESS; }

void Execution::reset() {
  replays_.clear();
  memory = {};
  holds_memory = false;
  variant.reset();
  allocator_.trim();
}

}  // namespace kiln
