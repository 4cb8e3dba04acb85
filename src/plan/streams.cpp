#include "plan/streams.hpp"

#include <algorithm>
#include <unordered_map>

namespace kiln {
namespace {

// No launch overtakes one that is this far in front of it. That bounds how long buffers outlive their last use.
constexpr int kWindow = 32;

// For each lane, its latest launch that is known to have finished, or -1.
using Clock = std::vector<int>;

// Finds the launches whose results a launch reads, or whose operands it overwrites.
class Hazards {
 public:
  std::vector<int> add(const Launch& launch, int number) {
    std::vector<int> before;
    for (const BufferId buffer : launch.reads) before.push_back(uses_[buffer].writer);
    for (const BufferId buffer : launch.writes) {
      Use& use = uses_[buffer];
      before.push_back(use.writer);
      before.insert(before.end(), use.readers.begin(), use.readers.end());
      use = {number, {}};
    }
    for (const BufferId buffer : launch.reads) uses_[buffer].readers.push_back(number);
    std::erase_if(before, [&](int other) { return other < 0 || other == number; });
    std::ranges::sort(before, std::greater{});
    return before;
  }

 private:
  struct Use {
    int writer = -1;
    std::vector<int> readers;
  };
  std::unordered_map<BufferId, Use> uses_;
};

void merge(Clock& clock, const Clock& other) {
  for (size_t lane = 0; lane < clock.size(); ++lane) clock[lane] = std::max(clock[lane], other[lane]);
}

// The first lane whose work must be over anyway, or else the one that has been without new work for longest.
int choose_lane(const Clock& needed, const Clock& tails) {
  for (size_t lane = 0; lane < tails.size(); ++lane) {
    if (tails[lane] <= needed[lane]) return static_cast<int>(lane);
  }
  return static_cast<int>(std::ranges::min_element(tails) - tails.begin());
}

}  // namespace

Lanes assign_lanes(std::span<const Launch* const> launches, int most_lanes) {
  const int count = static_cast<int>(launches.size());
  Lanes lanes{std::vector<Lanes::Place>(launches.size())};
  for (int number = 0; number < count; ++number) lanes.places[number].overlaps_until = number;
  if (most_lanes <= 1) return lanes;

  Hazards hazards;
  Clock tails(most_lanes, -1);
  std::vector<Clock> clocks;  // of each launch, when it has finished
  for (int number = 0; number < count; ++number) {
    std::vector<int> before = hazards.add(*launches[number], number);
    Clock needed(most_lanes, -1);
    for (const int other : before) merge(needed, clocks[other]);
    Lanes::Place& place = lanes.places[number];
    place.lane = choose_lane(needed, tails);
    lanes.count = std::max(lanes.count, place.lane + 1);

    Clock clock = tails[place.lane] < 0 ? Clock(most_lanes, -1) : clocks[tails[place.lane]];
    const auto finished = [&](int other) { return clock[lanes.places[other].lane] >= other; };
    // Beyond twice the window, the launches at the window's edge have done the waiting.
    for (int other = number - kWindow; other >= std::max(0, number - 2 * kWindow); --other) before.push_back(other);
    for (const int other : before) {
      if (finished(other)) continue;
      place.waits.push_back(other);
      merge(clock, clocks[other]);
    }
    for (int other = std::max(0, number - kWindow); other < number; ++other) {
      if (!finished(other)) lanes.places[other].overlaps_until = number;
    }
    clock[place.lane] = tails[place.lane] = number;
    clocks.push_back(std::move(clock));
  }
  return lanes;
}

}  // namespace kiln
