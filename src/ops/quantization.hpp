#pragma once

#include "ops/context.hpp"

namespace kiln {

// A number as a float of 8 or 4 bits, as the node's `saturate` and `round_mode` ask.
Expr narrowed(const Context& c, const Expr& value, DType type);

}  // namespace kiln
