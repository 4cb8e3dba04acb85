// The later kernels of a group with statistics of its columns: Rows groups over what each warp or block has gathered.
#include <algorithm>

#include "base/error.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/ranking.hpp"

namespace kiln {
namespace {

constexpr int64_t kSlotsInPiece = 64;

Expr number(double value) { return constant(DType::F32, value); }

class Totals {
 public:
  explicit Totals(StepContext& context)
      : context_(context), columns_(*context.group().columns), graph_{.values = context.graph().values} {
    for (ValueId id = 0; id < std::ssize(graph_.values); ++id) buffers_.push_back(StepContext::buffer_of(id));
    const StepContext::ColumnPartials& partials = context.column_partials();
    slots_ = floor_div(partials.slots, columns_.images);
    const Shape shape{columns_.images, slots_, columns_.width};
    counts_ = add_value(partials.counts, context.group().runs_anchors() ? Shape{shape[0], shape[1]} : shape);
    for (const BufferId buffer : partials.statistics) statistics_.push_back(add_value(buffer, shape));
  }

  // A few columns would leave most of the GPU idle.
  bool is_tall() const {
    constexpr int64_t kMostSlots = 512;
    constexpr int64_t kColumnsOfBlock = 8;
    return context_.typical(slots_) > kMostSlots &&
           context_.typical(columns_.images * columns_.width) < kColumnsOfBlock * context_.machine().processors;
  }

  // Joins the slots piece by piece, and leaves a slot for each piece.
  void shorten() {
    const Shape shape{columns_.images, ceil_div(slots_, kSlotsInPiece), columns_.width};
    Group group{.kind = Group::Kind::Rows, .extents = {product(shape), kSlotsInPiece}};
    const Index axes = axes_of(group.extents);
    const Index piece = unflatten(axes[0], shape);
    const Index place{piece[0], piece[1] * kSlotsInPiece + axes[1], piece[2]};
    const auto count_result = static_cast<int>(has_deviations());
    const auto guarded = [&](const Reduction& reduction) {
      return Reduction{reduction.op,
                       branch(less(place[1], slots_), reduction.body, identity_of(reduction.op, DType::F32))};
    };
    if (has_deviations()) group.reductions.push_back(guarded({ReduceOp::Sum, count_at(place)}));
    for (size_t which = 0; which < statistics_.size(); ++which) {
      const ColumnStatistic& statistic = columns_.statistics[which];
      const Expr mean = statistic.center ? result(count_result + statistic.sum, DType::F32) /
                                               apply(Op::Max, result(0, DType::F32), number(1))
                                         : Expr();
      group.reductions.push_back(guarded(part_at(place, which, mean)));
    }
    std::vector<ValueId> joined;
    for (int which = 0; which < std::ssize(group.reductions); ++which) {
      joined.push_back(add_value(context_.add_scratch(product(shape) * size_of(DType::F32)), shape));
      group.stores.push_back({joined.back(), piece, result(which, DType::F32), true});
    }
    launch(group);
    slots_ = shape[1];
    if (has_deviations()) counts_ = joined[0];
    statistics_.assign(joined.begin() + count_result, joined.end());
  }

  void finish() {
    const Dim& width = columns_.width;
    Group group{.kind = Group::Kind::Rows, .extents = {columns_.images * width, slots_}, .stores = columns_.stores};
    const Index axes = axes_of(group.extents);
    const Index place{floor_div(axes[0], width), axes[1], mod(axes[0], width)};
    for (size_t which = 0; which < statistics_.size(); ++which)
      group.reductions.push_back(part_at(place, which, columns_.statistics[which].center));
    launch(group);
  }

 private:
  bool has_deviations() const {
    return std::ranges::any_of(columns_.statistics, [](const ColumnStatistic& each) { return each.sum >= 0; });
  }

  ValueId add_value(BufferId buffer, const Shape& shape) {
    buffers_.push_back(buffer);
    graph_.values.push_back({DType::F32, shape});
    return static_cast<ValueId>(graph_.values.size()) - 1;
  }

  Expr count_at(const Index& place) const {
    return graph_.load(counts_, std::span(place).first(graph_[counts_].shape.size()));
  }

  // A slot's deviations are from its own mean. They are moved to `center`, unless that is null.
  Reduction part_at(const Index& place, size_t which, const Expr& center) const {
    const ColumnStatistic& statistic = columns_.statistics[which];
    const Expr part = graph_.load(statistics_[which], place);
    if (!center) return {statistic.op, part};
    const Expr count = count_at(place);
    const Expr distance = graph_.load(statistics_[statistic.sum], place) / apply(Op::Max, count, number(1)) - center;
    return {statistic.op, part + select(less(number(0), count), count * (distance * distance), number(0))};
  }

  void launch(const Group& group) {
    const auto [problem, tensors] = pose(graph_, group, context_.settings());
    const Target& target = context_.target();
    StepCode code = generate(*problem, rank_tactics(*problem, target, {}).tactics.at(0).tactic, target);
    std::vector<BufferId> own;
    for (const ValueId id : tensors) own.push_back(buffers_[id]);
    for (const Buffer& extra : std::span(code.buffers).subspan(tensors.size())) {
      KILN_ASSERT(extra.kind == Buffer::Kind::Reports);
      own.push_back(context_.reports());
    }
    replace_buffers(code.launches[0], own);
    context_.add_launch(std::move(code.kernels[0]), std::move(code.launches[0]));
  }

  StepContext& context_;
  const Group::Columns& columns_;
  Graph graph_;
  std::vector<BufferId> buffers_;  // by value
  Dim slots_;                      // of an image
  ValueId counts_ = -1;
  std::vector<ValueId> statistics_;
};

}  // namespace

void add_column_totals(StepContext& context) {
  if (context.column_partials().statistics.empty()) return;
  Totals totals(context);
  if (totals.is_tall()) totals.shorten();
  totals.finish();
}

}  // namespace kiln
