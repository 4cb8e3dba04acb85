#include <cmath>

#include "base/error.hpp"
#include "kernels/dense/generators.hpp"
#include "kernels/expressions/operation.hpp"
#include "kernels/families/families.hpp"
#include "kernels/watchdog.hpp"

namespace kiln {
namespace dense {

int Job::fit(const Dim& size, int least, int most) const {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(context.typical(size), least, most))));
}

Dim Job::parts_for(const Dim& pieces, const Work& work, double rival_atomics) const {
  if (!context.target().has_watchdog) return 1;
  const Machine& machine = context.machine();
  // The whole GPU does one such atomic at a time.
  const double cycles = work.instructions / machine.instructions + work.global_lines / machine.global_lines +
                        rival_atomics * machine.latency.atomic * processors();
  const double per_part = kLongestLaunchMicroseconds / machine.microseconds(cycles) * processors();
  return max(ceil_div(pieces, std::max(static_cast<int64_t>(per_part), int64_t{1})), 1);
}

BufferId Job::add_cleared_words(const Dim& count) const {
  const BufferId words = context.add_scratch(count * 8);
  KernelWriter writer(context);
  start_kernel();
  const ptx::Value word = grid_thread(writer.index_type());
  ptx::store(writer.writes(words).element(word, 8), DType::U64, 0, word < writer.size(count));
  writer.launch("clear", {.grid = {ceil_div(count, kThreads), 1, 1}, .threads = kThreads});
  return words;
}

void start_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
}

ptx::Value grid_thread(ptx::Type type) {
  return convert(ptx::block_index(), type) * kThreads + convert(ptx::thread_index(), type);
}

ptx::Combine combine_with(ReduceOp op, DType type) {
  return [=](const ptx::Value& a, const ptx::Value& b) {
    return emit_operation(combiner_of(op), compute_type(type), a, b, ptx::Accuracy::Full);
  };
}

}  // namespace dense

// A rough count: these primitives have one tactic each, so it serves projections alone.
std::vector<Tactic> dense_tactics(const StepContext& context) {
  constexpr double kBytesPerBlock = 8192;
  constexpr double kInstructionsPerByte = 0.25;
  Resources resources = context.footprint();
  const double bytes = resources.activation_bytes + resources.weight_bytes;
  resources.threads = dense::kThreads;
  resources.registers = 48;
  resources.blocks = std::ceil(bytes / kBytesPerBlock);
  if (const auto* recurrence = std::get_if<Recurrence>(&context.anchor().primitive)) {
    const Shape& drive = context.graph()[context.anchor().inputs[0]].shape;
    const double products = context.count(drive[3] * drive[4] * drive[4]);
    resources.blocks = context.count(drive[1] * drive[2]);
    resources.turns = context.count(drive[0]);
    resources.turn = {.multiply_adds = products,
                      .instructions = products / ptx::kWarpSize,
                      .barriers = 2.0 * static_cast<double>(recurrence->phases.size())};
  }
  const double own = bytes / std::max(resources.blocks, 1.0);
  resources.once = {
      .instructions = own * kInstructionsPerByte, .global_bytes = own, .global_lines = own / kLineBytes, .trips = 2};
  return {{DenseConfig(), resources}};
}

TacticName describe(const DenseConfig&) { return {"dense"}; }

void generate(const DenseConfig&, const Resources&, StepContext& context) {
  const Node& node = context.anchor();
  const dense::Job job{node, context};
  std::visit(
      [&](const auto& primitive) {
        if constexpr (requires { dense::generate(primitive, job); }) {
          dense::generate(primitive, job);
        } else {
          fail(ErrorKind::Internal, "{} is not a dense primitive", node.origin);
        }
      },
      node.primitive);
}

}  // namespace kiln
