// A convolution by patches, on wgmma and tensor copies.
#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "kernels/families/families.hpp"
#include "kernels/loops/warp_roles.hpp"
#include "kernels/sources/patches.hpp"
#include "kernels/sources/tensor_source.hpp"
#include "ptx/pipeline.hpp"
#include "ptx/threads.hpp"
#include "ptx/wgmma.hpp"

namespace kiln {
namespace {

using ptx::Value;

constexpr int kSquare = 8;  // a row tile is a square of pixels with this side
constexpr int kSwizzleBytes = 1024;

struct HaloTiling : HaloConfig {
  HaloTiling(const HaloConfig& config, const Window& window)
      : HaloConfig(config),
        taps(static_cast<int>(product(window.size).constant())),
        extra_height(halo_of(window, 0)),
        extra_width(halo_of(window, 1)) {}

  int row_tiles() const { return squares_down * squares_across; }
  int height() const { return kSquare * squares_down * roles.sharers(); }
  int width() const { return kSquare * squares_across; }
  int line_bytes() const { return (width() + extra_width) * ptx::kSwizzledRowBytes; }
  int patch_bytes() const { return (height() + extra_height) * line_bytes(); }
  int patch_pitch() const { return static_cast<int>(round_up(patch_bytes(), kSwizzleBytes)); }
  int weight_bytes() const { return columns * ptx::kSwizzledRowBytes; }
  int shared_bytes() const {
    return patch_stages * patch_pitch() + weight_stages * weight_bytes() +
           ptx::StageRing::bytes_for(patch_stages + weight_stages);
  }

  int taps;
  int extra_height;
  int extra_width;
};

MatrixLayout weight_layout(const Product& product) {
  return {product.right.value, 0, product.depth, product.columns, product.depth};
}

Shape tile_grid(const Product& product, const HaloTiling& tiling) {
  return patch_grid(product, tiling.height(), tiling.width(), tiling.columns);
}

class HaloConv {
 public:
  HaloConv(const HaloConfig& config, const Resources& resources, StepContext& context)
      : product_(context),
        window_(*product_.window),
        tiling_(config, window_),
        frame_(context, resources),
        grid_(tile_grid(product_, tiling_)),
        blocks_(min(product(grid_), context.machine().processors)),
        chunks_(static_cast<int>(window_.channels.constant() / product_.row_elements())),
        run_(weight_layout(product_).reachable_run(longest_run(tiling_.columns))),
        weights_(frame_, weight_layout(product_), tiling_.columns, run_),
        patches_(frame_.allocate(tiling_.patch_stages * tiling_.patch_pitch())),
        weight_tiles_(frame_.allocate(tiling_.weight_stages * tiling_.weight_bytes())),
        patch_ring_(frame_.allocate(ptx::StageRing::bytes_for(tiling_.patch_stages)), tiling_.patch_stages),
        weight_ring_(frame_.allocate(ptx::StageRing::bytes_for(tiling_.weight_stages)), tiling_.weight_stages),
        schedule_(frame_, tiling_.roles, product(grid_), blocks_, ptx::block_index()) {
    TensorMapArgument map = input_map(product_, context);
    map.box = {product_.row_elements(), tiling_.width() + tiling_.extra_width, tiling_.height() + tiling_.extra_height,
               1};
    input_map_ = frame_.tensor_map(map);
  }

  void generate() {
    const auto set_up = [&] {
      ptx::prefetch_tensor_map(weights_.map());
      ptx::prefetch_tensor_map(input_map_);
      patch_ring_.initialize(4 * tiling_.roles.sharers());
      weight_ring_.initialize(4 * tiling_.roles.sharers());
    };
    schedule_.divide_roles(set_up, [&] { produce(); });
    for (int stage = 0; tiling_.holds_weights && stage < tiling_.weight_stages; ++stage)
      weight_ring_.wait_until_full(stage);
    Frame::wait_for_previous_kernel();
    schedule_.for_own_tiles([&](const Value& tile, const Value& ordinal) { consume(tile, ordinal); });
    frame_.finish("conv", {blocks_, 1, 1});
  }

