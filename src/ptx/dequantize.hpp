#pragma once

#include <span>

#include "base/dtype.hpp"
#include "ptx/builder.hpp"

// From codes to (code - zero) * scale, rounded once, two 16-bit floats an instruction.
namespace kiln::ptx {

// The order in which eight elements come out.
enum class RunOrder : uint8_t {
  Natural,
  Interleaved,  // 0, 4, 1, 5, 2, 6, 3, 7, which costs integers of 4 bits less
};

// Integer codes may have any whole zero from -128 to 255 for F16, and from -8 to 15 for BF16. Floats have none.
bool can_dequantize_in_pairs(DType code_type, DType type);

// `codes` are the words of eight codes. `zero` and `scale` are F32s that `type` holds exactly.
Values dequantize_in_pairs(std::span<const Value> codes, DType code_type, const Value& zero, const Value& scale,
                           DType type, RunOrder order);

}  // namespace kiln::ptx
