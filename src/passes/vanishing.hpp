#pragma once

#include <vector>

#include "graph/graph.hpp"

namespace kiln {

// By value: whether its underflow to zero could reach a logarithm or a divisor, and so make a result infinite or NaN.
std::vector<bool> find_values_that_must_not_vanish(const Graph& graph);

}  // namespace kiln
