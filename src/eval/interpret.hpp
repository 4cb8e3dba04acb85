#pragma once

#include <span>
#include <vector>

#include "graph/graph.hpp"

// A plain, slow interpreter of primitives: the reference against which passes and kernels are tested. It ignores
// strides, sums floats in double precision, and is strict: a load out of range is an internal error. A broken
// requirement or a failed Check is an InvalidArgument error with its message.
namespace kiln {

// Every guard of the graph must hold.
std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs);

// The value of the graph's open question.
int64_t answer_open_question(const Graph& graph, std::span<const Tensor> inputs);

}  // namespace kiln
