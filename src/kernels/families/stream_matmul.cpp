// Products of a few rows, which are bound by reading the weights. Those go from memory straight to registers, as the
// left operand of mma, and many are on their way before the previous kernel ends. The rows wait in shared memory.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/limits.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "kernels/loops/row_loop.hpp"
#include "kernels/sources/weight_reader.hpp"
#include "ptx/threads.hpp"
#include "target/estimate.hpp"

namespace kiln {
namespace {

using ptx::Value;
using ptx::Values;
using Sources = ExpressionWriter::Sources;

constexpr int kTileColumns = 16;
constexpr int kStepBytes = kPiecesPerStep * kChunkBytes;
constexpr int kRun = WeightReader::kRun;

struct StreamShape {
  explicit StreamShape(const StepContext& context)
      : matmul(std::get<MatMul>(context.anchor().primitive)),
        rows(static_cast<int>(context.group().extents[kRowAxis].constant())),
        columns(context.group().extents[kColumnAxis].constant()),
        products(static_cast<int>(context.group().anchors.size())),
        runs(kChunkBytes / weight_bits(context.graph(), matmul)),
        pieces(static_cast<int>(matmul.depth.constant() / (int64_t{runs} * kRun))),
        steps(static_cast<int>(ceil_div(pieces, kPiecesPerStep))),
        parameter_bytes(WeightReader::parameter_bytes(context.graph(), matmul, runs)),
        left(context.group().left
                 ? *context.group().left
                 : Group::Left{{}, matmul.a.at(Index{0, Dim::axis(0, rows), 0, Dim::axis(1, matmul.depth)})}) {}

  // Neighbouring rows fall on different banks.
  int row_bytes() const { return steps * runs * kStepBytes | kStepBytes; }
  int padded_rows() const { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))); }
  RowTiling row_tiling(int threads) const {
    return {{rows, matmul.depth}, true, {kRun, threads / padded_rows(), threads}};
  }

  const MatMul& matmul;
  int rows;
  int64_t columns;
  int products;
  int runs;    // of a piece, which is 16 bytes of weights
  int pieces;  // of a column
  int steps;
  int parameter_bytes;  // that a piece loads beside its weights
  Group::Left left;
};

struct StreamTiling : StreamConfig {
  int tiles() const { return warps / slices; }
  int tile_columns() const { return is_halved ? kTileColumns / 2 : kTileColumns; }
  int threads() const { return warps * ptx::kWarpSize; }
  int sum_bytes(const StreamShape& shape) const { return shape.products * shape.rows * warps * kTileColumns * 4; }
  int shared_bytes(const StreamShape& shape) const {
    return shape.rows * shape.row_bytes() + sum_bytes(shape) +
           shape.row_tiling(threads()).teams().shared_bytes(shape.left.reductions);
  }
  int registers(const StreamShape& shape) const { return 44 + ahead * shape.products * (shape.runs > 1 ? 11 : 8); }
};

class StreamMatMul {
 public:
  StreamMatMul(const StreamConfig& config, const Resources& resources, StepContext& context)
      : group_(context.group()),
        tiling_{config},
        shape_(context),
        frame_(context, resources),
        writer_(frame_, kOutputLaneAxis, 1, accuracy_for(context.graph(), group_.stores)),
        operand_(frame_.allocate(shape_.rows * shape_.row_bytes())),
        partial_sums_(frame_.allocate(tiling_.sum_bytes(shape_))) {
    for (const Node& node : context.graph().nodes)
      readers_.emplace_back(frame_, std::get<MatMul>(node.primitive), shape_.columns, shape_.runs);
    const bool agree = readers_.front().cheapest_order() == readers_.back().cheapest_order();
    order_ = agree ? readers_.front().cheapest_order() : ptx::RunOrder::Natural;
  }

