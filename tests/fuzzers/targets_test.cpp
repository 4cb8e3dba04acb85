// Keeps the fuzzers' targets in working order where there is no libFuzzer.
#include <gtest/gtest.h>

#include "base/error.hpp"
#include "target.hpp"

namespace kiln::fuzz {
namespace {

class Targets : public testing::TestWithParam<size_t> {};

TEST_P(Targets, AcceptTheirSampleAndSomeOfItsMutations) {
  const FuzzTarget& target = *all_targets()[GetParam()];
  const std::string sample = target.sample();
  ASSERT_TRUE(target.run(sample));
  constexpr int kRounds = 300;
  int accepted = 0;
  std::string input = sample;
  for (int round = 0; round < kRounds; ++round) {
    SCOPED_TRACE(round);
    Random random(round);
    input = target.mutate(round % 3 == 0 ? sample : input, round % 2 == 0 ? "" : sample, random);
    accepted += target.run(input) ? 1 : 0;
  }
  EXPECT_GT(accepted, kRounds / 20);
  EXPECT_LT(accepted, kRounds - kRounds / 20);
}

INSTANTIATE_TEST_SUITE_P(Fuzzing, Targets, testing::Range<size_t>(0, 5),
                         [](const auto& test) { return std::string(all_targets()[test.param]->name); });

// The sample's symbols are the rows of two inputs, an element, a size derived from that, and one that is read back.
TEST(Records, ThatNoRunCouldHaveLeftAreIgnored) {
  EXPECT_TRUE(kCacheTarget.run("r5 0 0 0 0 1\n5 -1\n5 -1\n1 -1\n1 3\n0 4\n"));
  for (const char* record : {
           "r5 0 0 0 0 1\n5 -1\n5 -1\n1 -1\n2 3\n0 4\n",    // the derived size is wrong
           "r5 0 0 0 0 1\n5 -1\n4 -1\n1 -1\n1 3\n0 4\n",    // the rows do not broadcast
           "r5 0 0 0 0 1\n-5 -1\n-5 -1\n1 -1\n1 3\n0 4\n",  // or are negative
           "r5 0 0 0 0 1\n5 -1\n5 0\n1 -1\n1 3\n0 4\n",     // a free size equals a fixed one
           "r5 0 0 0 0 0\n5 -1\n5 -1\n1 -1\n1 3\n0 4\n",    // there is no lane
       }) {
    EXPECT_FALSE(kCacheTarget.run(record)) << record;
  }
}

TEST(Records, GiveNoTableOfSizesToAPlanThatReadsBack) {
  EXPECT_TRUE(kCacheTarget.run("r5 0 0 0 1 1\n5 -1\n5 -1\n1 -1\n1 3\n0 4\n"));
}

TEST(Findings, AreInternalErrorsButNotRefusals) {
  EXPECT_FALSE(accepts([] { fail(ErrorKind::InvalidArgument, "a refusal"); }));
  EXPECT_THROW(accepts([] { KILN_ASSERT(false); }), Finding);
}

}  // namespace
}  // namespace kiln::fuzz
