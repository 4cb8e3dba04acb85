#include "kernels/loops/shared_coordinates.hpp"

#include <algorithm>
#include <numeric>

#include "graph/access.hpp"
#include "kernels/expressions/expression_writer.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int64_t kMostChannels = 16;
constexpr int64_t kShareOfMany = 4;
constexpr int kMostElements = 40;  // of a thread
constexpr int kLeastRun = 16;      // of threads in one line

// The axes that a load's coordinates depend on, as far as those are computed rather than looked up.
uint64_t axes_of_coordinates(const Expr& load) {
  uint64_t axes = 0;
  for (const Expr& index : load.operands()) {
    if (!index.is_dim() && !index.has_loads()) axes |= index.axes();
    visit(index, [&](const Expr& part) { axes |= is_float(part.type()) ? part.axes() : 0; });
  }
  return axes;
}

}  // namespace

SharedCoordinates::SharedCoordinates(const StepContext& context)
    : group_(context.group()),
      digits_(group_.extents, group_.stores[0].position),
      order_(digits_.slowest_first(Dim::axis(0, group_.extents[0]), context.typical_sizes())) {}

std::optional<SharedCoordinates> SharedCoordinates::of(const StepContext& context, int widest) {
  const Expr& body = context.group().stores[0].body;
  if (std::ranges::none_of(loads_in(body), axes_of_coordinates)) return std::nullopt;
  SharedCoordinates self(context);
  uint64_t used = 0;
  for (const Expr& load : loads_in(body.at(self.digits_.axes))) used |= axes_of_coordinates(load);
  for (const int digit : self.order_) {
    if ((used >> digit & 1) == 0 && self.digits_.extents[digit].is_constant()) self.channel_ = digit;
  }
  if (self.channel_ < 0) return std::nullopt;
  const int64_t channels = self.digits_.extents[self.channel_].constant();
  if (self.has_channels_last()) {
    if (channels % widest != 0) return std::nullopt;
    // The threads of a pixel should still fill two sectors with each access.
    const int64_t vectors = channels / widest;
    const int64_t most = vectors >= 4 * kShareOfMany ? kShareOfMany : 2;
    self.vectors_ = static_cast<int>(channels <= kMostChannels ? vectors : std::gcd(vectors, most));
  } else {
    self.vectors_ = static_cast<int>(channels <= kMostChannels ? channels : std::gcd(channels, kShareOfMany));
  }
  self.widest_ = widest;
  self.follows_data_ = std::ranges::any_of(
      loads_in(body), [](const Expr& load) { return std::ranges::any_of(load.operands(), &Expr::has_loads); });
  return self.vectors_ > 1 ? std::optional(self) : std::nullopt;
}

bool SharedCoordinates::allows(int lanes) const {
  if (has_channels_last()) return lanes == widest_;
  return lanes * vectors_ <= kMostElements && digits_.extents[order_.back()].is_multiple_of(lanes);
}

int SharedCoordinates::most_lines(int lanes) const {
  constexpr int64_t kMostLines = 8;
  if (!follows_data_ || has_channels_last() || !group_.extents[0].is_constant() || order_.end()[-2] == channel_ ||
      !digits_.extents[order_.back()].is_multiple_of(int64_t{kLeastRun} * lanes))
    return 1;
  return static_cast<int>(std::gcd(kMostLines, digits_.extents[order_.end()[-2]].divisor()));
}

// Among the threads in the order of their pixels.
Dim SharedCoordinates::place_of(const Dim& thread, int lanes, int lines) const {
  if (lines == 1) return thread;
  const Dim across = floor_div(digits_.extents[order_.back()], lanes);
  const int64_t run = std::gcd<int64_t>(ptx::kWarpSize, across.divisor());
  const Dim down = floor_div(group_.extents[0], across * (lanes * vectors_ * lines));
  const Index place = unflatten(thread, Shape{down, floor_div(across, run), lines, run});
  return (place[0] * lines + place[2]) * across + place[1] * run + place[3];
}

std::vector<Store> SharedCoordinates::stores(const Dim& thread, const Dim& lane, int lanes, int lines) const {
  const int own = has_channels_last() ? vectors_ * lanes : vectors_;
  Digits rest = digits_;
  rest.extents[channel_] = floor_div(rest.extents[channel_], own);
  Index first;
  rest.assign(order_, has_channels_last() ? thread : place_of(thread, lanes, lines) * lanes + lane, first);
  std::vector<Store> stores;
  for (int vector = 0; vector < vectors_; ++vector) {
    Index values = first;
    values[channel_] = has_channels_last() ? (first[channel_] + rest.extents[channel_] * vector) * lanes + lane
                                           : first[channel_] * own + vector;
    for (const Store& store : group_.stores) stores.push_back(at(at(store, digits_.axes), values));
  }
  return stores;
}

}  // namespace kiln
