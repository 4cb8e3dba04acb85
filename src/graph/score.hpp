#pragma once

#include <optional>

#include "graph/expr.hpp"

namespace kiln {

// How far an attention's score can move when the product moves by one. Infinite if that depends on data.
double steepest_slope(const Expr& score);

// Wherever `is_clear` holds, which does not depend on the product, a score equals `bare`, which loads nothing.
struct BareScore {
  Expr bare;
  Expr is_clear;
};
// Takes off what is added to the product or chosen in its place. Nothing if that leaves a load.
std::optional<BareScore> without_mask(const Expr& score);

}  // namespace kiln
