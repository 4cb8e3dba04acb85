#include "kernels/expressions/expression_cost.hpp"

#include <algorithm>
#include <cmath>

#include "graph/access.hpp"
#include "kernels/expressions/expression_writer.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr double kDivisionInstructions = 4;
constexpr int64_t kNeighbours = 8;

double instructions_of(const Dim& index) {
  double instructions = 0;
  for (const Term& term : index.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->axes != 0) instructions += atom->kind == AtomKind::FloorDiv ? kDivisionInstructions : 1;
    }
  }
  return instructions;
}

}  // namespace

ExpressionCost::ExpressionCost(const StepContext& context, Shape extents, const std::array<int, 2>& thread_axes,
                               std::span<const Expr> values, std::span<const Store> stores)
    : context_(context),
      extents_(std::move(extents)),
      thread_axes_(thread_axes),
      lane_axis_(static_cast<int>(extents_.size()) - 1),
      lanes_(static_cast<int>(extents_.back().constant())) {
  std::unordered_set<Fingerprint, Fingerprint::Hasher> seen;
  const auto add = [&](const Expr& part) {
    if (seen.insert(part.fingerprint()).second) add_operation(part);
  };
  for (const Expr& value : values) visit(value, add);
  for (const Store& store : stores) {
    visit(store.body, add);
    add_access(context.graph()[store.value].type, offset_of(context.graph(), store.value, store.position));
  }
}

void ExpressionCost::add_operation(const Expr& part) {
  if (part.op() == Op::Load) {
    // An index that depends on data is a load of its own for each lane that it differs in.
    const bool is_gathered = std::ranges::any_of(
        part.operands(), [&](const Expr& index) { return !index.is_dim() && index.uses_axis(lane_axis_); });
    const Dim offset = offset_of(context_.graph(), part);
    // Neighbours are taken to gather from near each other, as in a warp of an image.
    const Dim own = Dim::axis(thread_axes_[0], extents_[thread_axes_[0]]) * lanes_ + Dim::axis(lane_axis_, lanes_);
    if (!is_gathered) return add_access(part.storage_type(), offset);
    // Where an image is enlarged, lanes read the same pixels.
    Index axes = axes_of(extents_);
    int distinct = 0;
    for (int lane = 0; lane < lanes_; ++lane) {
      axes[lane_axis_] = lane;
      distinct += gathered_.insert(part.at(axes).fingerprint()).second ? 1 : 0;
    }
    return add_access(part.storage_type(), offset + (distinct < lanes_ ? floor_div(own, 2) : own * 2),
                      static_cast<double>(distinct) / lanes_);
  }
  if (part.operands().empty()) return;
  const OpTraits& traits = traits_of(part.op());
  const double copies = part.uses_axis(lane_axis_) || uses_result_from(part, 0) ? lanes_ : 1;
  const bool divides = part.op() == Op::Div || part.op() == Op::Rem;
  // What is made of scalars alone is the same for all of a thread's vectors.
  (part.axes() == 0 && !uses_result_from(part, 0) ? address_instructions_ : instructions_) +=
      copies * (divides ? kDivisionInstructions : traits.instructions) * (bits_of(part.type()) == 64 ? 2 : 1);
  if (traits.kind == OpTraits::Kind::Function) special_functions_ += copies;
}

void ExpressionCost::add_access(DType type, const Dim& offset, double share) {
  const double element_bytes = bits_of(type) / 8.0;
  const int lanes = offset.uses_axis(lane_axis_) ? lanes_ : 1;
  const int length = lanes == 1 ? 1 : vector_length(offset, lane_axis_, lanes);
  Access access{std::ceil(length * element_bytes / kChunkBytes) * lanes / length};
  access.bytes = lanes * element_bytes / access.count;
  access.count *= share;
  bool is_own = true;
  for (size_t side = 0; side < 2; ++side) {
    const int axis = thread_axes_[side];
    const auto slope = [&](const Dim& extent) {
      Shape extents = extents_;
      extents[axis] = extent;
      return offset.uses_axis(axis) ? context_.typical_sizes().slope(offset, extents, axis) * element_bytes : 0;
    };
    // A warp does not see the jumps between images.
    access.steps[side] = slope(std::min(context_.typical(extents_[axis]), kNeighbours));
    is_own = is_own && (slope(extents_[axis]) > 0 || extents_[axis] == 1);
  }
  if (is_own) own_bytes_ += lanes * element_bytes;
  address_instructions_ += access.count + instructions_of(offset);
  instructions_ += access.count + (type == compute_type(type) ? 0 : share * lanes);
  accesses_.push_back(access);
}

Work ExpressionCost::of_warp(int first_threads, int second_threads) const {
  Work work{.instructions = instructions_ + address_instructions_,
            .special_functions = special_functions_ * ptx::kWarpSize};
  for (const Access& access : accesses_) {
    std::array<std::pair<double, int>, 2> sides{{{access.steps[0], first_threads}, {access.steps[1], second_threads}}};
    std::ranges::sort(sides);
    double lines = 1;
    for (const auto& [step, threads] : sides) lines = std::clamp(threads * step / kLineBytes, lines, lines * threads);
    work.local_bytes += access.count * lines * kLineBytes;
  }
  return work;
}

}  // namespace kiln
