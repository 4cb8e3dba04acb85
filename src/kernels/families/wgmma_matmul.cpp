#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "graph/quantized_weights.hpp"
#include "kernels/families/families.hpp"
#include "kernels/loops/warp_roles.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "kernels/sinks/partial_sums.hpp"
#include "kernels/sources/expanding_loader.hpp"
#include "kernels/sources/tensor_source.hpp"
#include "ptx/pipeline.hpp"
#include "ptx/threads.hpp"
#include "ptx/wgmma.hpp"

namespace kiln {
namespace {

using ptx::Value;

struct WgmmaTiling : WgmmaConfig {
  int rows() const { return row_tiles * ptx::kWarpgroupRows * roles.sharers(); }
  int accumulators() const { return row_tiles * columns / 2; }
  int left_bytes() const { return rows() * ptx::kSwizzledRowBytes; }
  int stage_bytes() const { return left_bytes() + columns * ptx::kSwizzledRowBytes; }
  int sum_bytes() const { return bytes_to_sum_across_cluster(accumulators(), 4 * roles.consumers, splits); }
  int shared_bytes() const { return stages * stage_bytes() + sum_bytes() + ptx::StageRing::bytes_for(stages); }
  int registers() const {
    return accumulators() + (accumulators() > 64 && splits == 1 ? 40 : 56) + (splits > 1 ? 24 : 0);
  }
  int resident_blocks(const Target& target) const {
    return kiln::resident_blocks(roles, registers(), shared_bytes(), target);
  }
};

std::optional<MatrixLayout> left_layout(const Product& product) {
  return MatrixLayout::of(product.left.value, product.left.offset, kRowAxis, product.rows, product.depth);
}

std::optional<MatrixLayout> right_layout(const Product& product) {
  return MatrixLayout::of(product.right.value, product.right.offset, kColumnAxis, product.columns, product.depth);
}

class WgmmaMatMul {
 public:
  WgmmaMatMul(const WgmmaConfig& config, const Resources& resources, StepContext& context)
      : tiling_{config},
        product_(context),
        frame_(context, resources),
        order_(product_, tiling_.rows(), tiling_.columns, context),
        resident_(tiling_.resident_blocks(context.target())),
        blocks_(tiling_.splits > 1 ? order_.count() : min(order_.count(), context.machine().processors * resident_)),
        depth_tiles_(ceil_div(product_.depth, product_.row_elements() * tiling_.splits)),
        run_(product_.quantized ? longest_run(tiling_.columns)
                                : right_layout(product_)->reachable_run(longest_run(tiling_.columns))),
        stages_(frame_.allocate(tiling_.stages * tiling_.stage_bytes())),
        partial_sums_(frame_.allocate(tiling_.sum_bytes())),
        ring_(frame_.allocate(ptx::StageRing::bytes_for(tiling_.stages)), tiling_.stages),
        schedule_(frame_, tiling_.roles, order_.count(), blocks_, ptx::block_index() / tiling_.splits),
        split_(ptx::block_index() % tiling_.splits) {
    if (!product_.quantized) right_.emplace(frame_, *right_layout(product_), tiling_.columns, run_);
    if (product_.window) {
      window_.emplace(frame_, product_, tiling_.rows());
    } else {
      left_.emplace(frame_, *left_layout(product_), tiling_.rows());
    }
  }

  void generate() {
    const auto set_up = [&] {
      if (right_) ptx::prefetch_tensor_map(right_->map());
      ptx::prefetch_tensor_map(window_ ? window_->map() : left_->map());
      ring_.initialize(4 * tiling_.roles.sharers(), right_ ? 0 : 4);
    };
    schedule_.divide_roles(set_up, [&] { right_ ? produce() : produce_and_expand(); }, tiling_.splits > 1);
    schedule_.for_own_tiles([&](const Value& tile, const Value& ordinal) { consume(tile, ordinal); });
    frame_.finish(product_.window ? "conv" : "matmul", {blocks_ * tiling_.splits, 1, 1}, {resident_});
  }

 private:
  ptx::Address left_in(const Value& turn) const { return stages_ + ring_.stage_of(turn) * tiling_.stage_bytes(); }
  ptx::Address right_in(const Value& turn) const { return left_in(turn) + tiling_.left_bytes(); }

  ptx::Values right_box(const TileOrder::Tile& tile, const Value& step) {
    return right_->coordinates(tile.batch, tile.column * tiling_.columns,
                               (split_ * frame_.size(depth_tiles_) + step) * product_.row_elements());
  }

