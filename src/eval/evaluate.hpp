#pragma once

#include <cstdint>
#include <span>

#include "graph/expr.hpp"

namespace kiln {

// The value of an expression that has no loads, axes, results or checks.
Scalar evaluate(const Expr& expr, std::span<const int64_t> symbols);

}  // namespace kiln
