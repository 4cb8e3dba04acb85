#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/limits.hpp"
#include "kernels/loops/flash_loop.hpp"
#include "kernels/loops/warp_roles.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "kernels/sources/tensor_source.hpp"
#include "ptx/pipeline.hpp"
#include "ptx/threads.hpp"
#include "ptx/wgmma.hpp"

namespace kiln {
namespace {

using ptx::Value;

// Heads are cut into blocks of 64 elements, each a tile of its own.
struct FlashTiling : WgmmaFlashConfig {
  FlashTiling(const WgmmaFlashConfig& config, const StepContext& context)
      : WgmmaFlashConfig(config),
        attention(std::get<Attention>(context.anchor().primitive)),
        head_blocks(static_cast<int>(ceil_div(attention.head_size, ptx::kSwizzledRowElements).constant())),
        channels(static_cast<int>(context.group().extents[kColumnAxis].constant())) {}

  int rows() const { return roles.consumers * ptx::kWarpgroupRows; }
  int channel_blocks() const { return (channels + ptx::kSwizzledRowElements - 1) / ptx::kSwizzledRowElements; }
  int query_block_bytes() const { return rows() * ptx::kSwizzledRowBytes; }
  int block_bytes() const { return keys * ptx::kSwizzledRowBytes; }
  int shared_bytes() const {
    return head_blocks * query_block_bytes() + stages * (head_blocks + channel_blocks()) * block_bytes() +
           ptx::StageRing::bytes_for(2 * stages + 1);
  }
  int registers() const { return channels / 2 + keys / 2 + (overlaps ? keys / 4 + 24 : 0) + 32; }
  int resident_blocks(const Target& target) const {
    return kiln::resident_blocks(roles, registers(), shared_bytes(), target);
  }

  const Attention& attention;
  int head_blocks;
  int channels;
};

std::optional<MatrixLayout> layout_of(const StepContext& context, const Expr& operand, int row_axis, int inner_axis) {
  const Shape extents = loop_extents(context.graph(), context.anchor());
  Index row_start = axes_of(extents);
  row_start[inner_axis] = 0;
  return MatrixLayout::of(operand.id(), offset_of(context.graph(), operand).at(row_start), row_axis, extents[row_axis],
                          extents[inner_axis]);
}

class WgmmaAttention {
 public:
  WgmmaAttention(const WgmmaFlashConfig& config, const Resources& resources, StepContext& context)
      : tiling_(config, context),
        attention_(tiling_.attention),
        frame_(context, resources),
        grid_{context.group().extents[kBatchAxis], ceil_div(context.group().extents[kRowAxis], tiling_.rows())},
        queries_(frame_, *layout_of(context, attention_.query, kRowAxis, kHeadAxis), tiling_.rows()),
        keys_(frame_, *layout_of(context, attention_.key, kKeyAxis, kHeadAxis), tiling_.keys),
        values_(frame_, *layout_of(context, attention_.value, kKeyAxis, kColumnAxis), tiling_.keys),
        query_tiles_(frame_.allocate(tiling_.head_blocks * tiling_.query_block_bytes())),
        key_tiles_(frame_.allocate(tiling_.stages * tiling_.head_blocks * tiling_.block_bytes())),
        value_tiles_(frame_.allocate(tiling_.stages * tiling_.channel_blocks() * tiling_.block_bytes())),
        query_ring_(frame_.allocate(ptx::StageRing::bytes_for(1)), 1),
        key_ring_(frame_.allocate(ptx::StageRing::bytes_for(tiling_.stages)), tiling_.stages),
        value_ring_(frame_.allocate(ptx::StageRing::bytes_for(tiling_.stages)), tiling_.stages),
        schedule_(frame_, tiling_.roles, product(grid_), product(grid_), ptx::block_index()),
        block_(locate_queries(frame_, grid_)) {}

