#include "base/half.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace kiln {
namespace {

uint16_t narrow(double value, int mantissa_bits) {
  const int bias = (1 << (14 - mantissa_bits)) - 1;
  const int infinity = (2 * bias + 1) << mantissa_bits;
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return static_cast<uint16_t>(sign | infinity);
  // Subnormals share the smallest normal's exponent, and a mantissa that rounds up carries into the exponent.
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const auto mantissa = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), mantissa_bits - exponent)));
  return static_cast<uint16_t>(sign | std::min(((exponent + bias - 1) << mantissa_bits) + mantissa, infinity));
}

}  // namespace

uint16_t to_f16(double value) { return narrow(value, 10); }
uint16_t to_bf16(double value) { return narrow(value, 7); }

float from_f16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const auto mantissa = static_cast<float>(bits & 1023);
  float magnitude = exponent == 0 ? std::ldexp(mantissa, -24) : std::ldexp(mantissa + 1024, exponent - 25);
  if (exponent == 31) {
    magnitude = mantissa == 0 ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace kiln
