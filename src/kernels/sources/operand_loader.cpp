#include "kernels/sources/operand_loader.hpp"

#include "base/error.hpp"
#include "graph/access.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "ptx/threads.hpp"

namespace kiln {

OperandLoader::OperandLoader(Frame& kernel, const Product& product, Side side, const ptx::SharedTile& tile, int threads,
                             const Rows& rows)
    : kernel_(kernel),
      product_(product),
      operand_(side == Side::Left ? product.left : product.right),
      window_(side == Side::Left && product.window ? &*product.window : nullptr),
      tile_(tile),
      element_bytes_(side == Side::Right && product.right_codes
                         ? 1
                         : size_of(operand_.inverse_scales ? DType::F16 : product.type)),
      own_row_(ptx::thread_index() / tile.threads_per_row()),
      own_chunk_(ptx::thread_index() % tile.threads_per_row()) {
  if (side == Side::Right && product.quantized && !product.right_codes) {
    expanding_.emplace(kernel, *product.quantized, tile,
                       ExpandingLoader::Place{product.columns, rows.first, rows.run, ptx::thread_index(), threads});
    return;
  }
  if (side == Side::Left && kernel.context().group().left) {
    computing_.emplace(kernel, product, tile, rows.first);
    return;
  }
  const Dim& count = side == Side::Left ? product.rows : product.columns;
  const int rows_per_pass = threads / tile.threads_per_row();
  const bool is_whole = kernel.context().specialized() && count.is_multiple_of(tile.rows());
  const ptx::Value first = ptx::convert(rows.first, kernel.index_type()) +
                           ptx::convert(column_of_tile_row(own_row_, rows.run), kernel.index_type());
  const ptx::Values axes{ptx::convert(rows.batch, kernel.index_type()), first};
  const ptx::Address start = kernel.reads(kernel.context().buffer_of(operand_.value));

  for (int tile_row = 0; tile_row < tile.rows(); tile_row += rows_per_pass) {
    const auto further = static_cast<int>(column_of_tile_row(tile_row, rows.run).integer());
    const Dim row = Dim::axis(1, count) + further;
    const ptx::Address row_start =
        kernel.element(start, element_bytes_, operand_.offset.at(Index{Dim::axis(0, product.batch), row, row}), axes);
    Row& entry = rows_.emplace_back(window_ ? window_row(row_start, first + further) : Row{0, row_start});
    entry.tile_row = tile_row;
    entry.exists = is_whole ? ptx::Value(true) : first + further < kernel.size(count);
    const ptx::Value is_in_tile = tile_row + rows_per_pass <= tile.rows() ? true : own_row_ < tile.rows() - tile_row;
    entry.is_copied = rows.is_padded ? is_in_tile : entry.exists & is_in_tile;
    if (!rows.is_padded) entry.exists = true;
  }
}

OperandLoader::Row OperandLoader::window_row(const ptx::Address& start, const ptx::Value& pixel) {
  const ptx::Values position = kernel_.unflatten(pixel, window_->pixels);
  Row row;
  ptx::Value offset = position[0] * kernel_.size(window_->strides[0]);
  for (size_t axis = 0; axis < window_->size.size(); ++axis) {
    row.corner.push_back(position[axis + 1] * window_->conv.strides[axis] - kernel_.size(window_->conv.pads[axis]));
    offset = ptx::fma(row.corner.back(), kernel_.size(window_->strides[axis + 1]), offset);
  }
  row.start = start.element(offset, element_bytes_);
  return row;
}

bool OperandLoader::is_weight() const { return kernel_.context().buffer(operand_.value).kind == Buffer::Kind::Weight; }

void OperandLoader::prefetch(const ptx::Value& begin, const ptx::Value& end) const {
  const int tile_bytes = tile_.chunks_per_row() * kChunkBytes;
  const ptx::Value last = ptx::min(end * tile_bytes, kernel_.size(product_.depth * element_bytes_, ptx::Type::I32));
  ptx::for_range(begin * tile_bytes + own_chunk_ * kLineBytes, last, tile_.chunks_per_row() * kLineBytes,
                 [&](const ptx::Value& byte) {
                   for (const Row& row : rows_) ptx::prefetch_to_l2(row.start + byte, row.is_copied & row.exists);
                 });
}

// Under one branch, since the assembler would otherwise give each copy its own.
void OperandLoader::copy_several(ptx::ChunkCopies& copies, const ptx::Address& to, const Tiles& tiles) const {
  if (expanding_) {
    KILN_ASSERT(tiles.is_inside.is(1));
    for (int tile = 0; tile < tiles.count; ++tile) {
      copy(copies, to + tile * tile_.bytes(),
           (tiles.first_chunk + tile * tiles.chunks_apart).assume_natural() / tile_.chunks_per_row(), true);
    }
    return;
  }
  const ptx::Value has_chunk =
      tile_.chunks_per_row() == tile_.threads_per_row() ? true : own_chunk_ < tile_.chunks_per_row();
  ptx::if_then(has_chunk, [&] {
    for (const Row& row : rows_) {
      ptx::if_then(row.is_copied, [&] {
        const ptx::Address from = row.start.element(tiles.first_chunk + own_chunk_, kChunkBytes);
        for (int tile = 0; tile < tiles.count; ++tile) {
          copies.copy(tile_.at(to + tile * tile_.bytes(), own_row_, own_chunk_, row.tile_row),
                      from + tile * tiles.chunks_apart * kChunkBytes, true, row.exists & tiles.is_inside);
        }
      });
    }
  });
}

void OperandLoader::copy(ptx::ChunkCopies& copies, const ptx::Address& to, const ptx::Value& depth_tile,
                         const ptx::Value& wanted) const {
  KILN_ASSERT(tile_.chunks_per_row() == tile_.threads_per_row());
  if (computing_) return computing_->copy(copies, to, depth_tile, wanted);
  if (expanding_) {
    return copies.finish_later(
        [=, this, words = expanding_->fetch(depth_tile, wanted)] { expanding_->store(words, to, wanted); });
  }
  const int chunk = copies.source_bytes() / element_bytes_;
  const int tile_depth = tile_.chunks_per_row() * chunk;
  const ptx::Type type = kernel_.index_type();
  const ptx::Value tile_start = ptx::convert(depth_tile, type).assume_natural() * tile_depth;
  const ptx::Value own_start = ptx::convert(own_chunk_, type) * chunk;
  const ptx::Value inside_depth = product_.depth.is_multiple_of(tile_depth)
                                      ? ptx::Value(true)
                                      : tile_start + own_start < kernel_.size(product_.depth);

  if (!window_) {
    for (const Row& row : rows_) {
      const ptx::Address from = row.start.element(own_start, element_bytes_).element(tile_start, element_bytes_);
      copies.copy(tile_.at(to, own_row_, own_chunk_, row.tile_row), from, wanted & row.is_copied,
                  inside_depth & row.exists);
    }
    return;
  }

  // Where a tile lies within one tap, all threads share the arithmetic, and the assembler does it once for the warp.
  const bool is_uniform = window_->channels.is_multiple_of(tile_depth) && window_->conv.last_column_channels == 0;
  const ptx::Values tap = kernel_.unflatten(is_uniform ? tile_start : tile_start + own_start,
                                            concatenate(window_->size, Shape{window_->channels}));
  ptx::Value offset = tap.back();
  ptx::Values shifts;
  for (size_t axis = 0; axis < window_->size.size(); ++axis) {
    shifts.push_back(tap[axis] * window_->conv.dilations[axis]);
    offset = ptx::fma(shifts.back(), kernel_.size(window_->strides[axis + 1]), offset);
  }
  ptx::Value bytes = kChunkBytes;
  if (const int64_t counted = window_->conv.last_column_channels; counted != 0) {
    const ptx::Value channel = window_->channels == chunk ? 0 : ptx::convert(tap.back(), ptx::Type::I32);
    const ptx::Value left = (ptx::Value(static_cast<int>(counted)) - channel) * element_bytes_;
    bytes = ptx::select(tap[shifts.size() - 1] == window_->size.back().constant() - 1,
                        ptx::min(ptx::max(left, 0), kChunkBytes), bytes);
  }
  // From L2, each tap of a pixel this short would cost a whole sector.
  const bool has_short_pixels = provably_le(window_->channels, 2 * chunk);
  const ptx::Type unsigned_type = type == ptx::Type::I32 ? ptx::Type::U32 : ptx::Type::U64;
  for (const Row& row : rows_) {
    ptx::Value inside = inside_depth & row.exists;
    for (size_t axis = 0; axis < shifts.size(); ++axis) {
      const Dim last = (window_->pixels[axis + 1] - 1) * window_->conv.strides[axis] +
                       (window_->size[axis] - 1) * window_->conv.dilations[axis];
      if (window_->conv.pads[axis] == 0 && provably_lt(last, window_->input[axis + 1])) continue;
      inside = inside & (ptx::bitcast(row.corner[axis] + shifts[axis], unsigned_type) <
                         ptx::bitcast(kernel_.size(window_->input[axis + 1]), unsigned_type));
    }
    const ptx::Address from =
        (is_uniform ? row.start.element(own_start, element_bytes_) : row.start).element(offset, element_bytes_);
    copies.copy(tile_.at(to, own_row_, own_chunk_, row.tile_row), from, wanted & row.is_copied, inside,
                has_short_pixels, bytes);
  }
}

}  // namespace kiln
