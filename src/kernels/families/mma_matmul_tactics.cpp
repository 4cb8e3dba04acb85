#include <algorithm>
#include <array>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "kernels/loops/narrowed_summation.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "kernels/sinks/partial_sums.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

// Several products share these columns out.
constexpr std::array<MmaConfig, 21> kTilings{{
    {256, 128, 4, 2, 1}, {128, 256, 2, 4, 1}, {128, 128, 2, 2, 1}, {128, 128, 2, 4, 1}, {256, 64, 4, 1, 1},
    {128, 96, 4, 1, 1},  {128, 64, 2, 2, 1},  {64, 128, 2, 2, 1},  {128, 32, 4, 1, 1},  {128, 16, 4, 1, 1},
    {64, 64, 2, 2, 1},   {64, 64, 2, 2, 2},   {64, 32, 4, 1, 1},   {64, 32, 2, 1, 4},   {32, 64, 1, 2, 4},
    {32, 32, 2, 1, 4},   {32, 32, 2, 2, 1},   {16, 32, 1, 1, 4},   {16, 16, 1, 1, 4},   {128, 48, 4, 1, 1},
    {256, 64, 4, 2, 1},
}};

// Where sizes are known, these may share a small product out more evenly.
constexpr std::array<MmaConfig, 6> kFinerTilings{{
    {96, 128, 2, 4, 1},
    {96, 96, 2, 2, 1},
    {96, 64, 2, 2, 1},
    {48, 64, 1, 2, 2},
    {48, 32, 1, 1, 4},
    {64, 32, 2, 1, 2},
}};

// For statistics a block needs whole rows.
constexpr std::array<MmaConfig, 12> kWholeRowTilings{{
    {128, 32, 4, 1, 1},
    {128, 64, 4, 1, 1},
    {64, 64, 4, 1, 1},
    {64, 96, 4, 1, 1},
    {64, 128, 2, 2, 1},
    {32, 128, 2, 2, 1},
    {64, 192, 2, 2, 1},
    {64, 256, 2, 4, 1},
    {32, 256, 1, 4, 1},
    {16, 256, 1, 4, 1},
    {32, 384, 1, 4, 1},
    {32, 512, 1, 8, 1},
}};

class Offers {
 public:
  explicit Offers(const StepContext& context)
      : context_(context),
        target_(context.target()),
        product_(context),
        epilogue_(context),
        footprint_(context.footprint()),
        has_statistics_(!context.group().reductions.empty()) {
    if (context.group().left) computed_left_.emplace(context, product_);
  }

  std::vector<Tactic> all() && {
    const auto products = static_cast<int>(context_.group().anchors.size());
    const double left_copy_bytes =
        context_.count(product_.batch * product_.rows * product_.depth) * size_of(DType::F16);
    std::vector<Sums> ways_to_sum = product_.ways_to_sum(context_);
    for (const Product& each : Product::all_of(context_)) {
      const std::vector<Sums> its_ways = each.ways_to_sum(context_);
      std::erase_if(ways_to_sum, [&](Sums sums) { return std::ranges::count(its_ways, sums) == 0; });
    }
    for (const MmaConfig& config : tilings()) {
      MmaTiling tiling{config};
      tiling.products = products;
      tiling.whole_rows = has_statistics_;
      tiling.quantizes = computed_left_ && !is_float(product_.type);
      tiling.computes = computed_left_ && is_float(product_.type);
      tiling.columns /= products;
      if (tiling.warp_columns() % ptx::kMmaColumns != 0 ||
          (has_statistics_ && !provably_le(product_.columns, tiling.columns)))
        continue;
      for (const Sums sums : ways_to_sum) {
        tiling.sums = sums;
        tiling.plain = !is_narrowed(tiling) && !product_.runs_on_tensor_cores(context_);
        add_pipelines(tiling);
        // A window's pixels cannot each have a scale of their own.
        if (!is_narrowed(tiling) || product_.window || left_copy_bytes > kLargestCopyBytes) continue;
        MmaTiling prescaled = tiling;
        prescaled.prescales = true;
        add_pipelines(prescaled);
      }
    }
    return std::move(tactics_);
  }

 private:
  std::vector<MmaConfig> tilings() const {
    constexpr int kFewTiles = 16;  // of a processor
    if (has_statistics_) return {kWholeRowTilings.begin(), kWholeRowTilings.end()};
    const std::optional<Group::Columns>& totals = context_.group().columns;
    const auto spans_images = [&](const MmaConfig& config) {
      return totals && totals->images != 1 && !floor_div(product_.rows, totals->images).is_multiple_of(config.rows);
    };
    std::vector<MmaConfig> all(kTilings.begin(), kTilings.end());
    for (const MmaConfig& config : kFinerTilings) {
      if (context_.specialized() && !spans_images(config) &&
          tiles_of({config}) <= kFewTiles * target_.machine.processors)
        all.push_back(config);
    }
    return all;
  }

