#include "kernels/sources/computing_loader.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/loops/row_loop.hpp"
#include "ptx/small_float.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kLaneAxis = RowTiling::kLaneAxis;
constexpr int kMostHeldChunks = 16;  // of a thread, while it takes statistics

int lanes_of(DType type) { return kChunkBytes / size_of(type); }

// The rows, the chunks of a row, and the lanes.
Shape chunk_extents(const Group& group, const Dim& depth, DType type) {
  return {group.extents[kRowAxis], floor_div(depth, lanes_of(type)), lanes_of(type)};
}

Expr in_chunks(const Group& group, const Dim& depth, DType type) {
  const Index axes = axes_of(chunk_extents(group, depth, type));
  const Expr body = group.left->body.at(Index{axes[0], axes[1] * lanes_of(type) + axes[kLaneAxis]});
  return is_float(type) ? unrounded(body, type) : body;
}

bool has_whole_tiles(const StepContext& context, const Product& product, int rows, int rows_per_pass) {
  return context.specialized() && product.rows.is_multiple_of(rows) && rows % rows_per_pass == 0;
}

// With axis 0 counting the rows of each whole tile's first pass. That shows what passes share, such as an image's gate.
Expr in_pass(const Expr& body, const Product& product, int rows, int rows_per_pass, int pass) {
  const Dim tiles = floor_div(product.rows, rows);
  const Dim chunk = Dim::axis(1, floor_div(product.depth, lanes_of(product.type)));
  const Dim lane = Dim::axis(kLaneAxis, lanes_of(product.type));
  const Dim row = Dim::axis(0, tiles) * rows + pass * rows_per_pass + Dim::axis(kLaneAxis + 1, rows_per_pass);
  const Dim number = Dim::axis(0, tiles * rows_per_pass);
  return body.at(Index{row, chunk, lane})
      .at(Index{floor_div(number, rows_per_pass), chunk, lane, mod(number, rows_per_pass)});
}

// As a gate is applied. F32 holds such a product exactly, so multiplying pairs in F16 rounds it just the same.
bool is_product_of_halves(const Expr& body, DType type) {
  const auto is_half = [](const Expr& factor) {
    return factor.op() == Op::Load && factor.storage_type() == DType::F16 && factor.uses_axis(kLaneAxis);
  };
  return type == DType::F16 && body.op() == Op::Mul && std::ranges::all_of(body.operands(), is_half);
}

RowTiling tiling_for_statistics(const Product& product, int chunks, int threads) {
  return {{product.rows, product.depth}, true, {lanes_of(product.type), chunks, threads}};
}

// How many of a thread's rows are loaded at once.
int passes_at_once(const RowTiling& tiling) {
  const int64_t chunks = ceil_div(tiling.length.constant(), tiling.config.threads_per_row);
  return tiling.is_unrolled ? std::max(static_cast<int>(kMostHeldChunks / chunks), 1) : 1;
}

}  // namespace

bool suits_computing_loader(const StepContext& context) {
  const auto* matmul = std::get_if<MatMul>(&context.anchor().primitive);
  if (!matmul) return false;
  const DType type = matmul->operand_type;
  const bool is_supported = type == DType::I8 ? context.group().left->reductions.empty()
                                              : (type == DType::F16 || type == DType::BF16) && context.specialized();
  if (!is_supported || !matmul->depth.is_constant() || matmul->depth == 0 ||
      !matmul->depth.is_multiple_of(lanes_of(type))) {
    return false;
  }
  return std::ranges::all_of(loads_in(in_chunks(context.group(), matmul->depth, type)), [&](const Expr& load) {
    const Dim offset = offset_of(context.graph(), load);
    return is_view(load) && (!offset.uses_axis(kLaneAxis) || is_vector(offset, kLaneAxis, lanes_of(type)));
  });
}

