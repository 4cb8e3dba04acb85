#pragma once

#include "kernels/kernel_writer.hpp"

namespace kiln {

// Adds the launches for a node whose primitive is one of graph/dense_primitives.hpp.
void generate_dense(const Node& node, StepContext& context);

}  // namespace kiln
