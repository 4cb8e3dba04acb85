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
      extra_height(is_strip ? taps_down - 1 : halo_of(*product.window, 0)),
      extra_width(halo_of(*product.window, 1)),
      phases(is_strip ? static_cast<int>(product.window->conv.dilations[0]) : 1),
      channel_chunks(
          static_cast<int>(product.window->channels.constant() * size_of(product.tile_type(sums)) / kChunkBytes)),
      slices((channel_chunks + chunks - 1) / chunks) {}

ptx::SharedTile PatchTiling::line() const {
  if (is_strip) return {(pixels() + lines - 1) / lines, lines * chunks + 1};
  return {kWidth + extra_width, given_chunks > 0 ? given_chunks : chunks};
}

Shape PatchTiling::grid(const Product& product) const {
  Shape grid = patch_grid(product, height() * phases, width(), filters());
  grid[2] = grid[2] * phases;
  return grid;
}

int PatchTiling::registers() const {
  // A strip's window slides over its lines, so few are alive at once.
  const int line_words = 4 * (is_strip ? lines + (taps_down > lines && steps() > 1 ? 3 : 2) : loaded_lines());
  // The assembler loads a step's lines during the step before, and overlaps two slices.
  const int overlap = sums == Sums::Promoted && steps() > 1 ? line_words + (steps() > 2 ? accumulators() / 2 : 0) : 0;
  const int chunks_in_flight = slices > 1 ? patch_passes_per_turn() : 0;
  const int transformed = is_winograd ? accumulators() / 2 : 0;
  return accumulators() + transformed + line_words + columns / 2 + 56 +
         Summation::registers(sums, lines, column_tiles()) +
         std::max(overlap, is_narrowed ? NarrowingCopies::kRegistersPerChunk * chunks_in_flight : 0);
}

PatchLoop::PatchLoop(Frame& frame, const Product& product, const PatchTiling& tiling, const Place& place, int run)
    : frame_(frame),
      product_(product),
      window_(*product.window),
      tiling_(tiling),
      place_(place),
      line_(tiling.line()),
      filters_(tiling.filters(), tiling.chunks),
      ring_(frame, 2, tiling.stage_bytes()),
      patches_(frame.allocate(tiling.patches * tiling.patch_bytes())),
      weights_(frame, product, OperandLoader::Side::Right, filters_, frame.threads(),
               {0, place.first_filter, run, true}) {}

ptx::Address PatchLoop::patch_in(const ptx::Value& slice) const {
  if (place_.given_patch) return *place_.given_patch + slice * tiling_.pixel_bytes();
  return patches_ + slice % tiling_.patches * tiling_.patch_bytes();
}

// The last slice of narrowed sums tells chance from underflow, so it is of the middle, which is never padding.
ptx::Value PatchLoop::tap_across(const ptx::Value& turn) const {
  return (turn + (tiling_.is_narrowed ? tiling_.taps_across / 2 + 1 : 0)) % tiling_.taps_across;
}

ptx::Value PatchLoop::own_chunk() const { return ptx::thread_index() % tiling_.pixel_threads(); }

ptx::Value PatchLoop::has_channels(const ptx::Value& slice) const {
  return tiling_.is_padded() ? slice * tiling_.chunks + own_chunk() < tiling_.channel_chunks : true;
}

void PatchLoop::copy_weights(const ptx::Address& stage, const ptx::Value& turn) {
  const ptx::Value slice = turn / tiling_.taps_across;
  weights_.copy_several(ring_.copies(), stage,
                        {.count = tiling_.taps_down,
                         .first_chunk = tap_across(turn) * tiling_.channel_chunks + slice * tiling_.chunks,
                         .chunks_apart = tiling_.taps_across * tiling_.channel_chunks,
                         .is_inside = has_channels(slice)});
}

