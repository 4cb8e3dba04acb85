#pragma once

#include <cstdint>

#include "ptx/builder.hpp"

// Maths functions on F32 and F64, without calls or local memory. docs/accuracy.md states their bounds.
namespace kiln::ptx {

enum class Accuracy : uint8_t {
  Full,  // a few ULPs of the operand's type
  Half,  // for an F32 that ends up in 16 bits: as few instructions as keep it within about one fp16 ULP
};

Value floor(const Value& x);
Value ceil(const Value& x);
Value round_to_even(const Value& x);
Value trunc(const Value& x);
Value min_or_nan(const Value& a, const Value& b);
Value max_or_nan(const Value& a, const Value& b);
Value multiply_rounded(const Value& a, const Value& b);  // never contracted into an fma
Value fmod(const Value& a, const Value& b);
Value exp2_approximate(const Value& x);                 // F32, one instruction, flushing subnormals
Value divide_unsigned(const Value& a, const Value& b);  // U32 or U64, by a divisor that is not zero
// An integer or F64 as an F32 that a second rounding, to 16 bits, takes to the value nearest the original.
Value round_to_odd_f32(const Value& x);

Value divide(const Value& a, const Value& b, Accuracy accuracy);
Value pow(const Value& base, const Value& exponent, Accuracy accuracy);
Value sqrt(const Value& x, Accuracy accuracy);
Value rsqrt(const Value& x, Accuracy accuracy);
Value exp(const Value& x, Accuracy accuracy);
Value expm1(const Value& x, Accuracy accuracy);
Value log(const Value& x, Accuracy accuracy);
Value log1p(const Value& x, Accuracy accuracy);
Value sin(const Value& x, Accuracy accuracy);
Value cos(const Value& x, Accuracy accuracy);
Value tan(const Value& x, Accuracy accuracy);
Value asin(const Value& x, Accuracy accuracy);
Value acos(const Value& x, Accuracy accuracy);
Value atan(const Value& x, Accuracy accuracy);
Value sinh(const Value& x, Accuracy accuracy);
Value cosh(const Value& x, Accuracy accuracy);
Value tanh(const Value& x, Accuracy accuracy);
Value asinh(const Value& x, Accuracy accuracy);
Value acosh(const Value& x, Accuracy accuracy);
Value atanh(const Value& x, Accuracy accuracy);
Value erf(const Value& x, Accuracy accuracy);
Value sigmoid(const Value& x, Accuracy accuracy);
Value gelu(const Value& x, Accuracy accuracy);
// x * sigmoid(gate), where the gate has the sign of x, as in SiLU. At Accuracy::Half it is cheaper than its parts.
Value swish(const Value& x, const Value& gate, Accuracy accuracy);

}  // namespace kiln::ptx
