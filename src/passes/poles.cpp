#include "passes/poles.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "passes/editing.hpp"

namespace kiln {
namespace {

bool has_zero(const Tensor& floats) {
  for (int64_t offset = 0; offset < floats.byte_count(); offset += sizeof(float)) {
    float element = 0;
    std::memcpy(&element, floats.data.get() + offset, sizeof element);
    if (element == 0) return true;
  }
  return false;
}

bool is_infinite(const Expr& expr) {
  return expr.op() == Op::Constant && is_float(expr.type()) && std::isinf(expr.scalar().real);
}

// Whether it can make zero of operands that are not.
bool may_cancel(const Expr& expr) {
  if (expr.op() == Op::Sub) return expr.operand(0).has_loads() && expr.operand(1).has_loads();
  return (expr.op() == Op::Max && is_float(expr.type())) || is_comparison(expr.op());
}

class Search {
 public:
  explicit Search(const Graph& graph)
      : graph_(graph), is_constant_(find_constants(graph)), cares_(graph.values.size(), Care::None) {}

  std::vector<Care> run() {
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) search(*node);
    return std::move(cares_);
  }

 private:
  void search(const Node& node) {
    Care care = Care::None;
    for (const ValueId output : node.outputs) care = std::max(care, cares_[output]);
    if (care == Care::Stored && !std::holds_alternative<Map>(node.primitive)) care = Care::None;
    for (const Expr& expr : expressions_of(node.primitive)) {
      ask(expr, care);
      visit(expr, [&](const Expr& part) { note_pole(part); });
    }
    for (const ValueId input : node.inputs) ask(input, care);
  }

  void note_pole(const Expr& part) {
    if (!is_float(part.type())) return;
    switch (part.op()) {
      case Op::Log:
      case Op::Rsqrt: return ask(part.operand(0), Care::Computed);
      case Op::Div:
      case Op::Rem: return ask(part.operand(1), Care::Computed);
      case Op::Log1p:
      case Op::Atanh: return ask(part.operand(0), Care::Stored);
      case Op::Pow:
        if (part.operand(1).op() != Op::Constant || part.operand(1).scalar().real < 0)
          ask(part.operand(0), Care::Computed);
        return;
      case Op::Select:  // a mask that hides all of a softmax's row
        if (is_infinite(part.operand(1)) || is_infinite(part.operand(2))) ask(part.operand(0), Care::Computed);
        return;
      default: return;
    }
  }

  // Such as a bias or an epsilon. What has vanished beside one is not missed.
  bool is_nonzero_constant(const Expr& term) const {
    const Expr source = look_through_views(graph_, term);
    if (source.op() == Op::Constant) return !source.is_constant(0);
    if (source.op() != Op::Load || !is_constant_[source.id()]) return false;
    const Value& value = graph_[source.id()];
    return value.kind != ValueKind::Constant || (value.type == DType::F32 && !has_zero(value.tensor));
  }

  bool is_guarded(const Expr& expr) const {
    return std::ranges::any_of(expr.operands(), [&](const Expr& operand) {
      if (expr.op() == Op::Max) return operand.op() == Op::Constant && cast(operand, DType::F64).scalar().real > 0;
      return (expr.op() == Op::Add || expr.op() == Op::Sub) && is_nonzero_constant(operand);
    });
  }

  void ask(ValueId id, Care care) {
    if (!is_constant_[id]) cares_[id] = std::max(cares_[id], care);
  }

  void ask(const Expr& expr, Care care) {
    if (care == Care::None || !expr.has_loads()) return;
    if (expr.op() == Op::Load) return ask(expr.id(), care);
    const Op op = expr.op();
    if (care < Care::Throughout && (op == Op::Exp || op == Op::Sigmoid || op == Op::Cos || op == Op::Cosh)) return;
    if (care == Care::Stored && (op == Op::Tanh || op == Op::Erf || op == Op::Sin)) return;
    if (care == Care::Computed) care = is_guarded(expr) ? Care::Stored : may_cancel(expr) ? Care::Throughout : care;
    for (const Expr& operand : expr.operands()) ask(operand, care);
  }

  const Graph& graph_;
  std::vector<bool> is_constant_;
  std::vector<Care> cares_;
};

}  // namespace

std::vector<Care> find_care_against_poles(const Graph& graph) { return Search(graph).run(); }

}  // namespace kiln
