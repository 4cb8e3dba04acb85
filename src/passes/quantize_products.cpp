// An orthogonal rotation of both operands along the depth leaves a product as it is, and spreads each outlier over a
// block. One scale for each row and each column then suits 8 bits, with no calibration.
#include "graph/quantized_weights.hpp"
#include "kernels/limits.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

constexpr double kLargestCode = QuantizeRows::kLargestCode;
// Below these, rotating and quantising take about as long as they save.
constexpr int64_t kLeastDepth = 512;
constexpr int64_t kLeastColumns = 512;
constexpr int64_t kLeastRows = 128;
constexpr int64_t kLeastKeys = 1024;

Expr real(double value) { return constant(DType::F32, value); }

// The elements of one operand, by batch, line and depth.
using Lines = std::function<Expr(const Dim& batch, const Dim& line, const Dim& k)>;

struct Quantized {
  ValueId codes;
  ValueId peaks;  // what the largest code of each line stands for
};

Quantized quantize(Graph& graph, const Shape& shape, const Lines& element) {
  const Shape lines{shape[0], shape[1]};
  const ValueId peaks =
      graph.add_reduce(ReduceOp::Max, DType::F32, lines, {shape[2]},
                       [&](const Index& at, const Index& k) { return apply(Op::Abs, element(at[0], at[1], k[0])); });
  const ValueId codes = graph.add_map(DType::I8, shape, [&](const Index& at) {
    const Expr peak = apply(Op::Max, graph.load(peaks, Index{at[0], at[1]}), real(QuantizeRows::kLeastPeak));
    return cast(apply(Op::Round, element(at[0], at[1], at[2]) * (real(kLargestCode) / peak)), DType::I8);
  });
  graph.values[codes].strides = row_major_strides(shape);
  return {codes, peaks};
}

class ProductQuantizer {
 public:
  ProductQuantizer(Graph& graph, Node& node)
      : graph_(graph), node_(node), matmul_(std::get<MatMul>(node.primitive)), shape_(graph[node.outputs[0]].shape) {}

  bool is_large() const {
    const Dim& columns = shape_[kColumnAxis];
    return shape_[kBatchAxis] == 1 && shape_[kRowAxis].range().max >= kLeastRows && columns.is_constant() &&
           columns.constant() >= kLeastColumns && matmul_.depth.is_constant() &&
           matmul_.depth.constant() >= kLeastDepth && matmul_.depth.constant() <= QuantizeRows::kMostDepth &&
           matmul_.depth.is_multiple_of(kShortBlock);
  }

  void run() {
    // A longer block spreads further. The rotation shrinks the product by its length.
    block_ = matmul_.depth.is_multiple_of(kLongBlock) ? kLongBlock : kShortBlock;
    const Quantized left = rotate_and_quantize(matmul_.a, shape_[kRowAxis]);
    const Quantized right = rotate_and_quantize(matmul_.b, shape_[kColumnAxis]);
    const ValueId factors = graph_.add_map(DType::F32, {shape_[kColumnAxis]}, [&](const Index& at) {
      return graph_.load(right.peaks, at) * real(static_cast<double>(block_) / kLargestCode / kLargestCode);
    });
    const ValueId sums = graph_.add_matmul(
        DType::I32, shape_, matmul_.depth, DType::I8,
        [&](const Index& at, const Dim& k) { return graph_.load(left.codes, Index{at[kRowAxis], k}); },
        [&](const Index& at, const Dim& k) { return graph_.load(right.codes, Index{at[kColumnAxis], k}); });
    redefine(graph_, node_, [&](const Index& at) {
      return cast(graph_.load(sums, at), DType::F32) * graph_.load(factors, Index{at[kColumnAxis]}) *
             graph_.load(left.peaks, Index{at[kRowAxis]});
    });
  }

 private:
  static constexpr int kShortBlock = 64;
  static constexpr int kLongBlock = 256;

  Quantized rotate_and_quantize(const Expr& operand, const Dim& lines) {
    const Shape shape{lines, matmul_.depth};
    const auto element = [&](const Index& at) { return operand.at(Index{0, at[0], at[0], at[1]}); };
    const Index axes = axes_of(shape);
    const Value& source = graph_[operand.id()];
    const bool is_whole = source.type == matmul_.operand_type && source.strides.empty() &&
                          product(source.shape) == product(shape) &&
                          flatten(*position_of(element(axes)), source.shape) == flatten(axes, shape);
    const ValueId rows = is_whole ? operand.id() : graph_.add_map(matmul_.operand_type, shape, element);
    const auto made = graph_.add_node(QuantizeRows{block_}, {rows}, {{DType::I8, shape}, {DType::F32, {lines}}});
    return {made[0], made[1]};
  }

