#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/tiles/epilogue.hpp"
#include "kernels/tiles/families.hpp"
#include "kernels/tiles/online_softmax.hpp"
#include "kernels/tiles/tensor_source.hpp"
#include "kernels/tiles/warp_roles.hpp"
#include "ptx/pipeline.hpp"
#include "ptx/threads.hpp"
#include "ptx/wgmma.hpp"

namespace kiln {
namespace {

using ptx::Value;

// Heads are cut into blocks of 64 elements, each a tile of its own.
struct AttentionTactic {
  WarpRoles roles;
  int keys;
  int stages;
  bool overlaps;  // computes a softmax while the products of the keys before it run
  int head_blocks;
  int channels;

  int rows() const { return roles.consumers * ptx::kWarpgroupRows; }
  int channel_blocks() const { return (channels + ptx::kSwizzledRowElements - 1) / ptx::kSwizzledRowElements; }
  int query_block_bytes() const { return rows() * ptx::kSwizzledRowBytes; }
  int block_bytes() const { return keys * ptx::kSwizzledRowBytes; }
  int keys_offset() const { return head_blocks * query_block_bytes(); }
  int values_offset() const { return keys_offset() + stages * head_blocks * block_bytes(); }
  int buffer_bytes() const { return values_offset() + stages * channel_blocks() * block_bytes(); }
  int shared_bytes() const { return buffer_bytes() + ptx::StageRing::bytes_for(2 * stages + 1); }
  int registers() const { return channels / 2 + keys / 2 + (overlaps ? keys / 4 + 24 : 0) + 32; }
  int resident_blocks(const Target& target) const { return roles.resident_blocks(registers(), shared_bytes(), target); }
};

std::optional<MatrixLayout> layout_of(const Graph& graph, const Group& group, const Expr& operand, int row_axis,
                                      int inner_axis) {
  const Shape extents = loop_extents(graph, graph.nodes[group.anchor]);
  Index row_start = axes_of(extents);
  row_start[inner_axis] = 0;
  return MatrixLayout::of(operand.id(), offset_of(graph, operand).at(row_start), row_axis, extents[row_axis],
                          extents[inner_axis]);
}

class WgmmaAttention {
 public:
  WgmmaAttention(const Group& group, const AttentionTactic& tactic, StepContext& context)
      : group_(group),
        attention_(std::get<Attention>(context.graph().nodes[group.anchor].primitive)),
        tactic_(tactic),
        kernel_(context),
        grid_{group.extents[kBatchAxis], ceil_div(group.extents[kRowAxis], tactic.rows())},
        queries_(kernel_, *layout_of(context.graph(), group, attention_.query, kRowAxis, kHeadAxis), tactic.rows()),
        keys_(kernel_, *layout_of(context.graph(), group, attention_.key, kKeyAxis, kHeadAxis), tactic.keys),
        values_(kernel_, *layout_of(context.graph(), group, attention_.value, kKeyAxis, kColumnAxis), tactic.keys),
        query_ring_(ptx::shared_memory() + tactic.buffer_bytes(), 1),
        key_ring_(ptx::shared_memory() + (tactic.buffer_bytes() + ptx::StageRing::bytes_for(1)), tactic.stages),
        value_ring_(ptx::shared_memory() + (tactic.buffer_bytes() + ptx::StageRing::bytes_for(1 + tactic.stages)),
                    tactic.stages),
        schedule_(kernel_, tactic.roles, product(grid_), product(grid_), ptx::block_index()),
        block_(kernel_.unflatten(ptx::block_index(), grid_)),
        turns_(kernel_.size(ceil_div(attention_.keys, tactic.keys))) {}

  void generate() {
    ptx::let_next_kernel_start();
    const auto set_up = [&] {
      for (const MatrixSource* source : {&queries_, &keys_, &values_}) ptx::prefetch_tensor_map(source->map());
      for (const ptx::StageRing* ring : {&query_ring_, &key_ring_, &value_ring_})
        ring->initialize(4 * tactic_.roles.consumers);
    };
    schedule_.divide_roles(set_up, [&] { produce(); });
    ptx::wait_for_previous_kernel();
    consume();
    kernel_.launch("attention", {{product(grid_), 1, 1},
                                 tactic_.roles.threads(),
                                 tactic_.shared_bytes(),
                                 tactic_.resident_blocks(ptx::target())});
  }

