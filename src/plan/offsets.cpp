#include "plan/offsets.hpp"

#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "base/integer.hpp"

namespace kiln {
namespace {

// With more buffers alive than this, the oldest gets memory of its own, which keeps the work linear.
constexpr size_t kMostTracked = 256;

struct Conflicts {
  std::vector<std::vector<int>> neighbours;
  std::vector<bool> alone;
};

Conflicts find_conflicts(std::span<const Lifetime> lifetimes, std::vector<int> order) {
  std::ranges::stable_sort(order, {}, [&](int buffer) { return lifetimes[buffer].first; });
  Conflicts conflicts{std::vector<std::vector<int>>(order.size()), std::vector<bool>(order.size())};
  std::vector<int> alive;
  for (const int buffer : order) {
    std::erase_if(alive, [&](int other) { return lifetimes[other].last < lifetimes[buffer].first; });
    if (alive.size() == kMostTracked) {
      conflicts.alone[alive.front()] = true;
      alive.erase(alive.begin());
    }
    for (const int other : alive) conflicts.neighbours[other].push_back(buffer);
    conflicts.neighbours[buffer] = alive;
    alive.push_back(buffer);
  }
  return conflicts;
}

}  // namespace

// The largest buffer goes first, each into the lowest gap that its neighbours leave.
Placement assign_offsets(std::span<const int64_t> sizes, std::span<const Lifetime> lifetimes) {
  constexpr double kMostBytes = 0x1p60;  // keeps every sum below in 64 bits
  if (std::accumulate(sizes.begin(), sizes.end(), 0.0, std::plus<double>()) > kMostBytes)
    fail(ErrorKind::OutOfMemory, "the activations take more than 2^60 bytes");
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const Conflicts conflicts = find_conflicts(lifetimes, order);
  std::ranges::stable_sort(order, std::greater{}, [&](int buffer) { return sizes[buffer]; });
  const auto padded = [&](int buffer) { return round_up(sizes[buffer], kOffsetAlignment); };

  Placement placement{std::vector<int64_t>(sizes.size(), -1)};
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (const int buffer : order) {
    if (conflicts.alone[buffer]) continue;
    taken.clear();
    for (const int other : conflicts.neighbours[buffer]) {
      const int64_t begin = placement.offsets[other];
      if (begin >= 0) taken.emplace_back(begin, begin + padded(other));
    }
    std::ranges::sort(taken);
    int64_t offset = 0;
    for (const auto& [begin, end] : taken) {
      if (offset + padded(buffer) <= begin) break;
      offset = std::max(offset, end);
    }
    placement.offsets[buffer] = offset;
    placement.bytes = std::max(placement.bytes, offset + padded(buffer));
  }
  for (const int buffer : order) {
    if (!conflicts.alone[buffer]) continue;
    placement.offsets[buffer] = placement.bytes;
    placement.bytes += padded(buffer);
  }
  return placement;
}

}  // namespace kiln
