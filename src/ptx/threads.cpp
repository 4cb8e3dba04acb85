#include "ptx/threads.hpp"

#include "base/format.hpp"

namespace kiln::ptx {
namespace {

Value shuffle_with(std::string_view mode, const Value& x, const Value& other) {
  if (x.is_constant()) return x;
  if (x.type() == Type::Pred || x.type() == Type::B16) {
    return convert(shuffle_with(mode, convert(x, Type::U32), other), x.type());
  }
  if (bits_of(x.type()) == 64) {
    const Value low = shuffle_with(mode, low_half(x), other);
    return bitcast(join_halves(low, shuffle_with(mode, high_half(x), other)), x.type());
  }
  const Value moved = new_register(x.type());
  emit(format("shfl.sync.{}.b32 {}, {}, {}, 31, -1", mode, moved, x, other));
  return moved.assume_natural(x.is_natural());
}

}  // namespace

Value thread_index() { return special("%tid.x", Type::I32); }
Value lane_index() { return thread_index() % kWarpSize; }
Value warp_index() { return thread_index() / kWarpSize; }
Value block_index(int dimension) { return special(format("%ctaid.{}", "xyz"[dimension]), Type::I32); }
Value block_count(int dimension) { return special(format("%nctaid.{}", "xyz"[dimension]), Type::I32); }

void sync_block() { emit("bar.sync 0"); }
void sync_warp() { emit("bar.warp.sync -1"); }
void sync_threads(const Value& barrier, int threads) { emit(format("bar.sync {}, {}", barrier, threads)); }
void arrive_at(const Value& barrier, int threads) { emit(format("bar.arrive {}, {}", barrier, threads)); }

Value sync_block_any(const Value& condition) {
  const Value any = new_register(Type::Pred);
  emit(format("bar.red.or.pred {}, 0, {}", any, to_register(condition)));
  return any;
}

Value shuffle(const Value& x, const Value& lane) { return shuffle_with("idx", x, lane); }
Value shuffle_xor(const Value& x, const Value& mask) { return shuffle_with("bfly", x, mask); }

Value ballot(const Value& condition) {
  const Value lanes = new_register(Type::U32);
  emit(format("vote.sync.ballot.b32 {}, {}, -1", lanes, to_register(condition)));
  return lanes;
}

Value fold(std::span<const Value> values, const Combine& combine) {
  if (values.size() == 1) return values[0];
  const Value first = fold(values.first(values.size() / 2), combine);
  return combine(first, fold(values.subspan(values.size() / 2), combine));
}

Value reduce_lanes(Value x, const Combine& combine, int first_mask, int end_mask) {
  for (int mask = first_mask; mask < end_mask; mask *= 2) x = combine(x, shuffle_xor(x, mask));
  return x;
}

void wait_for_previous_kernel() {
  if (target().dependent_launch) emit("griddepcontrol.wait");
}

void let_next_kernel_start() {
  if (target().dependent_launch) emit("griddepcontrol.launch_dependents");
}

}  // namespace kiln::ptx
