#include "graph/score.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kiln {
namespace {

bool uses_product(const Expr& expr) {
  bool found = false;
  visit(expr, [&](const Expr& part) { found |= part.op() == Op::Result; });
  return found;
}

}  // namespace

double steepest_slope(const Expr& score) {
  constexpr double kUnknown = std::numeric_limits<double>::infinity();
  if (!uses_product(score)) return 0;
  const auto slope = [&](int operand) { return steepest_slope(score.operand(operand)); };
  const auto is_number = [&](int operand) { return score.operand(operand).op() == Op::Constant; };
  const auto size = [&](int operand) { return std::fabs(score.operand(operand).scalar().real); };
  switch (score.op()) {
    case Op::Result: return 1;
    case Op::Neg:
    case Op::Tanh: return slope(0);
    case Op::Add:
    case Op::Sub: return slope(0) + slope(1);
    case Op::Min:
    case Op::Max: return std::max(slope(0), slope(1));
    case Op::Select:
    case Op::Branch: return uses_product(score.operand(0)) ? kUnknown : std::max(slope(1), slope(2));
    case Op::Mul: return is_number(1) ? slope(0) * size(1) : is_number(0) ? slope(1) * size(0) : kUnknown;
    case Op::Div: return is_number(1) ? slope(0) / size(1) : kUnknown;
    default: return kUnknown;
  }
}

BareScore with_level_biases(const Expr& score, const LevelOfBias& level_of) {
  Expr is_clear = integer_constant(DType::Bool, 1);
  const Expr bare = rewrite(score, [&](const Expr& part) {
    const auto varies = [&](int operand) { return uses_product(part.operand(operand)); };
    if (part.op() == Op::Select && !varies(0) && varies(1) != varies(2)) {
      is_clear = is_clear & (varies(1) ? part.operand(0) : ~part.operand(0));
      return part.operand(varies(1) ? 1 : 2);
    }
    if (part.op() != Op::Add && part.op() != Op::Sub) return part;
    const int bias = varies(0) ? 1 : 0;
    if (varies(0) == varies(1) || !part.operand(bias).has_loads() || (part.op() == Op::Sub && bias == 0)) return part;
    const bool has_level = level_of && part.op() == Op::Add;
    const Expr level = has_level ? level_of(part.operand(bias)) : constant(part.type(), 0);
    is_clear = is_clear & equal(part.operand(bias), level);
    return has_level ? part.operand(1 - bias) + level : part.operand(1 - bias);
  });
  return {bare, is_clear};
}

std::optional<BareScore> without_mask(const Expr& score) {
  // What a branch guards must not be read on its own.
  bool has_guard = false;
  visit(score, [&](const Expr& part) { has_guard |= part.op() == Op::Branch && uses_product(part); });
  const BareScore unmasked = with_level_biases(score, nullptr);
  return has_guard || unmasked.bare.has_loads() ? std::nullopt : std::optional(unmasked);
}

HoistedScore hoist_loads(const Expr& score) {
  std::vector<Expr> parts;
  const Expr rest = rewrite(score, [&](const Expr& part) {
    if (!uses_product(part) || !part.has_loads()) return part;
    std::vector<Expr> operands;
    for (const Expr& operand : part.operands()) {
      if (operand.has_loads()) parts.push_back(operand);
      operands.push_back(operand.has_loads() ? result(static_cast<int>(parts.size()), operand.type()) : operand);
    }
    return part.with_operands(std::move(operands));
  });
  return {rest, parts};
}

}  // namespace kiln
