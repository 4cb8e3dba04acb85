#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graph/group.hpp"
#include "kernels/kernel_writer.hpp"

namespace kiln {

// One way to run a group. It refers to the group, which must outlive it.
struct Tactic {
  std::string name;
  double cycles;  // the cost model's estimate
  std::function<void(StepContext&)> generate;
  std::string family;        // tactics of one family are near variants, of which tuning need only try the best
  bool is_unproven = false;  // has instructions that Kiln has never run on hardware, so only the tuner adopts it
};

// Each gives at least one tactic, or fails because the target has too little shared memory.
std::vector<Tactic> pointwise_tactics(const Group& group, const StepContext& context);
std::vector<Tactic> row_tactics(const Group& group, const StepContext& context);
std::vector<Tactic> matmul_tactics(const Group& group, const StepContext& context);  // convolutions too
std::vector<Tactic> attention_tactics(const Group& group, const StepContext& context);
std::vector<Tactic> stream_tactics(const Group& group, const StepContext& context);
// One alone, since its time depends on lengths that only a run knows.
Tactic cached_attention_tactic(const Node& node, const StepContext& context);

}  // namespace kiln
