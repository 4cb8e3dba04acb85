#include "model/grouping.hpp"

#include <algorithm>

namespace kiln {

// A node's group is the most times that any path to it steps from a claimed node to another kind. A path that does so
// n times meets n + 1 groups in any valid split, so no split has fewer.
std::vector<std::vector<int>> group_claimed_nodes(const std::vector<GroupingNode>& nodes) {
  std::vector<std::vector<int>> groups;
  std::vector<size_t> departures(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const int producer : nodes[i].producers) {
      const bool departs = nodes[producer].is_claimed && !nodes[i].is_claimed;
      departures[i] = std::max(departures[i], departures[producer] + (departs ? 1 : 0));
    }
    if (!nodes[i].is_claimed) continue;
    groups.resize(std::max(groups.size(), departures[i] + 1));
    groups[departures[i]].push_back(static_cast<int>(i));
  }
  return groups;
}

std::vector<int> give_up_separated_partners(std::vector<GroupingNode>& nodes) {
  std::vector<int> given_up;
  for (bool changed = true; changed;) {
    std::vector<int> group_of(nodes.size(), -1);
    const std::vector<std::vector<int>> groups = group_claimed_nodes(nodes);
    for (size_t group = 0; group < groups.size(); ++group) {
      for (const int member : groups[group]) group_of[member] = static_cast<int>(group);
    }
    const size_t before = given_up.size();
    for (int node = 0; node < std::ssize(nodes); ++node) {
      for (const int partner : nodes[node].partners) {
        if (group_of[node] == group_of[partner]) continue;
        for (const int separated : {node, partner}) {
          if (nodes[separated].is_claimed) given_up.push_back(separated);
          nodes[separated].is_claimed = false;
          group_of[separated] = -1;
        }
      }
    }
    changed = given_up.size() > before;
  }
  return given_up;
}

}  // namespace kiln
