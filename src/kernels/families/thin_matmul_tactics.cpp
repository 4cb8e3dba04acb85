// The tilings of thin products and of experts, what they cost, and which runs each takes.
#include <bit>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/families/thin_matmul.hpp"
#include "kernels/loops/copy_ring.hpp"
#include "kernels/loops/summation.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using namespace thin;

// With experts, of an even routing.
double busy_teams(const ThinTiling& tiling, const ThinShape& shape, double rows) {
  const auto experts = static_cast<double>(shape.experts);
  if (shape.routed && rows <= kMostLooseRows) return rows;
  return std::min(rows, experts * std::ceil(rows / experts / tiling.rows()));
}

ThinTiling with_slices(ThinTiling tiling, const ThinShape& shape, int slices) {
  const int64_t own_steps = ceil_div(shape.steps, slices * tiling.splits);
  tiling.slices = slices;
  tiling.ahead = static_cast<int>(ceil_div(own_steps, ceil_div(own_steps, 4 / tiling.line_tiles)));
  return tiling;
}

// For so many teams.
ThinTiling filling_the_gpu(ThinTiling tiling, const ThinShape& shape, double teams, const Target& target) {
  constexpr int kWantedWarps = 16;  // of each processor
  constexpr int kMostSlices = 16;
  const auto warps = [&] { return teams * static_cast<double>(tiling.line_blocks(shape)) * tiling.warps; };
  while (tiling.slices < kMostSlices && 2 * tiling.slices <= shape.steps &&
         warps() < kWantedWarps * target.machine.processors) {
    ThinTiling finer = tiling;
    finer.slices *= 2;
    finer.warps = std::max(finer.warps, finer.slices);
    if (finer.shared_bytes(shape) > target.shared_bytes_per_block) break;
    tiling = finer;
  }
  return with_slices(tiling, shape, tiling.slices);
}

// What a round takes to bring the rows to the registers of all warps.
Work work_of_rows(const ThinTiling& tiling, const ThinShape& shape, double rows, double row_tiles) {
  const double loads = tiling.warps * tiling.ahead * shape.runs * row_tiles;
  // The warps of a slice read the same part of the rows, so L2 serves that once.
  const int row_bytes = tiling.staging(shape).chunks() * kChunkBytes;
  if (tiling.stages == 0) {
    // A lane's chunks lie a piece apart.
    const double lines = kTileRows * std::ceil(static_cast<double>(shape.runs) / 2);
    return {.instructions = 3 * loads,
            .local_bytes = loads * lines * kLineBytes,
            .global_bytes = tiling.ahead * rows * row_bytes,
            .global_lines = tiling.ahead * rows * row_bytes / kLineBytes,
            .trips = tiling.ahead - 1.0};
  }
  return work_of_copies(row_tiles * kTileRows, row_bytes) * tiling.ahead +
         Work{.instructions = 3 * loads,
              .local_bytes = loads * ptx::kWarpSize * kChunkBytes,
              .barriers = static_cast<double>(tiling.ahead)};
}

