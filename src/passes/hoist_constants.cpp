#include <algorithm>

#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {

Recipes hoist_constants(Graph& graph) {
  std::vector<bool> is_constant = find_constants(graph);
  for (const ValueId output : graph.outputs) is_constant[output] = false;

  Recipes recipes{{.values = graph.values, .faults = graph.faults}, {}};
  for (Value& value : recipes.graph.values) {
    value.tensor = {};
    if (value.kind == ValueKind::Input) value.kind = ValueKind::Computed;  // the recipes' inputs are the sources alone
  }
  const auto note_source = [&](ValueId id) {
    Value& value = recipes.graph.values[id];
    if (value.kind != ValueKind::Constant) return;
    value.kind = ValueKind::Input;
    value.number = static_cast<int>(recipes.sources.size());
    recipes.graph.inputs.push_back(id);
    recipes.sources.push_back(graph[id].tensor);
  };

  std::vector<Node> remaining;
  for (Node& node : graph.nodes) {
    const bool is_recipe = !node.outputs.empty() && std::all_of(node.outputs.begin(), node.outputs.end(),
                                                                [&](ValueId id) { return is_constant[id]; });
    if (!is_recipe) {
      for (const ValueId output : node.outputs) is_constant[output] = false;
    }
    for (const ValueId id : values_read_by(node)) {
      note_source(id);
      Value& value = graph.values[id];
      if (is_recipe || !is_constant[id] || value.kind == ValueKind::Weight) continue;
      value.kind = ValueKind::Weight;
      value.number = static_cast<int>(recipes.graph.outputs.size());
      recipes.graph.outputs.push_back(id);
    }
    (is_recipe ? recipes.graph.nodes : remaining).push_back(std::move(node));
  }
  for (size_t id = 0; id < graph.values.size(); ++id) {
    graph.values[id].tensor = {};
    if (is_constant[id] && graph.values[id].kind == ValueKind::Computed) graph.values[id].number = -1;
  }
  graph.nodes = std::move(remaining);
  for (Graph* part : {&graph, &recipes.graph}) edit_nodes(*part, [](Node&) {});
  return recipes;
}

}  // namespace kiln
