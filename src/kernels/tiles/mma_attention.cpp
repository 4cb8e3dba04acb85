#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/tiles/epilogue.hpp"
#include "kernels/tiles/families.hpp"
#include "kernels/tiles/online_softmax.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Value;

struct AttentionTactic {
  int row_tiles;  // of a warp
  int warps_along_rows;
  int warps_along_keys;
  int warp_keys;
  int stages;

  int rows() const { return row_tiles * ptx::kMmaRows * warps_along_rows; }
  int keys() const { return warp_keys * warps_along_keys; }
  int warps() const { return warps_along_rows * warps_along_keys; }
};

// The queries, then for each stage its keys and its values.
struct AttentionTiles {
  AttentionTiles(const Attention& attention, const Dim& channels, const AttentionTactic& tactic)
      : query(tactic.rows(), padded_chunks(attention.head_size, attention.operand_type)),
        key(tactic.keys(), query.chunks_per_row()),
        value(tactic.keys(), padded_chunks(channels, attention.operand_type)),
        output_tiles(static_cast<int>(ceil_div(channels.constant(), ptx::kMmaColumns))),
        bytes(std::max(query.bytes() + tactic.stages * stage_bytes(),
                       OnlineSoftmax::bytes_to_join(tactic.row_tiles, output_tiles, tactic.warps_along_rows,
                                                    tactic.warps_along_keys))) {}

  static int padded_chunks(const Dim& size, DType type) {
    return static_cast<int>(round_up(size.constant() * size_of(type) / kChunkBytes, ptx::kChunksPerStep));
  }
  int stage_bytes() const { return key.bytes() + value.bytes(); }

  ptx::SharedTile query;
  ptx::SharedTile key;
  ptx::SharedTile value;
  int output_tiles;
  int bytes;
};

int estimate_registers(const AttentionTactic& tactic, const AttentionTiles& tiles, bool holds_queries) {
  return tactic.row_tiles * (4 * tiles.output_tiles + tactic.warp_keys / 2 +
                             (holds_queries ? 2 * tiles.query.chunks_per_row() : 8) + 8) +
         52;
}

class MmaAttention {
 public:
  MmaAttention(const Group& group, const AttentionTactic& tactic, StepContext& context)
      : group_(group),
        attention_(std::get<Attention>(context.graph().nodes[group.anchor].primitive)),
        tactic_(tactic),
        type_(attention_.operand_type),
        kernel_(context),
        tiles_(attention_, group.extents[kColumnAxis], tactic) {}

  void generate() {
    ptx::let_next_kernel_start();
    const Shape grid{group_.extents[kBatchAxis], ceil_div(group_.extents[kRowAxis], tactic_.rows())};
    const ptx::Values block = kernel_.unflatten(ptx::convert(ptx::block_index(), kernel_.index_type()), grid);
    batch_ = block[0];
    const Value owner = ptx::warp_index() % tactic_.warps_along_rows;
    const Value slice = tactic_.warps_along_keys == 1 ? 0 : ptx::warp_index() / tactic_.warps_along_rows;
    warp_row_ = owner * (tactic_.row_tiles * ptx::kMmaRows);
    warp_key_ = slice * tactic_.warp_keys;
    const Value first_row = block[1] * tactic_.rows() + ptx::convert(warp_row_, kernel_.index_type());

    ptx::wait_for_previous_kernel();
    copy_rows(attention_.query, kRowAxis, kHeadAxis, tiles_.query, ptx::shared_memory(), block[1] * tactic_.rows(),
              true);
    copy_keys_and_values(0, 0, true);
    await_copies();

    const ptx::Accumulators outputs(tactic_.row_tiles, tiles_.output_tiles);
    GroupSoftmax softmax(kernel_, group_, tactic_.row_tiles, batch_, first_row);
    attend(softmax, outputs);
    softmax.join_warps(outputs, owner, tactic_.warps_along_rows, slice, tactic_.warps_along_keys);
    softmax.finish(outputs);
    Epilogue(kernel_, group_,
             {tactic_.rows(), tiles_.output_tiles * ptx::kMmaColumns, tactic_.row_tiles, tiles_.output_tiles, 2},
             batch_, first_row, 0)
        .write(outputs);
    kernel_.launch("attention", {{product(grid), 1, 1}, tactic_.warps() * ptx::kWarpSize, tiles_.bytes});
  }

 private:
  ptx::Address keys_in(const Value& stage) const { return ptx::shared_memory() + tiles_.query.bytes() + stage; }
  ptx::Address values_in(const Value& stage) const { return keys_in(stage) + tiles_.key.bytes(); }

