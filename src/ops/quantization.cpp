#include "ops/quantization.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/small_float.hpp"
#include "ops/convolution.hpp"
#include "ops/formulas.hpp"
#include "ops/matmul.hpp"
#include "ops/reductions.hpp"
#include "ops/slicing.hpp"

namespace kiln {
namespace {

// A cast to E8M0 rounds up, so the other modes first make their argument a power of two.
Expr power_of_two(const Expr& x, std::string_view mode) {
  const Expr magnitude = apply(Op::Abs, x);
  if (mode == "up") return magnitude;
  const DType word = x.type() == DType::F64 ? DType::U64 : DType::U32;
  const int64_t unit = int64_t{1} << (x.type() == DType::F64 ? 52 : 23);  // of the exponent
  const Expr bits = bitcast(magnitude, word) + integer_constant(word, mode == "nearest" ? unit / 2 : 0);
  const Expr power = bitcast(bits & integer_constant(word, -unit), x.type());
  // The two smallest powers lie at the edge of F32's subnormals.
  const Expr is_tiny = less(magnitude, like(x, mode == "nearest" ? 0x1.8p-127 : 0x1p-126));
  return select(equal(x, x), select(is_tiny, like(x, 0), power), x);
}

}  // namespace

Expr narrowed(const Context& c, const Expr& value, DType type) {
  const Expr x = is_float(value.type()) ? value : cast(value, DType::F64);
  const SmallFloat format = SmallFloat::of(type);
  const double largest = largest_small_float(type);
  const bool saturates = c.flag("saturate", true) || type == DType::F4E2M1;
  const Expr nan = like(x, std::numeric_limits<double>::quiet_NaN());
  if (type == DType::F8E8M0) {
    const Expr power = power_of_two(x, c.text("round_mode", "up"));
    return cast(saturates ? power : select(less(like(x, largest), power), nan, power), type);
  }
  if (saturates) return cast(format.has_infinity ? clip(x, like(x, -largest), like(x, largest)) : x, type);
  // Halfway to the next step, the even code wins.
  const Expr limit = like(x, largest + std::ldexp(1.0, std::ilogb(largest) - format.mantissa_bits - 1));
  const Expr overflows = apply(format.largest_code % 2 == 0 ? Op::Lt : Op::Le, limit, apply(Op::Abs, x));
  const Expr beyond = format.has_infinity ? x * like(x, std::numeric_limits<double>::infinity()) : nan;
  return cast(select(overflows, beyond, x), type);
}

namespace {

// A scale or a zero point for each position of a tensor.
using Parameter = Graph::MapBody;

Expr real(const Expr& x) { return cast(x, DType::F32); }

Parameter zero_parameter() {
  return [](const Index&) { return integer_constant(DType::I32, 0); };
}

// One for the whole tensor, one for each position of an axis, or one for each block along it.
Parameter parameter(Context& c, int input, const Shape& shape, int64_t given_axis = 0, int64_t block = 0) {
  if (!c.has_input(input)) return zero_parameter();
  const Operand values = c.input(input);
  if (values.count() == 1 || values.rank() == 0) return [=](const Index&) { return values.only(); };
  if (shape.empty()) {
    c.same(values.count(), 1, "the element counts of a parameter and a scalar");
    return [=](const Index&) { return values.only(); };
  }
  const int axis = c.axis(given_axis, static_cast<int>(shape.size()));
  if (block > 0) {
    const Operand blocks = c.expect(values, replaced(shape, axis, ceil_div(shape[axis], block)), "a parameter");
    return [=](const Index& i) { return blocks(replaced(i, axis, floor_div(i[axis], block))); };
  }
  c.expect_broadcast(values, {shape[axis]}, "a parameter");
  return [=](const Index& i) { return values.broadcast({i[axis]}); };
}

Expr scalar(Context& c, int input) { return parameter(c, input, {})({}); }

// Casts from floats saturate.
Expr quantized(const Expr& ratio, const Expr& zero_point, DType type) {
  return cast(apply(Op::Round, ratio) + real(zero_point), type);
}

Expr centered(const Expr& x, const Expr& zero_point) {
  if (is_float(x.type())) return x - real(zero_point);
  return cast(x, DType::I32) - cast(zero_point, DType::I32);
}

DType type_or(const Context& c, int input, DType fallback) {
  return c.has_input(input) ? c.input(input).type : fallback;
}

void lower_quantize(Context& c) {
  const Operand x = c.input(0);
  const DType type = type_or(c, 2, c.type("output_dtype", DType::U8));
  const DType precision = c.type("precision", DType::F32);
  const Parameter scale = parameter(c, 1, x.shape, c.integer("axis", 1), c.integer("block_size", 0));
  const Parameter zero_point = parameter(c, 2, x.shape, c.integer("axis", 1), c.integer("block_size", 0));
  c.set_output(c.map(type, x.shape, [&](const Index& i) {
    const Expr ratio = real(cast(cast(x(i), precision) / cast(scale(i), precision), precision));
    return is_float(type) ? narrowed(c, ratio + real(zero_point(i)), type) : quantized(ratio, zero_point(i), type);
  }));
}

void lower_dequantize(Context& c) {
  const Operand x = c.input(0);
  const Parameter scale = parameter(c, 1, x.shape, c.integer("axis", 1), c.integer("block_size", 0));
  const Parameter zero_point = parameter(c, 2, x.shape, c.integer("axis", 1), c.integer("block_size", 0));
  c.set_output(c.map(c.type("output_dtype", c.input(1).type), x.shape,
                     [&](const Index& i) { return real(centered(x(i), zero_point(i))) * real(scale(i)); }));
}

struct Quantized {
  Operand values;
  Operand scale;
  Operand zero_point;
};

Quantized quantize_to_own_range(Context& c, const Operand& x) {
  const AxisSplit all = AxisSplit::from(x.shape, 0);
  const Expr zero = constant(DType::F32, 0);
  const Expr low = minimum(all.reduce(c, ReduceOp::Min, DType::F32, x).only(), zero);
  const Expr high = maximum(all.reduce(c, ReduceOp::Max, DType::F32, x).only(), zero);
  const Operand scale = c.map(DType::F32, {}, [&](const Index&) {
    return select(equal(low, high), like(zero, 1), (high - low) / like(zero, 255));
  });
  const Operand zero_point =
      c.map(DType::U8, {}, [&](const Index&) { return quantized(-low / scale.only(), zero, DType::U8); });
  return {c.map(DType::U8, x.shape,
                [&](const Index& i) { return quantized(x(i) / scale.only(), zero_point.only(), DType::U8); }),
          scale, zero_point};
}

void lower_dynamic_quantize(Context& c) {
  const Quantized y = quantize_to_own_range(c, c.input(0));
  c.set_output(0, y.values);
  c.set_output(1, y.scale);
  c.set_output(2, y.zero_point);
}

// ---- Matrix products

// A parameter of the left matrix is given for each row, and one of the right for each column. Shaped like this, it
// broadcasts to its matrix and to the product.
Operand as_matrix_parameter(Context& c, const Operand& values, bool is_left) {
  if (!values) return values;
  if (values.count() == 1) return c.reshape(values, {});
  return is_left && values.rank() == 1 ? c.reshape(values, {values.shape[0], 1}) : values;
}

Expr element_or(Context& c, const Operand& values, const Shape& shape, const Index& i, double fallback) {
  if (!values) return constant(DType::F32, fallback);
  c.expect_broadcast(values, shape, "a scale or a zero point");
  return real(values.broadcast(i));
}

// Bytes less their zero points are exact in F16, and so is the F32 sum of 256 of their products. So the product runs on
// tensor cores in chunks of that depth, which are then added up as integers.
Operand integer_matmul(Context& c, const Quantized& a, const Quantized& b) {
  constexpr int64_t kChunk = 256;
  if (a.values.rank() == 0 || b.values.rank() == 0) c.reject("a scalar cannot be multiplied as a matrix");
  const Operand left = a.values.rank() > 1 ? a.values : c.reshape(a.values, {1, a.values.shape[0]});
  const Operand right = b.values.rank() > 1 ? b.values : c.reshape(b.values, {b.values.shape[0], 1});
  const Dim depth = c.same(left.shape.back(), right.shape[right.rank() - 2], "the inner sizes");
  const Dim chunks = ceil_div(depth, kChunk);
  const Dim chunk = depth.is_constant() && depth != 0 ? round_up(ceil_div(depth, chunks), 16) : Dim(kChunk);

  const auto chunked = [&](const Operand& x, const Operand& zero_point, bool is_left) {
    const int chunk_axis = x.rank() - 2;
    const int depth_axis = chunk_axis + (is_left ? 1 : 0);
    const Operand zero = as_matrix_parameter(c, zero_point, is_left);
    return c.map(DType::F16, inserted(replaced(x.shape, depth_axis, chunk), chunk_axis, chunks), [&](const Index& i) {
      Index at = erased(i, chunk_axis);
      at[depth_axis] += i[chunk_axis] * chunk;
      return branch(less(at[depth_axis], depth), real(x(at)) - element_or(c, zero, x.shape, at, 0),
                    constant(DType::F32, 0));
    });
  };
  const Operand a_chunks = chunked(left, a.zero_point, true);
  const Operand parts = matmul(c, a_chunks, chunked(right, b.zero_point, false), DType::F32);
  const Operand sum = AxisSplit(parts.shape, {parts.rank() - 3}).reduce(c, ReduceOp::Sum, DType::I32, parts);
  Shape shape = sum.shape;
  if (a.values.rank() == 1) shape = erased(shape, sum.rank() - 2);
  if (b.values.rank() == 1) shape.pop_back();
  return c.reshape(sum, shape);
}

// Calls `finish` with each integer sum and the product of its scales.
Operand scaled_matmul(Context& c, const Quantized& a, const Quantized& b, DType type, const Operand& bias,
                      const std::function<Expr(const Expr& sum, const Expr& scale, const Index&)>& finish) {
  const Operand sum = integer_matmul(c, a, b);
  const Operand a_scale = as_matrix_parameter(c, a.scale, true);
  const Operand b_scale = as_matrix_parameter(c, b.scale, false);
  if (bias) c.expect_broadcast(bias, sum.shape, "the bias");
  return c.map(type, sum.shape, [&](const Index& i) {
    return finish(sum(i), element_or(c, a_scale, sum.shape, i, 1) * element_or(c, b_scale, sum.shape, i, 1), i);
  });
}

Quantized triple(const Context& c, int first) {
  return {c.input(first), c.input(first + 1), c.optional_input(first + 2)};
}

void lower_matmul_integer(Context& c) {
  c.set_output(integer_matmul(c, {c.input(0), {}, c.optional_input(2)}, {c.input(1), {}, c.optional_input(3)}));
}

void lower_linear_matmul(Context& c) {
  const DType type = c.input(7).type;
  c.set_output(
      scaled_matmul(c, triple(c, 0), triple(c, 3), type, {}, [&](const Expr& sum, const Expr& scale, const Index&) {
        return quantized(real(sum) * (scale / real(scalar(c, 6))), scalar(c, 7), type);
      }));
}

void set_float_product(Context& c, const Quantized& a, const Quantized& b, const Operand& bias) {
  c.set_output(scaled_matmul(c, a, b, b.scale.type, bias, [&](const Expr& sum, const Expr& scale, const Index& i) {
    return bias ? real(sum) * scale + bias.broadcast(i) : real(sum) * scale;
  }));
}

void lower_matmul_to_float(Context& c) {
  set_float_product(c, {c.input(0), c.input(2), c.optional_input(4)}, {c.input(1), c.input(3), c.optional_input(5)},
                    c.optional_input(6));
}

void lower_dynamic_matmul(Context& c) {
  set_float_product(c, quantize_to_own_range(c, c.input(0)), triple(c, 1), c.optional_input(4));
}

void lower_quantized_gemm(Context& c) {
  Quantized a = triple(c, 0);
  Quantized b = triple(c, 3);
  if (c.flag("transA")) a.values = c.transpose(c.input(0, 2), {1, 0});
  if (c.flag("transB")) b.values = c.transpose(c.input(3, 2), {1, 0});
  const Operand bias = c.optional_input(6);
  const DType type = type_or(c, 8, DType::F32);
  c.set_output(scaled_matmul(c, a, b, type, bias, [&](const Expr& sum, const Expr& scale, const Index& i) {
    const Expr total = real(bias ? sum + bias.broadcast(i) : sum);
    const Expr factor = scale * like(scale, c.real("alpha", 1));
    return is_float(type) ? total * factor : quantized(total * (factor / scalar(c, 7)), scalar(c, 8), type);
  }));
}

// ---- Convolutions

// Padding counts as the zero point, which is zero once that is taken off.
Operand integer_conv(Context& c, int x_input, int x_zero_input, int weights_input, int weights_zero_input) {
  const auto widened = [&](int input, const Parameter& zero_point) {
    const Operand x = c.input(input);
    return c.map(DType::I32, x.shape, [&](const Index& i) { return centered(x(i), zero_point(i)); });
  };
  const Operand x = widened(x_input, parameter(c, x_zero_input, {}));
  return convolve(c, x, widened(weights_input, parameter(c, weights_zero_input, c.input(weights_input).shape)));
}

void lower_conv_integer(Context& c) { c.set_output(integer_conv(c, 0, 2, 1, 3)); }

void lower_linear_conv(Context& c) {
  const Operand sum = add_channel_bias(c, integer_conv(c, 0, 2, 3, 5), 8);
  const Parameter weights_scale = parameter(c, 4, sum.shape, 1);
  const DType type = c.input(7).type;
  c.set_output(c.map(type, sum.shape, [&](const Index& i) {
    return quantized(real(sum(i)) * (scalar(c, 1) * weights_scale(i) / scalar(c, 6)), scalar(c, 7), type);
  }));
}

// ---- Operators that dequantise, compute and quantise again. A tensor is followed by its scale and its zero point.

Operand dequantized(Context& c, int input) {
  const Operand x = c.input(input);
  return c.map(DType::F32, x.shape,
               [&](const Index& i) { return real(centered(x(i), scalar(c, input + 2))) * scalar(c, input + 1); });
}

void set_quantized(Context& c, DType type, int scale_input, const Shape& shape, const Graph::MapBody& body) {
  c.set_output(c.map(type, shape, [&](const Index& i) {
    return quantized(body(i) / scalar(c, scale_input), scalar(c, scale_input + 1), type);
  }));
}

template <Op kOp>
void lower_linear_binary(Context& c) {
  const Operand a = dequantized(c, 0);
  const Operand b = dequantized(c, 3);
  set_quantized(c, c.input(0).type, 6, c.broadcast(a.shape, b.shape),
                [&](const Index& i) { return apply(kOp, a.broadcast(i), b.broadcast(i)); });
}

void lower_linear_sigmoid(Context& c) {
  const Operand x = dequantized(c, 0);
  set_quantized(c, c.input(0).type, 3, x.shape, [&](const Index& i) { return apply(Op::Sigmoid, x(i)); });
}

void lower_linear_leaky_relu(Context& c) {
  const Operand x = dequantized(c, 0);
  set_quantized(c, c.input(0).type, 3, x.shape,
                [&](const Index& i) { return leaky_relu(x(i), constant(x.type, c.real("alpha", 0.01F))); });
}

void lower_linear_global_average_pool(Context& c) {
  const Operand x = dequantized(c, 0);
  const AxisSplit split = AxisSplit::from(x.shape, c.axis(2, x.rank()), true);
  const Operand sum = split.reduce(c, ReduceOp::Sum, x.type, x);
  set_quantized(c, c.input(0).type, 3, sum.shape, [&](const Index& i) { return sum(i) / split.count(x.type); });
}

void lower_linear_concat(Context& c) {
  std::vector<Operand> parts = {dequantized(c, 2)};
  for (int input = 5; input < c.input_count(); input += 3) parts.push_back(dequantized(c, input));
  const Operand joined = concat(c, parts, c.axis(c.integer("axis"), parts[0].rank()));
  set_quantized(c, c.input(2).type, 0, joined.shape, joined);
}

constexpr Operator kOperators[] = {
    {"ConvInteger", 10, Types::Integers, 4, 1, kConvAttributes, lower_conv_integer},
    {"DequantizeLinear", 10, Types::Numbers, 3, 1, "axis block_size output_dtype", lower_dequantize},
    {"DynamicQuantizeLinear", 11, Types::Floats, 1, 3, "", lower_dynamic_quantize},
    {"MatMulInteger", 10, Types::Integers, 4, 1, "", lower_matmul_integer},
    {"QLinearConv", 10, Types::Integers, 9, 1, kConvAttributes, lower_linear_conv},
    {"QLinearMatMul", 10, Types::Integers, 8, 1, "", lower_linear_matmul},
    {"QuantizeLinear", 10, Types::Numbers, 3, 1, "axis block_size output_dtype precision=0|1|10|11|16 saturate",
     lower_quantize},
    {"com.microsoft::DequantizeLinear", 1, Types::Integers, 3, 1, "axis", lower_dequantize},
    {"com.microsoft::DynamicQuantizeMatMul", 1, Types::Floats, 5, 1, "", lower_dynamic_matmul},
    {"com.microsoft::MatMulIntegerToFloat", 1, Types::Integers, 7, 1, "", lower_matmul_to_float},
    {"com.microsoft::QGemm", 1, Types::Integers, 9, 1, "alpha transA transB", lower_quantized_gemm},
    {"com.microsoft::QLinearAdd", 1, Types::Integers, 8, 1, "", lower_linear_binary<Op::Add>},
    {"com.microsoft::QLinearConcat", 1, Types::Floats, kVariadic, 1, "axis", lower_linear_concat},
    {"com.microsoft::QLinearGlobalAveragePool", 1, Types::Integers, 5, 1, "channels_last=0",
     lower_linear_global_average_pool},
    {"com.microsoft::QLinearLeakyRelu", 1, Types::Integers, 5, 1, "alpha", lower_linear_leaky_relu},
    {"com.microsoft::QLinearMul", 1, Types::Integers, 8, 1, "", lower_linear_binary<Op::Mul>},
    {"com.microsoft::QLinearSigmoid", 1, Types::Integers, 5, 1, "", lower_linear_sigmoid},
    {"com.microsoft::QuantizeLinear", 1, Types::Floats, 3, 1, "axis", lower_quantize},
};

}  // namespace

Operators quantization_operators() { return kOperators; }

}  // namespace kiln
