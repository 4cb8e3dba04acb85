#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.hpp"
#include "model/model.hpp"

namespace kiln {

// What a graph's structure depends on, beyond the model.
struct Assumptions {
  std::vector<int> input_ranks;  // of every input; may be empty if the model declares them all
  std::vector<int64_t> answers;  // to the open questions that lowering raised, in order
};

// Turns ONNX operators into primitives. The graph's inputs and outputs are the model's, in order, and its constants
// share the initializers' bytes.
Graph lower(const Model& model, const Assumptions& assumptions = {});

}  // namespace kiln