  static ComputingCost::Tile left_tile(const MmaTiling& tiling) { return {tiling.rows, tiling.chunks, tiling.warps()}; }
  bool is_narrowed(const MmaTiling& tiling) const { return narrows(product_.type, tiling.sums); }
  bool narrows_left(const MmaTiling& tiling) const { return is_narrowed(tiling) && !tiling.prescales; }
  double depth_bytes(const MmaTiling& tiling) const {
    return context_.count(product_.depth) * size_of(product_.tile_type(tiling.sums));
  }

  double tiles_of(const MmaTiling& tiling) const {
    return context_.count(product_.batch) * std::ceil(context_.count(product_.rows) / tiling.rows) *
           std::ceil(context_.count(product_.columns) / tiling.columns);
  }

  double turns_of(const MmaTiling& tiling) const {
    return std::ceil(std::ceil(depth_bytes(tiling) / (tiling.chunks * kChunkBytes)) / tiling.splits);
  }

  void add_pipelines(MmaTiling tiling) {
    // A split of the depth needs memory in proportion to the output, which must therefore be known.
    const bool may_split = !has_statistics_ && product(context_.group().extents).is_constant();
    for (const int splits : {1, 2, 3, 4, 6, 8}) {
      if (splits > 1 && (!may_split || tiles_of(tiling) * splits > 2 * target_.machine.processors ||
                         depth_bytes(tiling) < 512.0 * splits))
        continue;
      tiling.splits = splits;
      for (const int chunks : {2, 4, 8, 16, 32}) {
        tiling.chunks = chunks;
        const double turns = turns_of(tiling);
        for (const int stages : {1, 2, 3, 4, 6}) {
          const bool is_pointless =
              product_.depth.is_constant() ? stages > turns || (stages == 1 && turns > 1) : stages == 1;
          tiling.stages = stages;
          if (!is_pointless && is_viable(tiling)) tactics_.push_back({MmaConfig(tiling), resources_of(tiling)});
        }
      }
    }
  }

  RowTeams teams_of(const MmaTiling& tiling) const {
    return Epilogue::row_teams(tiling.warp_rows() / ptx::kMmaRows,
                               {tiling.warps_along_rows, tiling.warps_along_columns});
  }

  int shared_bytes_of(const MmaTiling& tiling) const {
    return std::max(
        {tiling.ring_bytes(), teams_of(tiling).shared_bytes(context_.group().reductions), tiling.join_bytes()});
  }

  int registers_of(const MmaTiling& tiling) const {
    const int corners = product_.window ? static_cast<int>(product_.window->size.size()) * tiling.copied_rows() / 2 : 0;
    if (narrows_left(tiling)) {
      // No fragments are loaded ahead. A chunk that waits in registers needs its address too.
      const int left_chunks = tiling.copied_rows() * tiling.rows / tiling.stage_rows();
      return tiling.registers() + 3 * corners - 4 * tiling.row_tiles() - 2 * tiling.column_tiles() +
             NarrowingCopies::kRegistersPerChunk * left_chunks +
             (target_.has_async_copy() ? 0 : 6 * (tiling.copied_rows() - left_chunks));
    }
    if (computed_left_) {
      return tiling.registers() + (target_.has_async_copy() ? 0 : 4 * tiling.copied_rows()) +
             computed_left_->registers(left_tile(tiling));
    }
    // Without asynchronous copies, a whole stage passes through registers.
    return tiling.registers() + corners + (target_.has_async_copy() ? 0 : 4 * tiling.copied_rows());
  }

  // A depth that is loaded whole has no loop to keep addresses and fragments for, and one slice needs no second sums.
  int unused_registers(const MmaTiling& tiling) const {
    if (tiling.sums != Sums::Promoted || is_narrowed(tiling) || turns_of(tiling) > tiling.stages) return 0;
    const bool has_one_slice = turns_of(tiling) * tiling.steps() <= Summation::kSliceSteps;
    return 2 * tiling.copied_rows() + (has_one_slice ? tiling.accumulators() / 2 + 2 * tiling.row_tiles() : 0);
  }

