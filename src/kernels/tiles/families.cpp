#include "kernels/tiles/families.hpp"

#include <iterator>

namespace kiln {
namespace {

void append(std::vector<Tactic>& tactics, std::vector<Tactic> more) {
  tactics.insert(tactics.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

// Tensor copies take 32-bit coordinates.
bool has_wgmma(const StepContext& context) {
  return context.target().warpgroup_mma && context.index_type() == ptx::Type::I32;
}

}  // namespace

std::vector<Tactic> matmul_tactics(const Group& group, const StepContext& context) {
  if (std::holds_alternative<ScaledMatMul>(context.graph().nodes[group.anchor].primitive))
    return scaled_matmul_tactics(group, context);
  std::vector<Tactic> tactics = mma_matmul_tactics(group, context);
  append(tactics, mma_patch_tactics(group, context));
  if (has_wgmma(context)) {
    append(tactics, wgmma_matmul_tactics(group, context));
    append(tactics, wgmma_halo_tactics(group, context));
  }
  return tactics;
}

std::vector<Tactic> attention_tactics(const Group& group, const StepContext& context) {
  std::vector<Tactic> tactics = mma_attention_tactics(group, context);
  if (has_wgmma(context)) append(tactics, wgmma_attention_tactics(group, context));
  return tactics;
}

}  // namespace kiln
