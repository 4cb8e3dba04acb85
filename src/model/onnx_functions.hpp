#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "model/model.hpp"

namespace kiln {

// The functions of an ONNX file. As they may call each other, a small file can stand for a model of any size, so this
// also keeps count of what they expand to.
class OnnxFunctions {
 public:
  void add(std::string_view function);
  // The message of the function that a node calls, or null.
  const std::string_view* find(const ModelNode& node, const std::string& overload) const;

  // Throws if the graph would have too many nodes or levels once its calls are inlined. It inlines nothing.
  void check_expansion(std::string_view graph);
  // Each is called before such a copy is made, and throws once the copies take too much memory.
  void note_bytes(size_t bytes);
  void note_copy(const Attribute& attribute);
  void note_copy(const Model& body, size_t longer_names_by);

 private:
  using Key = std::array<std::string, 3>;  // domain, name and overload
  struct Function {
    std::string_view message;
    int64_t nodes = -1;
  };

  int64_t count_nodes(std::string_view holder, uint32_t node_field, int depth);
  int64_t count_with_call_and_bodies(std::string_view node, int depth);
  void note_model(const Model& model, size_t longer_names_by, int depth);
  void note_attribute(const Attribute& attribute, size_t longer_names_by, int depth);

  std::map<Key, Function> functions_;
  size_t copied_bytes_ = 0;
};

// Empty for ONNX's own domain, by either of its names.
std::string plain_domain(std::string domain);
// Throws for a graph or a call that lies this deep, if that is beyond the limit.
void check_nesting(int depth);

}  // namespace kiln
