// mov, cvta and selp, and the helpers that all lanewise instructions share.
#include "sim/isa/lanes.hpp"

namespace kiln::sim {
namespace {

template <class T>
void select_lanes(T* results, const T* if_true, const T* if_false, Mask choice) {
  Lanes<T> chosen;
  for (u32 lane = 0; lane < warp_size; ++lane) {
    const T take = choice & lane_bits[lane] ? ~T{0} : 0;
    chosen[lane] = (if_true[lane] & take) | (if_false[lane] & ~take);
  }
  for (u32 lane = 0; lane < warp_size; ++lane) results[lane] = chosen[lane];
}

template <class T>
void run_select(Warp& warp, const Instruction& instruction, Mask mask) {
  const auto& operands = instruction.operands;
  Lanes<T> results;
  select_lanes(results.data(), warp.lanes<T>(operands[1]), warp.lanes<T>(operands[2]), warp.predicate(operands[3]));
  write_lanes(warp, operands[0], results.data(), mask);
}

void run_lane_function(Warp& warp, const Instruction& instruction, Mask mask) {
  const Operand target = instruction.operands[0];
  for_lanes(mask, [&](u32 lane) {
    std::array<u64, 4> sources{};
    for (u32 i = 1; i < instruction.operand_count; ++i) {
      const Operand source = instruction.operands[i];
      sources[i - 1] = source.is(Operand::predicate) ? warp.predicate(source) >> lane & 1 : warp.get(source, lane);
    }
    const u64 result = instruction.lane_function(instruction, sources.data());
    if (target.is(Operand::predicate)) {
      warp.set_predicate(target, result ? all_lanes : 0, 1U << lane);
    } else {
      warp.set(target, lane, result);
    }
  });
}

template <class T>
void run_unpack(Warp& warp, const Instruction& instruction, Mask mask) {
  const u32 parts = instruction.operand_count - 1U;
  const T* whole = warp.lanes<T>(instruction.operands[parts]);
  for (u32 part = 0; part < parts; ++part) {
    Lanes<u32> values;
    const u32 shift = part * instruction.count;
    for (u32 lane = 0; lane < warp_size; ++lane) values[lane] = static_cast<u32>(whole[lane] >> shift);
    write_lanes(warp, instruction.operands[part], values.data(), mask);
  }
}

u64 pack(const Instruction& instruction, const u64* parts) {
  u64 whole = 0;
  for (u32 i = 0; i + 1 < instruction.operand_count; ++i)
    whole |= truncated(parts[i], instruction.count) << i * instruction.count;
  return whole;
}

// Returns the type of the parts.
Type split_type(Decoder& decoder, Type whole, u32 parts) {
  const u32 width = decoder.instruction().count = width_of(whole) / parts;
  if ((parts != 2 && parts != 4) || width < 8)
    decoder.reject({"a value splits into two or four parts of 8 bits or more"});
  return width == 32 ? Type::B32 : width == 16 ? Type::B16 : Type::B8;
}

void run_clock(Warp& warp, const Instruction& instruction, Mask mask) {
  Worker& worker = *warp.worker;
  const u64 now = worker.start_nanoseconds += 32;
  for_lanes(mask, [&](u32 lane) { warp.set(instruction.operands[0], lane, now); });
}

void decode_mov(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const Type type = decoder.take_type();
  const bool wide = width_of(type) == 64;
  if (const u32 parts = decoder.peek().count; parts > 1) {
    decoder.targets(split_type(decoder, type, parts), parts);
    decoder.source(type);
    instruction.run = wide ? run_unpack<u64> : run_unpack<u32>;
    return;
  }
  decoder.target(type);
  if (const u32 parts = decoder.peek().count; parts > 1) {
    decoder.sources(split_type(decoder, type, parts), parts);
    run_by_lane(instruction, pack);
    if (parts == 2 && type == Type::B32)
      instruction.run = lanewise([](u32 a, u32 b) { return (a & 0xFFFF) | b << 16; });
    if (parts == 2 && wide) instruction.run = lanewise([](u32 a, u32 b) { return a | u64{b} << 32; });
    return;
  }
  const std::string_view name = decoder.term(decoder.peek()).name;
  if (type != Type::Pred &&
      (name == "%globaltimer" || name == "%globaltimer_lo" || name == "%clock" || name == "%clock64")) {
    decoder.next();
    instruction.run = run_clock;
    return;
  }
  decoder.source(type);
  if (type == Type::Pred) {
    instruction.run = [](Warp& warp, const Instruction& self, Mask mask) {
      warp.set_predicate(self.operands[0], warp.predicate(self.operands[1]), mask);
    };
  } else {
    instruction.run = wide ? lanewise([](u64 a) { return a; }) : lanewise([](u32 a) { return a; });
  }
}

void decode_cvta(Decoder& decoder) {
  const bool to_space = decoder.take("to");
  const Space space = decoder.take_space();
  if (space == Space::Generic) decoder.reject({"a state space is missing"});
  if (space == Space::Parameter) decoder.require(70, 77);
  decoder.expect("u64");
  decoder.target(Type::U64);
  decoder.source(Type::U64);
  u64 window = 0;
  if (space != Space::Global)
    window = space == Space::Shared ? shared_window : space == Space::Local ? local_window : parameter_window;
  decoder.add(decoder.constant(to_space ? 0 - window : window, 64));
  decoder.instruction().run = lanewise([](u64 a, u64 b) { return a + b; });
}

void decode_selp(Decoder& decoder) {
  const Type type = decoder.take_type();
  if (width_of(type) < 16) return;
  decoder.target(type);
  decoder.source(type);
  decoder.source(type);
  decoder.source(Type::Pred);
  decoder.instruction().run = width_of(type) == 64 ? run_select<u64> : run_select<u32>;
}

}  // namespace

void blend_narrow(void* target, const void* values, Mask mask) {
  select_lanes(static_cast<u32*>(target), static_cast<const u32*>(values), static_cast<const u32*>(target), mask);
}

void blend_wide(void* target, const void* values, Mask mask) {
  select_lanes(static_cast<u64*>(target), static_cast<const u64*>(values), static_cast<const u64*>(target), mask);
}

void run_by_lane(Instruction& instruction, LaneFunction function) {
  instruction.lane_function = function;
  instruction.run = run_lane_function;
}

bool decode_move(Decoder& decoder) {
  if (decoder.name() == "mov") {
    decode_mov(decoder);
  } else if (decoder.name() == "selp") {
    decode_selp(decoder);
  } else if (decoder.name() == "cvta") {
    decode_cvta(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::sim
