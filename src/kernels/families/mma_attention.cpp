// Attention on mma.sync: views of queries, keys and values, a ring of copies, the flash loop, and the epilogue.
#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "base/integer.hpp"
#include "graph/access.hpp"
#include "graph/score.hpp"
#include "kernels/families/families.hpp"
#include "kernels/limits.hpp"
#include "kernels/loops/flash_loop.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "kernels/loops/narrowed_summation.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "kernels/sources/narrowed_keys.hpp"
#include "kernels/sources/view_loader.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

// The queries, then for each stage its keys and its values.
struct FlashTiling : FlashConfig {
  FlashTiling(const FlashConfig& config, const StepContext& context)
      : FlashConfig(config),
        attention(std::get<Attention>(context.anchor().primitive)),
        type(is_narrowed() ? DType::F16 : attention.operand_type),
        query(rows(), padded_chunks(attention.head_size, is_narrowed() ? type : score_type(attention))),
        key(keys(), query.chunks_per_row()),
        value(keys(), padded_chunks(context.group().extents[kColumnAxis], type)),
        output_tiles(static_cast<int>(ceil_div(context.group().extents[kColumnAxis].constant(), ptx::kMmaColumns))) {}

  bool is_narrowed() const { return narrows(attention.operand_type, sums); }
  bool narrows_keys() const { return is_narrowed() && !prescales; }
  int rows() const { return row_tiles * ptx::kMmaRows * warps_along_rows; }
  int keys() const { return warp_keys * warps_along_keys; }
  int warps() const { return warps_along_rows * warps_along_keys; }
  int key_run() const { return std::min(longest_key_run(attention), longest_run(warp_keys)); }
  int head_steps() const { return query.chunks_per_row() / ptx::kChunksPerStep; }
  static int padded_chunks(const Dim& size, DType type) {
    return static_cast<int>(round_up(ceil_div(size.constant() * size_of(type), kChunkBytes), ptx::kChunksPerStep));
  }
  int stage_bytes() const { return key.bytes() + value.bytes(); }
  int shared_bytes() const {
    return std::max(query.bytes() + stages * stage_bytes(),
                    OnlineSoftmax::bytes_to_join(row_tiles, output_tiles, warps_along_rows, warps_along_keys));
  }
  int registers(bool with_queries) const {
    return row_tiles * (4 * output_tiles + warp_keys / 2 + (with_queries ? 2 * query.chunks_per_row() : 8) + 8) + 52 +
           Summation::registers(sums, row_tiles, output_tiles) + narrowing_registers();
  }
  // Keys and values take turns on their way through registers.
  int narrowing_registers() const {
    const auto chunks = ceil_div(std::max(key.bytes(), value.bytes()), warps() * ptx::kWarpSize * kChunkBytes);
    return narrows_keys() ? NarrowingCopies::kRegistersPerChunk * static_cast<int>(chunks) : 0;
  }
  bool holds_queries() const { return registers(true) <= 232; }

  const Attention& attention;
  DType type;  // of the tiles
  ptx::SharedTile query;
  ptx::SharedTile key;
  ptx::SharedTile value;
  int output_tiles;
};

// For a block whose narrowed operands have lost digits.
FlashTiling to_redo(const FlashConfig& narrowed, const StepContext& context) {
  return {{narrowed.row_tiles, narrowed.warps_along_rows, narrowed.warps_along_keys, 16, 1}, context};
}

int shared_bytes_of(const FlashTiling& tiling, const StepContext& context) {
  return std::max(tiling.shared_bytes(), tiling.is_narrowed() ? to_redo(tiling, context).shared_bytes() : 0);
}

// Queries and keys are narrowed as they are, since only a score's absolute error counts. An element that underflows is
// off by up to 2^-24. Below this magnitude, that moves a score by less than 2^-12.
double largest_narrowed_element(const Attention& attention) {
  constexpr double kLargestHalf = 65504;
  return std::min(kLargestHalf,
                  0x1p11 / (static_cast<double>(attention.head_size.constant()) * steepest_slope(attention.score)));
}

bool may_be_narrowed(const Attention& attention, const StepContext& context) {
  constexpr int kElementsPerChunk = 8;
  constexpr double kUsualPeak = 16;
  return attention.operand_type == DType::F32 && attention.head_size.constant() > kLongestExactDepth &&
         attention.keys.range().min > kLongestExactDepth && attention.head_size.is_multiple_of(kElementsPerChunk) &&
         context.group().extents[kColumnAxis].is_multiple_of(kElementsPerChunk) &&
         largest_narrowed_element(attention) >= kUsualPeak;
}

