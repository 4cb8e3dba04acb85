#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/group.hpp"
#include "kernels/frame/kernel_writer.hpp"
#include "ptx/math.hpp"

namespace kiln {

// Half if every store rounds to 16 bits, or quantises beside one that does.
ptx::Accuracy accuracy_for(const Graph& graph, const std::vector<Store>& stores);
// The same, unless a reduction's result is compared.
ptx::Accuracy accuracy_for(const Graph& graph, const Group& group);

bool uses_result_from(const Expr& expr, size_t first);

Store at(const Store& store, std::span<const Dim> axes);

// Whether `lanes` steps along an axis move an offset over one aligned vector.
bool is_vector(const Dim& offset, int lane_axis, int lanes);
// The elements of each of the aligned vectors that those steps fill, in any order.
int vector_length(const Dim& offset, int lane_axis, int lanes);

// Computes expressions for a few neighbouring elements at once: those along `lane_axis`, whose extent is `lanes`. It
// loads each address once, so it must not outlive the scope that it is first used in. An inner scope takes a copy.
class ExpressionWriter {
 public:
  // Where an expression is computed. All of its elements must exist.
  struct Site {
    ptx::Values axes;                  // up to the lane axis, which is the last
    std::vector<ptx::Values> results;  // one value, or one for each lane
  };

  ExpressionWriter(KernelWriter& kernel, int lane_axis, int lanes, ptx::Accuracy accuracy);

  // One value for each lane. A failed check counts only where the site exists.
  ptx::Values evaluate(const Expr& expr, const Site& site, const ptx::Value& exists = true);

  // Of a Load whose lanes are one vector: its elements as they are stored.
  ptx::Values load_words(const Expr& load, const Site& site);

  // Issues the loads that need no result, ahead of their use. Loads cannot pass stores or barriers by themselves.
  enum class Sources : uint8_t { Weights, All };
  void preload(const Expr& expr, const Site& site, Sources sources);

  // Brings into L2 what the loads that use `axis` will read.
  void prefetch(const Expr& expr, const Site& site, int axis);

  void store(const Store& store, const Site& site, const ptx::Value& guard);

 private:
  class Evaluation;

  ptx::Values load(const ptx::Address& address, DType type, int count, const ptx::Value& guard);
  ptx::Values axes_for(const Site& site, int lane) const;

  KernelWriter& kernel_;
  int lane_axis_;
  int lanes_;
  ptx::Accuracy accuracy_;

  struct Loaded {
    ptx::Values words;
    ptx::Values elements;  // unpacked on first use, which keeps registers free until then
  };
  Loaded& fetch(const ptx::Address& address, DType type, int count, const ptx::Value& guard);
  std::map<std::string, Loaded> loaded_;
};

}  // namespace kiln
