// mbarrier and mapa. An mbarrier's state lives beside shared memory, not in it.
#include "sim/isa/mbarrier.hpp"

#include <algorithm>

namespace kiln::sim {
namespace {

constexpr s64 count_limit = (1 << 20) - 1;

constexpr u16 expects_bytes = 1;
constexpr u16 drops = 2;
constexpr u16 by_parity = 4;

void complete_phase_if_due(Cluster& cluster, Mbarrier& mbarrier) {
  ++cluster.progress;
  if (mbarrier.pending != 0 || mbarrier.pending_bytes != 0) return;
  mbarrier.arrivals[mbarrier.agent] = mbarrier.first_tick + ++mbarrier.phase;
  mbarrier.completed = mbarrier.arrivals;
  mbarrier.pending = static_cast<s32>(mbarrier.expected);
}

// The operands of all these are the result, the address, and one value.
template <class Visit>
void for_mbarriers(Warp& warp, const Instruction& instruction, Mask mask, Visit visit) {
  const Lanes<u64> addresses = addresses_of(warp, instruction.operands[1], instruction.offset);
  for_lanes(mask, [&](u32 lane) {
    warp.lane = lane;
    visit(locate_shared(warp, addresses[lane], 8, 8), warp.get(instruction.operands[2], lane), lane);
  });
}

void run_init(Warp& warp, const Instruction& instruction, Mask mask) {
  for_mbarriers(warp, instruction, mask, [&](SharedPlace place, u64 count, u32 lane) {
    if (count < 1 || count > count_limit)
      fail(Error::IllegalInstruction, {"an mbarrier cannot expect ", count, " arrivals"});
    std::vector<Mbarrier>& all = place.block->mbarriers;
    auto found = std::find_if(all.begin(), all.end(), [&](const Mbarrier& m) { return m.offset == place.offset; });
    if (found == all.end()) {
      if (all.size() == Cluster::mbarriers_per_block)
        fail(Error::LaunchFailed, {"over ", all.size(), " mbarriers are not simulated"});
      const size_t agent = place.block->first_async_agent + all.size();
      found = all.insert(all.end(), {.offset = place.offset, .agent = static_cast<u32>(agent)});
    }
    const Stamp now = warp.stamp().for_lane(lane);
    *found = {.offset = place.offset,
              .agent = found->agent,
              .expected = static_cast<u32>(count),
              .pending = static_cast<s32>(count),
              .first_tick = found->first_tick + found->phase,
              .initialised = now,
              .arrivals = Clock(warp.seen.size()),
              .completed = Clock(warp.seen.size())};
    // Marked as never complete, so that data which overlaps the mbarrier shows as a fault.
    note_write(warp, place.block->shared, place.offset, 8, now, now);
    for (Cell& cell : place.block->shared.cells(place.offset, 8))
      cell.write = {Stamp::in_flight, warp.pc - 1, warp.agent};
  });
}

void run_inval(Warp& warp, const Instruction& instruction, Mask mask) {
  for_mbarriers(warp, instruction, mask, [&](SharedPlace place, u64 /*value*/, u32 lane) {
    mbarrier_at(warp, place).expected = 0;
    for (Cell& cell : place.block->shared.cells(place.offset, 8)) cell.write = warp.stamp().for_lane(lane);
  });
}

void run_arrive(Warp& warp, const Instruction& instruction, Mask mask) {
  for_mbarriers(warp, instruction, mask, [&](SharedPlace place, u64 value, u32 lane) {
    Mbarrier& mbarrier = mbarrier_at(warp, place);
    if (value > count_limit) fail(Error::IllegalInstruction, {value, " is too large for an mbarrier"});
    const u32 count = instruction.has(expects_bytes) ? 1 : static_cast<u32>(value);
    if (instruction.has(expects_bytes)) mbarrier.pending_bytes += static_cast<s64>(value);
    if (instruction.has(drops)) mbarrier.expected -= count;
    warp.set(instruction.operands[0], lane, mbarrier.phase);
    arrive(warp, mbarrier, static_cast<s32>(count));
  });
}

void run_count_bytes(Warp& warp, const Instruction& instruction, Mask mask) {
  for_mbarriers(warp, instruction, mask, [&](SharedPlace place, u64 bytes, u32 /*lane*/) {
    complete_bytes(warp, mbarrier_at(warp, place),
                   static_cast<s64>(instruction.has(expects_bytes) ? 0 - bytes : bytes));
  });
}

void run_wait(Warp& warp, const Instruction& instruction, Mask mask) {
  const Lanes<u64> addresses = addresses_of(warp, instruction.operands[1], instruction.offset);
  const Mbarrier* mbarrier = nullptr;
  u64 address = 0;
  bool acquired = false;
  Mask done = 0;
  for_lanes(mask, [&](u32 lane) {
    if (!mbarrier || addresses[lane] != address) {
      warp.lane = lane;
      address = addresses[lane];
      mbarrier = &mbarrier_at(warp, locate_shared(warp, address, 8, 8));
      acquired = false;
    }
    const u64 value = warp.get(instruction.operands[2], lane);
    if (instruction.has(by_parity) && value > 1)
      fail(Error::IllegalInstruction, {"a parity must be 0 or 1, not ", value});
    if (((value ^ mbarrier->phase) & 1) == 0) return;
    done |= 1U << lane;
    if (!std::exchange(acquired, true)) merge(warp.seen, mbarrier->completed);
  });
  warp.set_predicate(instruction.operands[0], done, mask);
  if (done == mask) return;
  warp.block->cluster->spinning = true;
  warp.yield();
}

void decode_arrive(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const bool never_completes = decoder.take("noComplete");
  if (decoder.take("expect_tx")) instruction.flags |= expects_bytes;
  decoder.target(Type::B64);
  instruction.offset = decoder.address();
  if (instruction.has(expects_bytes) || decoder.arguments_left()) {
    if (!never_completes) decoder.require(90, instruction.has(expects_bytes) ? 80 : 78);
    decoder.source(Type::U32);
  } else {
    decoder.add(decoder.constant(1, 32));
  }
  instruction.run = run_arrive;
}

void decode_wait(Decoder& decoder, bool may_suspend) {
  Instruction& instruction = decoder.instruction();
  if (may_suspend) decoder.require(90, 78);
  if (decoder.take("parity")) instruction.flags |= by_parity;
  decoder.target(Type::Pred);
  instruction.offset = decoder.address();
  decoder.source(instruction.has(by_parity) ? Type::U32 : Type::B64);
  if (may_suspend && decoder.arguments_left()) decoder.source(Type::U32);
  instruction.run = run_wait;
}

void run_mapa(Warp& warp, const Instruction& instruction, Mask mask) {
  for_lanes(mask, [&](u32 lane) {
    warp.lane = lane;
    warp.set(instruction.operands[0], lane,
             in_block(warp, warp.get(instruction.operands[1], lane), warp.get(instruction.operands[2], lane)));
  });
}

void decode_mapa(Decoder& decoder) {
  decoder.require(90, 78);
  decoder.take("shared::cluster");
  const Type type = decoder.expect_one({"u32", "u64"}) == 0 ? Type::U32 : Type::U64;
  decoder.target(type);
  decoder.source(type);
  decoder.source(Type::U32);
  decoder.instruction().run = run_mapa;
}

}  // namespace

Mbarrier& mbarrier_at(Warp& warp, SharedPlace place) {
  for (Mbarrier& mbarrier : place.block->mbarriers) {
    if (mbarrier.offset != place.offset || mbarrier.expected == 0) continue;
    if (!mbarrier.initialised.is_before(warp.stamp().for_lane(warp.lane), warp.seen.data())) {
      fail_race(warp, mbarrier.initialised, true, warp.stamp().for_lane(warp.lane), false, place.offset);
    }
    return mbarrier;
  }
  fail(Error::LaunchFailed,
       {"shared-memory race: no mbarrier has been initialised at shared offset ", place.offset, " yet"});
}

Stamp stamp_of_phase(const Mbarrier& mbarrier, u32 pc) {
  return {mbarrier.first_tick + mbarrier.phase + 1, pc, mbarrier.agent};
}

void arrive(Warp& warp, Mbarrier& mbarrier, s32 count) {
  if (count > mbarrier.pending) {
    fail(Error::IllegalInstruction,
         {"the mbarrier at shared offset ", mbarrier.offset, " gets more than its ", mbarrier.expected,
          " arrivals in phase ", mbarrier.phase, ", with ", mbarrier.pending_bytes, " bytes outstanding"});
  }
  warp.tick();
  merge(mbarrier.arrivals, warp.seen);
  mbarrier.pending -= count;
  complete_phase_if_due(*warp.block->cluster, mbarrier);
}

void complete_bytes(Warp& warp, Mbarrier& mbarrier, s64 bytes) {
  mbarrier.pending_bytes -= bytes;
  complete_phase_if_due(*warp.block->cluster, mbarrier);
}

bool decode_mbarrier(Decoder& decoder) {
  if (decoder.name() == "mapa") {
    decode_mapa(decoder);
    return true;
  }
  if (decoder.name() != "mbarrier") return false;
  Instruction& instruction = decoder.instruction();
  decoder.require(80, 70);
  decoder.program().has_async_agents = true;
  decoder.program().shared_granule = std::min(decoder.program().shared_granule, 8U);
  decoder.take_space();
  take_memory_order(decoder);
  decoder.expect("b64");
  if (const int kind = decoder.take_one({"arrive", "arrive_drop"}); kind >= 0) {
    instruction.flags = kind == 1 ? drops : 0;
    decode_arrive(decoder);
  } else if (const int wait = decoder.take_one({"test_wait", "try_wait"}); wait >= 0) {
    decode_wait(decoder, wait == 1);
  } else {
    const int other = decoder.expect_one({"init", "inval", "expect_tx", "complete_tx"});
    if (other >= 2) decoder.require(90, 80);
    instruction.flags = other == 2 ? expects_bytes : 0;
    decoder.add(Operand(sink_offset));
    instruction.offset = decoder.address();
    if (other != 1) decoder.source(Type::U32);
    instruction.run = other == 0 ? run_init : other == 1 ? run_inval : run_count_bytes;
  }
  return true;
}

}  // namespace kiln::sim
