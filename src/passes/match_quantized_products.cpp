// With codes a and b whose zero points are za and zb:
//   sum((a - za) * (b - zb)) == sum(a * b) - za * sum(b - zb) - zb * sum(a)
// Tensor cores compute the first sum. The second is a constant if b is, and the third is not needed if zb is 0.
#include <algorithm>

#include "base/integer.hpp"
#include "passes/dequantized.hpp"
#include "passes/editing.hpp"
#include "passes/passes.hpp"

namespace kiln {
namespace {

constexpr int64_t kLargestBorderTable = 4096;  // in entries for each filter

Expr wide(const Expr& x) { return cast(x, DType::I32); }
Expr integer(int64_t value) { return integer_constant(DType::I32, value); }
bool is_byte(DType type) { return type == DType::I8 || type == DType::U8; }
bool is_fp8(DType type) { return type == DType::F8E4M3 || type == DType::F8E5M2; }

// How many taps of a window hang over one end of an axis.
struct Overhang {
  Overhang(const Dim& distance, int64_t dilation, int64_t taps)
      : count(clamp(ceil_div(distance, dilation), 0, taps)),
        most(std::clamp<int64_t>(upper_bound(count).range().max, 0, taps)) {}

  Dim count;
  int64_t most;
};

class ProductMatcher {
 public:
  ProductMatcher(Graph& graph, Node& node, const Target& target, Precision precision)
      : graph_(graph),
        node_(node),
        target_(target),
        is_strict_(precision == Precision::Strict),
        shape_(graph[node.outputs[0]].shape),
        type_(compute_type(graph[node.outputs[0]].type)) {}

  void match_matmul(const MatMul& matmul) {
    std::optional<Dequantized> a = Dequantized::of(graph_, matmul.a);
    std::optional<Dequantized> b = a ? Dequantized::of(graph_, matmul.b) : std::nullopt;
    if (!b || !is_view(a->codes) || !is_view(b->codes)) return;
    if ((a->parameter_axes() | b->parameter_axes()) >> shape_.size() != 0) return match_blocks(*a, *b, matmul.depth);
    if (!can_multiply(*a, *b, matmul.depth)) return;

    for (Dequantized* side : {&*a, &*b}) {
      if (side->type != DType::U8) continue;
      const ValueId source = side->codes.id();
      const Index position = *position_of(side->codes);
      side->codes = graph_.load(source, axes_of(graph_[source].shape));
      side->codes = graph_.load(stored_codes(*side, graph_[source].shape), position);
    }
    finish(
        MatMul{a->codes, b->codes, matmul.depth, a->type}, {}, *a, *b,
        [&] { return sum_along_depth(wide(b->codes) - b->zero, matmul.depth); },
        [&] { return sum_along_depth(wide(a->codes), matmul.depth); });
  }

  void match_conv(const Conv& conv) {
    const Shape input = graph_[node_.inputs[0]].shape;
    const Shape taps = graph_[node_.inputs[1]].shape;
    std::optional<Dequantized> x = Dequantized::of(graph_, graph_.load(node_.inputs[0], axes_of(input)));
    std::optional<Dequantized> w = Dequantized::of(graph_, graph_.load(node_.inputs[1], axes_of(taps)));
    if (!x || !w || x->parameter_axes() != 0 || w->parameter_axes() > 1) return;
    if (!can_multiply(*x, *w, product(std::span(taps).subspan(1)))) return;
    const std::vector<Overhang> overhangs = overhangs_of(conv, input, taps);
    double entries = 1;
    for (const Overhang& overhang : overhangs) entries *= static_cast<double>(overhang.most + 1);
    if (is_byte(x->type) && entries > kLargestBorderTable) return;

    const ValueId image = stored_codes(*x, input);
    const ValueId weights = stored_codes(*w, taps);
    const Expr centered = wide(graph_.load(weights, axes_of(taps))) - w->zero;
    const Index filter{axes_of(shape_)[1]};
    w->zero = w->zero.at(filter);
    w->factors = {w->scale().at(filter)};
    finish(
        conv, {image, weights}, *x, *w, [&] { return sum_of_taps_inside(centered, taps, overhangs); },
        [&] { return sum_of_window(conv, image, taps); });
  }

 private:
  bool can_multiply(const Dequantized& a, const Dequantized& b, const Dim& depth) const {
    // Tensor cores add up FP8 products with fewer bits than an F32 has.
    if (is_fp8(a.type)) return b.type == a.type && target_.fp8_mma && !is_strict_ && type_ == DType::F32;
    if (!is_byte(a.type) || !is_byte(b.type)) return false;
    if (type_ != DType::F32) return type_ == DType::I32;
    const auto reach = [](const Dequantized& x) {
      return x.zero.is_constant(x.type == DType::U8 ? 128 : 0) ? 128 : 255;
    };
    return depth.range().max <= INT32_MAX / (reach(a) * reach(b));
  }

