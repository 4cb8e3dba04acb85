// Attention over a cache whose length only the GPU knows. The query heads of one key head share a block, and blocks
// share out the keys when there are too few queries to fill the GPU. For a few tokens this one kernel also updates the
// cache, and fetches its first keys before the previous kernel ends.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/loops/flash_loop.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "kernels/sources/cache_access.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Value;
using ptx::Values;
using Cached = CacheAccess::Tensor;

constexpr std::array kTensors{CacheAccess::kKeys, CacheAccess::kValues};

// The queries, then for each stage its keys and its values.
struct CacheTiling : CacheConfig {
  CacheTiling(const CacheConfig& config, const CacheShape& shape)
      : CacheConfig(config),
        tile_rows(shape.tile_rows),
        query(rows(), static_cast<int>(round_up(shape.chunks, ptx::kChunksPerStep))),
        cache(keys(), query.chunks_per_row()),
        output_tiles(static_cast<int>(ceil_div(shape.attention.head_size.constant(), ptx::kMmaColumns)) / column_parts),
        token_passes(decodes ? static_cast<int>(ceil_div(most_tokens, shape.rows_per_pass(threads()))) : 0) {}

  int threads() const { return warps * ptx::kWarpSize; }
  int slices() const { return warps / writers(); }
  int writers() const { return row_tiles * column_parts; }
  int rows() const { return row_tiles * tile_rows; }
  int keys() const { return slices() * warp_keys; }
  int shared_bytes() const {
    return std::max(query.bytes() + stages * 2 * cache.bytes(),
                    OnlineSoftmax::bytes_to_join(1, output_tiles, writers(), slices()));
  }

  int registers() const {
    return 4 * output_tiles + warp_keys / 2 + 8 * token_passes + 80 + Summation::registers(sums, 1, output_tiles);
  }

  int tile_rows;
  ptx::SharedTile query;
  ptx::SharedTile cache;
  int output_tiles;  // of a warp
  int token_passes;  // new tokens of which a thread holds a chunk
};

// The blocks that share out the keys of one tile of queries. Each has a processor to itself.
Dim split_count(const CacheShape& shape, const CacheTiling& tiling, const Machine& machine) {
  constexpr int kMostSplits = 32;
  const Dim seen = shape.cache.most_keys + (shape.attention.first_key.is_constant(0) ? 0 : tiling.keys());
  // Joining blocks costs about as much as four of the smaller tiles.
  const Dim shares = ceil_div(seen, tiling.keys() * (tiling.decodes ? 1 : 4));
  const Dim blocks = ceil_div(shape.rows, tiling.rows()) * shape.heads;
  return clamp(min(shares, floor_div(machine.processors, max(blocks, 1))), 1, kMostSplits);
}

class CachedAttentionKernel {
 public:
  CachedAttentionKernel(const CacheShape& shape, const CacheConfig& config, const Resources& resources,
                        StepContext& context)
      : shape_(shape),
        tiling_(config, shape),
        frame_(context, resources),
        row_tiles_(ceil_div(shape.rows, tiling_.rows())),
        block_(frame_.unflatten(ptx::convert(ptx::block_index(), frame_.index_type()), Shape{row_tiles_, shape.heads})),
        cache_(frame_, shape, tiling_.threads(), block_[1]),
        split_(ptx::block_index(1)),
        splits_(ptx::block_count(1)),
        // The last queries see the most keys, so they go first.
        first_row_(
            (frame_.size(row_tiles_, ptx::Type::I32) - 1 - ptx::convert(block_[0], ptx::Type::I32)).assume_natural() *
            tiling_.rows()),
        warp_{ptx::warp_index() % tiling_.writers(), tiling_.writers(),
              ptx::warp_index() / tiling_.writers() % tiling_.slices(), tiling_.slices()},
        first_column_(ptx::warp_index() / tiling_.row_tiles % tiling_.column_parts *
                      (tiling_.output_tiles * ptx::kMmaColumns)) {}

