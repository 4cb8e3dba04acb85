// Products of NVFP4 or MXFP8 operands. The scales of a stage travel through shared memory with its codes.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/tiles/epilogue.hpp"
#include "kernels/tiles/families.hpp"
#include "kernels/tiles/operand_loader.hpp"
#include "kernels/tiles/partial_sums.hpp"
#include "ptx/scaled_mma.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Value;

constexpr int kChunks = 8;  // the depth of a stage
constexpr int kSteps = kChunks / ptx::kChunksPerStep;

struct ScaledTactic {
  int rows;
  int columns;
  int warps_along_rows;
  int warps_along_columns;
  int warps_along_depth;
  int stages = 2;
  bool is_block_scaled = false;  // rather than expanded
  DType type = DType::Undefined;

  int owners() const { return warps_along_rows * warps_along_columns; }
  int threads() const { return owners() * warps_along_depth * ptx::kWarpSize; }
  int scale_pitch() const { return kSteps * ptx::scale_bytes_per_step(type); }
  int code_bytes() const { return (rows + columns) * kChunks * kChunkBytes; }
  int stage_bytes() const { return code_bytes() + (rows + columns) * scale_pitch(); }
  int shared_bytes() const {
    const int accumulators = rows * columns / (owners() * ptx::kWarpSize);
    return std::max(stages * stage_bytes(), bytes_to_sum_across_warps(accumulators, owners(), warps_along_depth));
  }
};

constexpr std::array<ScaledTactic, 7> kTilings{{
    {128, 128, 2, 4, 1},
    {128, 64, 2, 2, 1},
    {64, 128, 1, 4, 1},
    {64, 64, 2, 2, 1},
    {32, 64, 1, 2, 2},
    {16, 32, 1, 1, 4},
    {16, 16, 1, 1, 4},
}};

// Fills the tile of one operand's scales, a word at a time, with all threads of the block.
class ScaleLoader {
 public:
  ScaleLoader(KernelWriter& kernel, const ScaledTactic& tactic, ValueId scales, int tile_rows,
              const OperandLoader::Rows& rows)
      : pitch_(tactic.scale_pitch()) {
    const Shape& shape = kernel.context().graph()[scales].shape;
    row_bytes_ = kernel.size(shape[1], ptx::Type::I32);
    const ptx::Address start = kernel.reads(kernel.context().buffer_of(scales));
    for (int first = 0; first < tile_rows * pitch_; first += 4 * tactic.threads()) {
      const Value place = ptx::thread_index() * 4 + first;
      const Value row = rows.first + ptx::convert(column_of_tile_row(place / pitch_, rows.run), kernel.index_type());
      words_.push_back({place, start.element(row * kernel.size(shape[1]), 1) + place % pitch_,
                        place < tile_rows * pitch_, row < kernel.size(shape[0])});
    }
  }

  void copy(const ptx::Address& to, const Value& depth_tile, const Value& wanted) const {
    const Value first = depth_tile * pitch_;
    for (const Word& word : words_) {
      const Value inside = word.row_exists & (first + word.place % pitch_ < row_bytes_);
      ptx::copy_word_async(to + word.place, word.source + first, wanted & word.is_in_tile, inside);
    }
  }

 private:
  struct Word {
    Value place;
    ptx::Address source;
    Value is_in_tile;
    Value row_exists;
  };

  int pitch_;
  Value row_bytes_;
  std::vector<Word> words_;
};

