#include <algorithm>
#include <map>
#include <numeric>

#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

constexpr int kLargestBody = 256;  // in subexpressions; bounds compile time and the depth of recursion
constexpr int kDeepestIndex = 8;
constexpr int kCheapBody = 4;         // in operations
constexpr int kLongestStatistic = 8;  // in maps after its reduction
constexpr double kTolerableRepeats = 1.5;

struct Size {
  int subexpressions = 0;
  int operations = 0;
  int index_depth = 0;
};

Size size_of(const Expr& expr) {
  Size size;
  visit(expr, [&](const Expr& part) {
    ++size.subexpressions;
    if (part.op() == Op::Index) size.index_depth = std::max(size.index_depth, part.dim().depth());
    if (!part.operands().empty()) size.operations += traits_of(part.op()).instructions;
  });
  return size;
}

// Whether a map only moves elements, and rounds none.
bool only_moves(const Value& value, const Expr& body) {
  return is_view(body) && (body.storage_type() == value.type || body.type() == value.type);
}

// Whether a map is a box of another tensor, in the same type or a wider one.
bool is_window(const Value& value, const Expr& body) {
  if (!only_moves(value, body)) return false;
  const Index position = *position_of(body);
  const auto is_shifted = [](const Dim& place, const Dim& axis) { return (place - axis).axes() == 0; };
  return std::ranges::equal(position, axes_of(value.shape), is_shifted);
}

// The body in place of a load of its map. Only a window can be read at a position that depends on data.
Expr read_through(const Value& value, const Expr& body, const Expr& reader) {
  if (is_view(reader)) return body.at(*position_of(reader));
  const Index corner = *position_of(body.at(Index(value.shape.size())));
  std::vector<Expr> position;
  for (size_t axis = 0; axis < corner.size(); ++axis)
    position.push_back(reader.operands()[axis] + cast(corner[axis], reader.operands()[axis].type()));
  return load(body.id(), body.storage_type(), std::move(position));
}

// Works from the last node to the first, so that the readers of a map are nodes that stay.
class Inliner {
 public:
  Inliner(Graph& graph, Inlining what, const TypicalSizes& typical)
      : graph_(graph),
        what_(what),
        typical_(typical),
        is_output_(find_outputs(graph)),
        is_constant_(find_constants(graph)),
        readers_(graph.values.size()),
        family_(graph.nodes.size()),
        follows_anchor_(graph.values.size()),
        follows_extreme_(graph.values.size()) {
    std::iota(family_.begin(), family_.end(), 0);
    for (const Node& node : graph.nodes) note_anchor(node);
    for (const Node& node : graph.nodes) note_extreme(node);
  }

  void run() {
    for (int number = static_cast<int>(graph_.nodes.size()); number-- > 0;) {
      const Node& node = graph_.nodes[number];
      bool stays = true;
      if (std::holds_alternative<Map>(node.primitive))
        stays = !inline_into_readers(node) || is_output_[node.outputs[0]];
      if (std::holds_alternative<Reduce>(node.primitive) && !graph_[node.outputs[0]].extreme) join_family(number);
      if (stays) note_reader(number, values_read_by(node));
    }
    remove_dead_code(graph_);
  }

 private:
  double count_of(const Shape& shape) const { return static_cast<double>(typical_(product(shape))); }
  double iterations_of(int node) const { return count_of(loop_extents(graph_, graph_.nodes[node])); }

  void note_reader(int reader, const std::vector<ValueId>& values) {
    for (const ValueId value : values) {
      std::vector<int>& readers = readers_[value];
      if (std::find(readers.begin(), readers.end(), reader) == readers.end()) readers.push_back(reader);
    }
  }

  // A map that is element for element with an anchor's result costs nothing in that anchor's epilogue.
  void note_anchor(const Node& node) {
    if (node.outputs.empty() || expressions_of(node.primitive).empty() != is_product_of_inputs(node.primitive)) return;
    const ValueId output = node.outputs[0];
    bool is_element_for_element = false;
    bool needs_statistic = false;
    Dim gathered = 0;  // a concatenation is shared out among its parts' anchors
    for (const ValueId source : values_read_by(node)) {
      if (!follows_anchor_[source]) continue;
      const bool is_same_size = product(graph_[source].shape) == product(graph_[output].shape);
      is_element_for_element |= is_same_size;
      needs_statistic |= !is_same_size && stems_from_statistic(source);
      gathered += product(graph_[source].shape);
    }
    is_element_for_element |= gathered == product(graph_[output].shape);
    follows_anchor_[output] =
        !std::holds_alternative<Map>(node.primitive) || (is_element_for_element && !needs_statistic);
  }

