#include "kernels/loops/stencil.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "graph/access.hpp"
#include "ptx/threads.hpp"
#include "shape/loops.hpp"

namespace kiln {
namespace {

constexpr int kLongestStrip = 8;
constexpr int64_t kLargestWindow = 49;
constexpr int kThreads = 128;

// An axis of the rows along which the window slides.
struct Slide {
  int64_t spacing;
  int64_t length;
};

// The fastest first. They are those of an index that depends on the row and on the tap.
std::vector<Slide> slides_of(const Group& group) {
  Shape sliding;
  visit(group.reductions[0].body, [&](const Expr& part) {
    if (part.op() == Op::Index && part.uses_axis(0) && part.uses_axis(1))
      sliding.push_back(part.dim().at(Index{Dim::axis(0, group.extents[0]), 0}));
  });
  if (sliding.empty()) return {};
  const Digits digits(Shape{group.extents[0]}, sliding);
  std::vector<Slide> slides;
  for (size_t digit = 0; digit < digits.extents.size(); ++digit) {
    const auto moves = [&](const Dim& index) { return index.at(digits.axes).uses_axis(static_cast<int>(digit)); };
    if (std::ranges::none_of(sliding, moves)) continue;
    std::vector<int64_t> unit(digits.extents.size());
    unit[digit] = 1;
    slides.push_back({digits.axes[0].evaluate({}, unit), digits.extents[digit].constant()});
  }
  std::ranges::sort(slides, {}, &Slide::spacing);
  return slides;
}

// The rows of a strip, as functions of its number. Indices only show what those rows share if they are first simplified
// in the strip's coordinates, each of which is an axis with a range.
class StripRows {
 public:
  StripRows(const Group& group, const Strip& strip)
      : strip_(strip), tap_(Dim::axis(1, group.extents[1])), count_(floor_div(group.extents[0], strip.members())) {
    const Dim images = floor_div(count_, strip.down * strip.across * strip.spacing);
    const int64_t channels = strip.channels > 0 ? strip.channels : strip.spacing;
    const Index place = unflatten(
        Dim::axis(0, count_),
        Shape{images, strip.down / strip.height, strip.spacing / channels, strip.across, strip.height, channels});
    values_ = {place[0], tap_, place[1] * strip.height + place[4], place[3], place[2] * channels + place[5]};
    coordinates_ = axes_of(Shape{images, group.extents[1], strip.down, strip.across, strip.spacing});
  }

  const Dim& count() const { return count_; }
  // Members are numbered with the line fastest.
  Expr at(const Expr& expr, int member) const { return expr.at(axes_of_member(member)).at(values_); }
  Index at(const Index& index, int member) const { return kiln::at(kiln::at(index, axes_of_member(member)), values_); }

 private:
  Index axes_of_member(int member) const {
    const Dim line = (coordinates_[0] * strip_.down + coordinates_[2]) * strip_.lines + member % strip_.lines;
    const Dim pixel = (line * strip_.across + coordinates_[3]) * strip_.rows + member / strip_.lines;
    return {pixel * strip_.spacing + coordinates_[4], tap_};
  }

