#include "passes/vanishing.hpp"

#include <algorithm>
#include <cstring>

#include "passes/editing.hpp"

namespace kiln {
namespace {

bool has_zero(const Tensor& floats) {
  for (size_t offset = 0; offset < floats.byte_count(); offset += sizeof(float)) {
    float element = 0;
    std::memcpy(&element, floats.data.get() + offset, sizeof element);
    if (element == 0) return true;
  }
  return false;
}

// The operand at whose zero the result has a pole, or -1.
int singular_operand(const Expr& part) {
  if (!is_float(part.type())) return -1;
  switch (part.op()) {
    case Op::Log:
    case Op::Rsqrt: return 0;
    case Op::Pow: return part.operand(1).op() == Op::Constant && part.operand(1).scalar().real >= 0 ? -1 : 0;
    case Op::Div:
    case Op::Rem: return 1;
    default: return -1;
  }
}

class Search {
 public:
  explicit Search(const Graph& graph)
      : graph_(graph), is_constant_(find_constants(graph)), is_found_(graph.values.size()) {}

  std::vector<bool> run() {
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) search(*node);
    return std::move(is_found_);
  }

 private:
  void search(const Node& node) {
    const bool is_needed = std::ranges::any_of(node.outputs, [&](ValueId id) -> bool { return is_found_[id]; });
    for (const Expr& expr : expressions_of(node.primitive)) {
      if (is_needed) keep(expr);
      visit(expr, [&](const Expr& part) {
        if (const int operand = singular_operand(part); operand >= 0) keep(part.operand(operand));
      });
    }
    if (!is_needed) return;
    for (const ValueId input : node.inputs) is_found_[input] = !is_constant_[input];
  }

  // Such as a bias or an epsilon. What has vanished beside one is not missed.
  bool is_nonzero_constant(const Expr& term) const {
    const Expr source = look_through_views(graph_, term);
    if (source.op() == Op::Constant) return !source.is_constant(0);
    if (source.op() != Op::Load || !is_constant_[source.id()]) return false;
    const Value& value = graph_[source.id()];
    return value.kind != ValueKind::Constant || (value.type == DType::F32 && !has_zero(value.tensor));
  }

  bool hides_vanished_operands(const Expr& expr) const {
    const auto is_nonzero = [&](const Expr& operand) { return is_nonzero_constant(operand); };
    const auto is_positive = [](const Expr& operand) {
      return operand.op() == Op::Constant && operand.scalar().real > 0;
    };
    switch (expr.op()) {
      case Op::Add:
      case Op::Sub: return std::ranges::any_of(expr.operands(), is_nonzero);
      case Op::Max: return std::ranges::any_of(expr.operands(), is_positive);
      case Op::Exp:
      case Op::Sigmoid:
      case Op::Cos:
      case Op::Cosh: return true;
      default: return false;
    }
  }

  void keep(const Expr& expr) {
    if (!is_float(expr.type()) || hides_vanished_operands(expr)) return;
    if (expr.op() == Op::Load) is_found_[expr.id()] = !is_constant_[expr.id()];
    for (const Expr& operand : expr.operands()) keep(operand);
  }

  const Graph& graph_;
  std::vector<bool> is_constant_;
  std::vector<bool> is_found_;
};

}  // namespace

std::vector<bool> find_values_that_must_not_vanish(const Graph& graph) { return Search(graph).run(); }

}  // namespace kiln
