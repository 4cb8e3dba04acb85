#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "kernels/tactic.hpp"
#include "target/estimate.hpp"

namespace kiln {

// What the app has said about tactics, mostly by the words of their names.
struct TacticRules {
  // Of a problem's tactics, only those that have all these words are used, if there are any such.
  std::string filter;
  // A tactic that has all the words of one of these is used only where there is no other.
  std::vector<std::string> disabled;
  // What the activations should fit in, or 0. A tactic whose copies of operands take much of it counts as disabled.
  int64_t workspace_bytes = 0;
};

// Names no tactic, and so may stand beside any: it forces or prevents running steps in bands.
inline constexpr const char* kWavefrontWord = "wavefront";

bool has_words(const std::string& name, const std::string& words);

struct RankedTactic {
  Tactic tactic;
  std::string name;
  Estimate estimate;
};

struct Ranking {
  // Cheapest first, but with the near variants of a better tactic held back.
  std::vector<RankedTactic> tactics;
  bool matches_filter = false;
  bool is_all_disabled = false;
};

Ranking rank_tactics(const Problem& problem, const Target& target, const TacticRules& rules);

// Ranks each problem of one plan once.
class Rankings {
 public:
  Rankings(const Target& target, const TacticRules& rules) : target_(target), rules_(rules) {}

  const Target& target() const { return target_; }
  const Ranking& of(const Problem& problem);
  // So that `of` finds them. They must differ.
  void rank_together(std::span<const Problem* const> problems, int threads);

 private:
  const Target& target_;
  const TacticRules& rules_;
  std::map<Fingerprint, Ranking> known_;
};

}  // namespace kiln