  // The launch happens where `condition` is 1.
  void generate(const Dim& condition = 1) {
    const Dim splits = split_count(shape_, tiling_, frame_.context().machine());
    frame_.run_part([&] { attend(); });
    loop_->softmax().join_warps(frame_, loop_->outputs(), warp_, [&] {
      const auto write = [&] {
        loop_->finish();
        const int columns = tiling_.column_parts * tiling_.output_tiles * ptx::kMmaColumns;
        epilogue({tiling_.rows(), columns, 1, tiling_.output_tiles, 2}).write(loop_->outputs());
      };
      if (splits == 1) return write();
      const Value has_query = warp_row() + ptx::Accumulators::row_of(0) < frame_.size(shape_.rows, ptx::Type::I32);
      loop_->softmax().join_blocks(
          frame_, loop_->outputs(),
          {ptx::block_index() * tiling_.writers() + warp_.owner,
           frame_.context().machine().processors * tiling_.writers(), split_, splits_, busy_splits_, has_query},
          write);
    });
    frame_.finish("cached_attention", {row_tiles_ * shape_.heads * condition, splits, 1});
  }

 private:
  // A new one whose row this thread would copy.
  struct Token {
    Value number;
    std::array<Values, 2> chunks;
  };

  // Otherwise an earlier launch has added them to the cache, or there are none.
  bool takes_tokens() const { return tiling_.decodes && shape_.cache.extends; }

  // No kernel of a run but this one writes an input, and a tile beyond the length does no harm.
  bool fetches_early() const {
    const auto is_input = [&](ValueId id) { return frame_.context().graph()[id].kind == ValueKind::Input; };
    return takes_tokens() && !shape_.has_codes() && shape_.attention.first_key.is_constant(0) &&
           ptx::target().dependent_launch && std::ranges::all_of(shape_.node.inputs, is_input);
  }

  // In a tile of half the rows, the other half of each product is of whatever follows it.
  Epilogue epilogue(const Epilogue::Tiling& tiling) {
    if (tiling_.tile_rows == ptx::kMmaRows) return {frame_, tiling, block_[1], warp_row(), first_column_};
    const auto find_row = [this](int own_row) {
      const Value row = ptx::convert(warp_row() + ptx::Accumulators::row_of(0), frame_.index_type());
      return Epilogue::Row{ptx::min(row, frame_.size(shape_.rows) - 1).assume_natural(),
                           own_row == 0 ? row < frame_.size(shape_.rows) : Value(false)};
    };
    return {frame_, tiling, block_[1], find_row, first_column_};
  }

  Value row_in_block() const { return ptx::warp_index() % tiling_.row_tiles * tiling_.tile_rows; }
  Value warp_row() const { return first_row_ + row_in_block(); }
  ptx::Address tile_of(Cached tensor, const ptx::Address& stage) const {
    return stage + tensor * tiling_.cache.bytes();
  }
  ptx::Address own_chunk_in(Cached tensor, const ptx::Address& stage, int further) const {
    return tiling_.cache.at(tile_of(tensor, stage), cache_.own_row(), cache_.own_chunk(), further);
  }
  Value has_row(int further, int rows) const {
    return further + cache_.rows_per_pass() <= rows ? cache_.takes_part() : cache_.own_row() < rows - further;
  }
  static Values zeros() { return Values(4, Value::integer(ptx::Type::U32, 0)); }

