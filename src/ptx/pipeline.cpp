#include "ptx/pipeline.hpp"

#include "base/format.hpp"
#include "ptx/threads.hpp"

namespace kiln::ptx {
namespace {

constexpr int kBarrierBytes = 8;  // a stage's barrier for "free" follows its barrier for "full"

void wait_for_phase(const Address& barrier, const Value& parity) {
  const std::string operands = format("{}, {}", barrier.text(), parity);
  do_while([&] {
    const Value is_complete = new_register(Type::Pred);
    emit(format("mbarrier.try_wait.parity.shared::cta.b64 {}, {}", is_complete, operands));
    return ~is_complete;
  });
}

}  // namespace

void StageRing::initialize(int reading_warps, int writing_warps) const {
  for (int stage = 0; stage < stages_; ++stage) {
    emit(format("mbarrier.init.shared::cta.b64 {}, {}", arrival(stage).text(), 1 + writing_warps));
    emit(format("mbarrier.init.shared::cta.b64 {}, {}", (arrival(stage) + kBarrierBytes).text(), reading_warps));
  }
}

// A fresh barrier counts as having completed the phase before its first.
void StageRing::wait_until_free(const Value& turn) const {
  wait_for_phase(arrival(turn) + kBarrierBytes, lap_parity(turn) ^ 1);
}

void StageRing::expect(const Value& turn, int bytes) const {
  emit(format("mbarrier.arrive.expect_tx.shared::cta.b64 _, {}, {}", arrival(turn).text(), bytes));
}

void StageRing::hand_over(const Value& turn) const {
  emit("fence.proxy.async.shared::cta");
  sync_warp();
  emit(format("mbarrier.arrive.shared::cta.b64 _, {}", arrival(turn).text()), lane_index() == 0);
}

void StageRing::wait_until_full(const Value& turn) const { wait_for_phase(arrival(turn), lap_parity(turn)); }

void StageRing::release(const Value& turn, const Value& guard) const {
  const Value is_spokesman = guard & (lane_index() == 0);
  emit(format("mbarrier.arrive.shared::cta.b64 _, {}", (arrival(turn) + kBarrierBytes).text()), is_spokesman);
}

void publish_barriers() { emit("fence.mbarrier_init.release.cluster"); }

Value elect_one_lane() {
  const Value is_elected = new_register(Type::Pred);
  emit(format("elect.sync _|{}, -1", is_elected));
  return is_elected;
}

void prefetch_tensor_map(const Value& map) { emit(format("prefetch.tensormap [{}]", map)); }

void copy_box(const Address& to, const Value& map, std::span<const Value> coordinates, const Address& arrival) {
  emit(format("cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes {}, [{}, {}], {}",
              coordinates.size(), to.text(), map, braces(coordinates), arrival.text()));
}

void prefetch_box(const Value& map, std::span<const Value> coordinates) {
  emit(format("cp.async.bulk.prefetch.tensor.{}d.L2.global [{}, {}]", coordinates.size(), map, braces(coordinates)));
}

void copy_pixels(const Address& to, const Value& map, std::span<const Value> coordinates, std::span<const Value> shifts,
                 const Address& arrival) {
  Values narrow;
  for (const Value& shift : shifts) narrow.push_back(convert(shift, Type::B16));
  emit(
      format("cp.async.bulk.tensor.{}d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes {}, [{}, {}], {}, {}",
             coordinates.size(), to.text(), map, braces(coordinates), arrival.text(), braces(narrow)));
}

void arrive_at_cluster() { emit("barrier.cluster.arrive"); }
void wait_for_cluster() { emit("barrier.cluster.wait"); }

Address in_block_of_cluster(const Address& own, const Value& block) {
  return {Space::Cluster, pure("mapa.shared::cluster.u32", Type::I32, {own.base, block}), own.offset};
}

}  // namespace kiln::ptx
