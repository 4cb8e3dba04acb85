// Branches, exits, barriers and fences.
#include "sim/isa/access.hpp"

namespace kiln::sim {
namespace {

enum class BarrierKind : u8 { Sync, Arrive, Popc, And, Or };

constexpr u16 uniform = 1;
constexpr u16 has_thread_count = 1;

void watch_for_endless_loop(const Warp& warp) {
  const Worker& worker = *warp.worker;
  if (worker.abandoned) fail(Error::LaunchFailed, {"another block has failed"});
  Cluster& cluster = *warp.block->cluster;
  const auto now = std::chrono::steady_clock::now();
  if (cluster.started == decltype(now){}) cluster.started = now;
  if (now - cluster.started > std::chrono::seconds(worker.settings.timeout_seconds)) {
    fail(Error::Timeout,
         {"endless loop: a block has run for ", worker.settings.timeout_seconds, " s (KILN_SIM_TIMEOUT)"});
  }
}

void pass_loop(Warp& warp) {
  Cluster& cluster = *warp.block->cluster;
  if (++cluster.loop_passes % 0x10000 == 0) watch_for_endless_loop(warp);
  if (!warp.polled) return;
  if (warp.polled == warp.polled_before) {
    cluster.spinning = true;
    warp.yield();
  } else {
    ++cluster.progress;
  }
  warp.polled_before = std::exchange(warp.polled, 0);
}

void run_branch(Warp& warp, const Instruction& instruction, Mask mask) {
  if (instruction.count < warp.pc) pass_loop(warp);
  if (const Mask staying = warp.active & ~mask) {
    if (instruction.has(uniform)) fail(Error::IllegalInstruction, {"threads of one warp diverge at bra.uni"});
    warp.paths.push_back({warp.pc, staying, false});
    warp.active = mask;
  }
  warp.pc = instruction.count;
  if (!warp.paths.empty()) warp.stop_pc = 0;
}

void release_if_complete(Block& block, Barrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : block.live_warps)) return;
  if (!barrier.expected) merge(barrier.clock, block.exited);
  for_lanes(barrier.waiting, [&](u32 index) {
    Warp& warp = block.warps[index];
    merge(warp.seen, barrier.clock);
    warp.state = Warp::State::Ready;
    const Instruction& instruction = warp.worker->program.code[warp.pc - 1];
    const auto kind = static_cast<BarrierKind>(instruction.mode);
    if (kind == BarrierKind::Popc) {
      for_lanes(warp.live, [&](u32 lane) { warp.set(instruction.operands[0], lane, barrier.true_count); });
    } else if (kind != BarrierKind::Sync) {
      const bool result =
          kind == BarrierKind::And ? barrier.true_count == barrier.thread_count : barrier.true_count > 0;
      warp.set_predicate(instruction.operands[0], result ? all_lanes : 0, warp.live);
    }
  });
  barrier.arrived = barrier.waiting = barrier.true_count = barrier.thread_count = 0;
}

// The operands are the result, the barrier's number, the thread count and the predicate.
void run_barrier(Warp& warp, const Instruction& instruction, Mask mask) {
  if (!warp.gather(mask, all_lanes)) return;
  Block& block = *warp.block;
  const auto first = static_cast<u32>(std::countr_zero(mask));
  const u64 number = warp.get(instruction.operands[1], first);
  const u64 threads = warp.get(instruction.operands[2], first);
  if (number >= block.barriers.size()) fail(Error::IllegalInstruction, {"there is no barrier ", number});
  if (instruction.has(has_thread_count) && (threads == 0 || threads % warp_size != 0)) {
    fail(Error::IllegalInstruction, {"a barrier's thread count must be a multiple of 32, not ", threads});
  }
  Barrier& barrier = block.barriers[number];
  const auto expected = static_cast<u32>(threads / warp_size);
  const auto in_warps = [&](u32 count) { return count ? count : block.warp_count; };
  if (barrier.arrived++ == 0) {
    barrier.expected = expected;
    barrier.clock = warp.seen;
  } else if (in_warps(barrier.expected) != in_warps(expected)) {
    fail(Error::IllegalInstruction, {"warps arrive at barrier ", number, " with different thread counts"});
  }
  merge(barrier.clock, warp.seen);
  barrier.true_count += static_cast<u32>(std::popcount(mask & warp.predicate(instruction.operands[3])));
  barrier.thread_count += static_cast<u32>(std::popcount(mask));
  if (static_cast<BarrierKind>(instruction.mode) != BarrierKind::Arrive) {
    barrier.waiting |= 1U << warp.index;
    warp.state = Warp::State::AtBarrier;
    // The last warp to arrive must not always be the first to go on.
    warp.yield();
  }
  ++block.cluster->progress;
  release_if_complete(block, barrier);
}

void complete_cluster_phase_if_due(Cluster& cluster) {
  if (cluster.barrier.arrived == 0 || cluster.barrier.arrived < cluster.live_warps) return;
  cluster.barrier.arrived = 0;
  cluster.barrier_completed = cluster.barrier.clock;
  ++cluster.barrier_phase;
}

void run_cluster_arrive(Warp& warp, const Instruction& /*instruction*/, Mask mask) {
  if (!warp.gather(mask, all_lanes)) return;
  Cluster& cluster = *warp.block->cluster;
  if (warp.cluster_phase++ != cluster.barrier_phase) {
    fail(Error::IllegalInstruction, {"this warp arrives at the cluster's barrier twice with no wait between"});
  }
  merge(cluster.barrier.clock, warp.seen);
  ++cluster.barrier.arrived;
  ++cluster.progress;
  complete_cluster_phase_if_due(cluster);
}