  void attend() {
    const ptx::Address queries = frame_.allocate(tiling_.query.bytes());
    CopyRing ring(frame_, tiling_.stages, 2 * tiling_.cache.bytes());
    clear_padding(queries, ring);
    if (fetches_early()) {
      copy_tile(ring, ring.stage(0), split_ * tiling_.keys(), frame_.size(shape_.past_capacity, ptx::Type::I32), true);
      ring.copies().commit();
    }
    Frame::wait_for_previous_kernel();
    loop_.emplace(frame_,
                  FlashLoop::Queries{block_[1], first_row_, tiling_.rows(), warp_row(), 1, tiling_.column_parts},
                  tiling_.sums);
    load_tokens(queries);
    // Whole blocks that have nothing to do leave: all after a bad length, and further on those without keys.
    ptx::if_then(start_ < 0, [&] {
      if (fetches_early()) ring.copies().wait(0);
      ptx::exit_if(true);
    });
    start_ = start_.assume_natural();

    const Value first_tile = loop_->first_key() / tiling_.keys();
    busy_splits_ =
        ptx::max(ptx::min((loop_->end_key() + tiling_.keys() - 1) / tiling_.keys() - first_tile, splits_), 1);
    const CopyRing::Turns turns{(first_tile + split_) * tiling_.keys(), loop_->end_key(), splits_ * tiling_.keys()};
    const auto fill = [&](const ptx::Address& stage, const Value& first_key, const Value& wanted) {
      copy_tile(ring, stage, first_key, takes_tokens() ? start_ : loop_->end_key(), wanted);
    };
    const auto mend = [&](const Value& first_key) {
      if (takes_tokens()) insert_tokens(ring.stage(0), first_key);
    };
    if (!fetches_early()) ring.prime(turns, fill);
    if (takes_tokens()) update_cache();
    ring.await([&] { mend(turns.first); });
    ptx::exit_if(split_ >= busy_splits_);

    const ptx::TilePlace query_place{tiling_.query, queries, row_in_block(), 0};
    const auto load_queries = [&](int step) { return ptx::load_left(query_place, 1, step, shape_.type); };
    const auto consume = [&](const CopyRing::Turn& turn) {
      const Value warp_key = warp_.slice * tiling_.warp_keys;
      const auto place = [&](Cached tensor) {
        // A part is whole periods of the swizzle.
        const Value skipped = tensor == CacheAccess::kKeys ? 0 : first_column_ * size_of(shape_.type);
        return ptx::TilePlace{tiling_.cache, tile_of(tensor, turn.stage) + skipped, warp_key, 0};
      };
      ptx::if_then(turn.number + warp_key < turns.end, [&] {
        loop_->attend({turn.number + warp_key, tiling_.warp_keys, tiling_.keys()},
                      loop_->on_mma(load_queries, query_place, place(CacheAccess::kKeys), place(CacheAccess::kValues)));
      });
    };
    ring.stream(turns, fill, consume, mend);
    loop_->check_sums([&] {
      ring.prime(turns, fill);
      ring.await();
      ring.stream(turns, fill, consume);
    });
  }

  // A product's step takes two chunks. The copies never touch this one.
  void clear_padding(const ptx::Address& queries, const CopyRing& ring) const {
    if (shape_.chunks % ptx::kChunksPerStep == 0) return;
    const auto clear = [&](const ptx::SharedTile& tile, const ptx::Address& start) {
      ptx::for_range(ptx::thread_index(), tile.rows(), tiling_.threads(), [&](const Value& row) {
        ptx::store_words(tile.at(start, row, shape_.chunks), zeros(), kChunkBytes);
      });
    };
    clear(tiling_.query, queries);
    for (int stage = 0; stage < tiling_.stages; ++stage) {
      for (const Cached tensor : kTensors) clear(tiling_.cache, tile_of(tensor, ring.stage(stage)));
    }
  }

  // Rows from `end` on become zeros, since even a weight of zero would keep a NaN.
  void copy_tile(CopyRing& ring, const ptx::Address& stage, const Value& first_key, const Value& end,
                 const Value& wanted) {
    const Value position = first_key + cache_.own_row();
    for (const Cached tensor : kTensors) {
      const bool reads_past = tiling_.decodes || !shape_.cache.extends;
      const ptx::Address from = reads_past ? cache_.past(tensor, position) : cache_.extended(tensor, position, false);
      for (int further = 0; further < tiling_.keys(); further += cache_.rows_per_pass()) {
        cache_.copy(ring.copies(), own_chunk_in(tensor, stage, further), from + further * shape_.row_bytes(),
                    wanted & has_row(further, tiling_.keys()), position < end - further);
      }
    }
  }

