#include "model/onnx_functions.hpp"

#include "base/error.hpp"
#include "model/limits.hpp"
#include "model/onnx_fields.hpp"
#include "model/wire.hpp"

namespace kiln {
namespace {

using wire::Field;
using wire::fields_of;

constexpr size_t kMostCopiedBytes = size_t{256} << 20;

}  // namespace

std::string plain_domain(std::string domain) { return domain == "ai.onnx" ? "" : std::move(domain); }

void check_nesting(int depth) {
  if (depth > kMaxNesting)
    fail(ErrorKind::InvalidArgument, "graphs or functions are nested more than {} deep", kMaxNesting);
}

void OnnxFunctions::add(std::string_view function) {
  Key key;
  for (const Field& field : fields_of(function)) {
    if (field.number == onnx::function::kDomain) key[0] = plain_domain(field.text());
    if (field.number == onnx::function::kName) key[1] = field.text();
    if (field.number == onnx::function::kOverload) key[2] = field.text();
  }
  functions_[key] = {function};
}

const std::string_view* OnnxFunctions::find(const ModelNode& node, const std::string& overload) const {
  const auto found = functions_.find({node.domain, node.op_type, overload});
  return found == functions_.end() ? nullptr : &found->second.message;
}

void OnnxFunctions::check_expansion(std::string_view graph) { count_nodes(graph, onnx::graph::kNode, 0); }

int64_t OnnxFunctions::count_nodes(std::string_view holder, uint32_t node_field, int depth) {
  check_nesting(depth);
  int64_t count = 0;
  for (const Field& field : fields_of(holder)) {
    if (field.number == node_field) count += count_with_call_and_bodies(field.bytes(), depth);
    if (count > kMostNodes) fail(ErrorKind::InvalidArgument, "the model has more than {} nodes", kMostNodes);
  }
  return count;
}

int64_t OnnxFunctions::count_with_call_and_bodies(std::string_view node, int depth) {
  int64_t count = 1;
  Key key;
  for (const Field& field : fields_of(node)) {
    if (field.number == onnx::node::kDomain) key[0] = plain_domain(field.text());
    if (field.number == onnx::node::kOpType) key[1] = field.text();
    if (field.number == onnx::node::kOverload) key[2] = field.text();
    if (field.number != onnx::node::kAttribute) continue;
    for (const Field& part : fields_of(field.bytes())) {
      if (part.number == onnx::attribute::kGraph) count += count_nodes(part.bytes(), onnx::graph::kNode, depth + 1);
    }
  }
  const auto called = functions_.find(key);
  if (called == functions_.end()) return count;
  if (Function& function = called->second; function.nodes < 0) {
    function.nodes = 0;  // one that calls itself is refused while it is inlined, if it ever is
    function.nodes = count_nodes(function.message, onnx::function::kNode, depth + 1);
  }
  return count + called->second.nodes;
}

void OnnxFunctions::note_bytes(size_t bytes) {
  copied_bytes_ += bytes;
  if (copied_bytes_ > kMostCopiedBytes) {
    fail(ErrorKind::InvalidArgument, "inlining the model's functions would copy more than {} MiB of nodes",
         kMostCopiedBytes >> 20);
  }
}

void OnnxFunctions::note_copy(const Attribute& attribute) { note_attribute(attribute, 0, 0); }

void OnnxFunctions::note_copy(const Model& body, size_t longer_names_by) { note_model(body, longer_names_by, 0); }

// A graph that is passed to a function ends up deeper than it is written.
void OnnxFunctions::note_model(const Model& model, size_t longer_names_by, int depth) {
  check_nesting(depth);
  const auto note_name = [&](const std::string& name) {
    note_bytes(sizeof(std::string) + name.size() + longer_names_by);
  };
  note_name(model.name);
  for (const ModelValue& input : model.inputs) note_name(input.name);
  for (const ModelValue& output : model.outputs) note_name(output.name);
  for (const auto& [name, tensor] : model.initializers) note_name(name);
  for (const ModelNode& node : model.nodes) {
    for (const std::string* name : {&node.name, &node.domain, &node.op_type}) note_name(*name);
    for (const std::string& name : node.inputs) note_name(name);
    for (const std::string& name : node.outputs) note_name(name);
    for (const auto& [name, attribute] : node.attributes) {
      note_bytes(name.size());
      note_attribute(attribute, longer_names_by, depth);
    }
  }
}

// Copies of a tensor share its elements.
void OnnxFunctions::note_attribute(const Attribute& attribute, size_t longer_names_by, int depth) {
  note_bytes(sizeof attribute);
  if (const auto* text = std::get_if<std::string>(&attribute)) note_bytes(text->size());
  if (const auto* list = std::get_if<std::vector<int64_t>>(&attribute)) note_bytes(list->size() * sizeof(int64_t));
  if (const auto* list = std::get_if<std::vector<float>>(&attribute)) note_bytes(list->size() * sizeof(float));
  if (const auto* texts = std::get_if<std::vector<std::string>>(&attribute)) {
    for (const std::string& text : *texts) note_bytes(sizeof(std::string) + text.size());
  }
  if (const auto* body = std::get_if<std::shared_ptr<const Model>>(&attribute))
    note_model(**body, longer_names_by, depth + 1);
}

}  // namespace kiln
