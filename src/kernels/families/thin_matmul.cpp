// Products of up to some dozens of rows with each weight. A block has a team of rows and some lines of the weights,
// which go from memory straight to registers as the left operand of mma. The rows come through L1, or a step at a time
// through shared memory, so any depth fits.
//
// With experts, a team's rows have the same one. For more than a few rows, a first launch groups them. The grid has
// room for any routing, and blocks without rows leave, so the host need not know the routing.
#include "kernels/families/thin_matmul.hpp"

#include <functional>

#include "graph/access.hpp"
#include "kernels/expressions/expression_writer.hpp"
#include "kernels/loops/summation.hpp"
#include "ptx/small_float.hpp"
#include "ptx/threads.hpp"
#include "target/estimate.hpp"

namespace kiln::thin {
namespace {

using ptx::Accumulators;
using ptx::Value;
using ptx::Values;

class ThinKernel {
 public:
  ThinKernel(const ThinShape& shape, const ThinTiling& tiling, const std::optional<Grouping>& grouping,
             const Resources& resources, StepContext& context)
      : shape_(shape),
        tiling_(tiling),
        grouping_(grouping),
        frame_(context, resources),
        stores_(stores_of_vectors()),
        writer_(frame_, kLaneAxis, lanes(), accuracy_for(context.graph(), stores_)),
        // Left to itself, the assembler loads so far ahead that few blocks fit.
        blocks_(std::clamp(occupancy(resources.threads, resources.registers, resources.shared_bytes, context.machine()),
                           1, 4)),
        sums_(tiling.line_tiles, tiling.row_tiles),
        warp_{ptx::warp_index() / tiling.slices, tiling.owners(), ptx::warp_index() % tiling.slices, tiling.slices},
        split_(tiling.splits == 1 ? Value(0) : ptx::block_index(1)),
        first_piece_((split_ * tiling.slices + warp_.slice) * own_pieces() + ptx::lane_index() % kPiecesPerStep) {
    for (const MatMul& product : shape.products)
      readers_.emplace_back(frame_, product, shape.experts * shape.product_lines(), shape.runs);
    // Either the weights or the rows must be put in the other's order.
    if (readers_.front().cheapest_order() == readers_.back().cheapest_order() &&
        tiling.row_tiles <= 2 * tiling.line_tiles)
      order_ = readers_.front().cheapest_order();
  }

  void generate(const Dim& condition) {
    const Shape grid{tiling_.teams(shape_), tiling_.line_blocks(shape_)};
    const Values block = frame_.unflatten(ptx::block_index(), grid);
    first_line_ =
        block[1] * tiling_.lines() + warp_.owner * (tiling_.line_tiles * kTileLines) + Accumulators::row_of(0) * 2;
    if (shape_.routed) {
      Frame::wait_for_previous_kernel();
      find_team(block[0]);
      start_weights();
    } else {
      const Value first = block[0] * tiling_.rows();
      team_ = {0, first, ptx::min(frame_.size(shape_.rows, ptx::Type::I32) - first, tiling_.rows())};
      start_weights();
      Frame::wait_for_previous_kernel();
      preload_epilogue();
    }
    frame_.run_part([&] {
      staged_ = frame_.allocate(tiling_.staging(shape_).bytes());
      multiply_as_few_as(team_[Grouping::kCount].is_constant() ? tiling_.row_tiles
                                                               : std::max(tiling_.row_tiles / kMostRowTiles, 1));
    });
    sum_across_warps(frame_, sums_, warp_, [&] {
      sum_across_blocks(frame_, sums_, ptx::block_index() * tiling_.owners() + warp_.owner,
                        product(grid) * tiling_.owners(), split_, tiling_.splits, [&] { write(); });
    });
    frame_.finish(
        shape_.routed ? "routed_matmul" : "thin_matmul", {product(grid) * condition, tiling_.splits, 1},
        {blocks_, shape_.runs > 1 && tiling_.row_tiles < kMostRowTiles ? WeightReader::kCarveOutPercent : -1});
  }

