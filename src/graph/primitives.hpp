#pragma once

#include <cstdint>
#include <vector>

#include <limits>
#include <optional>

#include "graph/expr.hpp"

// The primitives that passes fuse. In their expressions, axes 0 to rank - 1 run over the output and further axes
// follow.
namespace kiln {

// out[i...] = body
struct Map {
  Expr body;
};

enum class ReduceOp : uint8_t { Sum, Product, Max, Min };  // on Bool, Max is "any" and Min is "all"

Op combiner_of(ReduceOp op);
Expr identity_of(ReduceOp op, DType type);

// out[i...] = op over r... < extents of body, in any order
struct Reduce {
  ReduceOp op;
  Shape extents;
  Expr body;
};

// out[i...] = sum over k < depth of a * b, where k is the axis after the output's. An output axis that only `a` uses
// is a row, one that only `b` uses is a column, and the others are batch axes. Both are of `operand_type`'s precision,
// and integers add up in the output's type.
struct MatMul {
  Expr a;
  Expr b;
  Dim depth;
  DType operand_type;
  bool is_exact = false;     // fp32 operands keep all their bits, and fp16 ones get no promoted sums
  bool allows_int8 = false;  // the model lets blocks of `a` be rounded to 8 bits
};

// A product of fp32 operands with no more terms than this is exact. Such products compute coordinates and colours, and
// are bound by memory anyway.
inline constexpr int64_t kLongestExactDepth = 16;

// inputs: codes [rows, depth] and [columns, depth], then their scales [rows, depth / block] and [columns, depth /
// block]. out[0, row, column] = sum over the depth of both codes times both scales' magnitudes. A pass makes these.
struct ScaledMatMul {
  int block;
};

// inputs: [batch, channels, spatial...] and weights [filters, channels / groups, window...], of one type, or F16
// and 8-bit codes.
// out[n, f, o...] = sum over c and w... of weights[f, c, w...] * input[n, c', o * stride + w * dilation - pad...],
// where positions outside the input count as zero. The output's shape implies the padding at the far ends.
struct Conv {
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  Shape pads;  // before each spatial axis; may be negative
  int64_t groups = 1;
  bool is_exact = false;  // as in a MatMul
  // If not 0, the input's channels from this one on count as zero in the window's last column, even if they are NaN.
  int64_t last_column_channels = 0;
};

// The rows of an attention that give zeros rather than NaN.
enum class ZeroRows : uint8_t {
  None,
  Masked,  // every score is minus infinity
  AllNan,  // any whose softmax is NaN
};

// out[i..., c] = sum over the keys j that the query sees of softmax_j(score) * value, where `score` is an expression of
// Result 0, the sum over d < head_size of query * key. The axis after the output's is j, and the next is d.
struct Attention {
  // With a cache, the node adds the new tokens' keys and values to it at position `start`, and attends to all that it
  // then holds. `key` and `value` are those of the row's own token, and `keys` is the room for old and new together.
  // inputs: past keys and values [batch, key heads, past capacity, head size], of which `start` rows count
  // -> the result [batch * key heads, tokens * members, head size], and the present keys and values, which are like the
  // past ones. A present tensor may be in its past one's memory; otherwise its remaining rows are zeros.
  struct Cache {
    Expr start;       // I64, for each batch; if negative, the cache stays as it is and the result is void
    int64_t members;  // the query heads that share a key head
    Dim most_keys;    // a guess at how many a query sees, for sharing out the work
    // The operand type, or codes: I8, F8E4M3, or U4 in pairs in a U8 tensor. `key` and `value` then give codes, each of
    // which stands for its number, less kMiddleNibble if it is a U4.
    DType stored_type;
    // Otherwise the tokens have no keys and values of their own, and the present tensors have no rows.
    bool extends = true;
    // Where this is 1, the present has the past's capacity, and lacks the `evicted` oldest rows (I64, for each batch).
    // Where it is 0, the present's capacity is `keys`.
    Dim slides = 0;
    Expr evicted = Dim(0);
    // Their sums over d are Result 0 of `query` and of `key`, as a norm needs them.
    Expr query_term = constant(DType::F32, 0);
    Expr key_term = constant(DType::F32, 0);

    static constexpr int kMiddleNibble = 8;
  };

  Expr query;
  Expr key;
  Expr value;
  Expr score;
  Dim keys;
  Dim head_size;
  DType operand_type;
  ZeroRows zero_rows = ZeroRows::None;
  // A query sees the keys from `first_key` up to `end_key`. Both are I64, and do not fall from one row to the next.
  Expr first_key = Dim(0);
  Expr end_key = keys;
  // A score that only adds to the softmax's denominator.
  Expr sink = constant(DType::F32, -std::numeric_limits<double>::infinity());
  std::optional<Cache> cache;
  bool is_exact = false;  // as in a MatMul

  struct KeyBounds {
    static constexpr int kRows = 64;  // each aligned group of so many has the same bounds
    Expr first;                       // I64
    Expr end;
  };
  // Keys outside these are known to get a weight of zero, so a kernel may skip them.
  std::optional<KeyBounds> unmasked;
  // Within these the mask treats all of a query's keys alike, so a kernel need not read it.
  struct Clear {
    KeyBounds keys;
    Expr score;  // equals the node's there, and does not use the key's axis
  };
  std::optional<Clear> clear;
};

// Waits for its input, a small I64 tensor of constant shape, and gives its elements to consecutive symbols.
struct ReadBack {
  int first_symbol;
};

}  // namespace kiln
