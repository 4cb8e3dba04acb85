#pragma once

#include <optional>
#include <vector>

#include "kernels/frame/frame.hpp"
#include "ptx/tiles.hpp"
#include "target/resources.hpp"

namespace kiln {

// The powers of two that scaling puts an operand's peak just below. A slice's sum of products must stay within F16.
// Weights get the least, because what they lose to underflow is measured, and what rows lose is only bounded.
inline constexpr float kWeightPeak = 4;
inline constexpr float kRowPeak = 128;
inline constexpr float kValuePeak = 16;  // of attention

inline constexpr float kMostUnderflow = 0x1p-25F;  // of one rounding to F16
// A result may lose this share of its terms' magnitudes to each kind of underflow.
inline constexpr float kUnderflowShare = 0x1p-8F;

// Of an operand that a tactic may narrow beforehand, into a copy.
inline constexpr double kLargestCopyBytes = 256 << 20;

// What is done about elements that are too small for F16.
enum class Underflow {
  KeepsBit,  // a chunk never becomes all zeros, since a row of zeros is taken to have exact results
  Measured,
};

// Fills tiles of F16 from an operand of F32, through registers, scaled by a power of two.
class NarrowingCopies : public ptx::ChunkCopies {
 public:
  static constexpr int kRegistersPerChunk = 8;

  // `peak` follows the largest magnitude that the thread has stored.
  explicit NarrowingCopies(const ptx::Variable& peak, Underflow underflow = Underflow::KeepsBit);

  int source_bytes() const override { return 4 * kRegistersPerChunk; }
  // Only loads. A chunk must be whole.
  void copy(const ptx::Address& to, const ptx::Address& from, const ptx::Value& wanted, const ptx::Value& inside,
            bool is_reread, const ptx::Value& bytes) override;
  // Of what the thread has loaded and not yet stored.
  ptx::Value loaded_peak() const;
  // Likewise, as scaled: the sum of the magnitudes, with each chunk's first twice, since that one meets a kept bit.
  ptx::Value loaded_mass() const;
  // Without this, the scale is one. Before the first store, and in a scope that outlasts the last. All threads must
  // give the same magnitude.
  void fit_scale(const ptx::Value& typical_peak, float fitted_peak);
  void store();

  ptx::Value inverse_scale() const;
  // As scaled, the most that the thread's stored elements have lost in all, but for those that lost only their share.
  ptx::Value loss() const;

  // Of warps, beyond those of plain copies of so many bytes of F16.
  static double instructions_for(double bytes, Underflow underflow);

 private:
  struct Chunk {
    ptx::Address to;
    ptx::Value wanted;
    ptx::Values elements;
  };
  static ptx::Value peak_of(const Chunk& chunk);
  void measure_loss(const Chunk& chunk) const;
  ptx::Value scaled(const ptx::Value& x) const { return scale_ ? x * *scale_ : x; }

  std::vector<Chunk> loaded_;
  std::optional<ptx::Value> scale_;
  ptx::Variable peak_;
  std::optional<ptx::Variable> loss_;  // before scaling, which could make it vanish
};

// `scratch` has a word for each warp.
ptx::Value block_maximum(const Frame& frame, const ptx::Address& scratch, const ptx::Value& own);
ptx::Value block_total(const Frame& frame, const ptx::Address& scratch, const ptx::Value& own);

// What filling some tiles takes if they are narrowed, given what plain copies would take.
Work narrowed(Work copies, Underflow underflow = Underflow::KeepsBit);

}  // namespace kiln
