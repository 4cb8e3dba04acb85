#pragma once

#include <string_view>

#include "ops/context.hpp"

namespace kiln {

// NumPy's matmul. The result has the operands' type unless another is given.
Operand matmul(Context& c, const Operand& a, const Operand& b, std::optional<DType> type = {});

// The activation that ONNX Runtime's optimiser has merged into a node, with its parameters in order.
Expr fused_activation(Context& c, const Expr& x, std::string_view name, const std::vector<float>& parameters);

}  // namespace kiln