Resources resources_of(const ThinTiling& tiling, const ThinShape& shape, const StepContext& context) {
  constexpr double kRunInstructions = 7;
  constexpr double kExpandedRunInstructions = 30;
  constexpr double kOutputInstructions = 100;
  const double rows = context.count(shape.rows);
  const double teams = busy_teams(tiling, shape, rows);
  const double row_tiles = std::bit_ceil(static_cast<unsigned>(std::ceil(rows / teams / kTileRows)));
  const Sums sums = tiling.sums_of(static_cast<int>(row_tiles));
  const double steps = tiling.ahead * tiling.line_tiles * tiling.warps;  // of a round
  const int piece_bytes = kChunkBytes + WeightReader::parameter_bytes(context.graph(), shape.products[0], shape.runs);
  const double weight_bytes = steps * kTileLines * kPiecesPerStep * piece_bytes;

  Resources resources = context.footprint();
  resources.weight_bytes *= std::min(teams / static_cast<double>(shape.experts), 1.0);
  resources.blocks = teams * static_cast<double>(tiling.line_blocks(shape)) * tiling.splits;
  resources.threads = tiling.warps * ptx::kWarpSize;
  const int wide_registers = 56 + 11 * tiling.line_tiles * tiling.ahead + tiling.accumulators() + 4 * tiling.row_tiles;
  resources.registers =
      std::min(wide_registers + Summation::registers(tiling.sums, tiling.line_tiles, tiling.row_tiles), 255);
  resources.shared_bytes = tiling.shared_bytes(shape);
  resources.launches = shape.routed && rows > kMostLooseRows ? 2 : 1;
  resources.multiplier = Multiplier::Half;
  resources.half_sum_share = sums == Sums::Promoted ? 1 : 0;
  resources.turns = tiling.rounds(shape);
  resources.turn =
      work_of_rows(tiling, shape, rows / teams, row_tiles) +
      Summation::work_of_steps(sums, 2 * tiling.ahead * shape.runs, tiling.line_tiles, static_cast<int>(row_tiles)) *
          tiling.warps +
      Work{.multiply_adds =
               steps * shape.runs * row_tiles * kTileLines * kTileRows * kPiecesPerStep * WeightReader::kRun,
           .instructions =
               steps * shape.runs * ((shape.runs > 1 ? kExpandedRunInstructions : kRunInstructions) + 2 * row_tiles),
           .local_bytes = weight_bytes,
           .global_bytes = weight_bytes,
           .global_lines = weight_bytes / (kPiecesPerStep * kChunkBytes),
           .trips = 1,
           .shuffles = static_cast<double>(tiling.ahead * shape.runs)};
  resources.once =
      work_to_sum(tiling.accumulators(), tiling.owners(), tiling.slices, tiling.splits) +
      Work{.instructions = kOutputInstructions * tiling.owners() * row_tiles, .trips = shape.routed ? 2.0 : 1.0};
  return resources;
}

// 1 where experts have rows enough to fill several tiles.
Dim has_full_teams(const ThinShape& shape) {
  return clamp(shape.rows - std::max<int64_t>(kMostLooseRows, 4 * shape.experts), 0, 1);
}

ThinTiling for_few_routed_rows(const ThinShape& shape, const StepContext& context) {
  const ThinTiling form{{1, 1, 1, 1}};
  const double rows = shape.rows.is_constant() ? context.count(shape.rows) : kMostLooseRows / 2.0;
  return filling_the_gpu(form, shape, busy_teams(form, shape, rows), context.target());
}

ThinTiling for_full_teams(const ThinShape& shape, const StepContext& context) {
  const Target& target = context.target();
  if (!target.has_async_copy()) return with_slices({{kMostRowTiles, 2, 1, 1}}, shape, 1);
  ThinTiling tiling{{.row_tiles = 2 * kMostRowTiles, .line_tiles = 2, .slices = 1, .stages = 2}};
  const bool is_half_empty = shape.rows.range().max <= shape.experts * tiling.rows() * 3 / 8;
  // Plain weights must be moved into the order of mma's operand, and the registers do not suffice for that.
  if (is_half_empty || shape.runs == 1 || tiling.shared_bytes(shape) > target.shared_bytes_per_block)
    tiling.row_tiles /= 2;
  return with_slices(tiling, shape, 1);
}

// The launches happen where `condition` is 1.
void generate_routed(const ThinShape& shape, const ThinTiling& tiling, const Dim& condition, StepContext& context) {
  const Dim groups = shape.is_grouped * condition;
  const auto grouping = groups == 0 ? std::nullopt : std::optional(group_rows(context, tiling.rows(), groups));
  generate_kernel(shape, tiling, grouping, resources_of(tiling, shape, context), condition, context);
}

// Whether the group is one or two large products of the same rows with weights, and no more than an epilogue.
bool is_plain_product(const StepContext& context) {
  const Group& group = context.group();
  const Graph& graph = context.graph();
  if (group.kind != Group::Kind::Tiles || group.left || group.columns || !group.reductions.empty() ||
      graph.nodes.size() > 2)
    return false;
  const auto bits = [&](const Node& node) { return weight_bits(graph, std::get<MatMul>(node.primitive)); };
  return std::ranges::all_of(graph.nodes, [&](const Node& node) {
    return has_large_weights(graph, node, context.target()) && bits(node) == bits(context.anchor());
  });
}

}  // namespace