void generate(const Group& group, const ScaledTactic& tactic, StepContext& context) {
  KernelWriter kernel(context);
  const Product product(group, context.graph());
  const std::vector<ValueId>& inputs = context.graph().nodes[group.anchor].inputs;
  const TileOrder order(product, tactic.rows, tactic.columns, context);
  const ptx::SharedTile left_tile(tactic.rows, kChunks);
  const ptx::SharedTile right_tile(tactic.columns, kChunks);
  const int warp_rows = tactic.rows / tactic.warps_along_rows;
  const int warp_columns = tactic.columns / tactic.warps_along_columns;
  const int steps = kSteps / tactic.warps_along_depth;

  ptx::let_next_kernel_start();
  const TileOrder::Tile tile = order.locate(kernel, ptx::block_index());
  const OperandLoader::Rows rows{0, ptx::convert(tile.row, kernel.index_type()) * tactic.rows};
  const OperandLoader::Rows columns{0, ptx::convert(tile.column, kernel.index_type()) * tactic.columns,
                                    longest_run(warp_columns)};
  const Value warp = ptx::warp_index();
  const Value warp_row = warp % tactic.owners() / tactic.warps_along_columns * warp_rows;
  const Value warp_column = warp % tactic.warps_along_columns * warp_columns;
  const Value first_step = tactic.warps_along_depth == 1 ? 0 : warp / tactic.owners() * steps;

  const OperandLoader left(kernel, product, OperandLoader::Side::Left, left_tile, tactic.threads(), rows);
  const OperandLoader right(kernel, product, OperandLoader::Side::Right, right_tile, tactic.threads(), columns);
  const ScaleLoader left_scales(kernel, tactic, inputs[2], tactic.rows, rows);
  const ScaleLoader right_scales(kernel, tactic, inputs[3], tactic.columns, columns);
  const int right_scales_at = tactic.code_bytes() + tactic.rows * tactic.scale_pitch();
  const Value depth_tiles = kernel.size(ceil_div(product.depth, kChunks * kChunkBytes), ptx::Type::I32);
  const auto stage_of = [&](const Value& depth_tile) {
    return ptx::shared_memory() + depth_tile % tactic.stages * tactic.stage_bytes();
  };
  ptx::ChunkCopies copies;
  const auto fill = [&](const Value& depth_tile) {
    const ptx::Address stage = stage_of(depth_tile);
    const Value wanted = depth_tile < depth_tiles;
    left.copy(copies, stage, depth_tile, wanted);
    right.copy(copies, stage + left_tile.bytes(), depth_tile, wanted);
    left_scales.copy(stage + tactic.code_bytes(), depth_tile, wanted);
    right_scales.copy(stage + right_scales_at, depth_tile, wanted);
    copies.commit();
  };

  ptx::wait_for_previous_kernel();
  for (int depth_tile = 0; depth_tile + 1 < tactic.stages; ++depth_tile) fill(depth_tile);
  const ptx::Accumulators sums(warp_rows / ptx::kMmaRows, warp_columns / ptx::kMmaColumns);
  ptx::for_range(0, depth_tiles, 1, [&](const Value& depth_tile) {
    copies.wait(tactic.stages - 2);
    ptx::sync_block();
    fill(depth_tile + (tactic.stages - 1));
    const ptx::Address stage = stage_of(depth_tile);
    const auto multiply = [&](const Value& step) {
      const Value chunk = (first_step + step) * ptx::kChunksPerStep;
      const auto scales_of = [&](int start, const Value& row) {
        const int bytes = ptx::scale_bytes_per_step(tactic.type);
        return stage + (row * tactic.scale_pitch() + first_step * bytes) + step * bytes + start;
      };
      const ptx::ScaledStep operands{
          tactic.type,
          ptx::load_left({left_tile, stage, warp_row, chunk}, sums.row_tiles(), 0, product.type),
          ptx::load_right({right_tile, stage + left_tile.bytes(), warp_column, chunk}, sums.column_tiles(), 0,
                          product.type),
          scales_of(tactic.code_bytes(), warp_row),
          scales_of(right_scales_at, warp_column),
          tactic.scale_pitch()};
      (tactic.is_block_scaled ? ptx::multiply_block_scaled : ptx::multiply_expanded)(sums, operands);
    };
    // Unrolled, expanding would need more registers than there are.
    if (!tactic.is_block_scaled) return ptx::for_range(0, steps, 1, multiply);
    for (int step = 0; step < steps; ++step) multiply(step);
  });
  copies.wait(0);

  if (tactic.warps_along_depth > 1) ptx::sync_block();
  sum_across_warps(sums, warp % tactic.owners(), tactic.owners(), warp / tactic.owners(), tactic.warps_along_depth);
  Epilogue(kernel, group, {tactic.rows, tactic.columns, sums.row_tiles(), sums.column_tiles(), columns.run}, 0,
           rows.first + ptx::convert(warp_row, kernel.index_type()),
           columns.first + ptx::convert(warp_column, kernel.index_type()))
      .write(sums);
  kernel.launch("matmul", {{order.count(), 1, 1}, tactic.threads(), tactic.shared_bytes()});
}

double estimate_cycles(const ScaledTactic& tactic, const Product& product, const StepContext& context) {
  constexpr double kTripLatency = 900;
  constexpr double kL2BytesPerCycle = 44;  // into one processor
  const Target& target = context.target();
  const auto tiles = [&](const Dim& size, int tile) {
    return std::ceil(static_cast<double>(std::max<int64_t>(context.typical(size), 1)) / tile);
  };
  const double per_processor =
      std::ceil(tiles(product.rows, tactic.rows) * tiles(product.columns, tactic.columns) / target.processors);
  const int fitting = target.shared_bytes_per_processor / (tactic.shared_bytes() + 1024);
  const double resident = std::clamp<double>(fitting, 1, per_processor);
  // Tensor cores take the same time for the same bytes, which expanding makes four times as many.
  const double as_stored = tactic.rows * tactic.columns * (kChunks * kChunkBytes / 2.0) / target.mma_macs_per_cycle;
  const double arithmetic = as_stored * (tactic.is_block_scaled ? 0.5 : tactic.type == DType::F4E2M1 ? 4 : 1.2);
  const double copies = tactic.stage_bytes() / kL2BytesPerCycle;
  const double waits = kTripLatency / ((tactic.stages - 1) * resident);
  return per_processor * tiles(product.depth, kChunks * kChunkBytes) * std::hypot(arithmetic, copies, waits);
}

}  // namespace

std::vector<Tactic> scaled_matmul_tactics(const Group& group, const StepContext& context) {
  const Graph& graph = context.graph();
  const Product product(group, graph);
  std::vector<Tactic> tactics;
  for (ScaledTactic tactic : kTilings) {
    tactic.type = graph[product.left.value].type;
    for (const bool is_block_scaled : {false, true}) {
      tactic.is_block_scaled = is_block_scaled;
      const std::string family =
          format("{} tile={}x{}", is_block_scaled ? "block_scaled" : "expanded", tactic.rows, tactic.columns);
      for (const int stages : {2, 3, 4, 6}) {
        tactic.stages = stages;
        if (tactic.shared_bytes() > context.target().shared_bytes_per_block) break;
        if (is_block_scaled && !context.target().block_scaled_mma) break;
        tactics.push_back({format("{} stages={}", family, stages), estimate_cycles(tactic, product, context),
                           [&group, tactic](StepContext& step) { generate(group, tactic, step); }, family,
                           is_block_scaled});
      }
    }
  }
  return tactics;
}

}  // namespace kiln
