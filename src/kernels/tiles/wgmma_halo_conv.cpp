// A convolution by patches, on wgmma and tensor copies.
#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "kernels/tiles/families.hpp"
#include "kernels/tiles/patches.hpp"
#include "kernels/tiles/tensor_source.hpp"
#include "kernels/tiles/warp_roles.hpp"
#include "ptx/pipeline.hpp"
#include "ptx/threads.hpp"
#include "ptx/wgmma.hpp"

namespace kiln {
namespace {

using ptx::Value;

constexpr int kSquare = 8;  // a row tile is a square of pixels with this side
constexpr int kSwizzleBytes = 1024;

struct HaloTactic {
  int squares_down;  // of a warpgroup; those that share a patch are below each other
  int squares_across;
  int columns;
  WarpRoles roles;
  int patch_stages = 2;
  int weight_stages = 0;
  bool holds_weights = false;  // all of them, for the block's whole life

  int taps = 0;
  int extra_height = 0;
  int extra_width = 0;

  int row_tiles() const { return squares_down * squares_across; }
  int height() const { return kSquare * squares_down * roles.sharers(); }
  int width() const { return kSquare * squares_across; }
  int line_bytes() const { return (width() + extra_width) * ptx::kSwizzledRowBytes; }
  int patch_bytes() const { return (height() + extra_height) * line_bytes(); }
  int patch_pitch() const { return static_cast<int>(round_up(patch_bytes(), kSwizzleBytes)); }
  int weight_bytes() const { return columns * ptx::kSwizzledRowBytes; }
  int buffer_bytes() const { return patch_stages * patch_pitch() + weight_stages * weight_bytes(); }
  int shared_bytes() const { return buffer_bytes() + ptx::StageRing::bytes_for(patch_stages + weight_stages); }
};

MatrixLayout weight_layout(const Product& product) {
  return {product.right.value, 0, product.depth, product.columns, product.depth};
}

Shape tile_grid(const Product& product, const HaloTactic& tactic) {
  return patch_grid(product, tactic.height(), tactic.width(), tactic.columns);
}

class HaloConv {
 public:
  HaloConv(const Group& group, const HaloTactic& tactic, StepContext& context)
      : group_(group),
        tactic_(tactic),
        product_(group, context.graph()),
        window_(*product_.window),
        kernel_(context),
        grid_(tile_grid(product_, tactic)),
        blocks_(min(product(grid_), context.target().processors)),
        chunks_(static_cast<int>(window_.channels.constant() / product_.row_elements())),
        run_(weight_layout(product_).reachable_run(longest_run(tactic.columns))),
        weights_(kernel_, weight_layout(product_), tactic.columns, run_),
        patch_ring_(ptx::shared_memory() + tactic.buffer_bytes(), tactic.patch_stages),
        weight_ring_(ptx::shared_memory() + (tactic.buffer_bytes() + ptx::StageRing::bytes_for(tactic.patch_stages)),
                     tactic.weight_stages),
        schedule_(kernel_, tactic.roles, product(grid_), blocks_, ptx::block_index()) {
    TensorMapArgument map = input_map(product_, context);
    map.box = {product_.row_elements(), tactic.width() + tactic.extra_width, tactic.height() + tactic.extra_height, 1};
    input_map_ = kernel_.tensor_map(map);
  }

  void generate() {
    ptx::let_next_kernel_start();
    const auto set_up = [&] {
      ptx::prefetch_tensor_map(weights_.map());
      ptx::prefetch_tensor_map(input_map_);
      patch_ring_.initialize(4 * tactic_.roles.sharers());
      weight_ring_.initialize(4 * tactic_.roles.sharers());
    };
    schedule_.divide_roles(set_up, [&] { produce(); });
    for (int stage = 0; tactic_.holds_weights && stage < tactic_.weight_stages; ++stage)
      weight_ring_.wait_until_full(stage);
    ptx::wait_for_previous_kernel();
    schedule_.for_own_tiles([&](const Value& tile, const Value& ordinal) { consume(tile, ordinal); });
    kernel_.launch("conv", {{blocks_, 1, 1}, tactic_.roles.threads(), tactic_.shared_bytes()});
  }

 private:
  ptx::Address patch_in(const Value& turn) const {
    return ptx::shared_memory() + patch_ring_.stage_of(turn) * tactic_.patch_pitch();
  }

  ptx::Address weights_in(const Value& turn) const {
    return ptx::shared_memory() + weight_ring_.stage_of(turn) * tactic_.weight_bytes() +
           tactic_.patch_stages * tactic_.patch_pitch();
  }

  void copy_weights(const Value& first_filter, const Value& chunk, const Value& tap, const Value& turn) {
    weight_ring_.expect(turn, tactic_.weight_bytes());
    ptx::copy_box(weights_in(turn), weights_.map(),
                  weights_.coordinates(0, first_filter, (tap * chunks_ + chunk) * product_.row_elements()),
                  weight_ring_.arrival(turn));
  }

