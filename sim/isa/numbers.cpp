#include "sim/isa/numbers.hpp"

#include <algorithm>
#include <limits>

namespace kiln::sim {
namespace {

struct Format {
  int exponent_bits;
  int mantissa_bits;
  // Unused low bits.
  int padding;
  // The code of the largest finite value. If there is an infinity, it is the next code; all above are NaN.
  u32 largest;
  bool has_infinity;

  int lowest_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  u32 sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
};

Format format_of(Type type) {
  switch (type) {
    case Type::F16: return {5, 10, 0, 0x7BFF, true};
    case Type::BF16: return {8, 7, 0, 0x7F7F, true};
    case Type::TF32: return {8, 10, 13, 0x3FBFF, true};
    case Type::E4M3: return {4, 3, 0, 0x7E, false};
    case Type::E5M2: return {5, 2, 0, 0x7B, true};
    case Type::E2M1: return {2, 1, 0, 0x7, false};
    default: return {8, 23, 0, 0x7F7FFFFF, true};
  }
}

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<u64>(exponent + 1023) << 52); }

}  // namespace

Type element_of(Type type) {
  switch (type) {
    case Type::F16X2: return Type::F16;
    case Type::BF16X2: return Type::BF16;
    case Type::E4M3X2: return Type::E4M3;
    case Type::E5M2X2: return Type::E5M2;
    case Type::E2M1X2: return Type::E2M1;
    default: return type;
  }
}

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::NearestEven: return std::nearbyint(value);
    case Rounding::Zero: return std::trunc(value);
    case Rounding::Down: return std::floor(value);
    case Rounding::Up: return std::ceil(value);
    case Rounding::NearestAway: return std::round(value);
  }
  return value;
}

double decode_float(Type type, u64 bits) {
  if (type == Type::F64) return std::bit_cast<double>(bits);
  if (type == Type::F32) return as_float(static_cast<u32>(bits));
  const Format format = format_of(type);
  const auto code = static_cast<u32>(bits >> format.padding);
  const u32 magnitude = code & (format.sign_bit() - 1);
  const double sign = code & format.sign_bit() ? -1 : 1;
  if (magnitude == format.largest + 1 && format.has_infinity) return sign * std::numeric_limits<double>::infinity();
  if (magnitude > format.largest) return std::numeric_limits<double>::quiet_NaN();
  const u32 steps_above_lowest = std::max(magnitude >> format.mantissa_bits, 1U) - 1;
  const u32 significand = magnitude - (steps_above_lowest << format.mantissa_bits);
  const int exponent = static_cast<int>(steps_above_lowest) + format.lowest_exponent();
  return sign * significand * power_of_two(exponent - format.mantissa_bits);
}

u64 encode_float(Type type, double value, Rounding rounding, bool saturate) {
  if (type == Type::F64) return std::bit_cast<u64>(value);
  const Format format = format_of(type);
  if (std::isnan(value)) return u64{format.sign_bit() - 1} << format.padding;
  const bool negative = std::signbit(value);
  const int own_exponent = static_cast<int>(std::bit_cast<u64>(value) >> 52 & 0x7FF) - 1023;
  const int exponent = std::max(own_exponent, format.lowest_exponent());
  u64 magnitude = u64{format.largest} + 1;
  if (!std::isinf(value)) {
    const double significand = round_to_integer(value * power_of_two(format.mantissa_bits - exponent), rounding);
    magnitude = (static_cast<u64>(exponent - format.lowest_exponent()) << format.mantissa_bits) +
                static_cast<u64>(std::fabs(significand));
  }
  if (magnitude > format.largest) {
    const bool inwards = rounding == Rounding::Zero || rounding == (negative ? Rounding::Up : Rounding::Down);
    const bool stays_finite = saturate || !format.has_infinity || (inwards && !std::isinf(value));
    magnitude = format.largest + (stays_finite ? 0 : 1);
  }
  return (magnitude | (negative ? format.sign_bit() : 0)) << format.padding;
}

}  // namespace kiln::sim
