#include "graph/identity.hpp"

#include <algorithm>
#include <atomic>

#include "graph/fields.hpp"

namespace kiln {
namespace {

class FieldHasher {
 public:
  Fingerprint fingerprint;

  void add(const Dim& size) { fingerprint = fingerprint.then(size.fingerprint()); }
  void add(const Expr& expr) { fingerprint = fingerprint.then(expr.fingerprint()); }
  void add(const std::string& text) { fingerprint = fingerprint.then(Fingerprint::of(text)); }

  template <typename T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void add(T number) {
    fingerprint = fingerprint.then(static_cast<uint64_t>(number));
  }

  template <typename T>
  void add(const std::optional<T>& value) {
    add(value.has_value());
    if (value) add(*value);
  }

  template <typename T>
  void add(const std::vector<T>& values) {
    add(values.size());
    for (const T& value : values) add(value);
  }

  void add(const Recurrence::Phase& phase) {
    const auto& [source, first_gate, end_gate, next] = phase;
    add(source), add(first_gate), add(end_gate), add(next);
  }

  // An app's operator may have state, so no call is the same as any other.
  void add(const std::shared_ptr<const Launcher>&) {
    static std::atomic<uint64_t> calls;
    add(++calls);
  }
};

}  // namespace

Fingerprint fingerprint_of(std::span<const Dim> sizes) {
  Fingerprint fingerprint{sizes.size(), 0};
  for (const Dim& size : sizes) fingerprint = fingerprint.then(size.fingerprint());
  return fingerprint;
}

Fingerprint layout_of(const Value& value) {
  return fingerprint_of(value.shape).then(fingerprint_of(value.strides)).then(static_cast<uint64_t>(value.type));
}

Fingerprint identity_of(const Graph& graph, const Node& node) {
  FieldHasher hasher{{node.primitive.index(), node.outputs.size()}};
  for_each_field(node.primitive, [&](std::string_view, const auto& field) { hasher.add(field); });
  hasher.add(node.inputs);
  for (const ValueId output : node.outputs) hasher.fingerprint = hasher.fingerprint.then(layout_of(graph[output]));
  return hasher.fingerprint;
}

Operation operation_of(const Graph& graph, Node node) {
  std::vector<ValueId> operands = values_read_by(node);
  replace_values(node,
                 [&](ValueId id) { return static_cast<ValueId>(std::ranges::find(operands, id) - operands.begin()); });
  return {identity_of(graph, node), std::move(operands)};
}

Fingerprint structure_of(const Graph& graph) {
  Fingerprint structure{graph.symbols.size(), graph.nodes.size()};
  for (const Value& value : graph.values) {
    structure = structure.then(layout_of(value)).then(static_cast<uint64_t>(value.kind));
    if (value.start_bytes > 0) structure = structure.then(value.start_bytes);
    if (value.extreme) structure = structure.then(static_cast<uint64_t>(*value.extreme));
  }
  for (const Node& node : graph.nodes) {
    const auto* call = std::get_if<CustomCall>(&node.primitive);
    structure = structure.then(call ? Fingerprint::of(call->name) : identity_of(graph, node));
    for (const ValueId output : node.outputs) structure = structure.then(output);
  }
  for (const Symbol& symbol : graph.symbols) {
    structure = structure.then(static_cast<uint64_t>(symbol.kind)).then(symbol.input).then(symbol.position);
    structure = structure.then(symbol.formula.fingerprint());
  }
  return structure;
}

}  // namespace kiln
