#include <algorithm>
#include <numeric>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/expression_writer.hpp"
#include "kernels/tactic.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kLaneAxis = 2;

struct PointwiseTactic {
  int lanes;
  int threads;
  int vectors;  // of each thread; more than one only where blocks are whole
};

void generate(const Group& group, const PointwiseTactic& tactic, StepContext& context) {
  KernelWriter kernel(context);
  const Dim vector_count = floor_div(group.extents[0], tactic.lanes);
  const int per_block = tactic.threads * tactic.vectors;
  const Dim blocks = ceil_div(vector_count, per_block);
  const bool blocks_are_whole = tactic.vectors > 1;

  ptx::let_next_kernel_start();
  const ptx::Value block = ptx::convert(ptx::block_index(), kernel.index_type());
  const ptx::Value thread = ptx::convert(ptx::thread_index(), kernel.index_type());
  // Separate axes for block and thread show which operands a thread's vectors have in common.
  ExpressionWriter::Site site{{block, thread}};
  Dim vector = Dim::axis(0, blocks) * per_block + Dim::axis(1, tactic.threads);
  ptx::Value exists = true;
  if (!blocks_are_whole) {
    const ptx::Value number = block * per_block + thread;
    exists = number < kernel.size(vector_count);
    site.axes = {ptx::min(number, kernel.size(vector_count) - 1).assume_natural()};
    vector = Dim::axis(0, vector_count);
  }

  std::vector<Store> stores;
  for (int turn = 0; turn < tactic.vectors; ++turn) {
    const Dim element = (vector + turn * tactic.threads) * tactic.lanes + Dim::axis(kLaneAxis, tactic.lanes);
    for (const Store& store : group.stores) stores.push_back(at(store, Index{element}));
  }
  ExpressionWriter writer(kernel, kLaneAxis, tactic.lanes, accuracy_for(context.graph(), stores));
  for (const Store& store : stores) writer.preload(store.body, site, ExpressionWriter::Sources::Weights);
  ptx::wait_for_previous_kernel();
  for (const Store& store : stores) writer.preload(store.body, site, ExpressionWriter::Sources::All);
  for (const Store& store : stores) writer.store(store, site, exists);
  kernel.launch("pointwise", {{blocks, 1, 1}, tactic.threads});
}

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
    if (is_vector(offset_of(graph, first.value, first.position), kLaneAxis, lanes)) break;
  }
  return lanes;
}

}  // namespace

std::vector<Tactic> pointwise_tactics(const Group& group, const StepContext& context) {
  const int lanes = widest_lanes(group, context.graph());
  const int64_t vectors = context.typical(group.extents[0]) / lanes;
  const int64_t resident_threads =
      int64_t{context.target().processors} * context.target().warps_per_processor * ptx::kWarpSize;
  const bool is_large = vectors >= 4 * resident_threads;

  std::vector<Tactic> tactics;
  const auto offer = [&](const PointwiseTactic& tactic, double cycles) {
    const std::string name = format("lanes={} threads={} vectors={}", tactic.lanes, tactic.threads, tactic.vectors);
    tactics.push_back({name, cycles, [&group, tactic](StepContext& step) { generate(group, tactic, step); }, name});
  };
  offer({lanes, is_large ? 256 : 128, 1}, 2);
  for (const int per_thread : {4, 2}) {
    if (vectors >= resident_threads && group.extents[0].is_multiple_of(int64_t{256} * lanes * per_thread)) {
      offer({lanes, 256, per_thread}, vectors >= 2 * resident_threads ? 1 : 3);
    }
  }
  return tactics;
}

}  // namespace kiln
