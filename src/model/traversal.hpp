#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "model/model.hpp"

// Walks over a model. Each reaches into the bodies of control-flow nodes.
namespace kiln {

using Names = std::set<std::string, std::less<>>;

std::string describe(const ModelNode& node);  // such as "Conv 'stem'"
std::vector<const Model*> bodies_of(const ModelNode& node);
Names names_read_by(const ModelNode& node);

void rename_values(Model& model, const std::function<std::string(const std::string&)>& new_name);
// Orders the model's own nodes so that each follows what it reads, and keeps an order that does. Throws on a cycle.
void sort_nodes(Model& model);

// Every initializer, under a name of its own: where bodies repeat a name, the later ones get "#2", "#3" and so on.
using WeightVisitor = std::function<void(const std::string& name, Tensor& tensor)>;
void for_each_weight(Model& model, const WeightVisitor& visit);

}  // namespace kiln
