#pragma once

#include <functional>

#include "kernels/frame/frame.hpp"
#include "ptx/tiles.hpp"

namespace kiln {

// Stages of shared memory that all threads fill, some turns ahead of the one that they read.
class CopyRing {
 public:
  CopyRing(const ptx::Address& start, int stages, int stage_bytes)
      : stages_(stages), stage_bytes_(stage_bytes), start_(start) {}
  CopyRing(Frame& frame, int stages, int stage_bytes)
      : CopyRing(frame.allocate(stages * stage_bytes), stages, stage_bytes) {}

  ptx::ChunkCopies& copies() { return copies_; }
  int bytes() const { return stages_ * stage_bytes_; }
  ptx::Address stage(int number) const { return start_ + number * stage_bytes_; }

  // Turns are numbered as a loop from `first` to `end` counts. All are I32.
  struct Turns {
    ptx::Value first;
    ptx::Value end;
    ptx::Value step = 1;
  };
  struct Turn {
    ptx::Value number;
    ptx::Address stage;
    ptx::Address next_stage;
    ptx::Address free_stage;  // to be filled for the turn `ahead`
    ptx::Value ahead;
    ptx::Value has_ahead;
  };
  // Starts the copies for a turn, where `wanted`.
  using Fill = std::function<void(const ptx::Address& stage, const ptx::Value& turn, const ptx::Value& wanted)>;

  // Starts the turns that are ahead before the first one: all stages but one, or the only one.
  void prime(const Turns& turns, const Fill& fill);
  // Waits until the whole block may read the oldest stage. `mend` may change what this thread has copied itself.
  void await(const ptx::Body& mend = {});

  // Leaves it to `body` to await, fill and commit, once each.
  void run(const Turns& turns, const std::function<void(const Turn&)>& body);
  // For a ring that is primed and awaited.
  void stream(const Turns& turns, const Fill& fill, const std::function<void(const Turn&)>& consume,
              const std::function<void(const ptx::Value& turn)>& mend = {});

  // For a caller with a loop of its own, from 0 to `end`, over a primed ring of several stages: awaits a turn, and
  // starts the one ahead of it.
  void advance(const ptx::Value& turn, const ptx::Value& end, const Fill& fill);
  ptx::Address stage_of(const ptx::Value& turn) const {
    return start_ + turn.assume_natural() % stages_ * stage_bytes_;
  }

 private:
  int turns_ahead() const { return stages_ == 1 ? 1 : stages_ - 1; }

  int stages_;
  int stage_bytes_;
  ptx::Address start_;
  ptx::ChunkCopies copies_;
};

// What a block does to copy rows of 16-byte chunks into a stage.
Work work_of_copies(double rows, int row_bytes);

}  // namespace kiln
