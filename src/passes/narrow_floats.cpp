// Expressions compute in fp32 whatever they load, so running in fp16 is a matter of which values are stored in it.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "base/small_float.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"
#include "passes/poles.hpp"

namespace kiln {
namespace {

constexpr float kLargestHalf = 65504;
// Numbers that are all below this would lose bits among fp16's subnormals.
constexpr float kSmallestScale = 0x1p-11F;
// Shallower products gain nothing, and are how models compute coordinates and angles.
constexpr int64_t kLeastDepth = 8;
constexpr std::string_view kOverflow =
    "a value is too large for fp16, in which kiln_precision=fp16 stores it; kiln_precision=auto keeps fp32's range";

enum class Role : uint8_t {
  Neutral,    // a constant or not fp32, which leaves the choice to the values that it is combined with
  Narrow,     // stored in fp16
  Wide,       // stays fp32, like what is made from it, up to the next product
  Statistic,  // a sum, or made from sums alone; as Wide
};

float largest_finite_magnitude(const Tensor& tensor) {
  constexpr uint32_t kInfinity = 0x7f800000;
  uint32_t largest = 0;
  const std::byte* const end = tensor.data.get() + tensor.byte_count();
  for (const std::byte* element = tensor.data.get(); element != end; element += sizeof(float)) {
    uint32_t bits = 0;
    std::memcpy(&bits, element, sizeof bits);
    bits &= ~(uint32_t{1} << 31);
    largest = std::max(largest, bits < kInfinity ? bits : 0);
  }
  return std::bit_cast<float>(largest);
}

// Of codes of up to 8 bits. Scales that are only an exponent could be anything, so those are looked at.
float largest_code(const Value& codes) {
  constexpr int kExponentBias = 127;
  if (codes.type != DType::F8E8M0)
    return is_float(codes.type) ? largest_small_float(codes.type) : std::ldexp(1.0F, bits_of(codes.type));
  if (codes.kind != ValueKind::Constant || codes.tensor.byte_count() == 0) return 0;
  const std::byte largest = std::ranges::max(std::span(codes.tensor.data.get(), codes.tensor.byte_count()));
  return std::ldexp(1.0F, static_cast<int>(largest) - kExponentBias);
}

bool contains(const Expr& expr, const std::function<bool(const Expr&)>& test) {
  bool found = false;
  visit(expr, [&](const Expr& part) { found = found || test(part); });
  return found;
}

// The limits of a Clip do not count.
bool uses_huge_number(const Expr& part) {
  return part.op() != Op::Min && part.op() != Op::Max && is_float(part.type()) &&
         std::ranges::any_of(part.operands(), [](const Expr& operand) {
           const double size = operand.op() == Op::Constant ? std::fabs(operand.scalar().real) : 0;
           return size > kLargestHalf && std::isfinite(size);
         });
}

// Whether moderate operands may give a result beyond fp16's range.
bool may_grow(const Expr& part) {
  switch (part.op()) {
    case Op::Exp:
    case Op::Expm1:
    case Op::Sinh:
    case Op::Cosh:
    case Op::Tan:
    case Op::Rsqrt:
    case Op::Pow: return true;
    case Op::Mul: return part.operand(0) == part.operand(1);
    case Op::Div: return part.operand(1).has_loads();
    default: return false;
  }
}

bool is_bounded(const Expr& expr) {
  const Op op = expr.op();
  return op == Op::Sin || op == Op::Cos || op == Op::Tanh || op == Op::Sigmoid || op == Op::Erf || op == Op::Atan;
}

// Whether a small error in an operand may change the result entirely, as it may in a coordinate or an angle.
bool is_sensitive(const Expr& part) {
  const Op op = part.op();
  if (is_comparison(op))  // `x == max(x)` must see the same x on both sides
    return part.operand(0).has_loads() && part.operand(1).has_loads() && part.operand(0) != part.operand(1);
  return (op == Op::Cast && is_integer(part.type())) || traits_of(op).is_sensitive;
}

class Narrowing {
 public:
  explicit Narrowing(Graph& graph)
      : graph_(graph),
        is_constant_(find_constants(graph)),
        is_output_(find_outputs(graph)),
        cares_(find_care_against_poles(graph)),
        peaks_(graph.values.size()),
        is_exact_(graph.values.size()),
        is_huge_(graph.values.size()),
        is_tiny_(graph.values.size()),
        is_power_(graph.values.size()),
        is_operand_(graph.values.size()),
        roles_(graph.values.size(), Role::Neutral) {}

