// A dense block concatenates ever more features, and each would be stored once for every concatenation that has it. A
// convolution of some of a tensor's channels would need a copy of them.
#include <algorithm>
#include <map>
#include <utility>

#include "fusion/fusion.hpp"
#include "graph/access.hpp"
#include "passes/editing.hpp"

namespace kiln {
namespace {

// A kernel may read one part while it writes the next, so those must share no sector of a cache.
constexpr int kSectorBytes = 32;

class Nester {
 public:
  Nester(Graph& graph, std::vector<Group>& groups, bool specialized)
      : graph_(graph),
        groups_(groups),
        specialized_(specialized),
        is_fixed_(find_outputs(graph)),
        readers_(graph.values.size()) {
    for (Group& group : groups) {
      for (const Store& store : group.stores) writers_[store.value].push_back(&group);
      // Totals are stored apart from the rest, so no larger value is known to have them too.
      for (const Store& store : group.columns ? group.columns->stores : std::vector<Store>{})
        is_fixed_[store.value] = true;
      for (const ValueId id : values_read_by(graph, group)) readers_[id].push_back(&group);
    }
  }

  void run() {
    for (const auto& [id, writers] : writers_) {
      if (!is_fixed_[id] && writers[0]->stores.size() > 1) nest_in_concatenation(id);
    }
    for (const Group& group : groups_) {
      if (specialized_ && group.kind == Group::Kind::Pointwise && group.stores.size() == 1) nest_slice(group);
    }
    std::erase_if(groups_,
                  [&](const Group& group) { return group.kind == Group::Kind::Pointwise && group.stores.empty(); });
  }

 private:
  struct Place {
    ValueId whole;
    Dim start;  // in elements
    Shape strides;
  };

  // A start makes a kernel differ from those of other layers, and the app waits while a generic plan compiles.
  bool fits(ValueId part, const Place& place) const {
    const Value& outer = graph_[place.whole];
    const Value& inner = graph_[part];
    if (outer.type != inner.type || is_sub_byte(outer.type) || outer.extreme || outer.kind != ValueKind::Computed ||
        std::ranges::count(graph_.outputs, place.whole) > 0 || !place.start.is_constant() ||
        place.start.constant() < 0 || (place.start != 0 && !specialized_) ||
        !(place.start * size_of(outer.type)).is_multiple_of(kSectorBytes)) {
      return false;
    }
    const Shape& strides = place.strides;
    const Shape own_strides = strides_of(inner);
    for (int axis = 0; axis < inner.rank(); ++axis) {
      const Dim step = own_strides[axis] == 1 && strides[axis] == 1 ? inner.shape[axis] : strides[axis];
      const bool is_aligned = (step * size_of(outer.type)).is_multiple_of(kSectorBytes);
      if (inner.shape[axis] != 1 && ((own_strides[axis] == 1) != (strides[axis] == 1) || !is_aligned)) return false;
    }
    return true;
  }

  std::optional<Place> place_of_twin(const Store& store, const Store& twin) const {
    const Value& outer = graph_[twin.value];
    if (twin.body != store.body || twin.stage != store.stage || outer.rank() != graph_[store.value].rank() ||
        outer.within >= 0) {
      return std::nullopt;
    }
    const Shape strides = strides_of(outer);
    return Place{twin.value, dot(twin.position, strides) - dot(store.position, strides), strides};
  }

  // Whether whatever is stored in `part` also goes there.
  bool is_stored_at(ValueId part, const Place& place) const {
    return std::ranges::all_of(writers_.at(part), [&](const Group* group) {
      return std::ranges::all_of(group->stores, [&](const Store& store) {
        return store.value != part || std::ranges::any_of(group->stores, [&](const Store& twin) {
                 const std::optional<Place> other = place_of_twin(store, twin);
                 return other && other->whole == place.whole && other->start == place.start;
               });
      });
    });
  }

