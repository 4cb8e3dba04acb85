// Operators that write where an input tells them to.
#include <algorithm>

#include "ops/dense.hpp"

namespace kiln {
namespace {

// The element number of a position that depends on data, or -1 and a fault if it is outside the tensor. The first
// `computed` coordinates from `first` on are the ones to check.
Expr target_of(Context& c, const Shape& shape, const std::vector<Expr>& position, int first, int computed) {
  const Shape strides = row_major_strides(shape);
  Expr number = Dim(1);
  Expr is_inside = truth(true);
  for (size_t axis = 0; axis < position.size(); ++axis) number = number + position[axis] * Expr(strides[axis]);
  for (int axis = first; axis < first + computed; ++axis) is_inside = is_inside & in_range(position[axis], shape[axis]);
  return c.checked(is_inside, number, "an index is out of range") - Expr(Dim(1));
}

Operand scatter_as_asked(Context& c, const Operand& data, const Operand& targets, const Operand& updates) {
  const std::string reduction = c.text("reduction", "none");
  if (reduction == "none") return scatter(c, data, targets, updates);
  if (reduction == "add") return scatter(c, data, targets, updates, ReduceOp::Sum);
  if (reduction == "mul") return scatter(c, data, targets, updates, ReduceOp::Product);
  return scatter(c, data, targets, updates, reduction == "max" ? ReduceOp::Max : ReduceOp::Min);
}

void lower_scatter_elements(Context& c) {
  const Operand data = c.input(0);
  const Operand indices = c.input(1, data.rank());
  const Operand updates = c.expect(c.input(2), indices.shape, "updates");
  const int axis = c.axis(c.integer("axis", 0), data.rank());
  for (int other = 0; other < data.rank(); ++other) {
    if (other == axis) continue;
    c.require(less_equal(indices.shape[other], data.shape[other]),
              "along axis {} the indices have size {}, but the data only {}",
              {other, indices.shape[other], data.shape[other]});
  }
  const Operand targets = c.map(DType::I64, indices.shape, [&](const Index& i) {
    std::vector<Expr> position = as_expressions(i);
    position[axis] = wrap_index(indices(i), data.shape[axis]);
    return target_of(c, data.shape, position, axis, 1);
  });
  c.set_output(scatter_as_asked(c, data, targets, updates));
}

void lower_scatter_nd(Context& c) {
  const Operand data = c.input(0);
  const Operand indices = c.input(1);
  if (indices.rank() == 0) c.reject("the indices must not be a scalar");
  const int64_t coordinates = c.fixed(indices.shape.back());
  if (coordinates > data.rank())
    c.reject("an index has {} coordinates, but the data has rank {}", coordinates, data.rank());
  const auto depth = static_cast<int>(coordinates);
  const Shape outer = part(indices.shape, 0, indices.rank() - 1);
  const Operand updates = c.expect(c.input(2), concatenate(outer, part(data.shape, depth)), "updates");
  const Operand targets = c.map(DType::I64, outer, [&](const Index& i) {
    std::vector<Expr> position;
    for (int axis = 0; axis < depth; ++axis)
      position.push_back(wrap_index(indices(concatenate(i, Index{axis})), data.shape[axis]));
    return target_of(c, data.shape, position, 0, depth);
  });
  c.set_output(scatter_as_asked(c, data, targets, updates));
}

Shape unpooled_shape(Context& c, const Operand& x) {
  if (c.has_input(2)) {
    Shape shape = c.host_dims(c.input(2, 1));
    if (shape.size() != x.shape.size())
      c.reject("output_shape has {} sizes, but the input has rank {}", shape.size(), x.rank());
    for (Dim& size : shape) size = c.size(size, "a size of output_shape");
    return shape;
  }
  const std::vector<int64_t> window = c.integers("kernel_shape");
  const size_t spatial = window.size();
  const std::vector<int64_t> strides = c.integers("strides", std::vector<int64_t>(spatial, 1));
  const std::vector<int64_t> pads = c.integers("pads", std::vector<int64_t>(2 * spatial, 0));
  if (x.shape.size() != spatial + 2 || strides.size() != spatial || pads.size() != 2 * spatial) {
    c.reject("kernel_shape, strides and pads do not fit an input of rank {}", x.rank());
  }
  Shape shape = x.shape;
  for (size_t n = 0; n < spatial; ++n) {
    shape[n + 2] = c.size(c.times(shape[n + 2], strides[n]) - strides[n] + window[n] - pads[n] - pads[spatial + n],
                          "an output size");
  }
  return shape;
}

void lower_max_unpool(Context& c) {
  const Operand x = c.input(0);
  const Operand indices = c.expect(c.input(1), x.shape, "the indices");
  const Operand zeros = c.map(x.type, unpooled_shape(c, x), [&](const Index&) { return constant(x.type, 0); });
  const Operand targets =
      c.map(DType::I64, x.shape, [&](const Index& i) { return target_of(c, {zeros.count()}, {indices(i)}, 0, 1); });
  c.set_output(scatter(c, zeros, targets, x));
}

}  // namespace

Operators scattering_operators() {
  static constexpr Operator kOperators[] = {
      {"MaxUnpool", 9, Types::Floats, 3, 1, "kernel_shape pads strides", lower_max_unpool},
      {"Scatter", 9, Types::Any, 3, 1, "axis", lower_scatter_elements},
      {"ScatterElements", 11, Types::Any, 3, 1, "axis reduction=none|add|mul|max|min", lower_scatter_elements},
      {"ScatterND", 11, Types::Any, 3, 1, "reduction=none|add|mul|max|min", lower_scatter_nd},
  };
  return kOperators;
}

}  // namespace kiln
