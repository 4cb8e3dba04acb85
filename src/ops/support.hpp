#pragma once

#include <optional>
#include <span>
#include <string>

#include "model/model.hpp"

namespace kiln {

// What the model says about an input beyond its type. It decides whether a loop is short enough to unroll.
struct InputFacts {
  std::optional<std::vector<int64_t>> shape;  // as declared, with -1 for a free size
  std::optional<Tensor> constant;
};

// The reason why Kiln declines a node, or nothing if it runs it. The types are those of the node's inputs and outputs,
// with Undefined for an omitted one. Nodes in the bodies of a control-flow node are the caller's to ask about.
// A sequence or an optional is Undefined too, and the caller keeps it from crossing a partition's border.
// The host can drive a loop of any length in a model that has neither.
std::optional<std::string> why_unsupported(const ModelNode& node, std::span<const DType> input_types,
                                           std::span<const DType> output_types, std::span<const InputFacts> facts = {},
                                           bool host_may_drive_loops = false);

}  // namespace kiln
