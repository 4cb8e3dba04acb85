#include "generation/speculation.hpp"

#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

constexpr double kAcceptanceDecay = 0.95;
// Until a width has been timed: what each further token of a run costs, as a share of the first.
constexpr double kCostOfToken = 0.035;
constexpr double kLeastGain = 1.02;
// A width is timed anew after so many rounds for each plain round that trying it may waste.
constexpr int kMemoryRounds = 512;
constexpr int kRoundsBetweenPlain = 384;
// Only running a draft shows that it has become useful. That may take this share of the time.
constexpr double kProbingShare = 0.015;

double expected_tokens(std::span<const Prospect> batch, int width) {
  double tokens = 0;
  for (const Prospect& each : batch) {
    for (int guess = 0; guess <= each.guesses_in(width); ++guess) tokens += std::pow(each.acceptance.rate(), guess);
  }
  return tokens;
}

int most_guesses(std::span<const Prospect> batch, int width) {
  int most = 0;
  for (const Prospect& each : batch) most = std::max(most, each.guesses_in(width));
  return most;
}

}  // namespace

void Acceptance::note(bool accepted) {
  accepted_ = kAcceptanceDecay * accepted_ + (accepted ? 1 : 0);
  tried_ = kAcceptanceDecay * tried_ + 1;
  was_right_ = accepted;
}

int Prospect::guesses_in(int width) const { return std::clamp(width - pending, 0, guesses); }

std::optional<double> SpeculationPolicy::known_time(int batch, int width) const {
  const auto found = times_.find({batch, width});
  if (found == times_.end() || round_ > found->second.expiry) return std::nullopt;
  const auto& [latest, count, expiry] = found->second;
  // One time alone may include making a graph.
  if (count < 2) return std::nullopt;
  return std::ranges::min(std::span(latest).first(std::min(count, latest.size())));
}

void SpeculationPolicy::note_time(int batch, int width, int guesses, double microseconds) {
  Times& times = times_[{batch, width}];
  if (round_ > times.expiry) times.count = 0;
  const double plain = known_time(batch, 1).value_or(microseconds);
  const double runs = std::clamp<double>(microseconds / plain, 1, kWidestRun);
  times.expiry = round_ + std::llround(kMemoryRounds * runs);
  times.latest[times.count++ % times.latest.size()] = microseconds / (1 + guesses * guess_cost_);
}

double SpeculationPolicy::cost(std::span<const Prospect> batch, int width) const {
  const int size = static_cast<int>(batch.size());
  const auto apart = std::ranges::count_if(batch, [&](const Prospect& each) { return each.pending > width; });
  if (apart == size) return size;
  const std::optional<double> plain = known_time(size, 1);
  const std::optional<double> wide = known_time(size, width);
  const double run = plain && wide ? *wide / *plain : 1 + kCostOfToken * size * (width - 1);
  return static_cast<double>(apart) + run * (1 + most_guesses(batch, width) * guess_cost_);
}

// A probe that has paid for itself is repeated at once. One after a pause also has the draft read what it has missed.
bool SpeculationPolicy::should_probe(std::span<const Prospect> batch, int width) const {
  const double extra = cost(batch, width) / cost(batch, 1) - 1;
  const auto right = std::ranges::count_if(batch, [](const Prospect& each) { return each.acceptance.was_right(); });
  const bool has_paid = plain_rounds_ == 0 && static_cast<double>(right) > extra * static_cast<double>(batch.size());
  return has_paid || plain_rounds_ * kProbingShare >= std::max(extra, 0.0) + guess_cost_;
}

bool SpeculationPolicy::goes_on_plainly(const Outlook& outlook, bool gets_times) {
  if (gets_times && !is_forced_ && !known_time(static_cast<int>(outlook.batch.size()), 1)) return false;
  SpeculationPolicy trial = *this;
  if (trial.choose_width(outlook) > 1) return false;
  *this = std::move(trial);
  return true;
}

int SpeculationPolicy::choose_width(const Outlook& outlook) {
  const auto& [batch, widest] = outlook;
  ++round_;
  int best = 1;
  int narrowest = 1;  // with a guess
  double best_rate = kLeastGain * expected_tokens(batch, 1) / cost(batch, 1);
  for (int width = 2; width <= widest; width *= 2) {
    if (most_guesses(batch, width) == most_guesses(batch, width / 2)) continue;
    if (narrowest == 1) narrowest = width;
    const double rate = expected_tokens(batch, width) / cost(batch, width);
    if (!is_forced_ && rate <= best_rate) continue;
    best = width;
    best_rate = rate;
  }
  if (is_forced_) return best;

  if (best == 1 && guess_cost_ > 0 && should_probe(batch, narrowest)) best = narrowest;
  // A few plain rounds in a row keep the time of one token known.
  constexpr int kPlainInARow = 3;
  if (round_ <= kPlainInARow || rounds_since_plain_ >= kRoundsBetweenPlain) best = 1;
  plain_rounds_ = best == 1 ? plain_rounds_ + 1 : 0;
  rounds_since_plain_ = plain_rounds_ >= kPlainInARow ? 0 : rounds_since_plain_ + 1;
  return best;
}

}  // namespace kiln
