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
};

bool is_known(DType type);
bool is_float(DType type);
bool is_integer(DType type);  // false for Bool
bool is_signed(DType type);
int size_of(DType type);  // in bytes
std::string_view name_of(DType type);

// The type in which elements are computed: floats narrower than 32 bits are only a storage format.
DType compute_type(DType type);

inline std::string_view format_as(DType type) { return name_of(type); }

}  // namespace kiln
