#include "kernels/sources/quantized_rows.hpp"

#include "graph/access.hpp"
#include "ptx/math.hpp"
#include "ptx/small_float.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Values;

constexpr int kOwnElements = 8;
constexpr int kLanesPerBlock = QuantizedRows::kBlock / kOwnElements;
constexpr float kLargestCode = QuantizeRows::kLargestCode;

}  // namespace

ptx::Value QuantizedRows::place_of(const ptx::Value& row) {
  return row / kRowGroup * kRowGroup + row % 8 * 4 + row / 8 % 4;
}

QuantizedRows QuantizedRows::make(const MatMul& product, const Dim& count, int64_t spacing,
                                  StepContext& context) const {
  constexpr int kThreads = 256;
  constexpr auto kShifter = static_cast<float>(kRoundingShifter);
  QuantizedRows made = *this;
  made.codes = context.add_scratch(rows * depth);
  made.numbers = context.add_scratch(rows * (depth / kBlock * kinds() * 4));

  KernelWriter kernel(context);
  ptx::let_next_kernel_start();
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, kernel.index_type()); };
  const Shape extents{rows, depth / kOwnElements};
  kernel.fits_index_type(rows * depth);
  const Values place = kernel.unflatten(index(ptx::block_index()) * kThreads + index(ptx::thread_index()), extents);
  const ptx::Value& row = place[0];
  const ptx::Value block = place[1] / kLanesPerBlock;
  const ptx::Value lane = ptx::lane_index() % kLanesPerBlock;
  const Dim own_row = Dim::axis(0, rows);
  const ptx::Address source =
      kernel.element(kernel.reads(product.a.id()), size_of(product.operand_type),
                     offset_of(context.graph(), product.a).at(Index{0, own_row * spacing, 0, 0}), Values{row});
  ptx::wait_for_previous_kernel();
  const Values elements = ptx::load_vector(
      source.element(place[1], kOwnElements * size_of(product.operand_type)), product.operand_type, kOwnElements,
      (row < kernel.size(count)) & (block < kernel.size(floor_div(product.depth, kBlock))));

  Values sizes{ptx::Value::real(ptx::Type::F32, QuantizeRows::kLeastPeak)};
  for (const ptx::Value& element : elements) sizes.push_back(ptx::abs(element));
  const ptx::Value peak = ptx::reduce_lanes(ptx::fold(sizes, ptx::max_or_nan), ptx::max_or_nan, 1, kLanesPerBlock);
  const ptx::Value scale = ptx::bitcast(ptx::bitcast(peak * (1 / kLargestCode), ptx::Type::U32) & ~3U, ptx::Type::F32);
  const ptx::Value inverse = ptx::divide(ptx::Value::real(ptx::Type::F32, 1), scale, ptx::Accuracy::Full);
  Values words;
  Values codes;
  for (const ptx::Value& element : elements) {
    const ptx::Value shifted = ptx::fma(element, inverse, kShifter);
    words.push_back(ptx::bitcast(shifted, ptx::Type::U32));
    codes.push_back(shifted - kShifter);
  }

  const ptx::Address to = kernel.writes(made.codes).element(row * (depth / kBlock) + block, kBlock);
  if (meets_nibbles) {
    for (const int odd : {0, 1})
      ptx::store_words(to + lane * 4 + odd * kBlock / 2, Values{ptx::low_bytes(words, odd, 2)}, 4);
  } else {
    ptx::store_words(to + lane * kOwnElements, Values{ptx::low_bytes(words, 0, 1), ptx::low_bytes(words, 4, 1)},
                     kOwnElements);
  }
  const auto store_number = [&](int kind, const ptx::Value& number) {
    const ptx::Value offset = (block * kinds() + kind) * kernel.size(rows) + place_of(row);
    ptx::store(kernel.writes(made.numbers).element(offset, 4), DType::F32, number, lane == 0);
  };
  store_number(0, meets_nibbles ? scale * 0.0625F : scale);
  const ptx::Combine add = [](const ptx::Value& a, const ptx::Value& b) { return a + b; };
  if (has_sums) store_number(1, -ptx::reduce_lanes(ptx::fold(codes, add), add, 1, kLanesPerBlock) * scale);
  kernel.launch("quantize_rows", {{floor_div(kiln::product(extents), kThreads), 1, 1}, kThreads});
  return made;
}

Work QuantizedRows::work(const MatMul& product, const StepContext& context) const {
  constexpr double kInstructionsPerThread = 70;
  const double elements = context.count(rows) * depth;
  const double bytes = elements * (size_of(product.operand_type) + 1);
  return {.instructions = elements / (kOwnElements * ptx::kWarpSize) * kInstructionsPerThread,
          .global_bytes = bytes,
          .global_lines = bytes / kLineBytes + elements / kBlock * kinds()};
}

}  // namespace kiln
