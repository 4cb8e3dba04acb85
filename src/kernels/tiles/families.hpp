#pragma once

#include <vector>

#include "kernels/tactic.hpp"

// The kernel families for Tiles groups. The first two take any problem; the others offer nothing for one that they
// cannot run.
namespace kiln {

std::vector<Tactic> mma_matmul_tactics(const Group& group, const StepContext& context);
std::vector<Tactic> mma_attention_tactics(const Group& group, const StepContext& context);

std::vector<Tactic> mma_patch_tactics(const Group& group, const StepContext& context);
std::vector<Tactic> scaled_matmul_tactics(const Group& group, const StepContext& context);  // for ScaledMatMul alone

std::vector<Tactic> wgmma_matmul_tactics(const Group& group, const StepContext& context);
std::vector<Tactic> wgmma_halo_tactics(const Group& group, const StepContext& context);
std::vector<Tactic> wgmma_attention_tactics(const Group& group, const StepContext& context);

}  // namespace kiln
