#include "runtime/tuning/tuner.hpp"

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>

#include "base/cancellation.hpp"
#include "base/error.hpp"
#include "base/parallel.hpp"
#include "base/stopwatch.hpp"
#include "runtime/tuning/playoff.hpp"
#include "target/resources_text.hpp"

namespace kiln {
namespace {

// A smaller gain is within the noise of measuring.
constexpr double kLeastGain = 0.98;
// A problem that the plan has this often is worth more candidates.
constexpr int kManyUses = 12;
// Kernels with activations this large fill the GPU by themselves, so that overlap buys little for its memory.
constexpr int64_t kMostBytesForBranches = int64_t{64} << 20;

// The sizes of a step's tensors, and every size that its kernels are told.
Fingerprint sizes_of(const Step& step, const Plan& plan, std::span<const int64_t> symbols) {
  Fingerprint key;
  const auto add = [&](const Dim& size) { key = key.then(size.evaluate(symbols)); };
  for (const auto* tensors : {&step.operands, &step.results}) {
    for (const auto& [id, type] : *tensors) add(plan.buffers[id].bytes);
  }
  for (const Launch& launch : step.launches) {
    std::ranges::for_each(launch.grid, add);
    for (const Argument& argument : launch.arguments) {
      if (const auto* integer = std::get_if<IntegerArgument>(&argument)) add(integer->value);
      if (const auto* divisor = std::get_if<DivisorArgument>(&argument)) add(divisor->divisor);
      if (const auto* map = std::get_if<TensorMapArgument>(&argument)) std::ranges::for_each(map->sizes, add);
    }
  }
  return key;
}

// Gives false if the work ended for want of memory, or to leave its memory to others.
bool had_memory_for(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Bench::GaveWay&) {
    return false;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::OutOfMemory) throw;
    return false;
  }
}

}  // namespace

// One call of `tune`.
class Tuner::Search {
 public:
  Search(const TuningTask& task, Tuner& tuner) : task_(task), tuner_(tuner), logger_(tuner.diagnostics_.logger()) {}

  Tuning run() {
    find_problems();
    if (contests_.empty()) return std::move(tuning_);
    load_candidates();

    std::string table;
    const bool has_ended = had_memory_for([&] {
      Bench bench(tuner_.options_, tuner_.kernels_, tuner_.allocator_, tuner_.gate_, task_.weights,
                  weights_exceed_l2());
      for (Contest& contest : contests_) {
        const std::string rows = settle(contest, bench);
        logger_.log(Severity::Verbose, "Tuning {}", rows);
        table += rows + "\n";
      }
      if (tuning_.is_complete && tuner_.options_.cuda_graphs) table += play_off(bench);
    });
    if (!has_ended) tuning_.is_complete = false;
    tuner_.diagnostics_.dump(task_.label + ".tuning.txt", table);
    if (tuner_.diagnostics_.dumps()) tuner_.diagnostics_.dump(task_.label + ".timings.txt", timings());
    return std::move(tuning_);
  }

 private:
  // A problem with free sizes is tuned for the ones at hand.
  Fingerprint cache_key(const Step& step) const {
    return tuner_.planner_.key().then(step.problem->identity).then(sizes_of(step, task_.untuned, task_.symbols));
  }

  std::optional<std::string> known_tactic(const Step& step) const {
    const Fingerprint key = cache_key(step);
    if (const auto settled = task_.settled.find(key); settled != task_.settled.end()) return settled->second;
    std::optional<std::string> cached = tuner_.cache_.load(key);
    if (cached) ++tuner_.diagnostics_.counters.tuning_cache_hits;
    return cached;
  }

  void adopt(const Step& step, const std::string& tactic) {
    tuning_.tactics.erase(step.problem->identity);
    if (tactic != step.tactic) tuning_.tactics[step.problem->identity] = tactic;
    tuning_.settled[cache_key(step)] = tactic;
  }

  void record_winner(const Contest& contest) {
    adopt(*contest.step, contest.winner->tactic);
    tuner_.cache_.store(cache_key(*contest.step), contest.winner->tactic);
  }

