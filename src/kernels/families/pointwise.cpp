#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/expressions/expression_cost.hpp"
#include "kernels/expressions/expression_writer.hpp"
#include "kernels/families/families.hpp"
#include "kernels/frame/frame.hpp"
#include "kernels/loops/shared_coordinates.hpp"
#include "kernels/loops/transposition.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kLaneAxis = 2;
constexpr double kSetUpInstructions = 14;
constexpr int kTapsInFlight = 4;  // for each element that is resampled

// As many lanes as make the narrowest access 16 bytes wide and keep a store in one piece.
int widest_lanes(const Group& group, const Graph& graph) {
  int narrowest = 64;
  for (const Store& store : group.stores) {
    narrowest = std::min(narrowest, bits_of(graph[store.value].type));
    for (const Expr& load : loads_in(store.body)) narrowest = std::min(narrowest, bits_of(load.storage_type()));
  }
  int lanes = static_cast<int>(std::gcd<int64_t>(std::min(8 * kChunkBytes / narrowest, 8), group.extents[0].divisor()));
  for (; lanes > 1; lanes /= 2) {
    const Dim element = Dim::axis(0, floor_div(group.extents[0], lanes)) * lanes + Dim::axis(kLaneAxis, lanes);
    const Store first = at(group.stores[0], Index{element});
    if (graph[first.value].extreme || is_vector(offset_of(graph, first.value, first.position), kLaneAxis, lanes)) break;
  }
  return lanes;
}

Work work_of_vector(const StepContext& context, int lanes) {
  const Shape extents{floor_div(context.group().extents[0], lanes), 1, lanes};
  const Index axes = axes_of(extents);
  std::vector<Store> stores;
  for (const Store& store : context.group().stores)
    stores.push_back(at(store, Index{axes[0] * lanes + axes[kLaneAxis]}));
  return ExpressionCost(context, extents, {0, 1}, {}, stores).of_warp(ptx::kWarpSize, 1);
}

void add_transpositions(const StepContext& context, std::vector<Tactic>& tactics) {
  constexpr int kThreads = 128;
  int lanes = 0;
  for (const int longest : {8, 4, 2}) {
    const std::optional<Transposition> tiles = Transposition::of(context, longest);
    if (!tiles || tiles->lanes() == lanes) continue;
    lanes = tiles->lanes();
    const Shape extents{floor_div(context.group().extents[0], lanes), 1, lanes};
    const std::vector<Store> stores = tiles->stores(Dim::axis(0, extents[0]), Dim::axis(kLaneAxis, lanes));
    const ExpressionCost cost(context, extents, {0, 1}, {}, stores);
    Resources resources = context.footprint();
    resources.blocks = std::ceil(context.count(extents[0]) / kThreads);
    resources.threads = kThreads;
    resources.registers = 24 + lanes / 2 + static_cast<int>(cost.own_bytes() / 8);
    const double bytes = (resources.activation_bytes + resources.weight_bytes) / resources.blocks;
    resources.once = (cost.of_warp(1, 1) + Work{.instructions = kSetUpInstructions}) * resources.warps();
    resources.once.global_bytes = bytes;
    resources.once.global_lines = bytes / tiles->bytes_per_line();
    resources.once.local_bytes = std::max(resources.once.local_bytes, resources.once.global_lines * kLineBytes);
    resources.once.trips = 1;
    if (resources.registers <= 168) tactics.push_back({PointwiseConfig{lanes, kThreads, 1, longest}, resources});
  }
}

Work work_of_thread(const StepContext& context, const SharedCoordinates& shared, int lanes) {
  const Shape extents{floor_div(context.group().extents[0], lanes * shared.vectors()), 1, lanes};
  const std::vector<Store> stores = shared.stores(Dim::axis(0, extents[0]), Dim::axis(kLaneAxis, lanes), lanes, 1);
  return ExpressionCost(context, extents, {0, 1}, {}, stores).of_warp(ptx::kWarpSize, 1);
}

}  // namespace

