#include "runtime/tuning/playoff.hpp"

#include <algorithm>

#include "base/format.hpp"

namespace kiln {
namespace {

// Runs wait while a whole plan is timed, and longer ones have long kernels anyway.
constexpr double kLongestPlanMicroseconds = 1500;
constexpr size_t kLeastSteps = 16;
constexpr double kLeastShare = 0.02;
constexpr size_t kMostPlayoffs = 10;
constexpr size_t kMostPasses = 2;
constexpr double kClose = 1.2;
constexpr size_t kMostFinalists = 6;
constexpr double kLeastGain = 0.997;

double microseconds_of(const Contest& contest) {
  return contest.winner ? contest.uses * contest.winner->microseconds : 0;
}

// The winner comes first.
std::vector<const Candidate*> finalists_of(const Contest& contest) {
  std::vector<const Candidate*> finalists{contest.winner};
  for (const Candidate& each : contest.candidates) {
    if (&each != contest.winner && each.failure.empty() && each.microseconds < kClose * contest.winner->microseconds)
      finalists.push_back(&each);
  }
  std::ranges::sort(finalists.begin() + 1, finalists.end(), {}, &Candidate::microseconds);
  finalists.resize(std::min(finalists.size(), kMostFinalists));
  return finalists;
}

}  // namespace

size_t Standing::judge(std::span<const double> microseconds) {
  least_ = std::min(least_, microseconds[0]);
  const auto best = std::ranges::min_element(microseconds);
  if (*best >= kLeastGain * least_) return 0;
  least_ = *best;
  return best - microseconds.begin();
}

Playoff::Playoff(const Plan& untuned, std::span<Contest> contests, std::span<const Weight> weights)
    : untuned_(untuned), contests_(contests) {
  if (!can_race(untuned, weights)) return;
  const std::vector<Step>& steps = untuned.stages[0].steps;
  double estimated = 0;
  for (const Step& step : steps) estimated += step.estimate.microseconds;
  double measured = 0;
  for (const Contest& contest : contests) measured += microseconds_of(contest);
  const double total = std::max(estimated, measured);
  const auto has_bands = [](const Step& step) { return !step.bands.empty(); };
  if (steps.size() < kLeastSteps || total > kLongestPlanMicroseconds || std::ranges::any_of(steps, has_bands)) return;
  for (Contest& contest : contests) {
    if (microseconds_of(contest) > kLeastShare * total && finalists_of(contest).size() > 1) close_.push_back(&contest);
  }
  std::ranges::stable_sort(close_, std::greater(), [](const Contest* contest) { return microseconds_of(*contest); });
  close_.resize(std::min(close_.size(), kMostPlayoffs));
}

ProgramPtr Playoff::with_winners(std::vector<KernelPtr> kernels, const Contest& open, const Candidate& tried) const {
  Plan plan{.buffers = untuned_.buffers, .stages = untuned_.stages, .reports = untuned_.reports};
  for (const Contest& contest : contests_) {
    const Candidate* const chosen = &contest == &open ? &tried : contest.winner;
    if (!chosen || chosen->tactic == contest.step->tactic) continue;
    const auto first_kernel = static_cast<int>(kernels.size());
    std::ranges::copy(chosen->program->kernels, std::back_inserter(kernels));
    for (Step& step : plan.stages[0].steps) {
      if (step.problem != contest.step->problem) continue;
      step.launches = plan.place(chosen->code, step);
      for (Launch& launch : step.launches) launch.kernel += first_kernel;
    }
  }
  return std::make_shared<Program>(std::move(plan), std::move(kernels));
}

std::string Playoff::play(Contest& contest, Bench& bench, const std::vector<KernelPtr>& kernels,
                          std::span<const int64_t> symbols) {
  const std::vector<const Candidate*> finalists = finalists_of(contest);
  std::vector<ProgramPtr> programs;
  for (const Candidate* finalist : finalists) programs.push_back(with_winners(kernels, contest, *finalist));
  const std::vector<double> times = bench.race(programs, symbols, Bench::Start::BehindRun);
  if (times.empty()) return "";
  contest.winner = finalists[standing_.judge(times)];
  std::string rows = format("The whole plan, with these for {}\n", contest.step->origins);
  for (size_t number = 0; number < times.size(); ++number) {
    rows += format("  {} {:9.2f} us  {}\n", finalists[number] == contest.winner ? '>' : ' ', times[number],
                   finalists[number]->tactic);
  }
  return rows + "\n";
}

// A new winner changes what suits its neighbours, so the others then play again.
std::string Playoff::run(Bench& bench, const std::vector<KernelPtr>& kernels, std::span<const int64_t> symbols) {
  std::string table;
  size_t end = close_.size();
  for (size_t turn = 0; turn < std::min(end, kMostPasses * close_.size()); ++turn) {
    Contest& contest = *close_[turn % close_.size()];
    const Candidate* const before = contest.winner;
    const std::string rows = play(contest, bench, kernels, symbols);
    if (rows.empty()) break;
    table += rows;
    if (contest.winner != before) end = turn + close_.size();
  }
  return table;
}

}  // namespace kiln
