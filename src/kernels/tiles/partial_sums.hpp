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

// Of `count` warps that arrive at a counter, the last goes on and sees what the others have written.
void exit_unless_last(const ptx::Address& counter, const ptx::Value& count);

// Among `slices` warps of any blocks that have the same `owner`, through global memory. The last to arrive gets the sum
// and the others exit.
void sum_across_blocks(KernelWriter& kernel, const ptx::Accumulators& sums, const ptx::Value& owner, const Dim& owners,
                       const ptx::Value& slice, int slices);

// Among the warps with one number in the `blocks` blocks of a cluster, through each other's shared memory at `buffer`.
// Block warp % blocks gets the sum, and the warp exits in the others. The cluster must have arrived at its barrier
// once.
void sum_across_cluster(const ptx::Accumulators& sums, const ptx::Address& buffer, const ptx::Value& warp,
                        const ptx::Value& block, int blocks);
int bytes_to_sum_across_cluster(int accumulators, int warps, int blocks);

}  // namespace kiln