  // All loads come before any store, so that they wait for memory together.
  void load_tokens(const ptx::Address& query_tile) {
    std::vector<Values> queries;
    for (int further = 0; further < tiling_.rows(); further += cache_.rows_per_pass())
      queries.push_back(cache_.query(first_row_ + cache_.own_row() + further));
    start_ = cache_.start();
    for (int pass = 0; takes_tokens() && pass < tiling_.token_passes; ++pass) {
      const Value number =
          ((cache_.own_row() - start_) & (cache_.rows_per_pass() - 1)).assume_natural() + pass * cache_.rows_per_pass();
      tokens_.push_back(
          {number, {cache_.fresh(CacheAccess::kKeys, number), cache_.fresh(CacheAccess::kValues, number)}});
    }
    for (size_t pass = 0; pass < queries.size(); ++pass) {
      const int further = static_cast<int>(pass) * cache_.rows_per_pass();
      ptx::store_words(tiling_.query.at(query_tile, cache_.own_row(), cache_.own_chunk(), further), queries[pass],
                       kChunkBytes, has_row(further, tiling_.rows()));
    }
  }

  Value exists(const Token& token) {
    return cache_.takes_part() & (token.number < frame_.size(shape_.tokens, ptx::Type::I32));
  }

  void update_cache() {
    for (const Token& token : tokens_) {
      for (const Cached tensor : kTensors)
        ptx::store_words(cache_.extended(tensor, start_ + token.number, true), token.chunks[tensor],
                         shape_.chunk_bytes(), exists(token) & (split_ == 0));
    }
    // A cache that slides is moved by the next launch.
    ptx::if_then(~cache_.slides(), [&] { cache_.carry_over(start_, split_, splits_); });
  }

  // A thread changes only chunks that it has copied itself, which needs no barrier.
  void insert_tokens(const ptx::Address& stage, const Value& first_key) {
    const Value& end_key = loop_->end_key();
    ptx::if_then((first_key + tiling_.keys() > start_) & (first_key < end_key), [&] {
      for (int further = 0; fetches_early() && further < tiling_.keys(); further += cache_.rows_per_pass()) {
        ptx::store_words(own_chunk_in(CacheAccess::kValues, stage, further), zeros(), kChunkBytes,
                         has_row(further, tiling_.keys()) & (first_key + cache_.own_row() >= end_key - further));
      }
      for (const Token& token : tokens_) {
        const Value row = start_ + token.number - first_key;
        for (const Cached tensor : kTensors) {
          ptx::store_words(
              tiling_.cache.at(tile_of(tensor, stage), ptx::max(row, 0).assume_natural(), cache_.own_chunk()),
              cache_.as_operand(token.chunks[tensor]), kChunkBytes,
              exists(token) & (start_ + token.number < end_key) & (row >= 0) & (row < tiling_.keys()));
        }
      }
    });
  }

  const CacheShape& shape_;
  CacheTiling tiling_;
  Frame frame_;
  Dim row_tiles_;
  Values block_;
  CacheAccess cache_;
  Value split_;
  Value splits_;
  Value first_row_;
  WarpSlices warp_;
  Value first_column_;  // of the warp

  std::optional<FlashLoop> loop_;
  Value start_;
  Value busy_splits_;
  std::vector<Token> tokens_;
};

// The largest tiles that fit.
class ConfigSearch {
 public:
  ConfigSearch(const CacheShape& shape, const Target& target)
      : shape_(shape), target_(target), row_bytes_(shape.chunks * kChunkBytes) {}

  std::optional<CacheConfig> for_decoding(int64_t tokens) const {
    constexpr int kMostTokens = 16;
    constexpr int kMostWarps = 8;
    if (tokens < 1 || tokens > kMostTokens || tokens * shape_.cache.members > int64_t{kMostWarps} * shape_.tile_rows)
      return {};
    const auto row_tiles = static_cast<int>(
        std::bit_ceil(static_cast<unsigned>(ceil_div(tokens * shape_.cache.members, shape_.tile_rows))));
    const int most_bytes = row_tiles > 1 || is_wide() ? target_.shared_bytes_per_block : modest_bytes();
    for (int warps = kMostWarps; warps >= row_tiles; warps /= 2) {
      for (int parts = 1; parts * row_tiles <= warps; parts *= 2) {
        if (const auto config =
                with_most_keys({true, warps, 0, 1, parts, row_tiles, static_cast<int>(tokens)}, most_bytes))
          return config;
      }
    }
    return std::nullopt;
  }

