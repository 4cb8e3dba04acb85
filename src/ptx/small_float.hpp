#pragma once

#include <span>

#include "base/dtype.hpp"
#include "ptx/builder.hpp"

// The floats of 8 and 4 bits on any GPU, with the meaning that base/small_float.hpp gives them.
namespace kiln::ptx {

// The F32 value of element `number` of a word.
Value unpack_small_float(const Value& word, DType type, int number);
// One word, from as many F32 elements as it holds or fewer.
Value pack_small_floats(std::span<const Value> elements, DType type);

// The value that packing and unpacking an F32 gives.
Value round_to_small_float(const Value& x, DType type);

// All elements of a word of E4M3, E5M2, I8 or E2M1, exactly and in order, as two or four pairs of F16.
Values to_f16_pairs(const Value& word, DType type);
Value multiply_f16_pairs(const Value& a, const Value& b);
Value add_f16_pairs(const Value& a, const Value& b);
Value subtract_f16_pairs(const Value& a, const Value& b);
Value add_half_of_f16_pairs(const Value& a, const Value& b);  // a + b / 2
Value largest_of_f16_pairs(std::span<const Value> pairs);     // the magnitudes, half by half, or NaN

// An F32 as an I8 or a U8 in its register type, saturated, with NaN giving 0.
Value to_byte(const Value& x, DType type, bool rounds_to_even);

// Each of the selector's four low nibbles names a byte of the result: 0 to 3 are those of `low`, 4 to 7 of `high`.
Value permute_bytes(const Value& low, const Value& high, const Value& selector);
// The low bytes of four words that lie `step` apart.
Value low_bytes(std::span<const Value> words, int first, int step);

}  // namespace kiln::ptx
