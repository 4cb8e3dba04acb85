// ld, st and prefetch. The operands of both are the address and then the values.
#include <algorithm>

#include "sim/isa/access.hpp"

namespace kiln::sim {
namespace {

// Set for volatile, relaxed, acquire and release accesses, which other threads may make at the same time.
constexpr u16 strong = 1;

u32 access_size(const Instruction& instruction) { return width_of(instruction.type) / 8 * instruction.count; }

template <class T>
T read(const u8* place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

void locate_strong(Warp& warp, const Instruction& instruction, const Lanes<u64>& addresses, Mask mask,
                   Lanes<u8*>& places) {
  locate(warp, instruction.space, addresses, access_size(instruction), Access::Atomic, mask, places);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

template <class T, class Lane>
void load_lanes(Warp& warp, Operand target, const Lanes<u8*>& places, size_t offset, Mask mask) {
  Lane* values = warp.lanes<Lane>(target);
  if (mask == all_lanes) {
    for (u32 lane = 0; lane < warp_size; ++lane) values[lane] = static_cast<Lane>(read<T>(places[lane] + offset));
  } else {
    for_lanes(mask, [&](u32 lane) { values[lane] = static_cast<Lane>(read<T>(places[lane] + offset)); });
  }
}

template <class T>
void run_load(Warp& warp, const Instruction& instruction, Mask mask) {
  const Lanes<u64> addresses = addresses_of(warp, instruction.operands[0], instruction.offset);
  Lanes<u8*> places;
  if (instruction.has(strong)) {
    locate_strong(warp, instruction, addresses, mask, places);
    for_lanes(mask, [&](u32 lane) { warp.note_poll(addresses[lane], static_cast<u64>(read<T>(places[lane]))); });
  } else {
    locate(warp, instruction.space, addresses, access_size(instruction), Access::Read, mask, places);
  }
  for (u32 i = 0; i < instruction.count; ++i) {
    const Operand target = instruction.operands[i + 1];
    if (target.is(Operand::wide)) {
      load_lanes<T, u64>(warp, target, places, i * sizeof(T), mask);
    } else {
      load_lanes<T, u32>(warp, target, places, i * sizeof(T), mask);
    }
  }
  if (instruction.has(strong)) std::atomic_thread_fence(std::memory_order_acquire);
}

// For an address that was checked when it was decoded.
template <class T>
void run_load_parameter(Warp& warp, const Instruction& instruction, Mask mask) {
  Lanes<T> values;
  values.fill(read<T>(&warp.worker->launch.parameters[static_cast<size_t>(instruction.offset)]));
  write_lanes(warp, instruction.operands[1], values.data(), mask);
}

template <class T>
void run_store(Warp& warp, const Instruction& instruction, Mask mask) {
  const Lanes<u64> addresses = addresses_of(warp, instruction.operands[0], instruction.offset);
  Lanes<u8*> places;
  if (instruction.has(strong)) {
    locate_strong(warp, instruction, addresses, mask, places);
  } else {
    locate(warp, instruction.space, addresses, access_size(instruction), Access::Write, mask, places);
  }
  for (u32 i = 0; i < instruction.count; ++i) {
    const Operand source = instruction.operands[i + 1];
    for_lanes(mask, [&](u32 lane) {
      const auto value = static_cast<T>(warp.get(source, lane));
      std::memcpy(places[lane] + i * sizeof value, &value, sizeof value);
    });
  }
  ++warp.block->cluster->progress;
}

template <class T>
void run_store_shared(Warp& warp, const Instruction& instruction, Mask mask) {
  const Lanes<u64> addresses = addresses_of(warp, instruction.operands[0], instruction.offset);
  const u32 size = access_size(instruction);
  const Stamp stamp = warp.stamp();
  Lanes<u32> offsets;
  const bool are_own = find_own_offsets(warp, addresses, size, mask, offsets);
  for_lanes(mask, [&](u32 lane) {
    const auto [block, offset] =
        are_own ? SharedPlace{warp.block, offsets[lane]} : locate_shared(warp, addresses[warp.lane = lane], size, size);
    u8* place = block->shared.bytes() + offset;
    bool unchanged = true;
    for (u32 i = 0; i < instruction.count; ++i, place += sizeof(T)) {
      const auto value = static_cast<T>(warp.get(instruction.operands[i + 1], lane));
      unchanged &= read<T>(place) == value;
      std::memcpy(place, &value, sizeof value);
    }
    note_write(warp, block->shared, offset, size, stamp.for_lane(lane), stamp.for_lane(lane), false, unchanged);
  });
}

Handler load_handler(Type type) {
  switch (width_of(type)) {
    case 8: return is_signed(type) ? run_load<s8> : run_load<u8>;
    case 16: return is_signed(type) ? run_load<s16> : run_load<u16>;
    case 32: return is_signed(type) ? run_load<s32> : run_load<u32>;
    default: return run_load<u64>;
  }
}

template <class T>
Handler store_handler(const Instruction& instruction) {
  return instruction.space == Space::Shared && !instruction.has(strong) ? run_store_shared<T> : run_store<T>;
}

// Returns whether a cache policy follows the other operands.
bool take_access_modifiers(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  instruction.space = decoder.take_space();
  const Type type = instruction.type = decoder.take_type();
  if (type == Type::Pred || (is_float(type) && type != Type::F32 && type != Type::F64)) decoder.reject({"wrong type"});
  instruction.count = 1U << (decoder.take_one({"v2", "v4"}) + 1);
  if (access_size(instruction) > 16) decoder.reject({"a vector has at most 128 bits"});
  decoder.take("weak");
  if (take_memory_order(decoder)) instruction.flags |= strong;

  return take_cache_hints(decoder);
}

void speed_up_parameter_load(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const Program& program = decoder.program();
  const u32 size = access_size(instruction);
  if (instruction.count != 1 || size != (instruction.operands[1].is(Operand::wide) ? 8U : 4U)) return;
  const auto constant =
      std::find_if(program.constants.rbegin(), program.constants.rend(),
                   [&](const Program::Constant& c) { return c.place.offset() == instruction.operands[0].offset(); });
  if (constant == program.constants.rend()) return;
  const u64 address = constant->value + static_cast<u64>(instruction.offset);
  if (address % size != 0 || address >= program.parameter_bytes || address + size > program.parameter_bytes) return;
  instruction.offset = static_cast<s64>(address);
  instruction.run = size == 8 ? run_load_parameter<u64> : run_load_parameter<u32>;
}

void decode_load(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const bool has_policy = take_access_modifiers(decoder);
  decoder.program().communicates |= instruction.has(strong) && instruction.space != Space::Shared;
  if (instruction.space == Space::Global) decoder.take("nc");
  decoder.take_one({"ca", "cg", "cs", "lu", "cv"});
  decoder.targets(instruction.type, instruction.count, true);
  instruction.offset = decoder.address();
  const auto first = instruction.operands.begin();
  std::rotate(first, first + instruction.count, first + instruction.count + 1);
  if (has_policy) decoder.source(Type::B64);
  instruction.run = load_handler(instruction.type);
  if (instruction.space == Space::Parameter) speed_up_parameter_load(decoder);
}

void decode_store(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const bool has_policy = take_access_modifiers(decoder);
  decoder.take_one({"wb", "cg", "cs", "wt"});
  instruction.offset = decoder.address();
  decoder.sources(instruction.type, instruction.count, true);
  if (has_policy) decoder.source(Type::B64);
  if (instruction.space == Space::Shared || instruction.space == Space::Generic) {
    decoder.program().shared_granule = std::min(decoder.program().shared_granule, access_size(instruction));
  }
  switch (width_of(instruction.type)) {
    case 8: instruction.run = store_handler<u8>(instruction); break;
    case 16: instruction.run = store_handler<u16>(instruction); break;
    case 32: instruction.run = store_handler<u32>(instruction); break;
    default: instruction.run = store_handler<u64>(instruction);
  }
}

void run_nothing(Warp& /*warp*/, const Instruction& /*instruction*/, Mask /*mask*/) {}

// A prefetch never faults, wherever it points.
void decode_prefetch(Decoder& decoder) {
  decoder.take_space();
  const int kind = decoder.expect_one({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
  if (kind >= 2) decoder.require(kind == 4 ? 90 : 80, kind == 4 ? 80 : 74);
  decoder.address();
  decoder.instruction().run = run_nothing;
}

void decode_createpolicy(Decoder& decoder) {
  decoder.require(80, 74);
  decoder.expect("fractional");
  while (!decoder.take_starting("L2::evict_").empty()) {
  }
  decoder.expect("b64");
  decoder.target(Type::B64);
  if (decoder.arguments_left()) decoder.source(Type::F32);
  decoder.instruction().run = run_nothing;
}

}  // namespace

bool decode_memory(Decoder& decoder) {
  if (decoder.name() == "ld") {
    decode_load(decoder);
  } else if (decoder.name() == "st") {
    decode_store(decoder);
  } else if (decoder.name() == "prefetch") {
    decode_prefetch(decoder);
  } else if (decoder.name() == "createpolicy") {
    decode_createpolicy(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::sim