  void produce() {
    const bool is_weight = kernel_.context().graph()[product_.right.value].kind == ValueKind::Weight;
    if (!is_weight) ptx::wait_for_previous_kernel();
    if (tactic_.holds_weights) {
      ptx::for_range(0, tactic_.weight_stages, 1,
                     [&](const Value& turn) { copy_weights(0, turn / tactic_.taps, turn % tactic_.taps, turn); });
    }
    ptx::wait_for_previous_kernel();

    schedule_.for_each_tile([&](const Value& number, const Value& ordinal) {
      const ptx::Values tile = kernel_.unflatten(number, grid_);
      const Value top = tile[1] * tactic_.height() - kernel_.size(window_.conv.pads[0]);
      const Value left = tile[2] * tactic_.width() - kernel_.size(window_.conv.pads[1]);
      ptx::for_range(0, chunks_, 1, [&](const Value& chunk) {
        const Value turn = ordinal * chunks_ + chunk;
        patch_ring_.wait_until_free(turn);
        patch_ring_.expect(turn, tactic_.patch_bytes());
        ptx::copy_box(patch_in(turn), input_map_, ptx::Values{chunk * product_.row_elements(), left, top, tile[0]},
                      patch_ring_.arrival(turn));
        if (tactic_.holds_weights) return;
        ptx::for_range(0, tactic_.taps, 1, [&](const Value& tap) {
          weight_ring_.wait_until_free(turn * tactic_.taps + tap);
          copy_weights(tile[3] * tactic_.columns, chunk, tap, turn * tactic_.taps + tap);
        });
      });
    });
  }

  void multiply_tap(const ptx::Accumulators& sums, const ptx::Address& own_patch, const Value& tap,
                    const ptx::Address& weights) const {
    const Value across = tap % window_.size[1].constant();
    const Value down = tap / window_.size[1].constant();
    const ptx::MatrixDescriptor patch(own_patch + (down * (window_.conv.dilations[0] * tactic_.line_bytes()) +
                                                   across * (window_.conv.dilations[1] * ptx::kSwizzledRowBytes)),
                                      tactic_.line_bytes());
    const ptx::MatrixDescriptor right(weights);
    for (int step = 0; step < ptx::kStepsPerRow; ++step) {
      for (int square = 0; square < tactic_.row_tiles(); ++square) {
        const int corner = kSquare * (square / tactic_.squares_across * tactic_.line_bytes() +
                                      square % tactic_.squares_across * ptx::kSwizzledRowBytes);
        ptx::multiply_async(sums, square, patch.advanced(corner + step * ptx::kStepBytes),
                            right.advanced(step * ptx::kStepBytes), product_.type);
      }
    }
  }

  // Each release comes one group of products late, when the reads that it covers are known to be over.
  void multiply_chunk(const ptx::Accumulators& sums, const Value& turn, const Value& chunk) const {
    const ptx::Address patch =
        patch_in(turn) + schedule_.share() * (kSquare * tactic_.squares_down * tactic_.line_bytes());
    patch_ring_.wait_until_full(turn);
    // Unrolled, the taps would take the assembler a second.
    ptx::for_range(0, tactic_.taps, 1, [&](const Value& tap) {
      const Value weight_turn = (tactic_.holds_weights ? chunk : turn) * tactic_.taps + tap;
      if (!tactic_.holds_weights) weight_ring_.wait_until_full(weight_turn);
      ptx::begin_products();
      multiply_tap(sums, patch, tap, weights_in(weight_turn));
      ptx::commit_products();
      ptx::wait_for_products(1);
      patch_ring_.release(ptx::max(turn - 1, 0), (tap == 0) & (chunk > 0));
      if (!tactic_.holds_weights) weight_ring_.release(ptx::max(weight_turn - 1, 0), tap + chunk > 0);
    });
  }

  Epilogue::Row locate_pixel(const ptx::Values& tile, int own_row) {
    const int square = own_row / 2;
    const Value y = tile[1] * tactic_.height() + schedule_.share() * (kSquare * tactic_.squares_down) +
                    schedule_.warp() % 4 * 2 + (square / tactic_.squares_across * kSquare + own_row % 2);
    const Value x = tile[2] * tactic_.width() + ptx::lane_index() / 4 + square % tactic_.squares_across * kSquare;
    return row_of_pixel(kernel_, window_, tile[0], y, x, tactic_.height(), tactic_.width());
  }

