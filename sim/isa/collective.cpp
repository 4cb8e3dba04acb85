// Instructions in which the lanes of a warp exchange registers. The last operand is the mask of members.
#include <algorithm>

#include "sim/isa/lanes.hpp"

namespace kiln::sim {
namespace {

enum class Shuffle : u8 { Up, Down, Butterfly, Index };
enum class Vote : u8 { All, Any, Uniform, Ballot };
enum class Reduction : u8 { Add, Min, Max, And, Or, Xor };

using GroupHandler = void (*)(Warp&, const Instruction&, Mask group);

// Waits for the members, then runs once for each distinct mask that the lanes name.
template <GroupHandler Run>
void run_in_groups(Warp& warp, const Instruction& instruction, Mask mask) {
  const u32* members = warp.lanes<u32>(instruction.operands[instruction.operand_count - 1]);
  Mask everyone = 0;
  Mask outsiders = 0;
  for (u32 lane = 0; lane < warp_size; ++lane) {
    everyone |= members[lane] & (mask & lane_bits[lane] ? all_lanes : 0);
    outsiders |= ~members[lane] & lane_bits[lane];
  }
  if (outsiders & mask) {
    warp.lane = static_cast<u32>(std::countr_zero(outsiders & mask));
    fail(Error::IllegalInstruction, {"this thread is not in its own member mask"});
  }
  if (!warp.gather(mask, everyone)) return;
  while (mask) {
    const Mask group = members[std::countr_zero(mask)] & mask;
    Run(warp, instruction, group);
    mask &= ~group;
  }
}

void shuffle(Warp& warp, const Instruction& instruction, Mask group) {
  const u32* values = warp.lanes<u32>(instruction.operands[2]);
  const u32* choices = warp.lanes<u32>(instruction.operands[3]);
  const u32* limits = warp.lanes<u32>(instruction.operands[4]);
  const auto mode = static_cast<Shuffle>(instruction.mode);
  Lanes<u32> results;
  Mask in_range = 0;
  for (u32 lane = 0; lane < warp_size; ++lane) {
    const u32 choice = choices[lane] & 31;
    const u32 segment = limits[lane] >> 8 & 31;
    const u32 limit = (lane & segment) | (limits[lane] & 31 & ~segment);
    const u32 from = mode == Shuffle::Butterfly ? lane ^ choice
                     : mode == Shuffle::Down    ? lane + choice
                     : mode == Shuffle::Up      ? lane - choice
                                                : (lane & segment) | (choice & ~segment);
    const bool valid = mode == Shuffle::Up ? static_cast<s32>(from) >= static_cast<s32>(limit) : from <= limit;
    const u32 source = valid ? from : lane;
    // What comes from a lane that takes no part is undefined.
    results[lane] = group >> source & 1 ? values[source] : ~0U;
    in_range |= valid ? lane_bits[lane] : 0;
  }
  write_lanes(warp, instruction.operands[0], results.data(), group);
  warp.set_predicate(instruction.operands[1], in_range, group);
}

void broadcast(Warp& warp, Operand target, u32 value, Mask group) {
  Lanes<u32> values;
  values.fill(value);
  write_lanes(warp, target, values.data(), group);
}

void vote(Warp& warp, const Instruction& instruction, Mask group) {
  const Mask ayes = warp.predicate(instruction.operands[1]) & group;
  const auto mode = static_cast<Vote>(instruction.mode);
  if (mode == Vote::Ballot) return broadcast(warp, instruction.operands[0], ayes, group);
  const bool result = mode == Vote::Any ? ayes != 0 : ayes == group || (mode == Vote::Uniform && ayes == 0);
  warp.set_predicate(instruction.operands[0], result ? all_lanes : 0, group);
}

void match(Warp& warp, const Instruction& instruction, Mask group) {
  const Operand source = instruction.operands[2];
  Lanes<u32> results{};
  for_lanes(group, [&](u32 lane) {
    for_lanes(group,
              [&](u32 other) { results[lane] |= warp.get(source, lane) == warp.get(source, other) ? 1U << other : 0; });
  });
  const bool all_same = results[static_cast<size_t>(std::countr_zero(group))] == group;
  if (instruction.mode == 1) results.fill(all_same ? group : 0);
  write_lanes(warp, instruction.operands[0], results.data(), group);
  warp.set_predicate(instruction.operands[1], all_same ? all_lanes : 0, group);
}

void reduce(Warp& warp, const Instruction& instruction, Mask group) {
  const u32* values = warp.lanes<u32>(instruction.operands[1]);
  const u32 bias = is_signed(instruction.type) ? 0x80000000 : 0;
  u32 result = values[std::countr_zero(group)];
  for_lanes(group & (group - 1), [&](u32 lane) {
    switch (static_cast<Reduction>(instruction.mode)) {
      case Reduction::Add: result += values[lane]; break;
      case Reduction::Min: result = std::min(result ^ bias, values[lane] ^ bias) ^ bias; break;
      case Reduction::Max: result = std::max(result ^ bias, values[lane] ^ bias) ^ bias; break;
      case Reduction::And: result &= values[lane]; break;
      case Reduction::Or: result |= values[lane]; break;
      case Reduction::Xor: result ^= values[lane]; break;
    }
  });
  broadcast(warp, instruction.operands[0], result, group);
}

void elect(Warp& warp, const Instruction& instruction, Mask group) {
  const auto leader = static_cast<u32>(std::countr_zero(group));
  broadcast(warp, instruction.operands[0], leader, group);
  warp.set_predicate(instruction.operands[1], 1U << leader, group);
}

void only_meet(Warp& /*warp*/, const Instruction& /*instruction*/, Mask /*group*/) {}

// Decodes all but .sync and the mask. Returns null for other instructions.
Handler decode_exchange(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const std::string_view name = decoder.name();
  if (name == "shfl") {
    instruction.mode = static_cast<u8>(decoder.expect_one({"up", "down", "bfly", "idx"}));
    decoder.expect("b32");
    decoder.target_pair(Type::B32);
    for (int i = 0; i < 3; ++i) decoder.source(Type::B32);
    return run_in_groups<shuffle>;
  }
  if (name == "vote") {
    instruction.mode = static_cast<u8>(decoder.expect_one({"all", "any", "uni", "ballot"}));
    const bool is_ballot = static_cast<Vote>(instruction.mode) == Vote::Ballot;
    decoder.expect(is_ballot ? "b32" : "pred");
    decoder.target(is_ballot ? Type::B32 : Type::Pred);
    decoder.source(Type::Pred);
    return run_in_groups<vote>;
  }
  if (name == "match") {
    instruction.mode = static_cast<u8>(decoder.expect_one({"any", "all"}));
    decoder.target_pair(Type::B32);
    decoder.source(decoder.expect_one({"b32", "b64"}) == 0 ? Type::B32 : Type::B64);
    return run_in_groups<match>;
  }
  if (name == "redux") {
    decoder.require(80, 70);
    instruction.mode = static_cast<u8>(decoder.expect_one({"add", "min", "max", "and", "or", "xor"}));
    instruction.type = decoder.expect_one({"s32", "u32", "b32"}) == 0 ? Type::S32 : Type::U32;
    decoder.target(Type::B32);
    decoder.source(Type::B32);
    return run_in_groups<reduce>;
  }
  if (name == "elect") {
    decoder.require(90, 80);
    decoder.target_pair(Type::B32);
    return run_in_groups<elect>;
  }
  return name == "bar" && decoder.take("warp") ? run_in_groups<only_meet> : nullptr;
}

}  // namespace

bool decode_collective(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  if (decoder.name() == "activemask") {
    decoder.expect("b32");
    decoder.target(Type::B32);
    instruction.run = [](Warp& warp, const Instruction& self, Mask mask) {
      broadcast(warp, self.operands[0], mask, mask);
    };
    return true;
  }
  instruction.run = decode_exchange(decoder);
  if (!instruction.run) return false;
  decoder.expect("sync");
  decoder.source(Type::B32);
  return true;
}

}  // namespace kiln::sim
