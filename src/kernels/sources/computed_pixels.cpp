#include "kernels/sources/computed_pixels.hpp"

#include <algorithm>

#include "graph/access.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kLanes = kChunkBytes / 2;
constexpr int kLaneAxis = 2;

// In the axes image, chunk and lane.
Expr body_of_chunk(const Expr& body, ValueId source, const Dim& images, const Dim& pixels, const Dim& channels) {
  const Index axes = axes_of(Shape{images, floor_div(channels, kLanes), kLanes, pixels});
  return rewrite(body,
                 [&](const Expr& part) {
                   return part.op() == Op::Load && part.id() == source ? result(0, part.type()) : part;
                 })
      .at(Index{axes[0] * pixels + axes[3], axes[1] * kLanes + axes[kLaneAxis]});
}

Expr body_of_chunk(const StepContext& context, const Product& product) {
  const Window& window = *product.window;
  return body_of_chunk(context.group().left->body, product.left.value, window.input[0],
                       kiln::product(std::span(window.input).subspan(1)), window.channels);
}

// The assembler would compute what all pixels share for each of them again. Those parts become the Results from 1 on.
Expr without_shared_parts(const Expr& body, std::vector<Expr>& parts) {
  const std::vector<Expr> safe_loads = unconditional_loads(body);
  const auto is_shared = [&](const Expr& expr) {
    bool shared = expr.op() != Op::Constant;
    visit(expr, [&](const Expr& part) {
      const bool is_guarded = part.op() == Op::Load && std::ranges::count(safe_loads, part) == 0;
      shared = shared && !is_guarded && part.op() != Op::Result && part.op() != Op::Check;
    });
    return shared;
  };
  return rewrite(body, [&](const Expr& expr) {
    if (expr.op() == Op::Result || expr.op() == Op::Load || !uses_result_from(expr, 0)) return expr;
    std::vector<Expr> operands(expr.operands().begin(), expr.operands().end());
    for (Expr& operand : operands) {
      if (!is_shared(operand)) continue;
      auto known = std::ranges::find(parts, operand);
      if (known == parts.end()) known = parts.insert(known, operand);
      operand = result(1 + static_cast<int>(known - parts.begin()), operand.type());
    }
    return expr.with_operands(std::move(operands));
  });
}

}  // namespace

Expr ComputedPixels::source_in(const Graph& graph, const Expr& body, const Value& input) {
  const Dim pixels = product(std::span(input.shape).subspan(2));
  const Index axes = axes_of(Shape{input.shape[0] * pixels, input.shape[1]});
  // Every pixel is copied from it, and one that a branch guards may have fewer.
  const std::vector<Expr> loads = unconditional_loads(body);
  const auto source = std::ranges::find_if(loads, [&](const Expr& load) {
    return load.storage_type() == input.type && offset_of(graph, load) == axes[0] * input.shape[1] + axes[1];
  });
  if (source == loads.end() || bits_of(input.type) != 16 ||
      std::ranges::count(loads_in(body), source->id(), &Expr::id) > 1)
    return {};
  return body_of_chunk(body, source->id(), input.shape[0], pixels, input.shape[1]).uses_axis(3) ? Expr() : *source;
}

ComputedPixels::ComputedPixels(KernelWriter& kernel, const Product& product, const ptx::Value& image,
                               const ptx::Value& chunk)
    : type_(product.type), writer_(kernel, kLaneAxis, kLanes, ptx::Accuracy::Half), site_{{image, chunk}, {{}}} {
  std::vector<Expr> shared;
  body_ = without_shared_parts(unrounded(body_of_chunk(kernel.context(), product), type_), shared);
  for (const Expr& part : shared) site_.results.push_back(writer_.evaluate(part, site_));
}

void ComputedPixels::compute(const ptx::Address& chunk) const {
  ExpressionWriter writer = writer_;
  ExpressionWriter::Site site = site_;
  site.results[0] = ptx::load_vector(chunk, type_, kLanes);
  ptx::store_vector(chunk, type_, writer.evaluate(body_, site));
}

Work ComputedPixels::work_of_chunks(const StepContext& context, const Product& product, double chunks) {
  constexpr double kInstructionsToMove = 36;  // to find, load, widen, round and store a chunk
  Work work{.instructions = kInstructionsToMove, .local_bytes = 2 * kChunkBytes * ptx::kWarpSize};
  visit(body_of_chunk(context, product), [&](const Expr& part) {
    if (part.operands().empty() || !uses_result_from(part, 0)) return;
    work.instructions += kLanes * traits_of(part.op()).instructions;
    if (traits_of(part.op()).kind == OpTraits::Kind::Function) work.special_functions += kLanes * ptx::kWarpSize;
  });
  return work * (chunks / ptx::kWarpSize) + Work{.trips = 1};
}

}  // namespace kiln