  // No kernel has the whole of an extreme, so a scalar that is made of one would take a launch.
  void note_extreme(const Node& node) {
    if (node.outputs.size() != 1) return;
    const Value& value = graph_[node.outputs[0]];
    const auto follows = [&](ValueId source) { return follows_extreme_[source]; };
    follows_extreme_[node.outputs[0]] =
        value.extreme || (std::holds_alternative<Map>(node.primitive) && product(value.shape) == 1 &&
                          std::ranges::any_of(values_read_by(node), follows));
  }

  // The statistics of a softmax or a norm share a kernel with the map that applies them.
  void join_family(int number) {
    const std::vector<int>& readers = readers_[graph_.nodes[number].outputs[0]];
    if (readers.empty()) return;
    const int family = family_[readers[0]];
    const bool is_one_family =
        std::all_of(readers.begin(), readers.end(), [&](int reader) { return family_[reader] == family; });
    if (is_one_family && iterations_of(family) == iterations_of(number) &&
        std::holds_alternative<Map>(graph_.nodes[family].primitive)) {
      family_[number] = family;
    }
  }

  std::vector<Expr> loads_of(ValueId value, const Node& reader) const {
    std::vector<Expr> loads;
    for (const Expr& expr : expressions_of(reader.primitive)) {
      for (const Expr& load : loads_in(expr)) {
        if (load.id() == value) loads.push_back(load);
      }
    }
    return loads;
  }

  static bool is_operand_of_tiles(ValueId value, const Node& reader) {
    if (std::holds_alternative<MatMul>(reader.primitive) || carries_state(reader.primitive)) return true;
    const auto* attention = std::get_if<Attention>(&reader.primitive);
    if (!attention) return false;
    for (const Expr* operand : {&attention->query, &attention->key, &attention->value}) {
      const std::vector<Expr> loads = loads_in(*operand);
      if (std::any_of(loads.begin(), loads.end(), [&](const Expr& load) { return load.id() == value; })) return true;
    }
    return false;
  }

  bool can_inline(ValueId value, const Expr& body, const Size& size, const Node& reader) const {
    if (std::find(reader.inputs.begin(), reader.inputs.end(), value) != reader.inputs.end()) return false;
    const Value& stored = graph_[value];
    if (is_operand_of_tiles(value, reader) && (!is_plain_view(stored, body) || !stored.strides.empty())) return false;
    const std::vector<Expr> loads = loads_of(value, reader);
    if (!std::ranges::all_of(loads, is_view) && (is_constant_[value] || !is_window(stored, body))) return false;
    Size total{size.subexpressions * static_cast<int>(loads.size()), 0, size.index_depth};
    for (const Expr& expr : expressions_of(reader.primitive)) total.subexpressions += size_of(expr).subexpressions;
    for (const Expr& load : loads)
      total.index_depth = std::max(total.index_depth, size.index_depth + size_of(load).index_depth);
    const bool has_room = total.subexpressions <= kLargestBody &&
                          values_read_by(reader).size() + values_read_by({Map{body}}).size() <= kMostOperands + 1;
    return (is_view(body) || has_room) && total.index_depth <= kDeepestIndex;
  }

  static bool is_plain_view(const Value& value, const Expr& body) {
    return is_view(body) && body.storage_type() == value.type;
  }

  bool is_statistic(const Expr& body) const {
    const std::vector<Expr> loads = loads_in(body);
    return std::all_of(loads.begin(), loads.end(), [&](const Expr& load) {
      return is_constant_[load.id()] || (follows_anchor_[load.id()] && stems_from_statistic(load.id()));
    });
  }

  bool stems_from_statistic(ValueId value) const {
    for (int step = 0; step < kLongestStatistic; ++step) {
      const Map* map = graph_.producer_as<Map>(value);
      if (!map) break;
      const std::vector<Expr> loads = loads_in(map->body);
      const auto next =
          std::find_if(loads.begin(), loads.end(), [&](const Expr& load) { return follows_anchor_[load.id()]; });
      if (next == loads.end()) return false;
      value = next->id();
    }
    const Reduce* reduce = graph_.producer_as<Reduce>(value);
    if (!reduce) return false;
    const std::vector<Expr> loads = loads_in(reduce->body);
    return std::none_of(loads.begin(), loads.end(), [&](const Expr& load) { return is_constant_[load.id()]; });
  }

  // Copies of a float expression may round differently, and `x == max(x)` must see the same x on both sides.
  static bool is_compared_with_tensor(ValueId value, const Node& reader) {
    bool found = false;
    for (const Expr& expr : expressions_of(reader.primitive)) {
      visit(expr, [&](const Expr& part) {
        if (!is_comparison(part.op()) || !is_float(part.operand(0).type())) return;
        for (const int side : {0, 1}) {
          const Expr& own = part.operand(side);
          const Expr& other = part.operand(1 - side);
          found |= own.op() == Op::Load && own.id() == value && other.has_loads() && other != own;
        }
      });
    }
    return found;
  }

