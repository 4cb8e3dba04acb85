// Products of a few rows, which are bound by reading the weights. Those go from memory straight to registers, as the
// left operand of mma, and many are on their way before the previous kernel ends. The rows wait in shared memory.
#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/expression_writer.hpp"
#include "kernels/tactic.hpp"
#include "kernels/tiles/row_stager.hpp"
#include "kernels/tiles/weight_reader.hpp"
#include "ptx/mma.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Value;
using ptx::Values;
using Sources = ExpressionWriter::Sources;

constexpr int kTileColumns = 16;
constexpr int kCarveOutPercent = 40;  // the loads on their way need the rest as L1
constexpr int kPiecesPerStep = StreamShape::kPiecesPerStep;
constexpr int kStepBytes = StreamShape::kStepBytes;

struct StreamTactic {
  int warps;
  int slices;  // warps that share a tile's depth
  int ahead;   // steps that a warp has on their way
  int rounds;
  bool prefetches;  // the later rounds, into L2

  int tiles() const { return warps / slices; }
  int threads() const { return warps * ptx::kWarpSize; }
  int sum_bytes(const StreamShape& shape) const { return shape.products * shape.rows * warps * kTileColumns * 4; }
  int shared_bytes(const StreamShape& shape, const Group& group) const {
    return shape.rows * shape.row_bytes() + sum_bytes(shape) + static_cast<int>(group.reductions.size()) * warps * 8;
  }
  int registers(const StreamShape& shape) const { return 44 + ahead * shape.products * (shape.runs > 1 ? 11 : 8); }
  int resident_blocks(const StreamShape& shape) const { return std::clamp(2048 / (warps * registers(shape)), 1, 4); }
};

class StreamMatMul {
 public:
  StreamMatMul(const Group& group, const StreamTactic& tactic, StepContext& context)
      : group_(group),
        tactic_(tactic),
        shape_(group, context.graph()),
        kernel_(context),
        writer_(kernel_, kOutputLaneAxis, 1, accuracy_for(context.graph(), group.stores)) {
    for (const int node : group.products)
      readers_.emplace_back(kernel_, std::get<MatMul>(context.graph().nodes[node].primitive), shape_.columns,
                            shape_.runs);
    const bool agree = readers_.front().cheapest_order() == readers_.back().cheapest_order();
    order_ = agree ? readers_.front().cheapest_order() : ptx::RunOrder::Natural;
  }

  void generate() {
    ptx::let_next_kernel_start();
    locate_thread();
    for (int step = 0; step < tactic_.ahead; ++step) {
      std::vector<ptx::Variable>& slot = held_.emplace_back();
      for (const Value& word : fetch(first_piece_, step)) slot.emplace_back(word);
    }
    if (tactic_.prefetches) prefetch_later_rounds();
    RowStager rows(kernel_, group_, shape_, tactic_.threads(), order_);
    rows.preload(Sources::Weights);
    for (const Store& store : group_.stores) writer_.preload(store.body, output_site(0), Sources::Weights);
    ptx::wait_for_previous_kernel();
    rows.preload(Sources::All);
    for (const Store& store : group_.stores) writer_.preload(store.body, output_site(0), Sources::All);
    rows.stage(partial_sums() + tactic_.sum_bytes(shape_));
    ptx::sync_block();

    // Two sets of sums halve the chain of dependent products.
    for (int set = 0; set < 2 * shape_.products; ++set) sums_.emplace_back(1, 1);
    ptx::for_range(0, tactic_.rounds - 1, 1, [&](const Value& round) { multiply_round(round, true); });
    multiply_round(tactic_.rounds - 1, false);
    share_sums();
    write_outputs();
    kernel_.launch("stream_matmul", {{ceil_div(shape_.columns, block_columns()), 1, 1},
                                     tactic_.threads(),
                                     tactic_.shared_bytes(shape_, group_),
                                     tactic_.resident_blocks(shape_),
                                     1,
                                     kCarveOutPercent});
  }

 private:
  static constexpr int kOutputLaneAxis = 3;

  int block_columns() const { return tactic_.tiles() * kTileColumns; }
  int own_steps() const { return tactic_.ahead * tactic_.rounds; }
  Value index(const Value& value) const { return ptx::convert(value, kernel_.index_type()).assume_natural(); }
  Value column_at(const Value& in_block) { return index(ptx::block_index()) * block_columns() + index(in_block); }
  Value held_column(const Value& in_block) {
    return ptx::min(column_at(in_block), kernel_.size(shape_.columns) - 1).assume_natural();
  }
  ptx::Address partial_sums() const { return ptx::shared_memory() + shape_.rows * shape_.row_bytes(); }