 private:
  ptx::Address patch_in(const Value& turn) const {
    return patches_ + patch_ring_.stage_of(turn) * tiling_.patch_pitch();
  }

  ptx::Address weights_in(const Value& turn) const {
    return weight_tiles_ + weight_ring_.stage_of(turn) * tiling_.weight_bytes();
  }

  void copy_weights(const Value& first_filter, const Value& chunk, const Value& tap, const Value& turn) {
    weight_ring_.expect(turn, tiling_.weight_bytes());
    ptx::copy_box(weights_in(turn), weights_.map(),
                  weights_.coordinates(0, first_filter, (tap * chunks_ + chunk) * product_.row_elements()),
                  weight_ring_.arrival(turn));
  }

  void produce() {
    const bool is_weight = frame_.context().graph()[product_.right.value].kind == ValueKind::Weight;
    if (!is_weight) Frame::wait_for_previous_kernel();
    if (tiling_.holds_weights) {
      ptx::for_range(0, tiling_.weight_stages, 1,
                     [&](const Value& turn) { copy_weights(0, turn / tiling_.taps, turn % tiling_.taps, turn); });
    }
    Frame::wait_for_previous_kernel();

    schedule_.for_each_tile([&](const Value& number, const Value& ordinal) {
      const ptx::Values tile = frame_.unflatten(number, grid_);
      const Value top = tile[1] * tiling_.height() - frame_.size(window_.conv.pads[0]);
      const Value left = tile[2] * tiling_.width() - frame_.size(window_.conv.pads[1]);
      ptx::for_range(0, chunks_, 1, [&](const Value& chunk) {
        const Value turn = ordinal * chunks_ + chunk;
        patch_ring_.wait_until_free(turn);
        patch_ring_.expect(turn, tiling_.patch_bytes());
        ptx::copy_box(patch_in(turn), input_map_, ptx::Values{chunk * product_.row_elements(), left, top, tile[0]},
                      patch_ring_.arrival(turn));
        if (tiling_.holds_weights) return;
        ptx::for_range(0, tiling_.taps, 1, [&](const Value& tap) {
          weight_ring_.wait_until_free(turn * tiling_.taps + tap);
          copy_weights(tile[3] * tiling_.columns, chunk, tap, turn * tiling_.taps + tap);
        });
      });
    });
  }

  void multiply_tap(const ptx::Accumulators& sums, const ptx::Address& own_patch, const Value& tap,
                    const ptx::Address& weights) const {
    const Value across = tap % window_.size[1].constant();
    const Value down = tap / window_.size[1].constant();
    const ptx::MatrixDescriptor patch(own_patch + (down * (window_.conv.dilations[0] * tiling_.line_bytes()) +
                                                   across * (window_.conv.dilations[1] * ptx::kSwizzledRowBytes)),
                                      tiling_.line_bytes());
    const ptx::MatrixDescriptor right(weights);
    for (int step = 0; step < ptx::kStepsPerRow; ++step) {
      for (int square = 0; square < tiling_.row_tiles(); ++square) {
        const int corner = kSquare * (square / tiling_.squares_across * tiling_.line_bytes() +
                                      square % tiling_.squares_across * ptx::kSwizzledRowBytes);
        ptx::multiply_async(sums, square, patch.advanced(corner + step * ptx::kStepBytes),
                            right.advanced(step * ptx::kStepBytes), product_.type);
      }
    }
  }

