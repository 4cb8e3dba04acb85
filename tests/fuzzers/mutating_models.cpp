// Random bytes seldom get past the reader. These changes keep a model well-formed, and often nearly right.
#include <algorithm>
#include <utility>

#include "base/format.hpp"
#include "graph/scalar.hpp"
#include "model/limits.hpp"
#include "model/traversal.hpp"
#include "mutating.hpp"
#include "ops/table.hpp"

namespace kiln::fuzz {
namespace {

using Sizes = std::vector<int64_t>;

constexpr int64_t kLargestConstant = 4096;
constexpr size_t kMostJoinedNodes = 48;

const std::vector<std::string>& operator_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> found;
    for (const std::string& row : split(operator_table_markdown(), '\n')) {
      if (row.starts_with("| ")) found.push_back(split(row, ' ')[1]);
    }
    return std::vector(found.begin() + 1, found.end());  // after the heading
  }();
  return names;
}

bool can_be_stored(const Sizes& shape) {
  return !why_impossible(shape) && Tensor{DType::U8, shape}.element_count() <= kLargestConstant;
}

Scalar element_of(const Tensor& tensor, int64_t number) {
  if (!tensor.data || !is_known(tensor.type) || tensor.element_count() == 0) return {DType::I64, 1};
  return read_scalar(tensor.type, tensor.data.get(), number % tensor.element_count());
}

Tensor tensor_from(DType type, const Sizes& shape, const std::function<Scalar(int64_t)>& element) {
  const Tensor described{is_known(type) ? type : DType::F32, shape};
  std::vector<std::byte> bytes(described.byte_count() + 1);
  for (int64_t number = 0; number < described.element_count(); ++number)
    write_scalar(element(number), described.type, bytes.data(), number);
  return Tensor::copy_of(described.type, shape, bytes.data());
}

// Stays as it is if it would be too large.
void remake(Tensor& tensor, DType type, const Sizes& shape) {
  if (!can_be_stored(shape) || (type == tensor.type && shape == tensor.shape)) return;
  tensor = tensor_from(type, shape, [&](int64_t number) { return element_of(tensor, number); });
}

class ModelMutator {
 public:
  ModelMutator(Model& model, Random& random) : model_(model), random_(random) {
    for (const ModelValue& input : model.inputs) names_.push_back(input.name);
    for (const auto& [name, tensor] : model.initializers) names_.push_back(name);
    for (const ModelNode& node : model.nodes) names_.insert(names_.end(), node.outputs.begin(), node.outputs.end());
  }

  void mutate() {
    if (model_.nodes.empty() || random_.one_in(14)) return add_node();
    ModelNode& node = random_.pick(model_.nodes);
    if (!bodies_of(node).empty() && random_.one_in(2)) return change_body(node);
    switch (random_.below(20)) {
      case 0: model_.name = std::to_string(random_.below(1000)); return;  // which chooses the GPU and the options
      case 1:
      case 2:
      case 3:
      case 4: return change_one_size_everywhere();
      case 5:
      case 6: return change_one_type_everywhere();
      case 7:
      case 8: return change_input();
      case 9:
      case 10:
      case 11: return change_constant();
      case 12: return fix_input();
      case 13: return random_.one_in(2) ? void(node.opset = 1 + static_cast<int>(random_.below(28))) : retype(node);
      case 14:
      case 15: return reconnect(node);
      default: return change_attribute(node);
    }
  }

  // The first input of `other` becomes one of this model's values.
  void join_with(Model other) {
    if (model_.nodes.size() + other.nodes.size() > kMostJoinedNodes || other.inputs.empty()) return;
    const std::string joint = other.inputs[0].name;
    const std::string source = model_.outputs.empty() ? random_.pick(names_) : random_.pick(model_.outputs).name;
    const std::string prefix = fresh_name();
    rename_values(other, [&](const std::string& name) { return name == joint ? source : prefix + name; });
    if (random_.one_in(2)) std::erase_if(model_.outputs, [&](const ModelValue& value) { return value.name == source; });
    model_.inputs.insert(model_.inputs.end(), other.inputs.begin() + 1, other.inputs.end());
    model_.outputs.insert(model_.outputs.end(), other.outputs.begin(), other.outputs.end());
    model_.nodes.insert(model_.nodes.end(), other.nodes.begin(), other.nodes.end());
    model_.initializers.merge(other.initializers);
  }

 private:
  std::string fresh_name() { return format("v{}", random_.below(100000)); }

  DType any_type() {
    static constexpr DType kUsual[] = {DType::F32, DType::F16, DType::F16, DType::BF16, DType::I64, DType::I32};
    return random_.one_in(2) ? random_.pick(kUsual) : static_cast<DType>(random_.below(26));
  }

