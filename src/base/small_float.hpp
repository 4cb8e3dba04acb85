#pragma once

#include <cstdint>

#include "base/dtype.hpp"

// The floats of 8 and 4 bits, as codes.
namespace kiln {

struct SmallFloat {
  int mantissa_bits;
  int bias;
  uint32_t sign_bit;      // 0 for E8M0, whose codes are bare exponents
  uint32_t largest_code;  // of a finite value
  uint32_t nan_code;      // E2M1 has no NaN, and gives its largest value
  bool has_infinity;      // at the code after the largest

  static SmallFloat of(DType type);
  bool has_negative_zero() const { return nan_code != sign_bit; }
};

// Rounds to nearest even and saturates, but keeps an infinity where the format has one. E8M0 drops the sign and rounds
// up.
uint32_t to_small_float(double value, DType type);
float from_small_float(uint32_t code, DType type);
float largest_small_float(DType type);

}  // namespace kiln
