#pragma once

#include "ops/context.hpp"

namespace kiln {

// With the window that the node's attributes describe.
Operand average_pool(Context& c, const Operand& x);

}  // namespace kiln
