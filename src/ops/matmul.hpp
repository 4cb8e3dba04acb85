#pragma once

#include <string_view>

#include "ops/context.hpp"

namespace kiln {

// NumPy's matmul.
Operand matmul(Context& c, const Operand& a, const Operand& b);

// The activation that ONNX Runtime's optimiser has merged into a node, with its parameters in order.
Expr fused_activation(Context& c, const Expr& x, std::string_view name, const std::vector<float>& parameters);

}  // namespace kiln
