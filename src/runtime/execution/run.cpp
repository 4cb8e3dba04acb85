#include "runtime/execution/run.hpp"

#include <algorithm>
#include <iterator>

#include "base/cancellation.hpp"
#include "base/error.hpp"
#include "graph/scalar.hpp"

namespace kiln {
namespace {

// Only answers that differ from one try to the next could need more.
constexpr int kMostAttempts = 100000;
// A shape gets a plan of its own only if it makes up this share of the runs.
constexpr int64_t kHotShare = 8;
constexpr int64_t kPersistentRuns = 1024;
// A stage that may take this share of a slice is timed, to find out whether it needs several.
constexpr double kTimedShare = 1.0 / 8;

int rank_of(const RunInput& input) { return static_cast<int>(input.shape.size()); }

bool has_ranks_of(const Variant& variant, std::span<const RunInput> inputs) {
  return std::ranges::equal(variant.assumptions.input_ranks, inputs, {}, {}, rank_of);
}

}  // namespace

void run_graph(Variants& graph, ExecutionPool& pool, CUstream stream, const RunRequest& request) {
  throw_if_cancelled();
  check_inputs(graph.model().inputs, request.inputs);
  std::optional<unsigned long long> id = request.control ? request.control->private_stream_id : std::nullopt;
  if (!id && !is_capturing(stream)) id = stream_id(stream);
  const bool capturing = !id;
  std::optional<RelaxedCaptureScope> relaxed;
  if (capturing) relaxed.emplace();

  Execution& execution = pool.lease(graph, stream, id);
  std::optional<Run> run;
  const auto recover = [&](bool start_afresh) {
    if (!capturing && (start_afresh || (run && run->has_queued_work()))) driver().cuStreamSynchronize(stream);
    if (!capturing && start_afresh) execution.reset();
    pool.give_back(execution);
  };
  try {
    run.emplace(execution, pool, request).execute();
  } catch (const Error& error) {
    recover(error.kind() != ErrorKind::InvalidArgument);
    throw;
  } catch (...) {
    recover(true);
    throw;
  }
  pool.give_back(execution);
}

Run::Run(Execution& execution, ExecutionPool& pool, const RunRequest& request)
    : execution_(execution), pool_(pool), request_(request), binder_(execution, request.inputs, request.outputs) {}

void Run::execute() {
  if (request_.profile) execution_.need_host("profiling");
  ++execution_.runs;
  if (execution_.mode == Execution::Mode::Ordinary) execution_.model.gate().let_run_start(execution_.stream);

  if (!execution_.variant || !has_ranks_of(*execution_.variant, request_.inputs))
    execution_.variant = likeliest_variant();
  VariantPtr other = attempt(execution_.variant);
  for (int attempts = 0; other; ++attempts) {
    KILN_ASSERT(attempts < kMostAttempts);
    // The abandoned attempt has been waited for, and a branch that is not taken reports nothing.
    if (queued_) execution_.take_fault();
    throw_if_cancelled();
    const VariantPtr variant = std::move(other);
    other = attempt(variant);
    if (!other) execution_.variant = variant;
  }
  finish();
  binder_.wait_until_inputs_are_read();
}

void Run::finish() {
  binder_.deliver_outputs();
  if (execution_.mode != Execution::Mode::Captured)
    KILN_CUDA(cuEventRecord, execution_.finished.get(), execution_.stream);
}

VariantPtr Run::find_variant() {
  for (VariantPtr variant = likeliest_variant();;) {
    read_key(*variant);
    variant->bind(execution_.key, request_.seed, execution_.symbols);
    VariantPtr other = redirect(*variant, variant->start, execution_.symbols);
    if (!other) return variant;
    variant = std::move(other);
  }
}

bool Run::suits(Variant& variant) {
  if (!has_ranks_of(variant, request_.inputs)) return false;
  read_key(variant);
  variant.bind(execution_.key, request_.seed, execution_.symbols);
  return variant.assumes_rightly(execution_.symbols) && !redirect(variant, variant.start, execution_.symbols);
}

void Run::bind(Replay& replay) {
  if (replay.key != execution_.key || !replay.variant->run_number_symbols.empty()) replay.checked = 0;
  replay.key = execution_.key;
  replay.symbols = execution_.symbols;
  const std::vector<Checkpoint>& checkpoints = replay.binding.program().checkpoints;
  for (size_t stage = 0; stage < checkpoints.size(); ++stage) {
    if (stage >= replay.checked) KILN_ASSERT(!pass_checkpoint(replay, stage));
    binder_.allocate_outputs(replay, checkpoints[stage]);
  }
  expect_faults(replay);
  binder_.bind_stage(replay, 0, true);
}

VariantPtr Run::likeliest_variant() {
  Assumptions assumptions;
  std::ranges::transform(request_.inputs, std::back_inserter(assumptions.input_ranks), rank_of);
  return variant_for(assumptions, false);
}

VariantPtr Run::variant_for(const Assumptions& assumptions, bool exactly) {
  Variants& variants = execution_.variants;
  return with_last_resort([&] { return exactly ? variants.exactly(assumptions) : variants.likeliest(assumptions); },
                          [&] { return execution_.model.evict_variants(); });
}

VariantPtr Run::attempt(const VariantPtr& variant) {
  read_key(*variant);
  Replay* replay = execution_.find_replay(*variant, needs_wide_indices_);
  if (replay && replay->runs == replay->next_report) report_if_hot(*replay);
  if (!replay || replay->plans_version != variant->plans->version()) {
    if (!replay) execution_.model.diagnostics().report.note_shapes(request_.inputs);
    variant->bind(execution_.key, request_.seed, execution_.symbols);
    if (VariantPtr other = redirect(*variant, variant->start, execution_.symbols)) return other;
    const uint64_t version = variant->plans->version();
    const bool capturing = execution_.mode == Execution::Mode::Captured;
    replay = &execution_.adopt(variant, variant->plans->choose(execution_.symbols, needs_wide_indices_, capturing));
    replay->plans_version = version;
  }
  replay->last_run = execution_.runs;
  for (const int id : variant->run_number_symbols) {
    replay->symbols[id] = request_.seed.number;
    replay->checked = 0;
  }

  const Program& program = replay->binding.program();
  const size_t stages = program.sections.size();
  const bool reads_back = stages > 0 && !program.plan.stages.front().reads.empty();
  if (reads_back) execution_.need_host("reading a size back");
  // The fault word must not mix this run's faults, which may be void or mean something else, with earlier ones.
  const auto* const messages = execution_.fault_messages();
  if (messages && !messages->empty() && (reads_back || messages != variant->faults.get()))
    pool_.set_fault_aside(execution_);
  expect_faults(*replay);

  for (size_t stage = 0;; ++stage) {
    if (stage >= replay->checked) {
      if (VariantPtr other = pass_checkpoint(*replay, stage)) return other;
    }
    const Checkpoint& checkpoint = program.checkpoints[stage];
    if (stage > 0 && reads_back && checkpoint.leading_guards == variant->graph.guards.size()) {
      if (const auto fault = execution_.take_fault()) throw Error(ErrorKind::InvalidArgument, *fault);
    }
    binder_.allocate_outputs(*replay, checkpoint);
    if (stage == stages) break;
    if (stage > 0) throw_if_cancelled();

    queued_ = true;
    binder_.bind_stage(*replay, static_cast<int>(stage), !request_.profile);
    launch(*replay, static_cast<int>(stage));
    read_back(*replay, static_cast<int>(stage));
  }
  KILN_ASSERT(!variant->graph.open_question);
  ++replay->runs;
  execution_.counters.plan.store(program.kind, std::memory_order_relaxed);
  return nullptr;
}

void Run::expect_faults(const Replay& replay) {
  if (!replay.binding.program().reports.empty() && execution_.fault_messages() != replay.variant->faults.get())
    pool_.expect_faults(execution_, *replay.variant);
}

void Run::launch(Replay& replay, int stage) {
  CUstream stream = execution_.stream;
  HostCopies& copies = execution_.host_copies;
  if (request_.profile) {
    copies.upload_all(stream);
    return execution_.profiler(replay, stage).run(stream, *request_.profile);
  }
  const Program& program = replay.binding.program();
  Submitter& submitter = execution_.refreshed_submitter(replay, stage);
  const bool is_paced = needs_pacing(replay, stage);
  std::span<const int> cuts = copies.choose_cuts(program, stage, replay.symbols);
  if (is_paced || (!cuts.empty() && !execution_.copy_stream())) cuts = {};
  if (submitter.request_cuts(cuts) && !cuts.empty())
    return copies.submit_overlapped(submitter, program.sections[stage], stream, execution_.copy_stream(),
                                    request_.outputs);
  copies.upload_all(stream);
  if (is_paced) return submit_paced(submitter, *replay.stages[stage].clock, program.sections[stage]);
  submitter.submit(stream);
}

void Run::submit_paced(Submitter& submitter, SliceClock& clock, const Program::Section& section) {
  CUstream stream = execution_.stream;
  for (int first = section.first_call;;) {
    const int end = clock.slice_end(first, execution_.options.slice_microseconds);
    clock.start(stream);
    submitter.submit(first, end, stream);
    clock.stop(first, end, stream);
    if ((first = end) == section.end_call) return;
    execution_.pacer.end_portion(stream);
    throw_if_cancelled();
  }
}

// What has been queued cannot be stopped. So a stage that may be long is timed, until it is known to be short.
bool Run::needs_pacing(Replay& replay, int stage) const {
  Replay::Stage& own = replay.stages[stage];
  const double slice_us = execution_.options.slice_microseconds;
  if (std::exchange(own.is_resized, false)) {
    own.may_be_long = replay.most_microseconds(stage, execution_.model.target()) > kTimedShare * slice_us;
    if (own.may_be_long && own.clock) own.clock->note_new_sizes(replay.symbols);
  }
  if (!own.may_be_long || execution_.mode != Execution::Mode::Ordinary) return false;
  const bool waits_anyway =
      !replay.binding.program().plan.stages[stage].reads.empty() ||
      std::ranges::any_of(execution_.outputs, [](const auto& output) { return output.place.on_host; });
  if (!waits_anyway && !request_.control->may_wait()) return false;
  if (!own.clock) own.clock.emplace(replay.binding, stage, replay.symbols, execution_.model.target());
  return own.may_be_long = !own.clock->is_known_to_fit(slice_us);
}

// A guard or a requirement means something only if the guards in front of it hold. Until that is known, a failure
// sends the run to the variant that finds the next answer.
VariantPtr Run::redirect(const Variant& variant, const Checkpoint& checkpoint, std::span<const int64_t> symbols) {
  const Graph& graph = variant.graph;
  const size_t confirmed = std::min(std::max(answers_known_, checkpoint.leading_guards), graph.guards.size());
  const auto keeping = [&](size_t answers, std::optional<int64_t> next) {
    Assumptions assumptions = variant.assumptions;
    assumptions.answers.resize(answers);
    if (next) assumptions.answers.push_back(*next);
    answers_known_ = assumptions.answers.size();
    return variant_for(assumptions, !next);
  };
  for (const size_t number : checkpoint.guards) {
    const int64_t answer = graph.guards[number].question.evaluate(symbols);
    if (answer == graph.guards[number].answer) continue;
    return number <= confirmed ? keeping(number, answer) : keeping(confirmed, std::nullopt);
  }
  std::optional<std::string> complaint = broken_requirement(graph, checkpoint, symbols);
  if (complaint && confirmed < graph.guards.size()) return keeping(confirmed, std::nullopt);
  if (complaint) {
    for (size_t i = 0; i < request_.inputs.size(); ++i) {
      *complaint += format("{} '{}' [{}]", i == 0 ? "; the inputs are" : ",", graph[graph.inputs[i]].name,
                           join(request_.inputs[i].shape));
    }
  }
  if (!complaint && !checkpoint.answers_question) return nullptr;
  // Sizes that were computed after a fault mean nothing.
  if (auto fault = queued_ ? execution_.take_fault() : std::nullopt) complaint = std::move(fault);
  if (complaint) throw Error(ErrorKind::InvalidArgument, *complaint);
  return keeping(graph.guards.size(), graph.open_question->evaluate(symbols));
}

VariantPtr Run::pass_checkpoint(Replay& replay, size_t stage) {
  const Variant& variant = *replay.variant;
  const Graph& graph = variant.graph;
  const Program& program = replay.binding.program();
  const Checkpoint& checkpoint = program.checkpoints[stage];
  // Whoever made the replay has passed the first one, but for the run's number.
  if (stage > 0 || !variant.run_number_symbols.empty()) {
    derive_symbols(graph, checkpoint, replay.symbols);
    if (VariantPtr other = redirect(variant, checkpoint, replay.symbols)) return other;
    if (!fits_narrow_indices(checkpoint, replay.symbols)) {
      needs_wide_indices_ = true;
      return replay.variant;
    }
  }
  for (const int number : checkpoint.outputs) {
    replay.outputs[number].checked_at = nullptr;
    std::vector<int64_t>& shape = replay.outputs[number].shape;
    shape.clear();
    for (const Dim& size : graph[graph.outputs[number]].shape) shape.push_back(size.evaluate(replay.symbols));
  }
  if (stage < program.sections.size()) {
    const EngineOptions& options = execution_.options;
    const bool tight = execution_.mode == Execution::Mode::Prepared || options.max_workspace_bytes > 0 ||
                       options.memory_budget->limit > 0;
    const std::vector<Block>& held = execution_.memory.scratch;
    const int64_t held_bytes = stage < held.size() ? held[stage].bytes() : 0;
    replay.stages[stage].is_resized = true;
    replay.binding.resize(static_cast<int>(stage), replay.symbols, held_bytes, tight || held_bytes == 0);
  }
  replay.checked = stage + 1;
  return nullptr;
}

void Run::read_key(const Variant& variant) {
  std::vector<int64_t>& key = execution_.key;
  const size_t count = variant.input_symbols.size();
  key.resize(count);
  std::byte* mailbox = nullptr;
  for (size_t position = 0; position < count; ++position) {
    const Symbol& symbol = variant.graph.symbols[variant.input_symbols[position]];
    const RunInput& input = request_.inputs[symbol.input];
    if (symbol.kind == Symbol::Kind::InputSize) {
      key[position] = input.shape[symbol.position];
      continue;
    }
    const int64_t offset = symbol.position * size_of(input.type);
    const std::byte* element = static_cast<const std::byte*>(input.data) + offset;
    if (offset >= bytes_of(input.type, input.shape)) {
      key[position] = 0;  // a guard or a requirement on its size will object
    } else if (input.on_host) {
      key[position] = read_scalar(input.type, element).integer;
    } else {
      execution_.need_host("reading a size from an input on the GPU");
      mailbox = execution_.mailbox(static_cast<int64_t>(count * sizeof(int64_t)));
      KILN_CUDA(cuMemcpyDtoHAsync, mailbox + position * sizeof(int64_t), device_address(element), size_of(input.type),
                execution_.stream);
    }
  }
  if (!mailbox) return;
  KILN_CUDA(cuStreamSynchronize, execution_.stream);
  for (size_t position = 0; position < count; ++position) {
    const Symbol& symbol = variant.graph.symbols[variant.input_symbols[position]];
    const RunInput& input = request_.inputs[symbol.input];
    if (symbol.kind == Symbol::Kind::InputSize || input.on_host) continue;
    if (symbol.position * size_of(input.type) >= bytes_of(input.type, input.shape)) continue;
    key[position] = read_scalar(input.type, mailbox + position * sizeof(int64_t)).integer;
  }
}

void Run::report_if_hot(Replay& replay) {
  replay.next_report += std::min(replay.runs, kPersistentRuns);
  const bool complete = replay.checked == replay.binding.program().checkpoints.size();
  if (!complete || replay.runs * kHotShare < execution_.runs - replay.first_run) return;
  replay.variant->plans->note_repeats(replay.symbols, replay.runs >= kPersistentRuns);
}

void Run::read_back(Replay& replay, int stage) {
  const std::vector<SymbolRead>& reads = replay.binding.program().plan.stages[stage].reads;
  if (reads.empty()) return;
  // The mailbox mirrors the symbols.
  auto* values =
      reinterpret_cast<int64_t*>(execution_.mailbox(static_cast<int64_t>(replay.symbols.size() * sizeof(int64_t))));
  for (const SymbolRead& read : reads) {
    if (read.count == 0) continue;
    KILN_CUDA(cuMemcpyDtoHAsync, values + read.first_symbol, replay.binding.address_of(read.buffer),
              read.count * sizeof(int64_t), execution_.stream);
  }
  KILN_CUDA(cuStreamSynchronize, execution_.stream);
  for (const SymbolRead& read : reads) {
    for (int id = read.first_symbol; id < read.first_symbol + read.count; ++id) {
      if (std::exchange(replay.symbols[id], values[id]) != values[id])
        replay.checked = std::min<size_t>(replay.checked, stage + 1);
    }
  }
}

}  // namespace kiln