  void locate_thread() {
    slice_ = ptx::warp_index() % tactic_.slices;
    own_column_ = ptx::warp_index() / tactic_.slices * kTileColumns + ptx::lane_index() / kPiecesPerStep;
    first_piece_ = slice_ * (own_steps() * kPiecesPerStep) + ptx::lane_index() % kPiecesPerStep;
  }

  Value has_piece(const Value& piece, int further_steps) const {
    const bool is_whole = own_steps() * tactic_.slices * kPiecesPerStep == shape_.pieces;
    return is_whole ? Value(true) : piece < shape_.pieces - further_steps * kPiecesPerStep;
  }

  // For each product, the pieces of the lane's two columns.
  Values fetch(const Value& piece, int further_steps) {
    Values words;
    word_counts_.clear();
    for (const WeightReader& reader : readers_) {
      for (const int half : {0, 8}) {
        const Values own = reader.fetch(held_column(own_column_ + half), index(piece), further_steps * kPiecesPerStep,
                                        has_piece(piece, further_steps));
        words.insert(words.end(), own.begin(), own.end());
        word_counts_.push_back(own.size());
      }
    }
    return words;
  }

  void prefetch_later_rounds() {
    const Value first = (slice_ * own_steps() + tactic_.ahead) * kPiecesPerStep;
    const Value count = ptx::min(shape_.pieces - first, (own_steps() - tactic_.ahead) * kPiecesPerStep);
    const Value column =
        held_column(ptx::warp_index() / tactic_.slices * kTileColumns + ptx::lane_index() % kTileColumns);
    for (const WeightReader& reader : readers_) {
      ptx::prefetch_range_to_l2(reader.address(column, index(first)), count * kChunkBytes,
                                (count > 0) & (ptx::lane_index() < kTileColumns));
    }
  }

  void multiply_round(const Value& round, bool refills) {
    const Value piece = first_piece_ + round * (tactic_.ahead * kPiecesPerStep);
    const Value row = ptx::min(ptx::lane_index() / kPiecesPerStep, shape_.rows - 1);
    const ptx::Address operand =
        ptx::shared_memory() + (row * shape_.row_bytes() + ptx::lane_index() % kPiecesPerStep * kChunkBytes +
                                (slice_ * own_steps() + round * tactic_.ahead) * (shape_.runs * kStepBytes));
    for (int step = 0; step < tactic_.ahead; ++step) {
      const Values fetched = ptx::get_all(held_[step]);
      for (int run = 0; run < shape_.runs; ++run) {
        const Values factors =
            ptx::load_words(operand + (step * shape_.runs + run) * kStepBytes, kChunkBytes, has_piece(piece, step));
        multiply_run(fetched, run, factors);
      }
      if (refills) ptx::set_all(held_[step], fetch(piece, tactic_.ahead + step));
    }
  }

  // Both operands have the depth in the same order, and which order that is does not matter.
  void multiply_run(std::span<const Value> fetched, int run, std::span<const Value> factors) const {
    for (size_t product = 0; product < readers_.size(); ++product) {
      const size_t count = word_counts_[2 * product];
      const Values upper = readers_[product].expand(fetched.first(count), run, order_);
      const Values lower = readers_[product].expand(fetched.subspan(count, count), run, order_);
      fetched = fetched.subspan(2 * count);
      for (const size_t half : {0, 1}) {
        ptx::multiply(sums_[2 * product + half],
                      Values{upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]},
                      factors.subspan(2 * half, 2), shape_.matmul.operand_type);
      }
    }
  }

  // As [product, row, column, slice].
  ptx::Address partial_sum(int product, const Value& output) const {
    return (partial_sums() + product * (tactic_.sum_bytes(shape_) / shape_.products))
        .element(output * tactic_.slices, 4);
  }

  void share_sums() const {
    for (int product = 0; product < shape_.products; ++product) {
      for (int next = 0; next < std::min(shape_.rows, 2); ++next) {
        const Value row = ptx::lane_index() % kPiecesPerStep * 2 + next;
        for (const int half : {0, 1}) {
          const auto own = [&](size_t set) {
            return sums_[2 * static_cast<size_t>(product) + set].at(half, next).get();
          };
          const ptx::Address address = partial_sum(product, row * block_columns() + own_column_ + 8 * half);
          ptx::store(address.element(slice_, 4), DType::F32, own(0) + own(1), row < shape_.rows);
        }
      }
    }
    ptx::sync_block();
  }

  Value own_output(int first) const { return ptx::min(ptx::thread_index() + first, shape_.rows * block_columns() - 1); }

  ExpressionWriter::Site output_site(int first) {
    return {{index(0), index(own_output(first) / block_columns()), held_column(own_output(first) % block_columns())}};
  }

  void write_outputs() {
    const int outputs = shape_.rows * block_columns();
    ptx::exit_if(ptx::thread_index() >= outputs);
    for (int first = 0; first < outputs; first += tactic_.threads()) {
      ExpressionWriter::Site site = output_site(first);
      for (int product = 0; product < shape_.products; ++product) {
        const Values parts = ptx::load_vector(partial_sum(product, own_output(first)), DType::F32, tactic_.slices);
        site.results.push_back({ptx::fold(parts, [](const Value& a, const Value& b) { return a + b; })});
      }
      const Value exists = (ptx::thread_index() < outputs - first) &
                           (column_at(own_output(first) % block_columns()) < kernel_.size(shape_.columns));
      for (const Store& store : group_.stores) writer_.store(store, site, exists);
    }
  }

  const Group& group_;
  StreamTactic tactic_;
  StreamShape shape_;
  KernelWriter kernel_;
  ExpressionWriter writer_;
  std::vector<WeightReader> readers_;
  ptx::RunOrder order_ = ptx::RunOrder::Natural;
  Value slice_;
  Value own_column_;  // in the block
  Value first_piece_;
  std::vector<std::vector<ptx::Variable>> held_;
  std::vector<size_t> word_counts_;
  std::vector<ptx::Accumulators> sums_;
};