  void run() {
    for (ValueId id = 0; id < std::ssize(graph_.values); ++id) note_source(id);
    for (const Node& node : graph_.nodes) note_range(node);
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) note_needs(*node);
    edit_nodes(graph_, [&](Node& node) { narrow(node); });
    if (!copies_.empty() || std::ranges::count(roles_, Role::Narrow) > 0) graph_.add_fault(std::string(kOverflow));
  }

 private:
  static bool is_product(const Node& node) {
    return std::holds_alternative<MatMul>(node.primitive) || std::holds_alternative<Conv>(node.primitive);
  }

  static bool is_map_or_reduction(const Node& node) {
    return std::holds_alternative<Map>(node.primitive) || std::holds_alternative<Reduce>(node.primitive);
  }

  bool runs_in_half(const Node& node) const {
    if (!is_product(node) || graph_[node.outputs[0]].type != DType::F32 || is_constant_[node.outputs[0]]) return false;
    if (cares_[node.outputs[0]] >= Care::Computed) return false;
    const auto* matmul = std::get_if<MatMul>(&node.primitive);
    if (matmul && (matmul->operand_type != DType::F32 || matmul->depth.range().max < kLeastDepth ||
                   !is_view(matmul->a) || !is_view(matmul->b))) {
      return false;
    }
    return std::ranges::all_of(values_read_by(node), [&](ValueId id) {
      return (graph_[id].type == DType::F32 || roles_[id] == Role::Narrow) && !is_huge_[id] && !is_tiny_[id] &&
             !is_power_[id];
    });
  }

  void note_source(ValueId id) {
    const Value& value = graph_[id];
    if (value.kind == ValueKind::Constant && bits_of(value.type) <= 8 && value.type != DType::Bool)
      peaks_[id] = largest_code(value);
    if (value.type != DType::F32) return;
    if (value.kind == ValueKind::Input) roles_[id] = Role::Wide;
    if (value.kind != ValueKind::Constant) return;
    const float largest = peaks_[id] = largest_finite_magnitude(value.tensor);
    is_huge_[id] = largest > kLargestHalf;
    is_tiny_[id] = largest > 0 && largest < kSmallestScale;
  }

  // How large dequantised weights can be, or 0. Kernels expand them without the check that stores have.
  float peak_of(const Expr& expr) const {
    if (expr.op() == Op::Load) return peaks_[expr.id()];
    if (expr.op() == Op::Mul && is_float(expr.type())) return peak_of(expr.operand(0)) * peak_of(expr.operand(1));
    if (expr.op() == Op::Constant) return is_float(expr.type()) ? static_cast<float>(std::fabs(expr.scalar().real)) : 0;
    float peak = 0;
    for (const Expr& operand : expr.operands()) peak = std::max(peak, peak_of(operand));
    return peak;
  }

  // A tiny factor makes a tiny result, but a tiny term does not.
  bool gives_tiny_numbers(const Node& node, const std::vector<ValueId>& sources) const {
    const auto is_tiny = [&](ValueId id) -> bool { return is_tiny_[id]; };
    if (is_product(node)) return std::ranges::any_of(sources, is_tiny);
    const auto is_tiny_factor = [&](const Expr& factor) {
      if (factor.op() == Op::Load) return is_tiny(factor.id());
      const double size = factor.op() == Op::Constant ? std::fabs(factor.scalar().real) : 0;
      return size > 0 && size < kSmallestScale;
    };
    const auto shrinks = [&](const Expr& part) {
      return part.op() == Op::Mul && std::ranges::any_of(part.operands(), is_tiny_factor);
    };
    return (!sources.empty() && std::ranges::all_of(sources, is_tiny)) ||
           std::ranges::any_of(expressions_of(node.primitive),
                               [&](const Expr& expr) { return contains(expr, shrinks); });
  }

  bool gives_power(const Expr& expr) const {
    if (expr.op() == Op::Load) return is_power_[expr.id()];
    if (!is_float(expr.type()) || is_bounded(expr) || expr.op() == Op::Log || expr.op() == Op::Log1p) return false;
    if (expr.op() == Op::Pow || (expr.op() == Op::Mul && expr.operand(0) == expr.operand(1))) {
      const Expr base = look_through_views(graph_, expr.operand(0));
      return base.has_loads() && !is_bounded(inline_load(graph_, base).value_or(base));
    }
    return std::ranges::any_of(expr.operands(), [&](const Expr& operand) { return gives_power(operand); });
  }

