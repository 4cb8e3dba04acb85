#include <algorithm>
#include <numeric>

#include "base/integer.hpp"
#include "shape/atom.hpp"

namespace kiln {
namespace {

constexpr Range kUnbounded;

// Takes the multiples of b out of a, unless that would only complicate the rest.
Division split_multiples(const Dim& a, const Dim& b) {
  const Division division = divide_polynomials(a, b);
  const bool is_one_term = b.is_constant() || (b.terms().size() == 1 && b.offset() == 0);
  if (is_one_term || division.remainder.is_constant() || provably_le(0, division.remainder)) return division;
  return {0, a};
}

// In `m * (x - d * q) + q`, where q is x / d, the two terms of q add up to one. Once m * x has gone as a multiple of b,
// this takes the rest of the remainder out too.
Division split_remainders(const Dim& a, const Dim& b) {
  if (!b.is_constant() || b.constant() < 0) return {0, a};
  Dim whole = 0;
  for (const Term& term : a.terms()) {
    if (term.coefficient >= -b.constant() || term.factors.size() != 1) continue;
    const Dim quotient = Dim::of(term.factors[0]);
    const bool stands_alone = ((a - quotient * term.coefficient).axes() & quotient.axes()) == 0;
    if (term.factors[0]->kind == AtomKind::FloorDiv && quotient.axes() != 0 && stands_alone)
      whole += quotient * floor_div(term.coefficient, b.constant());
  }
  return {whole, a - whole * b};
}

// floor_div(a, b), if it is the same whatever the axes and symbols are.
std::optional<Dim> constant_quotient(const Dim& a, const Dim& b) {
  const Range range{lower_bound(a).range().min, upper_bound(a).range().max};
  if (b.is_constant() && range.min != kUnbounded.min && range.max != kUnbounded.max) {
    const int64_t quotient = floor_div(range.min, b.constant());
    if (quotient == floor_div(range.max, b.constant())) return quotient;
  }
  if (range.min >= 0 && (range.max < b.divisor() || provably_lt(a, b))) return 0;
  if (range.max < 0 && range.min >= -b.divisor()) return -1;
  return std::nullopt;
}

Dim common_factor(const Term& term, const Dim& b) {
  Term common{std::gcd(term.coefficient % b.divisor(), b.divisor()), {}};
  if (b.terms().size() == 1 && b.offset() == 0) {
    for (const AtomPtr& factor : b.terms()[0].factors) {
      const auto same = [&](const AtomPtr& other) { return other->fingerprint == factor->fingerprint; };
      if (factor->range.min >= 0 && std::count_if(term.factors.begin(), term.factors.end(), same) >
                                        std::count_if(common.factors.begin(), common.factors.end(), same)) {
        common.factors.push_back(factor);
      }
    }
  }
  return Dim::of({std::move(common)}, 0);
}

// a / (g * h) is (a / g) / h, which is simpler when the first division leaves no trace.
std::optional<Dim> divide_in_two_steps(const Dim& a, const Dim& b) {
  for (const Term& term : a.terms()) {
    const Dim factor = common_factor(term, b);
    if (factor == 1 || factor == b) continue;
    const Division first = split_multiples(a, factor);
    if (const std::optional<Dim> carry = constant_quotient(first.remainder, factor)) {
      return floor_div(first.quotient + *carry, divide_polynomials(b, factor).quotient);
    }
  }
  return std::nullopt;
}

Range quotient_range(const Dim& a, const Dim& b) {
  const Range loose = a.range();
  const int64_t low = std::max(loose.min, lower_bound(a).range().min);
  const int64_t high = std::min(loose.max, upper_bound(a).range().max);
  const int64_t smallest = std::max(b.range().min, b.divisor());
  Range range;
  if (low != kUnbounded.min) range.min = low >= 0 && !b.is_constant() ? 0 : floor_div(low, smallest);
  if (high != kUnbounded.max) range.max = high < 0 && !b.is_constant() ? 0 : floor_div(high, smallest);
  return range;
}

}  // namespace

std::optional<Dim> divide_exactly(const Dim& a, const Dim& b) {
  const Division division = divide_polynomials(a, b);
  return b != 0 && division.remainder == 0 ? std::optional(division.quotient) : std::nullopt;
}

Dim floor_div(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return floor_div(a.constant(), b.constant());
  if (b == 0 || b == 1) return a * b;
  if (b.is_constant() && b.constant() < 0 && b.constant() != kUnbounded.min) return floor_div(-a, -b);

  const auto [whole, rest] = split_multiples(a, b);
  if (const std::optional<Dim> quotient = constant_quotient(rest, b)) return whole + *quotient;
  if (const Division more = split_remainders(rest, b); more.quotient != 0)
    return whole + more.quotient + floor_div(more.remainder, b);
  if (const std::optional<Dim> quotient = divide_in_two_steps(rest, b)) return whole + *quotient;
  return whole + make_atom(AtomKind::FloorDiv, 0, {rest, b}, quotient_range(rest, b));
}

Dim ceil_div(const Dim& a, const Dim& b) {
  if (b.is_constant() && b.constant() < 0) return -floor_div(-a, b);
  if (a.is_constant() && b.is_constant()) {
    const int64_t divisor = b.constant();
    return floor_div(a.constant(), divisor) + (divisor != 0 && a.constant() % divisor != 0 ? 1 : 0);
  }
  return floor_div(a + b - 1, b);
}

Dim mod(const Dim& a, const Dim& b) { return a - b * floor_div(a, b); }
Dim round_up(const Dim& a, const Dim& multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace kiln
