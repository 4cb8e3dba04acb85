#pragma once

#include <limits>
#include <span>
#include <string_view>

#include "ptx/math.hpp"

// What the files behind ptx/math.hpp share. Everything serves both F32 and F64.
namespace kiln::ptx::math_support {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

using Table = std::span<const double>;

struct Format {
  Type type;
  Type word;  // the unsigned integer of the same size
  Type signed_word;
  int mantissa_bits;  // stored
  int bias;

  Value operator()(double constant) const { return Value::real(type, constant); }
  template <typename T>
  T pick(T for_f32, T for_f64) const {
    return type == Type::F32 ? for_f32 : for_f64;
  }
};

Format format_of(const Value& x);

// `opcode` with the type of the operands appended.
Value instruction(std::string_view opcode, std::initializer_list<Value> operands);
// These round on their own, where the operators might be contracted.
inline Value add_rounded(const Value& a, const Value& b) { return instruction("add.rn", {a, b}); }
inline Value subtract_rounded(const Value& a, const Value& b) { return instruction("sub.rn", {a, b}); }
inline Value with_sign_of(const Value& sign, const Value& x) { return instruction("copysign", {sign, x}); }

Value polynomial(const Value& x, Table coefficients);
Value odd_polynomial(const Value& x, Table coefficients);  // x + x^3 P(x^2)

// 1 / x within an ULP, for an x that is normal and finite and whose reciprocal is normal too.
Value reciprocal(const Value& x);
// x * 2^exponent, for an x near 1 and an I32 exponent of up to twice the format's range.
Value scale(const Value& x, const Value& exponent);

// x = mantissa * 2^exponent with the mantissa in [low, 2 * low), for a positive finite x.
struct Normalized {
  Value mantissa;
  Value exponent;  // I32
};
Normalized normalize(const Value& x, double low);

// The integer nearest to x * factor, which must be well within the mantissa's range.
struct Nearest {
  Value real;
  Value integer;  // I32
};
Nearest nearest_integer(const Value& x, double factor);

}  // namespace kiln::ptx::math_support