void run_cluster_wait(Warp& warp, const Instruction& /*instruction*/, Mask mask) {
  if (!warp.gather(mask, all_lanes)) return;
  const Cluster& cluster = *warp.block->cluster;
  if (warp.cluster_phase == 0 || cluster.barrier_phase < warp.cluster_phase) return warp.retry();
  merge(warp.seen, cluster.barrier_completed);
}

void run_exit(Warp& warp, const Instruction& /*instruction*/, Mask mask) {
  Block& block = *warp.block;
  Cluster& cluster = *block.cluster;
  warp.active &= ~mask;
  warp.live &= ~mask;
  if (!warp.active) warp.stop_pc = 0;
  ++cluster.progress;
  if (warp.live) return;
  if (!warp.bulk_stores.empty()) {
    fail(Error::LaunchFailed, {"asynchronous copy not waited for: this exits while ",
                               warp.worker->program.describe(warp.bulk_stores[0].pc), " still reads shared memory"});
  }
  warp.state = Warp::State::Exited;
  warp.tick();
  merge(block.exited, warp.seen);
  --block.live_warps;
  for (Barrier& barrier : block.barriers) release_if_complete(block, barrier);
  if (warp.cluster_phase > cluster.barrier_phase) --cluster.barrier.arrived;
  merge(cluster.barrier.clock, warp.seen);
  --cluster.live_warps;
  complete_cluster_phase_if_due(cluster);
}

void decode_barrier(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  decoder.take("aligned");
  if (decoder.take("cluster")) {
    decoder.require(90, 78);
    decoder.take_one({"release", "relaxed", "acquire"});
    instruction.run = decoder.expect_one({"arrive", "wait"}) == 0 ? run_cluster_arrive : run_cluster_wait;
    return;
  }
  decoder.take("cta");
  auto kind = static_cast<BarrierKind>(decoder.expect_one({"sync", "arrive", "red"}));
  const bool reduces = kind == BarrierKind::Popc;
  if (reduces) {
    kind = static_cast<BarrierKind>(decoder.expect_one({"popc", "and", "or"}) + 2);
    decoder.expect(kind == BarrierKind::Popc ? "u32" : "pred");
    decoder.target(kind == BarrierKind::Popc ? Type::U32 : Type::Pred);
  } else {
    decoder.add(Operand(sink_offset));
  }
  decoder.source(Type::U32);
  if (kind == BarrierKind::Arrive || decoder.arguments_left() > (reduces ? 1U : 0U)) {
    instruction.flags = has_thread_count;
    decoder.source(Type::U32);
  } else {
    decoder.add(decoder.constant(0, 32));
  }
  if (reduces) decoder.source(Type::Pred);
  instruction.mode = static_cast<u8>(kind);
  instruction.run = run_barrier;
}

void run_fence(Warp& /*warp*/, const Instruction& /*instruction*/, Mask /*mask*/) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void run_proxy_fence(Warp& warp, const Instruction& /*instruction*/, Mask /*mask*/) {
  warp.tick();
  merge(warp.block->cluster->fenced, warp.seen);
}

void decode_fence(Decoder& decoder) {
  decoder.instruction().run = run_fence;
  if (decoder.name() == "membar") {
    decoder.expect_one({"cta", "gl", "sys"});
  } else if (decoder.take("proxy")) {
    decoder.require(90, 80);
    decoder.expect("async");
    if (decoder.take_space() != Space::Global) decoder.instruction().run = run_proxy_fence;
  } else {
    if (decoder.take("mbarrier_init")) decoder.require(90, 80);
    decoder.take("sc");
    take_memory_order(decoder);
  }
}

void run_grid_wait(Warp& warp, const Instruction& /*instruction*/, Mask /*mask*/) {
  if (warp.block->waited) return;
  if (!warp.worker->tracker) {
    warp.block->waited = true;
    return;
  }
  warp.state = Warp::State::AtGridWait;
  warp.stop_pc = 0;
}

void run_launch_dependents(Warp& warp, const Instruction& /*instruction*/, Mask /*mask*/) {
  if (!warp.block->waited) warp.worker->triggered_early = true;
}

}  // namespace

bool decode_control(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  const std::string_view name = decoder.name();
  if (name == "bra") {
    instruction.flags = decoder.take("uni") ? uniform : 0;
    instruction.count = decoder.label();
    instruction.run = run_branch;
  } else if (name == "ret" || name == "exit") {
    decoder.take("uni");
    instruction.run = run_exit;
  } else if ((name == "bar" && !decoder.has("warp")) || name == "barrier") {
    decode_barrier(decoder);
  } else if (name == "fence" || name == "membar") {
    decode_fence(decoder);
  } else if (name == "griddepcontrol") {
    decoder.require(90, 78);
    instruction.run = decoder.expect_one({"wait", "launch_dependents"}) == 0 ? run_grid_wait : run_launch_dependents;
  } else if (name == "trap") {
    instruction.run = [](Warp&, const Instruction&, Mask) { fail(Error::LaunchFailed, {"the kernel trapped"}); };
  } else if (name == "nanosleep" || name == "setmaxnreg") {
    if (name == "setmaxnreg") {
      decoder.require_exactly(std::max(decoder.program().sm, 90U), 80);
      decoder.expect_one({"inc", "dec"});
      decoder.expect("sync");
      decoder.expect("aligned");
    }
    decoder.expect("u32");
    decoder.source(Type::U32);
    instruction.run = [](Warp&, const Instruction&, Mask) {};
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::sim
