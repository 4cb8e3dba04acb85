// The circular functions and their inverses. They have no cheaper form for 16-bit results: the hardware's sine is
// good only near zero, and position encodings pass angles in the thousands.
#include <array>
#include <cmath>
#include <numbers>

#include "ptx/math.hpp"
#include "ptx/math_support.hpp"
#include "ptx/math_tables.hpp"

namespace kiln::ptx {

using namespace math_support;
using namespace tables;

namespace {

Table half_pi(const Format& f) { return f.pick<Table>(kHalfPiParts32, kHalfPiParts64); }

// angle + quadrant * pi / 2, modulo a full turn
struct ReducedAngle {
  Value angle;
  Value quadrant;  // I32
};

// Word 0 is the one before the point.
Value two_over_pi_word(const Format& f, int number) {
  if (number == 0) return Value::integer(f.word, 0);
  const int n = number - 1;
  const uint64_t word = f.type == Type::F64 ? kTwoOverPi[n] : kTwoOverPi[n / 2] >> (n % 2 == 0 ? 32 : 0) & 0xffffffff;
  return Value::integer(f.word, static_cast<int64_t>(word));
}

// Three words of 2 / pi from bit `start` on, picked by selects so that no table is in memory.
std::array<Value, 3> two_over_pi_window(const Format& f, const Value& start) {
  const int width = bits_of(f.word);
  const int last_start = f.bias - f.mantissa_bits - 2 + width;
  std::array<Value, 4> words;
  for (int n = 0; n < 4; ++n) {
    words[n] = two_over_pi_word(f, n);
    for (int first = 1; first * width <= last_start; ++first) {
      words[n] = select(start >= first * width, two_over_pi_word(f, first + n), words[n]);
    }
  }
  const Value shift = start & (width - 1);
  const auto joined = [&](int n) { return words[n] << shift | words[n + 1] >> 1 >> (width - 1 - shift); };
  return {joined(0), joined(1), joined(2)};
}

// Payne and Hanek's reduction: multiplies the mantissa by just the bits of 2 / pi that matter modulo 4.
ReducedAngle reduce_large(const Value& x) {
  const Format f = format_of(x);
  const int width = bits_of(f.word);
  const Value bits = bitcast(x, f.word);
  const Value hidden_bit = Value::integer(f.word, int64_t{1} << f.mantissa_bits);
  const Value mantissa = (bits & (hidden_bit - 1)) | hidden_bit;
  const Value exponent = convert(bits >> f.mantissa_bits, Type::I32) - (f.bias + f.mantissa_bits);
  const auto window = two_over_pi_window(f, exponent + (width - 2));

  const Value carried = mul_hi(mantissa, window[2]);
  const Value low = mantissa * window[1] + carried;
  const Value without_carry = mantissa * window[0] + mul_hi(mantissa, window[1]);
  const Value high = select(low < carried, without_carry + 1, without_carry);

  // The fraction of a quadrant, measured from the nearer end.
  const Value fraction = high << 2 | low >> (width - 2);
  const Value past_middle = bitcast(fraction, f.signed_word) < 0;
  const Value upper = select(past_middle, ~fraction, fraction);
  const Value lower = select(past_middle, ~(low << 2), low << 2);
  const Value head = convert(upper, f.type);
  const Value rounded_off = convert(bitcast(upper - convert(head, f.word), f.signed_word), f.type);
  const Value tail = fma(convert(lower, f.type), f(std::ldexp(1, -width)), rounded_off);
  const auto unit = [&](int part) { return f(std::ldexp(half_pi(f)[part], -width)); };
  const Value angle = fma(head, unit(0), fma(head, unit(1), tail * unit(0)));
  const Value quadrant = convert(high >> (width - 2), Type::I32);
  return {select(past_middle, -angle, angle), select(past_middle, quadrant + 1, quadrant)};
}

// For an x that is not negative.
ReducedAngle reduce(const Value& x) {
  const Format f = format_of(x);
  const Nearest n = nearest_integer(x, 2 / std::numbers::pi);
  Value rest = x;
  for (const double part : half_pi(f)) rest = fma(n.real, f(-part), rest);

  const Variable angle(rest);
  const Variable quadrant(n.integer);
  if_then((x >= f(f.pick(0x1p17, 0x1p30))) & (x < f(kInfinity)), [&] {
    const ReducedAngle large = reduce_large(x);
    angle.set(large.angle);
    quadrant.set(large.quadrant);
  });
  return {angle.get(), quadrant.get()};
}

Value small_sin(const Value& x) { return odd_polynomial(x, format_of(x).pick<Table>(kSin32, kSin64)); }

Value small_cos(const Value& x) {
  const Format f = format_of(x);
  return fma(polynomial(x * x, f.pick<Table>(kCos32, kCos64)), x * x, f(1));
}

Value sin_in_quadrant(const Value& angle, const Value& quadrant) {
  const Value magnitude = select((quadrant & 1) == 0, small_sin(angle), small_cos(angle));
  return select((quadrant & 2) == 0, magnitude, -magnitude);
}

Value negated_with(const Value& x, const Value& result) {
  return select(bitcast(x, format_of(x).signed_word) < 0, -result, result);
}

// quarters * pi / 2 + factor * x
Value from_right_angles(int quarters, double factor, const Value& x) {
  const Format f = format_of(x);
  return add_rounded(fma(x, f(factor), f(quarters * half_pi(f)[1])), f(quarters * half_pi(f)[0]));
}

// asin(|x|) for a small x, or else acos(|x|) / 2
Value small_arc(const Value& x, const Value& is_small) {
  const Format f = format_of(x);
  const Value square = select(is_small, x * x, fma(abs(x), f(-0.5), f(0.5)));
  const Value sine = select(is_small, abs(x), sqrt(square, Accuracy::Full));
  return fma(polynomial(square, f.pick<Table>(kAsin32, kAsin64)) * square, sine, sine);
}

}  // namespace

Value sin(const Value& x, Accuracy /*accuracy*/) {
  const auto [angle, quadrant] = reduce(abs(x));
  return negated_with(x, sin_in_quadrant(angle, quadrant));
}

Value cos(const Value& x, Accuracy /*accuracy*/) {
  const auto [angle, quadrant] = reduce(abs(x));
  return sin_in_quadrant(angle, quadrant + 1);
}

Value tan(const Value& x, Accuracy /*accuracy*/) {
  const auto [angle, quadrant] = reduce(abs(x));
  const Value even = (quadrant & 1) == 0;
  const Value sine = small_sin(angle);
  const Value cosine = small_cos(angle);
  return negated_with(x, divide(select(even, sine, -cosine), select(even, cosine, sine), Accuracy::Full));
}

Value asin(const Value& x, Accuracy /*accuracy*/) {
  const Value is_small = abs(x) <= format_of(x)(0.5);
  const Value arc = small_arc(x, is_small);
  return with_sign_of(x, select(is_small, arc, from_right_angles(1, -2, arc)));
}

Value acos(const Value& x, Accuracy /*accuracy*/) {
  const Format f = format_of(x);
  const Value is_small = abs(x) <= f(0.5);
  const Value arc = small_arc(x, is_small);
  const Value near_ends = select(x > f(0), arc + arc, from_right_angles(2, -2, arc));
  return select(is_small, from_right_angles(1, -1, with_sign_of(x, arc)), near_ends);
}

Value atan(const Value& x, Accuracy /*accuracy*/) {
  const Format f = format_of(x);
  const Value a = abs(x);
  const Value steep = a > f(1);
  const Value arc = odd_polynomial(select(steep, reciprocal(min(a, f(0x1p64))), a), f.pick<Table>(kAtan32, kAtan64));
  return with_sign_of(x, select(steep, from_right_angles(1, -1, arc), arc));
}

}  // namespace kiln::ptx
