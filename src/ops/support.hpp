#pragma once

#include <optional>
#include <span>
#include <string>

#include "model/model.hpp"

namespace kiln {

// The reason why Kiln declines a node, or nothing if it runs it. The types are those of the node's inputs and outputs,
// with Undefined for an omitted one. Nodes in the bodies of a control-flow node are the caller's to ask about.
// A sequence or an optional is Undefined too, and the caller keeps it from crossing a partition's border.
std::optional<std::string> why_unsupported(const ModelNode& node, std::span<const DType> input_types,
                                           std::span<const DType> output_types);

}  // namespace kiln