  void start_stage(const TileOrder::Tile& tile, const Value& step, const Value& turn) {
    ring_.expect(turn, tiling_.stage_bytes());
    ptx::copy_box(right_in(turn), right_->map(), right_box(tile, step), ring_.arrival(turn));
  }

  void copy_left(const TileOrder::Tile& tile, const Value& depth_tile, const Value& turn) const {
    ptx::copy_box(left_in(turn), left_->map(),
                  left_->coordinates(tile.batch, tile.row * tiling_.rows(), depth_tile * product_.row_elements()),
                  ring_.arrival(turn));
  }

  void produce() {
    // Weights do not depend on the previous kernel, so they are on their way before it ends.
    const Value steps = frame_.size(depth_tiles_);
    const bool is_weight = frame_.context().graph()[product_.right.value].kind == ValueKind::Weight;
    const Value early = is_weight ? ptx::min(steps, tiling_.stages) : Value(0);
    const TileOrder::Tile first = order_.locate(frame_, ptx::block_index() / tiling_.splits);
    ptx::for_range(0, early, 1, [&](const Value& step) { start_stage(first, step, step); });
    if (product_.streams_weights(frame_.context())) {
      ptx::if_then(first.row == 0, [&] {
        ptx::for_range(early, steps, 1,
                       [&](const Value& step) { ptx::prefetch_box(right_->map(), right_box(first, step)); });
      });
    }
    Frame::wait_for_previous_kernel();

    schedule_.for_each_tile([&](const Value& number, const Value& ordinal) {
      const TileOrder::Tile tile = order_.locate(frame_, number);
      const Value first_row = tile.row * tiling_.rows();
      const ptx::Values corner = window_ ? window_->corner_of(first_row) : ptx::Values{};
      ptx::for_range(0, steps, 1, [&](const Value& step) {
        const Value turn = ordinal * steps + step;
        ptx::if_then(turn >= early, [&] {
          ring_.wait_until_free(turn);
          start_stage(tile, step, turn);
        });
        const Value depth_tile = split_ * steps + step;
        if (window_) return window_->copy(left_in(turn), tile.batch, corner, depth_tile, ring_.arrival(turn));
        copy_left(tile, depth_tile, turn);
      });
    });
  }

  void produce_and_expand() {
    constexpr int kStepsAhead = 4;
    const ptx::SharedTile right_tile(tiling_.columns, ptx::kSwizzledRowBytes / kChunkBytes);
    const Value steps = frame_.size(depth_tiles_);
    const Value thread = ptx::thread_index() % ptx::kWarpgroupThreads;
    schedule_.for_each_tile([&](const Value& number, const Value& ordinal) {
      const TileOrder::Tile tile = order_.locate(frame_, number);
      const ExpandingLoader right(
          frame_, *product_.quantized, right_tile,
          {product_.columns, tile.column * tiling_.columns, run_, thread, ptx::kWarpgroupThreads});
      const auto fetch = [&](const Value& step) { return right.fetch(split_ * steps + step, step < steps); };
      std::vector<std::vector<ptx::Variable>> held(kStepsAhead);
      for (int slot = 0; slot < kStepsAhead; ++slot) {
        for (const Value& word : fetch(slot)) held[slot].emplace_back(word);
      }
      Frame::wait_for_previous_kernel();
      const auto fill = [&](const Value& step, const std::vector<ptx::Variable>& slot) {
        const Value turn = ordinal * steps + step;
        ring_.wait_until_free(turn);
        ptx::if_then(schedule_.warp() % 4 == 0, [&] {
          ptx::if_then(ptx::elect_one_lane(), [&] {
            ring_.expect(turn, tiling_.left_bytes());
            copy_left(tile, split_ * steps + step, turn);
          });
        });
        right.store(ptx::get_all(slot), right_in(turn), true);
        ring_.hand_over(turn);
        ptx::set_all(slot, fetch(step + kStepsAhead));
      };
      ptx::for_range(0, steps, kStepsAhead, [&](const Value& first) {
        for (int slot = 0; slot < kStepsAhead; ++slot)
          ptx::if_then(first + slot < steps, [&] { fill(first + slot, held[slot]); });
      });
    });
  }

  void multiply_stage(const ptx::Accumulators& sums, const Value& turn) const {
    constexpr int kRowTileBytes = ptx::kWarpgroupRows * ptx::kSwizzledRowBytes;
    const ptx::MatrixDescriptor left(left_in(turn) + schedule_.share() * (tiling_.row_tiles * kRowTileBytes));
    const ptx::MatrixDescriptor right(right_in(turn));
    ring_.wait_until_full(turn);
    ptx::begin_products();
    for (int step = 0; step < ptx::kStepsPerRow; ++step) {
      for (int tile = 0; tile < tiling_.row_tiles; ++tile) {
        ptx::multiply_async(sums, tile, left.advanced(tile * kRowTileBytes + step * ptx::kStepBytes),
                            right.advanced(step * ptx::kStepBytes), product_.type);
      }
    }
    ptx::commit_products();
  }

