#include "kernels/sources/routing.hpp"

#include "kernels/expressions/expression_writer.hpp"
#include "ptx/cooperation.hpp"

namespace kiln {
namespace {

int64_t experts_of(const StepContext& context) {
  return context.graph()[context.anchor().inputs[1]].shape[0].constant();
}

}  // namespace

std::vector<MatMul> products_in(const StepContext& context) {
  const Graph& graph = context.graph();
  const Node& node = context.anchor();
  std::vector<MatMul> products;
  if (const auto* routed = std::get_if<RoutedMatMul>(&node.primitive)) {
    // The lines of all experts are the columns of one product.
    const Shape& weights = graph[node.inputs[1]].shape;
    const Index line = unflatten(Dim::axis(kColumnAxis, weights[0] * weights[1]), std::span(weights).first(2));
    const Dim row = floor_div(Dim::axis(kRowAxis, context.group().extents[kRowAxis]), routed->repeats);
    const Dim k = Dim::axis(kDepthAxis, weights[2]);
    return {{graph.load(node.inputs[0], Index{row, k}), routed_weight(graph, node, line[0], line[1], k), weights[2],
             graph[node.inputs[0]].type, false, routed->allows_int8}};
  }
  for (const Node& each : graph.nodes) products.push_back(std::get<MatMul>(each.primitive));
  return products;
}

ptx::Value expert_of(KernelWriter& kernel, const ptx::Value& row) {
  const StepContext& context = kernel.context();
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, kernel.index_type()).assume_natural(); };
  ExpressionWriter writer(kernel, 2, 1, ptx::Accuracy::Full);
  const ptx::Value expert = ptx::convert(
      writer.evaluate(std::get<RoutedMatMul>(context.anchor().primitive).expert, {{index(0), index(row)}})[0],
      ptx::Type::I32);
  return ptx::min(ptx::max(expert, 0), static_cast<int>(experts_of(context)) - 1).assume_natural();
}

// A block for each expert.
Grouping group_rows(StepContext& context, int team_rows, const Dim& condition) {
  const Dim& all_rows = context.group().extents[kRowAxis];
  const int threads = context.count(all_rows) > 1024 ? 1024 : 256;
  const Grouping grouping{
      context.add_scratch(condition * all_rows * 4),
      context.add_scratch(condition * Grouping::team_count(all_rows, team_rows, experts_of(context)) *
                          (Grouping::kFields * 4))};
  KernelWriter kernel(context);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const ptx::Value expert = ptx::block_index();
  const auto for_each_row = [&](const std::function<void(const ptx::Value& row, const ptx::Value& chosen)>& body) {
    ptx::for_range(ptx::thread_index(), kernel.size(all_rows, ptx::Type::I32), threads,
                   [&](const ptx::Value& row) { body(row, expert_of(kernel, row)); });
  };
  const ptx::Variable earlier(0);
  const ptx::Variable own(0);
  for_each_row([&](const ptx::Value&, const ptx::Value& chosen) {
    earlier.set(earlier.get() + ptx::select(chosen < expert, 1, 0));
    own.set(own.get() + ptx::select(chosen == expert, 1, 0));
  });
  const auto scan = [&](const ptx::Value& count) {
    return ptx::scan_threads(
        count, [](const ptx::Value& a, const ptx::Value& b) { return a + b; }, ptx::Value::integer(ptx::Type::I32, 0),
        1, threads, ptx::shared_memory());
  };
  const ptx::Value first = scan(earlier.get()).total.assume_natural();
  const ptx::Prefix rows = scan(own.get());
  const ptx::Variable next(first + rows.before);
  for_each_row([&](const ptx::Value& row, const ptx::Value& chosen) {
    ptx::store(kernel.writes(grouping.order).element(next.get(), 4), DType::I32, row, chosen == expert);
    next.set(next.get() + ptx::select(chosen == expert, 1, 0));
  });
  const ptx::Value first_team = first / team_rows;
  const ptx::Value teams = (first + rows.total).assume_natural() / team_rows - first_team + 1;
  ptx::for_range(ptx::thread_index(), teams, threads, [&](const ptx::Value& team) {
    const ptx::Value count = ptx::min(rows.total - team * team_rows, team_rows);
    ptx::store_vector(kernel.writes(grouping.teams).element(first_team + expert + team, Grouping::kFields * 4),
                      DType::I32, ptx::Values{expert, first + team * team_rows, count, count});
  });
  kernel.launch("group_rows", {{condition * experts_of(context), 1, 1}, threads, 8 * threads});
  return grouping;
}

}  // namespace kiln
