#include "graph/expr.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "base/error.hpp"
#include "graph/scalar.hpp"
#include "graph/type_mismatch.hpp"

namespace kiln {

struct Expr::Node {
  Op op;
  DType type;
  std::vector<Expr> operands;
  DType storage_type = DType::Undefined;
  int id = 0;
  Scalar scalar;
  Dim dim;
  std::shared_ptr<const std::string> code;

  uint64_t axes = 0;
  std::array<int, 6> loaded_ids{};
  size_t loaded_count = 0;  // one more than fit, if they are many
  int depth = 0;
  Fingerprint fingerprint;
};

namespace {

Fingerprint own_fingerprint_of(const Expr::Node& node) {
  const auto header = static_cast<uint64_t>(node.op) << 16 | static_cast<uint64_t>(node.type) << 8 |
                      static_cast<uint64_t>(node.storage_type);
  const Fingerprint own = Fingerprint{header, 3}.then(node.id);
  if (node.op == Op::Constant) {
    return own.then(is_float(node.type) ? std::bit_cast<uint64_t>(node.scalar.real)
                                        : static_cast<uint64_t>(node.scalar.integer));
  }
  if (node.op == Op::Index) return own.then(node.dim.fingerprint());
  return node.code ? own.then(Fingerprint::of(*node.code)) : own;
}

void note_load(Expr::Node& node, int id) {
  const size_t room = node.loaded_ids.size();
  if (node.loaded_count > room || std::ranges::count(std::span(node.loaded_ids).first(node.loaded_count), id) > 0)
    return;
  if (node.loaded_count < room) node.loaded_ids[node.loaded_count] = id;
  ++node.loaded_count;
}

Expr make(Expr::Node node) {
  node.fingerprint = own_fingerprint_of(node);
  node.axes = node.dim.axes();
  node.loaded_count = 0;
  for (const Expr& operand : node.operands) {
    node.axes |= operand.axes();
    const auto ids = operand.few_loaded_ids();
    if (!ids) node.loaded_count = node.loaded_ids.size() + 1;
    for (const int id : ids.value_or(std::span<const int>())) note_load(node, id);
    node.depth = std::max(node.depth, operand.depth() + 1);
    node.fingerprint = node.fingerprint.then(operand.fingerprint());
  }
  if (node.op == Op::Load) note_load(node, node.id);
  return Expr(std::make_shared<const Expr::Node>(std::move(node)));
}

void expect_type(const Expr& x, DType type) {
  if (x.type() != type) throw TypeMismatch(format("{} stands where {} is needed", x.type(), type));
}

Expr boolean(bool value) { return integer_constant(DType::Bool, value ? 1 : 0); }

// Values from the data may use all 64 bits, where the proofs about Dims assume that nothing wraps.
bool is_moderate(const Dim& dim) { return std::abs(static_cast<double>(dim.offset())) < 0x1p60; }

std::optional<Expr> apply_to_dims(Op op, const Dim& a, const Dim& b) {
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Min: return min(a, b);
    case Op::Max: return max(a, b);
    case Op::Div:
    case Op::Rem:
      if (!provably_le(0, a) || !provably_le(1, b) || b.axes() != 0) break;
      return op == Op::Div ? floor_div(a, b) : mod(a, b);
    case Op::Eq:
      if (a == b) return boolean(true);
      if (is_moderate(a) && is_moderate(b) && (provably_lt(a, b) || provably_lt(b, a))) return boolean(false);
      break;
    case Op::Lt:
      if (is_moderate(a) && provably_lt(a, b)) return boolean(true);
      if (provably_le(b, a)) return boolean(false);
      break;
    case Op::Le:
      if (provably_le(a, b)) return boolean(true);
      if (is_moderate(b) && provably_lt(b, a)) return boolean(false);
      break;
    default: break;
  }
  return std::nullopt;
}

// Only identities that hold for NaN and infinity too. Adding a float zero may change the sign of a zero.
std::optional<Expr> apply_identity(Op op, const Expr& a, const Expr& b) {
  const bool is_bool = a.type() == DType::Bool;
  switch (op) {
    case Op::Add:
      if (a.is_constant(0)) return b;
      [[fallthrough]];
    case Op::Sub:
      if (b.is_constant(0)) return a;
      break;
    case Op::Mul:
      if (a.is_constant(1)) return b;
      [[fallthrough]];
    case Op::Div:
    case Op::Pow:
      if (b.is_constant(1)) return a;
      break;
    case Op::And:
    case Op::Or:
      if (is_bool && a.op() == Op::Constant) return a.is_constant(op == Op::And ? 1 : 0) ? b : a;
      if (is_bool && b.op() == Op::Constant) return b.is_constant(op == Op::And ? 1 : 0) ? a : b;
      [[fallthrough]];
    case Op::Min:
    case Op::Max:
      if (a == b) return a;
      break;
    default: break;
  }
  return std::nullopt;
}

// A choice between two places of a tensor that wraps around, as in a roll, is one load at a remainder.
std::optional<Expr> as_wrapped_load(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  if (condition.op() != Op::Lt || !condition.operand(0).is_dim() || !condition.operand(1).is_dim() ||
      if_true.op() != Op::Load || if_false.op() != Op::Load || if_true.id() != if_false.id()) {
    return std::nullopt;
  }
  const std::optional<Index> before = position_of(if_true);
  std::optional<Index> after = position_of(if_false);
  for (size_t axis = 0; before && after && axis < before->size(); ++axis) {
    const Dim& place = (*before)[axis];
    const Dim period = place - (*after)[axis];
    if (period == 0) continue;
    (*after)[axis] = place;
    if (after != before || !period.is_constant() ||
        place - period != condition.operand(0).dim() - condition.operand(1).dim() || !provably_le(0, place) ||
        !provably_lt(place, period * 2) || place.range().max - place.range().min >= period.constant()) {
      break;
    }
    std::vector<Expr> position(before->begin(), before->end());
    position[axis] = mod(place, period);
    return load(if_true.id(), if_true.storage_type(), std::move(position));
  }
  return std::nullopt;
}

Expr choose(Op op, const Expr& condition, const Expr& if_true, const Expr& if_false) {
  expect_type(condition, DType::Bool);
  expect_type(if_false, if_true.type());
  if (condition.op() == Op::Constant) return condition.is_constant(0) ? if_false : if_true;
  if (if_true == if_false) return if_true;
  if (const std::optional<Expr> wrapped = as_wrapped_load(condition, if_true, if_false)) return *wrapped;
  return make({op, if_true.type(), {condition, if_true, if_false}});
}

// Whether a cast to `type` would leave every value of x as it is.
bool is_exact_in(const Expr& x, DType type) {
  if (x.type() != compute_type(type)) return false;
  return type == x.type() || (x.op() == Op::Cast && x.storage_type() == type);
}

class Printer {
 public:
  explicit Printer(const Expr& root) {
    visit(root, [&](const Expr& expr) {
      for (const Expr& operand : expr.operands()) ++uses_[operand.fingerprint()];
    });
  }