std::vector<Tactic> pointwise_tactics(const StepContext& context) {
  const Group& group = context.group();
  const int lanes = widest_lanes(group, context.graph());
  const double vectors = std::ceil(context.count(group.extents[0]) / lanes);
  const double resident_threads = context.machine().processors * context.machine().warps * ptx::kWarpSize;
  const Work vector = work_of_vector(context, lanes);
  const Resources footprint = context.footprint();
  std::vector<Tactic> tactics;
  const auto add = [&](const PointwiseConfig& config, const Work& of_thread) {
    Resources resources = footprint;
    resources.blocks = std::ceil(context.count(group.extents[0]) / (config.lanes * config.threads * config.vectors));
    resources.threads = config.threads;
    resources.registers = 20 + config.vectors * config.lanes;
    resources.once = (of_thread + Work{.instructions = kSetUpInstructions}) * resources.warps();
    resources.once.global_bytes = (resources.activation_bytes + resources.weight_bytes) / resources.blocks;
    resources.once.global_lines = resources.once.global_bytes / kLineBytes;
    resources.once.trips = 1;
    tactics.push_back({config, resources});
  };
  add({lanes, vectors >= 4 * resident_threads ? 256 : 128, 1}, vector);
  if (const std::optional<SharedCoordinates> shared = SharedCoordinates::of(context, lanes)) {
    for (int fewer = lanes; fewer >= 1; fewer /= 2) {
      if (!shared->allows(fewer)) continue;
      const Work of_thread = work_of_thread(context, *shared, fewer);
      const int lines = shared->most_lines(fewer);
      add({fewer, lines > 1 ? 256 : 128, shared->vectors(), 0, lines}, of_thread);
      tactics.back().resources.registers += kTapsInFlight * fewer * shared->vectors();
    }
    return tactics;
  }
  // The app waits while a generic plan compiles.
  for (const int per_thread : {4, 2}) {
    if (context.specialized() && vectors >= resident_threads &&
        group.extents[0].is_multiple_of(int64_t{256} * lanes * per_thread))
      add({lanes, 256, per_thread}, vector * per_thread);
  }
  add_transpositions(context, tactics);
  return tactics;
}

TacticName describe(const PointwiseConfig& config) {
  if (config.transposed > 0) return {format("transposing lanes={} threads={}", config.lanes, config.threads)};
  return {format("lanes={} threads={} vectors={}{}", config.lanes, config.threads, config.vectors,
                 config.lines > 1 ? format(" lines={}", config.lines) : "")};
}

void generate(const PointwiseConfig& config, const Resources& resources, StepContext& context) {
  const Group& group = context.group();
  Frame frame(context, resources);
  const std::optional<SharedCoordinates> shared =
      config.vectors > 1 ? SharedCoordinates::of(context, widest_lanes(group, context.graph())) : std::nullopt;
  const int turns = shared ? 1 : config.vectors;
  const Dim vector_count = floor_div(group.extents[0], config.lanes * config.vectors / turns);
  const int per_block = config.threads * turns;
  const Dim blocks = ceil_div(vector_count, per_block);
  const bool blocks_are_whole = turns > 1;

  const ptx::Value block = ptx::convert(ptx::block_index(), frame.index_type());
  const ptx::Value thread = ptx::convert(ptx::thread_index(), frame.index_type());
  // Separate axes for block and thread show which operands a thread's vectors have in common.
  ExpressionWriter::Site site{{block, thread}};
  Dim vector = Dim::axis(0, blocks) * per_block + Dim::axis(1, config.threads);
  ptx::Value exists = true;
  if (!blocks_are_whole) {
    const ptx::Value number = block * per_block + thread;
    exists = number < frame.size(vector_count);
    site.axes = {ptx::min(number, frame.size(vector_count) - 1).assume_natural()};
    vector = Dim::axis(0, vector_count);
  }

  const Dim lane = Dim::axis(kLaneAxis, config.lanes);
  std::vector<Store> stores;
  if (shared) {
    stores = shared->stores(vector, lane, config.lanes, config.lines);
  } else if (config.transposed > 0) {
    stores = Transposition::of(context, config.transposed)->stores(vector, lane);
  } else {
    for (int turn = 0; turn < turns; ++turn) {
      const Dim element = (vector + turn * config.threads) * config.lanes + lane;
      for (const Store& store : group.stores) stores.push_back(at(store, Index{element}));
    }
  }
  ExpressionWriter writer(frame, kLaneAxis, config.lanes, accuracy_for(context.graph(), stores));
  for (const Store& store : stores) writer.preload(store.body, site, ExpressionWriter::Sources::Weights);
  Frame::wait_for_previous_kernel();
  for (const Store& store : stores) writer.preload(store.body, site, ExpressionWriter::Sources::All);
  for (const Store& store : stores) writer.store(store, site, exists);
  if (!shared && config.transposed == 0) context.note_slabs(1, per_block * config.lanes);
  frame.finish("pointwise", {blocks, 1, 1});
}

}  // namespace kiln
