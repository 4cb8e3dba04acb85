#include "base/small_float.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.hpp"

namespace kiln {

SmallFloat SmallFloat::of(DType type) {
  switch (type) {
    case DType::F8E4M3: return {3, 7, 0x80, 0x7e, 0x7f, false};
    case DType::F8E4M3Uz: return {3, 8, 0x80, 0x7f, 0x80, false};
    case DType::F8E5M2: return {2, 15, 0x80, 0x7b, 0x7f, true};
    case DType::F8E5M2Uz: return {2, 16, 0x80, 0x7f, 0x80, false};
    case DType::F4E2M1: return {1, 1, 0x8, 0x7, 0x7, false};
    case DType::F8E8M0: return {0, 127, 0, 0xfe, 0xff, false};
    default: fail(ErrorKind::Internal, "{} is not a small float", type);
  }
}

uint32_t to_small_float(double value, DType type) {
  const SmallFloat f = SmallFloat::of(type);
  if (std::isnan(value)) return f.nan_code;
  const double magnitude = std::min<double>(std::fabs(value), largest_small_float(type));
  if (type == DType::F8E8M0) {
    const int exponent = std::max(std::ilogb(magnitude), -f.bias);
    return static_cast<uint32_t>(exponent + f.bias + (magnitude > std::ldexp(1.0, exponent) ? 1 : 0));
  }
  // Subnormals share the smallest normal's exponent, and a mantissa that rounds up carries into the exponent.
  const int exponent = std::max(std::ilogb(magnitude), 1 - f.bias);
  const auto mantissa = static_cast<int>(std::nearbyint(std::ldexp(magnitude, f.mantissa_bits - exponent)));
  const auto code = static_cast<uint32_t>(((exponent + f.bias - 1) << f.mantissa_bits) + mantissa +
                                          (f.has_infinity && std::isinf(value) ? 1 : 0));
  return std::signbit(value) && (code != 0 || f.has_negative_zero()) ? code | f.sign_bit : code;
}

float from_small_float(uint32_t code, DType type) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const SmallFloat f = SmallFloat::of(type);
  if (type == DType::F8E8M0) return code == f.nan_code ? kNan : std::ldexp(1.0F, static_cast<int>(code) - f.bias);
  const uint32_t rest = code & (f.sign_bit - 1);
  const uint32_t steps = std::max(rest >> f.mantissa_bits, 1U) - 1;  // of the exponent, above the smallest
  float magnitude = std::ldexp(static_cast<float>(rest - (steps << f.mantissa_bits)),
                               static_cast<int>(steps) + 1 - f.bias - f.mantissa_bits);
  if (rest > f.largest_code || (code == f.sign_bit && !f.has_negative_zero())) magnitude = kNan;
  if (f.has_infinity && rest == f.largest_code + 1) magnitude = std::numeric_limits<float>::infinity();
  return (code & f.sign_bit) != 0 ? -magnitude : magnitude;
}

float largest_small_float(DType type) { return from_small_float(SmallFloat::of(type).largest_code, type); }

}  // namespace kiln