  // A constant beyond fp16's range marks all that is made from it, until a norm or a softmax has rescaled that.
  void note_range(const Node& node) {
    const std::vector<ValueId> sources = values_read_by(node);
    const auto* reduce = std::get_if<Reduce>(&node.primitive);
    const bool is_map = std::holds_alternative<Map>(node.primitive);
    bool reads_statistic = false;
    bool reads_data = false;
    for (const ValueId id : sources) {
      if (!is_constant_[id]) (roles_[id] == Role::Statistic ? reads_statistic : reads_data) = true;
    }
    const bool rescales = is_map && reads_statistic && reads_data;
    bool is_huge = !rescales && std::ranges::any_of(sources, [&](ValueId id) { return is_huge_[id]; });
    for (const Expr& expr : expressions_of(node.primitive)) is_huge = is_huge || contains(expr, uses_huge_number);
    if (is_map && is_constant_[node.outputs[0]]) {
      const float peak = peaks_[node.outputs[0]] = peak_of(expressions_of(node.primitive)[0]);
      is_huge = is_huge || (peak > kLargestHalf && std::isfinite(peak));
    }
    const bool is_tiny = !rescales && gives_tiny_numbers(node, sources);
    const bool is_power =
        !rescales && (is_product(node) ? std::ranges::any_of(sources, [&](ValueId id) { return is_power_[id]; })
                                       : is_map_or_reduction(node) && gives_power(expressions_of(node.primitive)[0]));
    const bool is_sum = reduce && (reduce->op == ReduceOp::Sum || reduce->op == ReduceOp::Product);
    for (const ValueId output : node.outputs) {
      if (!is_float(graph_[output].type)) continue;
      is_huge_[output] = is_huge;
      is_tiny_[output] = is_tiny;
      is_power_[output] = is_power && !is_constant_[output] && !(is_map && reads_statistic && !reads_data);
      if (is_sum || (is_map && reads_statistic && !reads_data)) roles_[output] = Role::Statistic;
    }
  }

  // Works from the last node to the first. The need for exactness ends at a product, whose sums are fp32 anyway.
  void note_needs(const Node& node) {
    const std::vector<ValueId> sources = values_read_by(node);
    if (runs_in_half(node)) {
      for (const ValueId id : sources) is_operand_[id] = true;
      return;
    }
    if (!is_map_or_reduction(node) || (is_exact_[node.outputs[0]] && is_float(graph_[node.outputs[0]].type))) {
      for (const ValueId id : sources) is_exact_[id] = true;
      return;
    }
    const ValueId output = node.outputs[0];
    const Expr body = expressions_of(node.primitive)[0];
    visit(body, [&](const Expr& part) {
      if (!is_sensitive(part)) return;
      for (const Expr& load : loads_in(part)) is_exact_[load.id()] = true;
    });
    if (is_operand_[output] && std::holds_alternative<Map>(node.primitive) && is_view(body) &&
        product(graph_[body.id()].shape) == product(graph_[output].shape)) {
      is_operand_[body.id()] = true;
    }
  }

  Role role_of(const Node& node, bool is_half_product) const {
    const ValueId output = node.outputs[0];
    const std::vector<ValueId> sources = values_read_by(node);
    const auto reads = [&](Role role) {
      return std::ranges::any_of(sources, [&](ValueId id) { return roles_[id] == role; });
    };
    if (is_output_[output] || is_exact_[output] || is_huge_[output] || is_tiny_[output]) return Role::Wide;
    if (cares_[output] >= Care::Computed || (cares_[output] == Care::Stored && !is_half_product)) return Role::Wide;
    if (is_power_[output] && roles_[output] != Role::Statistic) return Role::Wide;
    if (!is_half_product && !is_map_or_reduction(node)) return Role::Wide;
    if (is_operand_[output]) return Role::Narrow;
    if (is_constant_[output]) return Role::Neutral;
    // The product of two activations, such as attention's scores, is not held to a scale by weights.
    if (is_half_product) {
      return std::ranges::any_of(sources, [&](ValueId id) { return is_constant_[id]; }) ? Role::Narrow : Role::Wide;
    }
    if (roles_[output] == Role::Statistic) return Role::Statistic;
    const bool stays_moderate = reads(Role::Narrow) && !reads(Role::Wide) && !reads(Role::Statistic) &&
                                !contains(expressions_of(node.primitive)[0], may_grow);
    return stays_moderate ? Role::Narrow : Role::Wide;
  }

