#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/expr.hpp"
#include "model/model.hpp"

namespace kiln {

// What an ONNX name stands for. Sequences and optionals exist only here: the graph holds nothing but tensors.
struct Binding {
  enum class Kind : uint8_t { Tensor, Sequence, EmptyOptional };

  Kind kind = Kind::Tensor;
  std::vector<ValueId> tensors;

  static Binding of(ValueId tensor) { return {Kind::Tensor, {tensor}}; }
};

// The names of one graph, or of one pass through a body.
class Scope {
 public:
  Scope(const Model& model, const Scope* outer) : model_(model), outer_(outer) {}

  const Model& model() const { return model_; }
  const Scope* outer() const { return outer_; }
  int depth() const { return outer_ ? outer_->depth() + 1 : 0; }

  void bind(const std::string& name, Binding binding) { names_[name] = std::move(binding); }
  const Binding* find(const std::string& name) const {
    const auto found = names_.find(name);
    return found == names_.end() ? nullptr : &found->second;
  }

 private:
  const Model& model_;
  const Scope* outer_;
  std::unordered_map<std::string, Binding> names_;
};

}  // namespace kiln
