#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

// When guessing tokens pays. A run's width is the number of tokens that each conversation has in it.
namespace kiln {

inline constexpr int kWidestRun = 16;

// The chance that a guess is right, given that those before it were. Recent ones count most.
class Acceptance {
 public:
  void note(bool accepted);
  double rate() const { return accepted_ / tried_; }
  bool was_right() const { return was_right_; }  // the latest

 private:
  double accepted_ = 1.5;
  double tried_ = 2.5;
  bool was_right_ = false;
};

// One conversation of a batch.
struct Prospect {
  int pending = 1;  // its tokens that the model has yet to read
  int guesses = 0;  // at most
  Acceptance acceptance;

  int guesses_in(int width) const;
};

struct Outlook {
  std::vector<Prospect> batch;
  int widest = 1;
};

class SpeculationPolicy {
 public:
  // `guess_cost` is the time that a draft takes for a token, as a share of the model's. It is 0 for n-grams.
  SpeculationPolicy(double guess_cost, bool is_forced) : guess_cost_(guess_cost), is_forced_(is_forced) {}

  // The power of two that promises the most tokens in a given time. A conversation with more pending runs apart.
  int choose_width(const Outlook& outlook);
  // Chooses a width of one for a round that will not be timed, unless it would choose another or needs that time.
  bool goes_on_plainly(const Outlook& outlook, bool gets_times);
  // For a round of one run of the model, in which a draft guessed so many tokens in turn.
  void note_time(int batch, int width, int guesses, double microseconds);

 private:
  // A time may be that of a plan that has since been replaced, or include a wait, so the least of a few counts.
  struct Times {
    std::array<double, 3> latest{};
    size_t count = 0;
    int64_t expiry = 0;  // a round
  };
  std::optional<double> known_time(int batch, int width) const;
  double cost(std::span<const Prospect> batch, int width) const;  // in runs of one token
  bool should_probe(std::span<const Prospect> batch, int width) const;

  double guess_cost_;
  bool is_forced_;
  std::map<std::pair<int, int>, Times> times_;  // by batch and width, without the draft's share
  int64_t round_ = 0;
  int plain_rounds_ = 0;
  int rounds_since_plain_ = 0;
};

}  // namespace kiln
