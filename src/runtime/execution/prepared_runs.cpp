#include "runtime/execution/prepared_runs.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.hpp"

namespace kiln {

// The tensors of one call of `prepare`, kept so that a later plan can be bound to them too. No kernel runs on them, so
// one that has no address gets a made-up one, far from the others.
class PreparedRuns::Rehearsal final : public OutputAllocator {
 public:
  Rehearsal(std::span<const RunInput> given, OutputAllocator& outputs) : outputs_(&outputs) {
    for (const RunInput& input : given) {
      Input& kept = inputs_.emplace_back(Input{{input.type, {input.shape.begin(), input.shape.end()}}, input.data});
      kept.on_host = input.on_host;
      if (!input.on_host && !input.data) kept.data = made_up_address(inputs_.size());
    }
  }

  std::vector<RunInput> inputs() const {
    std::vector<RunInput> views;
    for (const Input& input : inputs_)
      views.push_back({input.tensor.type, input.tensor.shape, input.data, input.on_host});
    return views;
  }

  RunOutput allocate(int output, DType type, std::span<const int64_t> shape) override {
    const RunOutput place = outputs_ ? outputs_->allocate(output, type, shape) : RunOutput{};
    return place.data ? place : RunOutput{made_up_address(inputs_.size() + 1 + output)};
  }

  // The caller's tensors may be gone by the next rehearsal. Any staging that they needed has been reserved.
  void let_go() {
    outputs_ = nullptr;
    for (size_t number = 0; number < inputs_.size(); ++number) {
      inputs_[number].data = made_up_address(number + 1);
      inputs_[number].on_host = false;
    }
  }

  std::vector<int64_t> key, symbols;

 private:
  struct Input {
    Tensor tensor;
    const void* data;
    bool on_host = false;
  };
  // Above the 40 bits in which Windows puts real ones.
  static void* made_up_address(size_t number) { return as_pointer(CUdeviceptr{16 + number} << 36); }

  std::vector<Input> inputs_;
  OutputAllocator* outputs_;
};

// One plan, and the shapes that it serves.
struct PreparedRuns::Schedule {
  Schedule(Specialty served, VariantPtr variant, ProgramPtr program)
      : specialty(std::move(served)), replay(std::move(variant), std::move(program)) {}

  int call_count() const { return static_cast<int>(replay.binding.program().calls.size()); }
  bool is_for(const Specialty& wanted) const {
    return specialty.sources == wanted.sources && specialty.serves(wanted.symbols);
  }
  SliceClock& clock() { return *replay.stages[0].clock; }

