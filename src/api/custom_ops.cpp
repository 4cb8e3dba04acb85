#include "api/custom_ops.hpp"

#include <algorithm>
#include <charconv>
#include <deque>
#include <list>
#include <mutex>
#include <set>

#include "api/boundary.hpp"
#include "api/option_value.hpp"
#include "base/files.hpp"
#include "base/platform.hpp"
#include "ops/context.hpp"
#include "ops/table.hpp"

namespace kiln {
namespace {

struct Registry {
  struct Row {
    std::string name;
    std::string attributes;
    Operator row;
  };
  std::mutex mutex;
  std::list<CustomOperator> all;  // those that were replaced too, since plans refer to them
  std::vector<const CustomOperator*> current;
  std::list<Row> rows;

  std::recursive_mutex loading;
  std::set<void*> libraries;
};

// Never destroyed: a background thread may lower a model while the process ends.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

std::vector<const CustomOperator*> signatures_of(const ModelNode& node) {
  std::vector<const CustomOperator*> signatures = custom_operators();
  std::erase_if(signatures, [&](const auto* op) { return op->domain != node.domain || op->name != node.op_type; });
  return signatures;
}

const CustomOperator* find_signature(const ModelNode& node, std::span<const DType> inputs) {
  for (const CustomOperator* op : signatures_of(node)) {
    if (std::ranges::equal(op->inputs, inputs) && node.outputs.size() <= op->outputs.size()) return op;
  }
  return nullptr;
}

std::optional<std::string> decline(const Signature& signature) {
  const ModelNode& node = signature.node;
  if (find_signature(node, signature.inputs)) return std::nullopt;
  const auto spell = [](const CustomOperator* op) {
    return format("({}) -> ({})", join(op->inputs), join(op->outputs));
  };
  return format("{}::{} is registered for {}, not for ({}) with {} outputs", node.domain, node.op_type,
                join(signatures_of(node), " and ", spell), join(signature.inputs), node.outputs.size());
}

// A node's attributes as the app sees them.
class AttributeList {
 public:
  explicit AttributeList(const ModelNode& node) : own_(node.attributes) {
    for (auto& [name, value] : own_) {
      kiln_attribute& item = list_.emplace_back(kiln_attribute{name.c_str()});
      const auto set = [&](int32_t kind, const void* values, size_t count) {
        item.kind = kind;
        item.values = values;
        item.count = count;
      };
      if (const auto* real = std::get_if<float>(&value)) set(KILN_ATTRIBUTE_FLOAT, real, 1);
      if (const auto* integer = std::get_if<int64_t>(&value)) set(KILN_ATTRIBUTE_INT, integer, 1);
      if (const auto* text = std::get_if<std::string>(&value)) set(KILN_ATTRIBUTE_STRING, text->c_str(), text->size());
      if (const auto* reals = std::get_if<std::vector<float>>(&value))
        set(KILN_ATTRIBUTE_FLOATS, reals->data(), reals->size());
      if (const auto* integers = std::get_if<std::vector<int64_t>>(&value))
        set(KILN_ATTRIBUTE_INTS, integers->data(), integers->size());
      if (const auto* texts = std::get_if<std::vector<std::string>>(&value)) {
        std::vector<const char*>& pointers = texts_.emplace_back();
        for (const std::string& text : *texts) pointers.push_back(text.c_str());
        set(KILN_ATTRIBUTE_STRINGS, pointers.data(), pointers.size());
      }
      if (auto* tensor = std::get_if<Tensor>(&value)) {
        *tensor = Tensor::copy_of(tensor->type, tensor->shape, tensor->data.get());  // which aligns it
        set(KILN_ATTRIBUTE_TENSOR, tensor->data.get(), tensor->element_count());
        item.type = static_cast<kiln_data_type>(tensor->type);
        item.dims = &dims_.emplace_back(dims_of(std::span(tensor->shape)));
      }
      if (item.kind == 0) fail(ErrorKind::Unsupported, "{}: a custom operator cannot take a graph", node.op_type);
    }
  }
  AttributeList(const AttributeList&) = delete;
  AttributeList& operator=(const AttributeList&) = delete;

  const std::vector<kiln_attribute>& list() const { return list_; }