  void consume(const Value& number, const Value& ordinal) {
    const TileOrder::Tile tile = order_.locate(frame_, number);
    const Value first_row = tile.row * tiling_.rows() + schedule_.share() * (tiling_.row_tiles * ptx::kWarpgroupRows) +
                            schedule_.warp() % 4 * ptx::kMmaRows;
    const int column_tiles = tiling_.columns / ptx::kMmaColumns;
    const bool has_spare_registers =
        register_limit(tiling_.roles, resident_, frame_.context().machine()) >= 2 * tiling_.accumulators() + 36;
    const int in_flight = has_spare_registers           ? std::max(tiling_.accumulators(), 32)
                          : tiling_.accumulators() > 96 ? 16
                                                        : 32;
    if (in_flight < 32) ptx::compute_each_address();
    Epilogue epilogue(
        frame_,
        {tiling_.rows(), tiling_.columns, tiling_.row_tiles, column_tiles, run_, ptx::kWarpgroupRows, in_flight},
        tile.batch, first_row, tile.column * tiling_.columns);
    epilogue.preload(ExpressionWriter::Sources::Weights);
    Frame::wait_for_previous_kernel();
    epilogue.preload(ExpressionWriter::Sources::All);
    if (in_flight < tiling_.accumulators()) epilogue.prefetch();

    const ptx::Accumulators sums(tiling_.row_tiles, column_tiles, ptx::sum_type(product_.type));
    const Value steps = frame_.size(depth_tiles_);
    schedule_.await_turn(ordinal);
    ptx::for_range(0, steps, 1, [&](const Value& step) {
      const Value turn = ordinal * steps + step;
      multiply_stage(sums, turn);
      ptx::wait_for_products(1);
      ring_.release(ptx::max(turn - 1, 0), step > 0);
    });
    schedule_.pass_turn(number);
    ptx::wait_for_products(0);
    ring_.release((ordinal + 1) * steps - 1);

    const int warps = 4 * tiling_.roles.sharers();
    const Epilogue::Slot slot{tile.row * warps + schedule_.share() * 4 + schedule_.warp() % 4,
                              ceil_div(product_.rows, tiling_.rows()) * warps};
    sum_across_cluster(sums, partial_sums_, schedule_.warp(), split_, tiling_.splits,
                       [&] { epilogue.write(sums, slot); });
  }

