#include "fusion/merges.hpp"

#include <algorithm>

#include "graph/access.hpp"
#include "graph/deviation.hpp"
#include "kernels/sources/computed_pixels.hpp"

namespace kiln {
namespace {

constexpr int kDeepestOperand = 160;
constexpr size_t kMostReductions = 6;  // of merged rows, whose elements all stay in registers

const MatMul* matmul_of(const Graph& graph, const Group& group) {
  return group.kind == Group::Kind::Tiles ? std::get_if<MatMul>(&graph.nodes[group.anchors[0]].primitive) : nullptr;
}

// A statistic must be of the elements that later kernels load. Otherwise none of them equals the maximum, and a flat
// image deviates from its own mean.
Expr as_stored(const Graph& graph, const Store& store) {
  const DType type = graph[store.value].type;
  return type == DType::F16 || type == DType::BF16 ? cast(store.body, type) : store.body;
}

// Reductions that do not use each other, and variances whose sums come before them.
std::optional<std::vector<ColumnStatistic>> as_column_statistics(const std::vector<Reduction>& reductions) {
  std::vector<ColumnStatistic> statistics;
  for (const auto& [op, body, stage] : reductions) {
    ColumnStatistic& statistic = statistics.emplace_back(ColumnStatistic{op, body});
    const std::optional<Deviation> deviation = deviation_in(op, body, uint64_t{1} << 1);
    for (int sum = 0; deviation && !deviation->exists && sum + 1 < std::ssize(statistics); ++sum) {
      if (reductions[sum].op == ReduceOp::Sum && reductions[sum].body == deviation->element)
        statistic = {op, deviation->element, deviation->center, sum};
    }
    if (body.type() != DType::F32 || uses_result_from(statistic.element, 0)) return std::nullopt;
  }
  return statistics;
}

// How a group goes through the images whose channels `rows` reduces, in its own axes. Pixels count through all images.
struct Pixels {
  Dim images;
  Dim width;
  Dim pixel;
  Dim column;
};

std::optional<Pixels> pixels_of_product(const Graph& graph, const Group& product, const Group& rows) {
  constexpr int64_t kLargestTile = 256;  // in rows; none may span two images
  if (product.kind != Group::Kind::Tiles || product.left) return std::nullopt;
  const Node& anchor = graph.nodes[product.anchors[0]];
  const MatMul* matmul = matmul_of(graph, product);
  const bool has_known_depth = matmul ? matmul->depth.is_constant() : std::holds_alternative<Conv>(anchor.primitive);
  const Dim& columns = product.extents[kColumnAxis];
  if (!has_known_depth || product.extents[kBatchAxis] != 1 || !columns.is_constant() || columns.constant() < 2)
    return std::nullopt;
  const Dim images = floor_div(rows.extents[0], columns);
  const bool has_own_images = matmul || graph[anchor.outputs[0]].shape[0] == images;
  if (images * rows.extents[1] != product.extents[kRowAxis] || !has_own_images ||
      (images != 1 && !rows.extents[1].is_multiple_of(kLargestTile))) {
    return std::nullopt;
  }
  const Index axes = axes_of(product.extents);
  return Pixels{images, columns, axes[kRowAxis], axes[kColumnAxis]};
}

std::optional<Pixels> pixels_of_stencil(const Graph& graph, const Group& stencil, const Group& rows) {
  constexpr int64_t kLargestWindow = 49;
  const std::vector<Expr> loads = loads_in(rows.reductions[0].body);
  if (stencil.rows_are_contiguous || rows.rows_are_contiguous || stencil.extents[1].range().max > kLargestWindow ||
      !std::ranges::all_of(stencil.stores, &Store::once_per_row) || stencil.extents[0] != product(rows.extents) ||
      loads.empty()) {
    return std::nullopt;
  }
  const Dim offset = offset_of(graph, loads[0]);
  const Dim width = offset.at(Index{0, 1}) - offset.at(Index{0, 0});
  if (!width.is_constant() || width.constant() < 8) return std::nullopt;
  const Dim images = floor_div(rows.extents[0], width);
  const Dim element = Dim::axis(0, stencil.extents[0]);
  return Pixels{images, width, floor_div(element, width), mod(element, width)};
}

std::optional<Group> with_computed_image(const Graph& graph, const Group& source, const Group& conv) {
  const Node& anchor = graph.nodes[conv.anchors[0]];
  const Store& store = source.stores[0];
  const Value& image = graph[anchor.inputs[0]];
  if (source.kind != Group::Kind::Pointwise || store.value != anchor.inputs[0] || !conv.reductions.empty() ||
      source.extents[0] != product(image.shape) ||
      offset_of(graph, store.value, store.position) != Dim::axis(0, source.extents[0])) {
    return std::nullopt;
  }
  const Shape extents{image.shape[0] * product(std::span(image.shape).subspan(2)), image.shape[1]};
  const Expr body = store.body.at(Index{flatten(axes_of(extents), extents)});
  const Expr copied = ComputedPixels::source_in(graph, body, image);
  // An image that is only another view of a tensor shares its buffer, and costs nothing.
  if (!copied || copied == body) return std::nullopt;
  Group merged = conv;
  merged.left = Group::Left{{}, body, copied.id()};
  merged.nodes.insert(merged.nodes.begin(), source.nodes.begin(), source.nodes.end());
  return merged;
}

bool reduces_contiguous_rows(const Group& group) {
  return group.kind == Group::Kind::Rows && group.rows_are_contiguous && !group.columns && !group.reductions.empty();
}

bool share_a_source(const Graph& graph, const Group& first, const Group& second) {
  const std::vector<ValueId> sources = values_read_by(graph, first);
  const std::vector<ValueId> more = values_read_by(graph, second);
  const auto is_shared = [&](ValueId id) {
    return graph[id].kind != ValueKind::Weight && std::ranges::count(sources, id) > 0;
  };
  return std::ranges::any_of(more, is_shared) && sources.size() + more.size() <= kMostOperands;
}

// The store whose very element `load` reads, or null.
const Store* store_read_by(const Graph& graph, std::span<const Store> stores, const Expr& load) {
  const auto store = std::ranges::find_if(stores, [&](const Store& each) {
    return is_view(load) && load.id() == each.value &&
           offset_of(graph, load) == offset_of(graph, each.value, each.position);
  });
  return store == stores.end() ? nullptr : &*store;
}

// Puts `earlier` before the group's own reductions, but for those with which both begin.
Group after_reductions(const std::vector<Reduction>& earlier, Group rows) {
  const auto is_same = [](const Reduction& a, const Reduction& b) { return a.op == b.op && a.body == b.body; };
  const auto common = static_cast<int>(std::ranges::mismatch(earlier, rows.reductions, is_same).in1 - earlier.begin());
  const int added = static_cast<int>(earlier.size()) - common;
  for (Expr* expr : expressions_of(rows)) {
    *expr = rewrite(*expr, [&](const Expr& part) {
      return part.op() == Op::Result && part.id() >= common ? result(part.id() + added, part.type()) : part;
    });
  }
  rows.reductions.insert(rows.reductions.begin() + common, earlier.begin() + common, earlier.end());
  return rows;
}

// Each of the rows repeats the reductions of the source's only one.
std::optional<Group> with_computed_row(const Graph& graph, const Group& source, const Group& rows) {
  if (!reduces_contiguous_rows(source) || !reduces_contiguous_rows(rows) || source.stores.size() != 1 ||
      source.stores[0].once_per_row || source.extents != Shape{1, rows.extents[1]} ||
      !std::ranges::all_of(rows.stores, &Store::once_per_row) ||
      source.reductions.size() + rows.reductions.size() > kMostReductions) {
    return std::nullopt;
  }
  const Index axes{0, Dim::axis(1, rows.extents[1])};
  std::vector<Reduction> earlier = source.reductions;
  for (Reduction& reduction : earlier) reduction.body = reduction.body.at(axes);
  const Store& store = source.stores[0];
  const Dim offset = offset_of(graph, store.value, at(store.position, axes));
  const Expr element = store.body.at(axes);

  Group merged = after_reductions(earlier, rows);
  for (Reduction& reduction : merged.reductions) {
    reduction.body = rewrite(reduction.body, [&](const Expr& part) {
      return is_view(part) && part.id() == store.value && offset_of(graph, part) == offset ? element : part;
    });
  }
  merged.nodes.insert(merged.nodes.begin(), source.nodes.begin(), source.nodes.end());
  return values_read_by(graph, merged).size() <= kMostOperands ? std::optional(std::move(merged)) : std::nullopt;
}

}  // namespace

std::optional<Group> appended(const Graph& graph, Group first, const Group& second, const Index& axes) {
  if (second.columns) return std::nullopt;
  if (first.stores.size() + second.stores.size() > (first.stages.empty() ? 1 : 2) * kMostStores) return std::nullopt;
  const auto results = static_cast<int>(first.anchors.size() + first.reductions.size());
  const std::vector<Store> known = first.stores;
  bool is_local = true;
  const auto forwarded = [&](const Expr& body, bool once_per_row) {
    return rewrite(axes.empty() ? body : body.at(axes), [&](const Expr& part) {
      if (part.op() == Op::Result) return result(results + part.id(), part.type());
      if (part.op() != Op::Load || std::ranges::count(known, part.id(), &Store::value) == 0) return part;
      const Store* store = store_read_by(graph, known, part);
      is_local = is_local && store && !once_per_row;
      return is_local ? store->body : part;
    });
  };
  const int last_stage = std::max(static_cast<int>(first.stages.size()) - 1, 0);
  for (const Reduction& reduction : second.reductions)
    first.reductions.push_back({reduction.op, forwarded(reduction.body, false), last_stage + reduction.stage});
  for (const Store& store : second.stores) {
    first.stores.push_back({store.value, axes.empty() ? store.position : at(store.position, axes),
                            forwarded(store.body, store.once_per_row), store.once_per_row, last_stage + store.stage});
  }
  for (const Group::Stage& stage : second.stages) {
    if (stage.products > 0) first.stages.push_back(stage);
    if (stage.operand) first.stages.back().operand = forwarded(stage.operand, false);
    if (stage.operand && first.stages.back().operand.depth() > kDeepestOperand) return std::nullopt;
  }
  first.nodes.insert(first.nodes.end(), second.nodes.begin(), second.nodes.end());
  return is_local ? std::optional(std::move(first)) : std::nullopt;
}

void drop_stores(const Graph& graph, Group& group, const std::function<bool(const Store&)>& is_unread) {
  for (const Store& store : group.stores) {
    if (!is_unread(store)) continue;
    const Expr body = store.body;
    const Expr stored = as_stored(graph, store);
    for (Expr* expr : stored == body ? std::vector<Expr*>{} : expressions_of(group))
      *expr = rewrite(*expr, [&](const Expr& part) { return part == stored ? body : part; });
  }
  std::erase_if(group.stores, is_unread);
}

std::optional<Group> with_sibling_product(const Graph& graph, const Group& first, const Group& second) {
  const MatMul* a = matmul_of(graph, first);
  const MatMul* b = matmul_of(graph, second);
  const auto is_plain = [](const Group& group) { return group.reductions.empty() && !group.left && !group.columns; };
  if (!a || !b || !is_plain(first) || !is_plain(second) || first.extents != second.extents || a->a != b->a ||
      a->depth != b->depth || a->operand_type != b->operand_type || a->is_exact != b->is_exact) {
    return std::nullopt;
  }
  // The second product cannot wait for the first one's results.
  for (const ValueId operand : values_read_by(graph.nodes[second.anchors[0]])) {
    if (std::ranges::count(first.stores, operand, &Store::value) > 0) return std::nullopt;
  }
  std::optional<Group> merged = appended(graph, first, second, axes_of(first.extents));
  if (merged) merged->anchors.insert(merged->anchors.end(), second.anchors.begin(), second.anchors.end());
  return merged;
}

std::optional<Group> with_sibling_map(const Graph& graph, const Group& first, const Group& second) {
  if (first.kind != Group::Kind::Pointwise || second.kind != Group::Kind::Pointwise || first.extents != second.extents)
    return std::nullopt;
  // Otherwise they may walk in different orders. A view may share its source's buffer, and then costs nothing.
  const auto is_in_order = [&](const Store& store) {
    return !is_view(store.body) && offset_of(graph, store.value, store.position) == Dim::axis(0, first.extents[0]);
  };
  if (!std::ranges::all_of(first.stores, is_in_order) || !std::ranges::all_of(second.stores, is_in_order))
    return std::nullopt;
  return share_a_source(graph, first, second) ? appended(graph, first, second, {}) : std::nullopt;
}

std::optional<Group> with_sibling_rows(const Graph& graph, const Group& first, const Group& second) {
  if (!reduces_contiguous_rows(first) || !reduces_contiguous_rows(second) || first.extents != second.extents ||
      first.stores.size() + second.stores.size() > kMostStores ||
      first.reductions.size() + second.reductions.size() > kMostReductions) {
    return std::nullopt;
  }
  const auto reads_first = [&](const Group& group) {
    return std::ranges::any_of(values_read_by(graph, group),
                               [&](ValueId id) { return std::ranges::count(first.stores, id, &Store::value) > 0; });
  };
  if (!reads_first(second) && !share_a_source(graph, first, second)) return std::nullopt;
  Group merged = after_reductions(first.reductions, second);
  for (Expr* expr : expressions_of(merged)) {
    *expr = rewrite(*expr, [&](const Expr& part) {
      const Store* store = store_read_by(graph, first.stores, part);
      return store ? as_stored(graph, *store) : part;
    });
  }
  merged.stores.insert(merged.stores.begin(), first.stores.begin(), first.stores.end());
  merged.nodes.insert(merged.nodes.begin(), first.nodes.begin(), first.nodes.end());
  if (reads_first(merged) || values_read_by(graph, merged).size() > kMostOperands) return std::nullopt;
  return merged;
}

std::optional<Group> with_row_statistics(const Graph& graph, const Group& product, const Group& rows) {
  if (product.kind != Group::Kind::Tiles || rows.kind != Group::Kind::Rows || !product.reductions.empty() ||
      product.columns || (product.left && product.left->source >= 0))
    return std::nullopt;
  const Shape& extents = product.extents;
  if (rows.extents != Shape{extents[kBatchAxis] * extents[kRowAxis], extents[kColumnAxis]}) return std::nullopt;
  // With no columns no block would run, yet each row still has its statistics.
  if (extents[kColumnAxis].range().min == 0) return std::nullopt;
  const Index axes = axes_of(extents);
  return appended(graph, product, rows, {axes[kBatchAxis] * extents[kRowAxis] + axes[kRowAxis], axes[kColumnAxis]});
}

std::optional<Group> with_column_statistics(const Graph& graph, const Group& product, const Group& rows) {
  if (rows.kind != Group::Kind::Rows || rows.columns || !std::ranges::all_of(rows.stores, &Store::once_per_row))
    return std::nullopt;
  const std::optional<std::vector<ColumnStatistic>> statistics = as_column_statistics(rows.reductions);
  if (!statistics) return std::nullopt;
  const std::optional<Pixels> pixels = product.kind == Group::Kind::Rows ? pixels_of_stencil(graph, product, rows)
                                                                         : pixels_of_product(graph, product, rows);
  if (!pixels) return std::nullopt;
  const auto& [images, width, pixel, column] = *pixels;
  if (images * width != rows.extents[0] || images.range().min == 0 ||
      (product.columns && (product.columns->images != images || product.columns->width != width))) {
    return std::nullopt;
  }

  const Dim image = images == 1 ? Dim(0) : floor_div(pixel, rows.extents[1]);
  Group elements{Group::Kind::Rows};
  for (const ColumnStatistic& statistic : *statistics) elements.reductions.push_back({statistic.op, statistic.element});
  Group rounding = product;
  for (Store& store : rounding.stores) store.body = as_stored(graph, store);
  const std::optional<Group> forwarded =
      appended(graph, rounding, elements, {image * width + column, pixel - image * rows.extents[1]});
  if (!forwarded) return std::nullopt;

  Group merged = product;
  Group::Columns& all = merged.columns ? *merged.columns : merged.columns.emplace(Group::Columns{images, width});
  const auto earlier = static_cast<int>(all.statistics.size());
  const std::vector<ValueId> written = values_written_by(graph, product);
  bool is_local = true;
  const auto renumbered = [&](const Expr& expr) {
    return rewrite(expr, [&](const Expr& part) {
      is_local = is_local && (part.op() != Op::Load || std::ranges::count(written, part.id()) == 0);
      return part.op() == Op::Result ? result(earlier + part.id(), part.type()) : part;
    });
  };
  auto element = forwarded->reductions.begin() + std::ssize(product.reductions);
  for (const ColumnStatistic& statistic : *statistics) {
    renumbered(element->body);
    all.statistics.push_back({statistic.op, element++->body, statistic.center ? renumbered(statistic.center) : Expr(),
                              statistic.center ? earlier + statistic.sum : -1});
  }
  for (const Store& store : rows.stores)
    all.stores.push_back({store.value, store.position, renumbered(store.body), true});
  merged.nodes.insert(merged.nodes.end(), rows.nodes.begin(), rows.nodes.end());
  return is_local ? std::optional(std::move(merged)) : std::nullopt;
}

std::optional<Group> with_computed_elements(const Graph& graph, const Group& source, const Group& rows) {
  if (source.kind != Group::Kind::Pointwise || source.stores.size() != 1 || rows.kind != Group::Kind::Rows ||
      !rows.rows_are_contiguous || rows.columns || rows.reductions.empty() || rows.stores.size() >= kMostStores) {
    return std::nullopt;
  }
  const Store& store = source.stores[0];
  const Dim& count = source.extents[0];
  // A view may share its source's buffer, and then costs nothing.
  if (is_view(store.body) || !count.is_constant() || count == 0 || count != product(rows.extents) ||
      offset_of(graph, store.value, store.position) != Dim::axis(0, count)) {
    return std::nullopt;
  }
  const std::vector<Expr> loads = unconditional_loads(rows.reductions[0].body);
  const auto load = std::ranges::find(loads, store.value, &Expr::id);
  if (load == loads.end() || !is_view(*load)) return std::nullopt;
  const Dim offset = offset_of(graph, *load);
  if (!invert(rows.extents, offset, {count, Dim::axis(0, count)}, {}, offset, TypicalSizes(graph.symbols.size())))
    return std::nullopt;

  const Store own{store.value, *position_of(*load), store.body.at(Index{offset})};
  Group merged = rows;
  for (Expr* expr : expressions_of(merged))
    *expr = rewrite(*expr, [&](const Expr& part) { return part == *load ? as_stored(graph, own) : part; });
  merged.stores.push_back(own);
  merged.nodes.insert(merged.nodes.begin(), source.nodes.begin(), source.nodes.end());
  const std::vector<ValueId> operands = values_read_by(graph, merged);
  if (std::ranges::count(operands, store.value) > 0 || operands.size() > kMostOperands) return std::nullopt;
  return merged;
}

std::optional<Group> with_computed_left(const Graph& graph, const Group& source, const Group& product) {
  if (product.kind == Group::Kind::Rows) return with_computed_row(graph, source, product);
  if (product.kind == Group::Kind::Tiles && !product.left && source.stores.size() == 1 &&
      std::holds_alternative<Conv>(graph.nodes[product.anchors[0]].primitive)) {
    return with_computed_image(graph, source, product);
  }
  const MatMul* matmul = matmul_of(graph, product);
  if (!matmul || product.left || product.columns || source.columns || product.extents[kBatchAxis] != 1 ||
      source.stores.size() != 1 || product.stores.size() + source.reductions.size() >= kMostStores) {
    return std::nullopt;
  }
  const Shape extents{product.extents[kRowAxis], matmul->depth};
  const Index axes = axes_of(extents);
  Store store = source.stores[0];
  if (source.kind == Group::Kind::Pointwise && source.extents[0] == kiln::product(extents)) {
    const Index element{flatten(axes, extents)};
    store = {store.value, at(store.position, element), store.body.at(element)};
  } else if (source.kind != Group::Kind::Rows || source.extents != extents || store.once_per_row) {
    return std::nullopt;
  }
  const Expr left = matmul->a.at(Index{0, axes[0], 0, axes[1]});
  if (!is_view(left) || left.id() != store.value ||
      offset_of(graph, store.value, store.position) != offset_of(graph, left))
    return std::nullopt;
  Group merged = product;
  merged.left = Group::Left{source.reductions, store.body};
  merged.nodes.insert(merged.nodes.begin(), source.nodes.begin(), source.nodes.end());
  return merged;
}

}  // namespace kiln
