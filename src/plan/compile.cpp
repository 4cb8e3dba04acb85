#include "plan/compile.hpp"

#include "base/format.hpp"
#include "fusion/extremes.hpp"
#include "fusion/fusion.hpp"
#include "passes/passes.hpp"
#include "plan/plan_builder.hpp"

namespace kiln {
namespace {

// Runs passes, and shows and checks the graph after each when a dump is asked for.
class Pipeline {
 public:
  Pipeline(Graph& graph, const CompileOptions& options, std::string_view stage)
      : graph_(graph), options_(options), stage_(stage) {}

  template <typename Pass, typename... Arguments>
  void run(std::string_view name, Pass pass, const Arguments&... arguments) {
    pass(graph_, arguments...);
    show(name);
  }

  void show(std::string_view name) {
    if (!options_.dump) return;
    write(name, to_string(graph_));
    verify(graph_);
  }

  void write(std::string_view name, std::string_view text) {
    options_.dump(format("{}_{:02}_{}.txt", stage_, count_++, name), text);
  }

 private:
  Graph& graph_;
  const CompileOptions& options_;
  std::string_view stage_;
  int count_ = 0;
};

std::string list_steps(const Plan& plan) {
  std::string text;
  for (const Stage& stage : plan.stages) {
    for (const Step& step : stage.steps) {
      const auto kernel_name = [&](const Launch& launch) { return plan.kernels[launch.kernel].name; };
      text += format("{}: {}  # {:?}\n", join(step.launches, " ", kernel_name), step.tactic_with_bands(), step.origins);
    }
  }
  return text;
}

Plan compile_as(std::string_view stage, Graph graph, const Target& target, const CompileOptions& options,
                const Facts& facts) {
  const KernelSettings settings{options.precision, facts.specialize, facts.wide_indices, facts.avoid_tensor_maps,
                                std::make_shared<const TypicalSizes>(graph.symbols.size(), facts.typical_symbols)};
  const TypicalSizes& typical = *settings.typical;
  const Inlining inlining = options.fuse ? Inlining::All : Inlining::Views;
  Pipeline pipeline(graph, options, stage);
  pipeline.run("substitute_symbols", substitute_symbols, facts.symbols);
  pipeline.run("reduce_thin_matmuls", reduce_thin_matmuls, target);
  if (options.fuse) pipeline.run("mark_extremes", mark_extremes, typical);
  pipeline.run("inline_maps", inline_maps, inlining, typical);
  if (options.fuse) pipeline.run("split_into_bands", split_into_bands, target, options.tactics.workspace_bytes);
  if (options.fuse) pipeline.run("widen_odd_products", widen_odd_products);
  pipeline.run("assign_layouts", assign_layouts, typical);
  pipeline.run("pack_operands", pack_operands, Operands::All);
  pipeline.run("inline_into_packing", inline_maps, inlining, typical);
  if (options.fuse) pipeline.run("store_as_read", store_as_read);
  if (options.fuse && facts.specialize) pipeline.run("skip_masked_keys", skip_masked_keys, target, options.tactics);
  pipeline.run("split_reductions", split_reductions, target, typical,
               options.fuse ? test_for_column_statistics(graph, settings) : nullptr);
  verify(graph);

  std::vector<Group> groups = form_groups(graph, options.fuse, typical);
  Rankings rankings(target, options.tactics);
  if (options.fuse) merge_groups(graph, groups, settings, rankings);
  if (options.fuse) nest_values(graph, groups, facts.specialize);
  take_extremes_in_passing(graph, groups, typical);
  check_narrowed_stores(graph, groups);
  if (options.dump) pipeline.write("groups", join(groups, "", [](const Group& group) { return to_string(group); }));
  Plan plan = build_plan(graph, groups, settings, rankings, options, facts);
  if (options.dump) pipeline.write("steps", list_steps(plan));
  return plan;
}

}  // namespace

Prepared prepare(Graph lowered, const Target& target, const CompileOptions& options) {
  const TypicalSizes typical(lowered.symbols.size());
  Pipeline pipeline(lowered, options, "prepare");
  pipeline.show("lowered");
  pipeline.run("remove_dead_code", remove_dead_code);
  pipeline.run("expand_cached_attention", expand_cached_attention, target, options.precision, !options.fuse);
  pipeline.run("expand_routed_matmuls", expand_routed_matmuls, target);
  pipeline.run("separate_outputs", separate_outputs);
  pipeline.run("merge_duplicates", merge_duplicates);
  if (narrows_to_fp16(options.precision)) pipeline.run("narrow_floats", narrow_floats);
  if (options.fuse) pipeline.run("match_attention", match_attention, target, options.precision);
  pipeline.run("match_quantized_products", match_quantized_products, target, options.precision);
  pipeline.run("mark_exact_products", mark_exact_products);
  if (options.fuse) pipeline.run("fold_upsampling", fold_upsampling, target, typical);
  pipeline.run("lower_convolutions", lower_convolutions);
  pipeline.run("multiply_codes_in_half", multiply_codes_in_half, target);
  pipeline.run("normalize_matmuls", normalize_matmuls);
  pipeline.run("inline_views", inline_maps, Inlining::Views, typical);
  if (options.fuse) pipeline.run("merge_matmuls", merge_matmuls);
  if (options.fuse) pipeline.run("multiply_before_resampling", multiply_before_resampling, target, typical);
  if (options.fuse) pipeline.run("split_gates", split_gates);
  if (options.precision == Precision::Int8) pipeline.run("quantize_products", quantize_products, target);
  pipeline.run("pack_quantized_weights", pack_quantized_weights);
  pipeline.run("pack_weights", pack_operands, Operands::Constant);
  pipeline.run("inline_maps", inline_maps, options.fuse ? Inlining::All : Inlining::Views, typical);
  pipeline.run("keep_counts_on_gpu", keep_counts_on_gpu, typical);
  Recipes recipes = hoist_constants(lowered);
  pipeline.show("hoist_constants");
  return {std::move(lowered), std::move(recipes.graph), std::move(recipes.sources)};
}

Plan compile(const Graph& graph, const Target& target, const CompileOptions& options, const Facts& facts) {
  return compile_as(facts.specialize ? "specialized" : "generic", graph, target, options, facts);
}

Plan compile_recipes(const Prepared& prepared, const Target& target, const CompileOptions& options) {
  // Folded constants must not depend on the setting for speed.
  CompileOptions exact = options;
  exact.precision = Precision::Strict;
  return compile_as("recipes", prepared.recipes, target, exact, {});
}

}  // namespace kiln
