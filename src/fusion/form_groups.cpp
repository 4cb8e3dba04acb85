#include <algorithm>

#include "fusion/fusion.hpp"
#include "fusion/pieces.hpp"
#include "passes/editing.hpp"
#include "passes/reduce_loops.hpp"

namespace kiln {
namespace {

constexpr int kDeepestBody = 96;

// The axes of `shape` at which `read` is `wanted`, if it only reorders them. Unlike an inverted offset, this keeps the
// form of `wanted`, from which vectors are proved.
std::optional<Index> permuted(const Shape& shape, const Index& read, const Shape& read_shape, const Index& wanted) {
  if (product(shape) != product(read_shape) || product(shape) == 0) return std::nullopt;
  Index axes(shape.size());
  uint64_t found = 0;
  for (size_t place = 0; place < read.size(); ++place) {
    if (read_shape[place] == 1) continue;
    const Atom* axis = read[place].as_atom();
    if (!axis || axis->kind != AtomKind::Axis || (found & axis->axes) != 0 || shape[axis->id] != read_shape[place])
      return std::nullopt;
    found |= axis->axes;
    axes[axis->id] = wanted[place];
  }
  return axes;
}

// A node joins the last of the groups that it reads from, so the groups' order stays valid.
class Grouper {
 public:
  Grouper(const Graph& graph, bool fuse, const TypicalSizes& typical)
      : graph_(graph),
        fuse_(fuse),
        typical_(typical),
        group_of_(graph.values.size(), -1),
        is_in_pieces_(graph.values.size()),
        is_stored_(find_outputs(graph)) {}

  std::vector<Group> run() {
    for (int number = 0; number < static_cast<int>(graph_.nodes.size()); ++number) {
      const Node& node = graph_.nodes[number];
      if (!node.outputs.empty() && graph_[node.outputs[0]].extreme) {
        settle(number, add(start_extreme(number)), values_read_by(node));
        is_in_pieces_[node.outputs[0]] = true;
        continue;
      }
      int home = fuse_ ? find_home(number) : -1;
      if (home < 0 && fuse_ && share_out(number)) continue;
      if (home < 0) home = add(start(number));
      settle(number, home, values_read_by(node));
      // Later nodes may use the symbols that this one reads.
      if (std::holds_alternative<ReadBack>(node.primitive)) first_open_group_ = home + 1;
    }
    for (Group& group : groups_)
      std::erase_if(group.stores, [&](const Store& store) { return !is_stored_[store.value]; });
    return std::move(groups_);
  }

 private:
  int add(Group group) {
    groups_.push_back(std::move(group));
    return static_cast<int>(groups_.size()) - 1;
  }

  void settle(int number, int home, const std::vector<ValueId>& sources) {
    groups_[home].nodes.push_back(number);
    for (const ValueId output : graph_.nodes[number].outputs) group_of_[output] = std::max(group_of_[output], home);
    for (const ValueId source : sources) {
      if (group_of_[source] != home) is_stored_[source] = true;
    }
  }

  static std::vector<ValueId> sources_of(const Piece& piece) { return values_read_by({Map{piece.body}}); }

  // Kernels that each wrote a few channels of every pixel would each move all of a large image.
  bool share_sectors(std::span<const Piece> pieces) const {
    constexpr int64_t kSectorBytes = 32;
    constexpr int64_t kLargeBytes = 16 << 20;
    const Value& value = graph_[pieces[0].value];
    const Shape strides = strides_of(value);
    const auto is_narrow = [&](const Piece& piece) {
      for (int axis = 0; axis < value.rank() && piece.shape.size() == value.shape.size(); ++axis) {
        if (strides[axis] == 1 && piece.shape[axis] != value.shape[axis])
          return typical_(piece.shape[axis]) * size_of(value.type) < kSectorBytes;
      }
      return false;
    };
    return typical_(product(value.shape)) * size_of(value.type) >= kLargeBytes &&
           std::ranges::all_of(pieces, is_narrow);
  }