  // Each release comes one group of products late, when the reads that it covers are known to be over.
  void multiply_chunk(const ptx::Accumulators& sums, const Value& turn, const Value& chunk) const {
    const ptx::Address patch =
        patch_in(turn) + schedule_.share() * (kSquare * tiling_.squares_down * tiling_.line_bytes());
    patch_ring_.wait_until_full(turn);
    // Unrolled, the taps would take the assembler a second.
    ptx::for_range(0, tiling_.taps, 1, [&](const Value& tap) {
      const Value weight_turn = (tiling_.holds_weights ? chunk : turn) * tiling_.taps + tap;
      if (!tiling_.holds_weights) weight_ring_.wait_until_full(weight_turn);
      ptx::begin_products();
      multiply_tap(sums, patch, tap, weights_in(weight_turn));
      ptx::commit_products();
      ptx::wait_for_products(1);
      patch_ring_.release(ptx::max(turn - 1, 0), (tap == 0) & (chunk > 0));
      if (!tiling_.holds_weights) weight_ring_.release(ptx::max(weight_turn - 1, 0), tap + chunk > 0);
    });
  }

  Epilogue::Row locate_pixel(const ptx::Values& tile, int own_row) {
    const int square = own_row / 2;
    const Value y = tile[1] * tiling_.height() + schedule_.share() * (kSquare * tiling_.squares_down) +
                    schedule_.warp() % 4 * 2 + (square / tiling_.squares_across * kSquare + own_row % 2);
    const Value x = tile[2] * tiling_.width() + ptx::lane_index() / 4 + square % tiling_.squares_across * kSquare;
    return row_of_pixel(frame_, window_, tile[0], y, x, tiling_.height(), tiling_.width());
  }

  void consume(const Value& number, const Value& ordinal) {
    const ptx::Values tile = frame_.unflatten(number, grid_);
    const int column_tiles = tiling_.columns / ptx::kMmaColumns;
    const int accumulators = 4 * tiling_.row_tiles() * column_tiles;
    if (accumulators > 96) ptx::compute_each_address();
    const auto make_epilogue = [&] {
      return Epilogue(
          frame_,
          {1, tiling_.columns, tiling_.row_tiles(), column_tiles, run_, 0, accumulators > 96 ? 16 : accumulators}, 0,
          Epilogue::RowFinder([&](int own_row) { return locate_pixel(tile, own_row); }), tile[3] * tiling_.columns);
    };
    Epilogue epilogue = make_epilogue();
    if (accumulators <= 64) epilogue.preload(ExpressionWriter::Sources::All);

    const ptx::Accumulators sums(tiling_.row_tiles(), column_tiles, ptx::sum_type(product_.type));
    schedule_.await_turn(ordinal);
    ptx::for_range(0, chunks_, 1, [&](const Value& chunk) {
      if (accumulators > 64) ptx::if_then(chunk == chunks_ - 1, [&] { make_epilogue().prefetch(); });
      multiply_chunk(sums, ordinal * chunks_ + chunk, chunk);
    });
    schedule_.pass_turn(number);
    ptx::wait_for_products(0);
    patch_ring_.release((ordinal + 1) * chunks_ - 1);
    if (!tiling_.holds_weights) weight_ring_.release((ordinal + 1) * (chunks_ * tiling_.taps) - 1);
    epilogue.write(sums, slot_in_patch(frame_, grid_, number, schedule_.share() * 4 + schedule_.warp() % 4,
                                       4 * tiling_.roles.sharers()));
  }