Resources resources_of(const FlashTiling& tiling, const SoftmaxCost& softmax, const EpilogueCost& epilogue,
                       const StepContext& context, Resources resources) {
  constexpr double kSetUpInstructions = 80;
  const Shape& extents = context.group().extents;
  const DType type = tiling.type;
  const int warps = tiling.warps();
  const int key_tiles = tiling.warp_keys / ptx::kMmaColumns;
  const int key_steps = tiling.warp_keys * size_of(type) / (ptx::kChunksPerStep * kChunkBytes);
  const auto copies = [&](const ptx::SharedTile& tile) {
    const Dim bytes = (&tile == &tiling.value ? extents[kColumnAxis] : tiling.attention.head_size) *
                      size_of(tiling.attention.operand_type);
    Work work = work_of_copies(tile.rows(), tile.chunks_per_row() * kChunkBytes);
    if (!bytes.is_multiple_of(kChunkBytes)) work.instructions *= 4;
    const bool is_narrowed = &tile == &tiling.query ? tiling.is_narrowed() : tiling.narrows_keys();
    return is_narrowed ? narrowed(work, &tile == &tiling.value ? Underflow::Measured : Underflow::KeepsBit) : work;
  };
  const Work queries = work_of_fragments(warps * tiling.head_steps() * tiling.row_tiles * ptx::kMmaRows, type);

  resources.blocks = context.count(extents[kBatchAxis]) * std::ceil(context.count(extents[kRowAxis]) / tiling.rows());
  resources.threads = warps * ptx::kWarpSize;
  resources.registers = std::min(tiling.registers(tiling.holds_queries()), 255);
  resources.shared_bytes = shared_bytes_of(tiling, context);
  resources.multiplier = multiplier_for(type);
  // A step of codes counts as one of fp16 with fp16 sums, which takes as long.
  const double value_tiles = key_steps * tiling.output_tiles;
  const double score_tiles = tiling.head_steps() * key_tiles;
  resources.half_sum_share = ((tiling.sums == Sums::Promoted ? value_tiles : 0) +
                              (score_type(tiling.attention) == DType::I8 ? score_tiles : 0)) /
                             (value_tiles + score_tiles);
  resources.turns = std::ceil(context.count(tiling.attention.keys) / tiling.keys());
  resources.turn =
      copies(tiling.key) + copies(tiling.value) + softmax.of_tiles(warps, tiling.row_tiles, tiling.warp_keys) +
      work_of_steps(warps * tiling.head_steps(), tiling.row_tiles, key_tiles, type, context.target()) +
      work_of_steps(warps * key_steps, tiling.row_tiles, tiling.output_tiles, type, context.target()) +
      work_of_fragments(
          warps * (tiling.head_steps() * tiling.warp_keys + key_steps * tiling.output_tiles * ptx::kMmaColumns), type) +
      Summation::work_of_steps(tiling.sums, key_steps, tiling.row_tiles, tiling.output_tiles) * warps +
      Work{.trips = tiling.stages > 1 || resources.turns > 1 ? 1.0 : 0.0, .barriers = 1};
  if (tiling.stages == 1 && resources.turns > 1) resources.turn.barriers = 2;
  const int accumulators = 4 * tiling.row_tiles * tiling.output_tiles;
  resources.once = copies(tiling.query) +
                   epilogue.of_tile(tiling.rows(), tiling.output_tiles * ptx::kMmaColumns, accumulators) +
                   OnlineSoftmax::work_to_join(tiling.row_tiles, tiling.output_tiles, tiling.warps_along_rows,
                                               tiling.warps_along_keys) +
                   Summation::work_to_finish(tiling.sums, tiling.row_tiles, tiling.output_tiles) * warps +
                   Work{.instructions = warps * (kSetUpInstructions + 2 * accumulators), .trips = 1};
  (tiling.holds_queries() ? resources.once : resources.turn) += queries;
  if (tiling.is_narrowed())
    resources.once += NarrowedSummation::work_to_finish(tiling.row_tiles, tiling.output_tiles, warps);
  if (tiling.prescales) NarrowedKeys::count(context, tiling.key, tiling.value, resources);
  return resources;
}

struct BlockPlace {
  ptx::Value batch;
  ptx::Value first_row;
  WarpSlices warp;
  ptx::Value warp_row;  // in the block
};

