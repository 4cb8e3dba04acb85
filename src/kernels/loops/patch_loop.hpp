#pragma once

#include "kernels/loops/copy_ring.hpp"
#include "kernels/loops/summation.hpp"
#include "kernels/loops/winograd_slice.hpp"
#include "kernels/sources/operand_loader.hpp"

namespace kiln {

class NarrowedSummation;

struct PatchTiling : PatchConfig {
  static constexpr int kWidth = ptx::kMmaRows;

  PatchTiling(const PatchConfig& config, const Product& product);

  int warps() const { return warps_down * warps_across; }
  int threads() const { return 32 * warps(); }
  int height() const { return lines * warps_down * (is_strip ? kWidth : 1); }
  int width() const { return is_strip ? 1 : kWidth; }
  int filters() const { return columns * warps_across; }
  int pixel_bytes() const { return chunks * 16; }
  int pixels() const { return (height() + extra_height) * (width() + extra_width); }
  int line_bytes() const {
    return given_chunks > 0 ? kWidth * given_chunks * 16 : (kWidth + extra_width) * pixel_bytes();
  }
  int loaded_lines() const { return lines + extra_height; }  // by a warp, for a step
  // Of a strip, this is the whole patch: a row has a pixel of each line, and a chunk that keeps rows in other banks.
  ptx::SharedTile line() const;
  int patch_bytes() const { return given_chunks > 0 ? 0 : line().bytes() * (is_strip ? 1 : height() + extra_height); }
  int stage_bytes() const { return taps_down * filters() * pixel_bytes(); }
  int shared_bytes() const { return 2 * stage_bytes() + patches * patch_bytes(); }
  int accumulators() const { return lines * columns / 2; }
  int column_tiles() const { return columns / ptx::kMmaColumns; }
  int steps() const { return chunks / ptx::kChunksPerStep; }  // of a tap
  int turns() const { return slices * taps_across; }
  int pixel_threads() const { return ptx::SharedTile(1, chunks).threads_per_row(); }
  int passes(int rows) const { return (rows * pixel_threads() + threads() - 1) / threads(); }  // to copy them
  int patch_passes_per_turn() const { return (passes(pixels()) + taps_across - 1) / taps_across; }
  bool is_padded() const { return slices * chunks > channel_chunks; }  // the last slice, with zeros
  int registers() const;                                               // an estimate
  // As `patch_grid`, with a strip's phases across.
  Shape grid(const Product& product) const;

  bool is_narrowed;
  // A warp deals a strip's pixels out to its lines in turn, so that the next tap reads the next line, as in an image.
  bool is_strip;
  int taps_down;
  int taps_across;
  int extra_height;
  int extra_width;
  int phases;  // of a dilated strip: a patch has the pixels that lie so far apart
  int channel_chunks;
  int slices;  // of the channels
};

// A convolution of one patch of an image. A row tile is 16 pixels of a line. A stage has the weights for one column of
// the window, whose taps share the lines that a warp has loaded.
class PatchLoop {
 public:
  struct Place {
    ptx::Value image;
    ptx::Value top;  // of the block's outputs
    ptx::Value left;
    ptx::Value first_filter;
    ptx::Value warp_line;
    ptx::Value warp_column;
    std::optional<ptx::Address> given_patch;
  };
  // It waits for the previous kernel. If the tiling narrows, the product is one of `with_narrowed_rows`.
  static void convolve(Frame& frame, const Product& product, const PatchTiling& tiling, const Place& place, int run,
                       const ptx::Accumulators& sums, const ptx::Body& before_checks = {});

 private:
  PatchLoop(Frame& frame, const Product& product, const PatchTiling& tiling, const Place& place, int run);

  ptx::Address patch_in(const ptx::Value& slice) const;
  ptx::Value tap_across(const ptx::Value& turn) const;
  ptx::Value own_chunk() const;
  ptx::Value has_chunk() const;
  ptx::Value has_channels(const ptx::Value& slice) const;
  void copy_weights(const ptx::Address& stage, const ptx::Value& turn);
  // A pixel of the patch, and the thread's chunk of it.
  struct Pixel {
    ptx::Address chunk;
    ptx::Value offset;  // in the image
    ptx::Value is_inside;
  };
  Pixel locate(const ptx::Value& slice, const ptx::Value& down, const ptx::Value& across) const;
  Pixel locate(const ptx::Value& slice, const ptx::Value& pixel) const;
  void for_own_pixels(const std::function<void(const ptx::Value&)>& body) const;
  void await_turn(const ptx::Value& turn);
  void copy_pixel(ptx::ChunkCopies& copies, const ptx::Value& slice, const Pixel& pixel,
                  const ptx::Value& wanted) const;
  void copy_patch_in_loop(const ptx::Value& slice);
  void copy_patch(const ptx::Value& slice);
  ptx::TilePlace place_of_line(const ptx::Value& turn, int line) const;
  void multiply_step(const ptx::Address& stage, const ptx::Value& turn, int step, Summation& summation);
  void multiply(const ptx::Address& stage, const ptx::Value& turn, Summation& summation);
  void run_turn(const CopyRing::Turn& turn, Summation& summation);
  void redo_turn(const ptx::Value& turn, Summation& summation);
  void run_with_copies(const ptx::Accumulators& sums, const ptx::Body& before_checks);
  void run_through_registers(NarrowedSummation& narrowed);

  Frame& frame_;
  const Product& product_;
  const Window& window_;
  const PatchTiling& tiling_;
  const Place& place_;
  ptx::SharedTile line_;
  ptx::SharedTile filters_;  // of one tap
  CopyRing ring_;            // of weights
  ptx::Address patches_;
  OperandLoader weights_;
  WinogradSlice winograd_;
};

}  // namespace kiln
