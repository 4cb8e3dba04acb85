#include "kernels/sources/staged_rows.hpp"

#include "base/error.hpp"
#include "graph/access.hpp"
#include "ptx/mma.hpp"
#include "ptx/threads.hpp"

namespace kiln {

StagedRows::StagedRows(const Layout& layout, const Depth& depth, const ptx::Address& memory, int threads,
                       const std::function<ptx::Address(const ptx::Value&)>& locate_row)
    : layout_(layout),
      depth_(depth),
      ring_(memory, layout.stages, layout.stage_bytes()),
      rows_per_pass_(threads / layout.chunks()),
      own_row_(ptx::thread_index() / layout.chunks()) {
  KILN_ASSERT(rows_per_pass_ % 2 == 0);  // a thread's rows all have one twist
  const ptx::Value run = ptx::thread_index() % layout.runs;
  const ptx::Value piece = ptx::thread_index() / layout.runs % kPiecesPerStep;
  const ptx::Value slice = ptx::thread_index() / (layout.runs * kPiecesPerStep) % layout.slices;
  own_piece_ = depth.first_piece + slice * (depth.steps * kPiecesPerStep) + piece;
  own_bytes_ = bytes_to(own_row_, slice, piece, run);
  for (int further = 0; further < layout.rows; further += rows_per_pass_)
    sources_.push_back(locate_row(own_row_ + further).element(own_piece_ * layout.runs + run, kChunkBytes));
  ring_.prime({0, depth.steps}, std::bind_front(&StagedRows::copy, this));
}

// Eight lanes read one run of four pieces in two rows, which this spreads over all banks. A chunk stays in its 128
// bytes, since copies that scatter further are served one by one.
ptx::Value StagedRows::bytes_to(const ptx::Value& row, const ptx::Value& slice, const ptx::Value& piece,
                                const ptx::Value& run) const {
  const ptx::Value twist = (row % 2 * kPiecesPerStep + piece) * layout_.runs / 8;
  return row * layout_.row_bytes() + ((slice * kPiecesPerStep + piece) * layout_.runs + (run ^ twist)) * kChunkBytes;
}

void StagedRows::copy(const ptx::Address& stage, const ptx::Value& step, const ptx::Value& wanted) {
  const ptx::Value is_wanted = wanted & (rows_per_pass_ <= layout_.rows ? true : own_row_ < layout_.rows);
  for (int pass = 0; pass < std::ssize(sources_); ++pass) {
    ring_.copies().copy(stage + own_bytes_ + pass * rows_per_pass_ * layout_.row_bytes(),
                        sources_[pass].element(step, kPiecesPerStep * layout_.runs * kChunkBytes), is_wanted,
                        own_piece_ + step * kPiecesPerStep < depth_.pieces);
  }
}

void StagedRows::await(const ptx::Value& step) {
  ring_.advance(step, depth_.steps, std::bind_front(&StagedRows::copy, this));
}

ptx::Values StagedRows::load(const ptx::Value& step, const ptx::Value& slice, int run) const {
  const ptx::Address own =
      ring_.stage_of(step) + bytes_to(ptx::Accumulators::row_of(0), slice, ptx::lane_index() % kPiecesPerStep, run);
  ptx::Values words;
  for (int row = 0; row < layout_.rows; row += ptx::kMmaColumns) {
    const ptx::Values chunk = ptx::load_words(own + row * layout_.row_bytes(), kChunkBytes);
    words.insert(words.end(), chunk.begin(), chunk.end());
  }
  return words;
}

}  // namespace kiln