  // The parts of a concatenation are written in place by the kernels that make them. One may be left to copy.
  bool share_out(int number) {
    constexpr int64_t kLeastShareInPlace = 4;  // one in so many elements
    const Node& node = graph_.nodes[number];
    if (!std::holds_alternative<Map>(node.primitive) || bits_of(graph_[node.outputs[0]].type) < 8) return false;
    const std::vector<Piece> pieces = cut_into_pieces(graph_, node);
    if (pieces.size() < 2 || share_sectors(pieces)) return false;
    std::vector<int> homes;
    int64_t in_place = 0;
    for (const Piece& piece : pieces) {
      const int last = last_group_of(sources_of(piece));
      homes.push_back(last >= first_open_group_ && join(groups_[last], node, piece) ? last : -1);
      if (homes.back() >= 0) in_place += typical_(product(piece.shape));
    }
    if (std::ranges::count(homes, -1) > 1 ||
        in_place < typical_(product(graph_[node.outputs[0]].shape)) / kLeastShareInPlace) {
      for (const int home : homes) {
        if (home >= 0) groups_[home].stores.pop_back();
      }
      return false;
    }
    for (size_t place = 0; place < pieces.size(); ++place) {
      const int home = homes[place] >= 0 ? homes[place] : add(start_pointwise(number, pieces[place]));
      settle(number, home, sources_of(pieces[place]));
    }
    is_in_pieces_[node.outputs[0]] = true;
    return true;
  }

  // The group that took the node in, or -1.
  int find_home(int number) {
    constexpr int kSiblingReach = 2;
    const Node& node = graph_.nodes[number];
    const int last = last_group_of(values_read_by(node));
    const bool may_join = std::holds_alternative<Map>(node.primitive) || std::holds_alternative<Reduce>(node.primitive);
    if (may_join && last >= first_open_group_ && join(groups_[last], node, whole_piece(graph_, node))) return last;
    const int count = static_cast<int>(groups_.size());
    for (int group = std::max({last, first_open_group_, count - kSiblingReach}); group < count; ++group) {
      if (join_sibling(groups_[group], node)) return group;
    }
    return -1;
  }

  int last_group_of(const std::vector<ValueId>& sources) const {
    int last = -1;
    for (const ValueId source : sources) last = std::max(last, group_of_[source]);
    return last;
  }

  static const Store* find_store(const Group& group, ValueId value) {
    const auto store =
        std::find_if(group.stores.begin(), group.stores.end(), [&](const Store& each) { return each.value == value; });
    return store == group.stores.end() ? nullptr : &*store;
  }

  Group start(int number) const {
    const Node& node = graph_.nodes[number];
    if (std::holds_alternative<Map>(node.primitive)) return start_pointwise(number, whole_piece(graph_, node));
    Group group{Group::Kind::Opaque, {number}};
    if (expressions_of(node.primitive).empty() && !is_product_of_inputs(node.primitive)) return group;

    const ValueId output = node.outputs[0];
    const Shape& shape = graph_[output].shape;
    if (std::holds_alternative<Reduce>(node.primitive)) {
      const ReduceLoops loops(graph_, node, typical_);
      group.kind = Group::Kind::Rows;
      group.extents = {loops.digits.count(loops.kept), loops.digits.count(loops.reduced)};
      group.rows_are_contiguous = loops.rows_are_contiguous;
      const Index axes = axes_of(group.extents);
      const Index position = loops.axes_at(axes[0], axes[1]);
      add_reduction(group, node, position, std::get<Reduce>(node.primitive).body.at(position));
    } else {
      group.kind = Group::Kind::Tiles;
      group.extents = shape;
      Index position = axes_of(shape);
      if (const auto* conv = std::get_if<Conv>(&node.primitive)) {
        Shape pixels = shape;
        pixels.erase(pixels.begin() + 1);
        group.extents = {conv->groups, product(pixels), floor_div(shape[1], conv->groups)};
        const Index axes = axes_of(group.extents);
        position = unflatten(axes[kRowAxis], pixels);
        position.insert(position.begin() + 1, axes[kBatchAxis] * group.extents[kColumnAxis] + axes[kColumnAxis]);
      }
      group.stores = {{output, position, result(0, graph_[output].type)}};
    }
    return group;
  }

