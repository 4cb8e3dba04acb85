#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/ranking.hpp"
#include "plan/plan.hpp"
#include "target/precision.hpp"
#include "target/target.hpp"

// The compiler's entry points. They are pure, call no driver, and may run on several threads at once.
namespace kiln {

struct CompileOptions {
  Precision precision = Precision::Auto;
  bool fuse = true;
  TacticRules tactics;
  // If set, receives the graph after each pass and each kernel's PTX, under a name that is safe for a file.
  std::function<void(std::string_view name, std::string_view text)> dump;
  // If set, says which problems must not get promoted sums, by their identity.
  std::function<bool(const Fingerprint&)> needs_wide_sums;
  int threads = 1;  // that rank tactics and write kernels
};

struct Prepared {
  Graph graph;  // owns what few constants it still has, and refers to weights by number

  // Runs once, with `sources` as its inputs; its outputs are the weights. An output that is an input itself needs no
  // kernel, and the plan of the recipes leaves it unwritten.
  Graph recipes;
  std::vector<Tensor> sources;  // these share the bytes of the lowered graph's constants
};

// Does every rewrite that touches weights, and lays values out.
Prepared prepare(Graph lowered, const Target& target, const CompileOptions& options);

// What a plan may take for granted. With none, it is the generic plan.
struct Facts {
  // Sizes are built into the kernels rather than passed to them.
  bool specialize = false;
  // For a plan that gets a table of sizes, which cannot hold tensor maps.
  bool avoid_tensor_maps = false;
  // For each symbol, a constant or an expression of other symbols, or nothing if it stays free.
  std::vector<std::optional<Dim>> symbols;
  // Likely values of the free symbols, for the choice of tactics alone.
  std::vector<int64_t> typical_symbols;
  bool wide_indices = false;

  // The tactic for a problem, by its identity. Any other problem gets the one that the cost model ranks `tactic_rank`,
  // or its last.
  std::map<Fingerprint, std::string> tactics;
  int tactic_rank = 0;
};

Plan compile(const Graph& graph, const Target& target, const CompileOptions& options, const Facts& facts = {});
Plan compile_recipes(const Prepared& prepared, const Target& target, const CompileOptions& options);

}  // namespace kiln
