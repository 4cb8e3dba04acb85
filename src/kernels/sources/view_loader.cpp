#include "kernels/sources/view_loader.hpp"

#include "graph/access.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kWordBytes = 4;

void copy_word(ptx::ChunkCopies& copies, const ptx::Address& to, const ptx::Address& from, const ptx::Value& wanted,
               const ptx::Value& inside) {
  if (ptx::target().has_async_copy()) return ptx::copy_word_async(to, from, wanted, inside);
  copies.finish_later([=, word = ptx::load_words(from, kWordBytes, wanted & inside)] {
    ptx::store_words(to, word, kWordBytes, wanted);
  });
}

}  // namespace

void ViewLoader::copy(ptx::ChunkCopies& copies, const ptx::Address& to, const ptx::Value& first_row,
                      const ptx::Value& wanted) const {
  const Graph& graph = frame_.context().graph();
  const Shape extents = loop_extents(graph, frame_.context().anchor());
  const Dim& rows = extents[axes_.row];
  const int element_bytes = size_of(view_.storage_type());
  const int threads = frame_.threads();
  const int row_bytes = static_cast<int>(extents[axes_.inner].constant()) * element_bytes;
  const int parts = row_bytes % kChunkBytes == 0 ? 1 : kChunkBytes / kWordBytes;  // of a chunk
  const int source_bytes = copies.source_bytes() / parts;
  const int pieces = tile_.chunks_per_row() * parts;
  const int filled_pieces = row_bytes / source_bytes;
  const bool keeps_piece = threads % pieces == 0;
  const ptx::Address start = frame_.reads(StepContext::buffer_of(view_.id()));
  for (int first = 0; first < tile_.rows() * pieces; first += threads) {
    const ptx::Value number = ptx::thread_index() + (keeps_piece ? 0 : first);
    const int further_in_tile = keeps_piece ? first / pieces : 0;
    const auto further = static_cast<int>(column_of_tile_row(further_in_tile, run_).integer());
    const ptx::Value piece = number % pieces;
    const ptx::Value row = ptx::convert(first_row, frame_.index_type()) +
                           ptx::convert(column_of_tile_row(number / pieces, run_), frame_.index_type());

    Index position(extents.size());
    position[kBatchAxis] = Dim::axis(0, extents[kBatchAxis]);
    position[axes_.row] = Dim::axis(1, rows) + further;
    const ptx::Address from = frame_.element(start + piece * source_bytes, element_bytes,
                                             offset_of(graph, view_).at(position), ptx::Values{batch_, row});
    ptx::Value inside = rows.is_multiple_of(tile_.rows()) ? ptx::Value(true) : row + further < frame_.size(rows);
    if (filled_pieces < pieces) inside = inside & (piece < filled_pieces);
    const ptx::Value in_tile = first + threads <= tile_.rows() * pieces
                                   ? ptx::Value(true)
                                   : ptx::thread_index() < tile_.rows() * pieces - first;
    const ptx::Address chunk = tile_.at(to, number / pieces, piece / parts, further_in_tile);
    if (parts == 1) {
      copies.copy(chunk, from, wanted & in_tile, inside);
    } else {
      copy_word(copies, chunk + piece % parts * kWordBytes, from, wanted & in_tile, inside);
    }
  }
}

}  // namespace kiln
