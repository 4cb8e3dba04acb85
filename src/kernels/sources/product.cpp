#include "kernels/sources/product.hpp"

#include <numeric>

#include <algorithm>

#include "graph/access.hpp"
#include "graph/quantized_weights.hpp"
#include "kernels/loops/summation.hpp"
#include "kernels/sources/narrowed_rows.hpp"
#include "ptx/wgmma.hpp"

namespace kiln {
namespace {

Shape without_channels(Shape sizes) {
  sizes.erase(sizes.begin() + 1);
  return sizes;
}

// With channels last. A value's own strides may be anything along an axis of one element.
Shape pixel_strides(const Value& image) {
  const Shape sizes = without_channels(image.shape);
  Shape strides = without_channels(strides_of(image));
  for (size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] == 1)
      strides[axis] = axis + 1 < sizes.size() ? strides[axis + 1] * sizes[axis + 1] : image.shape[1];
  }
  return strides;
}

}  // namespace

Product::Product(const StepContext& context, size_t anchor)
    : batch(context.group().extents[kBatchAxis]),
      rows(context.group().extents[kRowAxis]),
      columns(context.group().extents[kColumnAxis]) {
  const Graph& graph = context.graph();
  const Node& node = context.anchor(anchor);
  const Index axes = concatenate(axes_of(context.group().extents), Index{0});
  if (const auto* matmul = std::get_if<MatMul>(&node.primitive)) {
    depth = matmul->depth;
    type = matmul->operand_type;
    is_exact = matmul->is_exact || depth.range().max <= kLongestExactDepth;
    if (!context.group().left) left = {matmul->a.id(), offset_of(graph, matmul->a).at(axes)};
    const std::optional<QuantizedWeights> weights = QuantizedWeights::packed_in(graph, *matmul);
    const Expr& elements = weights ? weights->codes : matmul->b;
    right = {elements.id(), offset_of(graph, elements).at(axes)};
    quantized = weights ? matmul : nullptr;
    const DType codes = elements.storage_type();
    const bool is_bare = weights && weights->zero.is_constant(0) && weights->scale.is_constant(1);
    if (is_bare && type == DType::F16 && (codes == DType::F8E4M3 || codes == DType::F8E5M2 || codes == DType::I8))
      right_codes = codes;
    return;
  }
  const Value& input = graph[node.inputs[0]];
  if (std::holds_alternative<ScaledMatMul>(node.primitive)) {
    depth = bytes_for(input.type, input.shape[1]);
    type = DType::U8;
    left = {node.inputs[0], axes[kRowAxis] * depth};
    right = {node.inputs[1], axes[kColumnAxis] * depth};
    return;
  }
  const Shape& weights = graph[node.inputs[1]].shape;
  window = Window{without_channels(graph[node.outputs[0]].shape),
                  without_channels(input.shape),
                  pixel_strides(input),
                  {weights.begin() + 2, weights.end()},
                  weights[1],
                  std::get<Conv>(node.primitive)};
  depth = product(window->size) * window->channels;
  type = input.type;
  is_exact = window->conv.is_exact;
  if (graph[node.inputs[1]].type != type) right_codes = graph[node.inputs[1]].type;
  const auto& computed = context.group().left;
  left = {computed ? computed->source : node.inputs[0], axes[kBatchAxis] * window->channels};
  right = {node.inputs[1], (axes[kBatchAxis] * columns + axes[kColumnAxis]) * depth};
}

std::vector<Product> Product::all_of(const StepContext& context) {
  std::vector<Product> products;
  for (size_t anchor = 0; anchor < context.group().anchors.size(); ++anchor) products.emplace_back(context, anchor);
  return products;
}

bool Product::runs_on_tensor_cores(const StepContext& context) const {
  const Target& target = context.target();
  if (type == DType::F16 || type == DType::I8) return target.tensor_cores;
  if (is_small_float(type)) return target.fp8_mma;
  return type == DType::BF16 ? target.has_bf16_and_tf32() : target.rounds_to_tf32(context.precision()) && !is_exact;
}

std::vector<Sums> Product::ways_to_sum(const StepContext& context) const {
  // A result that is kept wider than F16 may not fit in it.
  const Graph& graph = context.graph();
  const bool has_half_results =
      std::ranges::all_of(graph.nodes, [&](const Node& node) { return graph[node.outputs[0]].type == DType::F16; });
  const bool sums_in_half = context.precision() == Precision::Fp16Accumulate && context.target().tensor_cores &&
                            type == DType::F16 && has_half_results;
  // The product of two activations is kept wide for its digits too: it may be attention's scores.
  const bool needs_digits = !has_half_results && graph[right.value].kind != ValueKind::Weight;
  if (sums_in_half) return {Sums::Half};
  return sums_for(context, may_be_narrowed(context) ? DType::F16 : type, is_exact || needs_digits);
}

bool Product::may_be_narrowed(const StepContext& context) const {
  // A shallower one is bound by memory, and has no second slice that tells chance from underflow.
  constexpr int64_t kLeastDepth = 128;
  const Dim& run = window ? window->channels : depth;
  return type == DType::F32 && context.target().may_use_tf32 && !quantized && depth.is_constant() &&
         depth.constant() >= kLeastDepth && depth.constant() <= kLongestNarrowedRow &&
         run.is_multiple_of(kChunkBytes / size_of(DType::F16)) && (!window || window->conv.last_column_channels == 0);
}

int Product::row_elements() const { return ptx::swizzled_row_elements(type); }

bool Product::streams_weights(const StepContext& context) const {
  constexpr int64_t kFewRows = 1024;
  return !quantized && context.buffer(right.value).kind == Buffer::Kind::Weight && context.typical(rows) <= kFewRows &&
         context.typical(batch * columns * depth) * size_of(type) <= context.machine().l2_bytes / 4;
}

TileOrder::TileOrder(const Product& product, int tile_rows, int tile_columns, const StepContext& context) {
  constexpr int64_t kBandRows = 8;
  const Dim rows = ceil_div(product.rows, tile_rows);
  const Dim columns = ceil_div(product.columns, tile_columns);
  if (context.typical(rows) <= kBandRows ||
      (context.typical(product.rows) < context.typical(product.columns) && !rows.is_constant())) {
    shape_ = {product.batch, 1, columns, rows};
    return;
  }
  const int64_t band = context.typical(columns) > kBandRows ? std::gcd(kBandRows, rows.divisor()) : 1;
  shape_ = {product.batch, floor_div(rows, band), columns, band};
}

void TileOrder::count_reuse(const Product& product, const StepContext& context, Resources& resources) const {
  const double bands = context.count(shape_[1]);
  const double row_bytes =
      context.count(product.window && bands == 1 ? product.window->channels : product.depth) * size_of(product.type);
  resources.reused_bytes = context.count(bands == 1 ? product.rows : product.columns) * row_bytes;
  resources.passes = bands == 1 ? context.count(shape_[2]) : bands;
  resources.prefetches_weights = product.streams_weights(context);
}

TileOrder::Tile TileOrder::locate(KernelWriter& kernel, const ptx::Value& number) const {
  const ptx::Values place = kernel.unflatten(number, shape_);
  return {place[0], (place[1] * kernel.size(shape_[3], number.type()) + place[3]).assume_natural(), place[2]};
}

}  // namespace kiln