  CacheConfig for_prompts() const {
    if (const std::optional<CacheConfig> config = for_short_prompts()) return *config;
    for (const int warps : {4, 2, 1}) {
      for (int parts = 1; parts <= warps; parts *= 2) {
        for (const int most_bytes : {modest_bytes(), target_.shared_bytes_per_block}) {
          for (int stages = 2; stages >= (is_wide() && most_bytes > modest_bytes() ? 1 : 2); --stages) {
            if (const auto config = with_most_keys({false, warps, 0, stages, parts, warps / parts}, most_bytes))
              return *config;
          }
        }
      }
    }
    return is_wide() ? CacheConfig{false, 4, 16, 1, 4} : CacheConfig{false, 1, 16, 2};
  }

 private:
  // Where each block has a processor to itself, only a second set of warps can fill the waits of the first.
  std::optional<CacheConfig> for_short_prompts() const {
    constexpr int kRowTiles = 4;
    const Dim blocks = ceil_div(shape_.rows, kRowTiles * shape_.tile_rows) * shape_.heads;
    if (is_wide() || blocks.range().max > target_.machine.processors) return std::nullopt;
    return with_most_keys({false, 2 * kRowTiles, 0, 2, 1, kRowTiles}, target_.shared_bytes_per_block);
  }

  bool is_wide() const { return row_bytes_ > 512; }
  // Leaves room for the kernels before and after.
  int modest_bytes() const { return std::min(target_.shared_bytes_per_block, target_.machine.shared_bytes * 5 / 8); }

  std::optional<CacheConfig> with_most_keys(CacheConfig config, int most_bytes) const {
    constexpr int kMostRegisters = 240;
    constexpr int kMostTokenPasses = 4;
    constexpr int kMostInFlight = 64;
    // A part is whole periods of the swizzle.
    const bool may_have_parts = row_bytes_ > 256 && row_bytes_ % (kLineBytes * config.column_parts) == 0;
    if (config.column_parts > (may_have_parts ? 4 : 1) || config.warps * ptx::kWarpSize < shape_.chunks) return {};
    for (config.warp_keys = row_bytes_ <= 256 ? 64 : 32; config.warp_keys >= 16; config.warp_keys /= 2) {
      const CacheTiling tiling(config, shape_);
      // A new token belongs to the thread that copies its row only if each tile is whole passes.
      if (config.decodes && tiling.keys() % shape_.rows_per_pass(tiling.threads()) != 0) break;
      // Without asynchronous copies, a whole stage passes through registers.
      const int in_flight = target_.has_async_copy() && !shape_.has_codes()
                                ? 0
                                : tiling.keys() * shape_.row_bytes() / (2 * tiling.threads());
      if (tiling.shared_bytes() <= most_bytes && tiling.token_passes <= kMostTokenPasses &&
          in_flight <= kMostInFlight && tiling.registers() + in_flight <= kMostRegisters)
        return config;
    }
    return std::nullopt;
  }

  const CacheShape& shape_;
  const Target& target_;
  int row_bytes_;
};