  // Codes take fewer bytes than what they stand for, and little work to dequantise again.
  bool is_dequantizing(ValueId value, const Expr& body, const Size& size) const {
    std::vector<Expr> loads = loads_in(body);
    std::erase_if(loads, [&](const Expr& load) { return is_constant_[load.id()]; });
    return loads.size() == 1 && is_view(loads[0]) && bits_of(loads[0].storage_type()) <= 8 &&
           loads[0].type() != DType::Bool && bits_of(graph_[value].type) > 8 && size.operations <= 2 * kCheapBody;
  }

  // As the squares of a norm's input are. Storing them too would cost more than it saves.
  bool is_cheap_use_of_stored(const Expr& body, const Size& size) const {
    const std::vector<Expr> loads = loads_in(body);
    return size.operations <= kCheapBody && loads.size() == 1 && !readers_[loads[0].id()].empty();
  }

  bool is_worth_inlining(ValueId value, const Expr& body, const Size& size) const {
    const std::vector<int>& readers = readers_[value];
    const double count = count_of(graph_[value].shape);
    std::map<int, double> evaluations;
    bool is_read_by_maps_alone = true;
    for (const int reader : readers) {
      const Node& node = graph_.nodes[reader];
      if (readers.size() > 1 && is_compared_with_tensor(value, node)) return false;
      double& most = evaluations[family_[reader]];
      most = std::max(most, iterations_of(reader) * static_cast<double>(loads_of(value, node).size()));
      is_read_by_maps_alone &= std::holds_alternative<Map>(node.primitive);
    }
    if (is_dequantizing(value, body, size)) return true;
    if (evaluations.size() > 1) return false;
    const bool repeats = evaluations.begin()->second > kTolerableRepeats * count;
    if (!follows_anchor_[value]) return !repeats || size.operations <= kCheapBody;
    if (!repeats) return is_read_by_maps_alone || is_cheap_use_of_stored(body, size);
    return evaluations.begin()->second >= 4 * count && is_statistic(body);
  }

  // Constants are computed once at load, unless they only spread out smaller ones.
  bool is_precomputed(ValueId value, const Expr& body) const {
    if (!is_constant_[value]) return false;
    if (!graph_[value].strides.empty()) return true;
    double read = 0;
    for (const Expr& load : loads_in(body)) read += count_of(graph_[load.id()].shape);
    return !is_view(body) && count_of(graph_[value].shape) <= 2 * read;
  }

  // Profiles name a kernel by its nodes. The limit keeps a long chain's cost linear.
  static void add_origin(Node& reader, const std::string& origin) {
    constexpr size_t kLongest = 400;
    if (origin.empty() || reader.origin.size() + origin.size() > kLongest) return;
    if (reader.origin.find(origin) == std::string::npos) reader.origin = origin + ", " + reader.origin;
  }

  // Whether no reader is left.
  bool inline_into_readers(const Node& node) {
    const ValueId value = node.outputs[0];
    const Expr body = std::get<Map>(node.primitive).body;
    const std::vector<int> readers = readers_[value];
    if (readers.empty()) return true;
    const Size size = size_of(body);
    const bool is_precomputed = this->is_precomputed(value, body);
    const auto is_possible = [&](int number) {
      const Node& reader = graph_.nodes[number];
      const bool runs_at_load = !reader.outputs.empty() && is_constant_[reader.outputs[0]];
      return (!is_precomputed || runs_at_load) && can_inline(value, body, size, reader);
    };

    const bool is_free = only_moves(graph_[value], body) || follows_extreme_[value] ||
                         (!body.has_loads() && size.operations <= 4 * kCheapBody);
    if (what_ == Inlining::Views && !is_free) return false;
    const bool all_possible = std::all_of(readers.begin(), readers.end(), is_possible);
    // A view that must be stored anyway serves all its readers, and its source may then need no storing.
    if (!all_possible && (body.has_loads() && follows_anchor_[value])) return false;
    if (!is_free && (!all_possible || is_output_[value] || !is_worth_inlining(value, body, size))) return false;

    const std::vector<ValueId> sources = values_read_by(node);
    for (const int reader : readers) {
      if (!is_possible(reader)) continue;
      for (Expr* expr : expressions_of(graph_.nodes[reader].primitive)) {
        *expr = rewrite(*expr, [&](const Expr& part) {
          return part.op() == Op::Load && part.id() == value ? read_through(graph_[value], body, part) : part;
        });
      }
      note_reader(reader, sources);
      if (!is_view(body)) add_origin(graph_.nodes[reader], node.origin);
    }
    return all_possible;
  }

  Graph& graph_;
  Inlining what_;
  const TypicalSizes& typical_;
  std::vector<bool> is_output_;
  std::vector<bool> is_constant_;
  std::vector<std::vector<int>> readers_;
  std::vector<int> family_;
  std::vector<bool> follows_anchor_;
  std::vector<bool> follows_extreme_;
};

}  // namespace

void inline_maps(Graph& graph, Inlining what, const TypicalSizes& typical) { Inliner(graph, what, typical).run(); }

}  // namespace kiln
