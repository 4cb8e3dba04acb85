// A convolution by patches, on mma.sync: the patch loop and the epilogue.
#include <algorithm>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "kernels/loops/narrowed_summation.hpp"
#include "kernels/loops/patch_loop.hpp"
#include "kernels/sources/computed_pixels.hpp"
#include "kernels/sources/patches.hpp"
#include "ptx/threads.hpp"
#include "target/estimate.hpp"

namespace kiln {
namespace {

constexpr int kWidth = PatchTiling::kWidth;

Resources resources_of(const PatchTiling& tiling, const Product& product, const EpilogueCost& epilogue,
                       const StepContext& context, Resources resources) {
  constexpr double kSetUpInstructions = 80;
  constexpr double kLoopInstructions = 40;
  // To find a chunk of the patch.
  const double pixel_instructions = tiling.is_narrowed || tiling.computes_input ? 18 : 5;
  const double steps = static_cast<double>(tiling.warps()) * tiling.chunks / ptx::kChunksPerStep;
  const DType type = product.tile_type(tiling.sums);
  const auto copies = [&](int rows) { return work_of_copies(rows, tiling.pixel_bytes()); };
  const int pixels = tiling.given_chunks > 0 ? 0 : tiling.pixels();  // to copy
  const Work patch = (tiling.is_narrowed ? narrowed(copies(pixels)) : copies(pixels)) +
                     Work{.instructions = pixel_instructions * pixels * tiling.pixel_threads() / ptx::kWarpSize};
  const int turns = tiling.turns();
  resources.blocks = context.count(kiln::product(tiling.grid(product)));
  resources.threads = tiling.warps() * ptx::kWarpSize;
  resources.registers = tiling.registers();
  resources.shared_bytes = tiling.shared_bytes();
  resources.multiplier = multiplier_for(type);
  resources.half_sum_share = tiling.sums == Sums::Wide ? 0 : 1;
  resources.turns = turns;
  resources.turn =
      copies(tiling.taps_down * tiling.filters()) + patch * ((tiling.slices - 1.0) / turns) +
      work_of_steps(steps * (tiling.is_winograd ? 2 : tiling.taps_down), tiling.lines,
                    tiling.columns / ptx::kMmaColumns, type, context.target()) +
      work_of_fragments(steps * (tiling.loaded_lines() * kWidth + tiling.taps_down * tiling.columns), type) +
      (tiling.is_winograd ? WinogradSlice::work(tiling.steps(), tiling.lines, tiling.column_tiles())
                          : Summation::work_of_steps(tiling.sums, tiling.steps() * tiling.taps_down, tiling.lines,
                                                     tiling.column_tiles())) *
          tiling.warps() +
      // No fragments are loaded ahead across the barrier.
      Work{.instructions = kLoopInstructions * tiling.warps(), .trips = 1, .barriers = 1, .shuffles = 2};
  resources.once = patch +
                   epilogue.of_tile(tiling.height() * tiling.width(), tiling.filters(), tiling.accumulators(),
                                    vector_run(tiling.columns, context.group())) +
                   Summation::work_to_finish(tiling.sums, tiling.lines, tiling.column_tiles()) * tiling.warps() +
                   Work{.instructions = kSetUpInstructions * tiling.warps(),
                        .trips = tiling.patches == 1 && pixels > 0 ? tiling.slices : 1.0};
  // All warps do this at once, so it does not overlap with the block's products.
  if (context.group().left)
    resources.once += ComputedPixels::work_of_chunks(context, product, pixels * tiling.chunks) * tiling.slices;
  resources.reused_bytes = resources.weight_bytes;
  resources.passes = resources.blocks;
  if (tiling.is_narrowed) {
    resources.once += NarrowedSummation::work_to_finish(tiling.lines, tiling.column_tiles(), tiling.warps());
    count_narrowed_rows(context, product, false, resources);
  }
  return resources;
}

}  // namespace

std::vector<Tactic> mma_patch_tactics(const StepContext& context) {
  constexpr PatchConfig kTilings[] = {{4, 4, 64, 1}, {4, 2, 64, 2}, {4, 4, 64, 2}, {2, 4, 64, 1},
                                      {4, 2, 32, 2}, {4, 4, 32, 1}, {4, 4, 16, 1}, {4, 4, 8, 1},
                                      {4, 4, 48, 1}, {2, 4, 48, 1}, {4, 4, 24, 2}};
  const int most_unrolled_steps = context.specialized() ? 28 : 12;  // the app waits while a generic plan compiles
  const Target& target = context.target();
  const Product product = in_a_plane(Product(context));
  if (!suits_patches(product) || product.right_codes || !target.has_async_copy() ||
      !product.runs_on_tensor_cores(context) || context.index_type() != ptx::Type::I32) {
    return {};
  }
  const Resources footprint = context.footprint();
  const EpilogueCost epilogue(context);
  // Its error is in proportion to a column's pixels times its weights, not to the terms, and so beyond auto's bound.
  const bool suits_winograd = context.precision() != Precision::Auto && !is_strip(*product.window) &&
                              product.window->size[0] == 3 && product.window->conv.dilations[0] == 1;
  std::vector<Tactic> tactics;
  const auto add = [&](PatchConfig config, Sums sums) {
    config.sums = sums;
    config.computes_input = context.group().left.has_value();
    if (!context.group().producer.empty()) config.given_chunks = context.group().patch->pitch * 2 / kChunkBytes;
    const int64_t channel_bytes = product.window->channels.constant() * size_of(product.tile_type(sums));
    const bool only_copies = !config.computes_input && config.given_chunks == 0 && !product.quantized;
    // Pixels of 48 channels would otherwise have one step a turn.
    const bool suits_six = channel_bytes % 64 != 0 && only_copies && !is_strip(*product.window);
    const bool may_pad = only_copies && !narrows(product.type, sums) && channel_bytes % kChunkBytes == 0;
    const int64_t padded_bytes = may_pad ? round_up(channel_bytes, ptx::kChunksPerStep * kChunkBytes) : channel_bytes;
    for (const int chunks : {2, 4, 6, 8}) {
      if (chunks == 6 && !suits_six) continue;
      for (const int patches : {1, 2}) {
        config.chunks = chunks;
        config.patches = patches;
        const PatchTiling tiling(config, product);
        const bool has_room = tiling.is_narrowed ? patches == std::min(tiling.slices, 2)
                                                 : patches <= (config.given_chunks > 0 ? 1 : tiling.slices);
        if (padded_bytes % tiling.pixel_bytes() == 0 && has_room &&
            tiling.steps() * tiling.taps_down <= most_unrolled_steps && tiling.registers() <= 248 &&
            tiling.shared_bytes() <= target.shared_bytes_per_block) {
          tactics.push_back({config, resources_of(tiling, product, epilogue, context, footprint)});
        }
      }
    }
  };
  // A warp has the pixels of one phase, and needs some to notice terms that cancel.
  const bool has_short_phases =
      is_strip(*product.window) && context.count(product.window->pixels[1]) <
                                       static_cast<double>(Summation::kLeastLines * product.window->conv.dilations[0]);
  for (const Sums sums : product.ways_to_sum(context)) {
    if (sums == Sums::Promoted && has_short_phases) continue;
    std::vector<PatchConfig> configs(std::begin(kTilings), std::end(kTilings));
    if (product.columns == 24) configs.push_back({4, 4, 24, 1});
    // Promoted sums leave a warp registers for half as many filters.
    if (sums == Sums::Promoted) configs.insert(configs.end(), {{4, 4, 32, 2}, {4, 2, 24, 2}});
    for (PatchConfig config : configs) {
      add(config, sums);
      config.is_winograd = true;
      if (sums == Sums::Promoted && suits_winograd) add(config, sums);
    }
  }
  return tactics;
}

TacticName describe(const PatchConfig& config) {
  return {format("lines patch={}x{} filters={} warps={}x{}{}{}{}", config.lines * config.warps_down, kWidth,
                 config.columns * config.warps_across, config.warps_down, config.warps_across, word_for(config.sums),
                 config.is_winograd ? " winograd" : "", config.computes_input ? " prologue" : ""),
          format(" depth={} patches={}", config.chunks * kChunkBytes, config.patches)};
}

void generate(const PatchConfig& config, const Resources& resources, StepContext& context) {
  Product product = in_a_plane(Product(context));
  const PatchTiling tiling(config, product);
  if (tiling.is_narrowed) product = with_narrowed_rows(context, {product}, false)[0];
  const Shape& pixels = product.window->pixels;
  const bool may_lag = pixels[0] == 1 && !tiling.is_strip && !context.group().columns;
  const bool lags = may_lag && context.runs_in_bands();
  Shape grid = tiling.grid(product);
  if (lags) grid[1] += 1;
  const int run = vector_run(tiling.columns, context.group());
  const int height = tiling.height() * tiling.phases;  // of a row of the grid

  Frame frame(context, resources);
  const ptx::Value lag = lags ? frame.open_parameter() : 0;
  const ptx::Values tile = frame.unflatten(ptx::block_index(), grid);
  const PatchLoop::Place place{tile[0],
                               tiling.is_strip ? tile[1] * height + tile[2] : tile[1] * height - lag,
                               tiling.is_strip ? ptx::Value(0) : tile[2] * tiling.width(),
                               tile[3] * tiling.filters(),
                               ptx::warp_index() / tiling.warps_across * tiling.lines,
                               ptx::warp_index() % tiling.warps_across * tiling.columns};
  const ptx::Accumulators sums(tiling.lines, tiling.column_tiles(), ptx::sum_type(product.type));
  const Epilogue::RowFinder locate_pixel = [&](int own_row) {
    const ptx::Value pixel = ptx::Accumulators::row_of(own_row % 2);
    const ptx::Value y = place.top + (tiling.is_strip ? place.warp_line * kWidth + pixel * tiling.lines + own_row / 2
                                                      : place.warp_line + own_row / 2) *
                                         tiling.phases;
    const ptx::Value held = lags ? ptx::min(ptx::max(y, 0), frame.size(pixels[1]) - 1) : y;
    const Epilogue::Row row =
        row_of_pixel(frame, *product.window, place.image, held, tiling.is_strip ? ptx::Value(0) : place.left + pixel,
                     lags ? 1 : height, tiling.width());
    return Epilogue::Row{row.number, lags ? row.exists & (held == y) : row.exists};
  };
  Epilogue epilogue(frame, {1, tiling.filters(), sums.row_tiles(), sums.column_tiles(), run}, 0, locate_pixel,
                    place.first_filter + place.warp_column);
  PatchLoop::convolve(frame, product, tiling, place, run, sums, [&] { epilogue.preload_first(); });
  epilogue.write(
      sums, slot_in_patch(frame, grid, ptx::block_index(), ptx::warp_index() / tiling.warps_across, tiling.warps_down));
  const int blocks = occupancy(tiling.threads(), tiling.registers(), tiling.shared_bytes(), context.machine());
  context.note_slabs(grid[2] * grid[3], height * pixels[2], pixels[1] * pixels[2], may_lag ? tiling.height() : 0);
  frame.finish("conv", {kiln::product(grid), 1, 1}, {std::clamp(blocks, 1, 4)});
}

}  // namespace kiln
