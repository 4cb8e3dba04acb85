#include "provider/grouping.hpp"

#include <algorithm>

namespace kiln::provider {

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

}  // namespace kiln::provider