 private:
  decltype(ModelNode::attributes) own_;
  std::deque<std::vector<const char*>> texts_;
  std::deque<kiln_dims> dims_;
  std::vector<kiln_attribute> list_;
};

struct CustomLauncher final : Launcher {
  CustomLauncher(const CustomOperator& signature, const Context& c)
      : op(signature), origin(c.graph().origin), attributes(c.node()) {}

  void launch(void* const* arguments, void* stream) const override {
    const auto next = [&] { return *static_cast<const int64_t*>(*arguments++); };
    std::vector<kiln_launch_tensor> bound = tensors;
    for (kiln_launch_tensor& tensor : bound) {
      tensor.data = reinterpret_cast<void*>(static_cast<uintptr_t>(next()));
      std::generate_n(tensor.dims.sizes, tensor.dims.rank, next);
    }
    const kiln_launch_call call{bound.data(),
                                bound.data() + op.inputs.size(),
                                attributes.list().data(),
                                attributes.list().size(),
                                bound.back().dims.sizes[0] > 0 ? bound.back().data : nullptr,
                                stream};
    if (const char* const failure = op.launch(op.user_data, &call)) fail(ErrorKind::Driver, "{}: {}", origin, failure);
  }

  const CustomOperator& op;
  std::string origin;
  AttributeList attributes;
  std::vector<kiln_launch_tensor> tensors;  // the inputs, the outputs and the workspace, with their types and ranks
};

// One call of a shape rule. What goes wrong in it is kept for afterwards, since no exception may pass the app's code.
class ShapeCall : public kiln_shape_call {
 public:
  explicit ShapeCall(Context& c) : kiln_shape_call{}, context_(c) {
    constant = [](kiln_shape_call* call, int64_t value) {
      return static_cast<ShapeCall*>(call)->guarded([&](ShapeCall&) { return Dim(value); });
    };
    combine = [](kiln_shape_call* call, int32_t operation, kiln_size a, kiln_size b) {
      return static_cast<ShapeCall*>(call)->guarded(
          [&](ShapeCall& self) { return self.combined(operation, self.dim_of(a), self.dim_of(b)); });
    };
    workspace_bytes = size_of(0);
  }

  kiln_size size_of(const Dim& dim) {
    dims_.push_back(dim);
    return static_cast<kiln_size>(dims_.size()) - 1;
  }

  Dim dim_of(kiln_size size) const {
    if (failure_) std::rethrow_exception(failure_);
    if (size < 0 || size >= std::ssize(dims_)) context_.reject("its shape rule uses {}, which is no kiln_size", size);
    return dims_[size];
  }

 private:
  template <typename Make>
  kiln_size guarded(Make make) noexcept {
    try {
      return size_of(make(*this));
    } catch (...) {
      failure_ = std::current_exception();
      return 0;
    }
  }

  Dim combined(int32_t operation, const Dim& a, const Dim& b) {
    switch (operation) {
      case KILN_SIZE_ADD: return a + b;
      case KILN_SIZE_SUBTRACT: return a - b;
      case KILN_SIZE_MULTIPLY: return a * b;
      case KILN_SIZE_FLOOR_DIVIDE:
        context_.require(less(Dim(0), b), "its shape rule divides by {}", {b});
        return floor_div(a, b);
      case KILN_SIZE_MIN: return min(a, b);
      case KILN_SIZE_MAX: return max(a, b);
      case KILN_SIZE_SAME: return context_.same(a, b, "the sizes");
      default: context_.reject("its shape rule uses the unknown operation {}", operation);
    }
  }

