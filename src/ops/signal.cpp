// Fourier transforms and windows.
#include <numbers>

#include "ops/context.hpp"
#include "ops/slicing.hpp"

namespace kiln {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// The factors of a length, one for each stage. A length that is known only at run time is a single stage.
Shape radices_of(const Dim& length) {
  if (!length.is_constant()) return {length};
  constexpr int64_t kPreferredRadix = 8;
  Shape radices;
  for (int64_t rest = length.constant(); rest > 1; rest /= radices.back().constant()) {
    int64_t radix = kPreferredRadix;
    while (radix > 1 && rest % radix != 0) --radix;
    if (radix == 1) {
      for (radix = kPreferredRadix + 1; rest % radix != 0; ++radix) radix = radix * radix > rest ? rest - 1 : radix;
    }
    radices.emplace_back(radix);
  }
  return radices;
}

// Stockham's form of the fast transform, unscaled, of complex numbers on the last axis. After the stages so far have
// covered `done` points, position k * rest + r holds frequency k of the subsequence r, r + rest, r + 2 * rest, ...
// These are reductions rather than matmuls, since TF32 would drown the quiet frequencies.
Operand fourier_transform(Context& c, Operand x, int axis, bool inverse) {
  const Dim length = x.shape[axis];
  const int last = x.rank() - 1;
  const Operand roots = c.map(x.type, {length, 2}, [&](const Index& i) {
    const Expr angle =
        cast(i[0], DType::F64) * constant(DType::F64, inverse ? -kTurn : kTurn) / cast(length, DType::F64);
    return select(equal(i[1], Dim(0)), apply(Op::Cos, angle), apply(Op::Sin, angle));
  });
  Dim done = 1;
  for (const Dim& radix : radices_of(length)) {
    const Dim rest = floor_div(length, done * radix);
    x = c.reduce(ReduceOp::Sum, x.type, x.shape, {radix}, [&](const Index& i, const Index& j) {
      const Dim frequency = floor_div(i[axis], rest);
      Expr root = mod(j[0] * frequency, done * radix) * rest;
      if (!provably_le(length * radix, int64_t{1} << 30)) {
        const auto wide = [](const Dim& dim) { return cast(dim, DType::U64); };
        root = cast(apply(Op::Rem, wide(j[0]) * wide(frequency * rest), wide(length)), DType::I64);
      }
      const Index source = replaced(i, axis, (mod(frequency, done) * radix + j[0]) * rest + mod(i[axis], rest));
      const Expr other = x(replaced(source, last, 1 - i[last])) * roots.lookup({root, Dim(1)});
      return x(source) * roots.lookup({root, Dim(0)}) + select(equal(i[last], Dim(0)), other, -other);
    });
    done *= radix;
  }
  return x;
}

void require_real_or_complex(Context& c, const Dim& parts) {
  c.require(equal(parts, Dim(1)) | equal(parts, Dim(2)), "the last size is {}, and must be 1 or 2", {parts});
}

void lower_dft(Context& c) {
  const Operand x = c.input(0);
  const int last = c.axis(-1, x.rank());
  const int axis =
      c.axis(c.has_input(2) ? c.fixed(c.host_dim(c.input(2))) : c.integer("axis", c.opset() < 20 ? 1 : -2), x.rank());
  if (axis == last) c.reject("the last axis holds real and imaginary parts, and cannot be transformed");
  require_real_or_complex(c, x.shape[last]);
  const bool inverse = c.flag("inverse");
  const bool from_half = inverse && c.flag("onesided");
  Dim length = c.has_input(1) ? c.host_dim(c.input(1)) : from_half ? (x.shape[axis] - 1) * 2 : x.shape[axis];
  c.require(less(Dim(0), length), "the length is {}", {length});
  length = max(length, 0);

  const Shape shape = replaced(replaced(x.shape, axis, length), last, 2);
  const Operand padded = c.map(compute_type(x.type), shape, [&](const Index& i) {
    const Index source = replaced(i, axis, from_half ? min(i[axis], length - i[axis]) : i[axis]);
    const Expr element =
        branch(less(source[axis], x.shape[axis]) & less(i[last], x.shape[last]), x(source), constant(x.type, 0));
    return from_half ? select(less(length, i[axis] * 2) & equal(i[last], Dim(1)), -element, element) : element;
  });
  const Operand y = fourier_transform(c, padded, axis, inverse);
  const Shape kept = !c.flag("onesided") ? shape
                     : from_half         ? replaced(shape, last, 1)
                                         : replaced(shape, axis, floor_div(length, 2) + 1);
  c.set_output(c.map(x.type, kept, [&](const Index& i) { return inverse ? y(i) / cast(length, y.type) : y(i); }));
}

void lower_stft(Context& c) {
  const Operand given = c.input(0);
  const Operand x = given.rank() == 2 ? c.reshape(given, inserted(given.shape, 2, 1)) : c.input(0, 3);
  require_real_or_complex(c, x.shape[2]);
  const Dim step = c.host_dim(c.input(1));
  Dim length = c.has_input(2) ? c.input(2, 1).shape[0] : c.has_input(3) ? c.host_dim(c.input(3)) : x.shape[1];
  if (c.has_input(2) && c.has_input(3))
    length = c.same(length, c.host_dim(c.input(3)), "the lengths of window and frame");
  c.require(less(Dim(0), step) & less(Dim(0), length) & less_equal(length, x.shape[1]),
            "frames of {} at steps of {} do not fit a signal of {}", {length, step, x.shape[1]});
  length = max(length, 0);
  const Dim hop = max(step, 1);
  const Operand window = c.optional_input(2);
  const Shape shape = {x.shape[0], max(floor_div(x.shape[1] - length, hop) + 1, 0), length, 2};
  const Operand frames = c.map(compute_type(x.type), shape, [&](const Index& i) {
    const Expr sample = branch(less(i[3], x.shape[2]), x({i[0], i[1] * hop + i[2], i[3]}), constant(x.type, 0));
    return window ? sample * window({i[2]}) : sample;
  });
  const Operand y = fourier_transform(c, frames, 2, false);
  c.set_output(c.convert(c.flag("onesided", true) ? narrow(c, y, 2, 0, floor_div(length, 2) + 1) : y, x.type));
}

void set_cosine_window(Context& c, double level, double first, double second) {
  const Dim size = c.size(c.host_dim(c.input(0)), "the size");
  const DType type = c.type("output_datatype", DType::F32);
  const DType real = type == DType::F64 ? type : DType::F32;
  c.set_output(c.map(type, {size}, [&](const Index& i) {
    const Expr angle =
        cast(i[0], real) * constant(real, kTurn) / cast(c.flag("periodic", true) ? size : size - 1, real);
    const Expr sum = like(angle, level) - like(angle, first) * apply(Op::Cos, angle);
    return second == 0 ? sum : sum + like(angle, second) * apply(Op::Cos, angle + angle);
  }));
}

void lower_hann_window(Context& c) { set_cosine_window(c, 0.5, 0.5, 0); }
void lower_hamming_window(Context& c) { set_cosine_window(c, 25.0 / 46, 21.0 / 46, 0); }
void lower_blackman_window(Context& c) { set_cosine_window(c, 0.42, 0.5, 0.08); }

void lower_mel_weight_matrix(Context& c) {
  const Dim bands = c.size(c.host_dim(c.input(0)), "num_mel_bins");
  const Dim length = c.size(c.host_dim(c.input(1)), "dft_length");
  const auto real = [](const Expr& x) { return cast(x, DType::F64); };
  const auto number = [](double x) { return constant(DType::F64, x); };
  const auto argument = [&](int input) {
    return real(c.expect(c.input(input), Shape(c.input(input).rank(), 1), "an input").only());
  };
  // The mel scale up to a constant factor, which cancels.
  const Expr low = apply(Op::Log1p, argument(3) / number(700));
  const Expr high = apply(Op::Log1p, argument(4) / number(700));
  const Expr rate = argument(2);
  const Operand edges = c.map(DType::F64, {bands + 2}, [&](const Index& i) {
    const Expr hertz = number(700) * apply(Op::Expm1, low + (high - low) / real(bands + 2) * real(i[0]));
    return apply(Op::Floor, real(length + 1) * hertz / rate);
  });
  c.set_output(c.map(c.type("output_datatype", DType::F32), {floor_div(length, 2) + 1, bands}, [&](const Index& i) {
    const Expr bin = real(i[0]);
    const Expr peak = edges({i[1] + 1});
    const Expr foot = select(less(bin, peak), edges({i[1]}), edges({i[1] + 2}));
    const Expr slope = select(equal(foot, peak), number(0), maximum((bin - foot) / (peak - foot), number(0)));
    return select(equal(bin, peak), number(1), slope);
  }));
}

constexpr std::string_view kWindow = "output_datatype periodic";

constexpr Operator kOperators[] = {
    {"BlackmanWindow", 17, Types::Integers, 1, 1, kWindow, lower_blackman_window},
    {"DFT", 17, Types::Floats, 3, 1, "axis inverse onesided", lower_dft},
    {"HammingWindow", 17, Types::Integers, 1, 1, kWindow, lower_hamming_window},
    {"HannWindow", 17, Types::Integers, 1, 1, kWindow, lower_hann_window},
    {"MelWeightMatrix", 17, Types::Integers, 5, 1, "output_datatype", lower_mel_weight_matrix},
    {"STFT", 17, Types::Floats, 4, 1, "onesided", lower_stft},
};

}  // namespace

Operators signal_operators() { return kOperators; }

}  // namespace kiln
