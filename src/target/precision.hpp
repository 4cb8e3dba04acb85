#pragma once

#include <cstdint>

namespace kiln {

// How fp32 matrix products and convolutions are computed.
enum class Precision : uint8_t {
  Tf32,    // on tensor cores, with operands rounded to 10 bits of mantissa
  Strict,  // in fp32 throughout
};

}  // namespace kiln
