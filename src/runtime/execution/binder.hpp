#pragma once

#include <span>

#include "runtime/execution/execution.hpp"

namespace kiln {

// Gives a replay's buffers their addresses for one run, and stages the tensors that kernels cannot use in place.
class Binder {
 public:
  Binder(Execution& execution, std::span<const RunInput> inputs, OutputAllocator& outputs);

  void allocate_outputs(Replay& replay, const Checkpoint& checkpoint);
  // Without `uploads_weights`, kernels read streamed weights where they are. Pageable inputs are left to the
  // execution's host copies.
  void bind_stage(Replay& replay, int stage, bool uploads_weights);
  void deliver_outputs();
  void wait_until_inputs_are_read() const;

 private:
  void bind_inputs(Replay& replay);
  void stage_input(const RunInput& input, CUdeviceptr staging, int first_reader);
  bool clobbers_input(Replay& replay, BufferId buffer) const;
  bool must_keep_input(const Program& program, BufferId buffer, int stage) const;
  void bind_outputs(Replay& replay, int stage);
  bool hand_over_if_pageable(size_t number, int end_of_use);  // a staged output, to the host copies
  void bind_scratch(Replay& replay, int stage);

  Execution& execution_;
  std::span<const RunInput> inputs_;
  OutputAllocator& outputs_;
  bool reads_pinned_inputs_ = false;
};

// Throws, naming the input, unless each is what the model declares.
void check_inputs(const std::vector<ModelValue>& declared, std::span<const RunInput> inputs);

}  // namespace kiln