Resources resources_of(const CacheTiling& tiling, const CacheShape& shape, const StepContext& context) {
  constexpr double kSetUpInstructions = 300;
  const double splits = context.count(split_count(shape, tiling, context.machine()));
  const double longest = context.count(shape.cache.most_keys);
  // The average query of a prompt sees half of it.
  const double seen = std::max(longest - context.count(shape.tokens) / 2, 1.0);
  const int row_bytes = shape.chunks * kChunkBytes;
  const int head_steps = tiling.query.chunks_per_row() / ptx::kChunksPerStep;
  const int key_steps = tiling.warp_keys * size_of(shape.type) / (ptx::kChunksPerStep * kChunkBytes);

  Resources resources;
  resources.blocks = context.count(ceil_div(shape.rows, tiling.rows()) * shape.heads) * splits;
  resources.threads = tiling.threads();
  resources.registers = tiling.registers();
  resources.shared_bytes = tiling.shared_bytes();
  resources.launches = (tiling.decodes || !shape.cache.extends ? 1 : 2) + (shape.may_slide() ? 1 : 0);
  resources.multiplier = multiplier_for(shape.type);
  resources.half_sum_share = tiling.sums == Sums::Promoted ? 0.5 : 0;
  resources.turns = std::ceil(seen / tiling.keys() / splits);
  resources.turn =
      work_of_copies(2 * tiling.keys(), row_bytes) + SoftmaxCost(context).of_tiles(tiling.warps, 1, tiling.warp_keys) +
      work_of_steps(tiling.warps * head_steps, 1, tiling.warp_keys / ptx::kMmaColumns, shape.type, context.target()) +
      work_of_steps(tiling.warps * key_steps, 1, tiling.output_tiles, shape.type, context.target()) +
      work_of_fragments(tiling.warps * head_steps * (ptx::kMmaRows + 2 * tiling.warp_keys), shape.type) +
      Summation::work_of_steps(tiling.sums, key_steps, 1, tiling.output_tiles) * tiling.warps +
      Work{.trips = 1, .barriers = 1};
  resources.once =
      work_of_copies(tiling.rows(), row_bytes) +
      EpilogueCost(context).of_tile(tiling.rows(), tiling.output_tiles * ptx::kMmaColumns, 4 * tiling.output_tiles) +
      OnlineSoftmax::work_to_join(1, tiling.output_tiles, tiling.writers(), tiling.slices()) +
      Summation::work_to_finish(tiling.sums, 1, tiling.output_tiles) * tiling.warps +
      Work{.instructions = tiling.warps * kSetUpInstructions, .trips = splits > 1 ? 4.0 : 1.0};
  // Like weights, a cache has left L2 since its last use.
  resources.weight_bytes = 2 * context.count(shape.heads) * longest * shape.row_bytes();
  resources.activation_bytes = 2 * context.count(shape.heads * shape.rows) * row_bytes;
  return resources;
}

// Where the tokens are free, it takes over the runs that have few.
void add_decoding_alternative(const CacheShape& shape, StepContext& context) {
  constexpr int64_t kFewTokens = 4;
  const int64_t tokens = std::clamp<int64_t>(shape.tile_rows / shape.cache.members, 1, kFewTokens);
  const Dim has_few = min(min(shape.tokens, 1), clamp(tokens + 1 - shape.tokens, 0, 1));
  const std::optional<CacheConfig> config = ConfigSearch(shape, context.target()).for_decoding(tokens);
  if (has_few.is_constant() || !config) return;
  context.launch_only_if(1 - has_few);
  CachedAttentionKernel(shape, *config, resources_of({*config, shape}, shape, context), context).generate(has_few);
}

}  // namespace

std::vector<Tactic> cached_attention_tactics(const StepContext& context) {
  constexpr int kMostPromotedRegisters = 255;
  const CacheShape shape(context);
  const ConfigSearch search(shape, context.target());
  const Range tokens = shape.tokens.range();
  CacheConfig config = search.for_decoding(tokens.min > 0 ? tokens.max : 0).value_or(search.for_prompts());
  const bool may_promote =
      !config.decodes && !shape.has_codes() && config.column_parts == 1 && context.target().has_async_copy();
  std::vector<Tactic> tactics;
  for (const Sums sums :
       may_promote ? sums_for(context, shape.type, shape.attention.is_exact) : std::vector{Sums::Wide}) {
    config.sums = sums;
    const CacheTiling tiling(config, shape);
    if (sums == Sums::Wide || tiling.registers() <= kMostPromotedRegisters)
      tactics.push_back({config, resources_of(tiling, shape, context)});
  }
  return tactics;
}

TacticName describe(const CacheConfig& config) {
  return {format("{} queries={} keys={}{}", config.decodes ? "decode" : "prefill", config.row_tiles * ptx::kMmaRows,
                 config.warps / config.column_parts / config.row_tiles * config.warp_keys, word_for(config.sums))};
}

void generate(const CacheConfig& config, const Resources& resources, StepContext& context) {
  CacheShape shape(context);
  shape.add_staging(context);
  if (!config.decodes && shape.cache.extends) generate_cache_update(shape, context);
  CachedAttentionKernel(shape, config, resources, context).generate();
  if (!config.decodes && shape.cache.extends) add_decoding_alternative(shape, context);
  if (shape.may_slide()) generate_cache_slide(shape, context);
}

}  // namespace kiln
