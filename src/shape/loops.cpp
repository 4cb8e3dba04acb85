#include "shape/loops.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shape/atom.hpp"

namespace kiln {
namespace {

constexpr int64_t kUnknownSize = 32;
constexpr size_t kMaxDigits = 24;

struct Cut {
  int axis;
  Dim high_extent;
  Dim low_extent;
};

std::optional<Cut> find_cut(const Dim& offset) {
  for (const Term& term : offset.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->axes == 0 || atom->kind == AtomKind::Axis) continue;
      const Atom* dividend = atom->kind == AtomKind::FloorDiv ? atom->operands[0].as_atom() : nullptr;
      if (dividend && dividend->kind == AtomKind::Axis && atom->operands[1].axes() == 0) {
        if (const std::optional<Dim> high = divide_exactly(dividend->operands[0], atom->operands[1])) {
          return Cut{dividend->id, *high, atom->operands[1]};
        }
      }
      if (std::optional<Cut> cut = find_cut(atom->operands[0])) return cut;
    }
  }
  return std::nullopt;
}

}  // namespace

TypicalSizes::TypicalSizes(size_t symbol_count, std::span<const int64_t> known) : values_(known.begin(), known.end()) {
  values_.resize(std::max(symbol_count, known.size()), kUnknownSize);
}

double TypicalSizes::slope(const Dim& offset, std::span<const Dim> extents, int axis) const {
  std::vector<int64_t> position(extents.size());
  const int64_t start = offset.evaluate(values_, position);
  position[axis] = std::max<int64_t>((*this)(extents[axis]) - 1, 1);
  const double distance = static_cast<double>(offset.evaluate(values_, position)) - static_cast<double>(start);
  return std::abs(distance) / static_cast<double>(position[axis]);
}

Index at(std::span<const Dim> index, std::span<const Dim> axes) {
  Index substituted;
  for (const Dim& dim : index) substituted.push_back(dim.at(axes));
  return substituted;
}

Digits::Digits(std::span<const Dim> nest, std::span<const Dim> offsets)
    : extents(nest.begin(), nest.end()), origin(nest.size()), axes(axes_of(nest)) {
  std::iota(origin.begin(), origin.end(), 0);
  for (const Dim& offset : offsets) {
    while (extents.size() < kMaxDigits) {
      const std::optional<Cut> cut = find_cut(offset.at(axes));
      if (!cut) break;
      extents[cut->axis] = cut->high_extent;
      extents.push_back(cut->low_extent);
      origin.push_back(origin[cut->axis]);
      Index finer = axes_of(extents);
      finer[cut->axis] = finer[cut->axis] * cut->low_extent + finer.back();
      axes = at(axes, finer);
    }
  }
}

std::vector<int> Digits::slowest_first(const Dim& offset, const TypicalSizes& typical) const {
  const Dim in_digits = offset.at(axes);
  std::vector<int> order;
  std::vector<double> slopes(extents.size());
  for (int digit = 0; digit < static_cast<int>(extents.size()); ++digit) {
    if (extents[digit] == 1) continue;
    order.push_back(digit);
    slopes[digit] = in_digits.uses_axis(digit) ? typical.slope(in_digits, extents, digit) : HUGE_VAL;
  }
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return slopes[a] > slopes[b]; });
  return order;
}

Dim Digits::count(std::span<const int> digits) const {
  Dim count = 1;
  for (const int digit : digits) count *= extents[digit];
  return count;
}

void Digits::assign(std::span<const int> digits, const Dim& number, Index& values) const {
  Shape sizes;
  for (const int digit : digits) sizes.push_back(extents[digit]);
  const Index position = unflatten(number, sizes);
  values.resize(extents.size());
  for (size_t place = 0; place < digits.size(); ++place) values[digits[place]] = position[place];
}

std::optional<Index> invert(std::span<const Dim> extents, const Dim& offset, const Loop& loop, const Loop& rest,
                            const Dim& rest_offset, const TypicalSizes& typical) {
  const Digits digits(extents, Shape{offset});
  Decomposition parts = decompose(offset.at(digits.axes));
  if (parts.invariant != 0) return std::nullopt;

  // The strides must be those of a dense tensor, in some order.
  std::vector<int> used;
  Dim stride = 1;
  while (!parts.components.empty()) {
    const auto next = std::find_if(parts.components.begin(), parts.components.end(),
                                   [&](const Component& component) { return component.coefficient == stride; });
    const Atom* axis = next == parts.components.end() ? nullptr : next->varying.as_atom();
    if (!axis || axis->kind != AtomKind::Axis) return std::nullopt;
    used.insert(used.begin(), axis->id);
    stride *= digits.extents[axis->id];
    parts.components.erase(next);
  }
  std::vector<int> unused = digits.slowest_first(rest_offset, typical);
  std::erase_if(unused, [&](int digit) { return std::find(used.begin(), used.end(), digit) != used.end(); });
  if (stride != loop.count || digits.count(unused) != rest.count) return std::nullopt;

  Index values;
  digits.assign(used, loop.number, values);
  digits.assign(unused, rest.number, values);
  return at(digits.axes, values);
}

}  // namespace kiln