  std::string play_off(Bench& bench) {
    Playoff playoff(task_.untuned, contests_, task_.weights);
    if (!playoff.is_worthwhile()) return "";
    const std::vector<KernelPtr> kernels = tuner_.kernels_.load(task_.untuned.kernels, 1);
    std::ranges::copy(kernels, std::back_inserter(tuning_.kernels));
    std::string table = playoff.run(bench, kernels, task_.symbols);
    for (const Contest& contest : contests_) {
      if (contest.winner && contest.winner->tactic != tuning_.settled.at(cache_key(*contest.step)))
        record_winner(contest);
    }
    return table;
  }

  void find_problems() {
    constexpr size_t kCached = -1;
    std::map<Fingerprint, size_t> seen;
    for (size_t stage = 0; stage < std::min(task_.stages, task_.untuned.stages.size()); ++stage) {
      for (const Step& step : task_.untuned.stages[stage].steps) {
        if (step.tactic_count < 2) continue;
        const auto [entry, added] = seen.try_emplace(step.problem->identity, contests_.size());
        if (const auto cached = added ? known_tactic(step) : std::nullopt) {
          adopt(step, *cached);
          entry->second = kCached;
        } else if (added) {
          contests_.push_back({&step});
        }
        if (entry->second != kCached) ++contests_[entry->second].uses;
      }
    }
  }

  // The first is the untuned plan's.
  void load_candidates() {
    const Target& target = tuner_.planner_.target();
    const TacticRules rules = tuner_.planner_.compile_options().tactics;
    const int threads = tuner_.options_.planning_threads();
    std::vector<Ranking> rankings(contests_.size());
    parallel_for(contests_.size(), threads, [&](size_t number) {
      rankings[number] = rank_tactics(*contests_[number].step->problem, target, rules);
    });

    struct Job {
      const Step& step;
      const RankedTactic& tactic;
      Candidate& candidate;
    };
    std::vector<Job> jobs;
    for (size_t number = 0; number < contests_.size(); ++number) {
      Contest& contest = contests_[number];
      const int usual = std::min(contest.step->tactic_count, tuner_.options_.tuning_candidates);
      contest.candidates.resize(
          std::min(contest.step->tactic_count, usual + (contest.uses < kManyUses ? 0 : usual / 2)));
      for (size_t rank = 0; rank < contest.candidates.size(); ++rank)
        jobs.push_back({*contest.step, rankings[number].tactics[rank], contest.candidates[rank]});
    }
    parallel_for(jobs.size(), threads, [&](size_t number) {
      const auto& [step, tactic, candidate] = jobs[number];
      try {
        candidate = load(step, tactic.tactic);
      } catch (const Error& error) {
        candidate.failure = error.what();
        candidate.lacks_memory = error.kind() == ErrorKind::OutOfMemory;
      }
      candidate.tactic = tactic.name;
      candidate.estimate = tactic.estimate.microseconds;
      candidate.resources = tactic.tactic.resources;
    });
    for (const Job& job : jobs) {
      if (job.candidate.program) std::ranges::copy(job.candidate.program->kernels, std::back_inserter(tuning_.kernels));
    }
  }

  Candidate load(const Step& step, const Tactic& tactic) const {
    throw_if_cancelled();
    Candidate candidate(step, generate(*step.problem, tactic, tuner_.planner_.target()));
    for (Kernel& kernel : candidate.plan.kernels)
      kernel.carve_out_percent = task_.untuned.carve_out_for(tactic.resources, tuner_.planner_.target().machine);
    std::vector<KernelPtr> kernels = tuner_.kernels_.load(candidate.plan.kernels, 1);
    candidate.program = std::make_shared<Program>(std::move(candidate.plan), std::move(kernels));
    return candidate;
  }

  // Activations need their share of it too.
  bool weights_exceed_l2() const {
    int64_t bytes = 0;
    for (const Weight& weight : task_.weights) bytes += weight.bytes;
    const int l2_bytes = tuner_.planner_.target().machine.l2_bytes;
    return bytes > l2_bytes - l2_bytes / 8;
  }

