#include "model/traversal.hpp"

#include <algorithm>
#include <queue>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

// Each primitive and each check of a node keeps a copy of its description.
std::string shown(std::string_view name) {
  constexpr size_t kLongest = 500;
  return name.size() <= kLongest ? printable(name) : printable(name.substr(0, kLongest)) + "...";
}

void edit_bodies(ModelNode& node, const std::function<void(Model&)>& edit) {
  for (auto& [name, attribute] : node.attributes) {
    auto* body = std::get_if<std::shared_ptr<const Model>>(&attribute);
    if (!body) continue;
    const auto copy = std::make_shared<Model>(**body);
    edit(*copy);
    *body = copy;
  }
}

void visit_weights(Model& model, const WeightVisitor& visit, std::map<std::string, int>& seen) {
  for (auto& [name, tensor] : model.initializers) {
    const int number = ++seen[name];
    visit(number == 1 ? name : format("{}#{}", name, number), tensor);
  }
  for (ModelNode& node : model.nodes) edit_bodies(node, [&](Model& body) { visit_weights(body, visit, seen); });
}

}  // namespace

std::string describe(const ModelNode& node) {
  const std::string type = shown(node.op_type);
  if (!node.name.empty()) return format("{} '{}'", type, shown(node.name));
  return node.outputs.empty() ? type : format("{} (output '{}')", type, shown(node.outputs[0]));
}

std::vector<const Model*> bodies_of(const ModelNode& node) {
  std::vector<const Model*> bodies;
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* body = std::get_if<std::shared_ptr<const Model>>(&attribute)) bodies.push_back(body->get());
  }
  return bodies;
}

Names names_read_by(const ModelNode& node) {
  Names names(node.inputs.begin(), node.inputs.end());
  for (const Model* body : bodies_of(node)) {
    Names inner;
    for (const ModelValue& output : body->outputs) inner.insert(output.name);
    for (const ModelNode& member : body->nodes) inner.merge(names_read_by(member));
    for (const ModelNode& member : body->nodes) {
      for (const std::string& output : member.outputs) inner.erase(output);
    }
    for (const ModelValue& input : body->inputs) inner.erase(input.name);
    for (const auto& [name, tensor] : body->initializers) inner.erase(name);
    names.merge(inner);
  }
  names.erase("");
  return names;
}

void rename_values(Model& model, const std::function<std::string(const std::string&)>& new_name) {
  const auto rename = [&](std::string& name) {
    if (!name.empty()) name = new_name(name);
  };
  for (ModelValue& input : model.inputs) rename(input.name);
  for (ModelValue& output : model.outputs) rename(output.name);
  decltype(model.initializers) initializers;
  for (auto& [name, tensor] : model.initializers) initializers.emplace(new_name(name), std::move(tensor));
  model.initializers = std::move(initializers);
  for (ModelNode& node : model.nodes) {
    std::ranges::for_each(node.inputs, rename);
    std::ranges::for_each(node.outputs, rename);
    edit_bodies(node, [&](Model& body) { rename_values(body, new_name); });
  }
}

void sort_nodes(Model& model) {
  const size_t count = model.nodes.size();
  std::map<std::string_view, size_t> producers;
  for (size_t number = 0; number < count; ++number) {
    for (const std::string& output : model.nodes[number].outputs) {
      if (output.empty() || (producers.emplace(output, number).second && !model.initializers.contains(output)))
        continue;
      fail(ErrorKind::InvalidArgument, "the model defines '{}' twice", output);
    }
  }
  std::vector<std::vector<size_t>> readers(count);
  std::vector<int> waits(count);
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t number = 0; number < count; ++number) {
    for (const std::string& name : names_read_by(model.nodes[number])) {
      const auto producer = producers.find(name);
      if (producer == producers.end()) continue;
      readers[producer->second].push_back(number);
      ++waits[number];
    }
    if (waits[number] == 0) ready.push(number);
  }
  std::vector<ModelNode> sorted;
  while (!ready.empty()) {
    const size_t number = ready.top();
    ready.pop();
    sorted.push_back(std::move(model.nodes[number]));
    for (const size_t reader : readers[number]) {
      if (--waits[reader] == 0) ready.push(reader);
    }
  }
  for (size_t number = 0; number < count; ++number) {
    if (waits[number] > 0)
      fail(ErrorKind::InvalidArgument, "{} depends on a cycle of nodes", describe(model.nodes[number]));
  }
  model.nodes = std::move(sorted);
}

void for_each_weight(Model& model, const WeightVisitor& visit) {
  std::map<std::string, int> seen;
  visit_weights(model, visit, seen);
}

}  // namespace kiln