double estimate_cycles(const StreamTactic& tactic, const StreamShape& shape, const Group& group, const Target& target) {
  constexpr double kMemoryLatency = 1100;
  constexpr double kL2Latency = 300;
  constexpr double kBlockLatency = 1500;
  constexpr double kL2BytesPerCycle = 44;  // into one processor
  const auto blocks = static_cast<double>(ceil_div(shape.columns, tactic.tiles() * kTileColumns));
  const double per_processor = std::ceil(blocks / target.processors);
  const double resident =
      std::max(1, std::min({tactic.resident_blocks(shape), target.warps_per_processor / tactic.warps,
                            target.shared_bytes_per_processor / (tactic.shared_bytes(shape, group) + 1024)}));
  const double steps = tactic.ahead * tactic.rounds * shape.products;
  const double block_bytes = steps * tactic.warps * kTileColumns * kStepBytes;
  const double instructions = steps * (shape.runs > 1 ? 30.0 * shape.runs : 14.0);  // of a warp
  const double staging = static_cast<double>(shape.rows * shape.matmul.depth.constant()) * 2 / kL2BytesPerCycle;

  const double memory =
      std::max(blocks * block_bytes / target.memory_bytes_per_cycle, per_processor * block_bytes / kL2BytesPerCycle);
  const double issue = per_processor * (instructions * tactic.warps / 3 + staging);
  // Prefetched weights arrive while the previous kernel runs, unless there are so many that they evict each other.
  const bool overflows = tactic.prefetches && blocks * block_bytes > 0.4 * target.l2_bytes;
  const double round_latency = tactic.prefetches && !overflows ? kL2Latency : kMemoryLatency;
  const double latency =
      std::ceil(per_processor / resident) * (kBlockLatency + (tactic.rounds - 1) * round_latency + 2 * instructions);
  return std::hypot(overflows ? 1.1 * memory : memory, issue, latency);
}

}  // namespace

std::vector<Tactic> stream_tactics(const Group& group, const StepContext& context) {
  const StreamShape shape(group, context.graph());
  const Target& target = context.target();
  std::vector<Tactic> tactics;
  for (const int warps : {4, 8, 16}) {
    for (int slices = 1; slices <= std::min(warps, shape.steps) && warps >= shape.padded_rows(); slices *= 2) {
      const auto own_steps = static_cast<int>(ceil_div(shape.steps, slices));
      for (const int most_ahead : {4 / shape.products, 8 / shape.products}) {
        const auto rounds = static_cast<int>(ceil_div(own_steps, most_ahead));
        for (const bool prefetches : {false, true}) {
          const StreamTactic tactic{warps, slices, static_cast<int>(ceil_div(own_steps, rounds)), rounds, prefetches};
          const bool is_repeat = most_ahead == 8 / shape.products && own_steps <= most_ahead / 2;
          const bool is_pointless = prefetches && (rounds == 1 || !target.dependent_launch);
          if (is_repeat || is_pointless || warps * tactic.registers(shape) > 2048 ||
              tactic.shared_bytes(shape, group) > target.shared_bytes_per_block) {
            continue;
          }
          const std::string family = format("stream warps={} slices={}", warps, slices);
          tactics.push_back({format("{} ahead={}{}", family, tactic.ahead, prefetches ? " prefetch" : ""),
                             estimate_cycles(tactic, shape, group, target),
                             [&group, tactic](StepContext& step) { StreamMatMul(group, tactic, step).generate(); },
                             family});
        }
      }
    }
  }
  return tactics;
}

}  // namespace kiln
