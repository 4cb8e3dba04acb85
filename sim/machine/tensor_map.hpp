#pragma once

#include <array>

#include "sim/machine/fault.hpp"

namespace kiln::sim {

// What the simulated driver keeps in the 128 opaque bytes of a CUtensorMap.
struct TensorMap {
  static constexpr u32 valid_mark = 0x70616D54;
  enum class Fill : u8 { Zero, Nan };

  u32 mark = valid_mark;
  u8 rank = 0;
  u8 element_bytes = 0;
  // Zero for none.
  u8 swizzle_bytes = 0;
  bool im2col = false;
  // Callers may clear bit 21 of this word, to work around a fault of some real drivers.
  u64 unused = 0;
  u64 address = 0;
  std::array<u64, 5> sizes{};
  // In bytes, from the second dimension on.
  std::array<u64, 4> strides{};
  // For im2col, the channels of a pixel and then the pixels of a column.
  std::array<u16, 5> box{};
  std::array<s16, 3> lower_corner{};
  std::array<s16, 3> upper_corner{};
  std::array<u8, 5> steps{};
  Fill fill = Fill::Zero;
  bool rounds_to_tf32 = false;
  // The Type that a reduction computes in.
  u8 type = 0;
};

static_assert(sizeof(TensorMap) <= 128);

}  // namespace kiln::sim