  void generate() {
    locate_thread();
    for (int step = 0; step < tiling_.ahead; ++step) {
      std::vector<ptx::Variable>& slot = held_.emplace_back();
      for (const Value& word : fetch(first_piece_, step)) slot.emplace_back(word);
    }
    if (tiling_.prefetches) prefetch_later_rounds();
    const RowTiling row_tiling = shape_.row_tiling(tiling_.threads());
    RowLoop rows(frame_, row_tiling, shape_.left.reductions, accuracy_for(frame_.context().graph(), group_), 0);
    preload(rows, Sources::Weights);
    Frame::wait_for_previous_kernel();
    preload(rows, Sources::All);
    rows.reduce();
    keep_in_shared_memory(rows);

    // Two sets of sums halve the chain of dependent products.
    for (int set = 0; set < 2 * shape_.products; ++set) sums_.emplace_back(1, 1);
    ptx::for_range(0, tiling_.rounds - 1, 1, [&](const Value& round) { multiply_round(round, true); });
    multiply_round(tiling_.rounds - 1, false);
    share_sums();
    ptx::if_then(ptx::thread_index() < shape_.rows * block_columns(), [&] { write_outputs(); });
    const int blocks = occupancy(tiling_.threads(), tiling_.registers(shape_), 0, frame_.context().machine());
    frame_.finish("stream_matmul", {ceil_div(shape_.columns, block_columns()), 1, 1},
                  {std::clamp(blocks, 1, 4), WeightReader::kCarveOutPercent});
  }

 private:
  static constexpr int kOutputLaneAxis = 3;

  int block_columns() const { return tiling_.tiles() * tiling_.tile_columns(); }
  int own_steps() const { return tiling_.ahead * tiling_.rounds; }
  Value index(const Value& value) const { return ptx::convert(value, frame_.index_type()).assume_natural(); }
  Value column_at(const Value& in_block) { return index(ptx::block_index()) * block_columns() + index(in_block); }
  Value held_column(const Value& in_block) {
    return ptx::min(column_at(in_block), frame_.size(shape_.columns) - 1).assume_natural();
  }

  void preload(RowLoop& rows, Sources sources) {
    constexpr int kMostPreloadedElements = 32;
    rows.preload(std::array{shape_.left.body}, sources, kMostPreloadedElements);
    for (const Store& store : group_.stores) writer_.preload(store.body, output_site(0), sources);
  }

  // The four lanes of a column find their runs side by side.
  void keep_in_shared_memory(RowLoop& rows) const {
    rows.for_each_place([&](ExpressionWriter& writer, const std::vector<RowLoop::Place>& places) {
      for (const RowLoop::Place& place : places)
        writer.preload(shape_.left.body.at(place.axes), place.site, Sources::All);
      for (const RowLoop::Place& place : places) {
        const Values elements = writer.evaluate(shape_.left.body.at(place.axes), place.site);
        Values ordered;
        for (int lane = 0; lane < kRun; ++lane)
          ordered.push_back(elements[order_ == ptx::RunOrder::Natural ? lane : lane / 2 + lane % 2 * 4]);
        const Value vector = ptx::convert(place.number, ptx::Type::I32).assume_natural();
        const Value piece = vector / shape_.runs;
        const Value chunk =
            (piece / kPiecesPerStep * shape_.runs + vector % shape_.runs) * kPiecesPerStep + piece % kPiecesPerStep;
        ptx::store_vector(operand_ + (rows.local_row() * shape_.row_bytes() + chunk * kChunkBytes),
                          shape_.matmul.operand_type, ordered, rows.row_exists() & place.exists);
      }
    });
    ptx::sync_block();
  }

  void locate_thread() {
    slice_ = ptx::warp_index() % tiling_.slices;
    own_column_ = ptx::warp_index() / tiling_.slices * tiling_.tile_columns() + ptx::lane_index() / kPiecesPerStep;
    first_piece_ = slice_ * (own_steps() * kPiecesPerStep) + ptx::lane_index() % kPiecesPerStep;
  }

  Value has_piece(const Value& piece, int further_steps) const {
    const bool is_whole = own_steps() * tiling_.slices * kPiecesPerStep == shape_.pieces;
    return is_whole ? Value(true) : piece < shape_.pieces - further_steps * kPiecesPerStep;
  }

  // For each product, the pieces of the lane's columns. In a halved tile, one stands for both.
  Values fetch(const Value& piece, int further_steps) {
    Values words;
    word_counts_.clear();
    for (const WeightReader& reader : readers_) {
      for (int half = 0; half < tiling_.tile_columns(); half += 8) {
        const Values own = reader.fetch(held_column(own_column_ + half), index(piece), further_steps * kPiecesPerStep,
                                        has_piece(piece, further_steps));
        words.insert(words.end(), own.begin(), own.end());
        word_counts_.push_back(own.size());
      }
    }
    return words;
  }

