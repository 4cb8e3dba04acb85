#include "kernels/loops/stencil.hpp"

#include <algorithm>
#include <unordered_set>

#include "graph/access.hpp"
#include "shape/loops.hpp"

namespace kiln {
namespace {

constexpr int kLongestStrip = 8;
constexpr int64_t kLargestWindow = 49;

Dim row_in(const Group& group, const Strip& strip, int member) {
  const Dim number = Dim::axis(0, floor_div(group.extents[0], strip.rows));
  return (floor_div(number, strip.spacing) * strip.rows + member) * strip.spacing + mod(number, strip.spacing);
}

// Of the first reduction, over its whole window.
size_t distinct_loads(const Group& group, const Strip& strip) {
  std::unordered_set<Fingerprint, Fingerprint::Hasher> seen;
  const Dim place = Dim::axis(1, group.extents[1]);
  for (int member = 0; member < strip.rows; ++member) {
    for (const Expr& load : loads_in(group.reductions[0].body.at(Index{row_in(group, strip, member), place}))) {
      for (int64_t tap = 0; tap < group.extents[1].constant(); ++tap)
        seen.insert(load.at(Index{Dim::axis(0, floor_div(group.extents[0], strip.rows)), tap}).fingerprint());
    }
  }
  return seen.size();
}

}  // namespace

Group in_strips(const Group& group, const Strip& strip) {
  if (strip.rows == 1) return group;
  if (strip.lines > 1) return in_strips(in_strips(group, {strip.rows, strip.spacing}), {strip.lines, strip.period()});
  Group strips = group;
  strips.extents[0] = floor_div(group.extents[0], strip.rows);
  strips.reductions.clear();
  strips.stores.clear();
  const auto axes_for = [&](int member) { return Index{row_in(group, strip, member), Dim::axis(1, group.extents[1])}; };
  const auto for_member = [&](const Expr& expr, int member) {
    return rewrite(expr.at(axes_for(member)), [&](const Expr& part) {
      return part.op() == Op::Result ? result(part.id() * strip.rows + member, part.type()) : part;
    });
  };
  for (const Reduction& reduction : group.reductions) {
    for (int member = 0; member < strip.rows; ++member)
      strips.reductions.push_back({reduction.op, for_member(reduction.body, member)});
  }
  for (int member = 0; member < strip.rows; ++member) {
    for (const Store& store : group.stores) {
      strips.stores.push_back(
          {store.value, at(store.position, axes_for(member)), for_member(store.body, member), store.once_per_row});
    }
  }
  if (!group.columns) return strips;
  strips.columns->statistics.clear();
  for (const ColumnStatistic& statistic : group.columns->statistics) {
    for (int member = 0; member < strip.rows; ++member)
      strips.columns->statistics.push_back({statistic.op, for_member(statistic.element, member)});
  }
  return strips;
}

std::vector<Strip> overlapping_strips(const Group& group) {
  if (group.rows_are_contiguous || !product(group.extents).is_constant() || product(group.extents) == 0 ||
      group.extents[1].constant() > kLargestWindow) {
    return {};
  }
  // The axes along which the window slides are those of an index that depends on the row and on the tap.
  Shape sliding;
  for (const Expr& load : loads_in(group.reductions[0].body)) {
    for (const Dim& index : position_of(load).value_or(Index{})) {
      if (index.uses_axis(0) && index.uses_axis(1))
        sliding.push_back(index.at(Index{Dim::axis(0, group.extents[0]), 0}));
    }
  }
  if (sliding.empty()) return {};
  const Digits digits(Shape{group.extents[0]}, sliding);
  const size_t alone = distinct_loads(group, {});
  std::vector<Strip> strips;
  for (size_t digit = 0; digit < digits.extents.size(); ++digit) {
    const auto slides = [&](const Dim& index) { return index.at(digits.axes).uses_axis(static_cast<int>(digit)); };
    if (std::ranges::none_of(sliding, slides)) continue;
    std::vector<int64_t> unit(digits.extents.size());
    unit[digit] = 1;
    // The longest that divides the axis, and one for less than half the registers.
    for (int rows = kLongestStrip, most = kLongestStrip; rows > 1; --rows) {
      if (rows > most || !digits.extents[digit].is_multiple_of(rows)) continue;
      const Strip strip{rows, digits.axes[0].evaluate({}, unit)};
      if (4 * distinct_loads(group, strip) <= 3 * alone * rows) strips.push_back(strip);
      most = rows > 4 ? 4 : 0;
    }
  }
  // Along the window's last axis, what a strip shares is used up soonest. Along the others it may spill.
  std::ranges::stable_sort(strips, {}, &Strip::spacing);
  // Two lines share the weights, and all but one line of what they read.
  const auto next_axis = std::ranges::find_if(
      strips, [&](const Strip& each) { return each.spacing > strips[0].spacing && each.rows % 2 == 0; });
  if (next_axis == strips.end()) return strips;
  const int64_t line_spacing = next_axis->spacing;
  for (size_t number = 0; strips[number].spacing == strips[0].spacing; ++number)
    strips.push_back({strips[number].rows, strips[number].spacing, 2, line_spacing});
  return strips;
}

}  // namespace kiln
