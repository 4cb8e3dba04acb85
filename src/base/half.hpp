#pragma once

#include <cstdint>

namespace kiln {

// The 16-bit float formats as bit patterns. Narrowing rounds once, to nearest even.
uint16_t to_f16(double value);
uint16_t to_bf16(double value);
float from_f16(uint16_t bits);
float from_bf16(uint16_t bits);

}  // namespace kiln
