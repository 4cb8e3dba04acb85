#include "generation/speculation.hpp"

#include <gmock/gmock.h>

#include <random>

#include "generation/ngrams.hpp"

namespace kiln {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

TEST(Ngrams, TheLongestMatchWinsAndThenTheLatest) {
  EXPECT_THAT(continue_ngram(std::vector{1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3}, 2), ElementsAre(4, 5));
  EXPECT_THAT(continue_ngram(std::vector{2, 3, 4, 5, 2, 3, 6, 1, 2, 3}, 2), ElementsAre(6, 1));
  EXPECT_THAT(continue_ngram(std::vector{1, 2, 1, 2}, 5), ElementsAre(1, 2, 1, 2, 1));
  EXPECT_THAT(continue_ngram(std::vector{1, 2, 3, 2}, 2), IsEmpty());
  EXPECT_THAT(continue_ngram(std::vector{1}, 2), IsEmpty());
}

// A GPU on which a run of one token takes 1.
struct World {
  double token_cost = 0;  // of each further one in a run
  double guess_cost = 0;
  double acceptance = 0;
  bool has_state = false;
};

// Tokens in a unit of time.
double speed(const World& world, double assumed_guess_cost) {
  constexpr int kTokens = 8000;
  std::mt19937 random(1);
  std::bernoulli_distribution is_right(world.acceptance);
  SpeculationPolicy policy(assumed_guess_cost, false);
  Acceptance acceptance;
  double time = 0;
  int pending = 1;
  for (int tokens = 0; tokens < kTokens; ++tokens) {
    const Prospect prospect{pending, 7, acceptance};
    const int width = policy.choose_width({{prospect}, world.has_state ? kWidestRun : 8});
    const int guesses = prospect.guesses_in(width);
    const double duration = 1 + world.token_cost * (std::max(width, pending) - 1) + guesses * world.guess_cost;
    time += duration;
    if (pending <= width) policy.note_time(1, width, guesses, duration);
    int accepted = 0;
    while (accepted < guesses && is_right(random)) ++accepted;
    for (int number = 0; number < std::min(accepted + 1, guesses); ++number) acceptance.note(number < accepted);
    if (guesses == 0 && world.guess_cost == 0) acceptance.note(is_right(random));
    tokens += accepted;
    pending = world.has_state && pending + accepted < width ? pending + accepted + 1 : 1;
  }
  return kTokens / time;
}

TEST(SpeculationPolicy, GainsWhereGuessesHold) {
  EXPECT_GT(speed({0.035, 0, 0.9}, 0), 4.2);
  EXPECT_GT(speed({0.035, 0.15, 0.8}, 0.15), 1.75);
  EXPECT_GT(speed({0.035, 0.1, 0.8, true}, 0.15), 1.6);
}

TEST(SpeculationPolicy, LosesLittleWhereGuessesFail) {
  for (const bool has_state : {false, true}) {
    for (const double acceptance : {0.0, 0.05, 0.2}) {
      EXPECT_GT(speed({0.035, 0, acceptance, has_state}, 0), 0.98) << acceptance << has_state;
      EXPECT_GT(speed({0.035, 0.3, acceptance, has_state}, 0.3), 0.97) << acceptance << has_state;
    }
  }
}

TEST(SpeculationPolicy, LosesLittleWhereRunsCostMoreThanAssumed) {
  EXPECT_GT(speed({1, 0, 0.6}, 0), 0.97);
  EXPECT_GT(speed({0.035, 1, 0.6}, 0.1), 0.97);
}

}  // namespace
}  // namespace kiln
