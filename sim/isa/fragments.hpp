#pragma once

#include "sim/isa/lanes.hpp"

// What mma and wgmma share. In every fragment, lane = 4 * group + thread: the group picks a row of A or D or a
// column of B, and the thread picks consecutive elements along k.
namespace kiln::sim {

// Converts packed elements, a multiple of 16 bytes of them. Small integers are exact as floats, and so are the
// sums of one instruction's products of them.
void unpack_elements(Type type, const void* words, u32 bytes, float* values);

// A 16-row operand: the value of row r at depth k is at [r * depth + k].
constexpr u32 max_depth = 64;
using RowMajorA = std::array<float, 16 * max_depth>;
// Reads A from the lanes of two or four registers.
void gather_a(const std::array<const u32*, 4>& registers, u32 count, Type type, RowMajorA& a);
// Turns eight rows of `depth` values, a multiple of four, into `depth` rows of eight.
void transpose_columns(const float* columns, u32 depth, float* b);

// Adds the product of A with eight columns of B, where B's value at depth k is at [k * 8 + column], to two f16
// pairs or four 32-bit accumulators a lane. Without `addend`, it replaces them.
struct Accumulators {
  Type type;
  const Operand* result;

  const Operand* addend;
  bool saturate;
};
void multiply_tile(const Warp& warp, const RowMajorA& a, const float* b, u32 depth, const Accumulators& accumulators);

// For .aligned instructions that need all 32 lanes: true once they are here.
bool gather_whole_warp(Warp& warp, Mask mask);

}  // namespace kiln::sim