  // Rows and chunks beyond the operand's become zeros, since even a weight of zero would keep a NaN.
  void copy_rows(const Expr& operand, int row_axis, int inner_axis, const ptx::SharedTile& tile, const ptx::Address& to,
                 const Value& first_row, const Value& wanted) {
    const Graph& graph = kernel_.context().graph();
    const Shape extents = loop_extents(graph, graph.nodes[group_.anchor]);
    const int threads = tactic_.warps() * ptx::kWarpSize;
    const int chunks = tile.chunks_per_row();
    const int filled_chunks = static_cast<int>(extents[inner_axis].constant()) * size_of(type_) / kChunkBytes;
    const bool keeps_chunk = threads % chunks == 0;
    const ptx::Address start = kernel_.reads(kernel_.context().buffer_of(operand.id()));
    for (int first = 0; first < tile.rows() * chunks; first += threads) {
      const Value number = ptx::thread_index() + (keeps_chunk ? 0 : first);
      const int further = keeps_chunk ? first / chunks : 0;
      const Value chunk = number % chunks;
      const Value row =
          ptx::convert(first_row, kernel_.index_type()) + ptx::convert(number / chunks, kernel_.index_type());

      Index position(extents.size());
      position[kBatchAxis] = Dim::axis(0, extents[kBatchAxis]);
      position[row_axis] = Dim::axis(1, extents[row_axis]) + further;
      const ptx::Address from = kernel_.element(start + chunk * kChunkBytes, size_of(type_),
                                                offset_of(graph, operand).at(position), ptx::Values{batch_, row});
      Value inside =
          extents[row_axis].is_multiple_of(tile.rows()) ? Value(true) : row + further < kernel_.size(extents[row_axis]);
      if (filled_chunks < chunks) inside = inside & (chunk < filled_chunks);
      const Value in_tile =
          first + threads <= tile.rows() * chunks ? Value(true) : ptx::thread_index() < tile.rows() * chunks - first;
      copies_.copy(tile.at(to, number / chunks, chunk, further), from, wanted & in_tile, inside);
    }
  }

  void copy_keys_and_values(const Value& stage, const Value& first_key, const Value& wanted) {
    const Value has_keys = wanted & (attention_.keys.range().min > 0 ? Value(true) : kernel_.size(attention_.keys) > 0);
    copy_rows(attention_.key, kKeyAxis, kHeadAxis, tiles_.key, keys_in(stage), first_key, has_keys);
    copy_rows(attention_.value, kKeyAxis, kColumnAxis, tiles_.value, values_in(stage), first_key, has_keys);
    copies_.commit();
  }

  void await_copies() {
    copies_.wait(0);
    ptx::sync_block();
  }

  void attend(GroupSoftmax& softmax, const ptx::Accumulators& outputs) {
    const int head_steps = tiles_.query.chunks_per_row() / ptx::kChunksPerStep;
    const auto load_queries = [&](int step) {
      return ptx::load_left({tiles_.query, ptx::shared_memory(), warp_row_, 0}, tactic_.row_tiles, step, type_);
    };
    std::vector<ptx::Values> held_queries;
    for (int step = 0; step < head_steps && estimate_registers(tactic_, tiles_, true) <= 232; ++step)
      held_queries.push_back(load_queries(step));

    const Value keys = kernel_.size(attention_.keys, ptx::Type::I32);
    const ptx::Variable current(0);
    ptx::for_range(0, keys, tactic_.keys(), [&](const Value& first_key) {
      const Value stage = tactic_.stages == 1 ? 0 : current.get();
      if (tactic_.stages > 1) {
        current.set(tiles_.stage_bytes() - stage);
        copy_keys_and_values(tiles_.stage_bytes() - stage, first_key + tactic_.keys(),
                             first_key + tactic_.keys() < keys);
      }
      const ptx::Accumulators scores(tactic_.row_tiles, tactic_.warp_keys / ptx::kMmaColumns);
      for (int step = 0; step < head_steps; ++step) {
        const ptx::Values queries = held_queries.empty() ? load_queries(step) : held_queries[step];
        ptx::multiply(scores, queries,
                      ptx::load_right({tiles_.key, keys_in(stage), warp_key_, 0}, scores.column_tiles(), step, type_),
                      type_);
      }
      softmax.score(scores, first_key + warp_key_, tactic_.keys());
      softmax.weigh(scores, outputs);
      for (int step = 0; step < tactic_.warp_keys * size_of(type_) / (ptx::kChunksPerStep * kChunkBytes); ++step) {
        const ptx::Values values = ptx::load_right_transposed({tiles_.value, values_in(stage), warp_key_, 0},
                                                              outputs.column_tiles(), step, type_);
        ptx::multiply(outputs, ptx::as_left(scores, step, type_), values, type_);
      }
      if (tactic_.stages > 1 || tactic_.warps_along_keys > 1) await_copies();
    });
  }