  void prefetch_later_rounds() {
    const Value first = (slice_ * own_steps() + tiling_.ahead) * kPiecesPerStep;
    const Value count = ptx::min(shape_.pieces - first, (own_steps() - tiling_.ahead) * kPiecesPerStep);
    const Value column =
        held_column(ptx::warp_index() / tiling_.slices * kTileColumns + ptx::lane_index() % kTileColumns);
    for (const WeightReader& reader : readers_) {
      ptx::prefetch_range_to_l2(reader.address(column, index(first)), count * kChunkBytes,
                                (count > 0) & (ptx::lane_index() < kTileColumns));
    }
  }

  void multiply_round(const Value& round, bool refills) {
    const Value piece = first_piece_ + round * (tiling_.ahead * kPiecesPerStep);
    const Value row = ptx::min(ptx::lane_index() / kPiecesPerStep, shape_.rows - 1);
    const ptx::Address operand =
        operand_ + (row * shape_.row_bytes() + ptx::lane_index() % kPiecesPerStep * kChunkBytes +
                    (slice_ * own_steps() + round * tiling_.ahead) * (shape_.runs * kStepBytes));
    for (int step = 0; step < tiling_.ahead; ++step) {
      const Values fetched = ptx::get_all(held_[step]);
      for (int run = 0; run < shape_.runs; ++run) {
        const Values factors =
            ptx::load_words(operand + (step * shape_.runs + run) * kStepBytes, kChunkBytes, has_piece(piece, step));
        multiply_run(fetched, run, factors);
      }
      if (refills) ptx::set_all(held_[step], fetch(piece, tiling_.ahead + step));
    }
  }

