#include "api/rotary_offset.hpp"

#include "api/option_value.hpp"

namespace kiln {

// What the app has set comes before what a file records.
int rotary_offset_of(const Options& options) {
  for (const auto& [key, text] : options.given) {
    if (key.ends_with(kRotaryOffsetKey)) return OptionValue(key, text, {}).integer(0);
  }
  return 0;
}

Model with_rotary_offset(Model model, int offset) {
  if (offset == 0) return model;
  for (ModelNode& node : model.nodes) {
    if (node.op_type == "GroupQueryAttention")
      node.attributes.try_emplace("multiRotaryCacheConcatOffset", int64_t{offset});
    for (auto& [name, attribute] : node.attributes) {
      if (auto* body = std::get_if<std::shared_ptr<const Model>>(&attribute))
        *body = std::make_shared<const Model>(with_rotary_offset(**body, offset));
    }
  }
  return model;
}

}  // namespace kiln
