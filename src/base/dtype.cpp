#include "base/dtype.hpp"

namespace kiln {
namespace {

enum class Family : uint8_t { None, Bool, Signed, Unsigned, Float };

struct Traits {
  std::string_view name;
  int bytes;
  Family family;
};

Traits traits(DType type) {
  switch (type) {
    case DType::F32: return {"f32", 4, Family::Float};
    case DType::U8: return {"u8", 1, Family::Unsigned};
    case DType::I8: return {"i8", 1, Family::Signed};
    case DType::U16: return {"u16", 2, Family::Unsigned};
    case DType::I16: return {"i16", 2, Family::Signed};
    case DType::I32: return {"i32", 4, Family::Signed};
    case DType::I64: return {"i64", 8, Family::Signed};
    case DType::Bool: return {"bool", 1, Family::Bool};
    case DType::F16: return {"f16", 2, Family::Float};
    case DType::F64: return {"f64", 8, Family::Float};
    case DType::U32: return {"u32", 4, Family::Unsigned};
    case DType::U64: return {"u64", 8, Family::Unsigned};
    case DType::BF16: return {"bf16", 2, Family::Float};
    default: return {"unknown", 0, Family::None};
  }
}

}  // namespace

bool is_known(DType type) { return traits(type).family != Family::None; }
bool is_float(DType type) { return traits(type).family == Family::Float; }
bool is_integer(DType type) { return traits(type).family == Family::Signed || traits(type).family == Family::Unsigned; }
bool is_signed(DType type) { return traits(type).family == Family::Signed || is_float(type); }
int size_of(DType type) { return traits(type).bytes; }
std::string_view name_of(DType type) { return traits(type).name; }
DType compute_type(DType type) { return is_float(type) && size_of(type) < 4 ? DType::F32 : type; }

}  // namespace kiln
