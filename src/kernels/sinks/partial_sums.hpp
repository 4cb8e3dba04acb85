#pragma once

#include "kernels/frame/frame.hpp"
#include "ptx/mma.hpp"
#include "ptx/threads.hpp"

// Adding up accumulators whose depth was split. The order is fixed, so results repeat bit for bit. Each function runs
// `next` in the warps that get the sums.
namespace kiln {

// The `slices` warps of a block that have the same `owner` share the depth of its sums.
struct WarpSlices {
  ptx::Value owner;
  int owners;
  ptx::Value slice;
  int slices;
};

// Through shared memory. Slice 0 gets the sums.
void sum_across_warps(Frame& frame, const ptx::Accumulators& sums, const WarpSlices& warp, const ptx::Body& next);
int bytes_to_sum_across_warps(int words, int owners, int slices);

// The same for any words of a thread.
struct Partials {
  std::span<const ptx::Variable> words;
  ptx::Combine combine;
};
void join_across_warps(const ptx::Address& buffer, std::span<const Partials> partials, const WarpSlices& warp);

// Of `count` warps that arrive at a counter, true for the last, which sees what the others have written.
ptx::Value arrives_last(const ptx::Address& counter, const ptx::Value& count);

// Among `slices` warps of any blocks that have the same `owner`, through global memory. The last to arrive gets the
// sums.
void sum_across_blocks(Frame& frame, const ptx::Accumulators& sums, const ptx::Value& owner, const Dim& owners,
                       const ptx::Value& slice, int slices, const ptx::Body& next);

// What a block does for those two.
Work work_to_sum(int accumulators, int owners, int warp_slices, int block_slices);

// Among the warps with one number in the `blocks` blocks of a cluster, through each other's shared memory at `buffer`.
// Block warp % blocks gets the sums. The cluster must have arrived at its barrier once.
void sum_across_cluster(const ptx::Accumulators& sums, const ptx::Address& buffer, const ptx::Value& warp,
                        const ptx::Value& block, int blocks, const ptx::Body& next);
int bytes_to_sum_across_cluster(int accumulators, int warps, int blocks);

}  // namespace kiln
