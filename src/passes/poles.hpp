#pragma once

#include <vector>

#include "graph/graph.hpp"

namespace kiln {

// What keeps a value's loss of range or digits from reaching a pole, such as a logarithm's or a division's, and so from
// making a result infinite or NaN. Each includes those before it.
enum class Care : uint8_t {
  None,
  Stored,      // it is stored in fp32, since it may round to the constant that it is subtracted from
  Computed,    // so is what it is made from, back to a bias or an epsilon
  Throughout,  // and beyond those, which a later ReLU or subtraction may take away again
};

std::vector<Care> find_care_against_poles(const Graph& graph);  // by value

}  // namespace kiln
