#include "ops/window.hpp"

#include <algorithm>

#include "model/limits.hpp"

namespace kiln {
namespace {

constexpr int64_t kLongestWindow = int64_t{1} << 30;

}  // namespace

SlidingWindow::SlidingWindow(const Context& c, std::vector<int64_t> kernel_sizes) : kernel(std::move(kernel_sizes)) {
  if (kernel.size() > kMaxRank) c.reject("the kernel has {} axes, and the limit is {}", kernel.size(), kMaxRank);
  const auto per_axis = [&](std::string_view name, size_t count, int64_t fallback) {
    std::vector<int64_t> values = c.integers(name, std::vector<int64_t>(count, fallback));
    if (values.size() != count) c.reject("{} has {} entries instead of {}", name, values.size(), count);
    return values;
  };
  strides = per_axis("strides", kernel.size(), 1);
  dilations = per_axis("dilations", kernel.size(), 1);
  for (const auto* values : {&kernel, &strides, &dilations}) {
    if (std::ranges::any_of(*values, [](int64_t value) { return value < 1 || value > kLongestWindow; })) {
      c.reject("kernel sizes, strides and dilations must be positive and at most 2^30, and [{}] are not",
               join(*values));
    }
  }
  const bool is_explicit = c.text("auto_pad", "NOTSET") == "NOTSET" || c.text("auto_pad").empty();
  const Shape pads = is_explicit ? shape_of(per_axis("pads", 2 * kernel.size(), 0)) : Shape(2 * kernel.size(), 0);
  if (std::ranges::any_of(pads, [](const Dim& pad) { return std::abs(pad.constant()) > kLongestWindow; }))
    c.reject("the pads {} are beyond the limit of {}", to_string(pads), kLongestWindow);
  for (int axis = 0; axis < rank(); ++axis) {
    if (span(axis) > kLongestWindow) c.reject("a window spans {}, and the limit is {}", span(axis), kLongestWindow);
  }
  before = part(pads, 0, rank());
  after = part(pads, rank());
}

SlidingWindow::SlidingWindow(Context& c, std::vector<int64_t> kernel_sizes, const Shape& input_sizes, bool is_pool)
    : SlidingWindow(static_cast<const Context&>(c), std::move(kernel_sizes)) {
  input = input_sizes;
  if (std::ssize(input) != rank()) c.reject("the kernel has {} axes and the input {}", rank(), input.size());
  const std::string auto_pad = c.text("auto_pad");
  for (int axis = 0; axis < rank(); ++axis) {
    const int64_t stride = strides[axis];
    if (auto_pad.starts_with("SAME")) {
      output.push_back(ceil_div(input[axis], stride));
      const Dim total = max((output[axis] - 1) * stride + span(axis) - input[axis], 0);
      before[axis] = auto_pad == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
      after[axis] = total - before[axis];
      continue;
    }
    const Dim travel = input[axis] + before[axis] + after[axis] - span(axis);
    Dim size = (c.flag("ceil_mode") ? ceil_div(travel, stride) : floor_div(travel, stride)) + 1;
    // Rounding up must not add a window that starts in the padding.
    if (c.flag("ceil_mode") && !provably_le(after[axis] + stride, span(axis))) {
      size = min(size, ceil_div(input[axis] + before[axis], stride));
    }
    // ONNX Runtime's pools round toward zero, so a window that is a little too large still gives one output.
    const bool may_be_short = is_pool && !provably_le(0, travel + 1 - input[axis]) && !provably_le(0, travel);
    c.require(may_be_short ? less(Dim(-stride), travel) : less_equal(Dim(0), size),
              "a size of {} is too small for a window of {}", {input[axis], span(axis)});
    output.push_back(max(size, may_be_short ? 1 : 0));
    may_overhang = may_overhang || may_be_short || c.flag("ceil_mode");
  }
}

Index SlidingWindow::source(const Index& position, const Index& tap) const {
  Index at;
  for (int axis = 0; axis < rank(); ++axis) {
    at.push_back(position[axis] * strides[axis] + tap[axis] * dilations[axis] - before[axis]);
  }
  return at;
}

Expr SlidingWindow::is_inside(const Index& source) const {
  Expr inside = truth(true);
  for (int axis = 0; axis < rank(); ++axis) inside = inside & in_range(source[axis], input[axis]);
  return inside;
}

Shape spatial_sizes(const Context& c, const Operand& x) {
  if (x.rank() < 3) c.reject("an input has rank {}, and needs a batch, channels and a spatial axis", x.rank());
  return part(x.shape, 2);
}

}  // namespace kiln
