// cvt.
#include <algorithm>

#include "sim/isa/lanes.hpp"
#include "sim/isa/numbers.hpp"

namespace kiln::sim {
namespace {

constexpr u16 flush = 1;
constexpr u16 saturating = 2;
constexpr u16 stay_finite = 4;
constexpr u16 rectified = 8;
constexpr u16 to_whole = 16;

u64 highest(Type type) { return truncated(~u64{0}, width_of(type) - (is_signed(type) ? 1 : 0)); }
u64 lowest(Type type) { return is_signed(type) ? ~highest(type) : 0; }

u64 integer_to_integer(const Instruction& instruction, const u64* in) {
  const Type type = instruction.type;
  u64 value = extended(in[0], instruction.source_type);
  if (instruction.has(saturating)) {
    const bool negative = is_signed(instruction.source_type) && value >> 63;
    value = !negative ? std::min(value, highest(type)) : is_signed(type) ? std::max(value, lowest(type)) : 0;
  }
  return extended(value, type);
}

double read_float(const Instruction& instruction, u64 bits) {
  const Type type = element_of(instruction.source_type);
  if (type == Type::F32 && instruction.has(flush)) return flushed(as_float(static_cast<u32>(bits)));
  return decode_float(type, bits);
}

u64 float_to_integer(const Instruction& instruction, const u64* in) {
  const Type type = instruction.type;
  const double value = round_to_integer(read_float(instruction, in[0]), instruction.rounding);
  if (std::isnan(value)) {
    const bool gives_top_bit = instruction.source_type == Type::F64 || width_of(type) == 64;
    return gives_top_bit ? extended(u64{1} << (width_of(type) - 1), type) : 0;
  }
  if (value >= static_cast<double>(highest(type))) return highest(type);
  if (value <= static_cast<double>(static_cast<s64>(lowest(type)))) return lowest(type);
  return value < 0 ? static_cast<u64>(static_cast<s64>(value)) : static_cast<u64>(value);
}

u64 write_float(const Instruction& instruction, double value) {
  const Type type = element_of(instruction.type);
  if (instruction.has(to_whole)) value = round_to_integer(value, instruction.rounding);
  if (instruction.has(saturating)) value = value > 0 ? std::min(value, 1.0) : 0;
  if (instruction.has(rectified) && value <= 0) value = 0;
  const u64 bits = encode_float(type, value, instruction.rounding, instruction.has(stay_finite));
  return type == Type::F32 && instruction.has(flush) ? as_bits(flushed(as_float(static_cast<u32>(bits)))) : bits;
}

u64 integer_to_float(const Instruction& instruction, const u64* in) {
  const u64 value = extended(in[0], instruction.source_type);
  const double sign = is_signed(instruction.source_type) && value >> 63 ? -1 : 1;
  const u64 magnitude = sign < 0 ? 0 - value : value;
  const int excess = std::max(static_cast<int>(std::bit_width(magnitude)) - 53, 0);
  const auto scale = static_cast<double>(1 << excess);
  const u64 kept = magnitude >> excess;
  const u64 lost = magnitude - (kept << excess);
  // A sticky last bit lets the one rounding to a narrower format see that something was lost.
  if (instruction.type != Type::F64)
    return write_float(instruction, sign * static_cast<double>(kept | (lost != 0)) * scale);
  const double last = round_to_integer(sign * (static_cast<double>(kept & 1) + static_cast<double>(lost) / scale),
                                       instruction.rounding);
  return write_float(instruction, (sign * static_cast<double>(kept & ~u64{1}) + last) * scale);
}

u64 float_to_float(const Instruction& instruction, const u64* in) {
  const auto convert = [&](u64 bits) { return write_float(instruction, read_float(instruction, bits)); };
  const Type element = element_of(instruction.type);
  if (element == instruction.type) return convert(in[0]);
  if (instruction.operand_count == 3) return convert(in[0]) << width_of(element) | convert(in[1]);
  return convert(in[0] >> width_of(element_of(instruction.source_type))) << width_of(element) | convert(in[0]);
}

Handler from_f32(Type type, Rounding rounding) {
  if (type == Type::TF32 && rounding == Rounding::NearestAway)
    return lanewise([](u32 a) { return float_to_tf32(a, true); });
  if (rounding != Rounding::NearestEven) return nullptr;
  switch (type) {
    case Type::TF32: return lanewise([](u32 a) { return float_to_tf32(a); });
    case Type::F16: return lanewise([](float a) { return float_to_f16(a); });
    case Type::BF16: return lanewise([](float a) { return float_to_bf16(a); });
    case Type::F16X2: return lanewise([](float a, float b) { return float_to_f16(a) << 16 | float_to_f16(b); });
    case Type::BF16X2: return lanewise([](float a, float b) { return float_to_bf16(a) << 16 | float_to_bf16(b); });
    case Type::F64: return lanewise([](float a) { return double{a}; });
    default: return nullptr;
  }
}

Handler between_integers(Type type, Type source) {
  if (width_of(type) == 64 && source == Type::S32) return lanewise([](s32 a) { return s64{a}; });
  if (width_of(type) == 64 && source == Type::U32) return lanewise([](u32 a) { return u64{a}; });
  if (width_of(type) == 32 && width_of(source) == 64) return lanewise([](u64 a) { return static_cast<u32>(a); });
  if (width_of(type) == 32 && source == Type::U16) return lanewise([](u32 a) { return a & 0xFFFF; });
  if (type == Type::U16 && width_of(source) == 32) return lanewise([](u32 a) { return a & 0xFFFF; });
  return nullptr;
}

s32 saturated(float whole) {
  return whole >= 0x1p31F ? INT32_MAX : static_cast<s32>(whole > -0x1p31F ? whole : whole != whole ? 0 : -0x1p31F);
}

Handler f32_to_whole(Type type, Rounding rounding) {
  if (type == Type::S32 && rounding == Rounding::Zero) return lanewise([](float a) { return saturated(a); });
  if (type == Type::S32 && rounding == Rounding::NearestEven)
    return lanewise([](float a) { return saturated(std::nearbyint(a)); });
  if (type == Type::F32 && rounding == Rounding::NearestEven)
    return lanewise([](float a) { return std::nearbyint(a); });
  return type == Type::F32 && rounding == Rounding::Down ? lanewise([](float a) { return std::floor(a); }) : nullptr;
}

Handler fast_handler(const Instruction& instruction) {
  const Type type = instruction.type;
  const Type source = instruction.source_type;
  if ((instruction.flags & ~to_whole) != 0 || instruction.operands[0].is(Operand::wide) != (width_of(type) == 64) ||
      instruction.operands[1].is(Operand::wide) != (width_of(source) == 64)) {
    return nullptr;
  }
  if (instruction.has(to_whole)) return source == Type::F32 ? f32_to_whole(type, instruction.rounding) : nullptr;
  if (source == Type::F32) return from_f32(type, instruction.rounding);
  if (type != Type::F32) return is_float(type) || is_float(source) ? nullptr : between_integers(type, source);
  if (source == Type::F16) return lanewise([](u32 a) { return f16_to_float(a); });
  if (source == Type::BF16) return lanewise([](u32 a) { return bf16_to_float(a); });
  if (source != Type::S32 || instruction.rounding != Rounding::NearestEven) return nullptr;
  return lanewise([](s32 a) { return static_cast<float>(a); });
}

void check_form(const Decoder& decoder, const Instruction& instruction, bool rounds) {
  const Type to = element_of(instruction.type);
  const Type from = element_of(instruction.source_type);
  const auto either = [&](Type type) { return to == type || from == type; };
  if (either(Type::Pred) || either(Type::UE8M0X2)) decoder.reject({"this type is wrong here or not simulated"});
  if (either(Type::E2M1)) decoder.require(100, 86);
  if (either(Type::E4M3) || either(Type::E5M2)) {
    decoder.require(89, 78);
    if (width_of(to) == 8 && !instruction.has(stay_finite)) decoder.reject({"expected .satfinite"});
    return;
  }
  if (instruction.has(stay_finite)) decoder.require(0, 81);
  if (instruction.has(rectified) || to != instruction.type) decoder.require(80, 70);
  if (to == Type::TF32) decoder.require(instruction.rounding == Rounding::NearestAway ? 80 : 90, 70);
  if (either(Type::BF16)) decoder.require(either(Type::F32) ? 80 : 90, from == Type::BF16 ? 71 : 70);
  if (is_float(from) && !is_float(to) && !instruction.has(to_whole))
    decoder.reject({"expected .rni, .rzi, .rmi or .rpi"});
  const bool loses = is_float(to) && (!is_float(from) || width_of(to) < width_of(from) || to == Type::TF32);
  if (loses && !rounds) decoder.reject({"expected a rounding modifier"});
}

}  // namespace

bool decode_convert(Decoder& decoder) {
  if (decoder.name() != "cvt") return false;
  Instruction& instruction = decoder.instruction();
  const Type type = instruction.type = decoder.take_type();
  const Type source = instruction.source_type = decoder.take_type();
  const bool rounds = decoder.take_rounding().has_value();
  if (const int whole = decoder.take_one({"rni", "rzi", "rmi", "rpi"}); whole >= 0) {
    instruction.rounding = static_cast<Rounding>(whole);
    instruction.flags |= to_whole;
  }
  if (decoder.take("ftz")) instruction.flags |= flush;
  if (decoder.take("sat")) instruction.flags |= saturating;
  if (decoder.take("satfinite")) instruction.flags |= stay_finite;
  if (decoder.take("relu")) instruction.flags |= rectified;
  check_form(decoder, instruction, rounds);

  decoder.target(type, true);
  decoder.source(source, true);
  if (element_of(type) != type && source == Type::F32) decoder.source(source);
  instruction.run = fast_handler(instruction);
  if (instruction.run) return true;
  if (is_float(source)) {
    run_by_lane(instruction, is_float(type) ? float_to_float : float_to_integer);
  } else {
    run_by_lane(instruction, is_float(type) ? integer_to_float : integer_to_integer);
  }
  return true;
}

}  // namespace kiln::sim