  // A shared subexpression is named where it first occurs.
  std::string print(const Expr& expr) {
    if (expr.operands().empty() || expr.op() == Op::Load || uses_[expr.fingerprint()] < 2) return spell(expr);
    const auto [entry, is_new] = names_.try_emplace(expr.fingerprint(), static_cast<int>(names_.size()));
    const int name = entry->second;
    return is_new ? format("t{}={}", name, spell(expr)) : format("t{}", name);
  }

 private:
  std::string spell(const Expr& expr) {
    const std::string operands = join(expr.operands(), ", ", [&](const Expr& operand) { return print(operand); });
    switch (expr.op()) {
      case Op::Constant: return spell(expr.scalar());
      case Op::Index: return expr.dim().to_string();
      case Op::Load: return format("v{}[{}]", expr.id(), operands);
      case Op::Result: return format("result{}", expr.id());
      case Op::Cast: return format("{}({})", expr.storage_type(), operands);
      case Op::Bitcast: return format("bitcast_{}({})", expr.type(), operands);
      case Op::Check: return format("check{}({})", expr.id(), operands);
      default: return format("{}({})", name_of(expr.op()), operands);
    }
  }

  static std::string spell(const Scalar& scalar) {
    if (scalar.type == DType::I64) return format("{}", scalar.integer);
    if (scalar.type == DType::F32) return format("{}f", static_cast<float>(scalar.real));
    return is_float(scalar.type) ? format("{}:f64", scalar.real) : format("{}:{}", scalar.integer, scalar.type);
  }

