#include "runtime/model/plan_set.hpp"

#include <algorithm>

#include "base/cancellation.hpp"
#include "base/error.hpp"
#include "base/parallel.hpp"

namespace kiln {
namespace {

constexpr size_t kMostPlans = 8;
constexpr size_t kSamples = 16;
// With eager specialising, a size stays free once it has had more values than this.
constexpr size_t kMostEagerValues = 4;
// A tuning that was interrupted goes on after a pause, which doubles each time.
constexpr double kFirstPauseMs = 500;
constexpr int kMostDoublings = 7;

}  // namespace

PlanSet::PlanSet(const Graph& graph, const std::vector<Weight>& weights, const ModelOptions& options, PlanMaker& maker,
                 Background& background, const Logger& logger, std::string label)
    : graph_(graph),
      weights_(weights),
      options_(options),
      maker_(maker),
      background_(background),
      logger_(logger),
      label_(std::move(label)),
      mode_(graph.open_question ? Specialize::None : options.specialize) {}

void PlanSet::start(int threads, std::span<const int64_t> typical_symbols) {
  typical_symbols_.assign(typical_symbols.begin(), typical_symbols.end());
  if (mode_ != Specialize::None) {
    for (Specialty& specialty : maker_.recall(graph_)) {
      const std::lock_guard lock(mutex_);
      if (mode_ == Specialize::Lazy || entries_.empty()) add_entry(std::move(specialty), false);
    }
  }
  const bool has_one_shape = std::ranges::none_of(graph_.symbols, comes_from_input);
  const bool needs_generic = mode_ != Specialize::Eager && (entries_.empty() || !has_one_shape);
  parallel_for(2, needs_generic && !entries_.empty() ? threads : 1, [&](size_t job) {
    if (job == 0 && needs_generic) generic(false, threads);
    if (job == 1 && !entries_.empty()) restore(*entries_.front(), threads);
  });
}

void PlanSet::anticipate(std::span<const std::vector<int64_t>> shapes, std::weak_ptr<const void> owner) {
  owner_ = std::move(owner);
  for (size_t number = 1; number < entries_.size(); ++number) {
    post([this, entry = entries_[number]] { restore(*entry, options_.planning_threads()); });
  }
  for (const std::vector<int64_t>& symbols : shapes) specialize(symbols, false, false);
}

ProgramPtr PlanSet::choose(std::span<const int64_t> symbols, bool wide_indices, bool capturing) {
  const int threads = options_.compile_threads;
  if (wide_indices) return generic(true, threads);
  ProgramPtr program;
  if (mode_ != Specialize::None) {
    std::unique_lock lock(mutex_);
    const EntryPtr known = best_entry(symbols, mode_ == Specialize::Eager);
    if (!known || (mode_ == Specialize::Lazy && known->specialty.free_count(graph_) > 0)) {
      lock.unlock();
      std::unique_lock eager_lock(eager_mutex_, std::defer_lock);
      if (mode_ == Specialize::Eager) eager_lock.lock();
      lock.lock();
      const EntryPtr entry = !known && best_entry(symbols, false) ? nullptr : entry_for_new_shape(symbols);
      lock.unlock();
      if (entry) begin(entry, capturing);
      lock.lock();
    }
    if (const EntryPtr entry = best_entry(symbols, true)) {
      program = entry->program;
      resume_tuning_if_due(entry);
      widen_if_due(entry);
    }
  }
  if (!program) program = generic(false, threads);
  return fits_narrow_indices(program->checkpoints.front(), symbols) ? program : generic(true, threads);
}

void PlanSet::note_repeats(std::span<const int64_t> symbols, bool persistent) { specialize(symbols, true, persistent); }

void PlanSet::specialize(std::span<const int64_t> symbols, bool has_run, bool may_evict) {
  if (mode_ == Specialize::None) return;
  std::unique_lock lock(mutex_);
  const EntryPtr known = best_entry(symbols, false);
  if (known && known->specialty.free_count(graph_) == 0) return resume_tuning_if_due(known);
  const EntryPtr entry = add_entry(Specialty::exact(graph_, symbols, has_run), may_evict);
  lock.unlock();
  if (entry) begin(entry, false);
}

ProgramPtr PlanSet::make_now(const Specialty& specialty, bool tune) {
  if (mode_ == Specialize::None) return choose(specialty.symbols, false, false);
  const std::lock_guard eager_lock(eager_mutex_);
  std::unique_lock lock(mutex_);
  for (const EntryPtr& known : entries_) {
    const bool is_same = known->specialty.sources == specialty.sources && known->specialty.serves(specialty.symbols);
    if (is_same && known->program && (known->finished || !tune)) return known->program;
  }
  const EntryPtr entry = add_entry(specialty, true);
  lock.unlock();
  make(*entry, tune);
  lock.lock();
  return entry->program;
}

void PlanSet::tune_waiting_plans() {
  std::unique_lock lock(mutex_);
  std::vector<EntryPtr> waiting;
  for (const EntryPtr& entry : entries_) {
    if (std::exchange(entry->waits_for_tuning, false)) waiting.push_back(entry);
  }
  lock.unlock();
  for (const EntryPtr& entry : waiting) try_to_make(*entry, true);
}

PlanSet::EntryPtr PlanSet::best_entry(std::span<const int64_t> symbols, bool only_ready) {
  EntryPtr best;
  for (const EntryPtr& entry : entries_) {
    if ((only_ready && !entry->program) || !entry->specialty.serves(symbols)) continue;
    if (!best || entry->specialty.free_count(graph_) < best->specialty.free_count(graph_)) best = entry;
  }
  if (best) best->last_used = ++clock_;
  return best;
}

PlanSet::EntryPtr PlanSet::add_entry(Specialty specialty, bool may_evict) {
  if (entries_.size() >= kMostPlans) {
    const auto oldest = std::ranges::min_element(entries_, {}, &Entry::last_used);
    if (!may_evict) return nullptr;
    entries_.erase(oldest);
  }
  entries_.push_back(std::make_shared<Entry>(Entry{std::move(specialty), format("{}plan{}", label_, ++entries_made_)}));
  entries_.back()->last_used = ++clock_;
  return entries_.back();
}

// A stream of new shapes gets one plan, in which what keeps changing is free, and another if less does later.
PlanSet::EntryPtr PlanSet::entry_for_new_shape(std::span<const int64_t> symbols) {
  if (options_.deterministic) return add_entry(Specialty::exact(graph_, symbols, false), true);
  if (samples_.size() == kSamples) samples_.erase(samples_.begin());
  samples_.emplace_back(symbols.begin(), symbols.end());
  if (mode_ == Specialize::Eager) return add_entry(Specialty::covering(graph_, samples_, kMostEagerValues), true);
  if (samples_.size() < kSamples) return nullptr;
  // The plan is tuned for the last sample, so that should be a middling one.
  std::vector<std::vector<int64_t>> samples = std::exchange(samples_, {});
  std::ranges::sort(samples);
  std::swap(samples[kSamples / 2], samples.back());
  Specialty specialty = Specialty::covering(graph_, samples, 1);
  const bool is_covered = std::ranges::any_of(entries_, [&](const EntryPtr& entry) {
    return entry->specialty.free_count(graph_) <= specialty.free_count(graph_) &&
           std::ranges::all_of(samples, [&](const auto& sample) { return entry->specialty.serves(sample); });
  });
  return is_covered ? nullptr : add_entry(std::move(specialty), false);
}

void PlanSet::resume_tuning_if_due(const EntryPtr& entry) {
  if (!entry->waits_for_tuning || !background_.may_tune()) return;
  const double pause_ms = kFirstPauseMs * (1 << std::clamp(entry->interruptions - 1, 0, kMostDoublings));
  if (entry->since_interruption.milliseconds() < pause_ms) return;
  entry->waits_for_tuning = false;
  post([this, entry] { try_to_make(*entry, true); });
}

void PlanSet::widen_if_due(const EntryPtr& entry) {
  if (!maker_.planner().would_widen(entry->program->plan) || std::exchange(entry->is_widening, true)) return;
  post([this, entry] {
    const std::lock_guard eager_lock(eager_mutex_);
    std::unique_lock lock(mutex_);
    const Specialty specialty = entry->specialty;
    const ProgramPtr before = entry->program;
    lock.unlock();
    ProgramPtr program = maker_.restore(graph_, specialty, entry->label, options_.planning_threads(), before->kind);
    logger_.log(Severity::Info, "Made {} again, with fp32 sums for the steps that keep leaving fp16's range.",
                entry->label);
    lock.lock();
    entry->is_widening = false;
    if (entry->program == before) entry->program.swap(program);  // unless a tuner was faster
    ++version_;
  });
}

ProgramPtr PlanSet::generic(bool wide_indices, int threads) {
  const std::lock_guard lock(generic_mutex_);
  ProgramPtr& program = generic_[wide_indices ? 1 : 0];
  if (!program) {
    const Facts facts{.typical_symbols = typical_symbols_, .wide_indices = wide_indices};
    program = maker_.make_generic(graph_, facts, label_ + (wide_indices ? "wide" : "generic"), threads);
  }
  return program;
}

void PlanSet::begin(const EntryPtr& entry, bool capturing) {
  if (mode_ == Specialize::Eager) return try_to_make(*entry, !options_.work_stream || !capturing);
  post([this, entry] { try_to_make(*entry, background_.may_tune()); });
}

void PlanSet::post(std::function<void()> job) {
  background_.jobs.post([owner = owner_, job = std::move(job)] {
    if (const auto alive = owner.lock()) job();
  });
}

void PlanSet::try_to_make(Entry& entry, bool may_tune) {
  try {
    make(entry, may_tune);
  } catch (const Error& error) {
    note_failure(entry, error);
  } catch (const Cancelled&) {
    // A later run starts over.
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [&](const EntryPtr& other) { return other.get() == &entry; });
    throw;
  }
}