  Strip strip_;
  Dim tap_;
  Dim count_;
  Index coordinates_;  // image, tap, line of strips, strip, channel
  Index values_;
};

// Of the first reduction, over its whole window.
size_t distinct_loads(const Group& group, const Strip& strip) {
  std::unordered_set<Fingerprint, Fingerprint::Hasher> seen;
  const StripRows rows(group, strip);
  for (int member = 0; member < strip.rows; ++member) {
    for (const Expr& load : loads_in(rows.at(group.reductions[0].body, member))) {
      for (int64_t tap = 0; tap < group.extents[1].constant(); ++tap)
        seen.insert(load.at(Index{Dim::axis(0, rows.count()), tap}).fingerprint());
    }
  }
  return seen.size();
}

// 0 if neighbouring lines share nothing.
int lag_between(const Group& group, const Slide& lines) {
  const std::vector<Expr> loads = loads_in(group.reductions[0].body);
  for (int tap = 1; tap < group.extents[1].constant(); ++tap) {
    const auto is_shared = [&](const Expr& load) {
      const Expr start = load.at(Index{lines.spacing, 0});
      return load.at(Index{0, tap}) == start && load.at(Index{0, 0}) != start;
    };
    if (std::ranges::any_of(loads, is_shared)) return tap;
  }
  return 0;
}

// The longest that divides the axis, and one for less than half the registers.
std::vector<Strip> strips_along(const Group& group, const Slide& slide, size_t loads_of_row) {
  std::vector<Strip> strips;
  for (int rows = kLongestStrip, most = kLongestStrip; rows > 1; --rows) {
    if (rows > most || slide.length % rows != 0) continue;
    const Strip strip{rows, slide.spacing};
    if (4 * distinct_loads(group, strip) <= 3 * loads_of_row * rows) strips.push_back(strip);
    most = rows > 4 ? 4 : 0;
  }
  return strips;
}

// Lines share the weights, and most of what they read. For a large window that is worth all the registers.
std::vector<int> lines_for(const Group& group, const Strip& strip, const Slide& down) {
  constexpr int64_t kLeastWindow = 25;
  constexpr int kMostMembers = 32;
  std::vector<int> counts{1};
  if (down.length % 2 == 0) counts.push_back(2);
  int most = group.extents[1].constant() < kLeastWindow ? 0 : kMostMembers / strip.rows;
  while (most > 2 && down.length % most != 0) --most;
  if (most > 2) counts.push_back(most);
  return counts;
}

// As many lanes as the registers hold sums for. As many elements of the window are alive beside those.
RowConfig config_for(const Group& group, const Strip& strip, int widest) {
  const int most_sums = strip.lines > 2 ? 64 : 32;
  const int sums_per_lane = static_cast<int>(group.reductions.size()) * strip.members();
  int lanes = static_cast<int>(std::gcd<int64_t>(widest, strip.spacing));
  while (lanes > 1 && lanes * sums_per_lane > most_sums) lanes /= 2;
  return {lanes, 1, kThreads, strip};
}

// Neighbouring threads should still read two sectors of a pixel together. Narrow images gain nothing.
void add_patches(const Group& group, RowConfig config, std::vector<RowConfig>& configs) {
  constexpr int kMostLines = 8;
  constexpr int64_t kMostChannels = 64;
  Strip& strip = config.strip;
  strip.channels = static_cast<int>(std::gcd(strip.spacing, kMostChannels));
  if (2 * strip.channels < kMostChannels || strip.spacing <= kMostChannels) return;
  for (strip.height = kMostLines; strip.height > 1; --strip.height) {
    const bool has_whole_blocks = strip.per_patch() % (int64_t{config.threads} * config.lanes) == 0;
    if (strip.down % strip.height == 0 && (has_whole_blocks || !group.columns)) return configs.push_back(config);
  }
}

// A block that has some channels of a whole image can finish their statistics.
void add_whole_images(RowConfig config, std::vector<RowConfig>& configs) {
  constexpr int64_t kMostThreads = 384;
  Strip& strip = config.strip;
  if (strip.down > kMostThreads) return;
  strip.height = static_cast<int>(strip.down);
  const int lanes = config.lanes;
  for (const int channels : {64, 32, 16}) {
    strip.channels = channels;
    config.lanes = strip.per_patch() / lanes % ptx::kWarpSize == 0 ? lanes : std::min(lanes, 2);
    const int64_t threads = strip.per_patch() / config.lanes;
    if (strip.spacing % channels != 0 || threads > kMostThreads || threads % ptx::kWarpSize != 0) continue;
    config.threads = static_cast<int>(threads);
    configs.push_back(config);
  }
}

}  // namespace

Group in_strips(const Group& group, const Strip& strip) {
  if (strip.rows == 1) return group;
  const StripRows rows(group, strip);
  Group strips = group;
  strips.extents[0] = rows.count();
  strips.reductions.clear();
  strips.stores.clear();
  const auto for_member = [&](const Expr& expr, int member) {
    return rewrite(rows.at(expr, member), [&](const Expr& part) {
      return part.op() == Op::Result ? result(part.id() * strip.members() + member, part.type()) : part;
    });
  };
  for (const Reduction& reduction : group.reductions) {
    for (int member = 0; member < strip.members(); ++member)
      strips.reductions.push_back({reduction.op, for_member(reduction.body, member)});
  }
  for (int member = 0; member < strip.members(); ++member) {
    for (const Store& store : group.stores) {
      strips.stores.push_back(
          {store.value, rows.at(store.position, member), for_member(store.body, member), store.once_per_row});
    }
  }
  if (!group.columns) return strips;
  strips.columns->statistics.clear();
  for (const ColumnStatistic& statistic : group.columns->statistics) {
    for (int member = 0; member < strip.members(); ++member)
      strips.columns->statistics.push_back({statistic.op, for_member(statistic.element, member)});
  }
  return strips;
}

std::vector<RowConfig> stencil_configs(const Group& group, int widest) {
  if (group.rows_are_contiguous || !product(group.extents).is_constant() || product(group.extents) == 0 ||
      group.extents[1].constant() > kLargestWindow) {
    return {};
  }
  // Along the window's last axis, what a strip shares is used up soonest. Along the others it may spill.
  const std::vector<Slide> slides = slides_of(group);
  if (slides.empty()) return {};
  const size_t loads_of_row = distinct_loads(group, {});
  std::vector<RowConfig> configs;
  for (size_t axis = 0; axis < slides.size(); ++axis) {
    const int lag = axis == 0 && slides.size() > 1 ? lag_between(group, slides[1]) : 0;
    for (Strip strip : strips_along(group, slides[axis], loads_of_row)) {
      if (lag == 0) {
        configs.push_back(config_for(group, strip, widest));
        continue;
      }
      const Slide& down = slides[1];
      strip.across = down.spacing / (strip.spacing * strip.rows);
      strip.lag = lag;
      for (const int lines : lines_for(group, strip, down)) {
        strip.lines = lines;
        strip.down = down.length / lines;
        const RowConfig config = config_for(group, strip, widest);
        if (lines > 1 && config.lanes == 1) continue;
        configs.push_back(config);
        add_patches(group, config, configs);
        if (group.columns) add_whole_images(config, configs);
      }
    }
  }
  return configs;
}

}  // namespace kiln
