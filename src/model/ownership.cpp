#include "model/ownership.hpp"

namespace kiln {
namespace {

void own_bytes(Tensor& tensor) {
  if (tensor.data.use_count() == 0) tensor = Tensor::copy_of(tensor.type, tensor.shape, tensor.data.get());
}

}  // namespace

Model owning_copy(Model model) {
  for (auto& [name, tensor] : model.initializers) own_bytes(tensor);
  for (ModelNode& node : model.nodes) {
    for (auto& [name, attribute] : node.attributes) {
      if (auto* tensor = std::get_if<Tensor>(&attribute)) own_bytes(*tensor);
      if (auto* body = std::get_if<std::shared_ptr<const Model>>(&attribute))
        *body = std::make_shared<Model>(owning_copy(**body));
    }
  }
  return model;
}

}  // namespace kiln