  void generate() {
    const auto set_up = [&] {
      for (const MatrixSource* source : {&queries_, &keys_, &values_}) ptx::prefetch_tensor_map(source->map());
      for (const ptx::StageRing* ring : {&query_ring_, &key_ring_, &value_ring_})
        ring->initialize(4 * tiling_.roles.consumers);
    };
    schedule_.divide_roles(set_up, [&] { produce(); });
    Frame::wait_for_previous_kernel();
    consume();
    frame_.finish("attention", {product(grid_), 1, 1}, {tiling_.resident_blocks(frame_.context().target())});
  }

 private:
  ptx::Address keys_in(const Value& turn) const {
    return key_tiles_ + key_ring_.stage_of(turn) * (tiling_.head_blocks * tiling_.block_bytes());
  }
  ptx::Address values_in(const Value& turn) const {
    return value_tiles_ + value_ring_.stage_of(turn) * (tiling_.channel_blocks() * tiling_.block_bytes());
  }
  Value first_key_of(const Value& turn) const { return (first_tile_ + turn) * tiling_.keys; }
  FlashLoop::Keys keys_of(const Value& turn) const { return {first_key_of(turn), tiling_.keys, tiling_.keys}; }

  // Each role does so for itself, once it may load.
  void find_turns() {
    const KeyRange keys = unmasked_keys(frame_, block_[0], block_[1] * tiling_.rows(), tiling_.rows());
    first_tile_ = keys.first / tiling_.keys;
    turns_ = (keys.end + (tiling_.keys - 1)) / tiling_.keys - first_tile_;
  }

  void copy_blocks(const MatrixSource& source, const ptx::StageRing& ring, const Value& turn, const ptx::Address& to,
                   const Value& first_row, int blocks, int block_bytes) const {
    ring.wait_until_free(turn);
    ring.expect(turn, blocks * block_bytes);
    for (int block = 0; block < blocks; ++block) {
      ptx::copy_box(to + block * block_bytes, source.map(),
                    source.coordinates(block_[0], first_row, block * ptx::kSwizzledRowElements), ring.arrival(turn));
    }
  }

  void produce() {
    Frame::wait_for_previous_kernel();
    find_turns();
    copy_blocks(queries_, query_ring_, 0, query_tiles_, block_[1] * tiling_.rows(), tiling_.head_blocks,
                tiling_.query_block_bytes());
    ptx::for_range(0, turns_, 1, [&](const Value& turn) {
      copy_blocks(keys_, key_ring_, turn, keys_in(turn), first_key_of(turn), tiling_.head_blocks,
                  tiling_.block_bytes());
      copy_blocks(values_, value_ring_, turn, values_in(turn), first_key_of(turn), tiling_.channel_blocks(),
                  tiling_.block_bytes());
    });
  }

  void start_scores(const ptx::Accumulators& scores, const Value& turn) const {
    const ptx::MatrixDescriptor queries(query_tiles_ +
                                        schedule_.share() * (ptx::kWarpgroupRows * ptx::kSwizzledRowBytes));
    const ptx::MatrixDescriptor keys(keys_in(turn));
    key_ring_.wait_until_full(turn);
    ptx::begin_products();
    for (int step = 0; step * ptx::kStepBytes < 2 * attention_.head_size.constant(); ++step) {
      const int block = step / ptx::kStepsPerRow;
      const int within = step % ptx::kStepsPerRow * ptx::kStepBytes;
      ptx::multiply_async(scores, 0, queries.advanced(block * tiling_.query_block_bytes() + within),
                          keys.advanced(block * tiling_.block_bytes() + within), attention_.operand_type, step > 0);
    }
    ptx::commit_products();
  }

  ptx::Values as_weights(const ptx::Accumulators& scores) const {
    ptx::Values words;
    for (int step = 0; step < tiling_.keys / 16; ++step) {
      for (const Value& word : ptx::as_left(scores, step, attention_.operand_type)) words.push_back(word);
    }
    return words;
  }

