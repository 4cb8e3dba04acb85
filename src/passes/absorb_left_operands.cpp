#include <algorithm>
#include <map>

#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

// Every block of the product repeats the work, and holds the operand in registers meanwhile.
constexpr int64_t kMostElements = 8192;

// The body of `source`'s one store, if that is the whole left operand of `product`, in the axes row and depth.
std::optional<Expr> as_left_operand(const Graph& graph, const Group& source, const Group& product) {
  const Shape extents{product.extents[kRowAxis], std::get<MatMul>(graph.nodes[product.anchor].primitive).depth};
  if (kiln::product(extents).constant() > kMostElements) return std::nullopt;
  Store store = source.stores[0];
  if (source.kind == Group::Kind::Pointwise && source.extents[0] == kiln::product(extents)) {
    const Index element{flatten(axes_of(extents), extents)};
    store = {store.value, at(store.position, element), store.body.at(element)};
  } else if (source.kind != Group::Kind::Rows || source.extents != extents || store.once_per_row) {
    return std::nullopt;
  }
  const bool is_same = offset_of(graph, store.value, store.position) == offset_of(graph, product.left);
  return is_same ? std::optional(store.body) : std::nullopt;
}

}  // namespace

void absorb_left_operands(const Graph& graph, std::vector<Group>& groups) {
  std::map<ValueId, std::vector<Group*>> products_of;
  for (Group& group : groups) {
    if (group.kind == Group::Kind::Stream) products_of[group.left.id()].push_back(&group);
  }
  if (products_of.empty()) return;
  const std::vector<std::vector<int>> readers = find_readers(graph);
  const std::vector<bool> is_output = find_outputs(graph);

  for (Group& source : groups) {
    const auto found = source.stores.size() == 1 ? products_of.find(source.stores[0].value) : products_of.end();
    if (found == products_of.end() || is_output[found->first]) continue;
    size_t absorbing = 0;
    for (const Group* product : found->second)
      absorbing += as_left_operand(graph, source, *product) ? product->products.size() : 0;
    if (absorbing != readers[found->first].size()) continue;
    for (Group* product : found->second) {
      product->left = *as_left_operand(graph, source, *product);
      product->reductions = source.reductions;
      product->nodes.insert(product->nodes.begin(), source.nodes.begin(), source.nodes.end());
    }
    source.stores.clear();
  }
}

}  // namespace kiln