  const Group& group_;
  const Attention& attention_;
  AttentionTactic tactic_;
  DType type_;
  KernelWriter kernel_;
  AttentionTiles tiles_;
  ptx::ChunkCopies copies_;
  Value batch_;
  Value warp_row_;
  Value warp_key_;
};

double estimate_cycles(const AttentionTactic& tactic, const AttentionTiles& tiles, const Group& group,
                       const Attention& attention, const StepContext& context) {
  const Target& target = context.target();
  const auto typical = [&](const Dim& size) {
    return static_cast<double>(std::max<int64_t>(context.typical(size), 1));
  };
  const double blocks =
      typical(group.extents[kBatchAxis]) * std::ceil(typical(group.extents[kRowAxis]) / tactic.rows());
  const double per_processor = std::ceil(blocks / target.processors);
  const double resident =
      std::max(1, std::min(target.shared_bytes_per_processor / (tiles.bytes + 1024),
                           2048 / (tactic.warps() * std::min(estimate_registers(tactic, tiles, true), 255))));
  const double turns = std::ceil(typical(attention.keys) / tactic.keys());

  const double row_bytes = (tiles.key.chunks_per_row() + tiles.value.chunks_per_row()) * kChunkBytes;
  const double scores = tactic.rows() * tactic.keys();
  const double products = scores * row_bytes / 2 / target.mma_macs_per_cycle;
  const double softmax =
      (scores * 7 + tactic.rows() * tactic.warps_along_keys * (tiles.output_tiles * 2.0 + 100)) / 128;
  const double memory = tactic.keys() * row_bytes * (tactic.warps_along_rows + 1) / 128;
  const double busy = std::max({products, memory, tactic.keys() * row_bytes / 44}) + softmax / 2;
  const double serial = std::max((products + softmax) * std::max(4.0 / tactic.warps(), 1.0) + memory / 2 + 200,
                                 tactic.stages > 1 ? 700.0 : 0.0);
  const double fixed = 1200 + tactic.keys() * row_bytes / 44 + (tactic.warps_along_keys > 1 ? 300 : 0);
  return std::max(std::ceil(per_processor / resident) * (fixed + turns * serial), fixed + per_processor * turns * busy);
}

}  // namespace

std::vector<Tactic> mma_attention_tactics(const Group& group, const StepContext& context) {
  const auto& attention = std::get<Attention>(context.graph().nodes[group.anchor].primitive);
  std::vector<Tactic> tactics;
  for (AttentionTactic tactic : std::initializer_list<AttentionTactic>{{2, 8, 1},
                                                                       {2, 4, 1},
                                                                       {1, 8, 1},
                                                                       {1, 4, 1},
                                                                       {1, 4, 2},
                                                                       {1, 2, 2},
                                                                       {1, 2, 4},
                                                                       {1, 1, 4},
                                                                       {1, 1, 8},
                                                                       {1, 1, 1}}) {
    for (const int warp_keys : {16, 32, 64, 128}) {
      tactic.warp_keys = warp_keys;
      tactic.stages = attention.keys.range().max <= tactic.keys() ? 1 : 2;
      const AttentionTiles tiles(attention, group.extents[kColumnAxis], tactic);
      // Without asynchronous copies, a whole stage passes through registers.
      const int in_flight = context.target().has_async_copy() ? 0 : tiles.stage_bytes() / (tactic.warps() * 128);
      const bool is_last_resort = tactic.warps() == 1 && warp_keys == 16;
      if (tiles.bytes > context.target().shared_bytes_per_block ||
          (estimate_registers(tactic, tiles, false) + in_flight > 244 && !is_last_resort))
        continue;
      const std::string name = format("mma queries={} keys={} warps={}x{}", tactic.rows(), tactic.keys(),
                                      tactic.warps_along_rows, tactic.warps_along_keys);
      tactics.push_back({name, estimate_cycles(tactic, tiles, group, attention, context),
                         [&group, tactic](StepContext& step) { MmaAttention(group, tactic, step).generate(); }, name});
    }
  }
  return tactics;
}

}  // namespace kiln
