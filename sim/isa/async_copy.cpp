// cp.async. The bytes move at once, but stay marked as in flight until their wait, so any earlier use is a fault.
#include <algorithm>

#include "sim/isa/mbarrier.hpp"

namespace kiln::sim {
namespace {

constexpr u16 increments = 1;

// The operands are the target, the source, and the source's size or the predicate that ignores it.
void run_copy(Warp& warp, const Instruction& instruction, Mask mask) {
  const u32 size = instruction.count;
  const Lanes<u64> targets = addresses_of(warp, instruction.operands[0], instruction.offset >> 32);
  const Lanes<u64> sources = addresses_of(warp, instruction.operands[1], static_cast<s32>(instruction.offset));
  const Operand limit = instruction.operands[2];
  Mask whole = 0;
  if (limit.is(Operand::predicate)) {
    whole = ~warp.predicate(limit);
  } else {
    const u32* sizes = warp.lanes<u32>(limit);
    for (u32 lane = 0; lane < warp_size; ++lane) whole |= lane_bits[lane] & (sizes[lane] == size ? all_lanes : 0);
  }
  Lanes<u8*> places;
  locate(warp, Space::Global, sources, size, Access::Read, mask & whole, places);

  PendingCopy& copy = warp.copies.emplace_back(PendingCopy{mask, size, warp.pc - 1, {}, warp.copy_groups});
  SharedMemory& shared = warp.block->shared;
  const Stamp now = warp.stamp();
  const Stamp in_flight(Stamp::in_flight, warp.pc - 1, warp.agent);
  if (!find_own_offsets(warp, targets, size, mask, copy.offsets)) {
    for_lanes(mask, [&](u32 lane) {
      const SharedPlace place = locate_shared(warp, targets[warp.lane = lane], size, size);
      if (place.block != warp.block)
        fail(Error::IllegalAddress, {"out of bounds: cp.async cannot write to another block"});
      copy.offsets[lane] = place.offset;
    });
  }
  for_lanes(mask, [&](u32 lane) {
    const u32 offset = copy.offsets[lane];
    note_write(warp, shared, offset, size, now.for_lane(lane), in_flight.for_lane(lane));
    u8* target = shared.bytes() + offset;
    if (whole >> lane & 1) {
      if (size == 16) {
        std::memcpy(target, places[lane], 16);
      } else {
        std::memcpy(target, places[lane], size);
      }
      return;
    }
    std::memset(target, 0, size);
    const u32 count = limit.is(Operand::predicate) ? 0 : warp.lanes<u32>(limit)[lane];
    if (count == 0) return;
    warp.lane = lane;
    if (count > size)
      fail(Error::IllegalInstruction, {"the source size ", count, " exceeds the copy's ", size, " bytes"});
    check_alignment(sources[lane], size);
    std::memcpy(target, locate_global_range(warp, sources[lane], count, Access::Read), count);
  });
}

// Ends the copies of those lanes that `is_due` picks, and gives their bytes the stamp that `stamp_of` returns.
template <class IsDue, class StampOf>
void complete_copies(Warp& warp, Mask mask, IsDue is_due, StampOf stamp_of) {
  SharedMemory& shared = warp.block->shared;
  for (PendingCopy& copy : warp.copies) {
    Mask due = 0;
    for (u32 lane = 0; lane < warp_size; ++lane) due |= lane_bits[lane] & (is_due(copy, lane) ? all_lanes : 0);
    due &= copy.lanes & mask;
    const Stamp stamp = stamp_of(copy);
    for_lanes(due, [&](u32 lane) {
      for (Cell& cell : shared.cells(copy.offsets[lane], copy.size)) cell.write = stamp.for_lane(lane);
    });
    copy.lanes &= ~due;
  }
  std::erase_if(warp.copies, [](const PendingCopy& copy) { return copy.lanes == 0; });
}

void run_commit(Warp& warp, const Instruction& /*instruction*/, Mask mask) {
  for (u32 lane = 0; lane < warp_size; ++lane) warp.copy_groups[lane] += mask & lane_bits[lane] ? 1 : 0;
}

void run_wait(Warp& warp, const Instruction& instruction, Mask mask) {
  const u32 allowed = instruction.count;
  complete_copies(
      warp, mask,
      [&](const PendingCopy& copy, u32 lane) { return warp.copy_groups[lane] - copy.groups[lane] > allowed; },
      [&](const PendingCopy& copy) { return Stamp(warp.stamp().tick(), copy.pc, warp.agent); });
}

void run_wait_all(Warp& warp, const Instruction& instruction, Mask mask) {
  run_commit(warp, instruction, mask);
  run_wait(warp, instruction, mask);
}

void run_arrive_after_copies(Warp& warp, const Instruction& instruction, Mask mask) {
  const Lanes<u64> addresses = addresses_of(warp, instruction.operands[0], instruction.offset);
  while (mask) {
    warp.lane = static_cast<u32>(std::countr_zero(mask));
    Mask alike = 0;
    for_lanes(mask, [&](u32 lane) { alike |= addresses[lane] == addresses[warp.lane] ? 1U << lane : 0; });
    Mbarrier& mbarrier = mbarrier_at(warp, locate_shared(warp, addresses[warp.lane], 8, 8));
    complete_copies(
        warp, alike, [](const PendingCopy&, u32) { return true; },
        [&](const PendingCopy& copy) { return stamp_of_phase(mbarrier, copy.pc); });
    if (!instruction.has(increments)) arrive(warp, mbarrier, std::popcount(alike));
    mask &= ~alike;
  }
}

void decode_copy(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const bool bypasses_l1 = decoder.expect_one({"ca", "cg"}) == 1;
  if (decoder.take_space() != Space::Shared || decoder.take_space() != Space::Global)
    decoder.reject({"expected .shared.global"});
  const bool has_policy = take_cache_hints(decoder);
  const s64 target_offset = decoder.address();
  instruction.offset = static_cast<s64>(static_cast<u64>(target_offset) << 32 | static_cast<u32>(decoder.address()));
  const u64 size = decoder.immediate();
  if (size != 16 && (bypasses_l1 || (size != 4 && size != 8)))
    decoder.reject({"a copy takes 16 bytes, or with .ca also 4 or 8"});
  instruction.count = static_cast<u32>(size);
  if (decoder.arguments_left() == (has_policy ? 1U : 0U)) {
    decoder.add(decoder.constant(size, 32));
  } else if (decoder.register_width(decoder.term(decoder.peek())) == 1) {
    decoder.require(80, 75);
    decoder.source(Type::Pred);
  } else {
    decoder.source(Type::U32);
  }
  if (has_policy) decoder.source(Type::B64);
  decoder.program().shared_granule = std::min(decoder.program().shared_granule, instruction.count);
  instruction.run = run_copy;
}

}  // namespace

bool decode_async_copy(Decoder& decoder) {
  if (decoder.name() != "cp" || decoder.has("bulk")) return false;
  Instruction& instruction = decoder.instruction();
  decoder.require(80, 70);
  decoder.expect("async");
  if (decoder.take("commit_group")) {
    instruction.run = run_commit;
  } else if (decoder.take("wait_all")) {
    instruction.run = run_wait_all;
  } else if (decoder.take("wait_group")) {
    instruction.count = static_cast<u32>(decoder.immediate());
    instruction.run = run_wait;
  } else if (decoder.take("mbarrier")) {
    decoder.expect("arrive");
    decoder.expect("b64");
    decoder.take_space();
    instruction.flags = decoder.take("noinc") ? 0 : increments;
    instruction.offset = decoder.address();
    instruction.run = run_arrive_after_copies;
  } else {
    decode_copy(decoder);
  }
  return true;
}

}  // namespace kiln::sim
