#include "kernels/sinks/epilogue.hpp"

#include <algorithm>
#include <numeric>

#include "graph/access.hpp"
#include "ptx/threads.hpp"

namespace kiln {

namespace {

constexpr int kLaneAxis = 3;

bool is_whole(const KernelWriter& kernel, const Dim& size, int tile) {
  return kernel.context().specialized() && size.is_multiple_of(tile);
}

// Past an edge, the last element is computed again and not stored, which spares every load a guard.
Epilogue::Row held_below(const ptx::Value& place, const ptx::Value& end) {
  return {ptx::min(place, end - 1).assume_natural(), place < end};
}

// Every fourth lane has rows of the same columns.
ptx::Value total_of_column(const Reduction& reduction, const ptx::Values& own) {
  const auto both = [&](const ptx::Value& a, const ptx::Value& b) { return combine(reduction, ptx::Values{a, b}); };
  return ptx::reduce_lanes(combine(reduction, own), both, 4);
}

int lanes_for(const Group& group, int run) {
  return static_cast<int>(std::gcd<int64_t>(run, group.extents[kColumnAxis].divisor()));
}

ptx::Accuracy accuracy_of_stage(const Frame& frame, const Group& stage) {
  const Group& whole = frame.group();
  // All that it makes is the next product's 16-bit operand.
  if (whole.kind == Group::Kind::Chain && stage.stores.empty() && stage.reductions.empty()) return ptx::Accuracy::Half;
  const Graph& graph = frame.context().graph();
  return whole.reductions.empty() ? accuracy_for(graph, stores_of(whole)) : accuracy_for(graph, whole);
}

Shape vector_extents(const Group& group, int lanes) {
  return {group.patch ? Group::Patch::kMostPixels : group.extents[kBatchAxis], group.extents[kRowAxis],
          floor_div(group.extents[kColumnAxis], lanes), lanes};
}

Index vector_axes(const Group& group, int lanes) {
  const Index axes = axes_of(vector_extents(group, lanes));
  return {axes[kBatchAxis], axes[kRowAxis], axes[kColumnAxis] * lanes + axes[kLaneAxis]};
}

}  // namespace

ptx::Value column_of_tile_row(const ptx::Value& row, int run) {
  if (run == 2) return row;
  const int span = 4 * run;
  return row / span * span + row % 8 / 2 * run + row % span / 8 * 2 + row % 2;
}

int further_column(int own_column, int run) { return own_column / run * 4 * run + own_column % run; }

int longest_run(int warp_columns) { return std::gcd(warp_columns, 32) / 4; }

int vector_run(int warp_columns, const Group& group) {
  return std::max(lanes_for(group, longest_run(warp_columns)), 2);
}

Epilogue::RowFinder Epilogue::consecutive_rows(Frame& frame, const Tiling& tiling, const ptx::Value& first_row) {
  return [&frame, rows = frame.group().extents[kRowAxis], tiling, first_row](int own_row) {
    const ptx::Value row = ptx::convert(first_row, frame.index_type()) +
                           ptx::convert(ptx::Accumulators::row_of(0), frame.index_type()) +
                           (own_row / 2 * tiling.row_tile_pitch + own_row % 2 * 8);
    return is_whole(frame, rows, tiling.block_rows) ? Row{row, true} : held_below(row, frame.size(rows));
  };
}

Epilogue::Epilogue(Frame& frame, const Tiling& tiling, const ptx::Value& batch, const ptx::Value& first_row,
                   const ptx::Value& first_column)
    : Epilogue(frame, tiling, batch, consecutive_rows(frame, tiling, first_row), first_column) {}

Epilogue::Epilogue(Frame& frame, const Tiling& tiling, const ptx::Value& batch, RowFinder find_row,
                   const ptx::Value& first_column)
    : Epilogue(frame, frame.group(), tiling, batch, std::move(find_row), first_column) {}

Epilogue::Epilogue(Frame& frame, const Group& stage, Results earlier, const Tiling& tiling, RowFinder find_row,
                   const ptx::Value& first_column)
    : Epilogue(frame, stage, tiling, 0, std::move(find_row), first_column) {
  earlier_ = std::move(earlier);
}

Epilogue::Epilogue(Frame& frame, const Group& group, const Tiling& tiling, const ptx::Value& batch, RowFinder find_row,
                   const ptx::Value& first_column)
    : frame_(frame),
      group_(group),
      tiling_(tiling),
      lanes_(lanes_for(group_, tiling.run)),
      writer_(frame, kLaneAxis, lanes_, accuracy_of_stage(frame, group)),
      batch_(ptx::convert(batch, frame.index_type())),
      find_row_(std::move(find_row)),
      first_column_(ptx::convert(first_column, frame.index_type())) {
  const Index axes = vector_axes(group_, lanes_);
  const auto* routed = std::get_if<RoutedMatMul>(&frame.context().anchor().primitive);
  for (Store store : group_.stores) {
    if (routed)
      store.body = rewrite(store.body, [&](const Expr& part) { return part.op() == Op::Result ? routed->body : part; });
    stores_.push_back(at(store, axes));
  }
  for (const Reduction& reduction : group_.reductions) reductions_.push_back({reduction.op, reduction.body.at(axes)});
  // Column by column, so that what is loaded for a column, such as a bias, is soon done with.
  for (int column = 0; column < 2 * tiling.column_tiles; column += lanes_) {
    for (int row = 0; row < 2 * tiling.row_tiles; ++row) vectors_.push_back({row, column});
  }
}

Epilogue::Place Epilogue::locate(const Vector& vector) {
  const ptx::Value lane = ptx::convert(ptx::lane_index(), frame_.index_type());
  const int run = tiling_.run;
  const Row row = find_row_(vector.own_row);
  Row column{(first_column_ + lane % 4 * run) / lanes_ + further_column(vector.own_column, run) / lanes_, true};
  if (!is_whole(frame_, group_.extents[kColumnAxis], tiling_.block_columns)) {
    column = held_below(column.number, frame_.size(floor_div(group_.extents[kColumnAxis], lanes_)));
  }
  return {{{group_.patch ? row.place : batch_, row.number, column.number}}, row.exists & column.exists, column.exists};
}

ptx::Value Epilogue::sum_at(const ptx::Accumulators& sums, int own_row, int own_column) const {
  const ptx::Variable& sum = sums.at(own_row, own_column);
  return sums_.empty() ? sum.get() : sums_[&sum - sums.all().data()];
}

Epilogue::Place Epilogue::with_results(const Vector& vector, const ptx::Accumulators& sums) {
  Place place = locate(vector);
  for (const std::vector<ptx::Values>& rows : earlier_) {
    ptx::Values& results = place.site.results.emplace_back(rows.empty() ? ptx::Values{} : rows[vector.own_row]);
    if (std::ssize(results) >= std::max(vector.own_column + lanes_, 2))
      results = {results.begin() + vector.own_column, results.begin() + vector.own_column + lanes_};
  }
  for (int first = 0; first < 2 * sums.column_tiles(); first += 2 * tiling_.column_tiles) {
    ptx::Values& results = place.site.results.emplace_back();
    for (int lane = 0; lane < lanes_; ++lane)
      results.push_back(sum_at(sums, vector.own_row, first + vector.own_column + lane));
  }
  for (const ptx::Values& statistic : statistics_) place.site.results.push_back({statistic[vector.own_row]});
  return place;
}

RowTeams Epilogue::row_teams(int row_tiles, const Warps& warps) {
  return {
      .teams = warps.along_rows * 8, .width = 2 * row_tiles, .warps = warps.along_columns, .first_mask = 1, .lanes = 4};
}

void Epilogue::take_statistics(const ptx::Accumulators& sums, const Warps& warps) {
  const RowTeams teams = row_teams(tiling_.row_tiles, warps);
  const RowTeams::Member member{ptx::warp_index() / warps.along_columns * 8 + ptx::Accumulators::row_of(0),
                                ptx::warp_index() % warps.along_columns, ptx::Accumulators::first_column() == 0};
  sums_ = ptx::get_all(sums.all());
  while (statistics_.size() < reductions_.size()) {
    const size_t first = statistics_.size();
    const auto batch =
        std::span<const Reduction>(reductions_)
            .subspan(first, end_of_batch(reductions_, first, earlier_.size() + group_.anchors.size()) - first);
    std::vector<ptx::Values> partial;
    for (const Reduction& reduction : batch) {
      std::vector<ptx::Values> rows(teams.width);
      for (const Vector& vector : vectors_) {
        const Place place = with_results(vector, sums);
        const ptx::Value part = combine(reduction, writer_.evaluate(reduction.body, place.site, place.exists));
        rows[vector.own_row].push_back(ptx::select(place.has_column, part, identity_value(reduction)));
      }
      ptx::Values& totals = partial.emplace_back();
      for (const ptx::Values& row : rows) totals.push_back(combine(reduction, row));
    }
    for (ptx::Values& totals : teams.join(frame_, member, batch, std::move(partial)))
      statistics_.push_back(std::move(totals));
  }
}

// The four lanes that share a row take one cache line of it each.
void Epilogue::prefetch() {
  constexpr int kColumnsPerLine = 64;
  const ptx::Value last = frame_.size(floor_div(group_.extents[kColumnAxis], lanes_)) - 1;
  const ptx::Value own = ptx::min(ptx::lane_index() % 4 * kColumnsPerLine, tiling_.column_tiles * ptx::kMmaColumns - 1);
  const ptx::Value column =
      ptx::min((first_column_ + ptx::convert(own, frame_.index_type())) / lanes_, last).assume_natural();
  for (int row = 0; row < 2 * tiling_.row_tiles; ++row) {
    for (const Store& store : stores_)
      writer_.prefetch(store.body, {{batch_, find_row_(row).number, column}}, kRowAxis);
  }
}

void Epilogue::preload(std::span<const Vector> vectors, ExpressionWriter::Sources sources) {
  for (const Vector& vector : vectors) {
    for (const Reduction& reduction : reductions_) writer_.preload(reduction.body, locate(vector).site, sources);
    for (const Store& store : stores_) writer_.preload(store.body, locate(vector).site, sources);
  }
}

void Epilogue::preload(ExpressionWriter::Sources sources) {
  if (static_cast<int>(vectors_.size()) * lanes_ <= tiling_.elements_in_flight) preload(vectors_, sources);
}

void Epilogue::write(const ptx::Accumulators& sums) {
  write_columns(sums, [](int) {});
}

std::span<const Epilogue::Vector> Epilogue::batch_at(size_t first) const {
  const auto size = static_cast<size_t>(std::min(tiling_.elements_in_flight / lanes_, 16));
  first = std::min(first, vectors_.size());
  return std::span(vectors_).subspan(first, std::min(size, vectors_.size() - first));
}

void Epilogue::preload_first() { preload(batch_at(0), ExpressionWriter::Sources::All); }

void Epilogue::write_columns(const ptx::Accumulators& sums, const std::function<void(int)>& after_column) {
  const size_t batch_size = batch_at(0).size();
  preload_first();
  for (size_t first = 0; first < vectors_.size(); first += batch_size) {
    preload(batch_at(first + batch_size), ExpressionWriter::Sources::All);
    for (const Vector& vector : batch_at(first)) {
      const Place place = with_results(vector, sums);
      for (const Store& store : stores_) {
        if (!store.once_per_row) writer_.store(store, place.site, place.exists);
        if (store.once_per_row && vector.own_column == 0)
          writer_.store(store, place.site,
                        place.exists & (first_column_ == 0) & (ptx::Accumulators::first_column() == 0));
      }
      if (vector.own_row + 1 == 2 * tiling_.row_tiles) after_column(vector.own_column);
    }
  }
}

// Deviations are from the mean of the warp's own rows, so nothing cancels, wherever an outlier lies.
void Epilogue::write(const ptx::Accumulators& sums, const Slot& slot) {
  if (!group_.columns) return write(sums);
  sums_ = ptx::get_all(sums.all());
  const StepContext::ColumnPartials& partials = frame_.context().add_column_partials(slot.count);
  const ptx::Value number = ptx::convert(slot.number, frame_.index_type());
  const ptx::Value leads_column = ptx::Accumulators::row_of(0) == 0;
  const int rows = 2 * tiling_.row_tiles;
  ptx::Values ones;
  for (int row = 0; row < rows; ++row) ones.push_back(ptx::select(find_row_(row).exists, 1.0F, 0.0F));
  const ptx::Value count = total_of_column({ReduceOp::Sum, constant(DType::F32, 0)}, ones);
  ptx::store(frame_.writes(partials.counts).element(number, sizeof(float)), DType::F32, count,
             (ptx::lane_index() == 0) & (first_column_ == 0));
  // The division instruction is a call, around which the sums would spill.
  const ptx::Value share = ptx::divide(1.0F, ptx::max(count, 1.0F), ptx::Accuracy::Full);

  // A column is totalled as soon as it is stored, which frees its registers.
  write_columns(sums, [&](int column) {
    const Place first = locate({0, column});
    const ptx::Value start = number * frame_.size(group_.extents[kColumnAxis]) + first.site.axes[kColumnAxis] * lanes_;
    std::vector<ptx::Values> totals;
    for (const ColumnStatistic& statistic : group_.columns->statistics) {
      const Reduction reduction{statistic.op, statistic.element.at(vector_axes(group_, lanes_))};
      std::vector<ptx::Values> parts(lanes_);
      for (int row = 0; row < rows; ++row) {
        const Place place = with_results({row, column}, sums);
        ptx::Values elements = writer_.evaluate(reduction.body, place.site, place.exists);
        for (int lane = 0; lane < lanes_; ++lane) {
          const ptx::Value distance =
              statistic.center ? elements[lane] - totals[statistic.sum][lane] * share : ptx::Value();
          parts[lane].push_back(ptx::select(find_row_(row).exists,
                                            statistic.center ? distance * distance : elements[lane],
                                            identity_value(reduction)));
        }
      }
      ptx::Values& own = totals.emplace_back();
      for (const ptx::Values& lane : parts) own.push_back(total_of_column(reduction, lane));
      ptx::store_vector(frame_.writes(partials.statistics[totals.size() - 1]).element(start, sizeof(float)), DType::F32,
                        own, leads_column & first.has_column);
    }
  });
}

Epilogue::Results Epilogue::results(const ptx::Accumulators& sums) const {
  Results results = earlier_;
  for (int first = 0; first < 2 * sums.column_tiles(); first += 2 * tiling_.column_tiles) {
    std::vector<ptx::Values>& rows = results.emplace_back(2 * tiling_.row_tiles);
    for (int row = 0; row < std::ssize(rows); ++row) {
      for (int column = first; column < first + 2 * tiling_.column_tiles; ++column)
        rows[row].push_back(sum_at(sums, row, column));
    }
  }
  for (const ptx::Values& statistic : statistics_) {
    std::vector<ptx::Values>& rows = results.emplace_back();
    for (const ptx::Value& total : statistic) rows.push_back({total});
  }
  return results;
}

// Any order of the depth will do, so long as the weights have the same: four of a lane's columns make its part of a
// step.
std::vector<ptx::Values> Epilogue::as_left(const Expr& operand, const ptx::Accumulators& sums, DType type) {
  const Expr body = unrounded(operand, type).at(vector_axes(group_, lanes_));
  std::vector<ptx::Values> rows(2 * static_cast<size_t>(tiling_.row_tiles));
  for (const Vector& vector : vectors_) {
    const Place place = with_results(vector, sums);
    for (const ptx::Value& element : writer_.evaluate(body, place.site, place.exists))
      rows[vector.own_row].push_back(ptx::select(place.exists, element, 0.0F));
  }
  for (ptx::Values& row : rows) row = ptx::pack(row, type);
  std::vector<ptx::Values> steps(tiling_.column_tiles / 2);
  for (size_t step = 0; step < steps.size(); ++step) {
    for (size_t word = 0; word < 2 * rows.size(); ++word)
      steps[step].push_back(rows[word / 4 * 2 + word % 2][2 * step + word / 2 % 2]);
  }
  return steps;
}

EpilogueCost::EpilogueCost(const StepContext& context, const Group& group, const Expr& operand) {
  constexpr int kLongestRun = 8;
  constexpr double kInstructionsToTotal = 1.5;  // an element's share of a column's shuffles
  constexpr double kBytesPerLine = 64;          // that the four lanes of a row cover
  constexpr double kSharedAddresses = 0.5;      // among the vectors of a row
  const int lanes = lanes_ = lanes_for(group, kLongestRun);
  const Index axes = vector_axes(group, lanes);
  std::vector<Expr> values;
  std::vector<Store> stores;
  for (const Reduction& reduction : group.reductions) values.push_back(reduction.body.at(axes));
  if (operand) values.push_back(operand.at(axes));
  const size_t statistics = group.columns ? group.columns->statistics.size() : 0;
  for (size_t number = 0; number < statistics; ++number)
    values.push_back(group.columns->statistics[number].element.at(axes));
  for (const Store& store : group.stores) stores.push_back(at(store, axes));
  const ExpressionCost cost(context, vector_extents(group, lanes), {kRowAxis, kColumnAxis}, values, stores);
  Work vector = cost.of_warp(8, 4);
  vector.instructions += static_cast<double>(values.size()) * lanes - kSharedAddresses * cost.address_instructions();
  vector.instructions += kInstructionsToTotal * static_cast<double>(statistics) * lanes;
  vector.global_bytes = cost.own_bytes() * ptx::kWarpSize;
  vector.global_lines = vector.global_bytes / kBytesPerLine * kLongestRun / lanes;
  of_element_ = vector * (1.0 / (lanes * ptx::kWarpSize));
  for (const Store& store : stores) values.push_back(store.body);
  const auto varies_by_row = [](const Expr& load) { return load.uses_axis(kRowAxis); };
  for (const Expr& expr : values)
    row_loads_ = std::max<size_t>(row_loads_, std::ranges::count_if(loads_in(expr), varies_by_row));
}

int EpilogueCost::registers() const {
  constexpr int kFreeLoads = 2;
  return std::clamp(static_cast<int>(row_loads_) - kFreeLoads, 0, 2) * Epilogue::Tiling().elements_in_flight / 2;
}

bool EpilogueCost::has_room_for(int accumulators) const {
  constexpr size_t kManyLoads = 8;
  constexpr int kFewAccumulators = 32;
  return row_loads_ < kManyLoads || accumulators <= kFewAccumulators;
}

Work EpilogueCost::of_tile(int rows, int columns, int accumulators, int run) const {
  constexpr double kInstructionsPerAccess = 3;
  const int batches = accumulators / Epilogue::Tiling().elements_in_flight;
  // Shorter vectors take more accesses, each of which touches as many lines.
  const double accesses = std::max(lanes_ / run, 1);
  Work element = of_element_;
  element.instructions += (accesses - 1) * kInstructionsPerAccess * element.global_lines / 8;
  element.local_bytes *= accesses;
  element.global_lines *= accesses;
  return element * (static_cast<double>(rows) * columns) + Work{.trips = loads_rows() ? batches / 2.0 : 0};
}

}  // namespace kiln
