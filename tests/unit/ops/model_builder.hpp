#pragma once

#include <string>
#include <vector>

#include "model/model.hpp"

namespace kiln {

inline Tensor integers(std::vector<int64_t> shape, const std::vector<int64_t>& values) {
  return Tensor::copy_of(DType::I64, std::move(shape), values.data());
}

inline Tensor reals(std::vector<int64_t> shape, const std::vector<float>& values) {
  return Tensor::copy_of(DType::F32, std::move(shape), values.data());
}

// Each call gives the name of the value that it adds.
class ModelBuilder {
 public:
  explicit ModelBuilder(std::string prefix = "v") : prefix_(std::move(prefix)) {}

  std::string input(DType type, std::vector<int64_t> shape) {
    return model_.inputs.emplace_back(ModelValue{fresh_name(), type, std::move(shape)}).name;
  }
  std::string constant(Tensor tensor) {
    return model_.initializers.emplace(fresh_name(), std::move(tensor)).first->first;
  }
  std::string list(const std::vector<int64_t>& values) { return constant(integers({std::ssize(values)}, values)); }
  std::string scalar(int64_t value) { return constant(integers({}, {value})); }

  std::string operator()(std::string op_type, std::vector<std::string> inputs,
                         std::map<std::string, Attribute, std::less<>> attributes = {}) {
    model_.nodes.push_back({"", "", std::move(op_type), 21, std::move(inputs), {fresh_name()}, std::move(attributes)});
    return model_.nodes.back().outputs[0];
  }

  Model finish(const std::vector<std::string>& outputs) {
    for (const std::string& name : outputs) model_.outputs.push_back({name});
    return model_;
  }

 private:
  std::string fresh_name() { return prefix_ + std::to_string(names_++); }

  std::string prefix_;
  int names_ = 0;
  Model model_;
};

}  // namespace kiln
