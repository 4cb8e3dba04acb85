#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "graph/expr.hpp"

namespace kiln {

// How far an attention's score can move when the product moves by one. Infinite if that depends on data.
double steepest_slope(const Expr& score);

// Wherever `is_clear` holds, which does not depend on the product, a score equals `bare`.
struct BareScore {
  Expr bare;
  Expr is_clear;
};
// Takes off what is added to the product or chosen in its place. Nothing if that leaves a load.
std::optional<BareScore> without_mask(const Expr& score);
// For such a score: an added bias is clear where it has the level that this gives it, in place of zero.
using LevelOfBias = std::function<Expr(const Expr& bias)>;
BareScore with_level_biases(const Expr& score, const LevelOfBias& level_of);

// For a score that does not use the key's axis: what it loads can be computed once for each query.
struct HoistedScore {
  Expr score;  // in which result n + 1 stands for part n
  std::vector<Expr> parts;
};
HoistedScore hoist_loads(const Expr& score);

}  // namespace kiln
