#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/interruptible_mutex.hpp"
#include "model/traversal.hpp"
#include "provider/ep_context.hpp"
#include "provider/session_adapter.hpp"

namespace kiln::provider {

// One fused node: binds ONNX Runtime's tensors to an engine.
class Partition : public OrtNodeComputeInfo {
 public:
  // `model_inputs` are the values whose declared shapes ONNX Runtime enforces.
  Partition(std::shared_ptr<SessionAdapter> session, PartitionContents contents, const OrtGraph* graph,
            const OrtNode* fused_node, const Names& model_inputs);

 private:
  struct Input {
    size_t position = 0;  // among the fused node's
    std::optional<Tensor> small_default;
  };

  struct BuiltInInput {
    size_t position = 0;
    std::atomic<const void*> default_address;  // known after the first run, and then fixed
  };

  // An engine, and which of the fused node's inputs it takes.
  struct Variant {
    std::shared_ptr<Engine> engine;
    std::vector<Input> inputs;
  };

  void compute(OrtKernelContext* context);
  const Variant& variant_for(const OrtKernelContext* context, const RunControl& control);
  bool is_default(const void* data) const;

  std::shared_ptr<SessionAdapter> session_;
  KeyValues settings_;  // of a compiled model
  size_t output_count_;
  Variant usual_;

  // Weights that the model also lists as inputs are built into `usual_`. The first run that overrides one makes
  // `general_`, which takes them all as inputs.
  std::deque<BuiltInInput> built_in_inputs_;
  InterruptibleMutex general_mutex_;
  Model general_model_;
  Variant general_;
};

}  // namespace kiln::provider
