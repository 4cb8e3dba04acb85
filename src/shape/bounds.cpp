#include <algorithm>

#include "shape/atom.hpp"

namespace kiln {
namespace {

Dim bound(const Dim& dim, bool upper);

Dim range_bound(const Dim& dim, bool upper) { return upper ? dim.range().max : dim.range().min; }

bool is_huge(const Dim& dim) { return dim.offset() >= int64_t{1} << 61 || dim.offset() <= -(int64_t{1} << 61); }

// Nothing where the bound is not finite.
using Bound = std::optional<Dim>;

Bound finite(const Dim& dim) { return is_huge(dim) ? Bound() : dim; }

Bound atom_bound(const AtomPtr& atom, bool upper) {
  if (atom->kind == AtomKind::Axis) return upper ? atom->operands[0] - 1 : 0;
  const bool is_monotonic = atom->kind == AtomKind::Min || atom->kind == AtomKind::Max ||
                            (atom->kind == AtomKind::FloorDiv && atom->operands[1].axes() == 0);
  if (is_monotonic) {
    std::vector<Dim> operands{bound(atom->operands[0], upper), bound(atom->operands[1], upper)};
    if (!is_huge(operands[0]) && !is_huge(operands[1])) return with_operands(*atom, std::move(operands));
  }
  return finite(upper ? atom->range.max : atom->range.min);
}

// `varying` is a product of atoms.
Bound product_bound(const Dim& varying, bool upper) {
  const std::vector<AtomPtr>& factors = varying.terms()[0].factors;
  if (factors.size() == 1) return atom_bound(factors[0], upper);
  if (!upper || std::any_of(factors.begin(), factors.end(), [](const AtomPtr& atom) { return atom->range.min < 0; })) {
    return finite(range_bound(varying, upper));
  }
  Dim product = 1;
  for (const AtomPtr& factor : factors) {
    const Bound largest = atom_bound(factor, true);
    if (!largest) return std::nullopt;
    product *= *largest;
  }
  return product;
}

Bound component_bound(const Component& component, bool upper) {
  const Range sign = component.coefficient.range();
  if (sign.min < 0 && sign.max > 0) return finite(range_bound(component.varying * component.coefficient, upper));
  const Bound extreme = product_bound(component.varying, upper == (sign.min >= 0));
  return extreme ? Bound(*extreme * component.coefficient) : std::nullopt;
}

// Finds m * (x - d * floor_div(x, d)) in a sum: bounding its terms one by one would miss that they nearly cancel.
Bound remainder_bound(const Dim& dim, const Decomposition& parts, bool upper) {
  std::vector<const Component*> quotients;
  for (const Component& component : parts.components) {
    const Atom* atom = component.varying.as_atom();
    if (atom && atom->kind == AtomKind::FloorDiv && atom->operands[1].axes() == 0) quotients.push_back(&component);
  }
  std::stable_sort(quotients.begin(), quotients.end(),
                   [](const Component* a, const Component* b) { return a->varying.depth() < b->varying.depth(); });
  for (const Component* quotient : quotients) {
    const Dim& x = quotient->varying.as_atom()->operands[0];
    const Dim& d = quotient->varying.as_atom()->operands[1];
    const Component first = decompose(x).components[0];
    for (const Component& component : parts.components) {
      if (component.varying != first.varying) continue;
      const std::optional<Dim> m = divide_exactly(component.coefficient, first.coefficient);
      if (!m || (m->range().min < 0 && m->range().max > 0)) continue;
      const Dim rest = dim - *m * (x - d * quotient->varying);
      if (decompose(rest).components.size() >= parts.components.size()) continue;
      const Dim rest_bound = bound(rest, upper);
      if (!is_huge(rest_bound)) return upper == (m->range().min >= 0) ? rest_bound + *m * (d - 1) : rest_bound;
    }
  }
  return std::nullopt;
}

Dim bound(const Dim& dim, bool upper) {
  if (dim.axes() == 0) return dim;
  const Decomposition parts = decompose(dim);
  if (const Bound tight = remainder_bound(dim, parts, upper)) return *tight;
  Dim sum = parts.invariant;
  for (const Component& component : parts.components) {
    const Bound extreme = component_bound(component, upper);
    if (!extreme || is_huge(sum)) return range_bound(dim, upper);
    sum += *extreme;
  }
  return sum;
}

// min(a, b) is at most a and at most b, so either may stand for it in an upper bound.
bool is_never_positive(const Dim& dim, int tries) {
  if (dim.range().max <= 0) return true;
  if (dim.axes() != 0 && is_never_positive(upper_bound(dim), tries)) return true;
  if (tries == 0) return false;
  for (const Term& term : dim.terms()) {
    const Atom& atom = *term.factors[0];
    if (term.factors.size() != 1 || atom.kind != (term.coefficient > 0 ? AtomKind::Min : AtomKind::Max)) continue;
    for (const Dim& operand : atom.operands) {
      if (is_huge(operand)) continue;
      if (is_never_positive(dim + (operand - Dim::of(term.factors[0])) * term.coefficient, tries - 1)) return true;
    }
  }
  return false;
}

std::vector<Dim> in_canonical_order(std::vector<Dim> operands) {
  std::sort(operands.begin(), operands.end(),
            [](const Dim& a, const Dim& b) { return a.fingerprint() < b.fingerprint(); });
  operands.erase(std::unique(operands.begin(), operands.end()), operands.end());
  return operands;
}

Range tight_range(const Dim& dim) {
  return {std::max(dim.range().min, lower_bound(dim).range().min),
          std::min(dim.range().max, upper_bound(dim).range().max)};
}

}  // namespace

Dim lower_bound(const Dim& dim) { return bound(dim, false); }
Dim upper_bound(const Dim& dim) { return bound(dim, true); }

bool provably_le(const Dim& a, const Dim& b) {
  if (a.range().max <= b.range().min || a == b) return true;
  if (is_huge(a) || is_huge(b)) return false;
  return is_never_positive(a - b, 2);
}

Dim min(const Dim& a, const Dim& b) {
  if (provably_le(a, b)) return a;
  if (provably_le(b, a)) return b;
  const Range left = tight_range(a);
  const Range right = tight_range(b);
  return make_atom(AtomKind::Min, 0, in_canonical_order({a, b}),
                   {std::min(left.min, right.min), std::min(left.max, right.max)});
}

Dim max(const Dim& a, const Dim& b) {
  if (provably_le(a, b)) return b;
  if (provably_le(b, a)) return a;
  const Range left = tight_range(a);
  const Range right = tight_range(b);
  return make_atom(AtomKind::Max, 0, in_canonical_order({a, b}),
                   {std::max(left.min, right.min), std::max(left.max, right.max)});
}

Dim clamp(const Dim& value, const Dim& low, const Dim& high) { return min(max(value, low), high); }

Dim broadcast(const Dim& a, const Dim& b) {
  const auto is_never_one = [](const Dim& size) { return size.range().min > 1 || size.divisor() != 1; };
  if (a == b || b == 1 || (a.is_constant() && a != 1)) return a;
  if (a == 1 || b.is_constant()) return b;
  if (is_never_one(a)) return a;
  if (is_never_one(b)) return b;

  std::vector<Dim> sizes;
  for (const Dim& size : {a, b}) {
    const Atom* atom = size.as_atom();
    if (atom && atom->kind == AtomKind::Broadcast) {
      sizes.insert(sizes.end(), atom->operands.begin(), atom->operands.end());
    } else {
      sizes.push_back(size);
    }
  }
  const Range range{std::min(a.range().min, b.range().min), std::max(a.range().max, b.range().max)};
  return make_atom(AtomKind::Broadcast, 0, in_canonical_order(std::move(sizes)), range);
}

Dim broadcast_index(const Dim& index, const Dim& size) {
  if (size == 1) return 0;
  if (size.range().min > 1 || size.divisor() != 1) return index;
  if (provably_lt(index, size)) return index;
  // An empty operand is never read, so the result is not negative, which a plain min could not know.
  return make_atom(AtomKind::Min, 0, in_canonical_order({index, size - 1}),
                   {0, std::min(index.range().max, size.range().max)});
}

}  // namespace kiln
