#include "kernels/sources/staged_rows.hpp"

#include "graph/access.hpp"
#include "ptx/mma.hpp"
#include "ptx/threads.hpp"

namespace kiln {

// The four lanes of a line find their chunks of a run side by side.
StagedRows::StagedRows(const Layout& layout, const Depth& depth, const ptx::Address& memory, int threads,
                       const std::function<ptx::Address(const ptx::Value&)>& locate_row)
    : layout_(layout),
      depth_(depth),
      memory_(memory),
      rows_per_pass_(threads / layout.chunks()),
      own_row_(ptx::thread_index() / layout.chunks()) {
  const ptx::Value run = ptx::thread_index() % layout.runs;
  const ptx::Value piece = ptx::thread_index() / layout.runs % kPiecesPerStep;
  const ptx::Value slice = ptx::thread_index() / (layout.runs * kPiecesPerStep) % layout.slices;
  own_piece_ = depth.first_piece + slice * (depth.steps * kPiecesPerStep) + piece;
  own_bytes_ = own_row_ * layout.row_bytes() + ((slice * layout.runs + run) * kPiecesPerStep + piece) * kChunkBytes;
  for (int further = 0; further < layout.rows; further += rows_per_pass_)
    sources_.push_back(locate_row(own_row_ + further).element(own_piece_ * layout.runs + run, kChunkBytes));
  for (int step = 0; step + 1 < layout.stages; ++step) copy(step);
}

ptx::Address StagedRows::stage_of(const ptx::Value& step) const {
  return memory_ + step.assume_natural() % layout_.stages * layout_.stage_bytes();
}

void StagedRows::copy(const ptx::Value& step) {
  const ptx::Value is_wanted =
      (step < depth_.steps) & (rows_per_pass_ <= layout_.rows ? true : own_row_ < layout_.rows);
  for (int pass = 0; pass < std::ssize(sources_); ++pass) {
    copies_.copy(stage_of(step) + own_bytes_ + pass * rows_per_pass_ * layout_.row_bytes(),
                 sources_[pass].element(step, kPiecesPerStep * layout_.runs * kChunkBytes), is_wanted,
                 own_piece_ + step * kPiecesPerStep < depth_.pieces);
  }
  copies_.commit();
}

void StagedRows::await(const ptx::Value& step) {
  copies_.wait(layout_.stages - 2);
  ptx::sync_block();
  copy(step + (layout_.stages - 1));
}

ptx::Values StagedRows::load(const ptx::Value& step, const ptx::Value& slice, int run) const {
  const ptx::Address own =
      stage_of(step) + (ptx::Accumulators::row_of(0) * layout_.row_bytes() +
                        (slice * (layout_.runs * kPiecesPerStep) + ptx::lane_index() % kPiecesPerStep) * kChunkBytes);
  ptx::Values words;
  for (int row = 0; row < layout_.rows; row += ptx::kMmaColumns) {
    const ptx::Values chunk =
        ptx::load_words(own + (row * layout_.row_bytes() + run * kPiecesPerStep * kChunkBytes), kChunkBytes);
    words.insert(words.end(), chunk.begin(), chunk.end());
  }
  return words;
}

}  // namespace kiln
