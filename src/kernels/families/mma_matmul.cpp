// Products and convolutions on mma.sync: operand loaders, the mma loop, and the sinks that the group needs.
#include <algorithm>

#include "kernels/families/families.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "kernels/sinks/epilogue.hpp"
#include "kernels/sinks/partial_sums.hpp"
#include "kernels/sources/narrowed_rows.hpp"
#include "ptx/threads.hpp"
#include "target/estimate.hpp"

namespace kiln {
namespace {

using ptx::Value;
using Sources = ExpressionWriter::Sources;

// The kernel runs where `is_due` is 1, and is skipped where it is 0.
void generate_kernel(const MmaConfig& config, const Resources& resources, const Dim& is_due, StepContext& context) {
  std::vector<Product> products = Product::all_of(context);
  for (Product& product : products) {
    if (config.plain) product.right_codes.reset();  // only operands for tensor cores are widened in registers
  }
  const MmaTiling tiling{config};
  const bool is_narrowed = narrows(products[0].type, tiling.sums);
  if (is_narrowed) products = with_narrowed_rows(context, std::move(products), tiling.prescales);
  const TileOrder order(products[0], tiling.rows, tiling.columns, context);
  const int run = vector_run(tiling.warp_columns(), context.group());
  const int column_tiles = tiling.warp_columns() / ptx::kMmaColumns;

  Frame frame(context, resources);
  const auto index = [&](const Value& value) { return ptx::convert(value, frame.index_type()); };
  const Value tile_number = ptx::block_index() / tiling.splits;
  const TileOrder::Tile tile = order.locate(frame, tile_number);
  const MmaLoop::Tile place{tile.batch, index(tile.row) * tiling.rows, index(tile.column) * tiling.columns,
                            ptx::block_index() % tiling.splits, tile.row == 0};
  const WarpPlace warp(tiling);
  const ptx::Accumulators sums(tiling.warp_rows() / ptx::kMmaRows, tiling.products * column_tiles,
                               ptx::sum_type(products[0].type));
  Epilogue epilogue(frame, {tiling.rows, tiling.columns, sums.row_tiles(), column_tiles, run}, tile.batch,
                    place.first_row + index(warp.row), place.first_column + index(warp.column));

  if (is_narrowed) {
    MmaLoop::multiply_narrowed(frame, tiling, products, place, run, sums);
  } else {
    frame.run_part([&] {
      MmaLoop loop(frame, tiling, products, place, run);
      loop.start_weights();
      epilogue.preload(Sources::Weights);
      Frame::wait_for_previous_kernel();
      loop.start_activations();
      epilogue.preload(Sources::All);
      loop.multiply(sums, [&] { epilogue.preload_first(); });
    });
  }
  if (!frame.group().reductions.empty()) {
    epilogue.take_statistics(sums, {tiling.warps_along_rows, tiling.warps_along_columns});
  }
  const Epilogue::Slot slot{tile.row * tiling.warps_along_rows + warp.owner / tiling.warps_along_columns,
                            ceil_div(products[0].rows, tiling.rows) * tiling.warps_along_rows};
  ptx::if_then(warp.slice == 0, [&] {
    sum_across_blocks(frame, sums, tile_number * tiling.owners() + warp.owner, order.count() * tiling.owners(),
                      place.split, tiling.splits, [&] { epilogue.write(sums, slot); });
  });

  // Holds the assembler to the occupancy that the cost model counted on. The count of registers is close only for
  // 16-bit operands that are copied straight to shared memory.
  constexpr int kRoom = 32;
  const bool is_close = bits_of(products[0].type) == 16 && !tiling.plain && !tiling.whole_rows &&
                        context.target().has_async_copy() && std::ranges::none_of(products, &Product::quantized);
  const int blocks = occupancy(resources.threads, std::min(resources.registers + (is_close ? 0 : kRoom), 256),
                               resources.shared_bytes, context.machine());
  context.note_slabs(order.tiles_in_band() * tiling.splits, order.rows_in_band() * tiling.rows);
  frame.finish(products[0].window ? "conv" : "matmul", {order.count() * tiling.splits * is_due, 1, 1},
               {std::clamp(blocks, 1, 4)});
}

}  // namespace

void generate(const MmaConfig& config, const Resources& resources, StepContext& context) {
  const Product product(context);
  if (config.plain || product.type != DType::F32 || product.window || product.depth.range().min > kLongestExactDepth)
    return generate_kernel(config, resources, 1, context);
  // A free depth may turn out short, and the product must then be as exact as in a plan that knows so.
  const Dim is_long = clamp(product.depth - kLongestExactDepth, 0, 1);
  generate_kernel(config, resources, is_long, context);
  const MmaTiling exact{{.rows = 64,
                         .columns = 32,
                         .warps_along_rows = 4,
                         .warps_along_columns = 1,
                         .warps_along_depth = 1,
                         .chunks = 2,
                         .plain = true}};
  generate_kernel(
      exact,
      {.threads = exact.warps() * ptx::kWarpSize, .registers = exact.registers(), .shared_bytes = exact.ring_bytes()},
      1 - is_long, context);
}

}  // namespace kiln
