#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "graph/expr.hpp"

namespace kiln {

// One position along an axis that an interpolation reads.
struct Tap {
  Expr position;  // I64
  Expr weight;
  Expr exists;  // null if it always does. A tap that does not exist reads zero.
};

using Taps = std::vector<Tap>;

// The weighted sum over every combination of one tap for each axis. `read` gets a position for each axis.
Expr interpolate(std::span<const Taps> axes, const std::function<Expr(const std::vector<Expr>&)>& read);

// Keys' cubic kernel with parameter `a`, at a distance of at most 2.
Expr cubic_kernel(const Expr& distance, double a);
// The weights of the positions -1, 0, 1 and 2 for a point at `fraction`.
std::array<Expr, 4> cubic_weights(const Expr& fraction, double a);

}  // namespace kiln
