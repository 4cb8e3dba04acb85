#include "kernels/sinks/channel_partials.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/sinks/row_statistics.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kFloatBytes = sizeof(float);

ptx::Value squared(const ptx::Value& x) { return x * x; }

int64_t columns_of_block(const Group& group, const Strip& strip) {
  return strip.channels > 0 ? strip.channels : group.columns->width.constant();
}

// Whether each block has all the rows of its columns, and so needs no kernel after it.
bool has_whole_columns(const Group& group, const RowConfig& config) {
  const Strip& strip = config.strip;
  return strip.channels > 0 && strip.per_patch() == int64_t{config.threads} * config.lanes &&
         group.extents[0] == group.columns->images * (strip.period() * strip.members());
}

// A term is what one lane of a thread has of a statistic. Deviations are from the mean of the terms' own rows, and then
// from that of the block's, so nothing cancels.
class TermTable {
 public:
  TermTable(Frame& frame, const RowTiling& tiling)
      : frame_(frame),
        tiling_(tiling),
        statistics_(frame.group().columns->statistics),
        terms_(tiling.config.threads * tiling.config.lanes),
        rows_of_term_(static_cast<float>(tiling.config.strip.members())),
        start_(frame.allocate(static_cast<int>(statistics_.size()) * terms_ * kFloatBytes)) {}

  int width() const { return static_cast<int>(columns_of_block(frame_.group(), tiling_.config.strip)); }

  void fill(const Group& strips, RowLoop& loop) const {
    const RowConfig& config = tiling_.config;
    auto member = strips.columns->statistics.begin();
    std::vector<ptx::Values> totals;
    for (const ColumnStatistic& statistic : statistics_) {
      std::vector<ptx::Values> lanes(config.lanes);
      for (int row = 0; row < config.strip.members(); ++row) {
        const ptx::Values elements =
            loop.writer().evaluate(member++->element.at(tiling_.axes(0)), loop.row_site(), loop.row_exists());
        for (int lane = 0; lane < config.lanes; ++lane) {
          lanes[lane].push_back(statistic.sum < 0
                                    ? elements[lane]
                                    : squared(elements[lane] - totals[statistic.sum][lane] * (1 / rows_of_term_)));
        }
      }
      ptx::Values& own = totals.emplace_back();
      for (const ptx::Values& lane : lanes) own.push_back(combine({statistic.op, statistic.element}, lane));
      ptx::store_vector(at(totals.size() - 1, ptx::thread_index() * config.lanes), DType::F32, own);
    }
  }

  // Of the column that the block's term number `first` belongs to.
  void write_column(const ptx::Value& first) const {
    const ptx::Value block = index(ptx::block_index());
    const ptx::Value end = frame_.size(tiling_.rows * tiling_.config.lanes) - block * terms_;
    ptx::Values exist;
    ptx::Values counts;
    for (int further = 0; further < terms_; further += width()) {
      exist.push_back(index(first + further) < ptx::min(end, terms_));
      counts.push_back(ptx::select(exist.back(), rows_of_term_, 0.0F));
    }
    const ptx::Value count = combine({ReduceOp::Sum, constant(DType::F32, 0)}, counts);
    ptx::Values totals;
    for (const ColumnStatistic& statistic : statistics_) {
      const Reduction reduction{statistic.op, statistic.element};
      ptx::Values parts;
      for (int number = 0; number < std::ssize(exist); ++number) {
        const auto term_of = [&](size_t which) {
          return ptx::load_vector(at(which, first) + number * width() * kFloatBytes, DType::F32, 1, exist[number])[0];
        };
        ptx::Value part = term_of(totals.size());
        if (statistic.sum >= 0) {
          const ptx::Value mean = ptx::divide(totals[statistic.sum], count, ptx::Accuracy::Full);
          part = part + squared(term_of(statistic.sum) * (1 / rows_of_term_) - mean) * rows_of_term_;
        }
        parts.push_back(ptx::select(exist[number], part, identity_value(reduction)));
      }
      totals.push_back(combine(reduction, parts));
    }
    if (has_whole_columns(frame_.group(), tiling_.config)) return finish(place_of(first), count, totals);
    write_partials(place_of(first), count, totals);
  }

 private:
  // Among the columns of all slots. A slot has as many blocks as it takes to have every column.
  ptx::Value place_of(const ptx::Value& first) const {
    const ptx::Value block = index(ptx::block_index());
    const ptx::Value column = (block % width() * (terms_ % width()) + index(first)) % width();
    const Strip& strip = tiling_.config.strip;
    if (strip.channels == 0) return block * width() + column;
    const auto blocks = static_cast<int>(strip.per_patch() / terms_);
    const auto patches = static_cast<int>(strip.spacing / width());
    const ptx::Value slot = block / (blocks * patches) * blocks + block % blocks;
    return (slot * patches + block / blocks % patches) * width() + column;
  }