  // Gives the problem's part of the table.
  std::string settle(Contest& contest, Bench& bench) {
    const Step& step = *contest.step;
    std::string rows = format("{} (used {} times, {} tactics, problem {})\n", step.origins, contest.uses,
                              step.tactic_count, step.problem->identity.hex().substr(0, 8));
    const Candidate& first = contest.candidates.front();
    if (!first.failure.empty() && !first.lacks_memory) return rows + format("  not tuned: {}\n", first.failure);
    // The best of some candidates must not be recorded as the best of all.
    const Bench::Outcome outcome = std::ranges::any_of(contest.candidates, &Candidate::lacks_memory)
                                       ? Bench::Outcome::NoMemory
                                       : bench.compare(task_.untuned, step, contest.candidates, task_.symbols);
    if (outcome == Bench::Outcome::TooLarge) return rows + "  not tuned: it needs more memory than tuning may use\n";
    if (outcome == Bench::Outcome::NoMemory) {
      tuning_.is_complete = false;
      return rows + "  not tuned yet: too little memory is free\n";
    }

    const Candidate* best = &first;
    for (const Candidate& candidate : contest.candidates) {
      if (!candidate.failure.empty()) {
        logger_.log(Severity::Warning, "The tactic {} is not used for {}: {}", candidate.tactic, step.origins,
                    candidate.failure);
      } else if (candidate.microseconds <
                 std::min(best->microseconds, kLeastGain * first.microseconds - first.uncertainty)) {
        best = &candidate;
      }
    }
    contest.winner = best;
    record_winner(contest);
    ++tuner_.diagnostics_.counters.problems_tuned;
    for (const Candidate& candidate : contest.candidates)
      rows += row(candidate, &candidate - &first, &candidate == best);
    return rows;
  }

  static std::string row(const Candidate& candidate, ptrdiff_t rank, bool chosen) {
    if (!candidate.failure.empty())
      return format("  {:2}  refused  {}  {}\n", rank, candidate.tactic, candidate.failure);
    const std::string kernels = join(candidate.program->kernels, ", ", [](const KernelPtr& kernel) {
      return format("{} registers={} shared={} local={}", kernel->name, kernel->registers, kernel->shared_bytes,
                    kernel->local_bytes);
    });
    return format("{} {:2} {:9.2f} us  (estimate {:.2f})  {}  [{}]\n", chosen ? '*' : ' ', rank, candidate.microseconds,
                  candidate.estimate, candidate.tactic, kernels);
  }

  // What the cost model is fitted to.
  std::string timings() const {
    const Machine& machine = tuner_.planner_.target().machine;
    std::string text = format("{} {} {}\n", machine.processors, machine.warps, machine.shared_bytes);
    for (const Contest& contest : contests_) {
      for (const Candidate& candidate : contest.candidates) {
        if (candidate.microseconds == 0) continue;
        text += format("{} {} {:.3f} {} | {}\n", contest.step->problem->identity.hex(), contest.uses,
                       candidate.microseconds, to_text(candidate.resources), candidate.tactic);
      }
    }
    return text;
  }

  const TuningTask& task_;
  Tuner& tuner_;
  const Logger& logger_;
  std::vector<Contest> contests_;
  Tuning tuning_;
};

Tuning Tuner::tune(const TuningTask& task) {
  const Stopwatch watch;
  Tuning tuning = Search(task, *this).run();
  allocator_.trim();
  diagnostics_.counters.tuning_us += watch.microseconds();
  return tuning;
}

bool Tuner::branches_pay(const ProgramPtr& in_line, const ProgramPtr& branched, std::span<const Weight> weights,
                         std::span<const int64_t> symbols) {
  const auto scratch_bytes = [&](const ProgramPtr& program) {
    BoundProgram binding(program);
    binding.resize(0, symbols);
    return binding.scratch_bytes(0);
  };
  if (scratch_bytes(branched) - scratch_bytes(in_line) > kMostBytesForBranches) return false;
  const Stopwatch watch;
  std::vector<double> times;
  // Without memory there are no times, and branches would take yet more of it.
  had_memory_for([&] {
    times = Bench(options_, kernels_, allocator_, gate_, weights, false)
                .race(std::array{in_line, branched}, symbols, Bench::Start::Idle);
  });
  allocator_.trim();
  diagnostics_.counters.tuning_us += watch.microseconds();
  if (times.empty()) return false;
  diagnostics_.logger().log(Severity::Info, "The plan takes {:.1f} us in one line, and {:.1f} us on {} branches.",
                            times[0], times[1], branched->sections[0].lanes.count);
  return times[1] < kLeastGain * times[0];
}

}  // namespace kiln
