#include "kernels/loops/copy_ring.hpp"

#include <numeric>

#include "graph/access.hpp"
#include "ptx/threads.hpp"

namespace kiln {

void CopyRing::prime(const Turns& turns, const Fill& fill) {
  for (int number = 0; number < turns_ahead(); ++number) {
    const ptx::Value turn = turns.first + turns.step * number;
    fill(stage(number), turn, turn < turns.end);
    copies_.commit();
  }
}

void CopyRing::await(const ptx::Body& mend) {
  copies_.wait(turns_ahead() - 1);
  if (mend) mend();
  ptx::sync_block();
}

void CopyRing::run(const Turns& turns, const std::function<void(const Turn&)>& body) {
  const int last = (stages_ - 1) * stage_bytes_;
  const ptx::Variable reading(0);
  const ptx::Variable writing(last);
  ptx::for_range(turns.first, turns.end, turns.step, [&](const ptx::Value& number) {
    const ptx::Value current = stages_ == 1 ? ptx::Value(0) : reading.get();
    const ptx::Value free = stages_ == 1 ? ptx::Value(0) : writing.get();
    const ptx::Value next = ptx::select(current == last, 0, current + stage_bytes_);
    const ptx::Value ahead = number + turns.step * turns_ahead();
    writing.set(current);
    reading.set(next);
    body({number, start_ + current, start_ + next, start_ + free, ahead, ahead < turns.end});
  });
  copies_.wait(0);
}

void CopyRing::stream(const Turns& turns, const Fill& fill, const std::function<void(const Turn&)>& consume,
                      const std::function<void(const ptx::Value&)>& mend) {
  run(turns, [&](const Turn& turn) {
    const auto refill = [&](const ptx::Value& wanted) {
      fill(turn.free_stage, turn.ahead, wanted);
      copies_.commit();
    };
    const auto await_next = [&] {
      await([&] {
        if (mend) mend(turn.number + turns.step);
      });
    };
    if (stages_ > 1) {
      refill(turn.has_ahead);
      consume(turn);
      return await_next();
    }
    consume(turn);
    ptx::if_then(turn.has_ahead, [&] {
      ptx::sync_block();
      refill(true);
      await_next();
    });
  });
}

void CopyRing::advance(const ptx::Value& turn, const ptx::Value& end, const Fill& fill) {
  await();
  const ptx::Value ahead = turn + turns_ahead();
  fill(stage_of(ahead), ahead, ahead < end);
  copies_.commit();
}

Work work_of_copies(double rows, int row_bytes) {
  constexpr double kInstructionsPerCopy = 3;
  const double bytes = rows * row_bytes;
  // A row starts at a multiple of its length, and so may straddle lines.
  const double touched_bytes = row_bytes + kLineBytes - std::gcd(row_bytes, kLineBytes);
  return {.instructions = kInstructionsPerCopy * bytes / (kChunkBytes * ptx::kWarpSize),
          .local_bytes = bytes,
          .global_bytes = bytes,
          .global_lines = rows * touched_bytes / kLineBytes};
}

}  // namespace kiln
