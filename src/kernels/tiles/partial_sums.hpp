#pragma once

#include "kernels/kernel_writer.hpp"
#include "ptx/mma.hpp"

// Adding up accumulators whose depth was split. The order is fixed, so results repeat bit for bit.
namespace kiln {

// Among `slices` warps of a block that have the same `owner`, through shared memory that nobody uses any more. Slice 0
// gets the sum and the others exit.
void sum_across_warps(const ptx::Accumulators& sums, const ptx::Value& owner, int owners, const ptx::Value& slice,
                      int slices);
int bytes_to_sum_across_warps(int accumulators, int owners, int slices);

// Among `slices` warps of any blocks that have the same `owner`, through global memory. The last to arrive gets the sum
// and the others exit.
void sum_across_blocks(KernelWriter& kernel, const ptx::Accumulators& sums, const ptx::Value& owner, const Dim& owners,
                       const ptx::Value& slice, int slices);

}  // namespace kiln