  Group start_extreme(int number) const {
    const Node& node = graph_.nodes[number];
    const ReduceLoops loops(graph_, node, typical_);
    Group group{Group::Kind::Pointwise, {number}, {loops.digits.count(loops.reduced)}};
    const Expr body = std::get<Reduce>(node.primitive).body.at(loops.axes_at(0, Dim::axis(0, group.extents[0])));
    group.stores = {{node.outputs[0], Index(graph_[node.outputs[0]].shape.size()), body}};
    return group;
  }

  Group start_pointwise(int number, const Piece& piece) const {
    Group group{Group::Kind::Pointwise, {number}, {product(piece.shape)}};
    const Index axes = pointwise_order(piece, Dim::axis(0, group.extents[0]));
    group.stores = {{piece.value, at(piece.position, axes), piece.body.at(axes)}};
    return group;
  }

  // Follows the output through memory. For a transposition, it goes in patches, so that a block uses all of each
  // cache line that it reads.
  Index pointwise_order(const Piece& piece, const Dim& number) const {
    constexpr int64_t kPatch = 32;
    const Shape& shape = piece.shape;
    const Dim written = offset_of(graph_, piece.value, piece.position);
    const Digits plain(shape, {});
    const std::vector<int> order = plain.slowest_first(written, typical_);
    const std::optional<Expr> load = dominant_load(graph_, piece.body, typical_);
    Shape cuts;
    int read_axis = -1;
    if (load && order.size() > 1 && shape[order.back()].is_multiple_of(kPatch) &&
        offset_of(graph_, *load).uses_axis(order.back())) {
      const Digits read(shape, Shape{offset_of(graph_, *load)});
      read_axis = read.origin[read.slowest_first(offset_of(graph_, *load), typical_).back()];
      if (read_axis != order.back()) cuts = {floor_div(axes_of(shape)[order.back()], kPatch)};
    }
    const Digits digits(shape, cuts);
    std::vector<int> patches = digits.slowest_first(written, typical_);
    if (!cuts.empty())
      std::stable_partition(patches.begin(), patches.end() - 1, [&](int digit) { return digit != read_axis; });
    Index values;
    digits.assign(patches, number, values);
    return at(digits.axes, values);
  }

  void add_reduction(Group& group, const Node& node, const Index& axes, const Expr& body) const {
    const ValueId output = node.outputs[0];
    const Index position(axes.begin(), axes.begin() + graph_[output].rank());
    group.stores.push_back({output, position, result(static_cast<int>(group.reductions.size()), body.type()), true});
    group.reductions.push_back({std::get<Reduce>(node.primitive).op, body});
  }

  // The body at `axes`, with what the group computes in place of loading it; nothing if it needs another element.
  // The axes come from inverting one load, which is thus of the right element even where algebra cannot show it.
  std::optional<Expr> forward(const Group& group, const Expr& body, const Index& axes, bool once_per_row,
                              const Expr& inverted = {}) const {
    bool is_local = true;
    const Expr forwarded = rewrite(body.at(axes), [&](const Expr& part) {
      const Store* store = part.op() == Op::Load ? find_store(group, part.id()) : nullptr;
      if (!store) return part;
      const Shape& shape = graph_[part.id()].shape;
      is_local &=
          !is_in_pieces_[part.id()] && is_view(part) &&
          ((inverted && part == inverted) || flatten(*position_of(part), shape) == flatten(store->position, shape)) &&
          (store->once_per_row || !once_per_row);
      return store->body;
    });
    return is_local && forwarded.depth() <= kDeepestBody ? std::optional(forwarded) : std::nullopt;
  }

  // Other blocks of the kernel write it.
  bool reads_state_of(const Group& group, const Expr& body) const {
    const Node& anchor = graph_.nodes[group.anchors[0]];
    return carries_state(anchor.primitive) && std::ranges::any_of(loads_in(body), [&](const Expr& load) {
             return std::ranges::count(std::span(anchor.outputs).subspan(1), load.id()) > 0;
           });
  }