  // Both operands have the depth in the same order, and which order that is does not matter.
  void multiply_run(std::span<const Value> fetched, int run, std::span<const Value> factors) const {
    for (size_t product = 0; product < readers_.size(); ++product) {
      const size_t halves = tiling_.is_halved ? 1 : 2;
      const size_t count = word_counts_[halves * product];
      const Values upper = readers_[product].expand(fetched.first(count), run, order_);
      const Values lower = readers_[product].expand(fetched.subspan((halves - 1) * count, count), run, order_);
      fetched = fetched.subspan(halves * count);
      for (const size_t half : {0, 1}) {
        ptx::multiply(sums_[2 * product + half],
                      Values{upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]},
                      factors.subspan(2 * half, 2), shape_.matmul.operand_type);
      }
    }
  }

  // As [product, row, column, slice].
  ptx::Address partial_sum(int product, const Value& output) const {
    return (partial_sums_ + product * (tiling_.sum_bytes(shape_) / shape_.products))
        .element(output * tiling_.slices, 4);
  }

  void share_sums() const {
    for (int product = 0; product < shape_.products; ++product) {
      for (int next = 0; next < std::min(shape_.rows, 2); ++next) {
        const Value row = ptx::Accumulators::first_column() + next;
        for (int half = 0; half < tiling_.tile_columns() / 8; ++half) {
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
    for (int first = 0; first < outputs; first += tiling_.threads()) {
      ExpressionWriter::Site site = output_site(first);
      for (int product = 0; product < shape_.products; ++product) {
        const Values parts = ptx::load_vector(partial_sum(product, own_output(first)), DType::F32, tiling_.slices);
        site.results.push_back({ptx::fold(parts, [](const Value& a, const Value& b) { return a + b; })});
      }
      const Value exists = (ptx::thread_index() < outputs - first) &
                           (column_at(own_output(first) % block_columns()) < frame_.size(shape_.columns));
      for (const Store& store : group_.stores) writer_.store(store, site, exists);
    }
  }

  const Group& group_;
  StreamTiling tiling_;
  StreamShape shape_;
  Frame frame_;
  ExpressionWriter writer_;
  ptx::Address operand_;  // the rows
  ptx::Address partial_sums_;
  std::vector<WeightReader> readers_;
  ptx::RunOrder order_ = ptx::RunOrder::Natural;
  Value slice_;
  Value own_column_;  // in the block
  Value first_piece_;
  std::vector<std::vector<ptx::Variable>> held_;
  std::vector<size_t> word_counts_;
  std::vector<ptx::Accumulators> sums_;
};

Resources resources_of(const StreamTiling& tiling, const StreamShape& shape, const RowCost& left, Resources resources) {
  constexpr double kRunInstructions = 7;
  constexpr double kExpandedRunInstructions = 30;
  constexpr double kOutputInstructions = 60;
  const double steps = tiling.ahead * shape.products * tiling.warps;  // of a round
  const double pieces = steps * tiling.tile_columns() * kPiecesPerStep;
  const double bytes = pieces * (kChunkBytes + shape.parameter_bytes);
  resources.blocks = static_cast<double>(ceil_div(shape.columns, tiling.tiles() * tiling.tile_columns()));
  resources.threads = tiling.threads();
  resources.registers = tiling.registers(shape);
  resources.shared_bytes = tiling.shared_bytes(shape);
  resources.multiplier = Multiplier::Half;
  resources.prefetches_weights = tiling.prefetches;
  resources.turns = tiling.rounds;
  resources.turn = {.multiply_adds = steps * shape.runs * kTileColumns * ptx::kMmaColumns * kPiecesPerStep * kRun,
                    .instructions = steps * shape.runs * (shape.runs > 1 ? kExpandedRunInstructions : kRunInstructions),
                    .local_bytes = bytes + tiling.ahead * tiling.warps * shape.runs * kLineBytes,
                    .global_bytes = bytes,
                    .global_lines = bytes / kStepBytes,
                    // The first round waits together with the rows.
                    .trips = (tiling.rounds - 1.0) / tiling.rounds,
                    .shuffles = static_cast<double>(tiling.ahead * shape.runs)};
  const double row_bytes = left.own_bytes() * shape.rows * shape.pieces * shape.runs;
  resources.once =
      left.of(shape.row_tiling(tiling.threads())) + Work{.instructions = kOutputInstructions * tiling.warps,
                                                         .global_bytes = row_bytes,
                                                         .global_lines = row_bytes / kLineBytes,
                                                         .barriers = 2};
  return resources;
}

}  // namespace

std::vector<Tactic> stream_tactics(const StepContext& context) {
  const Graph& graph = context.graph();
  const Target& target = context.target();
  const StreamShape shape(context);
  const auto is_alike = [&](const Node& node) {
    return is_streamed(graph, node, target) &&
           weight_bits(graph, std::get<MatMul>(node.primitive)) == weight_bits(graph, shape.matmul);
  };
  if (shape.products > 2 || !context.group().reductions.empty() || !std::ranges::all_of(graph.nodes, is_alike))
    return {};
  const RowCost left(context, shape.row_tiling(shape.padded_rows()), shape.left.reductions, std::array{shape.left.body},
                     {});
  const Resources footprint = context.footprint();
  std::vector<Tactic> tactics;
  for (const int warps : {4, 8, 16}) {
    for (int slices = 1; slices <= std::min(warps, shape.steps) && warps >= shape.padded_rows(); slices *= 2) {
      const auto own_steps = static_cast<int>(ceil_div(shape.steps, slices));
      for (const int most_ahead : {4 / shape.products, 8 / shape.products}) {
        const auto rounds = static_cast<int>(ceil_div(own_steps, most_ahead));
        for (const bool prefetches : {false, true}) {
          const StreamTiling tiling{{warps, slices, static_cast<int>(ceil_div(own_steps, rounds)), rounds, prefetches}};
          const bool is_repeat = most_ahead == 8 / shape.products && own_steps <= most_ahead / 2;
          const bool is_pointless = prefetches && (rounds == 1 || !target.dependent_launch);
          if (!is_repeat && !is_pointless &&
              occupancy(tiling.threads(), tiling.registers(shape), 0, target.machine) > 0 &&
              tiling.shared_bytes(shape) <= target.shared_bytes_per_block) {
            tactics.push_back({StreamConfig(tiling), resources_of(tiling, shape, left, footprint)});
          }
        }
      }
    }
  }
  const bool starves =
      footprint.weight_bytes > kManyBytes && 2 * ceil_div(shape.columns, kTileColumns) < target.machine.processors;
  for (size_t number = starves ? tactics.size() : 0; number-- > 0;) {
    StreamTiling tiling{std::get<StreamConfig>(tactics[number].config)};
    tiling.is_halved = true;
    if (tiling.tiles() == 1 && !tiling.prefetches)
      tactics.push_back({StreamConfig(tiling), resources_of(tiling, shape, left, footprint)});
  }
  return tactics;
}

TacticName describe(const StreamConfig& config) {
  return {format("stream warps={} slices={}{}{}", config.warps, config.slices, config.prefetches ? " prefetch" : "",
                 config.is_halved ? " halved" : ""),
          format(" ahead={}", config.ahead)};
}

void generate(const StreamConfig& config, const Resources& resources, StepContext& context) {
  StreamMatMul(config, resources, context).generate();
}

}  // namespace kiln
