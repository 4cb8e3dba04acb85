#include "kernels/dense/generators.hpp"

namespace kiln::dense {

void generate(const CustomCall& call, const Job& job) {
  Launch launch;
  const auto pass = [&](ValueId id, std::vector<BufferId>& uses) {
    launch.arguments.emplace_back(AddressArgument{uses.emplace_back(job.context.buffer_of(id))});
    for (const Dim& size : job.context.graph()[id].shape) launch.arguments.emplace_back(IntegerArgument{size, 8});
  };
  for (const ValueId input : job.node.inputs) pass(input, launch.reads);
  Dim elements;
  for (const ValueId output : job.node.outputs) {
    pass(output, launch.writes);
    elements += product(job.context.graph()[output].shape);
  }
  launch.grid[0] = is_above(elements, 0);

  Kernel kernel{call.name};
  kernel.key = {reinterpret_cast<uintptr_t>(call.launcher.get()), 0};
  kernel.launcher = call.launcher;
  job.context.add_launch(std::move(kernel), std::move(launch));
}

}  // namespace kiln::dense