  void change_list(Sizes& list) {
    const auto place = list.begin() + static_cast<ptrdiff_t>(random_.below(list.size()));
    if (list.empty() || random_.one_in(6)) {
      list.insert(place, random_.one_in(8) ? random_.below(kMaxRank) : 1, random_.one_in(2) ? 1 : random_.number());
    } else if (random_.one_in(6)) {
      list.erase(place);
    } else if (random_.one_in(6)) {
      std::ranges::fill(list, random_.number(*place));
    } else {
      *place = random_.number(*place);
    }
  }

  void change_tensor(Tensor& tensor) {
    if (random_.one_in(8)) return remake(tensor, any_type(), tensor.shape);
    if (Sizes shape = tensor.shape; random_.one_in(4) || !can_be_stored(shape)) {
      change_list(shape);
      return remake(tensor, tensor.type, shape);
    }
    const auto chosen = static_cast<int64_t>(random_.below(tensor.element_count()));
    const bool changes_all = random_.one_in(8);
    const Scalar value = is_float(tensor.type) ? Scalar{DType::F64, 0, random_.real()}
                                               : Scalar{DType::I64, random_.number(element_of(tensor, chosen).integer)};
    tensor = tensor_from(tensor.type, tensor.shape, [&](int64_t number) {
      return changes_all || number == chosen ? value : element_of(tensor, number);
    });
  }

  void change_constant() {
    if (model_.initializers.empty()) return fix_input();
    // Small ones are sizes and axes.
    Tensor* const candidates[] = {&random_.pick(model_.initializers).second, &random_.pick(model_.initializers).second};
    change_tensor(*candidates[candidates[1]->element_count() < candidates[0]->element_count() ? 1 : 0]);
  }

  // Sizes that were equal stay so. A constant that cannot take the new size becomes an input.
  void change_one_size_everywhere() {
    Sizes sizes{1};
    for (const ModelValue& input : model_.inputs) {
      if (input.shape) sizes.insert(sizes.end(), input.shape->begin(), input.shape->end());
    }
    for (const auto& [name, tensor] : model_.initializers)
      sizes.insert(sizes.end(), tensor.shape.begin(), tensor.shape.end());
    const int64_t old = random_.pick(sizes);
    const int64_t size = random_.one_in(6) ? -1 : std::clamp<int64_t>(random_.number(old), 0, kMostElements);
    for (ModelValue& input : model_.inputs) {
      if (input.shape) std::ranges::replace(*input.shape, old, size);
    }
    for (auto& [name, tensor] : std::exchange(model_.initializers, {})) {
      Sizes shape = tensor.shape;
      if (size >= 0) std::ranges::replace(shape, old, size);
      remake(tensor, tensor.type, shape);
      if (tensor.shape == shape) model_.initializers[name] = tensor;
      if (tensor.shape != shape) model_.inputs.push_back({name, tensor.type, shape});
    }
  }

  void change_one_type_everywhere() {
    const DType old = model_.inputs.empty() ? DType::F32 : random_.pick(model_.inputs).type;
    const DType type = any_type();
    for (ModelValue& input : model_.inputs) input.type = input.type == old ? type : input.type;
    for (auto& [name, tensor] : model_.initializers) {
      if (tensor.type == old) remake(tensor, type, tensor.shape);
    }
  }

  void change_input() {
    if (model_.inputs.empty()) return;
    ModelValue& input = random_.pick(model_.inputs);
    if (random_.one_in(4)) return void(input.type = any_type());
    if (random_.one_in(16)) return input.shape.reset();
    change_list(input.shape ? *input.shape : input.shape.emplace());
  }

  // Between an input and a constant.
  void fix_input() {
    if (!model_.initializers.empty() && random_.one_in(3)) {
      const auto [name, tensor] = random_.pick(model_.initializers);
      model_.inputs.push_back({name, tensor.type, tensor.shape});
      model_.initializers.erase(name);
    } else if (!model_.inputs.empty()) {
      const ModelValue input = random_.pick(model_.inputs);
      if (!input.shape || !can_be_stored(*input.shape)) return;
      model_.initializers[input.name] =
          tensor_from(input.type, *input.shape, [&](int64_t) { return Scalar{DType::I64, random_.number()}; });
      std::erase_if(model_.inputs, [&](const ModelValue& other) { return other.name == input.name; });
    }
  }

