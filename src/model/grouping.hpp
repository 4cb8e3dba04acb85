#pragma once

#include <vector>

namespace kiln {

struct GroupingNode {
  bool is_claimed = false;
  std::vector<int> producers;      // earlier nodes
  std::vector<int> partners = {};  // the producers of values that cannot pass from one group to another
};

// Splits the claimed nodes into as few groups as can each run as one step: no path leaves a group and comes back.
// The groups, and the nodes in each, are in topological order. Takes linear time.
std::vector<std::vector<int>> group_claimed_nodes(const std::vector<GroupingNode>& nodes);

// Gives up nodes until every claimed one is in the same group as its partners. Returns those that it gave up.
std::vector<int> give_up_separated_partners(std::vector<GroupingNode>& nodes);

}  // namespace kiln