  Graph& graph_;
  Node& node_;
  MatMul matmul_;
  Shape shape_;
  int block_ = 0;
};

bool is_scaled_product(const Expr& score) {
  if (score.op() != Op::Mul && score.op() != Op::Div) return score.op() == Op::Result;
  const int variable = score.op() == Op::Mul && score.operand(0).op() == Op::Constant ? 1 : 0;
  return score.operand(1 - variable).op() == Op::Constant && is_scaled_product(score.operand(variable));
}

// What all keys have in common shifts a query's scores alike, which softmax ignores, so it is not quantised.
void quantize_scores(Graph& graph, Attention& attention, const Shape& shape) {
  constexpr int64_t kStepBytes = 32;
  if (attention.cache || attention.is_exact || is_wide_attention(attention, shape[kColumnAxis]) ||
      bits_of(attention.operand_type) != 16 || !is_scaled_product(attention.score) ||
      !attention.head_size.is_multiple_of(kStepBytes) || attention.keys.range().max < kLeastKeys ||
      shape[kRowAxis].range().max < kLeastRows) {
    return;
  }
  const Dim& batch = shape[kBatchAxis];
  const auto lines_of = [](const Expr& operand) {
    return [operand](const Dim& b, const Dim& line, const Dim& d) { return operand.at(Index{b, line, 0, line, d}); };
  };
  const Lines key = lines_of(attention.key);
  const ValueId totals = graph.add_reduce(ReduceOp::Sum, DType::F32, {batch, attention.head_size}, {attention.keys},
                                          [&](const Index& at, const Index& j) { return key(at[0], j[0], at[1]); });
  const Expr share = real(1) / cast(attention.keys, DType::F32);
  const Quantized queries = quantize(graph, {batch, shape[kRowAxis], attention.head_size}, lines_of(attention.query));
  const Quantized keys = quantize(
      graph, {batch, attention.keys, attention.head_size},
      [&](const Dim& b, const Dim& j, const Dim& d) { return key(b, j, d) - graph.load(totals, Index{b, d}) * share; });

  const Index at = axes_of(concatenate(shape, Shape{attention.keys, attention.head_size}));
  const Expr scale = rewrite(attention.score, [](const Expr& part) {
    return part.op() == Op::Result ? real(1 / kLargestCode / kLargestCode) : part;
  });
  attention.query = graph.load(queries.codes, Index{at[kBatchAxis], at[kRowAxis], at[kHeadAxis]});
  attention.key = graph.load(keys.codes, Index{at[kBatchAxis], at[kKeyAxis], at[kHeadAxis]});
  attention.score = result(0, DType::F32) * (graph.load(queries.peaks, Index{at[kBatchAxis], at[kRowAxis]}) * scale) *
                    graph.load(keys.peaks, Index{at[kBatchAxis], at[kKeyAxis]});
}

}  // namespace

void quantize_products(Graph& graph, const Target& target) {
  if (!target.tensor_cores) return;
  const std::vector<bool> is_constant = find_constants(graph);
  edit_nodes(graph, [&](Node& node) {
    // Warpgroups multiply 16 bits faster than single warps multiply 8.
    if (auto* attention = std::get_if<Attention>(&node.primitive); attention && !target.warpgroup_mma)
      return quantize_scores(graph, *attention, Shape(graph[node.outputs[0]].shape));
    const auto* matmul = std::get_if<MatMul>(&node.primitive);
    if (!matmul || matmul->is_exact || !is_float(matmul->operand_type) || is_small_float(matmul->operand_type) ||
        !is_view(matmul->a) || !is_view(matmul->b) || is_constant[matmul->a.id()] || !is_constant[matmul->b.id()] ||
        QuantizedWeights::find(graph, matmul->b)) {
      return;
    }
    ProductQuantizer quantizer(graph, node);
    if (quantizer.is_large()) quantizer.run();
  });
  merge_duplicates(graph);
}

}  // namespace kiln
