// Integer arithmetic, logic and bit manipulation.
#include <algorithm>

#include "sim/isa/lanes.hpp"

namespace kiln::sim {
namespace {

enum class Op : u8 {
  Add,
  Sub,
  Mul,
  Mad,
  Div,
  Rem,
  Abs,
  Neg,
  Min,
  Max,
  And,
  Or,
  Xor,
  Not,
  Cnot,
  Shl,
  Shr,
  Popc,
  Clz,
  Brev,
  Bfind,
  Bfe,
  Bfi,
  Prmt,
  Lop3,
  Shf,
  Dp4a,
};

struct Row {
  std::string_view name;
  // The result, then each source: 't' has the instruction's type, 'w' twice its width with .wide, and 'u' is u32.
  std::string_view operands;
};

// In the order of Op.
constexpr std::array<Row, 27> rows{{
    {"add", "ttt"},   {"sub", "ttt"},  {"mul", "wtt"},   {"mad", "wttw"}, {"div", "ttt"},   {"rem", "ttt"},
    {"abs", "tt"},    {"neg", "tt"},   {"min", "ttt"},   {"max", "ttt"},  {"and", "ttt"},   {"or", "ttt"},
    {"xor", "ttt"},   {"not", "tt"},   {"cnot", "tt"},   {"shl", "ttu"},  {"shr", "ttu"},   {"popc", "ut"},
    {"clz", "ut"},    {"brev", "tt"},  {"bfind", "ut"},  {"bfe", "ttuu"}, {"bfi", "tttuu"}, {"prmt", "uuuu"},
    {"lop3", "uuuu"}, {"shf", "uuuu"}, {"dp4a", "uuuu"},
}};

constexpr u16 high = 1;
constexpr u16 wide = 2;
constexpr u16 saturating = 4;
constexpr u16 shift_amount = 8;
constexpr u16 leftwards = 16;
constexpr u16 clamping = 32;

u64 high_product(u64 a, u64 b, bool is_signed) {
  const u64 a_low = a & 0xFFFFFFFF;
  const u64 b_low = b & 0xFFFFFFFF;
  const u64 middle = (a >> 32) * b_low + (a_low * b_low >> 32);
  const u64 other_middle = a_low * (b >> 32) + (middle & 0xFFFFFFFF);
  const u64 result = (a >> 32) * (b >> 32) + (middle >> 32) + (other_middle >> 32);
  return is_signed ? result - (a >> 63 ? b : 0) - (b >> 63 ? a : 0) : result;
}

u64 product(const Instruction& instruction, u64 a, u64 b) {
  const u32 width = width_of(instruction.type);
  if (!instruction.has(high)) return a * b;
  return width == 64 ? high_product(a, b, is_signed(instruction.type)) : a * b >> width;
}

// Division by zero is unspecified; hardware gives all ones.
u64 divide(u64 a, u64 b, bool is_signed, bool remainder) {
  if (b == 0) return ~u64{0};
  if (!is_signed) return remainder ? a % b : a / b;
  if (b == ~u64{0}) return remainder ? 0 : 0 - a;
  const auto x = static_cast<s64>(a);
  const auto y = static_cast<s64>(b);
  return static_cast<u64>(remainder ? x % y : x / y);
}

u64 extract_field(Type type, u64 a, u32 position, u32 length) {
  const u32 width = width_of(type);
  if (length == 0) return 0;
  const u32 available = position >= width ? 0 : std::min(length, width - position);
  const u64 field = available ? truncated(a >> position, available) : 0;
  const bool negative = is_signed(type) && (a >> std::min(position + length - 1, width - 1) & 1);
  return negative ? field | ~truncated(~u64{0}, available) : field;
}

u64 insert_field(u64 field, u64 base, u32 position, u32 length) {
  if (position >= 64) return base;
  const u64 mask = truncated(~u64{0}, std::min(length, 64U)) << position;
  return (base & ~mask) | (field << position & mask);
}

u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (u32 i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i;
    const u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

u64 dot_bytes(const Instruction& instruction, const u64* in) {
  u64 sum = in[2];
  const Type a_type = is_signed(instruction.type) ? Type::S8 : Type::U8;
  const Type b_type = is_signed(instruction.source_type) ? Type::S8 : Type::U8;
  for (u32 i = 0; i < 32; i += 8) sum += extended(in[0] >> i, a_type) * extended(in[1] >> i, b_type);
  return sum;
}

u64 evaluate_bits(const Instruction& instruction, const u64* in) {
  const Type type = instruction.type;
  const u32 width = width_of(type);
  const u64 a = extended(in[0], type);
  switch (static_cast<Op>(instruction.mode)) {
    case Op::Popc: return std::popcount(a);
    case Op::Clz: return width - std::bit_width(a);
    case Op::Brev: {
      u64 result = 0;
      for (u32 i = 0; i < width; ++i) result |= (a >> i & 1) << (width - 1 - i);
      return result;
    }
    case Op::Bfind: {
      const u64 length = std::bit_width(is_signed(type) && a >> 63 ? ~a : a);
      return length != 0 && instruction.has(shift_amount) ? width - length : length - 1;
    }
    case Op::Bfe: return extract_field(type, a, in[1] & 0xFF, in[2] & 0xFF);
    case Op::Bfi: return insert_field(a, in[1], in[2] & 0xFF, in[3] & 0xFF);
    case Op::Shf: {
      const u64 count = instruction.has(clamping) ? std::min<u64>(in[2], 32) : in[2] & 31;
      const u64 both = in[1] << 32 | in[0];
      return instruction.has(leftwards) ? both << count >> 32 : both >> count;
    }
    default: return dot_bytes(instruction, in);
  }
}

u64 evaluate(const Instruction& instruction, const u64* in) {
  const Type type = instruction.type;
  const u64 a = extended(in[0], type);
  const u64 b = extended(in[1], type);
  const bool less = is_signed(type) ? static_cast<s64>(a) < static_cast<s64>(b) : a < b;
  const auto limit = [&](u64 value) {
    return instruction.has(saturating)
               ? static_cast<u64>(std::clamp<s64>(static_cast<s64>(value), INT32_MIN, INT32_MAX))
               : value;
  };
  switch (static_cast<Op>(instruction.mode)) {
    case Op::Add: return limit(a + b);
    case Op::Sub: return limit(a - b);
    case Op::Mul: return product(instruction, a, b);
    case Op::Mad: return product(instruction, a, b) + in[2];
    case Op::Div: return divide(a, b, is_signed(type), false);
    case Op::Rem: return divide(a, b, is_signed(type), true);
    case Op::Abs: return a >> 63 ? 0 - a : a;
    case Op::Neg: return 0 - a;
    case Op::Min: return less ? a : b;
    case Op::Max: return less ? b : a;
    case Op::Cnot: return a == 0;
    case Op::Shl: return in[1] >= 64 ? 0 : a << in[1];
    case Op::Shr:
      if (is_signed(type)) return static_cast<u64>(static_cast<s64>(a) >> std::min<u64>(in[1], 63));
      return in[1] >= 64 ? 0 : a >> in[1];
    default: return evaluate_bits(instruction, in);
  }
}

void run_lop3(Warp& warp, const Instruction& instruction, Mask mask) {
  const u32* a = warp.lanes<u32>(instruction.operands[1]);
  const u32* b = warp.lanes<u32>(instruction.operands[2]);
  const u32* c = warp.lanes<u32>(instruction.operands[3]);
  Lanes<u32> results{};
  for_lanes(instruction.count & 0xFF, [&](u32 row) {
    const auto flip = [row](u32 bit) { return row & bit ? 0U : ~0U; };
    for (u32 i = 0; i < warp_size; ++i) results[i] |= (a[i] ^ flip(4)) & (b[i] ^ flip(2)) & (c[i] ^ flip(1));
  });
  write_lanes(warp, instruction.operands[0], results.data(), mask);
}

void run_predicate_logic(Warp& warp, const Instruction& instruction, Mask mask) {
  const auto op = static_cast<Op>(instruction.mode);
  const Mask a = warp.predicate(instruction.operands[1]);
  const Mask b = warp.predicate(instruction.operands[2]);
  warp.set_predicate(instruction.operands[0],
                     op == Op::And   ? a & b
                     : op == Op::Or  ? a | b
                     : op == Op::Xor ? a ^ b
                                     : ~a,
                     mask);
}

// Operations whose low bits depend neither on the sign nor on higher bits, so that u32 also serves 16-bit types.
template <class T>
Handler wrapping_handler(Op op) {
  switch (op) {
    case Op::Add: return lanewise([](T a, T b) { return a + b; });
    case Op::Sub: return lanewise([](T a, T b) { return a - b; });
    case Op::Mul: return lanewise([](T a, T b) { return a * b; });
    case Op::Mad: return lanewise([](T a, T b, T c) { return a * b + c; });
    case Op::Neg: return lanewise([](T a) { return 0 - a; });
    case Op::And: return lanewise([](T a, T b) { return a & b; });
    case Op::Or: return lanewise([](T a, T b) { return a | b; });
    case Op::Xor: return lanewise([](T a, T b) { return a ^ b; });
    case Op::Not: return lanewise([](T a) { return ~a; });
    case Op::Shl: return lanewise([](T a, u32 n) { return (n < sizeof(T) * 8 ? a : 0) << (n & (sizeof(T) * 8 - 1)); });
    default: return nullptr;
  }
}

template <class Wide>
Wide divide_32(Wide a, Wide b) {
  return b == 0 ? ~Wide{0} : a / b;
}

template <class T, class Wide>
Handler handler_for_32_bits(Op op, u16 flags) {
  if (flags == wide && op == Op::Mul) return lanewise([](T a, T b) { return Wide{a} * b; });
  if (flags == wide) return lanewise([](T a, T b, u64 c) { return static_cast<u64>(Wide{a} * b) + c; });
  if (flags == high && op == Op::Mul) return lanewise([](T a, T b) { return static_cast<T>(Wide{a} * b >> 32); });
  if (op == Op::Min) return lanewise([](T a, T b) { return a < b ? a : b; });
  if (op == Op::Max) return lanewise([](T a, T b) { return a < b ? b : a; });
  if (op == Op::Div) return lanewise([](T a, T b) { return static_cast<T>(divide_32<Wide>(a, b)); });
  if (op == Op::Rem)
    return lanewise([](T a, T b) { return static_cast<T>(b == 0 ? ~Wide{0} : a - divide_32<Wide>(a, b) * b); });
  if (op != Op::Shr) return nullptr;
  return lanewise([](T a, u32 n) { return (n < 32 || std::is_signed_v<T> ? a : 0) >> (n < 32 ? n : 31); });
}

// Null if only the slow way exists.
Handler fast_handler(Op op, Type type, u16 flags) {
  if (type == Type::Pred) return run_predicate_logic;
  if (op == Op::Lop3) return run_lop3;
  if (op == Op::Prmt) return lanewise([](u32 a, u32 b, u32 c) { return permute(a, b, c); });
  const u32 width = width_of(type);
  if (flags == 0) {
    if (const Handler handler = width == 64 ? wrapping_handler<u64>(op) : wrapping_handler<u32>(op)) return handler;
  }
  if (width != 32) return nullptr;
  return is_signed(type) ? handler_for_32_bits<s32, s64>(op, flags) : handler_for_32_bits<u32, u64>(op, flags);
}

u16 take_flags(Decoder& decoder, Op op) {
  switch (op) {
    case Op::Add:
    case Op::Sub: return decoder.instruction().type == Type::S32 && decoder.take("sat") ? saturating : 0;
    case Op::Mul:
    case Op::Mad: return static_cast<u16>(decoder.expect_one({"lo", "hi", "wide"}));
    case Op::Bfind: return decoder.take("shiftamt") ? shift_amount : 0;
    case Op::Shf:
      return (decoder.expect_one({"r", "l"}) ? leftwards : 0) | (decoder.expect_one({"wrap", "clamp"}) ? clamping : 0);
    case Op::Dp4a: decoder.instruction().source_type = decoder.take_type(); return 0;
    default: return 0;
  }
}

bool accepts(Op op, Type type) {
  const bool untyped = type >= Type::B8 && type <= Type::B64;
  if (type == Type::Pred) return op >= Op::And && op <= Op::Not;
  if (is_float(type) || width_of(type) < (op >= Op::Popc ? 32U : 16U)) return false;
  if (op == Op::Abs || op == Op::Neg) return is_signed(type);
  return op == Op::Shr || untyped != (op <= Op::Max || op == Op::Bfind || op == Op::Bfe || op == Op::Dp4a);
}

}  // namespace

bool decode_integer(Decoder& decoder) {
  const auto row = std::find_if(rows.begin(), rows.end(), [&](const Row& r) { return r.name == decoder.name(); });
  if (row == rows.end()) return false;
  const auto op = static_cast<Op>(row - rows.begin());
  Instruction& instruction = decoder.instruction();
  const Type type = instruction.type = decoder.take_type();
  instruction.mode = static_cast<u8>(op);
  instruction.flags = take_flags(decoder, op);
  if (!accepts(op, type) || (instruction.has(wide) && width_of(type) == 64)) decoder.reject({"wrong type"});
  const Type result = !instruction.has(wide) ? type : width_of(type) == 32 ? Type::U64 : Type::U32;
  const auto type_of = [&](char code) { return code == 't' ? type : code == 'w' ? result : Type::U32; };
  decoder.target(type_of(row->operands[0]));
  for (const char code : row->operands.substr(1)) decoder.source(type_of(code));
  if (op == Op::Lop3) instruction.count = static_cast<u32>(decoder.immediate());
  instruction.run = fast_handler(op, type, instruction.flags);
  if (!instruction.run) run_by_lane(instruction, evaluate);
  return true;
}

}  // namespace kiln::sim