ComputingLoader::ComputingLoader(Frame& frame, const Product& product, const ptx::SharedTile& tile,
                                 const ptx::Value& first_row)
    : frame_(frame),
      product_(product),
      tile_(tile),
      rows_per_pass_(frame.threads() / tile.chunks_per_row()),
      has_whole_tiles_(has_whole_tiles(frame.context(), product, tile.rows(), rows_per_pass_)),
      accuracy_(is_float(product.type) ? accuracy_for(frame.context().graph(), frame.group()) : ptx::Accuracy::Full),
      own_row_(ptx::thread_index() / tile.chunks_per_row()),
      own_chunk_(ptx::thread_index() % tile.chunks_per_row()),
      first_row_(ptx::convert(first_row, frame.index_type())) {
  const Expr body = in_chunks(frame.group(), product.depth, product.type);
  for (int number = 0; number * rows_per_pass_ < tile.rows(); ++number) {
    Pass& pass = passes_.emplace_back();
    pass.body = has_whole_tiles_ ? in_pass(body, product, tile.rows(), rows_per_pass_, number) : body;
    pass.loads = unconditional_loads(pass.body);
    std::erase_if(pass.loads, [](const Expr& load) { return is_sub_byte(load.storage_type()); });
  }
}

// A RowLoop has no block that lies wholly beyond the last row, so such a pass repeats the one before.
ptx::Value ComputingLoader::first_row_of(int pass) const {
  const ptx::Value row = first_row_ + pass * rows_per_pass_;
  if (frame_.group().left->reductions.empty() || product_.rows.is_multiple_of(tile_.rows())) return row;
  return ptx::min(row, frame_.size(round_up(product_.rows, rows_per_pass_) - rows_per_pass_));
}

void ComputingLoader::take_statistics() {
  const std::vector<Reduction>& reductions = frame_.group().left->reductions;
  if (reductions.empty()) return;
  const RowTiling tiling = tiling_for_statistics(product_, tile_.chunks_per_row(), frame_.threads());
  const auto passes = static_cast<int>(passes_.size());
  for (int first = 0; first < passes; first += passes_at_once(tiling)) {
    std::deque<RowLoop> loops;
    for (int pass = first; pass < std::min(first + passes_at_once(tiling), passes); ++pass) {
      loops.emplace_back(frame_, tiling, reductions, accuracy_, (first_row_of(pass) / rows_per_pass_).assume_natural())
          .preload({}, ExpressionWriter::Sources::All, kMostHeldChunks * tiling.config.lanes);
    }
    for (int number = 0; number < std::ssize(loops); ++number) {
      loops[number].reduce();
      passes_[first + number].statistics = loops[number].row_site().results;
    }
  }
}

ptx::Value ComputingLoader::chunk_in(const ptx::Value& depth_tile) const {
  return ptx::convert(depth_tile * tile_.chunks_per_row() + own_chunk_, frame_.index_type());
}

// Past an edge the last row or chunk is computed again, which spares the loads a guard.
ExpressionWriter::Site ComputingLoader::site_of(int pass, const ptx::Value& depth_tile) const {
  const ptx::Value own_row = ptx::convert(own_row_, frame_.index_type());
  const ptx::Value last_chunk = frame_.size(floor_div(product_.depth, lanes_of(product_.type)) - 1);
  const ptx::Value row = has_whole_tiles_ ? first_row_ / tile_.rows() * rows_per_pass_ + own_row
                                          : ptx::min(first_row_of(pass) + own_row, frame_.size(product_.rows) - 1);
  return {{row.assume_natural(), ptx::min(chunk_in(depth_tile), last_chunk).assume_natural()},
          passes_[pass].statistics};
}

ExpressionWriter ComputingLoader::new_writer() const { return {frame_, kLaneAxis, lanes_of(product_.type), accuracy_}; }

ComputingLoader::Loaded ComputingLoader::load(const ptx::Value& depth_tile) const {
  ExpressionWriter writer = new_writer();
  Loaded loaded;
  for (int pass = 0; pass < std::ssize(passes_); ++pass) {
    const ExpressionWriter::Site site = site_of(pass, depth_tile);
    for (const Expr& load : passes_[pass].loads) loaded.push_back(writer.load_words(load, site));
  }
  return loaded;
}

