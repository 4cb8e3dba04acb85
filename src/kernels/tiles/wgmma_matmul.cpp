#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/tiles/epilogue.hpp"
#include "kernels/tiles/expanding_loader.hpp"
#include "kernels/tiles/families.hpp"
#include "kernels/tiles/partial_sums.hpp"
#include "kernels/tiles/tensor_source.hpp"
#include "kernels/tiles/warp_roles.hpp"
#include "ptx/pipeline.hpp"
#include "ptx/threads.hpp"
#include "ptx/wgmma.hpp"

namespace kiln {
namespace {

using ptx::Value;

struct WgmmaTactic {
  int row_tiles;  // of a warpgroup
  int columns;
  WarpRoles roles;
  int stages = 4;
  int splits = 1;  // blocks of a cluster, along the depth

  int rows() const { return row_tiles * ptx::kWarpgroupRows * roles.sharers(); }
  int accumulators() const { return row_tiles * columns / 2; }
  int left_bytes() const { return rows() * ptx::kSwizzledRowBytes; }
  int stage_bytes() const { return left_bytes() + columns * ptx::kSwizzledRowBytes; }
  int sum_bytes() const { return bytes_to_sum_across_cluster(accumulators(), 4 * roles.consumers, splits); }
  int shared_bytes() const { return stages * stage_bytes() + sum_bytes() + ptx::StageRing::bytes_for(stages); }
  int resident_blocks(const Target& target) const {
    return roles.resident_blocks(
        accumulators() + (accumulators() > 64 && splits == 1 ? 40 : 56) + (splits > 1 ? 24 : 0), shared_bytes(),
        target);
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
  WgmmaMatMul(const Group& group, const WgmmaTactic& tactic, StepContext& context)
      : group_(group),
        tactic_(tactic),
        product_(group, context.graph()),
        kernel_(context),
        order_(product_, tactic.rows(), tactic.columns, context),
        blocks_(tactic.splits > 1
                    ? order_.count()
                    : min(order_.count(), context.target().processors * tactic.resident_blocks(context.target()))),
        depth_tiles_(ceil_div(product_.depth, product_.row_elements() * tactic.splits)),
        run_(product_.quantized ? longest_run(tactic.columns)
                                : right_layout(product_)->reachable_run(longest_run(tactic.columns))),
        ring_(ptx::shared_memory() + (tactic.stages * tactic.stage_bytes() + tactic.sum_bytes()), tactic.stages),
        schedule_(kernel_, tactic.roles, order_.count(), blocks_, ptx::block_index() / tactic.splits),
        split_(ptx::block_index() % tactic.splits) {
    if (!product_.quantized) right_.emplace(kernel_, *right_layout(product_), tactic.columns, run_);
    if (product_.window) {
      window_.emplace(kernel_, product_, tactic.rows());
    } else {
      left_.emplace(kernel_, *left_layout(product_), tactic.rows());
    }
  }

  void generate() {
    ptx::let_next_kernel_start();
    const auto set_up = [&] {
      if (right_) ptx::prefetch_tensor_map(right_->map());
      ptx::prefetch_tensor_map(window_ ? window_->map() : left_->map());
      ring_.initialize(4 * tactic_.roles.sharers(), right_ ? 0 : 4);
    };
    schedule_.divide_roles(set_up, [&] { right_ ? produce() : produce_and_expand(); }, tactic_.splits > 1);
    schedule_.for_own_tiles([&](const Value& tile, const Value& ordinal) { consume(tile, ordinal); });
    kernel_.launch(product_.window ? "conv" : "matmul", {{blocks_ * tactic_.splits, 1, 1},
                                                         tactic_.roles.threads(),
                                                         tactic_.shared_bytes(),
                                                         tactic_.resident_blocks(ptx::target()),
                                                         tactic_.splits});
  }

 private:
  ptx::Address left_in(const Value& turn) const {
    return ptx::shared_memory() + ring_.stage_of(turn) * tactic_.stage_bytes();
  }
  ptx::Address right_in(const Value& turn) const { return left_in(turn) + tactic_.left_bytes(); }

  ptx::Values right_box(const TileOrder::Tile& tile, const Value& step) {
    return right_->coordinates(tile.batch, tile.column * tactic_.columns,
                               (split_ * kernel_.size(depth_tiles_) + step) * product_.row_elements());
  }

  void start_stage(const TileOrder::Tile& tile, const Value& step, const Value& turn) {
    ring_.expect(turn, tactic_.stage_bytes());
    ptx::copy_box(right_in(turn), right_->map(), right_box(tile, step), ring_.arrival(turn));
  }

  void copy_left(const TileOrder::Tile& tile, const Value& depth_tile, const Value& turn) const {
    ptx::copy_box(left_in(turn), left_->map(),
                  left_->coordinates(tile.batch, tile.row * tactic_.rows(), depth_tile * product_.row_elements()),
                  ring_.arrival(turn));
  }

  void produce() {
    // Weights do not depend on the previous kernel, so they are on their way before it ends.
    const Value steps = kernel_.size(depth_tiles_);
    const bool is_weight = kernel_.context().graph()[product_.right.value].kind == ValueKind::Weight;
    const Value early = is_weight ? ptx::min(steps, tactic_.stages) : Value(0);
    const TileOrder::Tile first = order_.locate(kernel_, ptx::block_index() / tactic_.splits);
    ptx::for_range(0, early, 1, [&](const Value& step) { start_stage(first, step, step); });
    if (product_.streams_weights(kernel_.context())) {
      ptx::if_then(first.row == 0, [&] {
        ptx::for_range(early, steps, 1,
                       [&](const Value& step) { ptx::prefetch_box(right_->map(), right_box(first, step)); });
      });
    }
    ptx::wait_for_previous_kernel();

    schedule_.for_each_tile([&](const Value& number, const Value& ordinal) {
      const TileOrder::Tile tile = order_.locate(kernel_, number);
      const Value first_row = tile.row * tactic_.rows();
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
    const ptx::SharedTile right_tile(tactic_.columns, ptx::kSwizzledRowBytes / kChunkBytes);
    const Value steps = kernel_.size(depth_tiles_);
    const Value thread = ptx::thread_index() % ptx::kWarpgroupThreads;
    schedule_.for_each_tile([&](const Value& number, const Value& ordinal) {
      const TileOrder::Tile tile = order_.locate(kernel_, number);
      const ExpandingLoader right(
          kernel_, *product_.quantized, right_tile,
          {product_.columns, tile.column * tactic_.columns, run_, thread, ptx::kWarpgroupThreads});
      const auto fetch = [&](const Value& step) { return right.fetch(split_ * steps + step, step < steps); };
      std::vector<std::vector<ptx::Variable>> held(kStepsAhead);
      for (int slot = 0; slot < kStepsAhead; ++slot) {
        for (const Value& word : fetch(slot)) held[slot].emplace_back(word);
      }
      ptx::wait_for_previous_kernel();
      const auto fill = [&](const Value& step, const std::vector<ptx::Variable>& slot) {
        const Value turn = ordinal * steps + step;
        ring_.wait_until_free(turn);
        ptx::if_then(schedule_.warp() % 4 == 0, [&] {
          ptx::if_then(ptx::elect_one_lane(), [&] {
            ring_.expect(turn, tactic_.left_bytes());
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
    const ptx::MatrixDescriptor left(left_in(turn) + schedule_.share() * (tactic_.row_tiles * kRowTileBytes));
    const ptx::MatrixDescriptor right(right_in(turn));
    ring_.wait_until_full(turn);
    ptx::begin_products();
    for (int step = 0; step < ptx::kStepsPerRow; ++step) {
      for (int tile = 0; tile < tactic_.row_tiles; ++tile) {
        ptx::multiply_async(sums, tile, left.advanced(tile * kRowTileBytes + step * ptx::kStepBytes),
                            right.advanced(step * ptx::kStepBytes), product_.type);
      }
    }
    ptx::commit_products();
  }

  void consume(const Value& number, const Value& ordinal) {
    const TileOrder::Tile tile = order_.locate(kernel_, number);
    const Value first_row = tile.row * tactic_.rows() + schedule_.share() * (tactic_.row_tiles * ptx::kWarpgroupRows) +
                            schedule_.warp() % 4 * ptx::kMmaRows;
    const int column_tiles = tactic_.columns / ptx::kMmaColumns;
    const bool has_spare_registers =
        tactic_.roles.register_limit(tactic_.resident_blocks(ptx::target())) >= 2 * tactic_.accumulators() + 36;
    const int in_flight = has_spare_registers           ? std::max(tactic_.accumulators(), 32)
                          : tactic_.accumulators() > 96 ? 16
                                                        : 32;
    Epilogue epilogue(
        kernel_, group_,
        {tactic_.rows(), tactic_.columns, tactic_.row_tiles, column_tiles, run_, ptx::kWarpgroupRows, in_flight},
        tile.batch, first_row, tile.column * tactic_.columns);
    epilogue.preload(ExpressionWriter::Sources::Weights);
    ptx::wait_for_previous_kernel();
    epilogue.preload(ExpressionWriter::Sources::All);
    if (in_flight < tactic_.accumulators()) epilogue.prefetch();

    const ptx::Accumulators sums(tactic_.row_tiles, column_tiles, ptx::sum_type(product_.type));
    const Value steps = kernel_.size(depth_tiles_);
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

    sum_across_cluster(sums, ptx::shared_memory() + tactic_.stages * tactic_.stage_bytes(), schedule_.warp(), split_,
                       tactic_.splits);
    epilogue.write(sums);
  }

  const Group& group_;
  WgmmaTactic tactic_;
  Product product_;
  KernelWriter kernel_;
  TileOrder order_;
  Dim blocks_;
  Dim depth_tiles_;  // of one block
  int run_;
  std::optional<MatrixSource> right_;  // unless the weights are quantised
  std::optional<MatrixSource> left_;
  std::optional<WindowSource> window_;
  ptx::StageRing ring_;
  TileSchedule schedule_;
  Value split_;
};

double estimate_cycles(const WgmmaTactic& tactic, double tiles, double steps, const Group& group,
                       const Target& target) {
  constexpr double kStartLatency = 1500;
  constexpr double kTripLatency = 1100;
  constexpr double kL2BytesPerCycle = 66;  // into one processor
  constexpr double kClusterLatency = 1400;
  // Clusters cannot use the processors that are left over in each of the GPU's clusters.
  const double per_processor =
      std::ceil(tiles * tactic.splits / (tactic.splits > 2 ? 0.91 * target.processors : target.processors));
  const double resident = std::min<double>(tactic.resident_blocks(target), per_processor);

  const double products = wgmma_cycles(tactic.rows() / ptx::kWarpgroupRows, tactic.columns);
  const double copies = tactic.roles.expands
                            ? std::max(tactic.left_bytes() / kL2BytesPerCycle, (150 + 2.5 * tactic.columns) / resident)
                            : tactic.stage_bytes() / kL2BytesPerCycle;
  const double waits =
      steps <= tactic.stages && per_processor == resident ? 0 : kTripLatency / ((tactic.stages - 1) * resident);
  const double step = std::pow(std::pow(products, 5) + std::pow(copies, 5) + std::pow(waits, 5), 0.2) + 10;
  const double main = step * steps / tactic.splits;
  const double epilogue = epilogue_cycles(group, tactic.rows(), tactic.columns, tactic.roles.sharers());
  const double exposed = tactic.roles.take_turns || resident > 1
                             ? std::max(epilogue - main, 0.0) * 0.7 + std::min(epilogue, main) * 0.15
                             : epilogue;
  const double joining = tactic.splits > 1 ? kClusterLatency + tactic.sum_bytes() / 32.0 : 0;
  // A block that takes most of the shared memory keeps the next kernel from starting early.
  const double crowding = 2 * tactic.shared_bytes() > target.shared_bytes_per_processor ? 250 : 0;
  return kStartLatency + crowding + per_processor * main + (per_processor - 1) * exposed + epilogue +
         std::ceil(per_processor / resident) * joining;
}

// The deepest pipelines that leave room for one, two and three blocks in a processor.
std::vector<int> stage_counts(WgmmaTactic tactic, int most, const Target& target) {
  std::vector<int> counts;
  int resident = 0;
  for (tactic.stages = most; tactic.stages >= std::min(most, 3) && resident < 3; --tactic.stages) {
    if (tactic.resident_blocks(target) > resident) counts.push_back(tactic.stages);
    resident = tactic.resident_blocks(target);
  }
  return counts;
}

}  // namespace

std::vector<Tactic> wgmma_matmul_tactics(const Group& group, const StepContext& context) {
  const Product product(group, context.graph());
  if (size_of(product.type) > 2 || !product.depth.is_constant() || product.depth == 0 ||
      !(product.quantized || right_layout(product)) ||
      !(product.window ? WindowSource::can_copy(product) : left_layout(product).has_value())) {
    return {};
  }
  const Target& target = context.target();
  const auto typical = [&](const Dim& size) {
    return static_cast<double>(std::max<int64_t>(context.typical(size), 1));
  };
  const auto steps = static_cast<int>(ceil_div(product.depth, product.row_elements()).constant());

  std::vector<Tactic> tactics;
  for (WarpRoles roles : {WarpRoles{1}, WarpRoles{2}, WarpRoles{2, true}}) {
    roles.expands = product.quantized != nullptr;
    for (const int row_tiles : {1, 2}) {
      for (const int columns : {16, 32, 48, 64, 96, 128, 192, 256}) {
        WgmmaTactic tactic{row_tiles, columns, roles};
        const double tiles = typical(product.batch) * std::ceil(typical(product.rows) / tactic.rows()) *
                             std::ceil(typical(product.columns) / columns);
        if (tactic.accumulators() > 128 || (roles.take_turns && tiles <= target.processors)) continue;
        for (const int splits : {1, 2, 4, 8}) {
          if (splits > 1 && (roles.take_turns || steps % splits != 0 || splits > 4 * roles.consumers ||
                             tiles * splits > 2 * target.processors))
            continue;
          tactic.splits = splits;
          const int most = tiles * splits <= target.processors || splits > 1 ? std::clamp(steps / splits, 2, 12) : 8;
          for (const int stages : stage_counts(tactic, most, target)) {
            tactic.stages = stages;
            const std::string family = format("wgmma tile={}x{} consumers={}{} split={}", tactic.rows(), columns,
                                              roles.consumers, roles.take_turns ? " turns" : "", splits);
            tactics.push_back(
                {format("{} stages={}", family, stages), estimate_cycles(tactic, tiles, steps, group, target),
                 [&group, tactic](StepContext& step) { WgmmaMatMul(group, tactic, step).generate(); }, family});
          }
        }
      }
    }
  }
  return tactics;
}

}  // namespace kiln
