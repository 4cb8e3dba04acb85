#pragma once

#include <functional>
#include <vector>

#include "kernels/expressions/expression_cost.hpp"
#include "kernels/expressions/expression_writer.hpp"
#include "kernels/sinks/row_statistics.hpp"
#include "ptx/mma.hpp"

namespace kiln {

// A lane's accumulators are pairs of columns, 8 apart. When the right operand's rows are loaded in another order, they
// stand for `run` adjacent columns, and can be stored as one vector. This gives the column for a row of that operand's
// tile. It only moves bits, so it may be applied to the parts of a sum that have none in common.
ptx::Value column_of_tile_row(const ptx::Value& row, int run);
int further_column(int own_column, int run);  // beyond the lane's first
int longest_run(int warp_columns);
// No longer than the group's vectors, so that the lanes of a row fill sectors with each store.
int vector_run(int warp_columns, const Group& group);

// Computes and stores a Tiles group's outputs straight from a warp's accumulators. It must not outlive the scope in
// which it is first used.
class Epilogue {
 public:
  struct Tiling {
    int block_rows;  // to know whether a tile can cross the output's edge
    int block_columns;
    int row_tiles;     // of a warp
    int column_tiles;  // of each product
    int run;
    int row_tile_pitch = ptx::kMmaRows;
    int elements_in_flight = 32;  // whose operands are loaded before any of them is stored
  };

  // A row of the output, held to the last one if it lies beyond.
  struct Row {
    ptx::Value number;
    ptx::Value exists;
    ptx::Value place;  // in the group's patch, if it has one
  };
  using RowFinder = std::function<Row(int own_row)>;
  static RowFinder consecutive_rows(Frame& frame, const Tiling& tiling, const ptx::Value& first_row);

  // The row and the column are those of the warp's first accumulator.
  Epilogue(Frame& frame, const Tiling& tiling, const ptx::Value& batch, const ptx::Value& first_row,
           const ptx::Value& first_column);
  // For a warp whose rows are not consecutive.
  Epilogue(Frame& frame, const Tiling& tiling, const ptx::Value& batch, RowFinder find_row,
           const ptx::Value& first_column);

  // For a stage of a chain, whose Results follow `earlier`. Those go by number, own row and own column; a statistic has
  // one column, and sums that are gone have no rows.
  using Results = std::vector<std::vector<ptx::Values>>;
  Epilogue(Frame& frame, const Group& stage, Results earlier, const Tiling& tiling, RowFinder find_row,
           const ptx::Value& first_column);

  // Starts loading what the epilogue reads, if there are few enough accumulators to leave registers for it.
  void preload(ExpressionWriter::Sources sources);
  // The same for the elements that are written first, once the main loop has freed its registers.
  void preload_first();
  // Starts bringing what it reads into L2, which takes no registers.
  void prefetch();
  // Computes the group's reductions, for a block that has whole rows. All its warps take part, before they write.
  struct Warps {
    int along_rows;
    int along_columns;
  };
  void take_statistics(const ptx::Accumulators& sums, const Warps& warps);
  static RowTeams row_teams(int row_tiles, const Warps& warps);
  void write(const ptx::Accumulators& sums);
  // For a product that may have statistics of its columns. Each warp that has other rows has another slot.
  struct Slot {
    ptx::Value number;
    Dim count;
  };
  void write(const ptx::Accumulators& sums, const Slot& slot);

  // What the next stage takes: all Results so far, and an expression as its left operand, step by step.
  Results results(const ptx::Accumulators& sums) const;
  std::vector<ptx::Values> as_left(const Expr& operand, const ptx::Accumulators& sums, DType type);

 private:
  Epilogue(Frame& frame, const Group& group, const Tiling& tiling, const ptx::Value& batch, RowFinder find_row,
           const ptx::Value& first_column);

  struct Vector {
    int own_row;
    int own_column;
  };
  struct Place {
    ExpressionWriter::Site site;
    ptx::Value exists;
    ptx::Value has_column;
  };
  std::span<const Vector> batch_at(size_t first) const;
  void write_columns(const ptx::Accumulators& sums, const std::function<void(int)>& after_column);
  Place locate(const Vector& vector);
  ptx::Value sum_at(const ptx::Accumulators& sums, int own_row, int own_column) const;
  Place with_results(const Vector& vector, const ptx::Accumulators& sums);
  void preload(std::span<const Vector> vectors, ExpressionWriter::Sources sources);

  Frame& frame_;
  const Group& group_;
  Tiling tiling_;
  int lanes_;
  ExpressionWriter writer_;
  std::vector<Store> stores_;
  std::vector<Reduction> reductions_;
  Results earlier_;
  std::vector<ptx::Values> statistics_;  // of each reduction, by own row
  ptx::Values sums_;                     // read once, so that all passes share what they compute from them
  std::vector<Vector> vectors_;
  ptx::Value batch_;
  RowFinder find_row_;
  ptx::Value first_column_;
};

// What an Epilogue takes, apart from joining statistics.
class EpilogueCost {
 public:
  explicit EpilogueCost(const StepContext& context) : EpilogueCost(context, context.group(), {}) {}
  // Of a stage that also computes `operand`, unless that is null.
  EpilogueCost(const StepContext& context, const Group& group, const Expr& operand);

  bool loads_rows() const { return row_loads_ > 0; }
  int registers() const;  // beyond those that the main loop leaves free
  // An epilogue that gathers much for each element spills beside many sums, and then takes seconds to compile.
  bool has_room_for(int accumulators) const;

  // For a block's tile, of which each thread that writes holds so many sums.
  Work of_tile(int rows, int columns, int accumulators, int run = 8) const;

 private:
  Work of_element_;
  int lanes_;
  size_t row_loads_ = 0;  // the most of one expression
};

}  // namespace kiln