 private:
  Value index(const Value& value) const { return ptx::convert(value, frame_.index_type()).assume_natural(); }
  int round_pieces() const { return tiling_.ahead * kPiecesPerStep; }
  int own_pieces() const { return tiling_.rounds(shape_) * round_pieces(); }
  const WeightReader& reader_of(size_t own_line) const { return readers_[own_line % readers_.size()]; }
  Value is_grouped() { return frame_.size(shape_.is_grouped, ptx::Type::I32) != 0; }

  void find_team(const Value& number) {
    if (shape_.is_grouped != 1) {
      const Value row = ptx::min(number, frame_.size(shape_.rows, ptx::Type::I32) - 1);
      team_ = {expert_of(frame_, row), row, Value::integer(ptx::Type::I32, 1)};
    }
    if (!grouping_) return;
    const Values listed = ptx::load_vector(frame_.reads(grouping_->teams).element(number, Grouping::kFields * 4),
                                           DType::I32, Grouping::kFields, is_grouped());
    if (team_.empty()) team_ = listed;
    for (size_t field = 0; field < team_.size(); ++field)
      team_[field] = ptx::select(is_grouped(), listed[field], team_[field]);
    ptx::exit_if(team_[Grouping::kCount] <= 0);
  }

  // Places beyond the team's last row are the last.
  Value row_at(const Value& place) {
    const Value number = team_[Grouping::kFirst] + ptx::min(place, team_[Grouping::kCount] - 1);
    if (!grouping_) return number.assume_natural();
    const Value listed = ptx::load(frame_.reads(grouping_->order).element(number, 4), DType::I32, is_grouped());
    return ptx::select(is_grouped(), listed, number).assume_natural();
  }

  // There is a loop for each power of two of row tiles.
  void multiply_as_few_as(int row_tiles) {
    if (row_tiles >= tiling_.row_tiles) return multiply(row_tiles);
    ptx::if_else(
        team_[Grouping::kCount] <= row_tiles * kTileRows, [&] { multiply(row_tiles); },
        [&] { multiply_as_few_as(2 * row_tiles); });
  }

  Value has_piece(const Value& piece, int further_steps) const {
    return piece < shape_.pieces - further_steps * kPiecesPerStep;
  }

  // Beyond the last line, promoted sums need lines that differ, or all of a row's are too often small by chance.
  Value existing_line(const Value& line) const {
    const auto lines = static_cast<int>(shape_.lines);
    const bool wraps = tiling_.sums == Sums::Promoted && lines % tiling_.lines() != 0;
    return wraps ? line.assume_natural() % lines : ptx::min(line, lines - 1);
  }

  // Of each tile, a lane has two adjacent lines.
  std::vector<Values> fetch(const Value& piece, int further_steps, const Value& wanted) const {
    std::vector<Values> lines;
    for (int own = 0; own < 2 * tiling_.line_tiles; ++own) {
      const Value line = existing_line(first_line_ + (own / 2 * kTileLines + own % 2));
      const Value column =
          index(team_[Grouping::kExpert]) * shape_.product_lines() + index(line) / static_cast<int>(readers_.size());
      lines.push_back(reader_of(own).fetch(column, index(piece), further_steps * kPiecesPerStep,
                                           wanted & has_piece(piece, further_steps)));
    }
    return lines;
  }

  void start_weights() {
    held_.resize(tiling_.ahead);
    for (int step = 0; step < tiling_.ahead; ++step) {
      for (const Values& line : fetch(first_piece_, step, true)) held_[step].emplace_back(line.begin(), line.end());
    }
  }

  ptx::Address row_address(const Value& place) {
    const Expr& a = shape_.products[0].a;
    const Dim start = offset_of(frame_.context().graph(), a).at(Index{0, Dim::axis(0, shape_.rows), 0, 0});
    return frame_.element(frame_.reads(a.id()), size_of(shape_.type), start, Values{index(row_at(place))});
  }

  std::vector<ptx::Address> own_rows(int row_tiles) {
    std::vector<ptx::Address> rows;
    for (int tile = 0; tile < row_tiles; ++tile)
      rows.push_back(row_address(Accumulators::row_of(0) + tile * kTileRows));
    return rows;
  }

  Values load_directly(std::span<const ptx::Address> rows, const Value& piece, int step, int run) const {
    Values words;
    for (const ptx::Address& row : rows) {
      const ptx::Address own =
          row.element(piece, shape_.runs * kChunkBytes) + (step * kPiecesPerStep * shape_.runs + run) * kChunkBytes;
      const Values chunk = ptx::load_words(own, kChunkBytes, has_piece(piece, step));
      words.insert(words.end(), chunk.begin(), chunk.end());
    }
    return words;
  }