  // For a Map or a Reduce.
  bool join(Group& group, const Node& node, const Piece& piece) const {
    const auto* reduce = std::get_if<Reduce>(&node.primitive);
    if (group.kind == Group::Kind::Opaque || group.stores.size() >= kMostStores) return false;
    if (reads_state_of(group, piece.body)) return false;
    if (reduce && (group.kind != Group::Kind::Rows || product(reduce->extents) != group.extents[1])) return false;
    const Shape& shape = piece.shape;
    for (const Expr& load : loads_in(piece.body)) {
      const Store* source = find_store(group, load.id());
      if (!source || is_in_pieces_[load.id()] || !is_view(load) || load.axes() >> shape.size() != 0) continue;
      const Shape& source_shape = graph_[load.id()].shape;
      const Loop loop{product(source_shape), flatten(source->position, source_shape)};
      const bool once_per_row = source->once_per_row && product(shape) == loop.count;
      const Loop place =
          group.kind == Group::Kind::Rows ? Loop{group.extents[1], Dim::axis(1, group.extents[1])} : Loop{};
      std::optional<Index> position = permuted(shape, *position_of(load), source_shape, source->position);
      if (!position) {
        position = invert(shape, flatten(*position_of(load), source_shape), loop,
                          source->once_per_row && !once_per_row ? place : Loop{},
                          offset_of(graph_, piece.value, piece.position), typical_);
      }
      if (!position || (reduce && !once_per_row)) continue;

      const Index axes = reduce ? concatenate(*position, place_in_row(node, place.number)) : *position;
      const std::optional<Expr> forwarded = forward(group, piece.body, axes, once_per_row && !reduce, load.at(axes));
      if (!forwarded) continue;
      if (reduce) {
        add_reduction(group, node, axes, *forwarded);
      } else {
        group.stores.push_back({piece.value, at(piece.position, *position), *forwarded, once_per_row});
      }
      return true;
    }
    return false;
  }

  Index place_in_row(const Node& node, const Dim& place) const {
    const Index axes = ReduceLoops(graph_, node, typical_).axes_at(0, place);
    return {axes.begin() + graph_[node.outputs[0]].rank(), axes.end()};
  }

  // Two reductions that walk alike over what one kernel made share a launch, and what both read is read once.
  bool join_sibling(Group& group, const Node& node) const {
    const auto* reduce = std::get_if<Reduce>(&node.primitive);
    if (!reduce || group.kind != Group::Kind::Rows || group.stores.size() >= kMostStores) return false;
    const Node& first = graph_.nodes[group.anchors[0]];
    const std::optional<Expr> load = dominant_load(graph_, reduce->body, typical_);
    const std::optional<Expr> first_load = dominant_load(graph_, std::get<Reduce>(first.primitive).body, typical_);
    if (!load || !first_load || !(offset_of(graph_, *load) - offset_of(graph_, *first_load)).is_constant() ||
        graph_[node.outputs[0]].shape != graph_[first.outputs[0]].shape ||
        reduce->extents != std::get<Reduce>(first.primitive).extents) {
      return false;
    }
    const int source = group_of_[load->id()];
    if (load->id() != first_load->id() && (source < 0 || source != group_of_[first_load->id()])) return false;
    const Index loops = axes_of(group.extents);
    const Index axes = ReduceLoops(graph_, first, typical_).axes_at(loops[0], loops[1]);
    const std::optional<Expr> body = forward(group, reduce->body, axes, false);
    if (body) add_reduction(group, node, axes, *body);
    return body.has_value();
  }

  const Graph& graph_;
  bool fuse_;
  const TypicalSizes& typical_;
  std::vector<int> group_of_;  // the last one that writes each value
  std::vector<bool> is_in_pieces_;
  std::vector<bool> is_stored_;
  std::vector<Group> groups_;
  int first_open_group_ = 0;
};

}  // namespace

std::vector<Group> form_groups(const Graph& graph, bool fuse, const TypicalSizes& typical) {
  return Grouper(graph, fuse, typical).run();
}

}  // namespace kiln
