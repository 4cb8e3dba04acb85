#pragma once

#include <vector>

#include "graph/group.hpp"

namespace kiln {

// What a group computes, apart from which values it does it on.
struct Problem {
  Fingerprint identity;
  std::vector<ValueId> operands;  // in the order of their first use
  std::vector<ValueId> results;
};

Problem describe_problem(const Graph& graph, const Group& group);

}  // namespace kiln
