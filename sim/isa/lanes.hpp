#pragma once

#include <cstring>
#include <utility>

#include "sim/machine/warp.hpp"
#include "sim/ptx/decoder.hpp"

namespace kiln::sim {

// The type of a lane in the register file. Narrow integers take 32 bits.
template <class T>
using Stored = std::conditional_t<(sizeof(T) < 4), u32, T>;

inline constexpr Lanes<u32> lane_bits = [] {
  Lanes<u32> bits{};
  for (u32 lane = 0; lane < warp_size; ++lane) bits[lane] = 1U << lane;
  return bits;
}();

void blend_narrow(void* target, const void* values, Mask mask);
void blend_wide(void* target, const void* values, Mask mask);

template <class T>
void write_lanes(const Warp& warp, Operand target, const T* values, Mask mask) {
  T* lanes = warp.lanes<T>(target);
  if (mask == all_lanes) {
    for (u32 lane = 0; lane < warp_size; ++lane) lanes[lane] = values[lane];
  } else {
    (sizeof(T) == 8 ? blend_wide : blend_narrow)(lanes, values, mask);
  }
}

template <class Function, class Result, class... Sources, size_t... Index>
void apply_to_lanes(Warp& warp, const Instruction& instruction, Mask mask, std::index_sequence<Index...>) {
  const std::array<const void*, sizeof...(Sources)> sources{warp.lanes<void>(instruction.operands[Index + 1])...};
  const auto compute = [&](Stored<Result>* results) {
  // A result may replace a source, but only lane for lane.
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#elif defined(__GNUC__)
#pragma GCC ivdep
#endif
    for (u32 lane = 0; lane < warp_size; ++lane) {
      results[lane] = static_cast<Stored<Result>>(
          Function{}(static_cast<Sources>(static_cast<const Stored<Sources>*>(sources[Index])[lane])...));
    }
  };
  auto* target = warp.lanes<Stored<Result>>(instruction.operands[0]);
  Lanes<Stored<Result>> scratch;
  compute(mask == all_lanes ? target : scratch.data());
  if (mask != all_lanes) (sizeof(Result) == 8 ? blend_wide : blend_narrow)(target, scratch.data(), mask);
}

template <class Function, class Result, class... Sources>
Handler handler_from(Result (Function::* /*call*/)(Sources...) const) {
  return [](Warp& warp, const Instruction& instruction, Mask mask) {
    apply_to_lanes<Function, Result, Sources...>(warp, instruction, mask, std::index_sequence_for<Sources...>{});
  };
}

// The fast way to define an instruction: a lambda from the sources of one lane to its result. It runs on inactive
// lanes too, and its types must have the widths of the operands.
template <class Function>
Handler lanewise(Function /*function*/) {
  return handler_from<Function>(&Function::operator());
}

// The slow and small way, for rare instructions: the function gets the instruction and the bits of each source.
void run_by_lane(Instruction& instruction, LaneFunction function);

constexpr u64 truncated(u64 value, u32 width) { return width == 64 ? value : value & ((u64{1} << width) - 1); }

// Sign-extends the signed types and zero-extends all others.
constexpr u64 extended(u64 value, Type type) {
  const u32 unused = 64 - width_of(type);
  return is_signed(type) ? static_cast<u64>(static_cast<s64>(value << unused) >> unused) : value << unused >> unused;
}

}  // namespace kiln::sim
