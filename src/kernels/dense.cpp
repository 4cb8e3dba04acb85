#include "kernels/dense.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"
#include "kernels/dense/generators.hpp"
#include "kernels/operation.hpp"

namespace kiln {
namespace dense {

int Job::fit(const Dim& size, int least, int most) const {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(context.typical(size), least, most))));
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

void generate_dense(const Node& node, StepContext& context) {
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
