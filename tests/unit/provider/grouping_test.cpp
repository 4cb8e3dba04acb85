#include "model/grouping.hpp"

#include <gtest/gtest.h>

#include <random>

namespace kiln::provider {
namespace {

using Groups = std::vector<std::vector<int>>;

// Whether the graph has no cycle once each group is one node.
bool can_be_ordered(const std::vector<GroupingNode>& nodes, const Groups& groups) {
  std::vector<size_t> step(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) step[i] = i;
  for (const auto& group : groups) {
    for (const int member : group) step[member] = group.front();
  }
  std::vector<size_t> depth(nodes.size());
  for (size_t round = 0; round <= nodes.size(); ++round) {
    const auto before = depth;
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (const int producer : nodes[i].producers) {
        if (step[producer] != step[i]) depth[step[i]] = std::max(depth[step[i]], depth[step[producer]] + 1);
      }
    }
    if (depth == before) return true;
  }
  return false;
}

TEST(Grouping, JoinsBranchesThatOnlyFollowADeclinedNode) {
  EXPECT_EQ(group_claimed_nodes({{true, {}}, {false, {}}, {true, {1}}, {true, {0, 2}}, {false, {3}}}),
            (Groups{{0, 2, 3}}));
}

TEST(Grouping, SplitsWhereAPathLeavesAndReturns) {
  EXPECT_EQ(group_claimed_nodes({{true, {}}, {false, {0}}, {true, {0}}, {true, {1, 2}}}), (Groups{{0, 2}, {3}}));
}

TEST(Grouping, RandomGraphsGetGroupsThatCanBeOrderedAndCannotBeJoined) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<GroupingNode> nodes(2 + random() % 20);
    size_t claimed = 0;
    for (size_t i = 0; i < nodes.size(); ++i) {
      nodes[i].is_claimed = random() % 3 != 0;
      claimed += nodes[i].is_claimed ? 1 : 0;
      for (auto links = random() % 3; i > 0 && links > 0; --links)
        nodes[i].producers.push_back(static_cast<int>(random() % i));
    }
    const Groups groups = group_claimed_nodes(nodes);
    ASSERT_TRUE(can_be_ordered(nodes, groups));
    for (size_t a = 0; a < groups.size(); ++a) {
      ASSERT_FALSE(groups[a].empty());
      claimed -= groups[a].size();
      for (size_t b = a + 1; b < groups.size(); ++b) {
        Groups joined = groups;
        joined[a].insert(joined[a].end(), groups[b].begin(), groups[b].end());
        joined[b].clear();
        ASSERT_FALSE(can_be_ordered(nodes, joined));
      }
    }
    ASSERT_EQ(claimed, 0U);
  }
}

}  // namespace
}  // namespace kiln::provider
