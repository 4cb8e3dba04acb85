#include "graph/group.hpp"

#include <array>

#include "base/format.hpp"

namespace kiln {

std::string to_string(const Group& group) {
  constexpr std::array kKindNames{"pointwise", "rows", "tiles", "stream", "opaque"};
  std::string text = format("{} {} of nodes {}\n", kKindNames[static_cast<size_t>(group.kind)],
                            to_string(group.extents), join(group.nodes));
  int number = 0;
  for (const Reduction& reduction : group.reductions) {
    text += format("  result{} = reduce {} of {}\n", number++, name_of(combiner_of(reduction.op)),
                   reduction.body.to_string());
  }
  if (group.left) text += format("  left = {}\n", group.left.to_string());
  for (const Store& store : group.stores) {
    text += format("  v{}{} = {}\n", store.value, to_string(store.position), store.body.to_string());
  }
  return text;
}

}  // namespace kiln
