#pragma once

#include <optional>
#include <vector>

#include "kernels/frame/frame.hpp"
#include "ptx/tiles.hpp"
#include "target/resources.hpp"

namespace kiln {

// Of a row as scaled, at most.
inline constexpr float kNarrowedPeak = 8;

// Of an operand that a tactic may narrow beforehand, into a copy.
inline constexpr double kLargestCopyBytes = 256 << 20;

// What never becomes all zeros by underflow, since a line of zeros is taken to have exact results. A chunk will do
// where it lies along the depth, and so in one line.
enum class Nonzero { Chunks, Elements };

// Fills tiles of F16 from an operand of F32, through registers, scaled by a power of two.
class NarrowingCopies : public ptx::ChunkCopies {
 public:
  static constexpr int kRegistersPerChunk = 8;

  // `peak` follows the largest magnitude that the thread has stored.
  explicit NarrowingCopies(const ptx::Variable& peak, Nonzero kept = Nonzero::Chunks) : peak_(peak), kept_(kept) {}

  int source_bytes() const override { return 4 * kRegistersPerChunk; }
  // Only loads. A chunk must be whole.
  void copy(const ptx::Address& to, const ptx::Address& from, const ptx::Value& wanted, const ptx::Value& inside,
            bool is_reread, const ptx::Value& bytes) override;
  // Of what the thread has loaded and not yet stored.
  ptx::Value loaded_peak() const;
  // Without this, the scale is one. Before the first store, and in a scope that outlasts the last. All threads must
  // give the same magnitude.
  void fit_scale(const ptx::Value& typical_peak);
  void store();

  ptx::Value inverse_scale() const;

  // Of warps, beyond those of plain copies of so many bytes of F16.
  static double instructions_for(double bytes, Nonzero kept);

 private:
  struct Chunk {
    ptx::Address to;
    ptx::Value wanted;
    ptx::Values elements;
  };
  static ptx::Value peak_of(const Chunk& chunk);
  ptx::Value scaled(const ptx::Value& x) const { return scale_ ? x * *scale_ : x; }

  std::vector<Chunk> loaded_;
  std::optional<ptx::Value> scale_;
  ptx::Variable peak_;
  Nonzero kept_;
};

// `scratch` has a word for each warp.
ptx::Value block_maximum(const Frame& frame, const ptx::Address& scratch, const ptx::Value& own);

// What filling some tiles takes if they are narrowed, given what plain copies would take.
Work narrowed(Work copies, Nonzero kept = Nonzero::Chunks);

}  // namespace kiln