  ValueId in_half(ValueId id) {
    if (graph_[id].type == DType::F16) return id;
    const auto [entry, is_new] = copies_.try_emplace(id);
    if (is_new)
      entry->second =
          graph_.add_map(DType::F16, graph_[id].shape, [&](const Index& at) { return graph_.load(id, at); });
    return entry->second;
  }

  // Of quantised weights that became fp16. Kernels expand those two at a time only if their scales are fp16 too.
  std::optional<ValueId> block_scales_of(const Node& node) const {
    const auto* map = std::get_if<Map>(&node.primitive);
    if (!map || roles_[node.outputs[0]] != Role::Narrow || !is_constant_[node.outputs[0]] || map->body.op() != Op::Mul)
      return std::nullopt;
    const Expr& scale = map->body.operand(1);
    const bool has_codes = contains(map->body.operand(0), [](const Expr& part) {
      return part.op() == Op::Load && bits_of(part.storage_type()) <= 8;
    });
    const bool is_blocked = is_view(scale) && scale.storage_type() == DType::F32 && std::popcount(scale.axes()) > 1;
    return has_codes && is_blocked ? std::optional(scale.id()) : std::nullopt;
  }

  void narrow(Node& node) {
    const bool is_half_product = runs_in_half(node);
    for (const ValueId output : node.outputs) {
      if (graph_[output].type != DType::F32) continue;
      roles_[output] = role_of(node, is_half_product);
      if (roles_[output] == Role::Narrow) graph_.values[output].type = DType::F16;
    }
    if (is_half_product) {
      for (ValueId& input : node.inputs) input = in_half(input);
      if (auto* matmul = std::get_if<MatMul>(&node.primitive)) matmul->operand_type = DType::F16;
    }
    const std::optional<ValueId> scales = block_scales_of(node);
    for (Expr* expr : expressions_of(node.primitive)) {
      *expr = rewrite(*expr, [&](const Expr& part) {
        if (part.op() != Op::Load) return part;
        return graph_.load(is_half_product || part.id() == scales ? in_half(part.id()) : part.id(),
                           std::vector<Expr>(part.operands().begin(), part.operands().end()));
      });
    }
  }

  Graph& graph_;
  // All by value.
  std::vector<bool> is_constant_;
  std::vector<bool> is_output_;
  std::vector<Care> cares_;
  std::vector<float> peaks_;      // of constants, as far as `peak_of` knows
  std::vector<bool> is_exact_;    // a coordinate or an angle, or what one is made from
  std::vector<bool> is_huge_;     // likely to be above fp16's range
  std::vector<bool> is_tiny_;     // or below it
  std::vector<bool> is_power_;    // such as a power spectrum, whose range is far wider than its signal's
  std::vector<bool> is_operand_;  // of a product that runs in fp16
  std::vector<Role> roles_;
  std::unordered_map<ValueId, ValueId> copies_;
};

}  // namespace

void narrow_floats(Graph& graph) { Narrowing(graph).run(); }

void check_narrowed_stores(const Graph& graph, std::vector<Group>& groups) {
  const auto fault = std::ranges::find(graph.faults, kOverflow);
  if (fault == graph.faults.end()) return;
  const auto guard = [&](Expr& body) {
    if (body.op() != Op::Load || body.storage_type() != DType::F16)
      body = check(body, static_cast<int>(fault - graph.faults.begin()));
  };
  for (Group& group : groups) {
    check_narrowed_stores(graph, group.producer);
    for (Store* store : stores_of(group)) {
      if (graph[store->value].type == DType::F16) guard(store->body);
    }
    if (!group.computes_left_operands()) continue;
    const Node& anchor = graph.nodes[group.anchors[0]];
    const auto* matmul = std::get_if<MatMul>(&anchor.primitive);
    if ((matmul ? matmul->operand_type : graph[anchor.inputs[0]].type) != DType::F16) continue;
    if (group.left) guard(group.left->body);
    for (Group::Stage& stage : group.stages) {
      if (stage.operand) guard(stage.operand);
    }
  }
}

}  // namespace kiln
