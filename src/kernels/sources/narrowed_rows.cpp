#include "kernels/sources/narrowed_rows.hpp"

#include <bit>
#include <cmath>
#include <limits>

#include "base/integer.hpp"
#include "graph/access.hpp"
#include "kernels/frame/frame.hpp"
#include "kernels/sources/narrowing_copies.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kChunkElements = NarrowingCopies::kRegistersPerChunk;

// A row stays in registers while its peak is found. It has one warp of a block, or all of them.
struct RowTeam {
  explicit RowTeam(const Dim& depth) : chunks(static_cast<int>(depth.constant() / kChunkElements)) {
    constexpr int kChunksOfThread = 4;
    warps = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(chunks, kChunksOfThread * ptx::kWarpSize))));
  }

  int threads() const { return warps * ptx::kWarpSize; }
  int rows_in_block() const { return warps == 1 ? 4 : 1; }

  int chunks;
  int warps;
};

Product::Operand narrow(StepContext& context, const Product& product, const Product::Operand& operand, int row_axis) {
  const Dim& count = context.group().extents[row_axis];
  const Dim rows = product.batch * count;
  const BufferId elements = context.add_scratch(rows * product.depth * size_of(DType::F16));
  const bool is_weights = row_axis == kColumnAxis;
  const RowTeam team(product.depth);

  Frame frame(context, {.threads = team.threads() * team.rows_in_block(), .shared_bytes = 3 * team.warps * 4});
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, frame.index_type()); };
  const ptx::Value number = index(ptx::block_index()) * team.rows_in_block() + index(ptx::warp_index() / team.warps);
  const ptx::Value exists = number < frame.size(rows);
  const ptx::Values place = frame.unflatten(number, Shape{product.batch, count});
  const Dim row = Dim::axis(1, count);
  const ptx::Address from = frame.element(frame.reads(StepContext::buffer_of(operand.value)), size_of(DType::F32),
                                          operand.offset.at(Index{Dim::axis(0, product.batch), row, row}), place);
  const ptx::Address to = frame.writes(elements).element(number, team.chunks * kChunkBytes);

  Frame::wait_for_previous_kernel();
  NarrowingCopies copies(ptx::Variable(0.0F), is_weights ? Underflow::Measured : Underflow::KeepsBit);
  const ptx::Value thread = ptx::thread_index() % team.threads();
  for (int first = 0; first < team.chunks; first += team.threads()) {
    copies.copy(to.element(thread, kChunkBytes) + first * kChunkBytes,
                from.element(thread, copies.source_bytes()) + first * copies.source_bytes(),
                exists & (thread < team.chunks - first), true, false, kChunkBytes);
  }
  const ptx::Address scratch = frame.allocate(3 * team.warps * 4);
  const ptx::Value peak = team.warps == 1 ? ptx::reduce_lanes(copies.loaded_peak(), ptx::max)
                                          : block_maximum(frame, scratch, copies.loaded_peak());
  copies.fit_scale(peak, is_weights ? kWeightPeak : kRowPeak);
  const ptx::Value mass = is_weights ? copies.loaded_mass() : 0.0F;
  copies.store();
  const auto record = [&](const ptx::Value& of_row) {
    const BufferId records = context.add_scratch(rows * size_of(DType::F32));
    ptx::store(frame.writes(records).element(number, size_of(DType::F32)), DType::F32, of_row, exists & (thread == 0));
    return records;
  };
  const Index axes = axes_of(context.group().extents);
  Product::Operand copy{elements, (axes[kBatchAxis] * count + axes[row_axis]) * product.depth,
                        record(copies.inverse_scale())};
  if (is_weights) {
    const auto total = [&](const ptx::Value& own, int number) {
      return team.warps == 1 ? ptx::reduce_lanes(own, std::plus<>())
                             : block_total(frame, scratch + number * team.warps * 4, own);
    };
    copy.masses = record(total(mass, 1));
    copy.losses = record(ptx::select(peak == 0.0F, -std::numeric_limits<float>::infinity(), total(copies.loss(), 2)));
  }
  frame.finish("narrow_rows", {ceil_div(rows, team.rows_in_block()), 1, 1});
  return copy;
}

}  // namespace

std::vector<Product> with_narrowed_rows(StepContext& context, std::vector<Product> products, bool includes_left) {
  for (Product& product : products) product.right = narrow(context, product, product.right, kColumnAxis);
  if (!includes_left) return products;
  const Product::Operand left = narrow(context, products[0], products[0].left, kRowAxis);
  for (Product& product : products) product.left = left;
  return products;
}

void count_narrowed_rows(const StepContext& context, const Product& product, bool includes_left, Resources& resources) {
  constexpr double kInstructionsOfWarp = 45;
  const auto products = static_cast<int>(context.group().anchors.size());
  const Dim all_rows = product.batch * (product.columns * products + (includes_left ? product.rows : 0));
  const double rows = context.count(all_rows);
  const double bytes = rows * context.count(product.depth) * size_of(DType::F16);
  const double of_weights = bytes * context.count(product.batch * product.columns * products) / rows;
  const Work work{.instructions = rows * RowTeam(product.depth).warps * kInstructionsOfWarp +
                                  NarrowingCopies::instructions_for(of_weights, Underflow::Measured) +
                                  NarrowingCopies::instructions_for(bytes - of_weights, Underflow::KeepsBit),
                  .global_bytes = 3 * bytes,
                  .global_lines = 5 * bytes / kLineBytes};
  resources.once += work * (1 / resources.blocks);
  resources.launches += products + (includes_left ? 1 : 0);
  resources.activation_bytes += 2 * bytes;
  resources.copy_bytes = all_rows.is_constant() ? bytes : HUGE_VAL;
  resources.reused_bytes /= 2;
  resources.prefetches_weights = false;
}

}  // namespace kiln
