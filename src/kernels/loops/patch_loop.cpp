#include "kernels/loops/patch_loop.hpp"

#include <algorithm>
#include <iterator>

#include "graph/access.hpp"
#include "kernels/loops/narrowed_summation.hpp"
#include "kernels/sources/computed_pixels.hpp"
#include "kernels/sources/patches.hpp"
#include "ptx/threads.hpp"

namespace kiln {

PatchTiling::PatchTiling(const PatchConfig& config, const Product& product)
    : PatchConfig(config),
      is_narrowed(narrows(product.type, sums)),
      is_strip(kiln::is_strip(*product.window)),
      taps_down(static_cast<int>(product.window->size[0].constant())),
      taps_across(static_cast<int>(product.window->size[1].constant())),
      extra_height(halo_of(*product.window, 0)),
      extra_width(halo_of(*product.window, 1)),
      slices(static_cast<int>(product.window->channels.constant() * size_of(product.tile_type(sums)) / pixel_bytes())) {
}

int PatchTiling::registers() const {
  const int line_words = 4 * (is_strip ? 2 * lines : loaded_lines());
  // The assembler loads a step's lines during the step before, and overlaps two slices.
  const int overlap = sums == Sums::Promoted && steps() > 1 ? line_words + (steps() > 2 ? accumulators() / 2 : 0) : 0;
  // A strip's loop keeps an address for each tap's weights.
  const int addresses = is_strip ? 2 * taps_down * passes(filters()) : 0;
  const int chunks_in_flight = slices > 1 ? patch_passes_per_turn() : 0;
  const int transformed = is_winograd ? accumulators() / 2 : 0;
  return accumulators() + transformed + addresses + line_words + columns / 2 + 56 +
         Summation::registers(sums, lines, column_tiles()) +
         std::max(overlap, is_narrowed ? NarrowingCopies::kRegistersPerChunk * chunks_in_flight : 0);
}

PatchLoop::PatchLoop(Frame& frame, const Product& product, const PatchTiling& tiling, const Place& place, int run)
    : frame_(frame),
      product_(product),
      window_(*product.window),
      tiling_(tiling),
      place_(place),
      line_(tiling.is_strip ? tiling.pixels() : PatchTiling::kWidth + tiling.extra_width, tiling.pitch_chunks()),
      filters_(tiling.filters(), tiling.chunks),
      ring_(frame, 2, tiling.stage_bytes()),
      patches_(frame.allocate(tiling.patches * tiling.patch_bytes())),
      weights_(frame, product, OperandLoader::Side::Right, filters_, frame.threads(),
               {0, place.first_filter, run, tiling.sums == Sums::Promoted}) {}

ptx::Address PatchLoop::patch_in(const ptx::Value& slice) const {
  if (place_.given_patch) return *place_.given_patch + slice * tiling_.pixel_bytes();
  return patches_ + slice % tiling_.patches * tiling_.patch_bytes();
}

// The last slice of narrowed sums tells chance from underflow, so it is of the middle, which is never padding.
ptx::Value PatchLoop::tap_across(const ptx::Value& turn) const {
  return (turn + (tiling_.is_narrowed ? tiling_.taps_across / 2 + 1 : 0)) % tiling_.taps_across;
}

void PatchLoop::copy_weights(const ptx::Address& stage, const ptx::Value& turn) {
  const ptx::Value first = tap_across(turn) * tiling_.slices + turn / tiling_.taps_across;
  for (int tap = 0; tap < tiling_.taps_down; ++tap)
    weights_.copy(ring_.copies(), stage + tap * filters_.bytes(), first + tap * tiling_.turns(), true);
}

PatchLoop::Pixel PatchLoop::locate(const ptx::Value& slice, const ptx::Value& pixel) const {
  const auto is_below = [&](const ptx::Value& position, const Dim& size) {
    return ptx::bitcast(position, ptx::Type::U32) < ptx::bitcast(frame_.size(size), ptx::Type::U32);
  };
  const ptx::Value chunk = ptx::thread_index() % tiling_.pixel_threads();
  const ptx::Value down = tiling_.is_strip ? pixel.assume_natural() : pixel.assume_natural() / line_.rows();
  const ptx::Value across = tiling_.is_strip ? ptx::Value(0) : (pixel - down * line_.rows()).assume_natural();
  const ptx::Value y = place_.top - frame_.size(window_.conv.pads[0]) + down;
  const ptx::Value x = tiling_.is_strip ? across : place_.left - frame_.size(window_.conv.pads[1]) + across;
  return {tiling_.is_strip ? line_.at(patch_in(slice), down, chunk)
                           : line_.at(patch_in(slice) + down * tiling_.line_bytes(), across, chunk),
          y * frame_.size(window_.strides[1]) + x * frame_.size(window_.strides[2]),
          is_below(y, window_.input[1]) & is_below(x, window_.input[2])};
}

void PatchLoop::copy_pixel(ptx::ChunkCopies& copies, const ptx::Value& slice, const ptx::Value& pixel,
                           const ptx::Value& wanted) const {
  const int element_bytes = size_of(product_.type);
  const ptx::Address start =
      frame_.reads(StepContext::buffer_of(product_.left.value))
          .element(place_.image * frame_.size(window_.strides[0]), element_bytes)
          .element(slice * tiling_.chunks + ptx::thread_index() % tiling_.pixel_threads(), copies.source_bytes());
  const Pixel place = locate(slice, pixel);
  const ptx::Value has_chunk =
      tiling_.pixel_threads() == tiling_.chunks ? true : ptx::thread_index() % tiling_.pixel_threads() < tiling_.chunks;
  copies.copy(place.chunk, start.element(place.offset, element_bytes), wanted & has_chunk, place.is_inside);
}

void PatchLoop::for_own_pixels(const std::function<void(const ptx::Value&)>& body) const {
  ptx::for_range(ptx::thread_index() / tiling_.pixel_threads(), tiling_.pixels(),
                 frame_.threads() / tiling_.pixel_threads(), body);
}

void PatchLoop::copy_patch(const ptx::Value& slice) {
  if (place_.given_patch) return;
  for_own_pixels([&](const ptx::Value& pixel) { copy_pixel(ring_.copies(), slice, pixel, true); });
}

// The padding stays zeros.
void PatchLoop::await_turn(const ptx::Value& turn) {
  if (!frame_.group().left) return ring_.await();
  ring_.await([&] {
    ptx::if_then(turn % tiling_.taps_across == 0, [&] {
      const ptx::Value slice = turn / tiling_.taps_across;
      const ComputedPixels computed(frame_, product_, place_.image,
                                    slice * tiling_.chunks + ptx::thread_index() % tiling_.pixel_threads());
      for_own_pixels([&](const ptx::Value& pixel) {
        const Pixel place = locate(slice, pixel);
        ptx::if_then(place.is_inside, [&] { computed.compute(place.chunk); });
      });
    });
  });
}

void PatchLoop::multiply_strip(const ptx::Address& stage, const ptx::Value& turn, int step, const ptx::Value& tap,
                               Summation& summation) const {
  const DType type = product_.tile_type(tiling_.sums);
  const auto tap_bytes = static_cast<int>(window_.conv.dilations[0]) * tiling_.pitch_chunks() * kChunkBytes;
  const ptx::TilePlace pixels{line_, patch_in(turn) + tap * tap_bytes, place_.warp_line * PatchTiling::kWidth, 0};
  const ptx::Values left = ptx::load_left(pixels, tiling_.lines, step, type);
  summation.multiply(left, ptx::load_right({filters_, stage + tap * filters_.bytes(), place_.warp_column, 0},
                                           tiling_.column_tiles(), step, type));
}

void PatchLoop::multiply_step(const ptx::Address& stage, const ptx::Value& turn, int step, Summation& summation) {
  constexpr size_t kWordsPerLine = 4;
  if (tiling_.is_strip) {
    for (int tap = 0; tap < tiling_.taps_down; ++tap) multiply_strip(stage, turn, step, tap, summation);
    return;
  }
  const DType type = product_.tile_type(tiling_.sums);
  const ptx::Address first_line = patch_in(turn / tiling_.taps_across) + place_.warp_line * tiling_.line_bytes();
  ptx::Values lines;
  for (int line = 0; line < tiling_.loaded_lines(); ++line) {
    const ptx::TilePlace place{line_, first_line + line * tiling_.line_bytes(),
                               tap_across(turn) * window_.conv.dilations[1], 0};
    std::ranges::copy(ptx::load_left(place, 1, step, type), std::back_inserter(lines));
  }
  const bool transforms = tiling_.is_winograd && summation.is_promoted();
  std::vector<ptx::Values> taps;
  for (int tap = 0; tap < tiling_.taps_down; ++tap) {
    const std::span<const ptx::Value> left =
        std::span(lines).subspan(kWordsPerLine * tap * window_.conv.dilations[0], kWordsPerLine * tiling_.lines);
    taps.push_back(ptx::load_right({filters_, stage + tap * filters_.bytes(), place_.warp_column, 0},
                                   tiling_.column_tiles(), step, type));
    transforms ? summation.note_operands(left, taps.back()) : summation.multiply(left, taps.back());
  }
  if (!transforms) return;
  winograd_.multiply(lines, taps);
  if (step + 1 == tiling_.steps()) summation.add_slice(winograd_.take_sums());
}

void PatchLoop::multiply(const ptx::Address& stage, const ptx::Value& turn, Summation& summation) {
  if (!tiling_.is_strip) {
    for (int step = 0; step < tiling_.steps(); ++step) multiply_step(stage, turn, step, summation);
    return summation.end_slice();
  }
  // Unrolled, a long window's fragments would all be loaded first, and spill.
  const auto multiply_taps = [&](const ptx::Value& first, int count) {
    for (int tap = 0; tap < count; ++tap) {
      for (int step = 0; step < tiling_.steps(); ++step) multiply_strip(stage, turn, step, first + tap, summation);
    }
    summation.end_slice();
  };
  const int most = Summation::kSliceSteps / tiling_.steps();
  const int each = std::min(most, tiling_.taps_down / 2);
  const int looped = tiling_.taps_down <= most ? 0 : tiling_.taps_down / each * each;
  if (looped > 0) ptx::for_range(0, looped, each, [&](const ptx::Value& first) { multiply_taps(first, each); });
  multiply_taps(looped, tiling_.taps_down - looped);
}

void PatchLoop::run_turn(const CopyRing::Turn& turn, Summation& summation) {
  const ptx::Value slice = turn.number / tiling_.taps_across;
  const ptx::Value across = turn.number % tiling_.taps_across;
  const ptx::Value has_next_slice = slice + 1 < tiling_.slices;
  await_turn(turn.number);
  ptx::if_then(turn.has_ahead, [&] { copy_weights(turn.free_stage, turn.ahead); });
  if (tiling_.patches > 1) ptx::if_then(has_next_slice & (across == 0), [&] { copy_patch(slice + 1); });
  ring_.copies().commit();
  multiply(turn.stage, turn.number, summation);
  if (tiling_.patches > 1 || tiling_.slices == 1 || place_.given_patch) return;
  ptx::if_then(has_next_slice & (across == tiling_.taps_across - 1), [&] {
    ptx::sync_block();
    copy_patch(slice + 1);
    ring_.copies().commit();
  });
}

// This is rare, so it is short rather than fast.
void PatchLoop::redo_turn(const ptx::Value& turn, Summation& summation) {
  copy_weights(ring_.stage(0), turn);
  ptx::if_then(turn % tiling_.taps_across == 0, [&] { copy_patch(turn / tiling_.taps_across); });
  ring_.copies().commit();
  await_turn(turn);
  multiply(ring_.stage(0), turn, summation);
  ptx::sync_block();
}

void PatchLoop::run_with_copies(const ptx::Accumulators& sums) {
  if (!weights_.is_weight()) Frame::wait_for_previous_kernel();
  copy_weights(ring_.stage(0), 0);
  Frame::wait_for_previous_kernel();
  copy_patch(0);
  ring_.copies().commit();

  Summation summation(sums, tiling_.sums, product_.type);
  ring_.run({0, tiling_.turns()}, [&](const CopyRing::Turn& turn) { run_turn(turn, summation); });
  summation.finish(frame_, tiling_.turns() * tiling_.steps() * tiling_.taps_down, [&] {
    ptx::for_range(0, tiling_.turns(), 1, [&](const ptx::Value& turn) { redo_turn(turn, summation); });
  });
}

// Each turn brings a share of the next patch through registers, and copies the next turn's weights.
void PatchLoop::run_through_registers(NarrowedSummation& narrowed) {
  const auto load_patch = [&](const ptx::Value& slice, const ptx::Value& first_pass, int passes,
                              const ptx::Value& wanted) {
    for (int pass = 0; pass < passes; ++pass) {
      const ptx::Value pixel = (first_pass + pass) * (frame_.threads() / tiling_.pixel_threads()) +
                               ptx::thread_index() / tiling_.pixel_threads();
      copy_pixel(narrowed.left(), slice, pixel, wanted & (pixel < tiling_.pixels()));
    }
  };
  Frame::wait_for_previous_kernel();
  load_patch(0, 0, tiling_.passes(tiling_.pixels()), true);
  copy_weights(ring_.stage(0), 0);
  ring_.copies().commit();
  narrowed.start(ring_.stage(1));
  ring_.run({0, tiling_.turns()}, [&](const CopyRing::Turn& turn) {
    const ptx::Value next_slice = turn.number / tiling_.taps_across + 1;
    const int passes = tiling_.slices > 1 ? tiling_.patch_passes_per_turn() : 0;
    load_patch(next_slice, turn.number % tiling_.taps_across * passes, passes, next_slice < tiling_.slices);
    // The barrier and the branch keep the assembler from moving the loads and their stores together.
    ring_.await();
    ptx::if_then(turn.has_ahead, [&] { copy_weights(turn.free_stage, turn.ahead); });
    ring_.copies().commit();
    for (int step = 0; step < tiling_.steps(); ++step)
      multiply_step(turn.stage, turn.number, step, narrowed.summation());
    narrowed.summation().end_slice();
    ptx::if_then(next_slice < tiling_.slices, [&] { narrowed.left().store(); });
  });
  ptx::sync_block();
  narrowed.end(ring_.stage(0));
}

void PatchLoop::convolve(Frame& frame, const Product& product, const PatchTiling& tiling, const Place& place, int run,
                         const ptx::Accumulators& sums) {
  if (!tiling.is_narrowed) return PatchLoop(frame, product, tiling, place, run).run_with_copies(sums);
  NarrowedSummation narrowed(frame, {&product, 1}, sums);
  frame.run_part([&] { PatchLoop(frame, product, tiling, place, run).run_through_registers(narrowed); });
  narrowed.finish({0, 0, place.first_filter + place.warp_column, run}, [&] {
    const Product original = in_a_plane(Product(frame.context()));
    PatchConfig wide = tiling;
    wide.sums = Sums::Wide;
    wide.is_winograd = false;
    wide.chunks = ptx::kChunksPerStep;
    wide.patches = 2;
    if (PatchTiling(wide, product).shared_bytes() > tiling.shared_bytes()) wide.patches = 1;
    frame.run_part([&] { convolve(frame, original, PatchTiling(wide, original), place, run, sums); });
  });
}

}  // namespace kiln