  WgmmaTiling tiling_;
  Product product_;
  Frame frame_;
  TileOrder order_;
  int resident_;
  Dim blocks_;
  Dim depth_tiles_;  // of one block
  int run_;
  std::optional<MatrixSource> right_;  // unless the weights are quantised
  std::optional<MatrixSource> left_;
  std::optional<WindowSource> window_;
  ptx::Address stages_;
  ptx::Address partial_sums_;
  ptx::StageRing ring_;
  TileSchedule schedule_;
  Value split_;
};

Resources resources_of(const WgmmaTiling& tiling, const Product& product, const EpilogueCost& epilogue,
                       const StepContext& context, const Resources& footprint) {
  constexpr double kLoopInstructions = 16;
  constexpr double kTileInstructions = 60;
  constexpr double kExpandInstructions = 2;  // for each weight
  const TileOrder order(product, tiling.rows(), tiling.columns, context);
  const int warps = 4 * tiling.roles.sharers();
  const auto filled = [&](const Dim& size, int tile) {
    return context.count(size) / std::ceil(context.count(size) / tile);
  };
  const double weight_share =
      product.quantized ? weight_bits(context.graph(), *product.quantized) / (8.0 * size_of(product.type)) : 1;
  Resources resources = with_roles(footprint, tiling.roles, tiling.registers(), tiling.shared_bytes(), product.type);
  resources.blocks = context.count(order.count()) * tiling.splits;
  resources.cluster_blocks = tiling.splits;
  resources.persistent_tiles = tiling.splits > 1 ? 0 : tiling.roles.consumers / tiling.roles.sharers();
  resources.turns = std::ceil(context.count(product.depth) / (product.row_elements() * tiling.splits));
  resources.turns_ahead = std::max(tiling.stages - 1, 1);
  // The turns that fill the ring wait together. A block with further tiles never has an empty ring again.
  const double later_turns = std::max(resources.turns - tiling.stages, 0.0);
  const double trips =
      resources.blocks <= context.machine().processors ? later_turns / resources.turns : std::min(later_turns, 1.0);
  resources.turn = work_of_warpgroup_products(tiling.row_tiles * tiling.roles.sharers(), tiling.columns, product.type) +
                   work_of_tensor_copies(
                       (filled(product.rows, tiling.rows()) + weight_share * filled(product.columns, tiling.columns)) *
                       ptx::kSwizzledRowBytes) +
                   Work{.instructions = kLoopInstructions * warps, .trips = trips};
  if (product.quantized) {
    // One warpgroup does this for all.
    resources.turn += {.instructions = tiling.roles.consumers * kExpandInstructions * tiling.columns *
                                       product.row_elements() / ptx::kWarpSize,
                       .local_bytes = static_cast<double>(tiling.columns * ptx::kSwizzledRowBytes),
                       .barriers = 2};
  }
  resources.once = epilogue.of_tile(tiling.rows(), tiling.columns, tiling.accumulators()) +
                   Work{.instructions = kTileInstructions * warps, .trips = 1};
  // A cluster's blocks share the epilogue out by warps, each of which takes as long as ever.
  resources.once.local_bytes /= tiling.splits;
  resources.once.global_bytes /= tiling.splits;
  resources.once.global_lines /= tiling.splits;
  if (tiling.splits > 1)
    resources.once += work_to_sum(tiling.accumulators(), warps, 2, 1) +
                      Work{.global_bytes = static_cast<double>(tiling.sum_bytes()), .cluster_barriers = 1};
  order.count_reuse(product, context, resources);
  return resources;
}

// The deepest pipelines that leave room for one, two and three blocks in a processor.
std::vector<int> stage_counts(WgmmaTiling tiling, int most, const Target& target) {
  std::vector<int> counts;
  int resident = 0;
  for (tiling.stages = most; tiling.stages >= std::min(most, 3) && resident < 3; --tiling.stages) {
    if (tiling.resident_blocks(target) > resident) counts.push_back(tiling.stages);
    resident = tiling.resident_blocks(target);
  }
  return counts;
}

}  // namespace

std::vector<Tactic> wgmma_matmul_tactics(const StepContext& context) {
  const Product product(context);
  if (!context.may_use_warpgroups() || size_of(product.type) > 2 || !product.depth.is_constant() ||
      product.depth == 0 || !(product.quantized || right_layout(product)) ||
      !(product.window ? WindowSource::can_copy(product) : left_layout(product).has_value())) {
    return {};
  }
  const Target& target = context.target();
  const Resources footprint = context.footprint();
  const EpilogueCost epilogue(context);
  const auto steps = static_cast<int>(ceil_div(product.depth, product.row_elements()).constant());

  std::vector<Tactic> tactics;
  for (WarpRoles roles : {WarpRoles{1}, WarpRoles{2}, WarpRoles{2, true}}) {
    roles.expands = product.quantized != nullptr;
    for (const int row_tiles : {1, 2}) {
      for (const int columns : {16, 32, 48, 64, 96, 128, 192, 256}) {
        WgmmaTiling tiling{{row_tiles, columns, roles}};
        const double tiles = context.count(product.batch) * std::ceil(context.count(product.rows) / tiling.rows()) *
                             std::ceil(context.count(product.columns) / columns);
        if (tiling.accumulators() > 128 || !epilogue.has_room_for(tiling.accumulators()) ||
            (roles.take_turns && tiles <= target.machine.processors))
          continue;
        for (const int splits : {1, 2, 4, 8}) {
          if (splits > 1 && (roles.take_turns || steps % splits != 0 || splits > 4 * roles.consumers ||
                             tiles * splits > 2 * target.machine.processors))
            continue;
          tiling.splits = splits;
          const int most =
              tiles * splits <= target.machine.processors || splits > 1 ? std::clamp(steps / splits, 2, 12) : 8;
          for (const int stages : stage_counts(tiling, most, target)) {
            tiling.stages = stages;
            tactics.push_back({WgmmaConfig(tiling), resources_of(tiling, product, epilogue, context, footprint)});
          }
        }
      }
    }
  }
  return tactics;
}

TacticName describe(const WgmmaConfig& config) {
  return {format("wgmma tile={}x{} consumers={}{} split={}", WgmmaTiling{config}.rows(), config.columns,
                 config.roles.consumers, config.roles.take_turns ? " turns" : "", config.splits),
          format(" stages={}", config.stages)};
}

void generate(const WgmmaConfig& config, const Resources& resources, StepContext& context) {
  WgmmaMatMul(config, resources, context).generate();
}

}  // namespace kiln