// One pass of a block over its keys, with tiles of its own.
class KeyPass {
 public:
  KeyPass(Frame& frame, const FlashTiling& tiling, const BlockPlace& place, FlashLoop& loop, const KeyRange& range)
      : frame_(frame),
        tiling_(tiling),
        place_(place),
        loop_(loop),
        queries_(frame, tiling.attention.query, {kRowAxis, kHeadAxis}, tiling.query, place.batch),
        keys_(frame, tiling.attention.key, {kKeyAxis, kHeadAxis}, tiling.key, place.batch, tiling.key_run()),
        values_(frame, tiling.attention.value, {kKeyAxis, kColumnAxis}, tiling.value, place.batch, tiling.key_run()),
        query_tile_(frame.allocate(tiling.query.bytes())),
        ring_(frame, tiling.stages, tiling.stage_bytes()),
        turns_{range.first / tiling.keys() * tiling.keys(), range.end, tiling.keys()} {}

  void start(bool holds_queries) {
    queries_.copy(ring_.copies(), query_tile_, place_.first_row, true);
    restart();
    if (holds_queries) hold_queries();
  }

  void restart() {
    ring_.prime(turns_, fill());
    ring_.await();
  }

  void attend() { attend(fill()); }

  FlashLoop::Narrowing attend_prescaled(const NarrowedKeys& narrowed) {
    const CopyRing::Fill fill = [&](const ptx::Address& stage, const ptx::Value& first_key, const ptx::Value& wanted) {
      narrowed.copy(frame_, ring_.copies(), stage, place_.batch, first_key, wanted);
    };
    const ptx::Variable query_peak(0.0F);
    NarrowingCopies queries(query_peak);
    queries_.copy(queries, query_tile_, place_.first_row, true);
    ring_.prime(turns_, fill);
    queries.store();
    ring_.await();
    if (tiling_.holds_queries()) hold_queries();
    attend(fill);
    const auto [key_peak, value_peak, value_loss, inverse_scale] =
        narrowed.magnitudes(frame_, place_.batch, turns_.first, turns_.end);
    return narrowing(ptx::max(query_peak.get(), key_peak), value_peak, value_loss, inverse_scale);
  }

  // The next keys are on their way during the first product, and the next values during the second.
  FlashLoop::Narrowing attend_narrowed() {
    const ptx::Variable operand_peak(0.0F);
    const ptx::Variable value_peak(0.0F);
    NarrowingCopies operands(operand_peak);
    NarrowingCopies values(value_peak, Underflow::Measured);
    // Where a mask hides all keys, the first lies beyond the last.
    const ptx::Value has_keys = tiling_.skips ? turns_.first < turns_.end : ptx::Value(true);
    queries_.copy(operands, query_tile_, place_.first_row, true);
    keys_.copy(operands, ring_.stage(0), turns_.first, has_keys);
    operands.store();
    values_.copy(values, values_in(ring_.stage(0)), turns_.first, has_keys);
    values.fit_scale(block_maximum(frame_, values_in(ring_.stage(0)), values.loaded_peak()), kValuePeak);
    ptx::sync_block();
    values.store();
    ptx::sync_block();
    if (tiling_.holds_queries()) hold_queries();

    ring_.run(turns_, [&](const CopyRing::Turn& turn) {
      if (is_one_turn()) return loop_.attend(keys_of(turn), products_of(turn));
      const FlashLoop::Products products = products_of(turn);
      const auto score = [&](const ptx::Accumulators& scores) {
        keys_.copy(operands, turn.free_stage, turn.ahead, turn.has_ahead);
        products.score(scores);
        operands.store();
        values_.copy(values, values_in(turn.free_stage), turn.ahead, turn.has_ahead);
      };
      loop_.attend(keys_of(turn), {score, products.accumulate});
      values.store();
      ptx::sync_block();
    });
    return narrowing(operand_peak.get(), value_peak.get(), values.loss(), values.inverse_scale());
  }

 private:
  void attend(const CopyRing::Fill& fill) {
    const auto consume = [&](const CopyRing::Turn& turn) { loop_.attend(keys_of(turn), products_of(turn)); };
    is_one_turn() ? ring_.run(turns_, consume) : ring_.stream(turns_, fill, consume);
  }

