#pragma once

#include <limits>
#include <span>
#include <string>
#include <vector>

#include "runtime/tuning/trial.hpp"

namespace kiln {

// The candidates of one problem.
struct Contest {
  const Step* step;
  int uses = 0;
  std::vector<Candidate> candidates;
  const Candidate* winner = nullptr;  // once they have been timed
};

// The least time that the plan has taken with its winners. Another process can only lengthen a time, so a tactic must
// beat this, and not only the winner's time in the same race.
class Standing {
 public:
  // Takes the plan's time with each finalist, of which the first is the winner so far. Gives the new winner's number.
  size_t judge(std::span<const double> microseconds);

 private:
  double least_ = std::numeric_limits<double>::infinity();
};

// A short kernel overlaps its neighbours, which timing it alone cannot show. So where a problem matters and other
// candidates came close to its winner, each is tried in the whole plan, and the best becomes the winner.
class Playoff {
 public:
  Playoff(const Plan& untuned, std::span<Contest> contests, std::span<const Weight> weights);

  bool is_worthwhile() const { return !close_.empty(); }
  // `kernels` are the plan's. Gives its part of the tuner's table.
  std::string run(Bench& bench, const std::vector<KernelPtr>& kernels, std::span<const int64_t> symbols);

 private:
  ProgramPtr with_winners(std::vector<KernelPtr> kernels, const Contest& open, const Candidate& tried) const;
  // Gives its rows of the table, or nothing if the plan cannot be timed.
  std::string play(Contest& contest, Bench& bench, const std::vector<KernelPtr>& kernels,
                   std::span<const int64_t> symbols);

  const Plan& untuned_;
  std::span<Contest> contests_;
  std::vector<Contest*> close_;  // the costliest first
  Standing standing_;
};

}  // namespace kiln
