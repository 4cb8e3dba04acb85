#include "kernels/sources/narrowed_keys.hpp"

#include <cmath>

#include "graph/access.hpp"
#include "kernels/loops/copy_ring.hpp"
#include "kernels/sources/narrowing_copies.hpp"
#include "kernels/sources/view_loader.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kWarps = 8;
constexpr int kWordBytes = 4;

// A tile's record of its magnitudes, in F32.
enum Field : uint8_t { KeyPeak, ValuePeak, ValueLoss, InverseScale, FieldCount };

ptx::Address field_at(const ptx::Address& records, const ptx::Value& tile, Field field) {
  return records.element(tile, FieldCount * kWordBytes) + field * kWordBytes;
}

const Attention& attention_of(const StepContext& context) { return std::get<Attention>(context.anchor().primitive); }

}  // namespace

NarrowedKeys::NarrowedKeys(StepContext& context, const ptx::SharedTile& keys, const ptx::SharedTile& values)
    : tile_keys_(keys.rows()),
      stage_bytes_(keys.bytes() + values.bytes()),
      tiles_(ceil_div(attention_of(context).keys, tile_keys_)) {
  constexpr int kScratchBytes = kWarps * kWordBytes;
  const Attention& attention = attention_of(context);
  const Shape grid{context.group().extents[kBatchAxis], tiles_};
  stages_ = context.add_scratch(product(grid) * stage_bytes_);
  magnitudes_ = context.add_scratch(product(grid) * (FieldCount * kWordBytes));

  Frame frame(context, {.threads = kWarps * ptx::kWarpSize, .shared_bytes = FieldCount * kScratchBytes});
  const ptx::Value number = ptx::convert(ptx::block_index(), frame.index_type());
  const ptx::Values place = frame.unflatten(number, grid);
  const ptx::Value first_key = place[1] * tile_keys_;
  const ptx::Address stage = frame.writes(stages_).element(number, stage_bytes_);
  const ViewLoader value_loader(frame, attention.value, {kKeyAxis, kColumnAxis}, values, place[0]);
  const auto of_block = [&](const ptx::Value& own) { return block_maximum(frame, frame.allocate(kScratchBytes), own); };

  Frame::wait_for_previous_kernel();
  const ptx::Variable key_peak(0.0F);
  const ptx::Variable value_peak(0.0F);
  NarrowingCopies key_copies(key_peak);
  NarrowingCopies value_copies(value_peak, Underflow::Measured);
  NarrowingCopies first_values(value_peak);  // never stored
  value_loader.copy(first_values, stage, 0, true);
  value_copies.fit_scale(of_block(first_values.loaded_peak()), kValuePeak);
  ViewLoader(frame, attention.key, {kKeyAxis, kHeadAxis}, keys, place[0]).copy(key_copies, stage, first_key, true);
  value_loader.copy(value_copies, stage + keys.bytes(), first_key, true);
  key_copies.store();
  value_copies.store();

  const auto record = [&](Field field, const ptx::Value& value) {
    ptx::store(field_at(frame.writes(magnitudes_), number, field), DType::F32, value, ptx::thread_index() == 0);
  };
  record(KeyPeak, of_block(key_peak.get()));
  record(ValuePeak, of_block(value_peak.get()));
  record(ValueLoss, block_total(frame, frame.allocate(kScratchBytes), value_copies.loss()));
  record(InverseScale, value_copies.inverse_scale());
  frame.finish("narrow_keys", {product(grid), 1, 1});
}

ptx::Value NarrowedKeys::number_of(Frame& frame, const ptx::Value& batch, const ptx::Value& tile) const {
  return batch * frame.size(tiles_) + ptx::convert(tile, frame.index_type());
}

void NarrowedKeys::copy(Frame& frame, ptx::ChunkCopies& copies, const ptx::Address& stage, const ptx::Value& batch,
                        const ptx::Value& first_key, const ptx::Value& wanted) const {
  const ptx::Value own = ptx::thread_index() * kChunkBytes;
  const ptx::Value number = number_of(frame, batch, first_key.assume_natural() / tile_keys_);
  const ptx::Address from = frame.reads(stages_).element(number, stage_bytes_) + own;
  const int round_bytes = frame.threads() * kChunkBytes;
  for (int done = 0; done < stage_bytes_; done += round_bytes) {
    const ptx::Value in_stage = done + round_bytes <= stage_bytes_ ? ptx::Value(true) : own < stage_bytes_ - done;
    copies.copy(stage + own + done, from + done, wanted & in_stage);
  }
}

NarrowedKeys::Magnitudes NarrowedKeys::magnitudes(Frame& frame, const ptx::Value& batch, const ptx::Value& first_key,
                                                  const ptx::Value& end_key) const {
  const auto load = [&](const ptx::Value& tile, Field field) {
    return ptx::load(field_at(frame.reads(magnitudes_), number_of(frame, batch, tile), field), DType::F32);
  };
  const ptx::Value inverse_scale = load(0, InverseScale);
  const ptx::Variable key_peak(0.0F);
  const ptx::Variable value_peak(0.0F);
  const ptx::Variable value_loss(0.0F);
  ptx::for_range(first_key / tile_keys_ + ptx::thread_index(), (end_key + (tile_keys_ - 1)) / tile_keys_,
                 frame.threads(), [&](const ptx::Value& tile) {
                   key_peak.set(ptx::max(key_peak.get(), load(tile, KeyPeak)));
                   value_peak.set(ptx::max(value_peak.get(), load(tile, ValuePeak)));
                   value_loss.set(value_loss.get() + load(tile, ValueLoss));
                 });
  return {key_peak.get(), value_peak.get(), value_loss.get(), inverse_scale};
}

void NarrowedKeys::count(const StepContext& context, const ptx::SharedTile& keys, const ptx::SharedTile& values,
                         Resources& resources) {
  constexpr double kInstructionsOfWarp = 90;
  const Dim tiles = context.group().extents[kBatchAxis] * ceil_div(attention_of(context).keys, keys.rows());
  const auto copies = [](const ptx::SharedTile& tile, Underflow underflow) {
    return narrowed(work_of_copies(tile.rows(), tile.chunks_per_row() * kChunkBytes), underflow);
  };
  const double stage_bytes = keys.bytes() + values.bytes();
  const Work of_tile = copies(keys, Underflow::KeepsBit) + copies(values, Underflow::Measured) +
                       copies(values, Underflow::KeepsBit) +
                       Work{.instructions = kWarps * kInstructionsOfWarp,
                            .global_bytes = stage_bytes,
                            .global_lines = stage_bytes / kLineBytes};
  const double bytes = context.count(tiles) * stage_bytes;
  resources.once += of_tile * (context.count(tiles) / resources.blocks);
  resources.launches += 1;
  resources.activation_bytes += 2 * bytes;
  resources.copy_bytes = tiles.is_constant() ? bytes : HUGE_VAL;
}

}  // namespace kiln