 private:
  ptx::Address keys_in(const Value& turn) const {
    return ptx::shared_memory() + key_ring_.stage_of(turn) * (tactic_.head_blocks * tactic_.block_bytes()) +
           tactic_.keys_offset();
  }

  ptx::Address values_in(const Value& turn) const {
    return ptx::shared_memory() + value_ring_.stage_of(turn) * (tactic_.channel_blocks() * tactic_.block_bytes()) +
           tactic_.values_offset();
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

  void produce() const {
    ptx::wait_for_previous_kernel();
    copy_blocks(queries_, query_ring_, 0, ptx::shared_memory(), block_[1] * tactic_.rows(), tactic_.head_blocks,
                tactic_.query_block_bytes());
    ptx::for_range(0, turns_, 1, [&](const Value& turn) {
      copy_blocks(keys_, key_ring_, turn, keys_in(turn), turn * tactic_.keys, tactic_.head_blocks,
                  tactic_.block_bytes());
      copy_blocks(values_, value_ring_, turn, values_in(turn), turn * tactic_.keys, tactic_.channel_blocks(),
                  tactic_.block_bytes());
    });
  }

  void start_scores(const ptx::Accumulators& scores, const Value& turn) const {
    const ptx::MatrixDescriptor queries(ptx::shared_memory() +
                                        schedule_.share() * (ptx::kWarpgroupRows * ptx::kSwizzledRowBytes));
    const ptx::MatrixDescriptor keys(keys_in(turn));
    key_ring_.wait_until_full(turn);
    ptx::begin_products();
    for (int step = 0; step * ptx::kStepBytes < 2 * attention_.head_size.constant(); ++step) {
      const int block = step / ptx::kStepsPerRow;
      const int within = step % ptx::kStepsPerRow * ptx::kStepBytes;
      ptx::multiply_async(scores, 0, queries.advanced(block * tactic_.query_block_bytes() + within),
                          keys.advanced(block * tactic_.block_bytes() + within), attention_.operand_type, step > 0);
    }
    ptx::commit_products();
  }

  ptx::Values as_weights(const ptx::Accumulators& scores) const {
    ptx::Values words;
    for (int step = 0; step < tactic_.keys / 16; ++step) {
      for (const Value& word : ptx::as_left(scores, step, attention_.operand_type)) words.push_back(word);
    }
    return words;
  }

  void start_outputs(const ptx::Accumulators& outputs, const ptx::Values& weights, const Value& turn) const {
    const ptx::MatrixDescriptor values(values_in(turn), 8 * ptx::kSwizzledRowBytes, tactic_.block_bytes());
    value_ring_.wait_until_full(turn);
    ptx::begin_products();
    for (int step = 0; step < tactic_.keys / 16; ++step) {
      ptx::multiply_async_transposed(outputs, 0, std::span(weights).subspan(4 * static_cast<size_t>(step), 4),
                                     values.advanced(step * 16 * ptx::kSwizzledRowBytes), attention_.operand_type);
    }
    ptx::commit_products();
  }

  void attend_in_order(GroupSoftmax& softmax, const ptx::Accumulators& outputs) const {
    ptx::for_range(0, turns_, 1, [&](const Value& turn) {
      const ptx::Accumulators scores(1, tactic_.keys / ptx::kMmaColumns);
      start_scores(scores, turn);
      ptx::wait_for_products(0);
      key_ring_.release(turn);
      softmax.score(scores, turn * tactic_.keys, tactic_.keys);
      softmax.weigh(scores, outputs);
      start_outputs(outputs, as_weights(scores), turn);
      ptx::wait_for_products(0);
      value_ring_.release(turn);
    });
  }

  void attend_overlapped(GroupSoftmax& softmax, const ptx::Accumulators& outputs) const {
    const ptx::Accumulators first(1, tactic_.keys / ptx::kMmaColumns);
    start_scores(first, 0);
    ptx::wait_for_products(0);
    key_ring_.release(0);
    softmax.score(first, 0, tactic_.keys);
    softmax.weigh(first);
    std::vector<ptx::Variable> held;
    ptx::Values weights;
    for (const Value& word : as_weights(first)) weights.push_back(held.emplace_back(word).storage());

    ptx::for_range(1, turns_, 1, [&](const Value& turn) {
      const ptx::Accumulators scores(1, tactic_.keys / ptx::kMmaColumns);
      start_scores(scores, turn);
      start_outputs(outputs, weights, turn - 1);
      ptx::wait_for_products(1);
      key_ring_.release(turn);
      softmax.score(scores, turn * tactic_.keys, tactic_.keys);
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
    const Value first_row = block_[1] * tactic_.rows() + schedule_.warp() * ptx::kMmaRows;
    const ptx::Accumulators outputs(1, tactic_.channels / ptx::kMmaColumns);
    GroupSoftmax softmax(kernel_, group_, 1, block_[0], first_row);
    query_ring_.wait_until_full(0);
    if (tactic_.overlaps) {
      ptx::if_then(turns_ > 0, [&] { attend_overlapped(softmax, outputs); });
    } else {
      attend_in_order(softmax, outputs);
    }
    softmax.finish(outputs);
    Epilogue(kernel_, group_, {tactic_.rows(), tactic_.channels, 1, outputs.column_tiles(), 2}, block_[0], first_row, 0)
        .write(outputs);
  }

  const Group& group_;
  const Attention& attention_;
  AttentionTactic tactic_;
  KernelWriter kernel_;
  Shape grid_;
  MatrixSource queries_;
  MatrixSource keys_;
  MatrixSource values_;
  ptx::StageRing query_ring_;
  ptx::StageRing key_ring_;
  ptx::StageRing value_ring_;
  TileSchedule schedule_;
  ptx::Values block_;  // its batch, and its tile of queries
  Value turns_;
};

double estimate_cycles(const AttentionTactic& tactic, const Group& group, const Attention& attention,
                       const StepContext& context) {
  const auto typical = [&](const Dim& size) {
    return static_cast<double>(std::max<int64_t>(context.typical(size), 1));
  };
  const double blocks =
      typical(group.extents[kBatchAxis]) * std::ceil(typical(group.extents[kRowAxis]) / tactic.rows());
  const double per_processor = std::ceil(blocks / context.target().processors);
  const double turns = std::ceil(typical(attention.keys) / tactic.keys);
  const double products =
      tactic.head_blocks * wgmma_cycles(1, tactic.keys) + tactic.keys / 64.0 * wgmma_cycles(1, tactic.channels);
  const double softmax = tactic.keys * 4.5 + tactic.channels / 2.0 + 60;
  const double serial = (tactic.overlaps ? products / 2 : products) + softmax * 1.3 + 200;
  const double busy = std::max({products, softmax,
                                (tactic.head_blocks + tactic.channel_blocks()) * tactic.block_bytes() / 58.0 /
                                    tactic.roles.consumers}) *
                      1.15;
  constexpr double kFixed = 2200;
  const double waves = std::ceil(per_processor / tactic.resident_blocks(context.target())) * (kFixed + turns * serial);
  const double together = kFixed + per_processor * tactic.roles.consumers * turns * busy;
  return std::max(waves, together) + 0.1 * std::min(waves, together);
}

}  // namespace

std::vector<Tactic> wgmma_attention_tactics(const Group& group, const StepContext& context) {
  const Graph& graph = context.graph();
  const auto& attention = std::get<Attention>(graph.nodes[group.anchor].primitive);
  if (size_of(attention.operand_type) != 2 || !layout_of(graph, group, attention.query, kRowAxis, kHeadAxis) ||
      !layout_of(graph, group, attention.key, kKeyAxis, kHeadAxis) ||
      !layout_of(graph, group, attention.value, kKeyAxis, kColumnAxis)) {
    return {};
  }
  const auto head_blocks = static_cast<int>(ceil_div(attention.head_size, ptx::kSwizzledRowElements).constant());
  const auto channels = static_cast<int>(group.extents[kColumnAxis].constant());
  std::vector<Tactic> tactics;
  for (const int consumers : {1, 2, 3}) {
    for (const int keys : {64, 128}) {
      for (const bool overlaps : {false, true}) {
        const AttentionTactic tactic{{consumers}, keys,        keys == 64 && head_blocks == 1 ? 3 : 2,
                                     overlaps,    head_blocks, channels};
        if (tactic.resident_blocks(context.target()) == 0) continue;
        const std::string name =
            format("wgmma queries={} keys={} {}", tactic.rows(), keys, overlaps ? "overlapped" : "ordered");
        tactics.push_back({name, estimate_cycles(tactic, group, attention, context),
                           [&group, tactic](StepContext& step) { WgmmaAttention(group, tactic, step).generate(); },
                           name});
      }
    }
  }
  return tactics;
}

}  // namespace kiln
