#include "ops/host_symbols.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/format.hpp"

namespace kiln {
namespace {

// Exporters compute sizes in int32 and in floats too. Reading that arithmetic as exact keeps such sizes comparable with
// others, which decides whether a broadcast or a reshape is free.
struct Ratio {
  Dim numerator;
  int64_t denominator = 1;

  bool is_exact_in_binary() const { return std::has_single_bit(static_cast<uint64_t>(denominator)); }
};

constexpr int64_t kLargestDenominator = 1 << 12;
constexpr int kDeepestFormula = 14;

bool is_wide(DType type) {
  return type == DType::I32 || type == DType::I64 || type == DType::F32 || type == DType::F64;
}

std::optional<Ratio> ratio_of_constant(const Scalar& scalar) {
  if (!is_float(scalar.type)) return Ratio{scalar.integer};
  for (int64_t denominator = 1; denominator <= 256; denominator *= 2) {
    const double scaled = scalar.real * static_cast<double>(denominator);
    if (std::fabs(scaled) < 65536 && scaled == std::floor(scaled)) {
      return Ratio{static_cast<int64_t>(scaled), denominator};
    }
  }
  return std::nullopt;
}

Dim truncated_quotient(const Dim& a, const Dim& positive) {
  if (provably_le(0, a)) return floor_div(a, positive);
  return floor_div(max(a, 0), positive) - floor_div(max(-a, 0), positive);
}

std::optional<Ratio> quotient_of(const Expr& expr, const Ratio& a, const Ratio& b) {
  if (!is_float(expr.type())) {
    if (!provably_le(0, b.numerator)) return std::nullopt;
    const Dim quotient = truncated_quotient(a.numerator, b.numerator);
    if (expr.op() == Op::Div) return Ratio{quotient};
    return Ratio{a.numerator - quotient * b.numerator};
  }
  if (expr.op() == Op::Rem || !b.numerator.is_constant()) return std::nullopt;
  const int64_t divisor = b.numerator.constant();
  if (divisor <= 0 || divisor > kLargestDenominator) return std::nullopt;
  return Ratio{a.numerator * b.denominator, a.denominator * divisor};
}

std::optional<Ratio> combine(const Expr& expr, const Ratio& a, const Ratio& b) {
  // A third has been rounded by now. Only rounding it to a whole number can still be told from the exact result.
  if (!a.is_exact_in_binary() || !b.is_exact_in_binary()) return std::nullopt;
  const int64_t common = std::max(a.denominator, b.denominator);
  if (common > kLargestDenominator) return std::nullopt;
  const Dim left = a.numerator * (common / a.denominator);
  const Dim right = b.numerator * (common / b.denominator);
  switch (expr.op()) {
    case Op::Add: return Ratio{left + right, common};
    case Op::Sub: return Ratio{left - right, common};
    case Op::Min: return Ratio{min(left, right), common};
    case Op::Max: return Ratio{max(left, right), common};
    case Op::Mul:
      if (is_unwieldy(a.numerator) || is_unwieldy(b.numerator)) return std::nullopt;
      return Ratio{a.numerator * b.numerator, a.denominator * b.denominator};
    case Op::Div:
    case Op::Rem: return quotient_of(expr, a, b);
    default: return std::nullopt;
  }
}

std::optional<Ratio> ratio_of(const Expr& expr) {
  if (expr.is_dim()) return Ratio{expr.dim()};
  if (!is_wide(expr.type())) return std::nullopt;
  if (expr.op() == Op::Constant) return ratio_of_constant(expr.scalar());
  if (expr.operands().empty() || expr.operands().size() > 2) return std::nullopt;

  const std::optional<Ratio> x = ratio_of(expr.operand(0));
  if (!x) return std::nullopt;
  if (expr.operands().size() == 2) {
    const std::optional<Ratio> y = ratio_of(expr.operand(1));
    return y ? combine(expr, *x, *y) : std::nullopt;
  }
  switch (expr.op()) {
    case Op::Cast:
      if (!is_wide(expr.storage_type())) return std::nullopt;
      if (is_float(expr.type()) || x->denominator == 1) return x;
      return Ratio{truncated_quotient(x->numerator, x->denominator)};
    case Op::Neg: return Ratio{-x->numerator, x->denominator};
    case Op::Floor: return Ratio{floor_div(x->numerator, x->denominator)};
    case Op::Ceil: return Ratio{ceil_div(x->numerator, x->denominator)};
    default: return std::nullopt;
  }
}

// Takes the number of atoms that evaluating a Dim visits off `left`, and stops early below zero.
void count_atoms(const Dim& dim, int& left) {
  for (const Term& term : dim.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (--left < 0) return;
      for (const Dim& operand : atom->operands) count_atoms(operand, left);
    }
  }
}

}  // namespace

bool is_unwieldy(const Dim& dim) {
  constexpr int kDeepest = 32;
  constexpr size_t kMostTerms = 128;
  int left = 1024;
  count_atoms(dim, left);
  return left < 0 || dim.depth() > kDeepest || dim.terms().size() > kMostTerms;
}

Dim HostSymbols::to_dim(const Expr& expr, Range range) {
  const Expr formula = cast(expr, DType::I64);
  if (formula.is_dim()) return formula.dim();
  const std::optional<Ratio> ratio = formula.depth() <= kDeepestFormula ? ratio_of(formula) : std::nullopt;
  if (!ratio || is_unwieldy(ratio->numerator)) return derive(formula, range);
  require({equal(formula, Expr(ratio->numerator)),
           "A size of {} is too large for the 32-bit arithmetic in which the model computes it",
           {ratio->numerator}});
  return ratio->numerator;
}

Dim HostSymbols::tamed_size(const Dim& size) { return is_unwieldy(size) ? derive(size, size.range()) : size; }

Expr HostSymbols::through_symbol(const Expr& expr) {
  return from_symbol_bits(derive(to_symbol_bits(expr), range_of_symbol_bits(expr.type())), expr.type());
}

void HostSymbols::require(Requirement requirement) {
  if (requirement.condition.is_constant(1) || !required_.insert(requirement.condition.fingerprint()).second) return;
  graph_.requirements.push_back(std::move(requirement));
}

Dim HostSymbols::derive(const Expr& formula, Range range) {
  const auto [entry, is_new] = derived_.try_emplace(formula.fingerprint().then(static_cast<uint64_t>(range.min)));
  if (is_new) entry->second = graph_.add_symbol({.kind = Symbol::Kind::Derived, .formula = formula}, range);
  return entry->second;
}

Expr to_symbol_bits(const Expr& element) {
  if (element.type() == DType::F64) return bitcast(element, DType::I64);
  return cast(element.type() == DType::F32 ? bitcast(element, DType::I32) : element, DType::I64);
}

Expr from_symbol_bits(const Dim& bits, DType type) {
  if (type == DType::F64) return bitcast(bits, type);
  return is_float(type) ? bitcast(cast(bits, DType::I32), DType::F32) : cast(bits, type);
}

Range range_of_symbol_bits(DType type) {
  if (type == DType::Bool) return {0, 1};
  if (bits_of(type) == 64) return {};
  const int64_t values = int64_t{1} << (8 * size_of(compute_type(type)));
  return is_float(type) || is_signed(type) ? Range{-values / 2, values / 2 - 1} : Range{0, values - 1};
}

}  // namespace kiln