void PlanSet::note_failure(Entry& entry, const Error& error) {
  std::unique_lock lock(mutex_);
  const bool is_first = entry.interruptions == 0;
  const bool may_pass = error.kind() == ErrorKind::OutOfMemory && !options_.deterministic;
  if (may_pass) {
    ++entry.interruptions;
    entry.since_interruption = {};
    entry.waits_for_tuning = true;
  }
  lock.unlock();
  logger_.log(is_first || !may_pass ? Severity::Warning : Severity::Info,
              "A faster plan could not be made, so a slower one stays in use: {}", error.what());
}

// Only the thread that makes an entry changes its specialty and its tuning, and gives it a first program.
void PlanSet::make(Entry& entry, bool may_tune) {
  const Stopwatch watch;
  const bool tunes = may_tune && options_.tune;
  Specialty specialty = entry.specialty;
  Tuning tuning = maker_.make({graph_, weights_, entry.label, tunes, mode_ == Specialize::Lazy && !entry.program,
                               entry.tuning.settled, [&](ProgramPtr program) { publish(entry, std::move(program)); }},
                              specialty);
  const bool is_tuned = tunes && tuning.is_complete;
  if (tuning.is_complete) tuning.settled.clear();
  {
    const std::lock_guard lock(mutex_);
    entry.specialty = std::move(specialty);
    entry.interruptions += tuning.is_complete ? 0 : 1;
    entry.since_interruption = {};
    std::swap(entry.tuning, tuning);
    entry.waits_for_tuning = options_.tune && !is_tuned;
    entry.finished = !entry.waits_for_tuning;
  }
  remember();
  logger_.log(Severity::Info, "Made the {} {} in {:.0f} ms.", is_tuned ? "tuned" : "specialized", entry.label,
              watch.milliseconds());
}

void PlanSet::restore(Entry& entry, int threads) {
  try {
    publish(entry, maker_.restore(graph_, entry.specialty, entry.label, threads));
    const std::lock_guard lock(mutex_);
    entry.finished = true;
  } catch (const Error& error) {
    note_failure(entry, error);
  }
}

void PlanSet::publish(Entry& entry, ProgramPtr program) {
  const std::lock_guard lock(mutex_);
  entry.program.swap(program);
  ++version_;
}

void PlanSet::remember() {
  std::unique_lock lock(mutex_);
  std::vector<EntryPtr> entries = entries_;
  std::ranges::sort(entries, std::greater{}, &Entry::last_used);
  std::vector<Specialty> specialties;
  // Half of the places stay free for the next process's own shapes.
  for (const EntryPtr& entry : entries) {
    if (entry->finished && specialties.size() < kMostPlans / 2) specialties.push_back(entry->specialty);
  }
  lock.unlock();
  maker_.remember(graph_, specialties);
}

}  // namespace kiln
