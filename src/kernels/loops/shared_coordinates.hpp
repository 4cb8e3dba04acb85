#pragma once

#include <optional>
#include <vector>

#include "kernels/frame/step_context.hpp"

namespace kiln {

// An order for a Pointwise group that resamples an image. Working out where to read can cost more than reading, and is
// the same for all channels, so a thread's vectors are at one place of several.
class SharedCoordinates {
 public:
  // Nothing if no coordinate is computed, or if vectors of `widest` lanes share them well enough by themselves.
  static std::optional<SharedCoordinates> of(const StepContext& context, int widest);

  int vectors() const { return vectors_; }  // of a thread
  bool allows(int lanes) const;
  // Where coordinates are data, the taps of one line stray into others. So many lines can be taken by neighbouring
  // warps, which then find each other's taps in L1.
  int most_lines(int lanes) const;
  std::vector<Store> stores(const Dim& thread, const Dim& lane, int lanes, int lines) const;

 private:
  explicit SharedCoordinates(const StepContext& context);
  bool has_channels_last() const { return channel_ == order_.back(); }
  Dim place_of(const Dim& thread, int lanes, int lines) const;

  const Group& group_;
  Digits digits_;
  std::vector<int> order_;
  int channel_ = -1;  // the digit
  int vectors_ = 1;
  int widest_ = 1;
  bool follows_data_ = false;
};

}  // namespace kiln
