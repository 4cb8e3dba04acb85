#pragma once

#include <cstdint>
#include <vector>

#include "ops/context.hpp"

namespace kiln {

// How the window of a convolution or a pool slides over the spatial axes.
struct SlidingWindow {
  // Reads strides, dilations and explicit pads from the node.
  SlidingWindow(const Context& c, std::vector<int64_t> kernel_sizes);
  // Also applies auto_pad and ceil_mode, to find the output's sizes.
  SlidingWindow(Context& c, std::vector<int64_t> kernel_sizes, const Shape& input_sizes, bool is_pool = false);

  int rank() const { return static_cast<int>(kernel.size()); }
  int64_t span(int axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
  // Where in the input a tap lies for a position of the output. Both are spatial positions alone.
  Index source(const Index& position, const Index& tap) const;
  Expr is_inside(const Index& source) const;

  std::vector<int64_t> kernel;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  Shape before;
  Shape after;
  Shape input;
  Shape output;
  bool may_overhang = false;  // whether the last window may reach beyond the padding
};

// The axes after the batch and the channels, of which there must be at least one.
Shape spatial_sizes(const Context& c, const Operand& x);

}  // namespace kiln