  void consume(const Value& number, const Value& ordinal) {
    const ptx::Values tile = kernel_.unflatten(number, grid_);
    const int column_tiles = tactic_.columns / ptx::kMmaColumns;
    const int accumulators = 4 * tactic_.row_tiles() * column_tiles;
    const auto make_epilogue = [&] {
      return Epilogue(
          kernel_, group_,
          {1, tactic_.columns, tactic_.row_tiles(), column_tiles, run_, 0, accumulators > 96 ? 16 : accumulators}, 0,
          Epilogue::RowFinder([&](int own_row) { return locate_pixel(tile, own_row); }), tile[3] * tactic_.columns);
    };
    Epilogue epilogue = make_epilogue();
    if (accumulators <= 64) epilogue.preload(ExpressionWriter::Sources::All);

    const ptx::Accumulators sums(tactic_.row_tiles(), column_tiles, ptx::sum_type(product_.type));
    schedule_.await_turn(ordinal);
    ptx::for_range(0, chunks_, 1, [&](const Value& chunk) {
      if (accumulators > 64) ptx::if_then(chunk == chunks_ - 1, [&] { make_epilogue().prefetch(); });
      multiply_chunk(sums, ordinal * chunks_ + chunk, chunk);
    });
    schedule_.pass_turn(number);
    ptx::wait_for_products(0);
    patch_ring_.release((ordinal + 1) * chunks_ - 1);
    if (!tactic_.holds_weights) weight_ring_.release((ordinal + 1) * (chunks_ * tactic_.taps) - 1);
    epilogue.write(sums);
  }

  const Group& group_;
  HaloTactic tactic_;
  Product product_;
  const Window& window_;
  KernelWriter kernel_;
  Shape grid_;
  Dim blocks_;
  int chunks_;  // of 64 channels
  int run_;
  MatrixSource weights_;
  Value input_map_;
  ptx::StageRing patch_ring_;
  ptx::StageRing weight_ring_;
  TileSchedule schedule_;
};

// Fills shared memory with stages. False if too few fit.
bool choose_stages(HaloTactic& tactic, const Product& product, const Target& target) {
  const auto fits = [&] { return tactic.shared_bytes() <= target.shared_bytes_per_block; };
  const auto grow = [&](int& stages, int most) {
    while (stages < most && fits()) ++stages;
    if (!fits()) --stages;
  };
  tactic.weight_stages = static_cast<int>(std::min<int64_t>(product.depth.constant() / product.row_elements(), 1000));
  constexpr int kMostHeldStages = 22;  // each has two barriers, of which the simulated driver tracks only so many
  tactic.holds_weights =
      provably_le(product.columns, tactic.columns) && tactic.weight_stages <= kMostHeldStages && fits();
  if (!tactic.holds_weights) tactic.weight_stages = 4;
  if (!fits()) return false;
  grow(tactic.holds_weights ? tactic.patch_stages : tactic.weight_stages, tactic.holds_weights ? 6 : 9);
  return true;
}

double estimate_cycles(const HaloTactic& tactic, const Product& product, const Group& group,
                       const StepContext& context) {
  constexpr double kStartLatency = 2600;
  constexpr double kL2BytesPerCycle = 58;
  constexpr double kMemoryBytesPerCycle = 16;
  const double per_processor = std::ceil(
      static_cast<double>(context.typical(kiln::product(tile_grid(product, tactic)))) / context.target().processors);
  const double chunks = static_cast<double>(product.window->channels.constant()) / product.row_elements();
  const double products =
      tactic.taps * (wgmma_cycles(tactic.row_tiles() * tactic.roles.sharers(), tactic.columns) + 10);
  const double copies = tactic.patch_bytes() / kMemoryBytesPerCycle +
                        (tactic.holds_weights ? 0 : tactic.taps * tactic.weight_bytes() / kL2BytesPerCycle);
  const double main = chunks * std::pow(std::pow(products, 5) + std::pow(copies, 5), 0.2);
  const double epilogue =
      epilogue_cycles(group, tactic.height() * tactic.width(), tactic.columns, tactic.roles.sharers());
  const double exposed =
      tactic.roles.take_turns ? std::max(epilogue - main, 0.0) * 0.7 + std::min(epilogue, main) * 0.15 : epilogue;
  return kStartLatency + per_processor * main + (per_processor - 1) * exposed + epilogue;
}

}  // namespace

std::vector<Tactic> wgmma_halo_tactics(const Group& group, const StepContext& context) {
  const Product product(group, context.graph());
  if (!suits_patches(product) || size_of(product.type) > 2 ||
      !product.window->channels.is_multiple_of(product.row_elements()))
    return {};
  const Window& window = *product.window;
  std::vector<Tactic> tactics;
  for (const WarpRoles roles : {WarpRoles{2}, WarpRoles{2, true}}) {
    for (const auto& [down, across] : {std::pair{1, 1}, std::pair{1, 2}, std::pair{2, 2}}) {
      for (const int columns : {8, 16, 32, 64, 128, 256}) {
        HaloTactic tactic{down, across, columns, roles};
        tactic.taps = static_cast<int>(kiln::product(window.size).constant());
        tactic.extra_height = halo_of(window, 0);
        tactic.extra_width = halo_of(window, 1);
        if (tactic.row_tiles() * columns > 256 || !choose_stages(tactic, product, context.target())) continue;
        const std::string name = format("halo patch={}x{} filters={} {}{}", tactic.height(), tactic.width(), columns,
                                        roles.take_turns ? "turns" : "shared", tactic.holds_weights ? " held" : "");
        tactics.push_back({name, estimate_cycles(tactic, product, group, context),
                           [&group, tactic](StepContext& step) { HaloConv(group, tactic, step).generate(); }, name});
      }
    }
  }
  return tactics;
}

}  // namespace kiln
