// Operators that make a tensor out of attributes and sizes.
#include <algorithm>

#include "graph/scalar.hpp"
#include "ops/context.hpp"

namespace kiln {
namespace {

void lower_constant(Context& c) {
  Tensor tensor;
  if (c.has("value_int")) {
    const int64_t value = c.integer("value_int");
    tensor = Tensor::copy_of(DType::I64, {}, &value);
  } else if (c.has("value_float")) {
    const float value = c.real("value_float", 0);
    tensor = Tensor::copy_of(DType::F32, {}, &value);
  } else if (c.has("value_ints")) {
    const std::vector<int64_t> values = c.integers("value_ints");
    tensor = Tensor::copy_of(DType::I64, {std::ssize(values)}, values.data());
  } else if (c.has("value_floats")) {
    const std::vector<float> values = c.reals("value_floats");
    tensor = Tensor::copy_of(DType::F32, {std::ssize(values)}, values.data());
  } else {
    tensor = c.tensor("value");
  }
  c.set_output(c.add_constant(std::move(tensor)));
}

void lower_constant_of_shape(Context& c) {
  DType type = DType::F32;
  Expr value = constant(type, 0);
  if (c.has("value")) {
    const Tensor& tensor = c.tensor("value");
    if (tensor.element_count() != 1) c.reject("the value has {} elements instead of one", tensor.element_count());
    type = tensor.type;
    value = constant(read_scalar(type, tensor.data.get()));
  }
  Shape shape = c.host_dims(c.input(0));
  for (Dim& size : shape) size = c.size(size, "a size");
  c.set_output(c.map(type, shape, [&](const Index&) { return value; }));
}

void lower_shape(Context& c) {
  const Operand x = c.input(0);
  const auto bound = [&](std::string_view name, int fallback) {
    const int64_t axis = c.integer(name, fallback);
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + x.rank() : axis, 0, x.rank()));
  };
  const int start = bound("start", 0);
  c.set_output(c.add_vector(DType::I64, as_expressions(part(x.shape, start, std::max(start, bound("end", x.rank()))))));
}

void lower_size(Context& c) {
  const Dim count = c.input(0).count();
  c.set_output(c.map(DType::I64, {}, [&](const Index&) { return Expr(count); }));
}

void lower_range(Context& c) {
  const DType type = c.input(0).type;
  const Expr start = c.host_element(c.input(0));
  const Expr limit = c.host_element(c.input(1));
  const Expr delta = c.host_element(c.input(2));
  c.require(~equal(delta, like(delta, 0)), "the step is zero");

  if (is_integer(type) && is_constant(delta)) {
    const int64_t step = delta.scalar().integer;
    const Dim first = c.to_dim(start);
    const Dim span = c.to_dim(limit) - first;
    const Dim count = c.size(max(step > 0 ? ceil_div(span, step) : ceil_div(-span, -Dim(step)), 0), "the length");
    return c.set_output(c.map(type, {count}, [&](const Index& i) { return Expr(first + i[0] * step); }));
  }
  const Expr steps = (cast(limit, DType::F64) - cast(start, DType::F64)) / cast(delta, DType::F64);
  const Dim count = c.size(c.to_dim(maximum(apply(Op::Ceil, steps), like(steps, 0)), kNotNegative), "the length");
  c.set_output(c.map(type, {count}, [&](const Index& i) { return start + cast(i[0], start.type()) * delta; }));
}

void lower_eye_like(Context& c) {
  const Operand x = c.input(0, 2);
  const int64_t diagonal = c.integer("k", 0);
  c.set_output(
      c.map(c.type("dtype", x.type), x.shape, [&](const Index& i) { return equal(i[1] - i[0], Dim(diagonal)); }));
}

constexpr Operator kOperators[] = {
    {"Constant", 1, Types::Any, 0, 1, "value value_float value_floats value_int value_ints", lower_constant},
    {"ConstantOfShape", 9, Types::Any, 1, 1, "value", lower_constant_of_shape},
    {"EyeLike", 9, Types::Any, 1, 1, "dtype k", lower_eye_like},
    {"Range", 11, Types::Numbers, 3, 1, "stash_type", lower_range},
    {"Shape", 1, Types::Any, 1, 1, "end start", lower_shape},
    {"Size", 1, Types::Any, 1, 1, "", lower_size},
};

}  // namespace

Operators generator_operators() { return kOperators; }

}  // namespace kiln
