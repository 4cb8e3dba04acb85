#include "graph/access.hpp"

#include <unordered_set>

#include "shape/atom.hpp"

namespace kiln {

std::vector<Expr> loads_in(const Expr& expr) {
  std::vector<Expr> loads;
  visit(expr, [&](const Expr& part) {
    if (part.op() == Op::Load) loads.push_back(part);
  });
  return loads;
}

std::vector<Expr> unconditional_loads(const Expr& expr) {
  std::vector<Expr> loads;
  std::vector<Expr> pending{expr};
  std::unordered_set<Fingerprint, Fingerprint::Hasher> seen;
  while (!pending.empty()) {
    const Expr part = pending.back();
    pending.pop_back();
    if (!part.has_loads() || !seen.insert(part.fingerprint()).second) continue;
    if (is_view(part)) {
      loads.push_back(part);
    } else {
      const std::span<const Expr> operands = part.operands();
      pending.insert(pending.end(), operands.begin(), part.op() == Op::Branch ? operands.begin() + 1 : operands.end());
    }
  }
  return loads;
}

Dim offset_of(const Graph& graph, const Expr& load) {
  Index position;
  for (const Expr& index : load.operands()) position.push_back(index.is_dim() ? index.dim() : 0);
  return offset_of(graph, load.id(), position);
}

Dim offset_of(const Graph& graph, ValueId value, std::span<const Dim> position) {
  return dot(position, strides_of(graph[value]));
}

Dim bytes_for(DType type, const Dim& elements) {
  return is_sub_byte(type) ? ceil_div(elements, 2) : elements * size_of(type);
}

Dim span_of(const Value& value) {
  if (value.strides.empty()) return product(value.shape);
  Dim last = 0;
  for (int axis = 0; axis < value.rank(); ++axis) last += (value.shape[axis] - 1) * value.strides[axis];
  return last + 1 == product(value.shape) ? last + 1 : max(last + 1, 0);
}

Dim end_of(const Value& value) { return value.start_bytes + bytes_for(value.type, span_of(value)); }

std::optional<Expr> dominant_load(const Graph& graph, const Expr& expr, const TypicalSizes& typical) {
  std::optional<Expr> dominant;
  double largest = -1;
  for (const Expr& load : loads_in(expr)) {
    if (load.axes() == 0) continue;
    const Value& value = graph[load.id()];
    // Of two tensors of one size, a computed one has the layout that its neighbours chose.
    const double size =
        static_cast<double>(typical(product(value.shape))) * (value.kind == ValueKind::Computed ? 1.5 : 1);
    if (size > largest) dominant = load;
    largest = std::max(largest, size);
  }
  return dominant;
}

bool is_view(const Expr& expr) { return expr.op() == Op::Load && position_of(expr).has_value(); }

bool has_aligned_rows(const Graph& graph, const Expr& operand, int axis) {
  if (!is_view(operand)) return false;
  const auto [start, components] = decompose(offset_of(graph, operand), uint64_t{1} << axis);
  if (components.size() != 1 || components[0].coefficient != 1) return false;
  const Atom* atom = components[0].varying.as_atom();
  return atom && atom->kind == AtomKind::Axis &&
         start.is_multiple_of(8 * kChunkBytes / bits_of(operand.storage_type()));
}

}  // namespace kiln
