#pragma once

#include <optional>
#include <random>
#include <span>

#include "base/format.hpp"
#include "graph/scalar.hpp"
#include "model/model.hpp"
#include "target/precision.hpp"

// A small model for each family of kernels.
namespace kiln::selftest {

using Sizes = std::vector<int64_t>;

// A model and its inputs. Each call gives the name of the value that it adds, and the last node makes the outputs.
class Sample {
 public:
  explicit Sample(DType type) : type_(type) {}

  std::string input(Sizes shape, double low = -1, double high = 1) {
    return add_input(random(type_, std::move(shape), low, high));
  }
  std::string weight(Sizes shape) { return constant(random(type_, std::move(shape), -1, 1)); }
  std::string indices(Sizes shape, double end) { return add_input(random(DType::I64, std::move(shape), 0, end)); }
  std::string count(int32_t value) { return add_input(Tensor::copy_of(DType::I32, {1}, &value)); }
  std::string codes(DType type, Sizes shape) { return constant(random(type, std::move(shape), -6, 6)); }
  std::string input_codes(DType type, Sizes shape) { return add_input(random(type, std::move(shape), -6, 6)); }
  std::string scales(DType type, Sizes shape) { return constant(random(type, std::move(shape), 0.25, 4)); }
  std::string integers(const Sizes& values) {
    return constant(Tensor::copy_of(DType::I64, {std::ssize(values)}, values.data()));
  }
  std::string number(double value) { return constant(random(type_, {}, value, value)); }

  std::string node(const char* op_type, std::vector<std::string> operands,
                   decltype(ModelNode::attributes) attributes = {}, int output_count = 1) {
    constexpr int kOpset = 23;
    ModelNode& added =
        model.nodes.emplace_back(ModelNode{"", "", op_type, kOpset, std::move(operands), {}, std::move(attributes)});
    model.outputs.clear();
    while (std::ssize(added.outputs) < output_count) model.outputs.push_back({added.outputs.emplace_back(new_name())});
    return added.outputs[0];
  }

  std::string microsoft_node(const char* op_type, std::vector<std::string> operands,
                             decltype(ModelNode::attributes) attributes, int output_count = 1) {
    std::string first = node(op_type, std::move(operands), std::move(attributes), output_count);
    model.nodes.back().domain = "com.microsoft";
    model.nodes.back().opset = 1;
    return first;
  }

  // For what the host cannot interpret. The nodes from here on spell the first output out in simpler operators.
  void start_definition() {
    model.outputs.resize(1);
    tested = model;
    model.nodes.clear();
  }

  Model model;
  std::optional<Model> tested;  // if it is not `model`
  std::vector<Tensor> inputs;

 private:
  std::string new_name() { return format("v{}", names_++); }
  std::string constant(Tensor tensor) { return model.initializers.emplace(new_name(), std::move(tensor)).first->first; }

  std::string add_input(const Tensor& tensor) {
    inputs.push_back(tensor);
    return model.inputs.emplace_back(ModelValue{new_name(), tensor.type, tensor.shape}).name;
  }

  Tensor random(DType type, Sizes shape, double low, double high) {
    const Tensor layout{type, shape};
    std::vector<std::byte> bytes(layout.byte_count());
    for (int64_t number = 0; number < layout.element_count(); ++number) {
      const double value = low + (high - low) * static_cast<double>(generator_()) / 0x1p32;
      write_scalar(convert({DType::F64, 0, value}, type), type, bytes.data(), number);
    }
    return Tensor::copy_of(type, std::move(shape), bytes.data());
  }

  DType type_;
  std::mt19937 generator_;
  int names_ = 0;
};

struct Check {
  const char* name;
  DType type;
  void (*make)(Sample&);
  const char* tactic = "";  // a GPU that has no such tactic skips the check
  Precision precision = Precision::Strict;
  const char* disabled_tactic = nullptr;
};

std::span<const Check> all_checks();

}  // namespace kiln::selftest