  void multiply(int row_tiles) {
    const int rounds = tiling_.rounds(shape_);
    std::optional<StagedRows> staged;
    if (tiling_.stages > 0) {
      staged.emplace(StagedRows::Layout{row_tiles * kTileRows, tiling_.slices, shape_.runs, tiling_.stages},
                     StagedRows::Depth{split_ * (tiling_.slices * own_pieces()), rounds * tiling_.ahead, shape_.pieces},
                     staged_, frame_.threads(), [&](const Value& place) { return row_address(place); });
    }
    const std::vector<ptx::Address> rows = own_rows(staged ? 0 : row_tiles);
    const Accumulators sums = sums_.columns(0, row_tiles);
    Summation summation(sums, tiling_.sums_of(row_tiles), shape_.type);
    ptx::for_range(0, rounds, 1, [&](const Value& round) {
      const Value piece = first_piece_ + round * round_pieces();
      for (int step = 0; step < tiling_.ahead; ++step) {
        const Value number = round * tiling_.ahead + step;
        if (staged) staged->await(number);
        std::vector<Values> fetched;
        for (const std::vector<ptx::Variable>& line : held_[step]) fetched.push_back(ptx::get_all(line));
        for_each_run(summation, [&](int run) {
          const Values words = staged ? staged->load(number, warp_.slice, run) : load_directly(rows, piece, step, run);
          multiply_run(summation, fetched, run, words);
        });
        if (rounds == 1) continue;
        const std::vector<Values> later = fetch(piece, tiling_.ahead + step, round < rounds - 1);
        for (size_t line = 0; line < later.size(); ++line) ptx::set_all(held_[step][line], later[line]);
      }
      summation.end_slice();
    });
    summation.finish(frame_, 2 * shape_.steps * shape_.runs, [&] { multiply_again(summation, row_tiles); });
  }

  // The assembler would interleave a step's slices, and spill. So each is behind a condition that it cannot see
  // through.
  void for_each_run(Summation& summation, const std::function<void(int)>& body) const {
    constexpr int kRunsOfSlice = 2;
    const bool has_slices = summation.is_promoted() && shape_.runs >= kRunsOfSlice;
    for (int run = 0; !has_slices && run < shape_.runs; ++run) body(run);
    for (int first = 0; has_slices && first < shape_.runs; first += kRunsOfSlice) {
      ptx::if_then(team_[Grouping::kFirst] >= -first, [&] {
        for (int run = first; run < first + kRunsOfSlice; ++run) body(run);
        summation.end_slice();
      });
    }
  }

  // It is rare, so its code is short and nothing is fetched ahead.
  void multiply_again(Summation& summation, int row_tiles) {
    const std::vector<ptx::Address> rows = own_rows(row_tiles);
    ptx::for_range(0, own_pieces(), kPiecesPerStep, [&](const Value& further) {
      const Value piece = first_piece_ + further;
      const std::vector<Values> fetched = fetch(piece, 0, true);
      for (int run = 0; run < shape_.runs; ++run)
        multiply_run(summation, fetched, run, load_directly(rows, piece, 0, run));
    });
  }

  Values in_order_of_weights(const Values& words) const {
    constexpr unsigned kLowHalves = 0x5410;
    constexpr unsigned kHighHalves = 0x7632;
    if (order_ == ptx::RunOrder::Natural) return words;
    Values ordered;
    for (size_t word = 0; word < words.size(); ++word) {
      const size_t first = word / 4 * 4 + word % 4 / 2;
      ordered.push_back(ptx::permute_bytes(words[first], words[first + 2], word % 2 == 0 ? kLowHalves : kHighHalves));
    }
    return ordered;
  }

