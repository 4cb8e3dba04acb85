#include "kernels/loops/row_loop.hpp"

#include <algorithm>
#include <cmath>

#include "base/integer.hpp"
#include "graph/access.hpp"
#include "ptx/threads.hpp"

namespace kiln {

using ptx::Values;

namespace {

bool fits_in_registers(const Dim& length, const RowConfig& config) {
  constexpr int kMostHeldElements = 64;
  constexpr int kLargestWindow = 49;
  if (!length.is_constant()) return false;
  const int64_t turns = ceil_div(length.constant(), config.threads_per_row);
  return config.threads_per_row == 1 ? turns <= kLargestWindow : turns * std::max(config.lanes, 4) <= kMostHeldElements;
}

// A variance that follows the reductions from `first` to `end`, and that would otherwise read the row again.
std::optional<Deviation> deviation_after(std::span<const Reduction> reductions, size_t first, size_t end) {
  if (end == reductions.size()) return std::nullopt;
  std::optional<Deviation> deviation = deviation_in(reductions[end].op, reductions[end].body, uint64_t{1} << 1);
  if (!deviation || deviation->center.has_loads() || uses_result_from(deviation->element, first) ||
      (deviation->exists && uses_result_from(deviation->exists, first))) {
    return std::nullopt;
  }
  return deviation;
}

ExpressionCost cost_of_place(const StepContext& context, const RowTiling& tiling, std::span<const Reduction> reductions,
                             std::span<const Expr> values, std::span<const Store> stores) {
  const Index axes = tiling.axes(Dim::axis(1, tiling.length));
  std::vector<Expr> own_values;
  std::vector<Store> own_stores;
  for (const Reduction& reduction : reductions) own_values.push_back(reduction.body.at(axes));
  for (const Expr& value : values) own_values.push_back(value.at(axes));
  for (const Store& store : stores) {
    if (!store.once_per_row) own_stores.push_back(at(store, axes));
  }
  return {context, tiling.extents(), {0, 1}, own_values, own_stores};
}

}  // namespace

RowTiling::RowTiling(const Shape& extents, bool along_row, const RowConfig& config)
    : config(config),
      along_row(along_row),
      rows(floor_div(extents[0], along_row ? 1 : config.lanes)),
      length(floor_div(extents[1], along_row ? config.lanes : 1)),
      is_unrolled(fits_in_registers(length, config)) {}

Index RowTiling::axes(const Dim& place) const {
  const Dim lane = Dim::axis(kLaneAxis, config.lanes);
  const Dim row = Dim::axis(0, rows);
  return along_row ? Index{row, place * config.lanes + lane} : Index{row * config.lanes + lane, place};
}

RowTeams RowTiling::teams() const {
  const int lanes =
      along_row ? std::min(config.threads_per_row, ptx::kWarpSize) : std::max(ptx::kWarpSize / rows_per_block(), 1);
  return {.teams = rows_per_block(),
          .width = along_row ? 1 : config.lanes,
          .warps = config.threads_per_row / lanes,
          .first_mask = along_row ? 1 : rows_per_block(),
          .lanes = lanes};
}

RowLoop::RowLoop(Frame& frame, const RowTiling& tiling, std::span<const Reduction> reductions, ptx::Accuracy accuracy,
                 const ptx::Value& block)
    : frame_(frame),
      tiling_(tiling),
      reductions_(reductions),
      writer_(frame, RowTiling::kLaneAxis, tiling.config.lanes, accuracy) {
  const ptx::Value thread = ptx::thread_index();
  const int rows_per_block = tiling.rows_per_block();
  local_row_ = tiling.along_row ? thread / tiling.config.threads_per_row : thread % rows_per_block;
  slice_ = tiling.along_row ? thread % tiling.config.threads_per_row : thread / rows_per_block;
  const ptx::Value row = index(block) * rows_per_block + index(local_row_);
  const bool is_whole = frame.context().specialized() && tiling.rows.is_multiple_of(rows_per_block);
  row_exists_ = is_whole ? ptx::Value(true) : row < frame.size(tiling.rows);
  row_ = is_whole ? row : ptx::min(row, frame.size(tiling.rows) - 1).assume_natural();
}

RowLoop::Place RowLoop::place_at(const ptx::Value& place, bool may_overrun) {
  const ptx::Value length = frame_.size(tiling_.length);
  const ptx::Value inside = may_overrun ? ptx::min(place, length - 1).assume_natural() : place;
  return {tiling_.axes(Dim::axis(1, tiling_.length)),
          {{row_, inside}, results_},
          place,
          may_overrun ? place < length : ptx::Value(true)};
}

std::vector<RowLoop::Place> RowLoop::all_places() {
  std::vector<Place> places;
  const int64_t length = tiling_.length.constant();
  const int threads = tiling_.config.threads_per_row;
  for (int64_t first = 0; first < length; first += threads) {
    if (threads == 1) {
      places.push_back({tiling_.axes(first), row_site(), first, true});
    } else {
      places.push_back(place_at(index(slice_) + first, first + threads > length));
    }
  }
  return places;
}

// Unrolled, every pass shares one writer, and so its loads.
void RowLoop::for_each_place(const Visitor& visitor) {
  if (tiling_.is_unrolled) return visitor(writer_, all_places());
  const int threads = tiling_.config.threads_per_row;
  ptx::for_range(index(slice_), frame_.size(tiling_.length), RowTiling::kLoadsInFlight * threads,
                 [&](const ptx::Value& first) {
                   ExpressionWriter writer = writer_;
                   std::vector<Place> places;
                   for (int turn = 0; turn < RowTiling::kLoadsInFlight; ++turn)
                     places.push_back(place_at(first + turn * threads, turn > 0));
                   visitor(writer, places);
                 });
}

void RowLoop::preload(std::span<const Expr> of_places, ExpressionWriter::Sources sources, int most_elements) {
  for (const Reduction& reduction : reductions_) {
    for (const Expr& load : unconditional_loads(reduction.body)) {
      if (!load.uses_axis(1) && tiling_.length.range().min > 0)
        writer_.preload(load.at(tiling_.axes(0)), {{row_}}, sources);
    }
  }
  if (!tiling_.is_unrolled) return;
  const std::vector<Place> places = all_places();
  if (std::ssize(places) * tiling_.config.lanes > most_elements) return;
  for (const Place& place : places) {
    for (const Reduction& reduction : reductions_) writer_.preload(reduction.body.at(place.axes), place.site, sources);
    for (const Expr& expr : of_places) writer_.preload(expr.at(place.axes), place.site, sources);
  }
}

void RowLoop::reduce() {
  while (results_.size() < reductions_.size()) reduce_batch();
}

void RowLoop::reduce_batch() {
  const size_t first = results_.size();
  const size_t end = end_of_batch(reductions_, first);
  const std::span<const Reduction> batch = reductions_.subspan(first, end - first);
  const auto width = static_cast<size_t>(tiling_.teams().width);
  std::vector<std::vector<ptx::Variable>> totals(batch.size());
  for (size_t number = 0; number < batch.size(); ++number) {
    for (size_t row = 0; row < width; ++row) totals[number].emplace_back(identity_value(batch[number]));
  }
  const std::optional<Deviation> deviation =
      tiling_.is_unrolled ? std::nullopt : deviation_after(reductions_, first, end);
  const std::vector<RunningMoments> moments(deviation ? width : 0);

  for_each_place([&](ExpressionWriter& writer, const std::vector<Place>& places) {
    if (deviation) gather(*deviation, writer, places, moments);
    // Each line of a strip trails the one before, so that all use an element at once, and its register is free again.
    const Strip& strip = tiling_.config.strip;
    for (int turn = 0; turn < std::ssize(places) + (strip.lines - 1) * strip.lag; ++turn) {
      for (size_t number = 0; number < batch.size(); ++number) {
        const int own = turn - static_cast<int>(number) % strip.lines * strip.lag;
        if (own < 0 || own >= std::ssize(places)) continue;
        const Place& place = places[own];
        const Reduction& reduction = batch[number];
        Values parts = writer.evaluate(reduction.body.at(place.axes), place.site);
        if (tiling_.along_row) parts = {combine(reduction, parts)};
        for (size_t row = 0; row < width; ++row) {
          const ptx::Variable& total = totals[number][row];
          total.set(combine(reduction,
                            Values{total.get(), ptx::select(place.exists, parts[row], identity_value(reduction))}));
        }
      }
    }
  });

  std::vector<Values> partial;
  for (const std::vector<ptx::Variable>& total : totals) partial.push_back(ptx::get_all(total));
  add_results(batch, std::move(partial));
  if (!deviation) return;

  const Values centers = writer_.evaluate(deviation->center.at(tiling_.axes(0)), row_site());
  Values squares;
  for (size_t row = 0; row < width; ++row) squares.push_back(moments[row].squares_around(centers[row]));
  add_results(reductions_.subspan(end, 1), {squares});
}

void RowLoop::add_results(std::span<const Reduction> batch, std::vector<Values> partial) {
  const RowTeams teams = tiling_.teams();
  const RowTeams::Member member{local_row_, slice_ / teams.lanes, slice_ % teams.lanes == 0};
  for (Values& totals : teams.join(frame_, member, batch, std::move(partial))) results_.push_back(std::move(totals));
}

void RowLoop::gather(const Deviation& deviation, ExpressionWriter& writer, const std::vector<Place>& places,
                     std::span<const RunningMoments> moments) const {
  const Expr exists = deviation.exists ? deviation.exists : constant(DType::Bool, 1);
  const Expr element = branch(exists, deviation.element, constant(DType::F32, 0));
  std::vector<Values> elements(moments.size());
  std::vector<Values> masks(moments.size());
  for (const Place& place : places) {
    const Values values = writer.evaluate(element.at(place.axes), place.site);
    const Values exist = writer.evaluate(exists.at(place.axes), place.site);
    for (size_t lane = 0; lane < values.size(); ++lane) {
      elements[lane % moments.size()].push_back(values[lane]);
      masks[lane % moments.size()].push_back(place.exists & exist[lane]);
    }
  }
  for (size_t row = 0; row < moments.size(); ++row) moments[row].add(elements[row], masks[row]);
}

RowCost::RowCost(const StepContext& context, const RowTiling& tiling, std::span<const Reduction> reductions,
                 std::span<const Expr> values, std::span<const Store> stores)
    : context_(context),
      reductions_(reductions),
      has_sink_(!values.empty() || !std::ranges::all_of(stores, &Store::once_per_row)),
      all_(cost_of_place(context, tiling, reductions, values, stores)) {}

int RowCost::passes(const RowTiling& tiling) const {
  if (tiling.is_unrolled) return 1;
  int passes = has_sink_ ? 1 : 0;
  for (size_t first = 0; first < reductions_.size(); ++passes) {
    const size_t end = end_of_batch(reductions_, first);
    first = end + (deviation_after(reductions_, first, end) ? 1 : 0);
  }
  return passes;
}

Work RowCost::of(const RowTiling& tiling) const {
  constexpr double kSetUpInstructions = 30;
  constexpr double kLoopInstructions = 10;  // for a place in a pass: its bounds, address and load
  constexpr double kLoadsOfUnrolledTrip = 16;
  const RowConfig& config = tiling.config;
  const RowTeams teams = tiling.teams();
  const int warps = config.threads / ptx::kWarpSize;
  const double turns = std::ceil(context_.count(tiling.length) / config.threads_per_row);
  const double batches = std::ceil(turns / RowTiling::kLoadsInFlight);
  const double places = tiling.is_unrolled ? turns : batches * RowTiling::kLoadsInFlight;
  const int passes = this->passes(tiling);

  Work place = all_.of_warp(ptx::kWarpSize / teams.lanes, teams.lanes);
  place.instructions += static_cast<double>(reductions_.size()) * config.lanes;
  if (!tiling.is_unrolled) {
    place.instructions += passes * kLoopInstructions + (passes - 1) * config.lanes;
    place.local_bytes *= std::max(passes - (has_sink_ ? 1 : 0), 1);
  }
  Work work = place * (places * warps) + teams.work(reductions_, 0, warps);
  work.instructions += kSetUpInstructions * warps;
  if (tiling.is_unrolled) work.instructions -= all_.address_instructions() * (places - 1) * warps;
  work.trips = tiling.is_unrolled ? 1 + turns / kLoadsOfUnrolledTrip : batches * passes;
  return work;
}

}  // namespace kiln
