#pragma once

#include <array>
#include <vector>

#include "runtime/plans/bound_program.hpp"
#include "target/target.hpp"

namespace kiln {

// Predicts how long a stage's calls take: from the cost model at first, and then from the slices that have run.
// It never waits for the GPU.
class SliceClock {
 public:
  // The binding must have its sizes.
  SliceClock(const BoundProgram& binding, int stage, std::span<const int64_t> symbols, const Target& target);

  void note_new_sizes(std::span<const int64_t> symbols);
  // Whether all calls have been timed at their present sizes, and together take no longer than this.
  bool is_known_to_fit(double microseconds);
  // The end of the longest slice from `first_call` that fits the time. A slice has at least one kernel.
  int slice_end(int first_call, double microseconds);
  double microseconds(int first_call, int end_call) const;

  // These bracket the launches of a slice.
  void start(CUstream stream);
  void stop(int first_call, int end_call, CUstream stream);

 private:
  struct Estimate {
    double microseconds = 0;
    double at_bytes = 0;   // the activations that the call had then
    double bytes = 0;      // and has now
    double at_growth = 1;  // likewise, its step's
    double growth = 1;
    bool measured = false;
    int first_beside = 0;  // the estimates that it was last timed with
    int end_beside = 0;

    double now() const;
  };
  struct Measurement {
    Event start, end;
    int first_estimate = 0;
    std::vector<Estimate> predicted;
  };
  void learn();
  bool has_room() const { return started_ - learnt_ < measurements_.size(); }

  const BoundProgram& binding_;
  const int first_call_;
  std::vector<Estimate> estimates_;          // from that call on
  std::array<Measurement, 4> measurements_;  // a ring
  size_t started_ = 0;
  size_t learnt_ = 0;
};

}  // namespace kiln
