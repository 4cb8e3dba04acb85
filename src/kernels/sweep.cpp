#include "kernels/sweep.hpp"

#include <algorithm>

#include "base/integer.hpp"
#include "graph/access.hpp"

namespace kiln {
namespace {

// From a window's first line to its last.
int64_t reach_of(const Graph& graph, const Node& conv) {
  return (graph[conv.inputs[1]].shape[2].constant() - 1) * std::get<Conv>(conv.primitive).dilations[0];
}

class SweepFinder {
 public:
  SweepFinder(const Problem& problem, std::vector<Range> rows)
      : problem_(problem), graph_(problem.graph), rows_(std::move(rows)) {}

  std::vector<Sweep::Access> accesses(bool finishes_columns) && {
    const Group& group = problem_.group;
    const int axis = group.runs_anchors() ? kRowAxis : 0;
    for (const Node& anchor : graph_.nodes) {
      const bool is_conv = std::holds_alternative<Conv>(anchor.primitive);
      if (is_conv) add_windows(anchor);
      for (const ValueId input : std::span(anchor.inputs).subspan(is_conv ? 1 : 0)) add_whole(input);
      for (const Expr& expr : expressions_of(anchor.primitive)) add_loads(expr, axis, rows_);
    }
    if (group.left && group.left->source < 0) {
      for (const Reduction& reduction : group.left->reductions) add_loads(reduction.body, 0, rows_);
      add_loads(group.left->body, 0, rows_);
    }
    for (const Group::Stage& stage : group.stages) {
      if (stage.operand) add_loads(stage.operand, axis, rows_);
    }
    for (const Reduction& reduction : group.reductions) add_loads(reduction.body, axis, rows_);
    for (const Store& store : group.stores) {
      add_loads(store.body, axis, rows_);
      add(store.value, true, offset_of(graph_, store.value, store.position), axis, rows_);
    }
    if (group.columns) {
      for (const ColumnStatistic& statistic : group.columns->statistics) add_loads(statistic.element, axis, rows_);
    }
    if (finishes_columns) add_finished_columns(*group.columns);
    return std::move(accesses_);
  }

 private:
  // Each slab then has whole images.
  void add_finished_columns(const Group::Columns& all) {
    const int64_t width = all.width.constant();
    const int64_t image_rows = floor_div(problem_.group.extents[0], all.images).constant();
    std::vector<Range> columns;
    for (const Range& own : rows_)
      columns.push_back({own.min / image_rows * width, (own.max / image_rows + 1) * width - 1});
    for (const ColumnStatistic& statistic : all.statistics) {
      if (statistic.center) add_loads(statistic.center, 0, columns);
    }
    for (const Store& store : all.stores) {
      add_loads(store.body, 0, columns);
      add(store.value, true, offset_of(graph_, store.value, store.position), 0, columns);
    }
  }

  void add_loads(const Expr& expr, int axis, std::span<const Range> rows) {
    for (const Expr& load : loads_in(expr))
      position_of(load) ? add(load.id(), false, offset_of(graph_, load), axis, rows) : add_whole(load.id());
  }

  void add_whole(ValueId tensor) { add(tensor, false, Dim::axis(1, span_of(graph_[tensor])), 0, rows_); }

  // A position may leave its tensor where a branch guards it.
  void add(ValueId tensor, bool writes, const Dim& offset, int axis, std::span<const Range> rows) {
    if (tensor >= problem_.tensor_count()) return;
    const int64_t bits = bits_of(graph_[tensor].type);
    const int64_t start = graph_[tensor].start_bytes;
    const int64_t last = span_of(graph_[tensor]).constant() - 1;
    auto access = std::ranges::find_if(
        accesses_, [&](const Sweep::Access& each) { return each.tensor == tensor && each.writes == writes; });
    if (access == accesses_.end()) access = accesses_.insert(access, {tensor, writes, {rows.size(), kNoBytes}});
    for (size_t slab = 0; slab < rows.size(); ++slab) {
      Range elements = offset.range_with(axis, rows[slab]);
      elements = {std::max<int64_t>(elements.min, 0), std::min(elements.max, last)};
      if (elements.min > elements.max) continue;
      access->bytes[slab] =
          hull(access->bytes[slab], {start + elements.min * bits / 8, start + ((elements.max + 1) * bits - 1) / 8});
    }
  }

