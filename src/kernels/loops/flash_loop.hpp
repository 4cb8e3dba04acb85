#pragma once

#include <functional>

#include "kernels/expressions/expression_writer.hpp"
#include "kernels/frame/frame.hpp"
#include "kernels/loops/online_softmax.hpp"
#include "kernels/loops/summation.hpp"

namespace kiln {

// Of queries and keys, which may be codes where the values are not.
inline DType score_type(const Attention& attention) {
  return is_float(attention.query.type()) ? attention.operand_type : DType::I8;
}

struct KeyRange {
  ptx::Value first;  // I32
  ptx::Value end;
};

// The keys that the mask leaves to any of so many rows. It loads, so it comes after the wait for the previous kernel.
KeyRange unmasked_keys(Frame& frame, const ptx::Value& batch, const ptx::Value& first_row, int rows);
// The batch and the tile of queries of this block, in a grid of the two.
ptx::Values locate_queries(Frame& frame, const Shape& grid);

// The adjacent keys that a lane should have, so that it loads their bias or mask as a vector.
int longest_key_run(const Attention& attention);

// Flash attention for a warp's queries, a tile of keys at a time. Whoever brings the tiles supplies the two products.
class FlashLoop {
 public:
  struct Queries {
    ptx::Value batch;
    ptx::Value block_first;
    int block_count;
    ptx::Value warp_first;
    int row_tiles;
    int column_parts = 1;  // the warp computes only one of so many parts of the result
  };
  // It loads what the ranges of keys depend on, so it comes after the wait for the previous kernel.
  FlashLoop(Frame& frame, const Queries& queries, Sums sums = Sums::Wide);

  // The keys that any of the block's queries sees, as I32.
  const ptx::Value& first_key() const { return widest_.first; }
  const ptx::Value& end_key() const { return widest_.end; }

  struct Keys {
    ptx::Value first;  // of the warp; a multiple of `count`
    int count;
    int block_count;
    int run = 2;  // the order of the tiles' rows leaves a lane so many adjacent keys; see `column_of_tile_row`
  };
  struct Products {
    std::function<void(const ptx::Accumulators& scores)> score;
    std::function<void(const ptx::Accumulators& weights)> accumulate;  // into outputs()
  };
  void attend(const Keys& keys, const Products& products);
  // The middle of that, for a caller that overlaps the products of one tile with the softmax of the next.
  void make_scores(const ptx::Accumulators& products, const Keys& keys);

  // The products on mma.sync. `queries` gives the left operand of each step, which lies at `query_place`.
  Products on_mma(std::function<ptx::Values(int step)> queries, const ptx::TilePlace& query_place,
                  const ptx::TilePlace& keys, const ptx::TilePlace& values);
  // After the last tile. If promoted sums have left their range, `redo` must attend to all tiles again.
  void check_sums(const ptx::Body& redo);
  // Likewise for F32 operands that were narrowed. `redo` brings them as they are.
  struct Narrowing {
    ptx::Value has_spoilt_scores;  // in any thread
    ptx::Value value_peak;         // of the block, as scaled
    ptx::Value value_loss;         // likewise
    ptx::Value inverse_scale;
  };
  void check_sums(const Narrowing& narrowing, const ptx::Body& redo);

  OnlineSoftmax& softmax() { return softmax_; }
  const ptx::Accumulators& outputs() const { return outputs_; }
  void finish();

 private:
  ptx::Value index(const ptx::Value& value) const { return ptx::convert(value, frame_.index_type()); }
  ptx::Value own_row(int number) const;
  ptx::Value evaluate_for_row(const Expr& expr, const ptx::Value& row);
  ptx::Value bound_of(const Expr& bound, const ptx::Value& row);
  void score_column(ExpressionWriter& writer, const Expr& score, const ptx::Values& key_axes,
                    const ptx::Accumulators& products, int column, int lanes) const;
  void score_any_tile(const Expr& of_key, const ptx::Accumulators& products, const Keys& keys) const;
  void score_whole_tile(const Expr& of_key, const ptx::Accumulators& products, const Keys& keys) const;
  void apply_score(const Expr& score, const ptx::Accumulators& products, const Keys& keys) const;
  void score_clear_tile(const ptx::Accumulators& products) const;
  void hide_unseen(const ptx::Accumulators& scores, const Keys& keys);

  Frame& frame_;
  const Attention& attention_;
  Queries queries_;
  DType tile_type_;
  ExpressionWriter row_writer_;
  KeyRange widest_;
  KeyRange common_;  // to all of the block's queries
  struct Clear {
    KeyRange keys;
    Expr score;
    std::vector<ptx::Values> levels;  // its further results, for each of the thread's rows
  };
  std::optional<Clear> clear_;
  std::vector<KeyRange> ranges_;
  ptx::Accumulators outputs_;
  OnlineSoftmax softmax_;
  Summation summation_;  // of the outputs
};

// What the softmax of a tile of scores takes, beside the products.
class SoftmaxCost {
 public:
  explicit SoftmaxCost(const StepContext& context);

  // Of so many warps, each with its own tile.
  Work of_tiles(int warps, int row_tiles, int keys) const;

 private:
  Work per_score_;
};

}  // namespace kiln
