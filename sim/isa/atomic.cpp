// atom and red. The operands are the results, the address, and then the values.
#include <algorithm>

#include "sim/isa/access.hpp"
#include "sim/isa/numbers.hpp"

namespace kiln::sim {
namespace {

enum class Op : u8 { Add, Min, Max, And, Or, Xor, Inc, Dec, Exch, Cas };

constexpr u16 returns_old = 1;

u64 add_floats(const Instruction& instruction, u64 a, u64 b) {
  const Type element = element_of(instruction.type);
  if (element == Type::F32 && instruction.space != Space::Shared) {
    return as_bits(flushed(flushed(as_float(static_cast<u32>(a))) + flushed(as_float(static_cast<u32>(b)))));
  }
  const auto add = [&](u32 shift) {
    return encode_float(element, decode_float(element, a >> shift) + decode_float(element, b >> shift)) << shift;
  };
  return element == instruction.type ? add(0) : add(0) | add(16);
}

u64 updated(const Instruction& instruction, u64 old_bits, u64 operand_bits, u64 replacement) {
  const Type type = instruction.type;
  const u64 old = extended(old_bits, type);
  const u64 b = extended(operand_bits, type);
  const bool less = is_float(type)    ? decode_float(element_of(type), old) < decode_float(element_of(type), b)
                    : is_signed(type) ? static_cast<s64>(old) < static_cast<s64>(b)
                                      : old < b;
  switch (static_cast<Op>(instruction.mode)) {
    case Op::Add: return is_float(type) ? add_floats(instruction, old, b) : old + b;
    case Op::Min: return less ? old : b;
    case Op::Max: return less ? b : old;
    case Op::And: return old & b;
    case Op::Or: return old | b;
    case Op::Xor: return old ^ b;
    case Op::Inc: return old >= b ? 0 : old + 1;
    case Op::Dec: return old == 0 || old > b ? b : old - 1;
    case Op::Exch: return b;
    case Op::Cas: return old == b ? replacement : old;
  }
  return old;
}

// Returns the old value.
template <class T>
T update(const Instruction& instruction, u8* place, u64 operand, u64 replacement = 0) {
  const std::atomic_ref<T> target(*reinterpret_cast<T*>(place));
  T old = target.load();
  while (!target.compare_exchange_weak(old, static_cast<T>(updated(instruction, old, operand, replacement)))) {
  }
  return old;
}

template <class T>
void run_atomic(Warp& warp, const Instruction& instruction, Mask mask) {
  const u32 count = instruction.count;
  const auto& operands = instruction.operands;
  const Lanes<u64> addresses = addresses_of(warp, operands[count], instruction.offset);
  Lanes<u8*> places;
  locate(warp, instruction.space, addresses, sizeof(T) * count, Access::Atomic, mask, places);
  for_lanes(mask, [&](u32 lane) {
    for (u32 i = 0; i < count; ++i) {
      const u64 operand = warp.get(operands[count + 1 + i], lane);
      const u64 replacement = warp.get(operands[count + 2], lane);
      const T old = update<T>(instruction, places[lane] + i * sizeof(T), operand, replacement);
      if (old != static_cast<T>(updated(instruction, old, operand, replacement))) ++warp.block->cluster->progress;
      warp.set(operands[i], lane, old);
      if (instruction.has(returns_old)) warp.note_poll(addresses[lane], old);
    }
  });
}

}  // namespace

u8 take_atomic_operation(Decoder& decoder) {
  return static_cast<u8>(decoder.expect_one({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"}));
}

void reduce_into(u8* target, const u8* values, u32 bytes, u8 operation, Type type) {
  const Instruction instruction{.type = type == Type::TF32 ? Type::F32 : type, .mode = operation};
  const u32 size = width_of(type) / 8;
  if (size < 2) fail(Error::IllegalInstruction, {"bytes cannot be reduced"});
  for (u32 i = 0; i < bytes; i += size) {
    u64 value = 0;
    std::memcpy(&value, values + i, size);
    if (size == 2) update<u16>(instruction, target + i, value);
    if (size == 4) update<u32>(instruction, target + i, value);
    if (size == 8) update<u64>(instruction, target + i, value);
  }
}

bool decode_atomic(Decoder& decoder) {
  if (decoder.name() != "atom" && decoder.name() != "red") return false;
  Instruction& instruction = decoder.instruction();
  instruction.flags = decoder.name() == "atom" ? returns_old : 0;
  instruction.space = decoder.take_space();
  take_memory_order(decoder);
  decoder.program().communicates |= instruction.has(returns_old) && instruction.space != Space::Shared;
  const bool has_policy = take_cache_hints(decoder);
  const auto op = static_cast<Op>(take_atomic_operation(decoder));
  instruction.mode = static_cast<u8>(op);
  const Type type = instruction.type = decoder.take_type();
  const Type element = element_of(type);
  const u32 count = instruction.count = 1U << (decoder.take_one({"v2", "v4"}) + 1);
  const u32 size = width_of(type) / 8;
  if (size < 2 || size * count > 16 || (is_float(type) ? op != Op::Add : count > 1 || (size == 2 && op != Op::Cas)))
    return true;
  if (element == Type::F16 || element == Type::BF16) decoder.expect("noftz");
  if (element == Type::BF16) decoder.require(90, 78);
  if (count > 1) decoder.require(90, 81);
  if (instruction.space != Space::Global)
    decoder.program().shared_granule = std::min(decoder.program().shared_granule, size);

  if (instruction.has(returns_old)) {
    decoder.targets(type, count);
  } else {
    for (u32 i = 0; i < count; ++i) decoder.add(Operand(sink_offset));
  }
  instruction.offset = decoder.address();
  decoder.sources(type, count);
  if (op == Op::Cas) decoder.source(type);
  if (has_policy) decoder.source(Type::B64);
  instruction.run = size == 2 ? run_atomic<u16> : size == 4 ? run_atomic<u32> : run_atomic<u64>;
  return true;
}

}  // namespace kiln::sim
