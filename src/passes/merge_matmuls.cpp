#include <algorithm>
#include <map>
#include <utility>

#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

constexpr size_t kMostSiblings = 8;

struct Sibling {
  ValueId product;
  Expr weights;
  Dim columns;
  ValueId biased = -1;  // the map that adds a bias to the product, if that is its only reader
  Expr product_load;    // in that map
  Expr bias;            // in the product's axes
  Dim first_column;
};

struct Family {
  std::vector<Sibling> siblings;
  ValueId merged = -1;
};

class MatMulMerger {
 public:
  explicit MatMulMerger(Graph& graph)
      : graph_(graph),
        is_constant_(find_constants(graph)),
        readers_(find_readers(graph)),
        is_output_(find_outputs(graph)) {}

  void run() {
    for (const Node& node : graph_.nodes) collect(node);
    std::map<ValueId, std::pair<Family*, size_t>> members;
    for (auto& [key, family] : families_) {
      if (family.siblings.size() < 2 || family.siblings.size() > kMostSiblings) continue;
      for (size_t number = 0; number < family.siblings.size(); ++number) {
        members[family.siblings[number].product] = {&family, number};
        members[family.siblings[number].biased] = {&family, number};
      }
    }
    edit_nodes(graph_, [&](Node& node) {
      const auto member = node.outputs.empty() ? members.end() : members.find(node.outputs[0]);
      if (member == members.end()) return;
      Family& family = *member->second.first;
      if (family.merged < 0) merge(family, std::get<MatMul>(node.primitive));
      const Sibling& sibling = family.siblings[member->second.second];
      redefine(graph_, node, [&](const Index& at) {
        // The product itself has no reader left if it had a bias.
        const Index position = node.outputs[0] == sibling.product ? at : *position_of(sibling.product_load);
        return graph_.load(family.merged, Index{0, position[kRowAxis], position[kColumnAxis] + sibling.first_column});
      });
    });
    remove_dead_code(graph_);
  }

 private:
  // The merged product comes where the first sibling was, so it can use only what needs no computing.
  bool is_stored_constant(const Expr& expr) const {
    return is_view(expr) && graph_[expr.id()].kind == ValueKind::Constant;
  }

  // A stored constant, seen through its rounding to a narrower type if it has one.
  std::optional<Expr> stored_weights(const Expr& operand) const {
    const Expr source = inline_load(graph_, operand).value_or(operand);
    if (!is_stored_constant(source) || (source != operand && source.storage_type() != DType::F32)) return std::nullopt;
    return source;
  }

  void collect(const Node& node) {
    const auto* matmul = std::get_if<MatMul>(&node.primitive);
    if (!matmul || !is_view(matmul->a) || is_constant_[matmul->a.id()]) return;
    const std::optional<Expr> weights = stored_weights(matmul->b);
    if (!weights) return;
    const Value& output = graph_[node.outputs[0]];
    if (output.shape[kBatchAxis] != 1 || !output.shape[kColumnAxis].is_constant() || !matmul->depth.is_constant())
      return;

    Sibling sibling{node.outputs[0], *weights, output.shape[kColumnAxis]};
    find_bias(sibling);
    if (has_epilogue(sibling.biased >= 0 ? sibling.biased : sibling.product)) return;
    const Fingerprint key = offset_of(graph_, matmul->a)
                                .fingerprint()
                                .then(matmul->a.id())
                                .then(matmul->depth.fingerprint())
                                .then(output.shape[kRowAxis].fingerprint())
                                .then(static_cast<uint64_t>(output.type));
    families_[key].siblings.push_back(std::move(sibling));
  }