  // After the last tile, from each thread's own peaks.
  FlashLoop::Narrowing narrowing(const ptx::Value& operand_peak, const ptx::Value& value_peak,
                                 const ptx::Value& value_loss, const ptx::Value& inverse_scale) {
    ptx::sync_block();
    return {operand_peak > static_cast<float>(largest_narrowed_element(tiling_.attention)),
            block_maximum(frame_, query_tile_, value_peak),
            block_total(frame_, query_tile_ + 4 * tiling_.warps(), value_loss), inverse_scale};
  }

  bool is_one_turn() const { return tiling_.attention.keys.range().max <= tiling_.keys(); }
  ptx::Address values_in(const ptx::Address& stage) const { return stage + tiling_.key.bytes(); }
  ptx::Value warp_key() const { return place_.warp.slice * tiling_.warp_keys; }
  ptx::TilePlace query_place() const { return {tiling_.query, query_tile_, place_.warp_row, 0}; }

  CopyRing::Fill fill() {
    return [this](const ptx::Address& stage, const ptx::Value& first_key, const ptx::Value& wanted) {
      keys_.copy(ring_.copies(), stage, first_key, wanted);
      values_.copy(ring_.copies(), values_in(stage), first_key, wanted);
    };
  }

  ptx::Values load_queries(int step) const {
    return ptx::load_left(query_place(), tiling_.row_tiles, step,
                          tiling_.is_narrowed() ? tiling_.type : score_type(tiling_.attention));
  }
  void hold_queries() {
    for (int step = 0; step < tiling_.head_steps(); ++step) held_.push_back(load_queries(step));
  }

  FlashLoop::Keys keys_of(const CopyRing::Turn& turn) const {
    return {turn.number + warp_key(), tiling_.warp_keys, tiling_.keys(), tiling_.key_run()};
  }
  FlashLoop::Products products_of(const CopyRing::Turn& turn) const {
    return loop_.on_mma([this](int step) { return held_.empty() ? load_queries(step) : held_[step]; }, query_place(),
                        {tiling_.key, turn.stage, warp_key(), 0},
                        {tiling_.value, values_in(turn.stage), warp_key(), 0});
  }

  Frame& frame_;
  const FlashTiling& tiling_;
  const BlockPlace& place_;
  FlashLoop& loop_;
  ViewLoader queries_;
  ViewLoader keys_;
  ViewLoader values_;
  ptx::Address query_tile_;
  CopyRing ring_;
  CopyRing::Turns turns_;
  std::vector<ptx::Values> held_;
};

void attend(Frame& frame, const FlashTiling& tiling, const BlockPlace& place, FlashLoop& loop,
            const std::optional<NarrowedKeys>& narrowed) {
  KeyRange range{loop.first_key(), loop.end_key()};
  if (tiling.skips) {
    const KeyRange unmasked = unmasked_keys(frame, place.batch, place.first_row, tiling.rows());
    range = {ptx::max(range.first, unmasked.first).assume_natural(), ptx::min(range.end, unmasked.end)};
  }
  if (!tiling.is_narrowed()) {
    return frame.run_part([&] {
      KeyPass pass(frame, tiling, place, loop, range);
      pass.start(tiling.holds_queries());
      pass.attend();
      loop.check_sums([&] {
        pass.restart();
        pass.attend();
      });
    });
  }
  FlashLoop::Narrowing narrowing;
  frame.run_part([&] {
    KeyPass pass(frame, tiling, place, loop, range);
    narrowing = narrowed ? pass.attend_prescaled(*narrowed) : pass.attend_narrowed();
  });
  loop.check_sums(narrowing, [&] {
    const FlashTiling wide = to_redo(tiling, frame.context());
    frame.run_part([&] {
      KeyPass pass(frame, wide, place, loop, range);
      pass.start(false);
      pass.attend();
    });
  });
}

}  // namespace