  void start_outputs(const ptx::Accumulators& outputs, const ptx::Values& weights, const Value& turn) const {
    const ptx::MatrixDescriptor values(values_in(turn), 8 * ptx::kSwizzledRowBytes, tiling_.block_bytes());
    value_ring_.wait_until_full(turn);
    ptx::begin_products();
    for (int step = 0; step < tiling_.keys / 16; ++step) {
      ptx::multiply_async_transposed(outputs, 0, std::span(weights).subspan(4 * static_cast<size_t>(step), 4),
                                     values.advanced(step * 16 * ptx::kSwizzledRowBytes), attention_.operand_type);
    }
    ptx::commit_products();
  }

  void attend_in_order(FlashLoop& loop) const {
    ptx::for_range(0, turns_, 1, [&](const Value& turn) {
      const auto score = [&](const ptx::Accumulators& scores) {
        start_scores(scores, turn);
        ptx::wait_for_products(0);
        key_ring_.release(turn);
      };
      const auto accumulate = [&](const ptx::Accumulators& weights) {
        start_outputs(loop.outputs(), as_weights(weights), turn);
        ptx::wait_for_products(0);
        value_ring_.release(turn);
      };
      loop.attend(keys_of(turn), {score, accumulate});
    });
  }

  void attend_overlapped(FlashLoop& loop) const {
    OnlineSoftmax& softmax = loop.softmax();
    const ptx::Accumulators& outputs = loop.outputs();
    const ptx::Accumulators first(1, tiling_.keys / ptx::kMmaColumns);
    start_scores(first, 0);
    ptx::wait_for_products(0);
    key_ring_.release(0);
    loop.make_scores(first, keys_of(0));
    softmax.weigh(first);
    std::vector<ptx::Variable> held;
    ptx::Values weights;
    for (const Value& word : as_weights(first)) weights.push_back(held.emplace_back(word).storage());

    ptx::for_range(1, turns_, 1, [&](const Value& turn) {
      const ptx::Accumulators scores(1, tiling_.keys / ptx::kMmaColumns);
      start_scores(scores, turn);
      start_outputs(outputs, weights, turn - 1);
      ptx::wait_for_products(1);
      key_ring_.release(turn);
      loop.make_scores(scores, keys_of(turn));
      const OnlineSoftmax::Rescaling rescaling = softmax.weigh(scores);
      ptx::wait_for_products(0);
      value_ring_.release(turn - 1);
      OnlineSoftmax::rescale(outputs, rescaling);
      ptx::set_all(held, as_weights(scores));
    });
    start_outputs(outputs, weights, turns_ - 1);
    ptx::wait_for_products(0);
  }

  void consume() {
    const Value first_row = block_[1] * tiling_.rows() + schedule_.warp() * ptx::kMmaRows;
    FlashLoop loop(frame_, {block_[0], block_[1] * tiling_.rows(), tiling_.rows(), first_row, 1});
    find_turns();
    query_ring_.wait_until_full(0);
    if (tiling_.overlaps) {
      ptx::if_then(turns_ > 0, [&] { attend_overlapped(loop); });
    } else {
      attend_in_order(loop);
    }
    loop.finish();
    Epilogue(frame_, {tiling_.rows(), tiling_.channels, 1, loop.outputs().column_tiles(), 2}, block_[0], first_row, 0)
        .write(loop.outputs());
  }

