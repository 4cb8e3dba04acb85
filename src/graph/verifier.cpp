#include <algorithm>

#include "base/error.hpp"
#include "graph/graph.hpp"

namespace kiln {
namespace {

class Verifier {
 public:
  explicit Verifier(const Graph& graph) : graph_(graph) {}

  void run() {
    for (const Node& node : graph_.nodes) {
      verify_node(node);
      ++position_;
    }
    for (const ValueId output : graph_.outputs) expect(is_available(output), "a graph output is never computed");
  }

 private:
  void expect(bool condition, const char* rule) const {
    if (condition) return;
    const bool is_node = static_cast<size_t>(position_) < graph_.nodes.size();
    fail(ErrorKind::Internal, "invalid graph at node {} ({}): {}", position_,
         is_node ? graph_.nodes[position_].origin : "the end", rule);
  }

  bool is_available(ValueId id) const {
    if (id < 0 || static_cast<size_t>(id) >= graph_.values.size()) return false;
    return graph_[id].kind != ValueKind::Computed || (graph_[id].number >= 0 && graph_[id].number < position_);
  }

  void verify_node(const Node& node) const {
    for (const ValueId input : node.inputs) expect(is_available(input), "an input is not computed yet");
    for (const ValueId output : node.outputs) {
      const Value& value = graph_[output];
      expect(value.kind == ValueKind::Computed && value.number == position_, "an output names another producer");
      expect(value.strides.empty() || value.strides.size() == value.shape.size(), "strides and shape differ in rank");
      for (const Dim& size : value.shape) expect(size.axes() == 0, "a size depends on an axis");
    }
    const size_t axis_count = loop_extents(graph_, node).size();
    const bool may_use_result =
        std::holds_alternative<Attention>(node.primitive) || std::holds_alternative<RoutedMatMul>(node.primitive);
    for (const Expr& expr : expressions_of(node.primitive)) {
      expect(static_cast<bool>(expr), "an expression is missing");
      expect(axis_count >= kMaxAxes || expr.axes() >> axis_count == 0, "an expression uses an axis that it lacks");
      visit(expr, [&](const Expr& part) {
        expect(part.op() != Op::Result || may_use_result, "nothing supplies a result");
        if (part.op() == Op::Load) verify_load(part);
      });
    }
    if (std::holds_alternative<Map>(node.primitive) || std::holds_alternative<Reduce>(node.primitive)) {
      expect(expressions_of(node.primitive)[0].type() == compute_type(graph_[node.outputs[0]].type),
             "the body's type is not the output's");
    }
    if (const auto* conv = std::get_if<Conv>(&node.primitive)) verify_conv(node, *conv);
    verify_dense(node);
  }

  void verify_dense(const Node& node) const {
    const auto ranks = [&](const std::vector<ValueId>& values) {
      std::vector<int> result;
      for (const ValueId id : values) result.push_back(graph_[id].rank());
      return result;
    };
    const auto expect_ranks = [&](const std::vector<int>& inputs, const std::vector<int>& outputs) {
      expect(ranks(node.inputs) == inputs && ranks(node.outputs) == outputs, "the operands have the wrong ranks");
    };
    const Primitive& primitive = node.primitive;
    const int rank = node.inputs.empty() ? 0 : graph_[node.inputs[0]].rank();
    if (const auto* scan = std::get_if<Scan>(&primitive)) {
      expect_ranks({rank}, {rank});
      expect(scan->axis >= 0 && scan->axis < rank, "a scan's axis is out of range");
    }
    if (std::holds_alternative<Sort>(primitive)) expect_ranks({std::max(rank, 1)}, {rank, rank});
    if (std::holds_alternative<ScaledMatMul>(primitive)) expect_ranks({2, 2, 2, 2}, {3});
    if (cache_of(primitive)) expect_ranks({4, 4}, {3, 4, 4});
    if (carries_state(primitive) && !cache_of(primitive)) expect_ranks({rank}, {3, rank});
    if (std::holds_alternative<RoutedMatMul>(primitive)) {
      std::vector inputs(std::clamp<size_t>(node.inputs.size(), 2, 4), 3);
      inputs[0] = 2;
      expect_ranks(inputs, {3});
    }
    if (std::holds_alternative<Compact>(primitive)) expect_ranks({rank}, {1, 0});
    if (std::holds_alternative<Suppress>(primitive)) expect_ranks({3, 2, 0, 0}, {2});
    if (std::holds_alternative<QuantizeRows>(primitive)) expect_ranks({rank}, {2, 1});
    if (std::holds_alternative<Recurrence>(primitive)) {
      expect_ranks(node.inputs.size() > 4 ? std::vector{5, 4, 4, 1, 3} : std::vector{5, 4, 4, 1}, {4, 4});
    }
    if (const auto* scatter = std::get_if<Scatter>(&primitive)) {
      expect(node.inputs.size() == 3 && graph_[node.inputs[1]].rank() <= graph_[node.inputs[2]].rank(),
             "a scatter's updates do not match its targets");
      expect(!scatter->op || size_of(graph_[node.inputs[0]].type) >= 4, "a scatter combines narrow elements");
    }
  }

  void verify_load(const Expr& load) const {
    expect(is_available(load.id()), "a loaded value is not computed yet");
    expect(load.storage_type() == graph_[load.id()].type, "a load has the wrong type");
    expect(load.operands().size() == graph_[load.id()].shape.size(), "a load has the wrong rank");
  }

  void verify_conv(const Node& node, const Conv& conv) const {
    expect(node.inputs.size() == 2 && node.outputs.size() == 1, "a convolution has two inputs and one output");
    const size_t spatial = conv.strides.size();
    expect(conv.dilations.size() == spatial && conv.pads.size() == spatial, "attributes differ in rank");
    for (const ValueId id : {node.inputs[0], node.inputs[1], node.outputs[0]}) {
      expect(graph_[id].shape.size() == spatial + 2, "an operand of a convolution has the wrong rank");
    }
    const DType input = graph_[node.inputs[0]].type;
    const DType weights = graph_[node.inputs[1]].type;
    expect(input == weights || (input == DType::F16 && bits_of(weights) == 8), "input and weights differ in type");
  }

  const Graph& graph_;
  int position_ = 0;
};

}  // namespace

void verify(const Graph& graph) { Verifier(graph).run(); }

}  // namespace kiln
