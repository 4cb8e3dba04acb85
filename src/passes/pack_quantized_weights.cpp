#include "graph/quantized_weights.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

// A type of whole bytes that holds every value of a parameter.
DType narrowest_type(const Expr& parameter) {
  if (is_view(parameter) && !is_low_precision(parameter.storage_type())) return parameter.storage_type();
  if (parameter.op() != Op::Branch) return parameter.type();
  const DType type = narrowest_type(parameter.operand(1));
  return parameter.operand(2).is_constant(0) || narrowest_type(parameter.operand(2)) == type ? type : parameter.type();
}

class QuantizedPacker {
 public:
  explicit QuantizedPacker(Graph& graph) : graph_(graph), is_constant_(find_constants(graph)) {}

  void pack(Node& node) {
    auto* matmul = std::get_if<MatMul>(&node.primitive);
    if (!matmul || !is_view(matmul->a) || !is_view(matmul->b) || is_constant_[matmul->a.id()] ||
        !is_constant_[matmul->b.id()] || bits_of(matmul->operand_type) < 16) {
      return;
    }
    const Shape shape = graph_[node.outputs[0]].shape;
    const std::optional<QuantizedWeights> found = QuantizedWeights::find(graph_, matmul->b);
    if (!found || shape[kBatchAxis] != 1 || !shape[kColumnAxis].is_constant() || !matmul->depth.is_constant()) return;
    columns_ = shape[kColumnAxis];
    depth_ = matmul->depth;
    padded_ = round_up(depth_, 8 * kChunkBytes / bits_of(found->codes.storage_type()));
    if (columns_ == 0 || block_of(found->scale) == 0 || block_of(found->zero) == 0) return;

    matmul->b = QuantizedWeights{codes(found->codes), parameter(found->zero), parameter(found->scale)}.value();
    if (padded_ != depth_) matmul->a = padded_rows(matmul->a, kRowAxis, shape[kRowAxis], matmul->operand_type);
    matmul->depth = padded_;
  }

 private:
  static Index in_product(const Dim& line, const Dim& k) { return {0, line, line, k}; }
  Index own_axes(int line_axis, const Dim& lines) const {
    return {Dim::axis(line_axis, lines), Dim::axis(kDepthAxis, padded_)};
  }

  // How many neighbours along the depth share a parameter, or 0 if they are too few.
  int64_t block_of(const Expr& parameter) const {
    if (!parameter.uses_axis(kDepthAxis)) return padded_.constant();
    for (int64_t block = 1024; block >= QuantizedWeights::kRun; block /= 2) {
      const Index axes = axes_of(Shape{columns_, ceil_div(depth_, block), block});
      if (!parameter.at(in_product(axes[0], axes[1] * block + axes[2])).uses_axis(2)) return block;
    }
    return 0;
  }

  ValueId add_dense(DType type, const Shape& shape, const Graph::MapBody& body) {
    const ValueId value = graph_.add_map(type, shape, body);
    graph_.values[value].strides = row_major_strides(shape);
    return value;
  }

  Expr padded_rows(const Expr& operand, int line_axis, const Dim& lines, DType type) {
    const ValueId copy = add_dense(type, {lines, padded_}, [&](const Index& at) {
      return branch(less(at[1], depth_), operand.at(in_product(at[0], at[1])), constant(type, 0));
    });
    return graph_.load(copy, own_axes(line_axis, lines));
  }

  bool is_stored(const Expr& expr) const { return is_view(expr) && graph_[expr.id()].kind == ValueKind::Constant; }

  // Codes that a file holds in the right order are used as they are, and shared with whatever else reads them.
  Expr codes(const Expr& given) {
    const bool stays = is_stored(given) || !graph_[given.id()].strides.empty();
    if (stays && padded_ == depth_ && has_aligned_rows(graph_, given, kDepthAxis)) return given;
    return padded_rows(given, kColumnAxis, columns_, given.storage_type());
  }

  Expr parameter(const Expr& given) {
    if (given.op() == Op::Constant) return given;
    const int64_t block = block_of(given);
    const Shape shape{given.uses_axis(kColumnAxis) ? columns_ : 1, ceil_div(depth_, block)};
    const auto body = [&](const Index& at) { return given.at(in_product(at[0], at[1] * block)); };
    const DType type = narrowest_type(given);
    const Dim number = floor_div(Dim::axis(kDepthAxis, padded_), block);
    const Index place{Dim::axis(kColumnAxis, shape[0]),
                      ceil_div(padded_, block) == shape[1] ? number : min(number, shape[1] - 1)};
    const bool is_in_order = is_stored(given) && given.storage_type() == type &&
                             offset_of(graph_, body(axes_of(shape))) == flatten(axes_of(shape), shape);
    return is_in_order ? body(place) : graph_.load(add_dense(type, shape, body), place);
  }

  Graph& graph_;
  std::vector<bool> is_constant_;
  Dim columns_;
  Dim depth_;
  Dim padded_;
};

}  // namespace

void pack_quantized_weights(Graph& graph) {
  QuantizedPacker packer(graph);
  edit_nodes(graph, [&](Node& node) { packer.pack(node); });
  remove_dead_code(graph);
}

}  // namespace kiln
