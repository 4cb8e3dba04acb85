#include <map>

#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

// For each F32 value that is read, the 16-bit type that all its readers round it to, or else F32.
std::map<ValueId, DType> types_as_read(const Graph& graph) {
  std::map<ValueId, DType> types;
  const auto note = [&](ValueId id, DType type) {
    DType& known = types.try_emplace(id, type).first->second;
    if (known != type) known = DType::F32;
  };
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) note(input, DType::F32);
    for (const Expr& expr : expressions_of(node.primitive)) {
      if (expr.op() == Op::Load) note(expr.id(), DType::F32);
      visit(expr, [&](const Expr& part) {
        const bool rounds =
            part.op() == Op::Cast && (part.storage_type() == DType::F16 || part.storage_type() == DType::BF16);
        for (const Expr& operand : part.operands()) {
          if (operand.op() == Op::Load) note(operand.id(), rounds ? part.storage_type() : DType::F32);
        }
      });
    }
  }
  return types;
}

}  // namespace

void store_as_read(Graph& graph) {
  const std::vector<bool> is_output = find_outputs(graph);
  std::map<ValueId, DType> types = types_as_read(graph);
  // A view may share its source's buffer, and then costs nothing.
  std::erase_if(types, [&](const auto& entry) {
    const auto [id, type] = entry;
    const Map* map = graph.producer_as<Map>(id);
    return type == DType::F32 || graph[id].type != DType::F32 || is_output[id] || !map || is_view(map->body);
  });
  if (types.empty()) return;
  for (const auto& [id, type] : types) graph.values[id].type = type;
  for (Node& node : graph.nodes) {
    for (Expr* expr : expressions_of(node.primitive)) {
      *expr = rewrite(*expr, [&](const Expr& part) {
        if (part.op() != Op::Load || !types.contains(part.id())) return part;
        return load(part.id(), types.at(part.id()), {part.operands().begin(), part.operands().end()});
      });
      // A reader that shares the map's kernel never loads it, and must still see it rounded.
      if (std::holds_alternative<Map>(node.primitive) && types.contains(node.outputs[0]))
        *expr = cast(*expr, types.at(node.outputs[0]));
    }
  }
}

}  // namespace kiln
