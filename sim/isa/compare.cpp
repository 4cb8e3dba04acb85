// setp and testp.
#include "sim/isa/lanes.hpp"
#include "sim/isa/numbers.hpp"

namespace kiln::sim {
namespace {

// A comparison is the set of outcomes for which it is true.
constexpr u32 less = 1;
constexpr u32 equal = 2;
constexpr u32 greater = 4;
constexpr u32 unordered = 8;

enum class Combine : u8 { And, Or, Xor };

template <class T, class Key>
Mask compare_lanes(const Warp& warp, const Instruction& instruction, Key key) {
  const T* a = warp.lanes<T>(instruction.operands[2]);
  const T* b = warp.lanes<T>(instruction.operands[3]);
  Mask below = 0;
  Mask same = 0;
  Mask above = 0;
  for (u32 lane = 0; lane < warp_size; ++lane) {
    const auto x = key(a[lane]);
    const auto y = key(b[lane]);
    below |= lane_bits[lane] & (x < y ? all_lanes : 0);
    same |= lane_bits[lane] & (x == y ? all_lanes : 0);
    if constexpr (std::is_floating_point_v<decltype(x)>) above |= lane_bits[lane] & (x > y ? all_lanes : 0);
  }
  if constexpr (!std::is_floating_point_v<decltype(key(*a))>) above = ~(below | same);
  const u32 wanted = instruction.count;
  return (wanted & less ? below : 0) | (wanted & equal ? same : 0) | (wanted & greater ? above : 0) |
         (wanted & unordered ? ~(below | same | above) : 0);
}

void set_results(Warp& warp, const Instruction& instruction, Mask first, Mask second, Mask mask) {
  const Mask other = warp.predicate(instruction.operands[4]);
  const auto how = static_cast<Combine>(instruction.mode);
  const auto combine = [=](Mask bits) {
    return how == Combine::And ? bits & other : how == Combine::Or ? bits | other : bits ^ other;
  };
  warp.set_predicate(instruction.operands[0], combine(first), mask);
  warp.set_predicate(instruction.operands[1], combine(second), mask);
}

template <class T>
void run_setp(Warp& warp, const Instruction& instruction, Mask mask) {
  const Mask result =
      compare_lanes<Stored<T>>(warp, instruction, [](Stored<T> value) { return static_cast<T>(value); });
  set_results(warp, instruction, result, ~result, mask);
}

// For 16-bit floats, pairs of them, and .ftz.
void run_decoding_setp(Warp& warp, const Instruction& instruction, Mask mask) {
  const Type element = element_of(instruction.type);
  const double smallest = !instruction.flags ? 0 : element == Type::F16 ? 0x1p-14 : 0x1p-126;
  const auto compare = [&](u32 shift) {
    return compare_lanes<u32>(warp, instruction, [=](u32 bits) {
      const double value = decode_float(element, bits >> shift);
      return std::fabs(value) < smallest ? 0 : value;
    });
  };
  const Mask first = compare(0);
  set_results(warp, instruction, first, element == instruction.type ? ~first : compare(16), mask);
}

Handler setp_handler(Type type, bool flush) {
  if (is_float(type)) {
    if (type == Type::F64) return run_setp<double>;
    return type == Type::F32 && !flush ? run_setp<float> : run_decoding_setp;
  }
  switch (width_of(type)) {
    case 16: return is_signed(type) ? run_setp<s16> : run_setp<u16>;
    case 32: return is_signed(type) ? run_setp<s32> : run_setp<u32>;
    case 64: return is_signed(type) ? run_setp<s64> : run_setp<u64>;
    default: return nullptr;
  }
}

void decode_setp(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const Type type = instruction.type = decoder.take_type();
  if (element_of(type) == Type::BF16) decoder.require(90, 78);
  // The position of a name, plus one, is its set of outcomes.
  int position = is_float(type) || is_signed(type) ? -1 : decoder.take_one({"lo", "eq", "ls", "hi", "ne", "hs"});
  if (position < 0) {
    position = decoder.expect_one(
        {"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  }
  instruction.count = static_cast<u32>(position + 1);
  if (instruction.count >= (less | equal | greater) && !is_float(type)) decoder.reject({"integers are always ordered"});
  instruction.flags = is_float(type) && decoder.take("ftz");
  const int combine = decoder.take_one({"and", "or", "xor"});
  decoder.target_pair(Type::Pred);
  decoder.source(type);
  decoder.source(type);
  if (combine < 0) {
    decoder.add(always);
  } else {
    instruction.mode = static_cast<u8>(combine);
    decoder.source(Type::Pred);
  }
  instruction.run = setp_handler(type, instruction.flags);
}

u64 test_class(const Instruction& instruction, const u64* in) {
  const int kind = instruction.type == Type::F32 ? std::fpclassify(as_float(static_cast<u32>(in[0])))
                                                 : std::fpclassify(std::bit_cast<double>(in[0]));
  // As the manual has it, zero counts as normal.
  const std::array<bool, 6> answers{
      kind != FP_NAN && kind != FP_INFINITE, kind == FP_INFINITE, kind != FP_NAN, kind == FP_NAN,
      kind == FP_NORMAL || kind == FP_ZERO,  kind == FP_SUBNORMAL};
  return answers[instruction.mode];
}

}  // namespace

bool decode_compare(Decoder& decoder) {
  if (decoder.name() == "setp") {
    decode_setp(decoder);
    return true;
  }
  if (decoder.name() != "testp") return false;
  Instruction& instruction = decoder.instruction();
  instruction.mode =
      static_cast<u8>(decoder.expect_one({"finite", "infinite", "number", "notanumber", "normal", "subnormal"}));
  instruction.type = decoder.expect_one({"f32", "f64"}) == 0 ? Type::F32 : Type::F64;
  decoder.target(Type::Pred);
  decoder.source(instruction.type);
  run_by_lane(instruction, test_class);
  return true;
}

}  // namespace kiln::sim