  void find_bias(Sibling& sibling) const {
    if (readers_[sibling.product].size() != 1 || is_output_[sibling.product]) return;
    const Node& reader = graph_.nodes[readers_[sibling.product][0]];
    const auto* map = std::get_if<Map>(&reader.primitive);
    if (!map || map->body.op() != Op::Add || graph_[reader.outputs[0]].type != graph_[sibling.product].type) return;
    Expr product_load = map->body.operand(0);
    Expr bias = map->body.operand(1);
    if (is_stored_constant(product_load)) std::swap(product_load, bias);
    if (!is_view(product_load) || !is_stored_constant(bias)) return;
    if (bias.storage_type() != product_load.storage_type() && bias.storage_type() != DType::F32) return;
    if (offset_of(graph_, bias) != product_load.operand(kColumnAxis).dim()) return;
    const Dim column = Dim::axis(kColumnAxis, sibling.columns);
    sibling.bias = graph_.load(bias.id(), unflatten(column, graph_[bias.id()].shape));
    sibling.biased = reader.outputs[0];
    sibling.product_load = product_load;
  }

  // Merging would cost a kernel where the arithmetic on a product could have been fused into it.
  bool has_epilogue(ValueId value) const {
    if (is_output_[value]) return true;
    return std::any_of(readers_[value].begin(), readers_[value].end(), [&](int reader) {
      const auto* map = std::get_if<Map>(&graph_.nodes[reader].primitive);
      if (!map) return false;
      const std::vector<Expr> loads = loads_in(map->body);
      const Value& output = graph_[graph_.nodes[reader].outputs[0]];
      return readers_[value].size() == 1 && product(output.shape) == product(graph_[value].shape) &&
             std::count_if(loads.begin(), loads.end(), [&](const Expr& load) { return load.id() == value; }) == 1;
    });
  }

  // The expression that picks each sibling's part by column.
  static Expr side_by_side(const Family& family, const Dim& column, const Dim& k, Expr Sibling::* part) {
    Expr all;
    for (auto sibling = family.siblings.rbegin(); sibling != family.siblings.rend(); ++sibling) {
      const Expr& source = (*sibling).*part;
      const Expr own = source ? source.at(Index{0, 0, column - sibling->first_column, k}) : constant(DType::F32, 0);
      const Expr inside = in_range(column - sibling->first_column, sibling->columns);
      all = branch(inside, own, all ? all : constant(DType::F32, 0));
    }
    return all;
  }

  void merge(Family& family, const MatMul& first) {
    Dim columns = 0;
    for (Sibling& sibling : family.siblings) sibling.first_column = std::exchange(columns, columns + sibling.columns);
    const DType type = graph_[family.siblings[0].product].type;
    const Shape shape{1, graph_[family.siblings[0].product].shape[kRowAxis], columns};

    const ValueId weights = graph_.add_map(first.operand_type, {columns, first.depth}, [&](const Index& at) {
      return side_by_side(family, at[0], at[1], &Sibling::weights);
    });
    graph_.values[weights].strides = row_major_strides(graph_[weights].shape);
    const ValueId product = graph_.add_matmul(
        type, shape, first.depth, first.operand_type, [&](const Index&, const Dim&) { return first.a; },
        [&](const Index& at, const Dim& k) { return graph_.load(weights, Index{at[kColumnAxis], k}); });
    family.merged = product;
    if (std::none_of(family.siblings.begin(), family.siblings.end(),
                     [](const Sibling& sibling) { return sibling.biased >= 0; }))
      return;

    const bool has_wide_bias = std::ranges::any_of(family.siblings, [](const Sibling& sibling) {
      return sibling.bias && sibling.bias.storage_type() == DType::F32;
    });
    const ValueId bias = graph_.add_map(has_wide_bias ? DType::F32 : type, {columns}, [&](const Index& at) {
      return side_by_side(family, at[0], 0, &Sibling::bias);
    });
    family.merged = graph_.add_map(type, shape, [&](const Index& at) {
      return graph_.load(product, at) + graph_.load(bias, Index{at[kColumnAxis]});
    });
  }

  Graph& graph_;
  std::vector<bool> is_constant_;
  std::vector<std::vector<int>> readers_;
  std::vector<bool> is_output_;
  std::map<Fingerprint, Family> families_;
};

}  // namespace

void merge_matmuls(Graph& graph) { MatMulMerger(graph).run(); }

}  // namespace kiln