  void retype(ModelNode& node) {
    const std::vector<std::string> words = split(random_.pick(operator_names()), ':');
    node.domain = words.size() > 1 ? words[0] : "";
    node.op_type = words.back();
    const Operator& row = *find_operator(node);
    node.opset = node.domain.empty() ? std::max(row.first_opset, 21) : 1;
    node.inputs.resize(std::min<size_t>(node.inputs.size(), row.max_inputs));
    std::erase_if(node.attributes,
                  [&](const auto& entry) { return row.attributes.find(entry.first) == std::string_view::npos; });
  }

  void add_node() {
    ModelNode node{.outputs = {fresh_name()}};
    node.inputs = {model_.outputs.empty() ? random_.pick(names_) : random_.pick(model_.outputs).name};
    if (!model_.nodes.empty() && random_.one_in(2)) {
      const ModelNode& twin = random_.pick(model_.nodes);
      node = {"", twin.domain, twin.op_type, twin.opset, twin.inputs, node.outputs, twin.attributes};
      if (!node.inputs.empty() && !twin.outputs.empty() && !random_.one_in(3)) node.inputs[0] = twin.outputs[0];
    } else {
      for (size_t more = random_.below(3); more > 0; --more) node.inputs.push_back(random_.pick(names_));
      retype(node);
    }
    if (!model_.outputs.empty() && random_.one_in(2)) model_.outputs.pop_back();
    model_.outputs.push_back({node.outputs[0]});
    model_.nodes.push_back(std::move(node));
  }

  void reconnect(ModelNode& node) {
    std::vector<std::string>& names = random_.one_in(4) ? node.outputs : node.inputs;
    if (&names == &node.outputs && !random_.one_in(4)) {
      model_.outputs.push_back({names.emplace_back(fresh_name())});
    } else if (names.empty() || random_.one_in(3)) {
      names.push_back(random_.pick(names_));
    } else if (random_.one_in(3)) {
      std::erase_if(model_.outputs, [&](const ModelValue& output) { return output.name == names.back(); });
      names.pop_back();
    } else {
      random_.pick(names) = random_.pick(names_);
    }
  }

  void change_body(ModelNode& node) {
    auto* const body = std::get_if<std::shared_ptr<const Model>>(&random_.pick(node.attributes).second);
    if (!body) return;
    const auto copy = std::make_shared<Model>(**body);
    ModelMutator inner(*copy, random_);
    if (random_.one_in(2)) inner.names_.insert(inner.names_.end(), names_.begin(), names_.end());
    inner.mutate();
    *body = copy;
  }

  void add_attribute(ModelNode& node) {
    const Operator* const row = find_operator(node);
    if (!row || row->attributes.empty()) return change_one_size_everywhere();
    const std::vector<std::string> known = split(row->attributes, ' ');
    const std::vector<std::string> sides = split(random_.pick(known), '=');
    Attribute& value = node.attributes[sides[0]];
    if (sides.size() > 1) {
      const std::vector<std::string> choices = split(sides[1], '|');
      const std::string& choice = random_.pick(choices);
      value = choice[0] <= '9' ? Attribute(int64_t{std::stoi(choice)}) : Attribute(choice);
    } else if (!sides[0].ends_with("axis") && (sides[0].ends_with('s') || sides[0].ends_with("shape")) &&
               !random_.one_in(4)) {
      value = Sizes(1 + random_.below(4), random_.number());
    } else {
      value = random_.one_in(5) ? Attribute(static_cast<float>(random_.real())) : Attribute(random_.number());
    }
  }

  void change_attribute(ModelNode& node) {
    if (node.attributes.empty() || random_.one_in(3)) return add_attribute(node);
    auto& [name, value] = random_.pick(node.attributes);
    if (random_.one_in(10)) return void(node.attributes.erase(std::string(name)));
    if (auto* number = std::get_if<int64_t>(&value)) *number = random_.number(*number);
    if (auto* real = std::get_if<float>(&value)) *real = static_cast<float>(random_.real());
    if (auto* list = std::get_if<Sizes>(&value)) change_list(*list);
    if (auto* reals = std::get_if<std::vector<float>>(&value))
      reals->assign(random_.below(6), static_cast<float>(random_.real()));
    if (auto* tensor = std::get_if<Tensor>(&value)) change_tensor(*tensor);
    if (auto* text = std::get_if<std::string>(&value))
      name == "equation" ? mutate_bytes(*text, random_) : add_attribute(node);
  }

  Model& model_;
  Random& random_;
  std::vector<std::string> names_{""};
};

}  // namespace

void mutate_model(Model& model, const Model* other, Random& random) {
  ModelMutator mutator(model, random);
  other ? mutator.join_with(*other) : mutator.mutate();
}

}  // namespace kiln::fuzz