  std::unordered_map<Fingerprint, int, Fingerprint::Hasher> uses_;
  std::unordered_map<Fingerprint, int, Fingerprint::Hasher> names_;
};

using Visited = std::unordered_set<Fingerprint, Fingerprint::Hasher>;
using Rewritten = std::unordered_map<Fingerprint, Expr, Fingerprint::Hasher>;

void visit_once(const Expr& expr, const std::function<void(const Expr&)>& visitor, Visited& visited) {
  if (!visited.insert(expr.fingerprint()).second) return;
  for (const Expr& operand : expr.operands()) visit_once(operand, visitor, visited);
  visitor(expr);
}

Expr rewrite_once(const Expr& expr, const std::function<Expr(const Expr&)>& rule, Rewritten& done) {
  if (const auto known = done.find(expr.fingerprint()); known != done.end()) return known->second;
  std::vector<Expr> operands;
  bool changed = false;
  for (const Expr& operand : expr.operands()) {
    operands.push_back(rewrite_once(operand, rule, done));
    changed |= operands.back() != operand;
  }
  return done[expr.fingerprint()] = rule(changed ? expr.with_operands(std::move(operands)) : expr);
}

}  // namespace

Expr::Expr(const Dim& index)
    : Expr(index.is_constant() ? integer_constant(DType::I64, index.constant())
                               : make({.op = Op::Index, .type = DType::I64, .dim = index})) {}

Op Expr::op() const { return node_->op; }
DType Expr::type() const { return node_->type; }
std::span<const Expr> Expr::operands() const { return node_->operands; }
const Scalar& Expr::scalar() const { return node_->scalar; }
int Expr::id() const { return node_->id; }
DType Expr::storage_type() const { return node_->storage_type; }
const std::string& Expr::code() const { return *node_->code; }
bool Expr::is_dim() const { return op() == Op::Index || (op() == Op::Constant && type() == DType::I64); }
uint64_t Expr::axes() const { return node_->axes; }
bool Expr::has_loads() const { return node_->loaded_count > 0; }

std::optional<std::span<const int>> Expr::few_loaded_ids() const {
  if (node_->loaded_count > node_->loaded_ids.size()) return std::nullopt;
  return std::span(node_->loaded_ids).first(node_->loaded_count);
}

int Expr::depth() const { return node_->depth; }
Fingerprint Expr::fingerprint() const { return node_ ? node_->fingerprint : Fingerprint{}; }
Fingerprint Expr::own_fingerprint() const { return own_fingerprint_of(*node_); }
std::string Expr::to_string() const { return Printer(*this).print(*this); }

Dim Expr::dim() const {
  KILN_ASSERT(is_dim());
  return op() == Op::Index ? node_->dim : Dim(scalar().integer);
}

bool Expr::is_constant(double value) const {
  return op() == Op::Constant && (is_float(type()) ? scalar().real : static_cast<double>(scalar().integer)) == value;
}

Expr Expr::with_operands(std::vector<Expr> operands) const {
  switch (op()) {
    case Op::Constant:
    case Op::Index:
    case Op::Result: return *this;
    case Op::Load: return load(id(), storage_type(), std::move(operands));
    case Op::Cast: return cast(operands[0], storage_type());
    case Op::Bitcast: return bitcast(operands[0], type());
    case Op::Select:
    case Op::Branch: return choose(op(), operands[0], operands[1], operands[2]);
    case Op::Check: return check(operands[0], id());
    case Op::Custom: return custom(node_->code, type(), std::move(operands));
    default: return operands.size() == 1 ? apply(op(), operands[0]) : apply(op(), operands[0], operands[1]);
  }
}

Expr Expr::at(std::span<const Dim> axes) const {
  if (this->axes() == 0) return *this;
  // Substituting at the leaves, as integer arithmetic that is rebuilt may become a new Index.
  Rewritten done;
  const std::function<Expr(const Expr&)> substitute = [&](const Expr& expr) -> Expr {
    if (expr.axes() == 0) return expr;
    if (const auto known = done.find(expr.fingerprint()); known != done.end()) return known->second;
    if (expr.op() == Op::Index) return done[expr.fingerprint()] = Expr(expr.dim().at(axes));
    std::vector<Expr> operands;
    for (const Expr& operand : expr.operands()) operands.push_back(substitute(operand));
    return done[expr.fingerprint()] = expr.with_operands(std::move(operands));
  };
  return substitute(*this);
}