void ComputingLoader::store(const ptx::Address& to, const ptx::Value& depth_tile, const Loaded& loaded,
                            const ptx::Value& wanted) const {
  // A chunk beyond the depth meets zeros in the right operand, so only floats must be cleared, which may be infinite.
  const Dim chunks = floor_div(product_.depth, lanes_of(product_.type));
  const ptx::Value is_kept = !is_float(product_.type) || chunks.is_multiple_of(tile_.chunks_per_row())
                                 ? ptx::Value(true)
                                 : chunk_in(depth_tile) < frame_.size(chunks);
  ExpressionWriter writer = new_writer();
  std::span<const ptx::Values> rest = loaded;
  for (int further = 0; further < tile_.rows(); further += rows_per_pass_) {
    const int number = further / rows_per_pass_;
    const Pass& pass = passes_[number];
    ptx::Values words = words_of(writer, pass, site_of(number, depth_tile), rest.first(pass.loads.size()));
    rest = rest.subspan(pass.loads.size());
    for (ptx::Value& word : words) word = ptx::select(is_kept, word, 0);
    const ptx::Value is_in_tile =
        further + rows_per_pass_ <= tile_.rows() ? ptx::Value(true) : own_row_ < tile_.rows() - further;
    ptx::store_words(tile_.at(to, own_row_, own_chunk_, further), words, kChunkBytes, wanted & is_in_tile);
  }
}

ptx::Values ComputingLoader::words_of(ExpressionWriter& writer, const Pass& pass, ExpressionWriter::Site site,
                                      std::span<const ptx::Values> loaded) const {
  if (is_product_of_halves(pass.body, product_.type)) {
    ptx::Values words;
    std::ranges::transform(loaded.front(), loaded.back(), std::back_inserter(words), ptx::multiply_f16_pairs);
    return words;
  }
  for (size_t number = 0; number < loaded.size(); ++number) {
    const Expr& load = pass.loads[number];
    const int lanes = load.uses_axis(kLaneAxis) ? lanes_of(product_.type) : 1;
    site.results.push_back(ptx::unpack(loaded[number], load.storage_type(), lanes));
  }
  const Expr body = rewrite(pass.body, [&](const Expr& part) {
    const auto number = std::ranges::find(pass.loads, part) - pass.loads.begin();
    return number == std::ssize(pass.loads)
               ? part
               : result(static_cast<int>(std::ssize(pass.statistics) + number), part.type());
  });
  return ptx::pack(writer.evaluate(body, site), product_.type);
}

void ComputingLoader::copy(ptx::ChunkCopies& copies, const ptx::Address& to, const ptx::Value& depth_tile,
                           const ptx::Value& wanted) const {
  copies.finish_later([=, this, loaded = load(depth_tile)] { store(to, depth_tile, loaded, wanted); });
}

void ComputingLoader::start_ahead(const ptx::Value& depth_tile) {
  const Loaded loaded = load(depth_tile);
  std::vector<Expr> loads;
  for (const Pass& pass : passes_) {
    for (const Expr& load : pass.loads) {
      // What several passes load is held once. Only in whole tiles does an expression show the pass's rows.
      const auto first = has_whole_tiles_ || !load.uses_axis(0) ? std::ranges::find(loads, load) : loads.end();
      const ptx::Values& words = loaded[loads.size()];
      ahead_.push_back(first == loads.end() ? std::vector<ptx::Variable>(words.begin(), words.end())
                                            : ahead_[first - loads.begin()]);
      loads.push_back(load);
    }
  }
}

void ComputingLoader::advance(const ptx::Address& to, const ptx::Value& depth_tile) const {
  Loaded held;
  for (const std::vector<ptx::Variable>& words : ahead_) held.push_back(ptx::get_all(words));
  store(to, depth_tile, held, true);
  const Loaded next = load(depth_tile + 1);
  for (size_t number = 0; number < next.size(); ++number) ptx::set_all(ahead_[number], next[number]);
}

