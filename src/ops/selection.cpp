// Operators that keep some of their input, so that a size has to be read back.
#include <limits>

#include "ops/dense.hpp"

namespace kiln {
namespace {

// Coordinate `axis` of the element with a row-major number that depends on data.
Expr coordinate_of(const Expr& number, const Shape& shape, const Dim& axis) {
  const Shape strides = row_major_strides(shape);
  Expr coordinate = Dim(0);
  for (int n = 0; n < std::ssize(shape); ++n) {
    const Expr quotient = strides[n] == 1 ? number : number / Expr(strides[n]);
    coordinate = branch(equal(axis, Dim(n)), n == 0 ? quotient : apply(Op::Rem, quotient, shape[n]), coordinate);
  }
  return coordinate;
}

void lower_non_zero(Context& c) {
  const Operand x = c.input(0);
  const Compacted found = compact(c, c.convert(x, DType::Bool));
  // ONNX Runtime takes a scalar for a vector of one element.
  c.set_output(c.map(DType::I64, {std::max(x.rank(), 1), found.count},
                     [&](const Index& i) { return coordinate_of(found.numbers({i[1]}), x.shape, i[0]); }));
}

void lower_compress(Context& c) {
  const bool is_flat = !c.has("axis");
  const Operand x = is_flat ? c.reshape(c.input(0), {c.input(0).count()}) : c.input(0);
  const int axis = is_flat ? 0 : c.axis(c.integer("axis"), x.rank());
  const Operand condition = c.reshape(c.input(1), {c.input(1).count()});
  // Whatever reaches beyond the other is ignored.
  const Dim length = min(condition.shape[0], x.shape[axis]);
  const Compacted chosen = compact(c, c.map(DType::Bool, {length}, [&](const Index& i) { return condition(i); }));
  c.set_output(c.map(x.type, replaced(x.shape, axis, chosen.count), [&](const Index& i) {
    std::vector<Expr> position = as_expressions(i);
    position[axis] = chosen.numbers({i[axis]});
    return x.lookup(position);
  }));
}

// The two low coordinates of a box, then the two high ones.
Expr corner_of(const Operand& boxes, const Dim& batch, const Expr& box, const Dim& corner, bool from_center) {
  const Expr first = boxes.lookup({batch, box, mod(corner, 2)});
  const Expr second = boxes.lookup({batch, box, mod(corner, 2) + 2});
  const Expr is_low = less(corner, Dim(2));
  if (from_center) return first + second * select(is_low, like(second, -0.5), like(second, 0.5));
  return select(is_low, minimum(first, second), maximum(first, second));
}

Expr setting(Context& c, int input, DType type, std::string_view name) {
  if (!c.has_input(input)) return constant(type, 0);
  const Operand x = c.input(input);
  c.require(equal(x.count(), Dim(1)), format("{} must have one element, but has {{}}", name), {x.count()});
  return cast(x.only(), type);
}

void lower_non_max_suppression(Context& c) {
  const Operand scores = c.input(1, 3);
  const Shape& shape = scores.shape;  // batch, classes, boxes
  const Operand boxes = c.expect(c.input(0), {shape[0], shape[2], 4}, "boxes");
  const bool has_floor = c.has_input(4);
  const Expr floor = setting(c, 4, DType::F32, "score_threshold");
  const Expr ratio = setting(c, 3, DType::F32, "iou_threshold");
  const Expr limit = setting(c, 2, DType::I64, "max_output_boxes_per_class");

  // NaN would be sorted first, though it is above no threshold.
  const Operand rows = c.map(DType::F32, {shape[0] * shape[1], shape[2]}, [&](const Index& i) {
    const Expr score = scores({floor_div(i[0], shape[1]), mod(i[0], shape[1]), i[1]});
    return select(equal(score, score), score, like(score, -std::numeric_limits<double>::infinity()));
  });
  const Sorted ranked = sort(c, rows, shape[2], true);
  const bool from_center = c.flag("center_point_box");
  const std::vector<Operand> operands{
      c.map(DType::F32, concatenate(rows.shape, Shape{4}),
            [&](const Index& i) {
              return corner_of(boxes, floor_div(i[0], shape[1]), ranked.positions({i[0], i[1]}), i[2], from_center);
            }),
      c.map(DType::Bool, rows.shape,
            [&](const Index& i) { return has_floor ? less(floor, ranked.values(i)) : truth(true); }),
      c.map(DType::I64, {}, [&](const Index&) { return limit; }), c.map(DType::F32, {}, [&](const Index&) {
        return c.checked(less_equal(like(ratio, 0), ratio) & less_equal(ratio, like(ratio, 1)), ratio,
                         "iou_threshold must be between 0 and 1");
      })};
  const Compacted kept = compact(c, c.add(Suppress{}, operands, {{DType::Bool, rows.shape}})[0]);

  c.set_output(c.map(DType::I64, {kept.count, 3}, [&](const Index& i) {
    const Expr number = kept.numbers({i[0]});
    const Expr box =
        ranked.positions.lookup({coordinate_of(number, rows.shape, 0), coordinate_of(number, rows.shape, 1)});
    return branch(equal(i[1], Dim(2)), box, coordinate_of(number, shape, i[1]));
  }));
}

}  // namespace

Operators selection_operators() {
  static constexpr Operator kOperators[] = {
      {"Compress", 9, Types::Any, 2, 1, "axis", lower_compress},
      {"NonMaxSuppression", 10, Types::Floats, 5, 1, "center_point_box=0|1", lower_non_max_suppression},
      {"NonZero", 9, Types::Any, 1, 1, "", lower_non_zero},
  };
  return kOperators;
}

}  // namespace kiln