Expr constant(const Scalar& scalar) {
  KILN_ASSERT(scalar.type == compute_type(scalar.type));
  return make({.op = Op::Constant, .type = scalar.type, .scalar = scalar});
}

Expr constant(DType type, double value) { return constant(convert({DType::F64, 0, value}, compute_type(type))); }
Expr integer_constant(DType type, int64_t value) { return constant(convert({DType::I64, value}, compute_type(type))); }

Expr load(ValueId value, DType storage_type, std::vector<Expr> position) {
  for (const Expr& index : position) expect_type(index, DType::I64);
  return make({Op::Load, compute_type(storage_type), std::move(position), storage_type, value});
}

Expr result(int number, DType type) { return make({.op = Op::Result, .type = compute_type(type), .id = number}); }

Expr cast(const Expr& x, DType type) {
  if (is_exact_in(x, type)) return x;
  if (x.op() == Op::Constant) return constant(convert(x.scalar(), type));
  if (type == DType::Bool && x.op() == Op::Cast && x.operand(0).type() == DType::Bool) return x.operand(0);
  return make({Op::Cast, compute_type(type), {x}, type});
}

Expr bitcast(const Expr& x, DType type) {
  KILN_ASSERT(size_of(type) == size_of(x.type()) && size_of(type) >= 4);
  if (x.type() == type) return x;
  if (x.op() == Op::Constant) return constant(reinterpret(x.scalar(), type));
  return make({Op::Bitcast, type, {x}});
}

Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  return choose(Op::Select, condition, if_true, if_false);
}

Expr branch(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  return choose(Op::Branch, condition, if_true, if_false);
}

Expr check(const Expr& condition, int fault) {
  KILN_ASSERT(condition.type() == DType::Bool || condition.type() == DType::F32);
  if (condition.is_constant(1)) return condition;
  return make({.op = Op::Check, .type = condition.type(), .operands = {condition}, .id = fault});
}

Expr custom(std::shared_ptr<const std::string> code, DType type, std::vector<Expr> operands) {
  return make({.op = Op::Custom, .type = compute_type(type), .operands = std::move(operands), .code = std::move(code)});
}

Expr apply(Op op, const Expr& x) {
  KILN_ASSERT(traits_of(op).operands == 1);
  if (traits_of(op).needs_floats && !is_float(x.type())) expect_type(x, DType::F32);
  if (x.op() == Op::Constant) return constant(compute(op, x.scalar()));
  if (x.is_dim() && op == Op::Neg) return -x.dim();
  if (x.is_dim() && op == Op::Abs) return max(x.dim(), -x.dim());
  if (x.op() == op && (op == Op::Neg || op == Op::Not)) return x.operand(0);
  return make({op, x.type(), {x}});
}

Expr apply(Op op, const Expr& a, const Expr& b) {
  KILN_ASSERT(traits_of(op).operands == 2);
  expect_type(b, a.type());
  if (a.op() == Op::Constant && b.op() == Op::Constant) return constant(compute(op, a.scalar(), b.scalar()));
  if (a.is_dim() && b.is_dim()) {
    if (const std::optional<Expr> simple = apply_to_dims(op, a.dim(), b.dim())) return *simple;
  }
  if (const std::optional<Expr> simple = apply_identity(op, a, b)) return *simple;
  return make({op, is_comparison(op) ? DType::Bool : a.type(), {a, b}});
}

Expr in_range(const Expr& index, const Dim& size) { return less_equal(Dim(0), index) & less(index, size); }

void visit(const Expr& expr, const std::function<void(const Expr&)>& visitor) {
  Visited visited;
  visit_once(expr, visitor, visited);
}

Expr rewrite(const Expr& expr, const std::function<Expr(const Expr&)>& rule) {
  Rewritten done;
  return rewrite_once(expr, rule, done);
}

Expr unrounded(Expr x, DType type) {
  while (x.op() == Op::Cast && x.storage_type() == type && x.operand(0).type() == DType::F32) x = x.operand(0);
  return x;
}

std::optional<Index> position_of(const Expr& load) {
  Index position;
  for (const Expr& index : load.operands()) {
    if (!index.is_dim()) return std::nullopt;
    position.push_back(index.dim());
  }
  return position;
}

}  // namespace kiln