  const Specialty specialty;
  Replay replay;
};

PreparedRuns::PreparedRuns(Variants& graph, ExecutionPool& pool, RunSeeds& seeds)
    : pool_(pool), seeds_(seeds), execution_(pool.lease_for_good(graph)) {}

// The stream of an unfinished run may be gone by now, so this only waits for its last slice.
PreparedRuns::~PreparedRuns() {
  driver().cuEventSynchronize(execution_.finished.get());
  schedules_.clear();
  pool_.remove(execution_);
}

void PreparedRuns::require_no_run(const char* action) const {
  if (current_) fail(ErrorKind::InvalidArgument, "a run is partly queued: finish or cancel it before {}", action);
}

void PreparedRuns::move_to(CUstream stream) {
  const unsigned long long id = stream_id(stream);
  if (stream == execution_.stream && id == execution_.stream_id) return;
  KILN_CUDA(cuStreamWaitEvent, stream, execution_.finished.get(), 0);
  pool_.set_stream(execution_, stream, id);
}

void PreparedRuns::prepare(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream, bool tune) {
  require_no_run("preparing");
  const ContextScope scope(context());
  if (!tuning_pause_) tuning_pause_ = execution_.model.tune_only_on_request();
  execution_.model.wait_until_idle();
  move_to(stream);
  execution_.may_allocate = true;
  execution_.placeholder();

  Rehearsal rehearsal(inputs, outputs);
  const std::vector<RunInput> views = rehearsal.inputs();
  check_inputs(execution_.variants.model().inputs, views);
  Run run(execution_, pool_, {views, rehearsal});
  VariantPtr variant;
  try {
    variant = run.find_variant();
  } catch (const NeedsRegions&) {
    fail(ErrorKind::Unsupported, "the model has sizes that depend on data, so its runs must wait for the GPU");
  }
  if (variant_ && variant_ != variant) {
    fail(ErrorKind::InvalidArgument,
         "these shapes give the model another structure than those prepared before, so they need their own context");
  }
  rehearsal.key = execution_.key;
  rehearsal.symbols = execution_.symbols;

  // Gives the schedule for a specialty, which is new unless there is one already.
  std::vector<std::unique_ptr<Schedule>> made;
  const auto schedule_for = [&](const Specialty& wanted) -> Schedule& {
    ProgramPtr program = tune ? variant->plans->make_now(wanted, true) : nullptr;
    for (const auto* list : {&schedules_, &made}) {
      for (const auto& known : *list) {
        if (known->is_for(wanted) && (!tune || &known->replay.binding.program() == program.get())) return *known;
      }
    }
    if (!program) program = variant->plans->make_now(wanted, false);
    if (program->plan.stages.size() > 1 || !program->plan.stages.front().reads.empty())
      fail(ErrorKind::Unsupported, "the model has sizes that depend on data, so its runs must wait for the GPU");
    return *made.emplace_back(std::make_unique<Schedule>(wanted, variant, std::move(program)));
  };
  // Binding queues copies and clears counters, in memory that the next binding may replace.
  const auto bind = [&](Run& bound, Replay& replay) {
    bound.bind(replay);
    KILN_CUDA(cuEventRecord, execution_.finished.get(), stream);
  };
  bind(run, schedule_for(Specialty::exact(variant->graph, rehearsal.symbols, true)).replay);

  rehearsal.let_go();
  std::vector<Rehearsal> rehearsals = rehearsals_;
  if (std::ranges::find(rehearsals, rehearsal.key, &Rehearsal::key) == rehearsals.end())
    rehearsals.push_back(rehearsal);
  if (rehearsals.size() > 1) {
    std::vector<std::vector<int64_t>> samples;
    for (const Rehearsal& each : rehearsals) samples.push_back(each.symbols);
    Replay& between = schedule_for(Specialty::covering(variant->graph, samples, 1)).replay;
    for (Rehearsal& each : rehearsals) {
      const std::vector<RunInput> made_up = each.inputs();
      Run again(execution_, pool_, {made_up, each});
      execution_.key = each.key;
      execution_.symbols = each.symbols;
      bind(again, between);
    }
  }

  for (const auto& schedule : made) {
    Replay& replay = schedule->replay;
    execution_.refreshed_submitter(replay, 0).build_graphs(stream);
    replay.stages[0].clock.emplace(replay.binding, 0, replay.symbols, execution_.model.target());
  }
  KILN_CUDA(cuStreamSynchronize, stream);
  for (const auto& schedule : made)
    std::erase_if(schedules_, [&](const auto& earlier) { return schedule->is_for(earlier->specialty); });
  schedules_.insert(schedules_.begin(), std::make_move_iterator(made.begin()), std::make_move_iterator(made.end()));
  rehearsals_ = std::move(rehearsals);
  variant_ = std::move(variant);
}

PreparedRuns::Schedule* PreparedRuns::find_schedule(std::span<const int64_t> symbols) const {
  Schedule* best = nullptr;
  for (const auto& schedule : schedules_) {
    const Specialty& specialty = schedule->specialty;
    if (!specialty.serves(symbols) || !fits_narrow_indices(schedule->replay.binding.program().checkpoints[0], symbols))
      continue;
    if (!best || specialty.free_count(variant_->graph) < best->specialty.free_count(variant_->graph))
      best = schedule.get();
  }
  return best;
}

void PreparedRuns::begin(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream) {
  require_no_run("starting another");
  const ContextScope scope(context());
  if (is_capturing(stream)) fail(ErrorKind::InvalidArgument, "the stream is being captured, which rules out slices");
  move_to(stream);
  execution_.may_allocate = false;
  check_inputs(execution_.variants.model().inputs, inputs);
  ++execution_.counters.runs;
  run_.emplace(execution_, pool_, RunRequest{inputs, outputs, seeds_.next()});
  Schedule* schedule = variant_ && run_->suits(*variant_) ? find_schedule(execution_.symbols) : nullptr;
  if (!schedule) {
    fail(ErrorKind::InvalidArgument, "the input shapes {} have not been prepared",
         join(inputs, ", ", [](const RunInput& input) { return format("[{}]", join(input.shape)); }));
  }
  const bool has_new_sizes = schedule->replay.key != execution_.key;
  run_->bind(schedule->replay);
  submitter_ = &execution_.refreshed_submitter(schedule->replay, 0);
  if (has_new_sizes) schedule->clock().note_new_sizes(schedule->replay.symbols);
  execution_.counters.plan = schedule->replay.binding.program().kind;
  current_ = schedule;
  next_call_ = 0;
}

bool PreparedRuns::step(double microseconds) {
  if (!current_) fail(ErrorKind::InvalidArgument, "no run has been begun");
  const ContextScope scope(context());
  CUstream stream = execution_.stream;
  try {
    const bool is_timed = std::isfinite(microseconds);
    const int end = is_timed ? current_->clock().slice_end(next_call_, microseconds) : current_->call_count();
    slice_microseconds_ = is_timed ? current_->clock().microseconds(next_call_, end) : 0;
    if (is_timed) current_->clock().start(stream);
    submitter_->submit(next_call_, end, stream);
    if (is_timed) current_->clock().stop(next_call_, end, stream);
    next_call_ = end;
    if (end < current_->call_count()) {
      KILN_CUDA(cuEventRecord, execution_.finished.get(), stream);
      context().flush(stream);
      return false;
    }
    run_->finish();
    context().flush(stream);
  } catch (...) {
    cancel();
    throw;
  }
  current_ = nullptr;
  return true;
}

void PreparedRuns::cancel() {
  if (!std::exchange(current_, nullptr)) return;
  const ContextScope scope(context());
  CUstream stream = execution_.stream;
  // Only the last kernel of a step may be the one that puts them back to zero.
  for (const Block& counters : execution_.memory.counters) {
    if (counters.bytes() > 0) KILN_CUDA(cuMemsetD8Async, counters.address(), 0, counters.bytes(), stream);
  }
  KILN_CUDA(cuEventRecord, execution_.finished.get(), stream);
}

void PreparedRuns::run(std::span<const RunInput> inputs, OutputAllocator& outputs, CUstream stream) {
  const ContextScope scope(context());
  if (is_capturing(stream)) {
    ++execution_.counters.runs;
    return run_graph(execution_.variants, pool_, stream, {inputs, outputs, seeds_.next()});
  }
  begin(inputs, outputs, stream);
  step(std::numeric_limits<double>::infinity());
}

}  // namespace kiln