  Context& context_;
  Shape dims_;
  std::exception_ptr failure_;
};

// The outputs, and then the workspace.
std::vector<Graph::Type> results_of(Context& c, const CustomLauncher& launcher, const std::vector<Operand>& inputs) {
  const CustomOperator& op = launcher.op;
  ShapeCall call(c);
  std::vector<kiln_symbolic_dims> given;
  for (const Operand& input : inputs) {
    if (input.rank() > KILN_MAX_RANK) c.reject("an input has rank {}", input.rank());
    kiln_symbolic_dims& dims = given.emplace_back(kiln_symbolic_dims{input.rank()});
    std::ranges::transform(input.shape, dims.sizes, [&](const Dim& size) { return call.size_of(size); });
  }
  std::vector<kiln_symbolic_dims> made(op.outputs.size(), given[0]);
  call.inputs = given.data();
  call.outputs = made.data();
  call.attributes = launcher.attributes.list().data();
  call.attribute_count = launcher.attributes.list().size();
  if (const char* const failure = op.shape_rule ? op.shape_rule(op.user_data, &call) : nullptr) c.reject("{}", failure);

  std::vector<Graph::Type> results;
  for (const kiln_symbolic_dims& dims : made) {
    if (dims.rank < 0 || dims.rank > KILN_MAX_RANK) c.reject("its shape rule gives the rank {}", dims.rank);
    Shape shape;
    for (const kiln_size size : std::span(dims.sizes, dims.rank)) shape.push_back(c.size(call.dim_of(size), "a size"));
    results.push_back({op.outputs[results.size()], shape});
  }
  results.push_back({DType::U8, {c.size(call.dim_of(call.workspace_bytes), "the workspace")}});
  return results;
}

void lower_launch(Context& c, const CustomOperator& op, const std::vector<Operand>& inputs) {
  const auto launcher = std::make_shared<CustomLauncher>(op, c);
  const std::vector<Operand> outputs = c.add(CustomCall{op.name, launcher}, inputs, results_of(c, *launcher, inputs));
  for (const std::vector<Operand>* operands : {&inputs, &outputs}) {
    for (const Operand& x : *operands)
      launcher->tensors.push_back({nullptr, static_cast<kiln_data_type>(x.type), {x.rank()}});
  }
  for (int number = 0; number < c.output_count(); ++number) c.set_output(number, outputs[number]);
}

void lower_elementwise(Context& c, const CustomOperator& op, const std::vector<Operand>& inputs) {
  Shape shape;
  for (const Operand& input : inputs) shape = c.broadcast(shape, input.shape);
  std::vector<Expr> numbers;
  for (const auto& [name, fallback] : op.attributes) {
    if (!c.has(name) && !fallback) c.reject("attribute {} is missing", name);
    const bool is_integer = c.has(name) && std::holds_alternative<int64_t>(c.node().attributes.at(name));
    numbers.push_back(
        constant(DType::F32, is_integer ? static_cast<float>(c.integer(name)) : c.real(name, fallback.value_or(0))));
  }
  c.set_output(c.map(op.outputs[0], shape, [&](const Index& position) {
    std::vector<Expr> operands;
    for (const Operand& input : inputs) operands.push_back(input.broadcast(position));
    operands.insert(operands.end(), numbers.begin(), numbers.end());
    return custom(op.ptx, op.outputs[0], std::move(operands));
  }));
}

void lower_custom(Context& c) {
  const std::vector<Operand> inputs = c.inputs();
  std::vector<DType> types;
  for (const Operand& input : inputs) types.push_back(input.type);
  const CustomOperator* const op = find_signature(c.node(), types);
  KILN_ASSERT(op != nullptr);
  return op->ptx ? lower_elementwise(c, *op, inputs) : lower_launch(c, *op, inputs);
}

std::optional<std::string> why_not_elementwise(const CustomOperator& op) {
  if (op.outputs.size() != 1 || op.shape_rule) return "with `ptx` it has one output and no shape rule";
  for (const std::vector<DType>* types : {&op.inputs, &op.outputs}) {
    for (const DType type : *types) {
      if (bits_of(compute_type(type)) < 32) return format("`ptx` cannot take or give {}", type);
    }
  }
  const std::string& code = *op.ptx;
  if (code.find("%0") == std::string::npos) return "its `ptx` never sets %0";
  for (size_t at = code.find('%'); at != std::string::npos; at = code.find('%', at + 1)) {
    size_t number = 0;
    std::from_chars(code.data() + at + 1, code.data() + code.size(), number);
    if (number > op.inputs.size() + op.attributes.size())
      return format("its `ptx` uses %{}, which is no operand", number);
  }
  return std::nullopt;
}

CustomOperator checked_copy(const kiln_custom_op& given) {
  if (given.struct_size < sizeof given) fail(ErrorKind::InvalidArgument, "struct_size must be sizeof(kiln_custom_op)");
  CustomOperator op{&required(given.domain, "domain"), &required(given.name, "name")};
  const auto refuse = [&](std::string_view reason) {
    fail(ErrorKind::InvalidArgument, "the custom operator {}::{} is refused: {}", op.domain, op.name, reason);
  };
  if (op.domain.empty() || op.domain.starts_with("ai.onnx") || op.domain == "com.microsoft" || op.domain == "trt" ||
      op.name.empty())
    refuse("it needs a name and a domain of its own");
  if (given.input_count == 0 || given.output_count == 0) refuse("it needs an input and an output");
  if ((given.ptx != nullptr) == (given.launch != nullptr)) refuse("it needs either `ptx` or `launch`");
  for (const kiln_data_type type : required_list(given.input_types, given.input_count, "input_types"))
    op.inputs.push_back(checked_type(type));
  for (const kiln_data_type type : required_list(given.output_types, given.output_count, "output_types"))
    op.outputs.push_back(checked_type(type));
  for (const std::string& item : OptionValue({}, given.attributes ? given.attributes : "", {}).list(", ")) {
    const size_t equals = item.find('=');
    auto& fallback = op.attributes.emplace_back(item.substr(0, equals), std::nullopt).second;
    if (equals == std::string::npos) continue;
    const char* const end = item.data() + item.size();
    const auto read = std::from_chars(item.data() + equals + 1, end, fallback.emplace());
    if (!given.ptx || read.ec != std::errc() || read.ptr != end)
      refuse(format("'{}' is not a default for `ptx`", item));
  }
  op.launch = given.launch;
  op.shape_rule = given.shape_rule;
  op.user_data = given.user_data;
  if (given.ptx) op.ptx = std::make_shared<const std::string>(given.ptx);
  if (const auto reason = op.ptx ? why_not_elementwise(op) : std::nullopt) refuse(*reason);
  return op;
}

void add(CustomOperator op) {
  Registry& own = registry();
  const std::lock_guard lock(own.mutex);
  Registry::Row& entry = own.rows.emplace_back(Registry::Row{op.domain + "::" + op.name});
  std::vector<const CustomOperator*> current = own.current;
  const auto is_namesake = [&](const CustomOperator* other) {
    return other->domain == op.domain && other->name == op.name;
  };
  for (const CustomOperator* other : current) {
    if (!is_namesake(other) || (other->inputs.size() == op.inputs.size() && other->outputs.size() == op.outputs.size()))
      continue;
    fail(ErrorKind::InvalidArgument, "every signature of {} must have {} inputs and {} outputs, as its first has",
         entry.name, other->inputs.size(), other->outputs.size());
  }
  std::erase_if(current, [&](const CustomOperator* other) { return is_namesake(other) && other->inputs == op.inputs; });
  current.push_back(&own.all.emplace_back(op));
  for (const CustomOperator* other : current) {
    for (const auto& attribute : other->attributes) entry.attributes += is_namesake(other) ? attribute.first + " " : "";
  }
  entry.row = {entry.name, 0, Types::Any, kVariadic, kVariadic, entry.attributes, lower_custom, decline};
  add_operator(entry.row);
  own.current = std::move(current);
}

}  // namespace

std::vector<const CustomOperator*> custom_operators() {
  const std::lock_guard lock(registry().mutex);
  return registry().current;
}

void load_custom_op_library(const std::string& path) {
  static constexpr kiln_custom_op_api kApi{sizeof kApi, kiln_register_custom_op, kiln_driver_function};
  const std::lock_guard lock(registry().loading);
  if (!is_absolute_path(path)) {
    fail(ErrorKind::InvalidArgument,
         "a library of custom operators needs an absolute path, since anyone may have put a '{}' in the working "
         "directory",
         path);
  }
  std::string reason;
  void* const library = open_library(path, reason);
  if (!library) fail(ErrorKind::InvalidArgument, "the library of custom operators cannot be loaded: {}", reason);
  if (registry().libraries.contains(library)) return;
  const auto enter =
      reinterpret_cast<decltype(&kiln_register_custom_ops)>(find_symbol(library, "kiln_register_custom_ops"));
  if (!enter) fail(ErrorKind::InvalidArgument, "{} does not export kiln_register_custom_ops", path);
  set_last_error("it gave no reason");
  if (enter(&kApi) != KILN_OK)
    fail(ErrorKind::InvalidArgument, "{} did not register its operators: {}", path, kiln_last_error());
  registry().libraries.insert(library);
}

}  // namespace kiln

kiln_status kiln_register_custom_op(const kiln_custom_op* op) {
  return kiln::status_of([&] { kiln::add(kiln::checked_copy(KILN_ARGUMENT(op))); });
}

kiln_status kiln_load_custom_op_library(const char* path) {
  return kiln::status_of([&] { kiln::load_custom_op_library(KILN_TEXT(path)); });
}
