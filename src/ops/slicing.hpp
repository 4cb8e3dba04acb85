#pragma once

#include <vector>

#include "ops/context.hpp"

namespace kiln {

Operand concat(Context& c, const std::vector<Operand>& parts, int axis);
// Joins tensors of one shape along a new axis.
Operand stack(Context& c, const std::vector<Operand>& parts, int axis);
// `length` positions of an axis from `first` on, which must be in range.
Operand narrow(Context& c, const Operand& x, int axis, const Dim& first, const Dim& length);
// One position of an axis, without that axis.
Operand take(Context& c, const Operand& x, int axis, const Dim& position);
std::vector<Operand> split(Context& c, const Operand& x, int axis, const Shape& lengths);

}  // namespace kiln