  FlashTiling tiling_;
  const Attention& attention_;
  Frame frame_;
  Shape grid_;
  MatrixSource queries_;
  MatrixSource keys_;
  MatrixSource values_;
  ptx::Address query_tiles_;
  ptx::Address key_tiles_;
  ptx::Address value_tiles_;
  ptx::StageRing query_ring_;
  ptx::StageRing key_ring_;
  ptx::StageRing value_ring_;
  TileSchedule schedule_;
  ptx::Values block_;  // its batch, and its tile of queries
  Value first_tile_;   // of keys
  Value turns_;
};

Resources resources_of(const FlashTiling& tiling, const SoftmaxCost& softmax, const EpilogueCost& epilogue,
                       const StepContext& context, const Resources& footprint) {
  constexpr double kSetUpInstructions = 100;
  const Shape& extents = context.group().extents;
  const DType type = tiling.attention.operand_type;
  const double groups = tiling.roles.consumers;
  const double head = context.count(tiling.attention.head_size);
  Resources resources = with_roles(footprint, tiling.roles, tiling.registers(), tiling.shared_bytes(), type);
  resources.blocks = context.count(extents[kBatchAxis]) * std::ceil(context.count(extents[kRowAxis]) / tiling.rows());
  resources.turns = std::ceil(context.count(tiling.attention.keys) / tiling.keys);
  resources.turns_ahead = tiling.stages;
  resources.turn =
      work_of_warpgroup_products(groups * head / ptx::kSwizzledRowElements, tiling.keys, type) +
      work_of_warpgroup_products(groups * tiling.keys / ptx::kSwizzledRowElements, tiling.channels, type, false) +
      softmax.of_tiles(4 * tiling.roles.consumers, 1, tiling.keys) +
      work_of_tensor_copies(tiling.keys * (head + tiling.channels) * size_of(type)) +
      // A warpgroup waits for its products as for a barrier.
      Work{.trips = 1, .barriers = tiling.overlaps ? 1.0 : 2.0};
  resources.once = epilogue.of_tile(tiling.rows(), tiling.channels, tiling.channels / 2) +
                   work_of_tensor_copies(tiling.rows() * head * size_of(type)) +
                   Work{.instructions = 4 * groups * (kSetUpInstructions + tiling.channels), .trips = 1};
  return resources;
}

}  // namespace

std::vector<Tactic> wgmma_attention_tactics(const StepContext& context) {
  const auto& attention = std::get<Attention>(context.anchor().primitive);
  if (!context.may_use_warpgroups() || size_of(score_type(attention)) != 2 ||
      !attention.head_size.is_multiple_of(kChunkBytes / 2) ||
      !context.group().extents[kColumnAxis].is_multiple_of(kChunkBytes / 2) ||
      is_wide_attention(attention, context.group().extents[kColumnAxis]) ||
      !layout_of(context, attention.query, kRowAxis, kHeadAxis) ||
      !layout_of(context, attention.key, kKeyAxis, kHeadAxis) ||
      !layout_of(context, attention.value, kKeyAxis, kColumnAxis)) {
    return {};
  }
  const Resources footprint = context.footprint();
  const SoftmaxCost softmax(context);
  const EpilogueCost epilogue(context);
  const bool has_short_heads = attention.head_size.constant() <= ptx::kSwizzledRowElements;
  std::vector<Tactic> tactics;
  for (const int consumers : {1, 2, 3}) {
    for (const int keys : {64, 128}) {
      for (const bool overlaps : {false, true}) {
        const WgmmaFlashConfig config{
            {consumers}, keys, keys == 64 && has_short_heads ? 3 : 2, overlaps, attention.unmasked.has_value()};
        const FlashTiling tiling(config, context);
        if (tiling.resident_blocks(context.target()) > 0)
          tactics.push_back({config, resources_of(tiling, softmax, epilogue, context, footprint)});
      }
    }
  }
  return tactics;
}

TacticName describe(const WgmmaFlashConfig& config) {
  return {format("wgmma queries={} keys={} {}{}", config.roles.consumers * ptx::kWarpgroupRows, config.keys,
                 config.overlaps ? "interleaved" : "ordered", config.skips ? " skipping" : "")};
}

void generate(const WgmmaFlashConfig& config, const Resources& resources, StepContext& context) {
  WgmmaAttention(config, resources, context).generate();
}

}  // namespace kiln
