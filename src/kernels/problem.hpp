#pragma once

#include <memory>
#include <vector>

#include "graph/group.hpp"
#include "shape/loops.hpp"
#include "target/precision.hpp"

namespace kiln {

// What a plan asks of all its kernels.
struct KernelSettings {
  Precision precision = Precision::Auto;
  bool specialized = false;  // constant sizes are built into kernels
  bool wide_indices = false;
  bool avoid_tensor_maps = false;
  std::shared_ptr<const TypicalSizes> typical;
};

// What one step computes, closed: it refers to nothing of its model but the symbols of free sizes. Problems with one
// identity are interchangeable in any model, so that is the key for tuning.
struct Problem {
  // Its values are the operands, then the results, then what the anchors give only to the group. Its nodes are the
  // anchors, and then those of the group's producer.
  Graph graph;
  Group group;
  int operand_count = 0;
  int result_count = 0;
  KernelSettings settings;
  Fingerprint identity;

  int tensor_count() const { return operand_count + result_count; }
  // The sizes that must be below 2^31 unless `settings.wide_indices`.
  Shape narrow_sizes() const;
  // The size that a block's loop runs over.
  Dim depth() const;
  // Not if its work depends on routes or on the lengths of caches, for which test data cannot stand in.
  bool can_be_timed() const;
};

struct PosedProblem {
  std::shared_ptr<const Problem> problem;
  std::vector<ValueId> tensors;  // the values of the model that its operands and results stand for
};

// A problem whose tensors are surely too large for 32-bit indices gets wide ones.
PosedProblem pose(const Graph& graph, const Group& group, const KernelSettings& settings);

}  // namespace kiln