std::vector<Tactic> routed_matmul_tactics(const StepContext& context) {
  const ThinShape shape(context);
  ThinTiling tiling = has_full_teams(shape) == 0 ? for_few_routed_rows(shape, context) : for_full_teams(shape, context);
  std::vector<Tactic> tactics;
  for (const Sums sums : sums_for(context, shape.type, shape.products[0].is_exact)) {
    tiling.sums = sums;
    // With more rows, the slices would spill.
    if (sums == Sums::Promoted) tiling.row_tiles = std::min(tiling.row_tiles, kMostRowTiles);
    if (sums == Sums::Wide || tiling.stages > 0)
      tactics.push_back({ThinConfig(tiling), resources_of(tiling, shape, context)});
  }
  return tactics;
}

std::vector<Tactic> thin_matmul_tactics(const StepContext& context) {
  const Range rows = context.group().extents[kRowAxis].range();
  if (rows.max < 1 || rows.max > kMostRowTiles * kTileRows || !is_plain_product(context)) return {};
  const ThinShape shape(context);
  const auto row_tiles = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(rows.max, kTileRows))));
  std::vector<Tactic> tactics;
  const auto add = [&](ThinTiling form) {
    form.is_paired = shape.products.size() > 1;
    for (int slices = 1; slices <= std::min(4, shape.steps / form.splits); slices *= 2) {
      const ThinTiling tiling = with_slices(form, shape, slices);
      const bool is_short_of_blocks = tiling.line_blocks(shape) * tiling.splits <= 2 * context.machine().processors;
      if ((tiling.splits == 1 || is_short_of_blocks) &&
          tiling.shared_bytes(shape) <= context.target().shared_bytes_per_block)
        tactics.push_back({ThinConfig(tiling), resources_of(tiling, shape, context)});
    }
  };
  for (const int line_tiles : {1, 2}) {
    add({{row_tiles, line_tiles}});
    // For plain weights, the lanes of a line read their chunks from L1 side by side.
    if (!context.target().has_async_copy() || shape.runs == 1) continue;
    for (const int warps : {4, 8}) {
      for (const int splits : {1, 2, 3, 4})
        add({{.row_tiles = row_tiles, .line_tiles = line_tiles, .warps = warps, .stages = 3, .splits = splits}});
    }
  }
  return tactics;
}

void add_thin_alternative(StepContext& context) {
  constexpr int kRowTiles = 2;
  // Plain weights of fewer elements are seldom a decoder's, and not worth a second kernel to compile.
  constexpr int64_t kFewestPlainWeights = int64_t{1} << 22;
  if (!is_plain_product(context)) return;
  const ThinShape shape(context);
  const bool is_small = shape.runs == 1 && shape.lines * shape.products[0].depth.constant() < kFewestPlainWeights;
  const Dim has_many_rows = clamp(shape.rows - kRowTiles * kTileRows, 0, 1);
  if (is_small || has_many_rows.is_constant()) return;
  context.launch_only_if(has_many_rows);
  const ThinTiling tiling = filling_the_gpu({{kRowTiles, 1, 1, 1}}, shape, 1, context.target());
  generate_kernel(shape, tiling, std::nullopt, resources_of(tiling, shape, context), 1 - has_many_rows, context);
}

TacticName describe(const ThinConfig& config) {
  return {format("thin rows={} lines={} slices={}{}{}{}", config.row_tiles * kTileRows, ThinTiling{config}.lines(),
                 config.slices, config.is_paired ? " paired" : "", word_for(config.sums),
                 config.stages > 0 ? format(" staged warps={} split={}", config.warps, config.splits) : "")};
}

void generate(const ThinConfig& config, const Resources& resources, StepContext& context) {
  const ThinShape shape(context);
  if (!shape.routed) return generate_kernel(shape, {config}, std::nullopt, resources, 1, context);
  // Where the rows are free, each kernel takes the runs that suit it.
  const Dim is_full = has_full_teams(shape);
  if (is_full != 1) generate_routed(shape, for_few_routed_rows(shape, context), 1 - is_full, context);
  if (is_full == 0) return;
  ThinShape grouped = shape;
  grouped.is_grouped = 1;
  generate_routed(grouped, {config}, is_full, context);
}

}  // namespace kiln
