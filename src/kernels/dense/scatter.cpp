// Copies the base, and then applies each update with a thread of its own.
#include "kernels/dense/generators.hpp"

namespace kiln::dense {
namespace {

constexpr int kVectorBytes = 16;

void copy_base(const Job& job) {
  const int element_bytes = size_of(job.input(0).type);
  const int width = kVectorBytes / element_bytes;
  const Dim count = product(job.input(0).shape);
  KernelWriter writer(job.context);
  start_kernel();
  const ptx::Address from = writer.reads(job.input_buffer(0));
  const ptx::Address to = writer.writes(job.output_buffer(0));
  const auto copy = [&](const ptx::Value& number, int bytes, const ptx::Value& guard) {
    store_words(to.element(number, bytes), load_words(from.element(number, bytes), bytes, guard), bytes, guard);
  };
  const ptx::Value thread = grid_thread(writer.index_type());
  const ptx::Value vectors = writer.size(floor_div(count, width));
  copy(thread, kVectorBytes, thread < vectors);
  if (!count.is_multiple_of(width))
    copy(vectors * width + thread, element_bytes, thread < writer.size(mod(count, width)));
  writer.launch("scatter_copy", {.grid = {ceil_div(count, width * kThreads), 1, 1}, .threads = kThreads});
}

void combine_by_exchange(const ptx::Address& address, ReduceOp op, DType type, const ptx::Value& update) {
  const DType word = size_of(type) == 8 ? DType::U64 : DType::U32;
  const ptx::Variable expected(ptx::load(address.in(ptx::Space::Coherent), word));
  ptx::do_while([&] {
    const ptx::Value before = expected.get();
    const ptx::Value after = bitcast(combine_with(op, type)(bitcast(before, update.type()), update), before.type());
    // Most updates of a maximum change nothing, and need not compete.
    ptx::if_then(after != before, [&] { expected.set(atomic_compare_exchange(address, before, after)); });
    return expected.get() != before;
  });
}

void combine_atomically(const ptx::Address& address, ReduceOp op, DType type, const ptx::Value& update) {
  const auto add = [&] { atomic_add(address, update); };
  const auto exchange = [&] { combine_by_exchange(address, op, type, update); };
  if (op != ReduceOp::Sum) return exchange();
  if (type != DType::F32) return add();
  // The instruction takes subnormals for zero, which only a tiny update would not round away.
  ptx::if_else(abs(update) < 0x1p-100F, exchange, add);
}

// Of a block, if all updates meet at one element.
double most_atomics(const Scatter& scatter, const Job& job) {
  constexpr double kRoundsOfExtreme = 16;  // each exchange leaves about half of its rivals with nothing to change
  const double processors = job.processors();
  const double resident_threads = processors * job.context.machine().warps * ptx::kWarpSize;
  const double attempts = scatter.op == ReduceOp::Product                              ? resident_threads / 2
                          : scatter.op == ReduceOp::Max || scatter.op == ReduceOp::Min ? kRoundsOfExtreme
                                                                                       : 1;
  return kThreads * attempts;
}

void apply_updates(const Scatter& scatter, const Job& job) {
  const DType type = job.input(0).type;
  const int bytes = size_of(type);
  const Shape shape{product(job.input(1).shape), product(std::span(job.input(2).shape).subspan(job.input(1).rank()))};
  KernelWriter writer(job.context);
  start_kernel();
  const ptx::Value number = grid_thread(writer.index_type());
  ptx::exit_if(number >= writer.size(product(shape)));
  const ptx::Values position = writer.unflatten(number, shape);
  const ptx::Value target = ptx::load(writer.reads(job.input_buffer(1)).element(position[0], 8), DType::I64);
  const ptx::Values update = load_words(writer.reads(job.input_buffer(2)).element(number, bytes), bytes);
  ptx::exit_if(target < 0);
  const ptx::Address address = writer.writes(job.output_buffer(0)).element(target, bytes).element(position[1], bytes);
  if (scatter.op) {
    combine_atomically(address, *scatter.op, type, unpack(update, type, 1)[0]);
  } else {
    store_words(address, update, bytes);
  }
  const Dim blocks = ceil_div(product(shape), kThreads);
  writer.launch(
      "scatter",
      {.grid = {blocks, 1, 1}, .threads = kThreads, .parts = job.parts_for(blocks, {}, most_atomics(scatter, job))});
}

}  // namespace

void generate(const Scatter& scatter, const Job& job) {
  if (job.input_buffer(0) != job.output_buffer(0)) copy_base(job);
  apply_updates(scatter, job);
}

}  // namespace kiln::dense
