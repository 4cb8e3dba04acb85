#pragma once

#include <array>
#include <unordered_set>
#include <vector>

#include "kernels/frame/step_context.hpp"

namespace kiln {

// What it takes a warp to compute expressions as an ExpressionWriter does, for one vector in each thread.
class ExpressionCost {
 public:
  // The last of the axes is the lane axis. A warp's threads are neighbours along `thread_axes`.
  ExpressionCost(const StepContext& context, Shape extents, const std::array<int, 2>& thread_axes,
                 std::span<const Expr> values, std::span<const Store> stores);

  // For so many threads along each of the two axes. It leaves out what L2 must serve, which depends on the reuse.
  Work of_warp(int first_threads, int second_threads) const;
  // The bytes that a thread reads and writes of tensors that change along both axes.
  double own_bytes() const { return own_bytes_; }
  // The part of its instructions that vectors at constant distances share.
  double address_instructions() const { return address_instructions_; }

 private:
  struct Access {
    double count;
    double bytes;
    std::array<double, 2> steps;  // in bytes, from one thread to the next
  };
  void add_operation(const Expr& part);
  void add_access(DType type, const Dim& offset, double share = 1);  // of the lanes, that no other access serves

  const StepContext& context_;
  Shape extents_;
  std::array<int, 2> thread_axes_;
  int lane_axis_;
  int lanes_;
  double instructions_ = 0;
  double address_instructions_ = 0;
  double special_functions_ = 0;
  double own_bytes_ = 0;
  std::vector<Access> accesses_;
  std::unordered_set<Fingerprint, Fingerprint::Hasher> gathered_;  // lane by lane
};

}  // namespace kiln