PatchLoop::Pixel PatchLoop::locate(const ptx::Value& slice, const ptx::Value& down, const ptx::Value& across) const {
  const auto is_below = [&](const ptx::Value& position, const Dim& size) {
    return ptx::bitcast(position, ptx::Type::U32) < ptx::bitcast(frame_.size(size), ptx::Type::U32);
  };
  const ptx::Value y = place_.top - frame_.size(window_.conv.pads[0]) + down * tiling_.phases;
  const ptx::Value x = place_.left - frame_.size(window_.conv.pads[1]) + across;
  return {tiling_.is_strip
              ? patch_in(slice) + (down * tiling_.chunks + down / tiling_.lines + own_chunk()) * kChunkBytes
              : line_.at(patch_in(slice) + down * tiling_.line_bytes(), across, own_chunk()),
          y * frame_.size(window_.strides[1]) + x * frame_.size(window_.strides[2]),
          is_below(y, window_.input[1]) & is_below(x, window_.input[2]) & has_channels(slice)};
}

PatchLoop::Pixel PatchLoop::locate(const ptx::Value& slice, const ptx::Value& pixel) const {
  const int width = tiling_.width() + tiling_.extra_width;
  return locate(slice, pixel.assume_natural() / width, pixel.assume_natural() % width);
}

void PatchLoop::copy_pixel(ptx::ChunkCopies& copies, const ptx::Value& slice, const Pixel& pixel,
                           const ptx::Value& wanted) const {
  const int element_bytes = size_of(product_.type);
  const ptx::Address start = frame_.reads(StepContext::buffer_of(product_.left.value))
                                 .element(place_.image * frame_.size(window_.strides[0]), element_bytes)
                                 .element(slice * tiling_.chunks + own_chunk(), copies.source_bytes());
  copies.copy(pixel.chunk, start.element(pixel.offset, element_bytes), wanted, pixel.is_inside);
}

ptx::Value PatchLoop::has_chunk() const {
  return tiling_.pixel_threads() == tiling_.chunks ? true : own_chunk() < tiling_.chunks;
}

void PatchLoop::for_own_pixels(const std::function<void(const ptx::Value&)>& body) const {
  ptx::for_range(ptx::thread_index() / tiling_.pixel_threads(), tiling_.pixels(),
                 frame_.threads() / tiling_.pixel_threads(), body);
}

// Its code is short, and a prologue needs its order, in which each thread computes the chunks that it has copied.
void PatchLoop::copy_patch_in_loop(const ptx::Value& slice) {
  if (place_.given_patch) return;
  for_own_pixels(
      [&](const ptx::Value& pixel) { copy_pixel(ring_.copies(), slice, locate(slice, pixel), has_chunk()); });
}

// A thread keeps its place in a line from pass to pass, which saves most of the arithmetic. What the lines have beyond
// the patch's width comes last.
void PatchLoop::copy_patch(const ptx::Value& slice) {
  if (place_.given_patch || frame_.group().left || !frame_.context().specialized()) return copy_patch_in_loop(slice);
  const int pixels_in_pass = frame_.threads() / tiling_.pixel_threads();
  const ptx::Value own = ptx::thread_index() / tiling_.pixel_threads();
  const auto copy_columns = [&](int first_column, int width) {
    const int pixels = width * (tiling_.height() + tiling_.extra_height);
    for (int first = 0; first < pixels; first += pixels_in_pass) {
      const bool keeps_place = first % width == 0;
      const ptx::Value number = keeps_place ? own : own + first;
      copy_pixel(ring_.copies(), slice,
                 locate(slice, number / width + (keeps_place ? first / width : 0), number % width + first_column),
                 first + pixels_in_pass <= pixels ? true : own < pixels - first);
    }
  };
  ptx::if_then(has_chunk(), [&] {
    copy_columns(0, tiling_.width());
    copy_columns(tiling_.width(), tiling_.extra_width);
  });
}

// The padding stays zeros.
void PatchLoop::await_turn(const ptx::Value& turn) {
  if (!frame_.group().left) return ring_.await();
  ring_.await([&] {
    ptx::if_then(turn % tiling_.taps_across == 0, [&] {
      const ptx::Value slice = turn / tiling_.taps_across;
      const ComputedPixels computed(frame_, product_, place_.image, slice * tiling_.chunks + own_chunk());
      for_own_pixels([&](const ptx::Value& pixel) {
        const Pixel place = locate(slice, pixel);
        ptx::if_then(place.is_inside, [&] { computed.compute(place.chunk); });
      });
    });
  });
}

