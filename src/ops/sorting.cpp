// Operators that depend on the order of elements: running totals, TopK and Unique.
#include <numeric>

#include "ops/dense.hpp"

namespace kiln {
namespace {

template <ReduceOp kOp>
void lower_cumulative(Context& c) {
  const Operand x = c.input(0);
  const int axis = c.axis(c.fixed(c.host_dim(c.input(1))), x.rank());
  c.set_output(scan(c, x, {axis, kOp, c.flag("exclusive"), c.flag("reverse")}));
}

Operand swap_with_last(Context& c, const Operand& x, int axis) {
  if (axis == x.rank() - 1) return x;
  std::vector<int> order(x.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[axis], order.back());
  return c.transpose(x, order);
}

// Sorts even when asked not to, which ONNX allows.
void lower_top_k(Context& c) {
  const Operand x = c.input(0);
  const int axis = c.axis(c.integer("axis", -1), x.rank());
  const Dim k = c.size(c.opset() < 10 ? Dim(c.integer("k")) : c.host_dim(c.input(1)), "k");
  c.require(less_equal(k, x.shape[axis]), "k is {}, but the axis has only {} elements", {k, x.shape[axis]});
  const Sorted sorted = sort(c, swap_with_last(c, x, axis), k, c.flag("largest", true));
  c.set_output(0, swap_with_last(c, sorted.values, axis));
  c.set_output(1, swap_with_last(c, sorted.positions, axis));
}

// The runs of equal elements of a vector, once it is sorted. All NaNs are one run.
struct Groups {
  Sorted sorted;
  Operand starts_group;
};

Groups group(Context& c, const Operand& keys) {
  const Sorted sorted = sort(c, keys, keys.shape[0]);
  return {sorted, c.map(DType::Bool, keys.shape, [&](const Index& i) {
            const Expr own = sorted.values({i[0]});
            const Expr previous = sorted.values({max(i[0] - 1, 0)});
            return equal(i[0], Dim(0)) | (~equal(own, previous) & equal(previous, previous));
          })};
}

// The number of each element's group.
Operand group_numbers(Context& c, const Groups& groups) {
  const Operand counts = scan(c, c.convert(groups.starts_group, DType::I64), {});
  const Operand numbers = c.map(DType::I64, counts.shape, [&](const Index& i) { return counts(i) - Expr(Dim(1)); });
  return scatter(c, numbers, groups.sorted.positions, numbers);
}

// One key for each slice along an axis, ordered as the slices are lexicographically. Each round ranks the keys and
// joins neighbours, so the structure depends only on the logarithm of a slice's size.
Operand slice_keys(Context& c, const Operand& x, int axis) {
  const Dim slices = x.shape[axis];
  const Shape slice = erased(x.shape, axis);
  Dim width = max(product(slice), 1);
  Dim rounds = 0;
  for (int bit = 0; bit < 31; ++bit) rounds += clamp(width - (int64_t{1} << bit), 0, 1);

  Operand keys = c.map(x.type, {slices, width}, [&](const Index& i) {
    return branch(less(i[1], product(slice)), x.load(inserted(unflatten(i[1], slice), axis, i[0])),
                  constant(x.type, 0));
  });
  for (int64_t round = c.fixed(rounds); round > 0; --round) {
    const Operand ranks = group_numbers(c, group(c, c.reshape(keys, {keys.count()})));
    keys = c.map(DType::I64, {slices, ceil_div(width, 2)}, [&](const Index& i) {
      const auto rank = [&](const Dim& column) { return ranks({i[0] * width + column}); };
      return rank(2 * i[1]) * Expr(ranks.count()) + rank(min(2 * i[1] + 1, width - 1));
    });
    width = keys.shape[1];
  }
  return c.map(keys.type, {slices}, [&](const Index& i) { return keys({i[0], 0}); });
}

Operand gather(Context& c, const Operand& vector, const Operand& positions, const Dim& count) {
  return c.map(vector.type, {count}, [&](const Index& i) { return vector.lookup({positions(i)}); });
}

void lower_unique(Context& c) {
  const bool is_flat = !c.has("axis");
  const Operand x = is_flat ? c.reshape(c.input(0), {c.input(0).count()}) : c.input(0);
  const int axis = is_flat ? 0 : c.axis(c.integer("axis"), x.rank());
  const Dim length = x.shape[axis];
  const Groups groups = group(c, x.rank() == 1 ? x : slice_keys(c, x, axis));
  const Compacted starts = compact(c, groups.starts_group);
  const Dim& count = starts.count;

  Operand firsts = gather(c, groups.sorted.positions, starts.numbers, count);
  Operand inverse = group_numbers(c, groups);
  Operand sizes = c.map(DType::I64, {count}, [&](const Index& i) {
    return branch(less(i[0] + 1, count), starts.numbers({i[0] + 1}), length) - starts.numbers(i);
  });
  if (!c.flag("sorted", true)) {
    const Sorted by_appearance = sort(c, firsts, count);
    const Operand places = c.map(DType::I64, {count}, [](const Index& i) { return Expr(i[0]); });
    firsts = by_appearance.values;
    inverse = gather(c, scatter(c, places, by_appearance.positions, places), inverse, length);
    sizes = gather(c, sizes, by_appearance.positions, count);
  }
  c.set_output(0, c.map(x.type, replaced(x.shape, axis, count), [&](const Index& i) {
    std::vector<Expr> position = as_expressions(i);
    position[axis] = firsts({i[axis]});
    return x.lookup(position);
  }));
  c.set_output(1, firsts);
  c.set_output(2, inverse);
  c.set_output(3, sizes);
}

}  // namespace

Operators sorting_operators() {
  static constexpr Operator kOperators[] = {
      {"CumProd", 26, Types::Numbers, 2, 1, "exclusive reverse", lower_cumulative<ReduceOp::Product>},
      {"CumSum", 11, Types::Numbers, 2, 1, "exclusive reverse", lower_cumulative<ReduceOp::Sum>},
      {"TopK", 1, Types::Numbers, 2, 2, "axis k largest sorted", lower_top_k},
      {"Unique", 11, Types::Any, 1, 4, "axis sorted", lower_unique},
  };
  return kOperators;
}

}  // namespace kiln