  // Unsigned bytes become signed ones, so that symmetric weights need no sum over the other operand.
  ValueId stored_codes(Dequantized& x, Shape shape) {
    Expr codes = x.codes;
    if (x.type == DType::U8) {
      codes = wide(codes) - integer(128);
      x.zero = x.zero - integer(128);
      x.type = DType::I8;
    }
    if (is_view(codes) && graph_[codes.id()].shape == shape && position_of(codes) == axes_of(shape)) return codes.id();
    return graph_.add_map(x.type, std::move(shape), [&](const Index&) { return cast(codes, compute_type(x.type)); });
  }

  Expr spread(ValueId value) const { return graph_.load(value, axes_of(graph_[value].shape)); }

  Expr sum_along_depth(const Expr& term, const Dim& depth) {
    return spread(
        graph_.add_node(Reduce{ReduceOp::Sum, {depth}, term}, {}, {{DType::I32, extents_used_by(term, shape_)}})[0]);
  }

  void finish(const Primitive& product, const std::vector<ValueId>& inputs, const Dequantized& a, const Dequantized& b,
              const std::function<Expr()>& sum_of_centered_b, const std::function<Expr()>& sum_of_a) {
    // What is computed before the product can be applied in its epilogue.
    const Expr first = a.zero.is_constant(0) ? a.zero : a.zero * sum_of_centered_b();
    const Expr second = b.zero.is_constant(0) ? b.zero : b.zero * sum_of_a();
    const Expr scale = computed_apart(graph_, a.scale() * b.scale(), shape_);
    Expr total = spread(graph_.add_node(product, inputs, {{is_float(a.type) ? DType::F32 : DType::I32, shape_}})[0]);
    if (!is_float(a.type)) total = total - first - second;
    redefine(graph_, node_, [&](const Index&) { return type_ == DType::F32 ? cast(total, type_) * scale : total; });
  }

  // Before and after, for each spatial axis.
  std::vector<Overhang> overhangs_of(const Conv& conv, const Shape& input, const Shape& taps) const {
    std::vector<Overhang> overhangs;
    for (size_t axis = 0; axis < conv.strides.size(); ++axis) {
      const int64_t size = taps[axis + 2].constant();
      const int64_t dilation = conv.dilations[axis];
      const Dim first = axes_of(shape_)[axis + 2] * conv.strides[axis] - conv.pads[axis];
      overhangs.emplace_back(-first, dilation, size);
      overhangs.emplace_back(first + (size - 1) * dilation - (input[axis + 2] - 1), dilation, size);
    }
    return overhangs;
  }

  // Kernels pad with the code 0 rather than with the zero point, so only the taps inside the input count. A table has
  // their sum for each way in which a window can hang over the borders.
  Expr sum_of_taps_inside(const Expr& weight, const Shape& taps, const std::vector<Overhang>& overhangs) {
    const Shape window(taps.begin() + 2, taps.end());
    const ValueId by_tap =
        graph_.add_reduce(ReduceOp::Sum, DType::I32, concatenate(window, Shape{taps[0]}), {taps[1]},
                          [&](const Index& at, const Index& r) {
                            return weight.at(concatenate(Index{at.back(), r[0]}, std::span(at).first(window.size())));
                          });
    Shape cases;
    Index own_case;
    for (const Overhang& overhang : overhangs) {
      cases.emplace_back(overhang.most + 1);
      own_case.push_back(overhang.most == 0 ? 0 : overhang.count);
    }
    const ValueId table = graph_.add_reduce(
        ReduceOp::Sum, DType::I32, {product(cases), taps[0]}, window, [&](const Index& at, const Index& tap) {
          const Index cut = unflatten(at[0], cases);
          Expr inside = constant(DType::Bool, 1);
          for (size_t axis = 0; axis < window.size(); ++axis)
            inside = inside & less_equal(cut[2 * axis], tap[axis]) & less(tap[axis] + cut[2 * axis + 1], window[axis]);
          return select(inside, graph_.load(by_tap, concatenate(tap, Index{at[1]})), integer(0));
        });
    graph_.values[table].strides = row_major_strides(graph_[table].shape);
    return graph_.load(table, Index{flatten(own_case, cases), axes_of(shape_)[1]});
  }

  Expr sum_of_window(const Conv& conv, ValueId image, Shape taps) {
    Shape shape = shape_;
    shape[1] = taps[0] = conv.groups;
    const ValueId ones = graph_.add_map(DType::I8, taps, [](const Index&) { return integer_constant(DType::I8, 1); });
    Index position = axes_of(shape_);
    position[1] = floor_div(position[1], floor_div(shape_[1], conv.groups));
    return graph_.load(graph_.add_node(conv, {image, ones}, {{DType::I32, shape}})[0], position);
  }

  // ---- Scales that change along the depth

  struct BlockFormat {
    DType scale_type;
    int block;
  };

