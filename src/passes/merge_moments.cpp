#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

// Shorter rows stay in registers, where a second pass is free.
constexpr int64_t kShortestRow = 16384;

// sum((x - mean)^2) == sum((x - c)^2) - n * (mean - c)^2. With c an element of the row the subtraction cancels little,
// however far the mean is from zero.
void shift_by_first_element(Graph& graph, Node& node, const TypicalSizes& typical) {
  const Reduce squares = std::get<Reduce>(node.primitive);
  const Dim count = product(squares.extents);
  if (squares.op != ReduceOp::Sum || squares.body.op() != Op::Mul ||
      squares.body.operand(0) != squares.body.operand(1) || count.range().min < 1 || typical(count) < kShortestRow) {
    return;
  }
  const Expr& deviation = squares.body.operand(0);
  if (deviation.op() != Op::Sub || deviation.operand(1).op() != Op::Div) return;
  const Expr& x = deviation.operand(0);
  const Expr& mean = deviation.operand(1);
  // What does cancel is far below the rounding of 16-bit data, but not always below that of fp32.
  if (!is_view(x) || x.type() != DType::F32 || x.storage_type() == DType::F32 ||
      mean.operand(1) != cast(count, DType::F32))
    return;

  const Shape shape = graph[node.outputs[0]].shape;
  const Index row = axes_of(shape);
  const Expr& total = mean.operand(0);
  const Reduce* sum =
      is_view(total) && total.axes() >> shape.size() == 0 ? graph.producer_as<Reduce>(total.id()) : nullptr;
  if (!sum || sum->op != ReduceOp::Sum || sum->extents != squares.extents ||
      sum->body.at(concatenate(*position_of(total), axes_of(sum->extents, static_cast<int>(shape.size())))) != x) {
    return;
  }

  const Expr first = x.at(concatenate(row, Index(squares.extents.size())));
  const ValueId shifted =
      graph.add_node(Reduce{ReduceOp::Sum, squares.extents, (x - first) * (x - first)}, {}, {{DType::F32, shape}})[0];
  node.primitive = Map{apply(Op::Max, graph.load(shifted, row) - mean.operand(1) * (mean - first) * (mean - first),
                             constant(DType::F32, 0))};
}

}  // namespace

void merge_moments(Graph& graph, const TypicalSizes& typical) {
  edit_nodes(graph, [&](Node& node) {
    if (std::holds_alternative<Reduce>(node.primitive)) shift_by_first_element(graph, node, typical);
  });
}

}  // namespace kiln
