#include "kernels/loops/mma_loop.hpp"

#include <algorithm>
#include <cmath>

#include "graph/access.hpp"
#include "graph/quantized_weights.hpp"
#include "kernels/loops/narrowed_summation.hpp"
#include "ptx/threads.hpp"

namespace kiln {

using Side = OperandLoader::Side;

namespace {

constexpr int kStepBytes = ptx::kChunksPerStep * kChunkBytes;

std::vector<OperandLoader> right_loaders(Frame& frame, std::span<const Product> products, const ptx::SharedTile& tile,
                                         const OperandLoader::Rows& rows) {
  std::vector<OperandLoader> loaders;
  loaders.reserve(products.size());
  for (const Product& product : products)
    loaders.emplace_back(frame, product, Side::Right, tile, frame.threads(), rows);
  return loaders;
}

}  // namespace

int MmaTiling::registers() const {
  const int fragments = warp_rows() / 4 + products * warp_columns() / 4;
  return accumulators() + 2 * fragments + 2 * copied_rows() + 28 +
         Summation::registers(sums, row_tiles(), column_tiles());
}

int MmaTiling::join_bytes() const {
  return bytes_to_sum_across_warps(Summation::words_to_join(sums, row_tiles(), column_tiles()), owners(),
                                   warps_along_depth);
}

WarpPlace::WarpPlace(const MmaTiling& tiling)
    : row(ptx::warp_index() / tiling.warps_along_columns % tiling.warps_along_rows * tiling.warp_rows()),
      column(ptx::warp_index() % tiling.warps_along_columns * tiling.warp_columns()),
      owner(tiling.warps_along_depth == 1 ? ptx::warp_index() : ptx::warp_index() % tiling.owners()),
      slice(tiling.warps_along_depth == 1 ? ptx::Value(0) : ptx::warp_index() / tiling.owners()) {
  chunk = slice * (tiling.steps() * ptx::kChunksPerStep);
}

MmaLoop::MmaLoop(Frame& frame, const MmaTiling& tiling, std::span<const Product> products, const Tile& tile, int run)
    : frame_(frame),
      tiling_(tiling),
      product_(products[0]),
      tile_type_(product_.tile_type(tiling.sums)),
      warp_(tiling),
      left_tile_(tiling.rows, tiling.chunks),
      right_tile_(tiling.columns, product_.right_codes ? tiling.chunks / 2 : tiling.chunks),
      all_tiles_(ceil_div(product_.depth, tiling.chunks * kChunkBytes / size_of(tile_type_))),
      own_tiles_(ceil_div(all_tiles_, tiling.splits)),
      ring_(frame, tiling.stages, left_tile_.bytes() + tiling.products * right_tile_.bytes()),
      is_first_row_(tile.is_first_row),
      rights_(right_loaders(frame, products, right_tile_,
                            {tile.batch, tile.first_column, run, tiling.sums == Sums::Promoted})),
      left_(frame, product_, Side::Left, left_tile_, frame.threads(),
            {.batch = tile.batch, .first = tile.first_row, .is_padded = tiling.sums == Sums::Promoted}) {
  // The join reuses the ring, and what follows it if that is too small.
  frame.allocate(std::max(tiling.join_bytes() - ring_.bytes(), 0));
  const ptx::Value own = frame.size(own_tiles_, ptx::Type::I32);
  const ptx::Value all = frame.size(all_tiles_, ptx::Type::I32);
  turns_.first = tile.split * own;
  turns_.end = tiling.splits == 1 ? all : ptx::min(turns_.first + own, all);
}

bool MmaLoop::computes_ahead() const {
  return frame_.group().left && !is_resident() && !tiling_.plain && ptx::target().has_async_copy();
}

// Whether a stage is filled again right after its last fragments are loaded, rather than in the next turn. Copies
// through registers cannot, since they must be stored in the turn that loads them.
bool MmaLoop::refills_at_once() const {
  return !tiling_.plain && (left_.is_asynchronous() || computes_ahead()) &&
         std::ranges::all_of(rights_, &OperandLoader::is_asynchronous);
}

int MmaLoop::early_stages() const {
  return is_resident() ? static_cast<int>(own_tiles_.constant()) : tiling_.stages - (refills_at_once() ? 0 : 1);
}

bool MmaLoop::has_early_weights() const {
  return ptx::target().dependent_launch && std::ranges::all_of(rights_, &OperandLoader::is_weight);
}

// Whether the block has a tile so far from its first.
ptx::Value MmaLoop::has_tile(int number) const {
  const bool is_even = all_tiles_ == own_tiles_ * tiling_.splits;
  return own_tiles_.is_constant() && is_even && frame_.context().specialized()
             ? ptx::Value(number < own_tiles_.constant())
             : turns_.first + number < turns_.end;
}

ptx::Address MmaLoop::right_in(const ptx::Address& stage, size_t product) const {
  return stage + (left_tile_.bytes() + static_cast<int>(product) * right_tile_.bytes());
}

void MmaLoop::copy_right(const ptx::Address& stage, const ptx::Value& turn, const ptx::Value& wanted) {
  for (size_t product = 0; product < rights_.size(); ++product)
    rights_[product].copy(ring_.copies(), right_in(stage, product), turn, wanted);
}

void MmaLoop::start_weights() {
  const int stages = early_stages();
  for (int stage = 0; has_early_weights() && stage < stages; ++stage)
    copy_right(ring_.stage(stage), turns_.first + stage, has_tile(stage));
  if (!product_.streams_weights(frame_.context()) || own_tiles_ == stages) return;
  ptx::if_then(is_first_row_, [&] {
    for (const OperandLoader& right : rights_) {
      if (right.is_weight()) right.prefetch(turns_.first + stages, turns_.end);
    }
  });
}

void MmaLoop::start_activations() {
  if (left_.computing()) left_.computing()->take_statistics();
  for (int stage = 0; stage < early_stages(); ++stage) {
    if (stage == 0 || !computes_ahead())
      left_.copy(ring_.copies(), ring_.stage(stage), turns_.first + stage, has_tile(stage));
    if (!has_early_weights()) copy_right(ring_.stage(stage), turns_.first + stage, has_tile(stage));
    ring_.copies().commit();
  }
  if (computes_ahead()) left_.computing()->start_ahead(turns_.first + 1);
}

MmaLoop::Fragments MmaLoop::load_fragments(const ptx::Address& stage, int step) const {
  const auto load_right = product_.right_codes ? ptx::load_right_expanded : ptx::load_right;
  Fragments fragments{ptx::load_left({left_tile_, stage, warp_.row, warp_.chunk}, tiling_.warp_rows() / ptx::kMmaRows,
                                     step, tile_type_)};
  for (size_t product = 0; product < rights_.size(); ++product) {
    const ptx::Values words =
        load_right({right_tile_, right_in(stage, product), warp_.column, warp_.chunk},
                   tiling_.warp_columns() / ptx::kMmaColumns, step, product_.right_codes.value_or(tile_type_));
    fragments.right.insert(fragments.right.end(), words.begin(), words.end());
  }
  return fragments;
}

void MmaLoop::multiply_stage(const ptx::Accumulators& sums, const ptx::Address& stage) {
  const int column_tiles = tiling_.warp_columns() / ptx::kMmaColumns;
  for (int step = 0; step < tiling_.steps(); ++step) {
    if (!tiling_.plain) {
      const Fragments fragments = load_fragments(stage, step);
      summation_->multiply(fragments.left, fragments.right);
    }
    for (int product = 0; tiling_.plain && product < tiling_.products; ++product) {
      ptx::multiply_plainly(sums.columns(product * column_tiles, column_tiles),
                            {left_tile_, stage, warp_.row, warp_.chunk},
                            {right_tile_, right_in(stage, product), warp_.column, warp_.chunk}, step, product_.type);
    }
  }
}

void MmaLoop::multiply_resident(const ptx::Accumulators& sums) {
  const bool is_unrolled = has_tile(early_stages() - 1).is(1) && !narrows(product_.type, tiling_.sums);
  if (is_unrolled) summation_->unroll();
  for (int stage = 0; stage < early_stages(); ++stage) {
    ring_.copies().wait(early_stages() - 1 - stage);
    ptx::sync_block();
    ptx::if_then(has_tile(stage), [&] {
      multiply_stage(sums, ring_.stage(stage));
      if (!is_unrolled) summation_->end_slice();
    });
  }
  summation_->end_slice();
}

// The first fragments of a stage are loaded during the last step of the one before, which hides the barrier.
void MmaLoop::multiply_looking_ahead() {
  const Fragments first = load_fragments(ring_.stage(0), 0);
  const std::vector<ptx::Variable> left(first.left.begin(), first.left.end());
  const std::vector<ptx::Variable> right(first.right.begin(), first.right.end());
  const int steps = tiling_.steps();
  ring_.run(turns_, [&](const CopyRing::Turn& turn) {
    // Anywhere later, the assembler would still use the loads here, and they would have had less time.
    if (computes_ahead()) left_.computing()->advance(turn.next_stage, turn.number + 1);
    Fragments current{ptx::get_all(left), ptx::get_all(right)};
    for (int step = 0; step < steps; ++step) {
      const bool is_last = step + 1 == steps;
      Fragments next = is_last ? Fragments{} : load_fragments(turn.stage, step + 1);
      if (step == 0 && !refills_at_once() && !computes_ahead())
        left_.copy(ring_.copies(), turn.free_stage, turn.ahead, turn.has_ahead);
      if (step == (steps > 2 && tiling_.stages > 2 ? 1 : 0) && !refills_at_once()) {
        copy_right(turn.free_stage, turn.ahead, turn.has_ahead);
        ring_.copies().commit();
      }
      if (is_last) {
        ring_.await();
        next = load_fragments(turn.next_stage, 0);
      }
      if (is_last && refills_at_once()) {
        const ptx::Value ahead = turn.number + tiling_.stages;
        if (!computes_ahead()) left_.copy(ring_.copies(), turn.stage, ahead, ahead < turns_.end);
        copy_right(turn.stage, ahead, ahead < turns_.end);
        ring_.copies().commit();
      }
      summation_->multiply(current.left, current.right);
      current = std::move(next);
    }
    summation_->end_slice();
    ptx::set_all(left, current.left);
    ptx::set_all(right, current.right);
  });
}

// This is rare, so it is short rather than fast.
void MmaLoop::multiply_again(const ptx::Accumulators& sums) {
  ptx::for_range(turns_.first, turns_.end, 1, [&](const ptx::Value& turn) {
    left_.copy(ring_.copies(), ring_.stage(0), turn, true);
    copy_right(ring_.stage(0), turn, true);
    ring_.copies().commit();
    ring_.copies().wait(0);
    ptx::sync_block();
    multiply_stage(sums, ring_.stage(0));
    ptx::sync_block();
  });
}

void MmaLoop::multiply_copies(const ptx::Accumulators& sums) {
  if (is_resident()) {
    multiply_resident(sums);
  } else if (!tiling_.plain && ptx::target().has_async_copy()) {
    ring_.copies().wait(early_stages() - 1);
    ptx::sync_block();
    multiply_looking_ahead();
  } else {
    ring_.await();
    const auto fill = [&](const ptx::Address& stage, const ptx::Value& turn, const ptx::Value& wanted) {
      left_.copy(ring_.copies(), stage, turn, wanted);
      copy_right(stage, turn, wanted);
    };
    ring_.stream(turns_, fill, [&](const CopyRing::Turn& turn) {
      multiply_stage(sums, turn.stage);
      summation_->end_slice();
    });
  }
}

void MmaLoop::multiply(const ptx::Accumulators& sums, const ptx::Body& before_checks) {
  Summation summation(sums, tiling_.sums, product_.type);
  summation_ = &summation;
  const auto join = [&] {
    if (tiling_.warps_along_depth == 1) return;
    ptx::sync_block();
    summation.join(ring_.stage(0), {warp_.owner, tiling_.owners(), warp_.slice, tiling_.warps_along_depth});
  };
  multiply_copies(sums);
  if (before_checks) before_checks();
  join();
  summation.finish(frame_, frame_.size(own_tiles_, ptx::Type::I32) * (tiling_.chunks / ptx::kChunksPerStep), [&] {
    multiply_again(sums);
    join();
  });
  summation_ = nullptr;
}

// The next left tile is in registers while this one is multiplied.
void MmaLoop::multiply_through_registers(NarrowedSummation& narrowed, const ptx::Accumulators& sums) {
  // The last slice tells chance from underflow, so it is of a window's middle, which is never padding.
  const auto tiles = static_cast<int>(all_tiles_.constant());
  const auto tile_of = [&](const ptx::Value& turn) {
    return product_.window ? (turn + (tiles / 2 + 1)) % tiles : turn;
  };
  left_.copy(narrowed.left(), ring_.stage(0), tile_of(0), true);
  copy_right(ring_.stage(0), tile_of(0), true);
  ring_.copies().commit();
  narrowed.start(ring_.stage(1));
  ring_.copies().wait(0);
  ring_.run(turns_, [&](const CopyRing::Turn& turn) {
    // Loading the last tile twice is cheaper than a guard.
    const ptx::Value ahead = tile_of(ptx::min(turn.ahead, turns_.end - 1).assume_natural());
    left_.copy(narrowed.left(), turn.free_stage, ahead, true);
    // The barrier and the branch keep the assembler from moving the loads and their stores together.
    ptx::sync_block();
    copy_right(turn.free_stage, ahead, turn.has_ahead);
    ring_.copies().commit();
    multiply_stage(sums, turn.stage);
    summation_->end_slice();
    ptx::if_then(turn.has_ahead, [&] { narrowed.left().store(); });
    ring_.copies().wait(0);
  });
  ptx::sync_block();
  narrowed.end(ring_.stage(0));
}

void MmaLoop::multiply_narrowed(Frame& frame, const MmaTiling& tiling, std::span<const Product> narrowed_products,
                                const Tile& tile, int run, const ptx::Accumulators& sums) {
  NarrowedSummation narrowed(frame, narrowed_products, sums);
  frame.run_part([&] {
    MmaLoop loop(frame, tiling, narrowed_products, tile, run);
    loop.summation_ = &narrowed.summation();
    Frame::wait_for_previous_kernel();
    if (!tiling.prescales) return loop.multiply_through_registers(narrowed, sums);
    loop.start_activations();
    loop.multiply_copies(sums);
  });
  const WarpPlace warp(tiling);
  const auto plus = [](const ptx::Value& first, const ptx::Value& more) {
    return first + ptx::convert(more, first.type());
  };
  narrowed.finish({tile.batch, plus(tile.first_row, warp.row), plus(tile.first_column, warp.column), run}, [&] {
    const std::vector<Product> products = Product::all_of(frame.context());
    MmaTiling wide = tiling;
    wide.sums = Sums::Wide;
    wide.plain = !products[0].runs_on_tensor_cores(frame.context());
    wide.chunks = wide.plain ? 2 : 4;
    wide.stages = 2;
    frame.run_part([&] {
      MmaLoop loop(frame, wide, products, tile, run);
      loop.start_weights();
      loop.start_activations();
      loop.multiply(sums);
    });
  });
}

Work MmaLoop::work(const MmaTiling& tiling, const Product& product, const StepContext& context) {
  constexpr double kLoopInstructions = 30;
  constexpr double kTapInstructions = 20;      // to find a turn's place in the window
  constexpr double kCornerInstructions = 4;    // to test a row's pixel against the image
  constexpr double kExpandInstructions = 1.5;  // for each weight
  const DType type = product.tile_type(tiling.sums);
  const int row_bytes = tiling.chunks * kChunkBytes;
  const int columns = tiling.products * tiling.columns;
  const auto filled = [&](const Dim& size, int tile) {
    return context.count(size) / std::ceil(context.count(size) / tile) / tile;
  };
  const auto copies = [&](int rows, double share, double bytes) {
    Work work = work_of_copies(rows, row_bytes);
    work.global_bytes *= share * bytes;
    work.global_lines *= share;
    return work;
  };
  const double weight_share = product.right_codes ? 0.5
                              : product.quantized
                                  ? weight_bits(context.graph(), *product.quantized) / (8.0 * size_of(product.type))
                                  : 1;
  Work left = copies(tiling.rows, filled(product.rows, tiling.rows), 1);
  if (narrows(product.type, tiling.sums) && !tiling.prescales) left = narrowed(left);
  if (product.window) {
    left.instructions +=
        tiling.warps() * kTapInstructions + kCornerInstructions * tiling.rows * tiling.chunks / ptx::kWarpSize;
    left.global_lines *=
        std::max(std::min(row_bytes, kLineBytes) /
                     (context.count(product.window->size.back() * product.window->channels) * size_of(product.type)),
                 1.0);
  }
  Work work = left + copies(columns, filled(product.columns, tiling.columns), weight_share);
  if (product.quantized || product.right_codes)
    work.instructions += kExpandInstructions * columns * row_bytes / size_of(product.type) / ptx::kWarpSize;

  const double steps = tiling.steps() * tiling.warps();
  const int warp_columns = tiling.products * tiling.warp_columns();
  Work products =
      work_of_steps(steps, tiling.warp_rows() / ptx::kMmaRows, warp_columns / ptx::kMmaColumns, type, context.target());
  Work fragments = work_of_fragments(steps * (tiling.warp_rows() + warp_columns), type);
  if (tiling.plain) {
    // Each lane reads all the depth of its own rows and columns.
    products.instructions = products.multiply_adds / ptx::kWarpSize / (product.type == DType::I8 ? 4 : 1);
    fragments.instructions = steps * ptx::kChunksPerStep * (tiling.warp_rows() / 8.0 + warp_columns / 4.0);
    fragments.local_bytes = fragments.instructions * 256;
    if (product.type == DType::I8) products.multiply_adds /= 4;
  }
  return work + products + fragments +
         Summation::work_of_steps(tiling.sums, tiling.steps(), tiling.row_tiles(), tiling.column_tiles()) *
             tiling.warps() +
         Work{.instructions = kLoopInstructions * tiling.warps(), .trips = 1, .barriers = 1};
}

Work work_of_steps(double steps, int row_tiles, int column_tiles, DType type, const Isa& isa) {
  const double tiles = steps * row_tiles * column_tiles;
  const int instructions = isa.sm >= 80 ? 1 : size_of(type) == 1 ? 4 : 2;
  return {.multiply_adds = tiles * ptx::kMmaRows * ptx::kMmaColumns * kStepBytes / size_of(type),
          .instructions = tiles * instructions};
}

Work work_of_fragments(double rows, DType type) {
  constexpr double kRoundingInstructions = 8;  // of the four words, to TF32
  return {.instructions = rows / ptx::kMmaRows * (type == DType::F32 ? 1 + kRoundingInstructions : 1),
          .local_bytes = rows * kStepBytes};
}

Multiplier multiplier_for(DType type) {
  if (type == DType::F32) return Multiplier::Tf32;
  if (size_of(type) == 1) return type == DType::I8 ? Multiplier::Int8 : Multiplier::Fp8;
  return Multiplier::Half;
}

}  // namespace kiln
