#pragma once

#include <functional>
#include <vector>

#include "graph/group.hpp"
#include "kernels/ranking.hpp"

// Which nodes share a kernel.
namespace kiln {

// Puts every node in a group, with the maps and reductions that cost its anchor nothing. The groups are in an order in
// which they can run.
std::vector<Group> form_groups(const Graph& graph, bool fuse, const TypicalSizes& typical);

// Joins groups where a kernel exists for the whole and the cost model expects it to be faster.
void merge_groups(const Graph& graph, std::vector<Group>& groups, const KernelSettings& settings, Rankings& rankings);

// Leaves a value in a concatenation, where the same kernels would store both, and a slice in its source.
void nest_values(Graph& graph, std::vector<Group>& groups, bool specialized);

// Whether the product or the stencil that makes a tensor would take statistics of its channels, given as a Rows group,
// beside those that have passed the test before. It is for the graph as it is now.
std::function<bool(const Group&)> test_for_column_statistics(const Graph& graph, const KernelSettings& settings);

}  // namespace kiln
