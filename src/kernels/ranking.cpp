#include "kernels/ranking.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <sstream>

#include "base/parallel.hpp"

namespace kiln {
namespace {

// Gives false, and erases nothing, if that would leave nothing.
bool erase_unless_all(std::vector<size_t>& order, const std::function<bool(size_t)>& is_unwanted) {
  if (std::ranges::all_of(order, is_unwanted)) return false;
  std::erase_if(order, is_unwanted);
  return true;
}

// Whether a kernel would move many bytes on fewer than half of the processors. A generic plan's guess at its sizes may
// be far too large, so there this is asked of the smallest that have so many bytes.
bool starves(const Resources& resources, const Problem& problem, const Machine& machine) {
  constexpr double kLeastShare = 1.0 / 32;
  const bool is_guessed = !problem.settings.specialized && !product(problem.group.extents).is_constant();
  const double share = (kManyBytes - resources.weight_bytes) / std::max(resources.activation_bytes, 1.0);
  if (!is_guessed && share >= 1) return false;
  return 2 * resources.blocks * (is_guessed ? std::max(share, kLeastShare) : 1) < machine.processors;
}

// The app waits while a generic plan compiles. Where sizes are fixed another soon replaces it, so it trades some speed
// for shorter code.
bool prefers_short_code(const Problem& problem) {
  return !problem.settings.specialized && problem.group.kind == Group::Kind::Tiles && has_constant_sizes(problem);
}

// In microseconds. A product's code is about what one warp runs outside its loop and in one turn of it. A kernel that
// takes long would lose more by a small tile than compiling gains.
double price_of_code(const RankedTactic& each) {
  constexpr double kInstructionsToDouble = 3000;
  constexpr double kMostMicroseconds = 20;
  const Resources& resources = each.tactic.resources;
  const double instructions = (resources.once + resources.turn).instructions / resources.warps();
  return std::min(each.estimate.microseconds, kMostMicroseconds) * instructions / kInstructionsToDouble;
}

}  // namespace

bool has_words(const std::string& name, const std::string& words) {
  std::istringstream stream(words);
  const std::string padded = " " + name + " ";
  for (std::string word; stream >> word;) {
    if (padded.find(" " + word + " ") == std::string::npos) return false;
  }
  return true;
}

Ranking rank_tactics(const Problem& problem, const Target& target, const TacticRules& rules) {
  constexpr double kVariantPenalty = 0.2;
  constexpr double kMostPaidForBlocks = 1.5;
  constexpr double kShareForCopies = 1.0 / 16;
  std::vector<RankedTactic> all;
  std::vector<std::string> kinds;
  std::vector<double> keys;
  const bool weighs_code = prefers_short_code(problem);
  for (const Tactic& tactic : offer(problem, target)) {
    TacticName name = name_of(tactic.config);
    if (problem.group.columns) name.kind += " totals";
    all.push_back({tactic, name.text(), estimate(tactic.resources, target.machine)});
    kinds.push_back(name.kind);
    keys.push_back(all.back().estimate.microseconds + (weighs_code ? price_of_code(all.back()) : 0));
  }

  Ranking ranking;
  std::vector<size_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  ranking.is_all_disabled = !erase_unless_all(order, [&](size_t number) {
    return std::ranges::any_of(rules.disabled,
                               [&](const std::string& words) { return has_words(all[number].name, words); });
  });
  if (rules.workspace_bytes > 0) {
    const double most_bytes = kShareForCopies * static_cast<double>(rules.workspace_bytes);
    erase_unless_all(order, [&](size_t number) { return all[number].tactic.resources.copy_bytes > most_bytes; });
  }
  ranking.matches_filter = !has_words(kWavefrontWord, rules.filter) && erase_unless_all(order, [&](size_t number) {
    return !has_words(all[number].name + " " + kWavefrontWord, rules.filter);
  });

  const auto sort = [&] { std::ranges::stable_sort(order, {}, [&](size_t number) { return keys[number]; }); };
  sort();
  std::map<std::string, int> seen;
  for (const size_t number : order) keys[number] *= 1 + kVariantPenalty * seen[kinds[number]]++;
  sort();
  // A starved kernel is far slower than estimated if sizes or latencies differ. The tuner still tries it.
  auto fullest = order.begin();
  for (auto each = order.begin(); each != order.end(); ++each) {
    const Resources& so_far = all[*fullest].tactic.resources;
    if (!starves(so_far, problem, target.machine)) break;
    if (all[*each].tactic.resources.blocks > so_far.blocks &&
        all[*each].estimate.microseconds < kMostPaidForBlocks * all[order[0]].estimate.microseconds) {
      fullest = each;
    }
  }
  if (fullest != order.begin()) std::rotate(order.begin(), fullest, fullest + 1);
  for (const size_t number : order) ranking.tactics.push_back(std::move(all[number]));
  return ranking;
}

const Ranking& Rankings::of(const Problem& problem) {
  const auto known = known_.find(problem.identity);
  return known != known_.end() ? known->second : known_[problem.identity] = rank_tactics(problem, target_, rules_);
}

void Rankings::rank_together(std::span<const Problem* const> problems, int threads) {
  std::vector<const Problem*> unknown;
  std::ranges::copy_if(problems, std::back_inserter(unknown),
                       [&](const Problem* problem) { return !known_.contains(problem->identity); });
  std::vector<Ranking> rankings(unknown.size());
  parallel_for(unknown.size(), threads,
               [&](size_t number) { rankings[number] = rank_tactics(*unknown[number], target_, rules_); });
  for (size_t number = 0; number < unknown.size(); ++number)
    known_[unknown[number]->identity] = std::move(rankings[number]);
}

}  // namespace kiln
