#pragma once

#include <bit>
#include <cmath>

#include "sim/ptx/program.hpp"

namespace kiln::sim {

// Any float type of one value, exactly. A TF32 value is read from the upper 19 of its 32 bits.
double decode_float(Type type, u64 bits);
// Correctly rounded. With `saturate`, and for formats with no infinity, overflow gives the largest finite value.
u64 encode_float(Type type, double value, Rounding rounding = Rounding::NearestEven, bool saturate = false);
double round_to_integer(double value, Rounding rounding);
// F16 for F16X2 and so on; other types stand for themselves.
Type element_of(Type type);

// The rest is free of branches, so that loops over lanes vectorise.

constexpr u32 canonical_nan = 0x7FFFFFFF;

inline float as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 as_bits(float value) { return std::bit_cast<u32>(value); }

inline float flushed(float value) {
  const u32 bits = as_bits(value);
  return as_float((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits);
}

inline float f16_to_float(u32 bits) {
  const u32 magnitude = bits & 0x7FFF;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224U << 23 : 112U << 23);
  const u32 subnormal = as_bits(static_cast<float>(static_cast<s32>(magnitude)) * 0x1p-24F);
  return as_float((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline u32 float_to_f16(float value) {
  const u32 magnitude = as_bits(value) & 0x7FFFFFFF;
  // Adding one half lines the last place of a subnormal f16 up with that of an f32, so the host does the rounding.
  const u32 subnormal = as_bits(as_float(magnitude) + 0.5F) - as_bits(0.5F);
  const u32 normal = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const u32 finite = magnitude < 113U << 23 ? subnormal : normal;
  const u32 result = (magnitude >= 143U << 23 ? 0x7C00 : finite) | (as_bits(value) >> 16 & 0x8000);
  return magnitude > 0x7F800000 ? 0x7FFF : result;
}

inline float bf16_to_float(u32 bits) { return as_float(bits << 16); }

inline u32 float_to_bf16(float value) {
  const u32 bits = as_bits(value);
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline u32 float_to_tf32(u32 bits, bool ties_away = false) {
  const u32 rounded = (bits + 0xFFF + (ties_away ? 1 : bits >> 13 & 1)) & 0xFFFFE000;
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFE000 : rounded;
}

inline float tf32_to_float(u32 bits) { return as_float(bits & 0xFFFFE000); }

}  // namespace kiln::sim
