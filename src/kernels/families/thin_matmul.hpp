#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/limits.hpp"
#include "kernels/sinks/partial_sums.hpp"
#include "kernels/sources/routing.hpp"
#include "kernels/sources/staged_rows.hpp"
#include "kernels/sources/weight_reader.hpp"

// What the kernel of thin products and its tactics share.
namespace kiln::thin {

inline constexpr int kTileLines = ptx::kMmaRows;
inline constexpr int kTileRows = ptx::kMmaColumns;
inline constexpr int kMostRowTiles = 4;
inline constexpr int kMostLooseRows = 16;  // so few seldom share an expert, and get a block each

struct ThinShape {
  explicit ThinShape(const StepContext& context)
      : routed(std::get_if<RoutedMatMul>(&context.anchor().primitive)),
        products(products_in(context)),
        type(products[0].operand_type),
        rows(context.group().extents[kRowAxis]),
        experts(routed ? context.graph()[context.anchor().inputs[1]].shape[0].constant() : 1),
        parts(static_cast<int>(routed ? routed->parts : std::ssize(products))),
        lines(context.group().extents[kColumnAxis].constant() * parts),
        runs(kChunkBytes / weight_bits(context.graph(), products[0])),
        pieces(static_cast<int>(products[0].depth.constant() / (int64_t{runs} * WeightReader::kRun))),
        steps(static_cast<int>(ceil_div(pieces, kPiecesPerStep))),
        is_grouped(routed ? clamp(rows - kMostLooseRows, 0, 1) : 0) {}

  int product_lines() const { return static_cast<int>(lines / std::ssize(products)); }

  const RoutedMatMul* routed;
  std::vector<MatMul> products;  // two take turns in the lines
  DType type;
  Dim rows;
  int64_t experts;
  int parts;      // the adjacent lines of one column
  int64_t lines;  // of an expert
  int runs;       // of a piece, which is 16 bytes of weights
  int pieces;     // of a line
  int steps;
  Dim is_grouped;
};

struct ThinTiling : ThinConfig {
  int rows() const { return row_tiles * kTileRows; }
  int owners() const { return warps / slices; }
  int lines() const { return owners() * line_tiles * kTileLines; }
  int rounds(const ThinShape& shape) const { return static_cast<int>(ceil_div(shape.steps, splits * slices * ahead)); }
  // With fewer rows, the weights' bytes take longer than their products.
  Sums sums_of(int own_row_tiles) const { return own_row_tiles >= kMostRowTiles ? sums : Sums::Wide; }
  int accumulators() const { return 4 * line_tiles * row_tiles; }
  StagedRows::Layout staging(const ThinShape& shape) const { return {rows(), slices, shape.runs, stages}; }
  int shared_bytes(const ThinShape& shape) const {
    return std::max(staging(shape).bytes(), bytes_to_sum_across_warps(accumulators(), owners(), slices));
  }
  int64_t line_blocks(const ThinShape& shape) const { return ceil_div(shape.lines, lines()); }
  Dim teams(const ThinShape& shape) const {
    if (!shape.routed) return ceil_div(shape.rows, rows());
    return shape.is_grouped * Grouping::team_count(shape.rows, rows(), shape.experts) +
           (1 - shape.is_grouped) * shape.rows;
  }
};

// The launch happens where `condition` is 1.
void generate_kernel(const ThinShape& shape, const ThinTiling& tiling, const std::optional<Grouping>& grouping,
                     const Resources& resources, const Dim& condition, StepContext& context);

}  // namespace kiln::thin
