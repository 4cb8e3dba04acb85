#include "eval/evaluate.hpp"

#include <unordered_map>

#include "base/error.hpp"
#include "graph/scalar.hpp"

namespace kiln {
namespace {

class Evaluator {
 public:
  explicit Evaluator(std::span<const int64_t> symbols) : symbols_(symbols) {}

  Scalar value_of(const Expr& expr) {
    // A shallow expression is cheaper to evaluate again than to look up. A deep one may share subexpressions so much
    // that it is exponential as a tree.
    constexpr int kShallow = 6;
    if (expr.depth() <= kShallow) return compute_value(expr);
    if (const auto found = memo_.find(expr.fingerprint()); found != memo_.end()) return found->second;
    const Scalar value = compute_value(expr);
    memo_.emplace(expr.fingerprint(), value);
    return value;
  }

 private:
  Scalar compute_value(const Expr& expr) {
    switch (expr.op()) {
      case Op::Constant: return expr.scalar();
      case Op::Index: return {DType::I64, expr.dim().evaluate(symbols_)};
      case Op::Load:
      case Op::Result:
      case Op::Custom:
      case Op::Check: fail(ErrorKind::Internal, "The host cannot evaluate {}", expr.to_string());
      case Op::Cast: return convert(value_of(expr.operand(0)), expr.storage_type());
      case Op::Bitcast: return reinterpret(value_of(expr.operand(0)), expr.type());
      case Op::Select:
      case Op::Branch: return value_of(expr.operand(value_of(expr.operand(0)).integer != 0 ? 1 : 2));
      default: break;
    }
    if (expr.operands().size() == 1) return compute(expr.op(), value_of(expr.operand(0)));
    return compute(expr.op(), value_of(expr.operand(0)), value_of(expr.operand(1)));
  }

  std::span<const int64_t> symbols_;
  std::unordered_map<Fingerprint, Scalar, Fingerprint::Hasher> memo_;
};

}  // namespace

Scalar evaluate(const Expr& expr, std::span<const int64_t> symbols) { return Evaluator(symbols).value_of(expr); }

}  // namespace kiln
