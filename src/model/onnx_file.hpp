#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/bytes.hpp"
#include "model/model.hpp"

// ONNX's file format.
namespace kiln {

// Where a tensor's bytes are, if not in the model.
struct ExternalData {
  std::string location;
  uint64_t offset = 0;
  std::optional<uint64_t> length;
};

// Gives all the bytes at a location, or nothing to leave the tensors there without data.
using ExternalSource = std::function<std::optional<Bytes>(const std::string& location)>;
// Maps files in the folder of a model, whose path is empty if it came from memory.
ExternalSource files_beside(const std::string& model_path);

struct OnnxFile {
  Model model;
  std::map<std::string, ModelValue, std::less<>> declared;  // what the file says of values inside the main graph
};

// Tensors share the file's bytes where they can. Constant nodes become initializers, an initializer is never an input,
// and nodes are sorted. A call of one of the model's functions is replaced by its body, unless `is_operator` knows it.
// A tensor of a type that Kiln lacks has no data, and a value that is no tensor has no type.
OnnxFile read_onnx(const Bytes& file, const ExternalSource& external,
                   const std::function<bool(const ModelNode&)>& is_operator = {});

// `place` gives the location of a tensor that is to stay outside the file.
std::string write_onnx(const Model& model, const std::function<std::optional<std::string>(const Tensor&)>& place);

}  // namespace kiln