ComputingCost::ComputingCost(const StepContext& context, const Product& product)
    : context_(context), product_(product) {
  constexpr double kPairInstructions = 7;
  const Expr body = in_chunks(context.group(), product.depth, product.type);
  const auto cost_of = [&](const std::vector<Expr>& values) {
    return ExpressionCost(context, chunk_extents(context.group(), product.depth, product.type), {0, 1}, values, {});
  };
  const auto instructions_of = [](const ExpressionCost& cost) {
    return cost.of_warp(8, 4).instructions - cost.address_instructions();
  };
  loads_ = loads_in(body);
  std::vector<Expr> shared = loads_;
  std::erase_if(shared, [](const Expr& load) { return load.uses_axis(0) || !load.uses_axis(1); });
  const ExpressionCost cost = cost_of({body});
  of_column_ = {.instructions = instructions_of(cost_of(shared))};
  const double instructions = is_product_of_halves(body, product.type)
                                  ? kPairInstructions
                                  : instructions_of(cost) - of_column_.instructions + lanes_of(product.type);
  // What several rows share comes from L1.
  double further_bytes = -kChunkBytes;
  for (const Expr& load : loads_) {
    if (provably_le(product.rows * product.depth, kiln::product(context.graph()[load.id()].shape)))
      further_bytes += lanes_of(product.type) * size_of(load.storage_type());
  }
  further_bytes = std::max(further_bytes, 0.0);
  of_chunk_ = {.instructions = instructions / ptx::kWarpSize,
               .local_bytes = cost.own_bytes(),
               .global_bytes = further_bytes,
               .global_lines = further_bytes / kLineBytes};
}

bool ComputingCost::allows(const Tile& tile) const {
  return context_.group().left->reductions.empty() || tile.rows * tile.chunks % (tile.warps * ptx::kWarpSize) == 0;
}

// The chunks wait in registers, which need no addresses for copies in return.
int ComputingCost::registers(const Tile& tile) const {
  const int rows_per_pass = tile.warps * ptx::kWarpSize / tile.chunks;
  const auto passes = static_cast<int>(ceil_div(tile.rows, rows_per_pass));
  const bool is_whole = has_whole_tiles(context_, product_, tile.rows, rows_per_pass);
  int registers = passes * (static_cast<int>(context_.group().left->reductions.size()) - (is_whole ? 2 : 0));
  for (const Expr& load : loads_) {
    const auto in = [&](int pass) { return in_pass(load, product_, tile.rows, rows_per_pass, pass); };
    const bool is_shared = !load.uses_axis(0) || (is_whole && in(0) == in(passes - 1));
    const int words = load.uses_axis(kLaneAxis) ? lanes_of(product_.type) * size_of(load.storage_type()) / 4 : 1;
    registers += words * (is_shared ? 1 : passes);
  }
  return registers;
}

Work ComputingCost::beyond_copies(const Tile& tile) const {
  return of_chunk_ * (tile.rows * tile.chunks) + of_column_ * tile.warps;
}

Work ComputingCost::of_statistics(const Tile& tile) const {
  const std::vector<Reduction>& reductions = context_.group().left->reductions;
  if (reductions.empty()) return {};
  const RowTiling tiling = tiling_for_statistics(product_, tile.chunks, tile.warps * ptx::kWarpSize);
  const RowCost cost(context_, tiling, reductions, {}, {});
  const double passes = static_cast<double>(tile.rows) / tiling.rows_per_block();
  const Work of_pass = cost.of(tiling);
  Work work = of_pass * passes;
  work.trips = of_pass.trips * std::ceil(passes / passes_at_once(tiling));
  work.global_bytes = cost.own_bytes() * tile.rows * context_.count(tiling.length);
  work.global_lines = work.global_bytes / std::min(kLineBytes, tile.chunks * kChunkBytes);
  return work;
}

}  // namespace kiln