  void nest_in_concatenation(ValueId id) {
    const std::vector<Store>& stores = writers_.at(id)[0]->stores;
    const Store& own = *std::ranges::find(stores, id, &Store::value);
    std::optional<Place> best;
    for (const Store& twin : stores) {
      if (!provably_lt(product(graph_[best ? best->whole : id].shape), product(graph_[twin.value].shape))) continue;
      const std::optional<Place> place = place_of_twin(own, twin);
      if (place && fits(id, *place) && is_stored_at(id, *place)) best = place;
    }
    if (best) nest(id, *best);
  }

  // Nothing unless each axis moves the offset by a stride.
  std::optional<Place> place_of_view(const Shape& shape, const Expr& view) const {
    const Dim offset = offset_of(graph_, view);
    Place place{view.id(), offset.at(Index(shape.size())), {}};
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      Index step(shape.size());
      step[axis] = 1;
      place.strides.push_back(shape[axis] == 1 ? round_up(span_of(graph_[view.id()]), kSectorBytes)
                                               : offset.at(step) - place.start);
      if (!provably_lt(0, place.strides.back())) return std::nullopt;
    }
    return place.start + dot(axes_of(shape), place.strides) == offset ? std::optional(place) : std::nullopt;
  }

  void nest_slice(const Group& copy) {
    constexpr int kLeastShare = 4;  // one in so many elements
    constexpr int kShortLife = 8;   // in groups
    const Store& store = copy.stores[0];
    const Value& slice = graph_[store.value];
    const Map* map = graph_.producer_as<Map>(store.value);
    const Dim& count = copy.extents[0];
    if (is_fixed_[store.value] || !map || !is_view(map->body) || !is_view(store.body) ||
        map->body.id() != store.body.id() || count != product(slice.shape) || readers_[store.value].empty()) {
      return;
    }
    // A small slice must not keep a large source alive for long.
    const Dim all = product(graph_[store.body.id()].shape);
    if (!provably_lt(count, all) ||
        (!provably_le(all, count * kLeastShare) && readers_[store.value].back() - &copy > kShortLife)) {
      return;
    }
    const std::optional<Place> place = place_of_view(slice.shape, map->body);
    if (place && fits(store.value, *place)) nest(store.value, *place);
  }

  bool can_read(const Group& group, ValueId id) const {
    if (!group.runs_anchors() || group.kind == Group::Kind::Chain) return true;
    return std::ranges::all_of(group.anchors, [&](int anchor) {
      const Node& node = graph_.nodes[anchor];
      const bool is_conv = std::holds_alternative<Conv>(node.primitive);
      if (is_conv && group.left) return false;
      if (std::ranges::count(values_read_by(node), id) == 0) return true;
      const auto* matmul = std::get_if<MatMul>(&node.primitive);
      return matmul ? matmul->b.op() == Op::Load && matmul->b.id() != id && matmul->a.op() == Op::Load &&
                          has_aligned_rows(graph_, matmul->a, kDepthAxis)
                    : is_conv && node.inputs[1] != id;
    });
  }

  void nest(ValueId id, const Place& place) {
    Value& value = graph_.values[id];
    const Shape before = std::exchange(value.strides, place.strides);
    if (!std::ranges::all_of(readers_[id], [&](const Group* group) { return can_read(*group, id); })) {
      value.strides = before;
      return;
    }
    value.within = place.whole;
    value.start_bytes = graph_[place.whole].start_bytes + place.start.constant() * size_of(value.type);
    is_fixed_[place.whole] = true;
    for (Group* group : writers_[id]) std::erase_if(group->stores, [&](const Store& each) { return each.value == id; });
  }

  Graph& graph_;
  std::vector<Group>& groups_;
  bool specialized_;
  std::vector<bool> is_fixed_;
  std::map<ValueId, std::vector<Group*>> writers_;
  std::vector<std::vector<const Group*>> readers_;
};

}  // namespace

void nest_values(Graph& graph, std::vector<Group>& groups, bool specialized) {
  Nester(graph, groups, specialized).run();
}

}  // namespace kiln
