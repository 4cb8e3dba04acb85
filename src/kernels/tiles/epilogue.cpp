#include "kernels/tiles/epilogue.hpp"

#include <algorithm>
#include <numeric>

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

Epilogue::RowFinder consecutive_rows(KernelWriter& kernel, const Dim& rows, const Epilogue::Tiling& tiling,
                                     const ptx::Value& first_row) {
  return [&kernel, rows, tiling, first_row](int own_row) {
    const ptx::Value row = ptx::convert(first_row, kernel.index_type()) +
                           ptx::convert(ptx::lane_index() / 4, kernel.index_type()) +
                           (own_row / 2 * tiling.row_tile_pitch + own_row % 2 * 8);
    return is_whole(kernel, rows, tiling.block_rows) ? Epilogue::Row{row, true} : held_below(row, kernel.size(rows));
  };
}

}  // namespace

ptx::Value column_of_tile_row(const ptx::Value& row, int run) {
  if (run == 2) return row;
  const int span = 4 * run;
  return row / span * span + row % 8 / 2 * run + row % span / 8 * 2 + row % 2;
}

int longest_run(int warp_columns) { return std::gcd(warp_columns, 32) / 4; }

Epilogue::Epilogue(KernelWriter& kernel, const Group& group, const Tiling& tiling, const ptx::Value& batch,
                   const ptx::Value& first_row, const ptx::Value& first_column)
    : Epilogue(kernel, group, tiling, batch, consecutive_rows(kernel, group.extents[kRowAxis], tiling, first_row),
               first_column) {}

Epilogue::Epilogue(KernelWriter& kernel, const Group& group, const Tiling& tiling, const ptx::Value& batch,
                   RowFinder find_row, const ptx::Value& first_column)
    : kernel_(kernel),
      group_(group),
      tiling_(tiling),
      lanes_(static_cast<int>(std::gcd<int64_t>(tiling.run, group.extents[kColumnAxis].divisor()))),
      writer_(kernel, kLaneAxis, lanes_, accuracy_for(kernel.context().graph(), group.stores)),
      batch_(ptx::convert(batch, kernel.index_type())),
      find_row_(std::move(find_row)),
      first_column_(ptx::convert(first_column, kernel.index_type())) {
  Index axes =
      axes_of(Shape{group.extents[kBatchAxis], group.extents[kRowAxis], floor_div(group.extents[kColumnAxis], lanes_)});
  axes[kColumnAxis] = axes[kColumnAxis] * lanes_ + Dim::axis(kLaneAxis, lanes_);
  for (const Store& store : group.stores) stores_.push_back(at(store, axes));
  // Column by column, so that what is loaded for a column, such as a bias, is soon done with.
  for (int column = 0; column < 2 * tiling.column_tiles; column += lanes_) {
    for (int row = 0; row < 2 * tiling.row_tiles; ++row) vectors_.push_back({row, column});
  }
}

Epilogue::Place Epilogue::locate(const Vector& vector) {
  const ptx::Value lane = ptx::convert(ptx::lane_index(), kernel_.index_type());
  const int run = tiling_.run;
  const Row row = find_row_(vector.own_row);
  Row column{(first_column_ + lane % 4 * run) / lanes_ +
                 (vector.own_column / run * 4 * run + vector.own_column % run) / lanes_,
             true};
  if (!is_whole(kernel_, group_.extents[kColumnAxis], tiling_.block_columns)) {
    column = held_below(column.number, kernel_.size(floor_div(group_.extents[kColumnAxis], lanes_)));
  }
  return {{{batch_, row.number, column.number}}, row.exists & column.exists};
}

// The four lanes that share a row take one cache line of it each.
void Epilogue::prefetch() {
  constexpr int kColumnsPerLine = 64;
  const ptx::Value last = kernel_.size(floor_div(group_.extents[kColumnAxis], lanes_)) - 1;
  const ptx::Value own = ptx::min(ptx::lane_index() % 4 * kColumnsPerLine, tiling_.column_tiles * ptx::kMmaColumns - 1);
  const ptx::Value column =
      ptx::min((first_column_ + ptx::convert(own, kernel_.index_type())) / lanes_, last).assume_natural();
  for (int row = 0; row < 2 * tiling_.row_tiles; ++row) {
    for (const Store& store : stores_)
      writer_.prefetch(store.body, {{batch_, find_row_(row).number, column}}, kRowAxis);
  }
}

void Epilogue::preload(std::span<const Vector> vectors, ExpressionWriter::Sources sources) {
  for (const Vector& vector : vectors) {
    for (const Store& store : stores_) writer_.preload(store.body, locate(vector).site, sources);
  }
}

void Epilogue::preload(ExpressionWriter::Sources sources) {
  if (static_cast<int>(vectors_.size()) * lanes_ <= tiling_.elements_in_flight) preload(vectors_, sources);
}

void Epilogue::write(const ptx::Accumulators& sums) {
  const auto batch_size = static_cast<size_t>(std::min(tiling_.elements_in_flight / lanes_, 16));
  const auto batch_at = [&](size_t first) {
    first = std::min(first, vectors_.size());
    return std::span<const Vector>(vectors_).subspan(first, std::min(batch_size, vectors_.size() - first));
  };
  preload(batch_at(0), ExpressionWriter::Sources::All);
  for (size_t first = 0; first < vectors_.size(); first += batch_size) {
    preload(batch_at(first + batch_size), ExpressionWriter::Sources::All);
    for (const Vector& vector : batch_at(first)) {
      Place place = locate(vector);
      ptx::Values& results = place.site.results.emplace_back();
      for (int lane = 0; lane < lanes_; ++lane)
        results.push_back(sums.at(vector.own_row, vector.own_column + lane).get());
      for (const Store& store : stores_) writer_.store(store, place.site, place.exists);
    }
  }
}

}  // namespace kiln
