// One kernel counts the true elements of each segment, and a second writes their positions behind those of the earlier
// segments. Neighbouring lanes take neighbouring elements, so that their writes are neighbours too.
#include "kernels/dense/generators.hpp"

namespace kiln::dense {
namespace {

constexpr int kItems = 8;
constexpr int kTile = kItems * kThreads;

struct Segments {
  Dim elements;
  Dim length;
  Dim count;  // at least one, so that an empty input gets its count
};

ptx::Prefix sum_threads(const ptx::Value& x, int first_mask) {
  return scan_threads(x, std::plus<>(), ptx::Value::integer(x.type(), 0), first_mask, kThreads, ptx::shared_memory());
}

// Gives the body the position of the thread's first element in each tile, and its flags, which are a warp apart.
void for_each_tile(KernelWriter& writer, const Job& job, const Segments& segments,
                   const std::function<void(const ptx::Value&, const ptx::Values&)>& body) {
  const ptx::Value elements = writer.size(segments.elements);
  const ptx::Value begin = convert(ptx::block_index(), writer.index_type()) * writer.size(segments.length);
  const ptx::Value own =
      convert(ptx::warp_index() * (kItems * ptx::kWarpSize) + ptx::lane_index(), writer.index_type());
  ptx::for_range(begin, begin + min(writer.size(segments.length), elements - begin), kTile,
                 [&](const ptx::Value& tile) {
                   const ptx::Value first = tile + own;
                   const ptx::Address address = writer.reads(job.input_buffer(0)).element(first, 1);
                   ptx::Values flags;
                   for (int n = 0; n < kItems * ptx::kWarpSize; n += ptx::kWarpSize) {
                     flags.push_back(ptx::load(address + n, DType::Bool, elements - first > n));
                   }
                   body(first, flags);
                 });
}

void count_segments(const Job& job, const Segments& segments, BufferId counts) {
  KernelWriter writer(job.context);
  start_kernel();
  const ptx::Variable count(ptx::Value::integer(ptx::Type::I64, 0));
  for_each_tile(writer, job, segments, [&](const ptx::Value&, const ptx::Values& flags) {
    ptx::Value sum = ptx::Value::integer(ptx::Type::I32, 0);
    for (const ptx::Value& flag : flags) sum = sum + convert(flag, ptx::Type::I32);
    count.set(count.get() + convert(sum, ptx::Type::I64));
  });
  ptx::store(writer.writes(counts).element(ptx::block_index(), 8), DType::I64, sum_threads(count.get(), 1).total,
             ptx::thread_index() == 0);
  writer.launch("compact_count",
                {.grid = {segments.count - 1, 1, 1}, .threads = kThreads, .shared_bytes = 8 * kThreads});
}

ptx::Value count_before_block(KernelWriter& writer, BufferId counts) {
  const ptx::Variable sum(ptx::Value::integer(ptx::Type::I64, 0));
  ptx::for_range(ptx::thread_index(), ptx::block_index(), kThreads, [&](const ptx::Value& earlier) {
    sum.set(sum.get() + ptx::load(writer.reads(counts).element(earlier, 8), DType::I64));
  });
  return sum_threads(sum.get(), 1).total;
}

void write_positions(const Job& job, const Segments& segments, std::optional<BufferId> counts) {
  KernelWriter writer(job.context);
  start_kernel();
  const ptx::Variable written(counts ? count_before_block(writer, *counts) : ptx::Value::integer(ptx::Type::I64, 0));
  for_each_tile(writer, job, segments, [&](const ptx::Value& first, const ptx::Values& flags) {
    ptx::Values places;
    ptx::Value in_warp = ptx::Value::integer(ptx::Type::I32, 0);
    for (const ptx::Value& flag : flags) {
      const ptx::Value votes = ptx::ballot(flag);
      places.push_back(in_warp + count_ones(votes & ptx::lanes_below()));
      in_warp = in_warp + count_ones(votes);
    }
    const ptx::Prefix warps = sum_threads(in_warp, ptx::kWarpSize);
    const ptx::Address output = writer.writes(job.output_buffer(0)).element(written.get(), 8).element(warps.before, 8);
    for (int n = 0; n < kItems; ++n) {
      ptx::store(output.element(places[n], 8), DType::I64, convert(first + n * ptx::kWarpSize, ptx::Type::I64),
                 flags[n]);
    }
    written.set(written.get() + convert(warps.total, ptx::Type::I64));
  });
  const ptx::Value is_last = (ptx::block_index() == ptx::block_count() - 1) & (ptx::thread_index() == 0);
  ptx::store(writer.writes(job.output_buffer(1)), DType::I64, written.get(), is_last);
  writer.launch("compact", {.grid = {segments.count, 1, 1}, .threads = kThreads, .shared_bytes = 8 * kThreads});
}

}  // namespace

void generate(const Compact& /*compact*/, const Job& job) {
  const Dim elements = product(job.input(0).shape);
  const Dim length = max(ceil_div(ceil_div(elements, kTile), 8 * job.processors()), 2) * kTile;
  const Segments segments{elements, length, max(ceil_div(elements, length), 1)};
  std::optional<BufferId> counts;
  if (segments.count != 1) {
    counts = job.context.add_scratch(segments.count * 8);
    count_segments(job, segments, *counts);
  }
  write_positions(job, segments, counts);
}

}  // namespace kiln::dense
