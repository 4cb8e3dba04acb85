#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "runtime/launch/slice_clock.hpp"
#include "runtime/launch/stage_profiler.hpp"
#include "runtime/launch/submitter.hpp"
#include "runtime/model/variants.hpp"
#include "runtime/weights/weight_feed.hpp"

namespace kiln {

// All that an execution has worked out for one shape, so that running it again costs next to nothing.
struct Replay {
  Replay(VariantPtr owner, ProgramPtr program);

  // A bound on a stage's time at its present sizes, which is cheap and may be far too high.
  double most_microseconds(int stage, const Target& target) const;

  const VariantPtr variant;
  BoundProgram binding;
  std::optional<WeightFeed> feed;  // if weights must be copied to the GPU
  bool pinned = false;             // one that is not follows new shapes

  struct Stage {
    // At most one of these two, since each must see every change of the binding.
    std::optional<Submitter> submitter;
    std::optional<StageProfiler> profiler;
    bool is_resized = true;  // since `may_be_long` was worked out
    bool may_be_long = false;
    std::optional<SliceClock> clock;
  };
  std::deque<Stage> stages;

  std::vector<int64_t> key;
  uint64_t plans_version = 0;
  std::vector<int64_t> symbols;
  size_t checked = 0;  // how many checkpoints have been passed with these symbols
  struct Output {
    std::vector<int64_t> shape;
    const void* checked_at = nullptr;  // the address for which the next is known
    bool clobbers_input = false;
  };
  std::vector<Output> outputs;

  // Times are in the execution's runs.
  int64_t first_run = 0;
  int64_t last_run = 0;
  int64_t runs = 0;
  int64_t next_report = 0;
};

}  // namespace kiln