  // Takes the one factor that uses the depth out of `x`, and gives its codes, if those have the format.
  std::optional<Expr> take_block_scale(Dequantized& x, const BlockFormat& format, const Dim& depth) const {
    const auto rank = static_cast<int>(shape_.size());
    const auto factor = std::ranges::find_if(x.factors, [&](const Expr& each) { return each.uses_axis(rank); });
    const std::optional<Dequantized> scale =
        factor == x.factors.end() ? std::nullopt : Dequantized::of(graph_, *factor);
    if (!scale || scale->type != format.scale_type || !is_view(scale->codes)) return std::nullopt;
    x.factors.erase(factor);
    x.factors.push_back(scale->scale());
    const Dim k = Dim::axis(rank, floor_div(depth, format.block)) * format.block + Dim::axis(rank + 1, format.block);
    const bool fits = !scale->codes.at(concatenate(axes_of(shape_), Index{k})).uses_axis(rank + 1);
    return fits && !x.scale().uses_axis(rank) ? std::optional(scale->codes) : std::nullopt;
  }

  // Tensor cores ignore the sign of a scale.
  Expr with_sign_of(const Expr& scale, const Expr& codes) const {
    const std::optional<Expr> body = inline_load(graph_, scale);
    const bool is_magnitude = body && body->op() == Op::Cast && body->operand(0).op() == Op::Abs;
    if (is_magnitude || scale.storage_type() == DType::F8E8M0) return codes;
    return select(less(scale, constant(DType::F32, 0)), -codes, codes);
  }

  void match_blocks(Dequantized a, Dequantized b, const Dim& depth) {
    // Warpgroups multiply dequantised operands faster than single warps multiply these.
    if (!target_.fp8_mma || target_.warpgroup_mma || is_strict_ || type_ != DType::F32 || a.type != b.type) return;
    if (a.type != DType::F4E2M1 && a.type != DType::F8E4M3) return;
    const BlockFormat format =
        a.type == DType::F4E2M1 ? BlockFormat{DType::F8E4M3, 16} : BlockFormat{DType::F8E8M0, 32};
    if (!depth.is_constant() || !depth.is_multiple_of(format.block)) return;
    const std::optional<Expr> a_scale = take_block_scale(a, format, depth);
    const std::optional<Expr> b_scale = take_block_scale(b, format, depth);
    if (!a_scale || !b_scale) return;
    std::vector<int> roles;
    for (int axis = 0; axis < std::ssize(shape_); ++axis) {
      const bool is_column = b.codes.uses_axis(axis) || b_scale->uses_axis(axis);
      if (is_column && (a.codes.uses_axis(axis) || a_scale->uses_axis(axis))) return;
      roles.push_back(is_column ? kColumnAxis : kRowAxis);
    }

    // A row's scales fill whole words.
    const Dim padded = round_up(depth, 4 * format.block);
    const AxisMerger merger(shape_, roles, 3);
    const auto matrix = [&](const Expr& element, DType type, int role, int step, double padding) {
      const Shape shape{merger.merged_shape()[role], floor_div(padded, step)};
      return graph_.add_map(type, shape, [&](const Index& at) {
        Index merged(3);
        merged[role] = at[0];
        const Dim k = at[1] * step;
        return branch(less(k, depth), element.at(concatenate(merger.split(merged), Index{k})), constant(type, padding));
      });
    };
    const std::vector<ValueId> operands{matrix(with_sign_of(*a_scale, a.codes), a.type, kRowAxis, 1, 0),
                                        matrix(with_sign_of(*b_scale, b.codes), b.type, kColumnAxis, 1, 0),
                                        matrix(*a_scale, format.scale_type, kRowAxis, format.block, 1),
                                        matrix(*b_scale, format.scale_type, kColumnAxis, format.block, 1)};
    const Expr scale = computed_apart(graph_, a.scale() * b.scale(), shape_);
    const ValueId sums =
        graph_.add_node(ScaledMatMul{format.block}, operands, {{DType::F32, merger.merged_shape()}})[0];
    redefine(graph_, node_, [&](const Index& at) { return graph_.load(sums, merger.merge(at)) * scale; });
  }

  Graph& graph_;
  Node& node_;
  const Target& target_;
  bool is_strict_;
  Shape shape_;
  DType type_;
};

}  // namespace

void match_quantized_products(Graph& graph, const Target& target, Precision precision) {
  edit_nodes(graph, [&](Node& node) {
    // Matching replaces the node's primitive, so it gets a copy.
    if (const auto* matmul = std::get_if<MatMul>(&node.primitive)) {
      ProductMatcher(graph, node, target, precision).match_matmul(MatMul(*matmul));
    } else if (const auto* conv = std::get_if<Conv>(&node.primitive)) {
      ProductMatcher(graph, node, target, precision).match_conv(Conv(*conv));
    }
  });
  merge_duplicates(graph);
}

}  // namespace kiln
