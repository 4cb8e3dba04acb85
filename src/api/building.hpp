#pragma once

#include <optional>
#include <string>

#include "model/engine_file.hpp"

namespace kiln {

// Throws if a profile names what is no input, or contradicts an input's shape.
void check_profiles(const std::vector<Profile>& profiles, const Model& model);

// Why Kiln declines a node of `model` or one in its bodies, as far as that shows without inferring types.
std::optional<std::string> why_declined(const ModelNode& node, const Model& model);
// Throws, naming the nodes that Kiln declines and the inputs that it cannot take.
void require_supported(const Model& model);

}  // namespace kiln