  Product product_;
  const Window& window_;
  HaloTiling tiling_;
  Frame frame_;
  Shape grid_;
  Dim blocks_;
  int chunks_;  // of 64 channels
  int run_;
  MatrixSource weights_;
  Value input_map_;
  ptx::Address patches_;
  ptx::Address weight_tiles_;
  ptx::StageRing patch_ring_;
  ptx::StageRing weight_ring_;
  TileSchedule schedule_;
};

// Fills shared memory with stages. False if too few fit.
bool choose_stages(HaloTiling& tiling, const Product& product, const Target& target) {
  const auto fits = [&] { return tiling.shared_bytes() <= target.shared_bytes_per_block; };
  const auto grow = [&](int& stages, int most) {
    while (stages < most && fits()) ++stages;
    if (!fits()) --stages;
  };
  tiling.weight_stages = static_cast<int>(std::min<int64_t>(product.depth.constant() / product.row_elements(), 1000));
  constexpr int kMostHeldStages = 22;  // each has two barriers, of which the simulated driver tracks only so many
  tiling.holds_weights =
      provably_le(product.columns, tiling.columns) && tiling.weight_stages <= kMostHeldStages && fits();
  if (!tiling.holds_weights) tiling.weight_stages = 4;
  if (!fits()) return false;
  grow(tiling.holds_weights ? tiling.patch_stages : tiling.weight_stages, tiling.holds_weights ? 6 : 9);
  return true;
}

Resources resources_of(const HaloTiling& tiling, const Product& product, const EpilogueCost& epilogue,
                       const StepContext& context, const Resources& footprint) {
  constexpr double kTapInstructions = 24;
  constexpr double kTileInstructions = 80;
  const int accumulators = tiling.row_tiles() * tiling.columns / 2;
  const int warps = 4 * tiling.roles.sharers();
  // One block stays on each processor, and may have all its registers.
  Resources resources = with_roles(footprint, tiling.roles, register_limit(tiling.roles, 1, context.machine()),
                                   tiling.shared_bytes(), product.type);
  resources.blocks = context.count(kiln::product(tile_grid(product, tiling)));
  resources.persistent_tiles = tiling.roles.consumers / tiling.roles.sharers();
  resources.turns = context.count(product.depth) / product.row_elements();
  resources.turns_ahead = tiling.holds_weights ? tiling.taps * (tiling.patch_stages - 1) : tiling.weight_stages - 1;
  resources.turn =
      work_of_warpgroup_products(tiling.row_tiles() * tiling.roles.sharers(), tiling.columns, product.type) +
      work_of_tensor_copies(static_cast<double>(tiling.patch_bytes()) / tiling.taps +
                            (tiling.holds_weights ? 0 : tiling.weight_bytes())) +
      Work{.instructions = kTapInstructions * warps, .trips = 1};
  resources.once = epilogue.of_tile(tiling.height() * tiling.width(), tiling.columns, accumulators) +
                   Work{.instructions = kTileInstructions * warps, .trips = 1};
  return resources;
}

}  // namespace

std::vector<Tactic> wgmma_halo_tactics(const StepContext& context) {
  const Product product(context);
  if (!context.may_use_warpgroups() || !suits_patches(product) || size_of(product.type) > 2 ||
      !product.window->channels.is_multiple_of(product.row_elements())) {
    return {};
  }
  const Resources footprint = context.footprint();
  const EpilogueCost epilogue(context);
  std::vector<Tactic> tactics;
  for (const WarpRoles roles : {WarpRoles{2}, WarpRoles{2, true}}) {
    for (const auto& [down, across] : {std::pair{1, 1}, std::pair{1, 2}, std::pair{2, 2}}) {
      for (const int columns : {8, 16, 32, 64, 128, 256}) {
        HaloTiling tiling({down, across, columns, roles}, *product.window);
        if (tiling.row_tiles() * columns <= 256 && choose_stages(tiling, product, context.target()))
          tactics.push_back({HaloConfig(tiling), resources_of(tiling, product, epilogue, context, footprint)});
      }
    }
  }
  return tactics;
}

TacticName describe(const HaloConfig& config) {
  return {format("halo patch={}x{} filters={} {}{}", kSquare * config.squares_down * config.roles.sharers(),
                 kSquare * config.squares_across, config.columns, config.roles.take_turns ? "turns" : "shared",
                 config.holds_weights ? " held" : "")};
}

void generate(const HaloConfig& config, const Resources& resources, StepContext& context) {
  HaloConv(config, resources, context).generate();
}

}  // namespace kiln
