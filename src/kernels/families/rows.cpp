// A Rows group: the row loop, and a sink that stores.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/loops/row_loop.hpp"
#include "kernels/loops/stencil.hpp"
#include "kernels/sinks/channel_partials.hpp"
#include "ptx/threads.hpp"
#include "target/estimate.hpp"

namespace kiln {
namespace {

using Sources = ExpressionWriter::Sources;

constexpr int kMostPreloadedElements = 72;
constexpr int kMostUnrolledElements = 200;

RowTiling tiling_of(const Group& group, const RowConfig& config) {
  return {group.extents, group.rows_are_contiguous, config};
}

void preload(RowLoop& loop, const Group& group, const RowTiling& tiling, Sources sources) {
  std::vector<Expr> of_places;
  for (const Store& store : group.stores) {
    if (store.once_per_row) loop.writer().preload(store.body.at(tiling.axes(0)), loop.row_site(), sources);
    if (!store.once_per_row) of_places.push_back(store.body);
  }
  loop.preload(of_places, sources, kMostPreloadedElements);
}

void store(RowLoop& loop, const Group& group, const RowTiling& tiling) {
  if (!std::ranges::all_of(group.stores, &Store::once_per_row)) {
    loop.for_each_place([&](ExpressionWriter& writer, const std::vector<RowLoop::Place>& places) {
      for (const bool is_loading : {true, false}) {
        for (const RowLoop::Place& place : places) {
          for (const Store& store : group.stores) {
            if (store.once_per_row) continue;
            if (is_loading) writer.preload(store.body.at(place.axes), place.site, Sources::All);
            if (!is_loading) writer.store(at(store, place.axes), place.site, loop.row_exists() & place.exists);
          }
        }
      }
    });
  }
  for (const Store& store : group.stores) {
    if (store.once_per_row)
      loop.writer().store(at(store, tiling.axes(0)), loop.row_site(), loop.row_exists() & loop.leads_row());
  }
}

// Of a warp. A RowCost counts each place by itself, and so misses what they share.
Work stencil_work(const StepContext& context, const Group& strips, int lanes) {
  const RowTiling tiling = tiling_of(strips, {lanes, 1, 1});
  std::vector<Expr> terms;
  for (int64_t tap = 0; tap < tiling.length.constant(); ++tap) {
    for (const Reduction& reduction : strips.reductions) terms.push_back(reduction.body.at(tiling.axes(tap)));
  }
  std::vector<Store> stores;
  for (const Store& store : strips.stores) stores.push_back(at(store, tiling.axes(0)));
  const ExpressionCost cost(context, tiling.extents(), {0, 1}, terms, stores);
  // A warp's threads are neighbours in a row of strips.
  Work work = cost.of_warp(1, 1);
  // Taps that lie wholly in the padding load nothing.
  const auto loading = std::ranges::find_if(terms, [](const Expr& term) { return !loads_in(term).empty(); });
  const int element_bytes = loading == terms.end() ? 0 : size_of(loads_in(*loading)[0].storage_type());
  const int warp_bytes = ptx::kWarpSize * lanes * element_bytes;
  work.local_bytes *= std::max(warp_bytes / kLineBytes, 1);
  // Addresses differ by constants. A sum's addition joins its product, and a guard the load.
  work.instructions -= cost.address_instructions();
  return work;
}

// The most lanes with which some input is read in vectors.
int widest_lanes(const Group& group, const Graph& graph) {
  const Dim& along = group.extents[group.rows_are_contiguous ? 1 : 0];
  for (int lanes = static_cast<int>(std::gcd<int64_t>(8, along.divisor())); lanes > 1; lanes /= 2) {
    const RowTiling tiling = tiling_of(group, {lanes, 1, 1});
    for (const Expr& load : loads_in(group.reductions[0].body.at(tiling.axes(Dim::axis(1, tiling.length))))) {
      if (lanes * bits_of(load.storage_type()) <= 8 * kChunkBytes &&
          is_vector(offset_of(graph, load), RowTiling::kLaneAxis, lanes))
        return lanes;
    }
  }
  return 1;
}

Resources resources_of(const RowTiling& tiling, const RowCost& cost, const StepContext& context, Resources resources) {
  const RowConfig& config = tiling.config;
  const double turns = std::ceil(context.count(tiling.length) / config.threads_per_row);
  const double held = (tiling.is_unrolled ? std::min(turns, 16.0) : RowTiling::kLoadsInFlight) * config.lanes;
  const bool keeps_elements = context.group().reductions.size() > 1 || !tiling.is_unrolled;
  resources.blocks = std::ceil(context.count(tiling.rows) / tiling.rows_per_block());
  resources.threads = config.threads;
  resources.registers =
      std::min(24 + static_cast<int>(held * (keeps_elements ? 1.75 : 0.5)) + tiling.teams().width, 168);
  resources.shared_bytes = tiling.teams().shared_bytes(context.group().reductions);
  resources.once = cost.of(tiling);
  resources.once.global_bytes = (resources.activation_bytes + resources.weight_bytes) / resources.blocks;
  const int adjacent = tiling.along_row ? config.threads_per_row : tiling.rows_per_block();
  const double run_bytes = std::min<double>(kLineBytes, 2.0 * adjacent * config.lanes);
  // Measured: going down columns by single sectors takes twice as long as their number suggests.
  const bool is_scattered = !tiling.along_row && run_bytes < kLineBytes / 2.0;
  resources.once.global_lines = resources.once.global_bytes / run_bytes * (is_scattered ? 2 : 1);
  return resources;
}

// How often L2 serves each line of the input again, to the blocks above and below.
double rereads_of(const Group& group, const Strip& strip) {
  if (strip.lag == 0) return 0;
  return (static_cast<double>(group.extents[1].constant()) / strip.lag - 1) / (strip.lines * strip.height);
}

void add_stencils(const StepContext& context, int widest, const Resources& footprint, std::vector<Tactic>& tactics) {
  const Group& group = context.group();
  double stored_bytes = 0;
  for (const Store& store : group.stores)
    stored_bytes += context.count(bytes_for(context.graph()[store.value].type, group.extents[0]));
  Group strips = group;
  Work of_warp;
  std::array<int64_t, 4> counted{};
  for (const RowConfig& config : stencil_configs(group, widest)) {
    // How the strips are numbered does not change a warp's work, which takes long to count.
    const std::array<int64_t, 4> shape{config.lanes, config.strip.rows, config.strip.spacing, config.strip.lines};
    if (std::exchange(counted, shape) != shape) {
      strips = in_strips(group, config.strip);
      of_warp = stencil_work(context, strips, config.lanes);
    }
    const RowTiling tiling = tiling_of(strips, config);
    const RowCost cost(context, tiling, strips.reductions, {}, strips.stores);
    Resources resources = resources_of(tiling, cost, context, footprint);
    resources.registers = std::min(40 + 3 * config.lanes * static_cast<int>(strips.reductions.size()), 168);
    resources.once.instructions = of_warp.instructions * resources.warps();
    resources.once.local_bytes = of_warp.local_bytes * resources.warps();
    const double reread_bytes =
        std::max(footprint.activation_bytes - stored_bytes, 0.0) * rereads_of(group, config.strip) / resources.blocks;
    resources.once += {.global_bytes = reread_bytes, .global_lines = reread_bytes / kLineBytes};
    tactics.push_back({config, resources});
  }
}

}  // namespace

std::vector<Tactic> row_tactics(const StepContext& context) {
  const Group& group = context.group();
  const Resources footprint = context.footprint();
  const int widest = widest_lanes(group, context.graph());
  std::vector<Tactic> tactics;
  for (int lanes = widest; lanes >= std::min(widest, group.rows_are_contiguous ? 4 : 2); lanes /= 2) {
    const RowTiling any = tiling_of(group, {lanes, 1, 1});
    const RowCost cost(context, any, group.reductions, {}, group.stores);
    const int64_t length = std::max<int64_t>(context.typical(any.length), 1);
    for (int per_row = 1; per_row <= (group.rows_are_contiguous ? 1024 : 256) && per_row < 2 * length; per_row *= 2) {
      // A length that is only a guess must not leave a long row to one thread.
      if (!group.extents[1].is_constant() && group.rows_are_contiguous && per_row < std::min<int64_t>(length, 8))
        continue;
      const RowConfig config{lanes, per_row, std::max(per_row, group.rows_are_contiguous || per_row <= 4 ? 128 : 256)};
      const RowTiling tiling = tiling_of(group, config);
      // The app waits while a generic plan compiles.
      if (!context.specialized() && tiling.is_unrolled && length / per_row * lanes > kMostUnrolledElements) continue;
      const Resources resources = resources_of(tiling, cost, context, footprint);
      if (resources.shared_bytes <= context.target().shared_bytes_per_block / 2) tactics.push_back({config, resources});
    }
  }
  if (context.specialized()) add_stencils(context, widest, footprint, tactics);
  if (!group.columns) return tactics;
  for (Tactic& tactic : tactics) count_channel_partials(group, std::get<RowConfig>(tactic.config), tactic.resources);
  std::erase_if(tactics, [&](const Tactic& each) {
    return !suits_channel_partials(group, std::get<RowConfig>(each.config)) ||
           each.resources.shared_bytes > context.target().shared_bytes_per_block;
  });
  return tactics;
}

TacticName describe(const RowConfig& config) {
  if (const Strip& strip = config.strip; strip.rows > 1) {
    return {format("stencil lanes={} strip={} spacing={}{}{}", config.lanes, strip.rows, strip.spacing,
                   strip.lines > 1 ? format(" lines={}", strip.lines) : "",
                   strip.channels > 0 ? format(" patches height={} channels={}", strip.height, strip.channels) : "")};
  }
  return {format("lanes={} threads_per_row={}", config.lanes, config.threads_per_row)};
}

void generate(const RowConfig& config, const Resources& resources, StepContext& context) {
  const Group group = in_strips(context.group(), config.strip);
  const RowTiling tiling = tiling_of(group, config);
  Frame frame(context, resources);
  RowLoop loop(frame, tiling, group.reductions, accuracy_for(context.graph(), context.group()), ptx::block_index());
  preload(loop, group, tiling, Sources::Weights);
  Frame::wait_for_previous_kernel();
  preload(loop, group, tiling, Sources::All);
  loop.reduce();
  store(loop, group, tiling);
  if (group.columns) write_channel_partials(frame, group, tiling, loop);
  // Left to itself, the assembler would load a stencil's whole window first.
  const int blocks = config.strip.rows == 1 ? 1 : occupancy(config.threads, resources.registers, 0, context.machine());
  const int64_t per_block = int64_t{tiling.rows_per_block()} * (tiling.along_row ? 1 : config.lanes);
  const int64_t strips = std::lcm(per_block, config.strip.period());
  context.note_slabs(strips / per_block, strips * config.strip.members());
  frame.finish(tiling.along_row ? "reduce_rows" : "reduce_columns",
               {ceil_div(tiling.rows, tiling.rows_per_block()), 1, 1}, {std::min(blocks, 4)});
}

}  // namespace kiln
