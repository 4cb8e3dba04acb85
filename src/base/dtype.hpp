#pragma once

#include <cstdint>
#include <string_view>

namespace kiln {

// Element types, numbered as in ONNX's TensorProto.DataType. A value outside this list may arrive from a model:
// test it with is_known.
enum class DType : uint8_t {
  Undefined = 0,
  F32 = 1,
  U8 = 2,
  I8 = 3,
  U16 = 4,
  I16 = 5,
  I32 = 6,
  I64 = 7,
  Bool = 9,
  F16 = 10,
  F64 = 11,
  U32 = 12,
  U64 = 13,
  BF16 = 16,
  F8E4M3 = 17,  // FLOAT8E4M3FN
  F8E4M3Uz = 18,
  F8E5M2 = 19,
  F8E5M2Uz = 20,
  U4 = 21,
  I4 = 22,
  F4E2M1 = 23,
  F8E8M0 = 24,
};

bool is_known(DType type);
bool is_float(DType type);
bool is_integer(DType type);  // false for Bool
bool is_signed(DType type);
bool is_small_float(DType type);    // of 8 or 4 bits
bool is_sub_byte(DType type);       // two elements share a byte, the first in its low half
bool is_low_precision(DType type);  // either of those
int bits_of(DType type);
int size_of(DType type);  // in bytes; not for a sub-byte type
int64_t bytes_for(DType type, int64_t elements);
std::string_view name_of(DType type);

// The type in which elements are computed: floats narrower than 32 bits and integers narrower than 8
// are only storage formats.
DType compute_type(DType type);

inline std::string_view format_as(DType type) { return name_of(type); }

}  // namespace kiln
