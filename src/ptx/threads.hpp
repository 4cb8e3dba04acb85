#pragma once

#include <functional>

#include "ptx/builder.hpp"

// Who a thread is, and how it works with the others. Blocks are one-dimensional.
namespace kiln::ptx {

inline constexpr int kWarpSize = 32;

// All I32.
Value thread_index();
Value lane_index();
Value warp_index();
Value block_index(int dimension = 0);
Value block_count(int dimension = 0);

void sync_block();
void sync_warp();
// A barrier, numbered 1 to 15, among `threads` threads in whole warps.
void sync_threads(const Value& barrier, int threads);
void arrive_at(const Value& barrier, int threads);
Value sync_block_any(const Value& condition);

// The whole warp takes part in these. They move values of any type.
Value shuffle(const Value& x, const Value& lane);
Value shuffle_xor(const Value& x, const Value& mask);
Value ballot(const Value& condition);  // U32

using Combine = std::function<Value(const Value&, const Value&)>;
// Combines values as a tree, which keeps chains short.
Value fold(std::span<const Value> values, const Combine& combine);
// Combines the lanes that differ only in the bits from `first_mask` up to but not including `end_mask`.
Value reduce_lanes(Value x, const Combine& combine, int first_mask = 1, int end_mask = kWarpSize);

// Dependent launch; nothing on a target without it.
void wait_for_previous_kernel();
void let_next_kernel_start();

}  // namespace kiln::ptx