std::vector<Tactic> mma_attention_tactics(const StepContext& context) {
  constexpr FlashConfig kTilings[] = {{2, 8, 1}, {2, 4, 1}, {1, 8, 1}, {1, 4, 1}, {1, 4, 2},
                                      {1, 2, 2}, {1, 2, 4}, {1, 1, 4}, {1, 1, 8}};
  const auto& attention = std::get<Attention>(context.anchor().primitive);
  const Resources footprint = context.footprint();
  const SoftmaxCost softmax(context);
  const EpilogueCost epilogue(context);
  std::vector<Tactic> tactics;
  const bool is_wide = is_wide_attention(attention, context.group().extents[kColumnAxis]);
  const auto add = [&](FlashConfig config, int warp_keys, bool may_spill) {
    config.warp_keys = warp_keys;
    config.skips = attention.unmasked.has_value();
    config.stages = attention.keys.range().max <= int64_t{warp_keys} * config.warps_along_keys ? 1 : 2;
    const bool has_room = FlashTiling(config, context).shared_bytes() <= context.target().shared_bytes_per_block;
    if (is_wide && !has_room && !narrows(attention.operand_type, config.sums)) config.stages = 1;
    const FlashTiling tiling(config, context);
    // Without asynchronous copies, a whole stage passes through registers.
    const int in_flight = context.target().has_async_copy() ? 0 : tiling.stage_bytes() / (tiling.warps() * 128);
    if (shared_bytes_of(tiling, context) <= context.target().shared_bytes_per_block &&
        (may_spill || tiling.registers(false) + in_flight <= 244))
      tactics.push_back({config, resources_of(tiling, softmax, epilogue, context, footprint)});
  };
  const DType least_type = may_be_narrowed(attention, context) ? DType::F16 : attention.operand_type;
  const Shape& extents = context.group().extents;
  const double copy_bytes = context.count(extents[kBatchAxis] * attention.keys) *
                            context.count(attention.head_size + extents[kColumnAxis]) * size_of(DType::F16);
  for (const Sums sums : sums_for(context, least_type, attention.is_exact)) {
    for (const int warp_keys : {16, 32, 64, 128}) {
      if (warp_keys > 64 && !context.specialized()) continue;  // the app waits while it compiles
      for (FlashConfig config : kTilings) {
        config.sums = sums;
        add(config, warp_keys, false);
        config.prescales = narrows(attention.operand_type, sums) && copy_bytes <= kLargestCopyBytes;
        if (config.prescales) add(config, warp_keys, false);
      }
      if (is_wide) add({.row_tiles = 1, .warps_along_rows = 2, .warps_along_keys = 1, .sums = sums}, warp_keys, false);
    }
  }
  // One warp reads every key for 16 queries, which asks more of L2 than any card gives.
  if (tactics.empty() || context.count(context.group().extents[kRowAxis]) <= ptx::kMmaRows) {
    for (const int warp_keys : {16, 32, 64}) add({1, 1, 1}, warp_keys, warp_keys == 16);
  }
  return tactics;
}

TacticName describe(const FlashConfig& config) {
  return {format("mma queries={} keys={} warps={}x{}{}{}{}", config.row_tiles * ptx::kMmaRows * config.warps_along_rows,
                 config.warp_keys * config.warps_along_keys, config.warps_along_rows, config.warps_along_keys,
                 word_for(config.sums), config.prescales ? " prescaled" : "", config.skips ? " skipping" : "")};
}

void generate(const FlashConfig& config, const Resources& resources, StepContext& context) {
  const FlashTiling tiling(config, context);
  const Shape grid{context.group().extents[kBatchAxis], ceil_div(context.group().extents[kRowAxis], tiling.rows())};

  std::optional<NarrowedKeys> narrowed;
  if (tiling.prescales) narrowed.emplace(context, tiling.key, tiling.value);

  Frame frame(context, resources);
  const ptx::Values block = locate_queries(frame, grid);
  const ptx::Value owner = ptx::warp_index() % tiling.warps_along_rows;
  const ptx::Value slice = tiling.warps_along_keys == 1 ? 0 : ptx::warp_index() / tiling.warps_along_rows;
  const ptx::Value warp_row = owner * (tiling.row_tiles * ptx::kMmaRows);
  const BlockPlace place{
      block[0], block[1] * tiling.rows(), {owner, tiling.warps_along_rows, slice, tiling.warps_along_keys}, warp_row};
  const ptx::Value first_row = place.first_row + ptx::convert(warp_row, frame.index_type());

  Frame::wait_for_previous_kernel();
  FlashLoop loop(frame, {place.batch, place.first_row, tiling.rows(), first_row, tiling.row_tiles}, tiling.sums);
  attend(frame, tiling, place, loop, narrowed);
  loop.softmax().join_warps(frame, loop.outputs(), place.warp, [&] {
    loop.finish();
    Epilogue(frame, {tiling.rows(), tiling.output_tiles * ptx::kMmaColumns, tiling.row_tiles, tiling.output_tiles, 2},
             place.batch, first_row, 0)
        .write(loop.outputs());
  });
  frame.finish("attention", {product(grid), 1, 1});
}

}  // namespace kiln