  bool is_viable(const MmaTiling& tiling) const {
    // To notice terms that cancel, a block must see the whole depth.
    if (tiling.sums == Sums::Promoted && tiling.splits > 1) return false;
    if (is_narrowed(tiling) && tiling.warps_along_depth > 1) return false;
    if (is_narrowed(tiling) && (tiling.stages < 2 || tiling.steps() < 2 || tiling.accumulators() > 64)) return false;
    if (narrows_left(tiling) && tiling.stages > 2) return false;
    if (tiling.plain && (tiling.accumulators() > 64 || tiling.steps() > 2)) return false;
    if (!epilogue_.has_room_for(tiling.accumulators()) && !has_statistics_) return false;
    if (computed_left_ && !computed_left_->allows(left_tile(tiling))) return false;
    if (tiling.stages > 2 && !target_.has_async_copy()) return false;
    // Only weights gain from more stages, and only in a loop.
    if (computed_left_ && tiling.stages > (turns_of(tiling) > 3 && !tiling.plain ? 3 : 2)) return false;
    return tiling.steps() >= 1 && tiling.steps() <= 4 && tiling.copied_rows() <= 16 && registers_of(tiling) <= 244 &&
           shared_bytes_of(tiling) <= target_.shared_bytes_per_block;
  }

  Resources resources_of(const MmaTiling& tiling) const {
    constexpr double kSetUpInstructions = 50;
    constexpr double kRowInstructions = 6;
    constexpr double kWindowRowInstructions = 24;
    constexpr double kLeadOfComputed = 0.7;  // measured; its loads are used early in a turn
    Resources resources = footprint_;
    resources.blocks = tiles_of(tiling) * tiling.splits;
    resources.threads = tiling.warps() * ptx::kWarpSize;
    resources.registers = std::min(registers_of(tiling) - unused_registers(tiling) + epilogue_.registers(), 255);
    resources.shared_bytes = shared_bytes_of(tiling);
    resources.multiplier = tiling.plain ? Multiplier::Fma : multiplier_for(product_.tile_type(tiling.sums));
    resources.half_sum_share = tiling.sums == Sums::Wide ? 0 : 1;
    resources.turn = MmaLoop::work(tiling, product_, context_);
    if (computed_left_) resources.turn += computed_left_->beyond_copies(left_tile(tiling));
    resources.turns = turns_of(tiling);
    resources.turns_ahead = std::max(tiling.stages - 1, 1) * (computed_left_ ? kLeadOfComputed : 1);
    if (resources.turns <= tiling.stages && !narrows_left(tiling)) resources.turn.trips = 0;

    const double per_row = product_.window ? kWindowRowInstructions : kRowInstructions;
    // Of a split tile's blocks only the last has an epilogue, but the kernel waits for that one.
    resources.once =
        Work{.instructions = tiling.warps() * (kSetUpInstructions + per_row * tiling.copied_rows()), .trips = 1} +
        epilogue_.of_tile(tiling.rows, tiling.columns, tiling.accumulators(),
                          vector_run(tiling.warp_columns(), context_.group())) +
        Summation::work_to_finish(tiling.sums, tiling.row_tiles(), tiling.column_tiles()) * tiling.warps() +
        teams_of(tiling).work(context_.group().reductions, tiling.products, tiling.warps()) +
        work_to_sum(tiling.accumulators(), tiling.owners(), tiling.warps_along_depth, tiling.splits);
    if (computed_left_) resources.once += computed_left_->of_statistics(left_tile(tiling));
    TileOrder(product_, tiling.rows, tiling.columns, context_).count_reuse(product_, context_, resources);
    if (is_narrowed(tiling)) {
      resources.once += NarrowedSummation::work_to_finish(tiling.row_tiles(), tiling.column_tiles(), tiling.warps());
      count_narrowed_rows(context_, product_, tiling.prescales, resources);
    }
    return resources;
  }

  const StepContext& context_;
  const Target& target_;
  Product product_;
  EpilogueCost epilogue_;
  Resources footprint_;
  bool has_statistics_;
  std::optional<ComputingCost> computed_left_;
  std::vector<Tactic> tactics_;
};

}  // namespace

std::vector<Tactic> mma_matmul_tactics(const StepContext& context) {
  const std::vector<Product> products = Product::all_of(context);
  const bool is_alike =
      std::ranges::all_of(products, [&](const Product& each) { return each.right_codes == products[0].right_codes; });
  // The exact kernel for a depth that turns out short has no further parts.
  const bool is_fused = products.size() > 1 || !context.group().reductions.empty();
  if (!is_alike || products.size() > 2 || (is_fused && !products[0].depth.is_constant())) return {};
  return Offers(context).all();
}

TacticName describe(const MmaConfig& config) {
  return {format("mma tile={}x{} warps={}x{}x{} split={}{}{}{}{}{}", config.rows, config.columns,
                 config.warps_along_rows, config.warps_along_columns, config.warps_along_depth, config.splits,
                 config.products > 1 ? " paired" : "", config.whole_rows ? " statistics" : "",
                 config.quantizes  ? " quantizing"
                 : config.computes ? " prologue"
                                   : "",
                 word_for(config.sums), config.prescales ? " prescaled" : ""),
          format(" stages={} depth={}", config.stages, config.chunks * kChunkBytes)};
}

}  // namespace kiln