  // A slab's windows are taken to cover whole lines of the input, which are counted through all images.
  void add_windows(const Node& anchor) {
    const auto& conv = std::get<Conv>(anchor.primitive);
    const ValueId image = anchor.inputs[0];
    const Shape& input = graph_[image].shape;
    const Shape& output = graph_[anchor.outputs[0]].shape;
    const int64_t height = input[2].constant();
    const int64_t reach = reach_of(graph_, anchor);
    const auto line_under = [&](int64_t pixel, int64_t tap) {
      const int64_t line = pixel / product(std::span(output).subspan(3)).constant();
      const int64_t own = line % output[2].constant() * conv.strides[0] - conv.pads[0].constant() + tap;
      return line / output[2].constant() * height + std::clamp<int64_t>(own, 0, height - 1);
    };
    const int64_t width = product(std::span(input).subspan(3)).constant();
    std::vector<Range> pixels;
    for (const Range& own : rows_)
      pixels.push_back({line_under(own.min, 0) * width, (line_under(own.max, reach) + 1) * width - 1});

    if (problem_.group.left) return add_loads(problem_.group.left->body, 0, pixels);
    Shape sizes = input;
    sizes.erase(sizes.begin() + 1);
    Index position = unflatten(Dim::axis(0, product(sizes)), sizes);
    position.insert(position.begin() + 1, Dim::axis(1, input[1]));
    add(image, false, offset_of(graph_, image, position), 0, pixels);
  }

  const Problem& problem_;
  const Graph& graph_;
  std::vector<Range> rows_;  // of each slab
  std::vector<Sweep::Access> accesses_;
};

}  // namespace

bool has_constant_sizes(const Problem& problem) {
  const auto is_known = [](const Dim& size) { return size.is_constant() && size.constant() > 0; };
  const auto has_known_pads = [](const Node& anchor) {
    const auto* conv = std::get_if<Conv>(&anchor.primitive);
    return !conv || std::ranges::all_of(conv->pads, &Dim::is_constant);
  };
  const auto has_known_size = [&](const Value& value) {
    return std::ranges::all_of(value.shape, is_known) && is_known(span_of(value));
  };
  return std::ranges::all_of(problem.group.extents, is_known) &&
         std::ranges::all_of(problem.graph.values, has_known_size) &&
         std::ranges::all_of(problem.graph.nodes, has_known_pads);
}

int lines_read_below(const Problem& problem) {
  const Node* anchor = problem.graph.nodes.empty() ? nullptr : &problem.graph.nodes[0];
  const Conv* conv = anchor ? std::get_if<Conv>(&anchor->primitive) : nullptr;
  return conv ? static_cast<int>(std::max<int64_t>(reach_of(problem.graph, *anchor) - conv->pads[0].constant(), 0)) : 0;
}

Sweep sweep_of(const Problem& problem, const Slabs& slabs, int lag) {
  constexpr int64_t kMostSlabs = 512;  // neighbours are joined until there are no more
  const int64_t all_rows = problem.group.extents[problem.group.runs_anchors() ? kRowAxis : 0].constant();
  const int64_t image_rows = slabs.image_rows > 0 ? slabs.image_rows : all_rows;
  const int64_t early_rows = lag == 0 ? 0 : slabs.rows / slabs.lines * lag;
  const int64_t per_image = ceil_div(image_rows + early_rows, slabs.rows);
  const int64_t count = all_rows / image_rows * per_image;
  const auto first_row = [&](int64_t slab) {
    return slab / per_image * image_rows + std::max<int64_t>(slab % per_image * slabs.rows - early_rows, 0);
  };
  const int64_t joined = ceil_div(count, kMostSlabs);

  Sweep sweep{{0}};
  std::vector<Range> rows;
  for (int64_t slab = 0; slab < count; slab += joined) {
    const int64_t end = std::min(slab + joined, count);
    sweep.first_blocks.push_back(end * slabs.blocks);
    rows.push_back({first_row(slab), first_row(end) - 1});
  }
  sweep.accesses = SweepFinder(problem, std::move(rows)).accesses(slabs.finishes_columns);
  return sweep;
}

}  // namespace kiln