  // `words` has four for each tile of rows.
  void multiply_run(Summation& summation, const std::vector<Values>& fetched, int run, const Values& words) const {
    const Values factors = in_order_of_weights(words);
    std::vector<Values> lines;
    for (const Values& line : fetched) lines.push_back(reader_of(lines.size()).expand(line, run, order_));
    for (const size_t half : {0, 2}) {
      Values left;
      for (size_t line = 0; line < lines.size(); line += 2)
        left.insert(left.end(),
                    {lines[line][half], lines[line + 1][half], lines[line][half + 1], lines[line + 1][half + 1]});
      Values right;
      for (size_t first = half; first < factors.size(); first += 4)
        right.insert(right.end(), {factors[first], factors[first + 1]});
      summation.multiply(left, right);
    }
  }

  // A thread stores vectors of adjacent columns.
  static constexpr int kLaneAxis = 3;
  int lanes() const { return shape_.parts == 1 && shape_.lines % 2 == 0 ? 2 : 1; }
  int vector_lines() const { return shape_.parts * lanes(); }
  int vectors() const { return static_cast<int>(shape_.lines / vector_lines()); }
  int output_rows() const { return team_[Grouping::kCount].is(1) ? 1 : 2 * tiling_.row_tiles; }
  static Value place_of(int own_row) { return Accumulators::first_column() + Accumulators::further_column(own_row); }

  std::vector<Store> stores_of_vectors() const {
    const Index axes = axes_of(Shape{1, shape_.rows, vectors(), lanes()});
    std::vector<Store> stores = frame_.group().stores;
    for (Store& store : stores) {
      const auto with_body = [&](const Expr& part) { return part.op() == Op::Result ? shape_.routed->body : part; };
      if (shape_.routed) store.body = rewrite(store.body, with_body);
      store = at(store, Index{0, axes[1], axes[2] * lanes() + axes[kLaneAxis]});
    }
    return stores;
  }

  void for_each_vector(int own_row,
                       const std::function<void(const ExpressionWriter::Site&, const Value& exists)>& use) {
    const Value row = index(row_at(place_of(own_row)));
    for (int own = 0; own < 2 * tiling_.line_tiles; own += vector_lines()) {
      const Value vector = (first_line_ + (own / 2 * kTileLines + own % 2)).assume_natural() / vector_lines();
      ExpressionWriter::Site site{{index(0), row, index(ptx::min(vector, vectors() - 1))},
                                  std::vector<Values>(shape_.parts)};
      for (int next = 0; next < vector_lines(); ++next)
        site.results[next % shape_.parts].push_back(sums_.at(own + next, own_row).get());
      use(site, vector < vectors());
    }
  }

  // A residual or a gate would otherwise cost a trip to L2 at the end of a kernel that takes only a few.
  void preload_epilogue() {
    constexpr int kMostTiles = 4;
    if (tiling_.row_tiles * tiling_.line_tiles > kMostTiles) return;
    for (int own_row = 0; own_row < output_rows(); ++own_row) {
      for_each_vector(own_row, [&](const ExpressionWriter::Site& site, const Value& /*exists*/) {
        for (const Store& store : stores_) writer_.preload(store.body, site, ExpressionWriter::Sources::All);
      });
    }
  }

  void write() {
    for (int own_row = 0; own_row < output_rows(); ++own_row) {
      ptx::if_then(place_of(own_row) < team_[Grouping::kCount], [&] {
        ExpressionWriter writer = writer_;
        for_each_vector(own_row, [&](const ExpressionWriter::Site& site, const Value& exists) {
          for (const Store& store : stores_) writer.store(store, site, exists);
        });
      });
    }
  }

  const ThinShape& shape_;
  ThinTiling tiling_;
  std::optional<Grouping> grouping_;
  Frame frame_;
  std::vector<Store> stores_;
  ExpressionWriter writer_;
  int blocks_;  // of a processor
  std::vector<WeightReader> readers_;
  ptx::RunOrder order_ = ptx::RunOrder::Natural;
  Accumulators sums_;  // lines by rows
  WarpSlices warp_;
  Value split_;
  Value first_piece_;  // of the lane
  ptx::Address staged_;
  Value first_line_;
  Values team_;
  std::vector<std::vector<std::vector<ptx::Variable>>> held_;  // by step and line
};

}  // namespace

void generate_kernel(const ThinShape& shape, const ThinTiling& tiling, const std::optional<Grouping>& grouping,
                     const Resources& resources, const Dim& condition, StepContext& context) {
  ThinKernel(shape, tiling, grouping, resources, context).generate(condition);
}

}  // namespace kiln::thin