  void write_partials(const ptx::Value& place, const ptx::Value& count, const ptx::Values& totals) const {
    const int64_t blocks_of_slot = frame_.group().columns->width.constant() / width();
    const StepContext::ColumnPartials& partials = frame_.context().add_column_partials(
        floor_div(ceil_div(tiling_.rows, tiling_.rows_per_block()), blocks_of_slot));
    const auto write = [&](BufferId buffer, const ptx::Value& value) {
      ptx::store(frame_.writes(buffer).element(place, kFloatBytes), DType::F32, value);
    };
    if (std::ranges::any_of(statistics_, [](const ColumnStatistic& each) { return each.sum >= 0; }))
      write(partials.counts, count);
    for (size_t which = 0; which < totals.size(); ++which) write(partials.statistics[which], totals[which]);
  }

  void finish(const ptx::Value& column, const ptx::Value& count, const ptx::Values& totals) const {
    ExpressionWriter writer(frame_, RowTiling::kLaneAxis, 1, ptx::Accuracy::Full);
    ExpressionWriter::Site site{{column.assume_natural()}};
    for (const ColumnStatistic& statistic : statistics_) {
      ptx::Value total = totals[site.results.size()];
      if (statistic.sum >= 0) {
        const ptx::Value mean = ptx::divide(totals[statistic.sum], count, ptx::Accuracy::Full);
        total = total + count * squared(mean - writer.evaluate(statistic.center, site)[0]);
      }
      site.results.push_back({total});
    }
    for (const Store& store : frame_.group().columns->stores) writer.store(store, site, true);
  }

  ptx::Value index(const ptx::Value& value) const { return ptx::convert(value, frame_.index_type()); }
  ptx::Address at(size_t statistic, const ptx::Value& term) const {
    return start_ + term * kFloatBytes + static_cast<int>(statistic) * terms_ * kFloatBytes;
  }

  Frame& frame_;
  const RowTiling& tiling_;
  const std::vector<ColumnStatistic>& statistics_;
  int terms_;  // of the block
  float rows_of_term_;
  ptx::Address start_;
};

}  // namespace

bool suits_channel_partials(const Group& group, const RowConfig& config) {
  // With more, a block has so few pixels that its parts of the statistics are no smaller than the image.
  constexpr int64_t kMostColumns = 256;
  const Group::Columns& columns = *group.columns;
  const Strip& strip = config.strip;
  const int64_t terms = int64_t{config.threads} * config.lanes;
  if (config.threads_per_row != 1 || columns_of_block(group, strip) > kMostColumns) return false;
  if (strip.rows > 1 && strip.spacing % columns.width.constant() != 0) return false;
  if (strip.channels > 0 && (columns.width != strip.spacing || strip.per_patch() % terms != 0)) return false;
  // So many rows make whole blocks of whole strips.
  const int64_t period = std::lcm(terms, strip.period()) * strip.members();
  return columns.images == 1 || floor_div(group.extents[0], columns.images).is_multiple_of(period);
}

void count_channel_partials(const Group& group, const RowConfig& config, Resources& resources) {
  constexpr double kInstructionsPerTerm = 4;
  const auto statistics = static_cast<int>(group.columns->statistics.size());
  const int terms = config.threads * config.lanes;
  const auto width = static_cast<double>(columns_of_block(group, config.strip));
  if (has_whole_columns(group, config)) {
    --resources.launches;
  } else {
    resources.activation_bytes += 2 * resources.blocks * width * statistics * kFloatBytes;
  }
  resources.shared_bytes += statistics * terms * kFloatBytes;
  resources.once += Work{.instructions = resources.warps() * config.lanes * (config.strip.members() + 1.0) +
                                         kInstructionsPerTerm * terms / std::min<double>(width, ptx::kWarpSize),
                         .local_bytes = 2.0 * terms * kFloatBytes,
                         .global_bytes = width * kFloatBytes,
                         .shuffles = std::ceil(terms / width) / 4} *
                        statistics +
                    Work{.barriers = 1};
}

void write_channel_partials(Frame& frame, const Group& strips, const RowTiling& tiling, RowLoop& loop) {
  const TermTable table(frame, tiling);
  table.fill(strips, loop);
  ptx::sync_block();
  ptx::for_range(ptx::thread_index(), table.width(), frame.threads(),
                 [&](const ptx::Value& first_term) { table.write_column(first_term); });
}

}  // namespace kiln
