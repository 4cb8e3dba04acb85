#include "base/dtype.hpp"

#include "base/error.hpp"

namespace kiln {
namespace {

enum class Family : uint8_t { None, Bool, Signed, Unsigned, Float };

struct Traits {
  std::string_view name;
  int bits;
  Family family;
};

Traits traits(DType type) {
  switch (type) {
    case DType::F32: return {"f32", 32, Family::Float};
    case DType::U8: return {"u8", 8, Family::Unsigned};
    case DType::I8: return {"i8", 8, Family::Signed};
    case DType::U16: return {"u16", 16, Family::Unsigned};
    case DType::I16: return {"i16", 16, Family::Signed};
    case DType::I32: return {"i32", 32, Family::Signed};
    case DType::I64: return {"i64", 64, Family::Signed};
    case DType::Bool: return {"bool", 8, Family::Bool};
    case DType::F16: return {"f16", 16, Family::Float};
    case DType::F64: return {"f64", 64, Family::Float};
    case DType::U32: return {"u32", 32, Family::Unsigned};
    case DType::U64: return {"u64", 64, Family::Unsigned};
    case DType::BF16: return {"bf16", 16, Family::Float};
    case DType::F8E4M3: return {"e4m3", 8, Family::Float};
    case DType::F8E4M3Uz: return {"e4m3uz", 8, Family::Float};
    case DType::F8E5M2: return {"e5m2", 8, Family::Float};
    case DType::F8E5M2Uz: return {"e5m2uz", 8, Family::Float};
    case DType::U4: return {"u4", 4, Family::Unsigned};
    case DType::I4: return {"i4", 4, Family::Signed};
    case DType::F4E2M1: return {"e2m1", 4, Family::Float};
    case DType::F8E8M0: return {"e8m0", 8, Family::Float};
    default: return {"unknown", 0, Family::None};
  }
}

}  // namespace

bool is_known(DType type) { return traits(type).family != Family::None; }
bool is_float(DType type) { return traits(type).family == Family::Float; }
bool is_integer(DType type) { return traits(type).family == Family::Signed || traits(type).family == Family::Unsigned; }
bool is_signed(DType type) { return traits(type).family == Family::Signed || is_float(type); }
bool is_small_float(DType type) { return is_float(type) && bits_of(type) <= 8; }
bool is_sub_byte(DType type) { return bits_of(type) == 4; }
bool is_low_precision(DType type) { return is_small_float(type) || is_sub_byte(type); }
int bits_of(DType type) { return traits(type).bits; }
int64_t bytes_for(DType type, int64_t elements) {
  return is_sub_byte(type) ? (elements + 1) / 2 : elements * size_of(type);
}
std::string_view name_of(DType type) { return traits(type).name; }

int size_of(DType type) {
  KILN_ASSERT(!is_sub_byte(type));
  return bits_of(type) / 8;
}

DType compute_type(DType type) {
  if (is_float(type)) return bits_of(type) < 32 ? DType::F32 : type;
  return type == DType::I4 ? DType::I8 : type == DType::U4 ? DType::U8 : type;
}

}  // namespace kiln
