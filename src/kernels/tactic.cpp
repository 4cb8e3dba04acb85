#include "kernels/tactic.hpp"

#include "kernels/families/families.hpp"
#include "kernels/limits.hpp"
#include "kernels/sources/computing_loader.hpp"
#include "kernels/watchdog.hpp"

namespace kiln {
namespace {

std::vector<Tactic> offers_of(std::initializer_list<Family> families, const StepContext& context) {
  std::vector<Tactic> tactics;
  for (const Family family : families) {
    const std::vector<Tactic> more = family(context);
    tactics.insert(tactics.end(), more.begin(), more.end());
  }
  return tactics;
}

std::vector<Tactic> offers_for_tiles(const StepContext& context) {
  const Group& group = context.group();
  const Primitive& anchor = context.anchor().primitive;
  if (!group.columns && is_streamed(context.graph(), context.anchor(), context.target()))
    return stream_tactics(context);
  if (group.left && suits_computing_loader(context)) return mma_matmul_tactics(context);
  if (group.left) return std::holds_alternative<Conv>(anchor) ? mma_patch_tactics(context) : std::vector<Tactic>{};
  // Only mma.sync's product has several anchors and row statistics among its parts.
  if (group.anchors.size() > 1 || !group.reductions.empty()) {
    const bool is_product = std::holds_alternative<MatMul>(anchor) || std::holds_alternative<Conv>(anchor);
    return is_product ? offers_of({mma_matmul_tactics, thin_matmul_tactics, int8_matmul_tactics}, context)
                      : std::vector<Tactic>{};
  }
  if (std::holds_alternative<ScaledMatMul>(anchor)) return scaled_matmul_tactics(context);
  if (std::holds_alternative<LinearAttention>(anchor)) return linear_attention_tactics(context);
  if (std::holds_alternative<CausalConv>(anchor)) return causal_conv_tactics(context);
  if (std::holds_alternative<RoutedMatMul>(anchor)) {
    const std::vector<Tactic> in_int8 = int8_matmul_tactics(context);
    return in_int8.empty() ? routed_matmul_tactics(context) : in_int8;
  }
  if (cache_of(anchor)) return cached_attention_tactics(context);
  if (std::holds_alternative<Attention>(anchor))
    return offers_of({mma_attention_tactics, wgmma_attention_tactics}, context);
  return offers_of({mma_matmul_tactics, thin_matmul_tactics, int8_matmul_tactics, mma_patch_tactics,
                    wgmma_matmul_tactics, wgmma_halo_tactics},
                   context);
}

// Where there are block-scaled instructions, they also multiply plain FP8.
std::vector<Tactic> with_scaled_fp8(std::vector<Tactic> tactics, const Target& target) {
  for (Tactic& tactic : tactics) {
    Multiplier& multiplier = tactic.resources.multiplier;
    if (multiplier == Multiplier::Fp8 && target.block_scaled_mma) multiplier = Multiplier::BlockScaledFp8;
  }
  return tactics;
}

}  // namespace

std::vector<Tactic> offer(const Problem& problem, const Target& target) {
  const StepContext context(problem, target);
  if (problem.group.patch) return overlapped_tactics(context);
  switch (problem.group.kind) {
    case Group::Kind::Pointwise: return pointwise_tactics(context);
    case Group::Kind::Rows: return row_tactics(context);
    case Group::Kind::Tiles: return with_scaled_fp8(offers_for_tiles(context), target);
    case Group::Kind::Chain: return chain_tactics(context);
    case Group::Kind::Opaque: break;
  }
  return dense_tactics(context);
}

TacticName name_of(const Config& config) {
  return std::visit([](const auto& alternative) { return describe(alternative); }, config);
}

StepCode generate(const Problem& problem, const Tactic& tactic, const Target& target, Launching launching) {
  StepContext context(problem, target, launching);
  StepCode& code = context.code();
  std::visit([&](const auto& config) { generate(config, tactic.resources, context); }, tactic.config);
  add_thin_alternative(context);
  const size_t swept = code.slabs.launch;
  if (launching == Launching::InBands) {
    take_place_from_arguments(code.kernels[swept], code.launches[swept]);
  } else if (target.has_watchdog) {
    split_long_launches(code, problem, tactic.resources, target.machine);
  }
  if (code.launches.size() != swept + 1 || code.launches[swept].parts != 1 || !code.kernels[swept].listing)
    code.slabs = {};
  add_column_totals(context);
  code.slabs.finishes_columns = problem.group.columns && code.launches.size() == swept + 1;
  if (!problem.settings.avoid_tensor_maps) {
    for (Kernel& kernel : code.kernels) kernel.listing.reset();
  }
  return std::move(code);
}

}  // namespace kiln