ptx::TilePlace PatchLoop::place_of_line(const ptx::Value& turn, int line) const {
  const ptx::Address patch = patch_in(turn / tiling_.taps_across);
  if (tiling_.is_strip) {
    return {line_, patch + (line * tiling_.chunks + line / tiling_.lines) * kChunkBytes,
            place_.warp_line / tiling_.lines * PatchTiling::kWidth, 0};
  }
  return {line_, patch + place_.warp_line * tiling_.line_bytes() + line * tiling_.line_bytes(),
          tap_across(turn) * window_.conv.dilations[1], 0};
}

void PatchLoop::multiply_step(const ptx::Address& stage, const ptx::Value& turn, int step, Summation& summation) {
  constexpr size_t kWordsPerLine = 4;
  const DType type = product_.tile_type(tiling_.sums);
  const bool transforms = tiling_.is_winograd && summation.is_promoted();
  const int spacing = static_cast<int>(window_.conv.dilations[0]) / tiling_.phases;  // of the taps, in lines
  ptx::Values lines;
  std::vector<ptx::Values> taps;
  for (int tap = 0; tap < tiling_.taps_down; ++tap) {
    const int first_line = tap * spacing;
    for (auto line = static_cast<int>(lines.size() / kWordsPerLine); line < first_line + tiling_.lines; ++line)
      std::ranges::copy(ptx::load_left(place_of_line(turn, line), 1, step, type), std::back_inserter(lines));
    const std::span<const ptx::Value> left = std::span(lines).subspan(kWordsPerLine * first_line);
    taps.push_back(ptx::load_right({filters_, stage + tap * filters_.bytes(), place_.warp_column, 0},
                                   tiling_.column_tiles(), step, type));
    if (!transforms) summation.multiply_noted(left, taps.back());
    summation.note_columns(taps.back());
    if (spacing > 1) summation.note_rows(left);
  }
  if (spacing == 1) summation.note_rows(lines, tiling_.taps_down);
  if (!transforms) return;
  winograd_.multiply(lines, taps);
  if (step + 1 == tiling_.steps()) summation.add_slice(winograd_.take_sums());
}

void PatchLoop::multiply(const ptx::Address& stage, const ptx::Value& turn, Summation& summation) {
  for (int step = 0; step < tiling_.steps(); ++step) multiply_step(stage, turn, step, summation);
  summation.end_slice();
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
  ptx::if_then(turn % tiling_.taps_across == 0, [&] { copy_patch_in_loop(turn / tiling_.taps_across); });
  ring_.copies().commit();
  await_turn(turn);
  multiply(ring_.stage(0), turn, summation);
  ptx::sync_block();
}

void PatchLoop::run_with_copies(const ptx::Accumulators& sums, const ptx::Body& before_checks) {
  if (!weights_.is_weight()) Frame::wait_for_previous_kernel();
  copy_weights(ring_.stage(0), 0);
  Frame::wait_for_previous_kernel();
  copy_patch(0);
  ring_.copies().commit();

  Summation summation(sums, tiling_.sums, product_.type);
  ring_.run({0, tiling_.turns()}, [&](const CopyRing::Turn& turn) { run_turn(turn, summation); });
  if (before_checks) before_checks();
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
      copy_pixel(narrowed.left(), slice, locate(slice, pixel), wanted & has_chunk() & (pixel < tiling_.pixels()));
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
    multiply(turn.stage, turn.number, narrowed.summation());
    ptx::if_then(next_slice < tiling_.slices, [&] { narrowed.left().store(); });
  });
  ptx::sync_block();
  narrowed.end(ring_.stage(0));
}

void PatchLoop::convolve(Frame& frame, const Product& product, const PatchTiling& tiling, const Place& place, int run,
                         const ptx::Accumulators& sums, const ptx::Body& before_checks) {
  if (!tiling.is_narrowed) return PatchLoop(frame, product, tiling, place, run).run_with_copies(sums, before_checks);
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
