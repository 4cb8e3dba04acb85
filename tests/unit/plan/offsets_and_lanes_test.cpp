#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "plan/offsets.hpp"
#include "plan/streams.hpp"

namespace kiln {
namespace {

TEST(Offsets, AChainNeedsOnlyTwoBuffers) {
  const std::vector<int64_t> sizes(6, 1000);
  const std::vector<Lifetime> lifetimes{{0, 1}, {1, 2}, {2, 3}, {3, 4}, {4, 5}, {5, 6}};
  EXPECT_EQ(assign_offsets(sizes, lifetimes).bytes, 2048);
}

TEST(Offsets, BuffersThatAreAliveTogetherNeverOverlap) {
  std::mt19937 random(1);
  for (const int longest : {1, 5, 40, 900}) {
    std::vector<int64_t> sizes;
    std::vector<Lifetime> lifetimes;
    for (int buffer = 0; buffer < 700; ++buffer) {
      const int first = static_cast<int>(random() % 500);
      sizes.push_back(static_cast<int64_t>(1 + random() % 5000));
      lifetimes.push_back({first, first + static_cast<int>(random() % longest)});
    }
    const auto [offsets, bytes] = assign_offsets(sizes, lifetimes);
    for (size_t a = 0; a < sizes.size(); ++a) {
      ASSERT_TRUE(offsets[a] >= 0 && offsets[a] % kOffsetAlignment == 0 && offsets[a] + sizes[a] <= bytes);
      for (size_t b = 0; b < a; ++b) {
        const bool together = lifetimes[a].first <= lifetimes[b].last && lifetimes[b].first <= lifetimes[a].last;
        ASSERT_FALSE(together && offsets[a] < offsets[b] + sizes[b] && offsets[b] < offsets[a] + sizes[a]);
      }
    }
  }
}

Lanes lanes_of(const std::vector<Launch>& launches, int most) {
  std::vector<const Launch*> pointers;
  for (const Launch& launch : launches) pointers.push_back(&launch);
  return assign_lanes(pointers, most);
}

TEST(Lanes, AChainStaysOnOneAndADiamondTakesTwo) {
  EXPECT_EQ(lanes_of({{.writes = {0}}, {.reads = {0}, .writes = {1}}, {.reads = {1}, .writes = {2}}}, 4).count, 1);
  const Lanes diamond =
      lanes_of({{.writes = {0}}, {.reads = {0}, .writes = {1}}, {.reads = {0}, .writes = {2}}, {.reads = {1, 2}}}, 4);
  EXPECT_EQ(diamond.count, 2);
  EXPECT_EQ(diamond.places[1].overlaps_until, 2);
  EXPECT_EQ(diamond.places[3].lane, 0);
  EXPECT_EQ(diamond.places[3].waits, std::vector{2});
}

TEST(Lanes, HazardsAndReusedMemoryAreOrdered) {
  std::mt19937 random(2);
  constexpr int kCount = 200;
  for (const int buffers : {3, 30, 300, 3000}) {
    std::vector<Launch> launches;
    const auto any = [&] { return static_cast<BufferId>(random() % buffers); };
    for (int number = 0; number < kCount; ++number) launches.push_back({.reads = {any(), any()}, .writes = {any()}});
    const Lanes lanes = lanes_of(launches, 4);

    std::vector<std::vector<bool>> follows(kCount, std::vector<bool>(kCount));
    for (int late = 0; late < kCount; ++late) {
      const Lanes::Place& place = lanes.places[late];
      for (int early = 0; early < late; ++early) {
        if (lanes.places[early].lane != place.lane && std::ranges::count(place.waits, early) == 0) continue;
        follows[late][early] = true;
        for (int other = 0; other < early; ++other)
          follows[late][other] = follows[late][other] || follows[early][other];
      }
      for (int early = 0; early < late; ++early) {
        const auto touches = [&](int launch, int writer) {
          const BufferId written = launches[writer].writes[0];
          return launches[launch].writes[0] == written || std::ranges::count(launches[launch].reads, written) > 0;
        };
        const bool needed = touches(late, early) || touches(early, late) || late > lanes.places[early].overlaps_until;
        ASSERT_TRUE(!needed || follows[late][early]) << early << " before " << late;
      }
    }
  }
}

}  // namespace
}  // namespace kiln
