#include "kernels/sources/narrowing_copies.hpp"

#include "base/error.hpp"
#include "graph/access.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

// Of the power of two that a normal number is at least.
ptx::Value reciprocal_of_power(const ptx::Value& x) {
  constexpr unsigned kExponentBits = 0x7f800000;
  constexpr unsigned kBitsOfOne = 0x3f800000;
  const ptx::Value exponent = ptx::bitcast(x, ptx::Type::U32) & kExponentBits;
  return ptx::bitcast(ptx::Value::integer(ptx::Type::U32, 2 * kBitsOfOne) - exponent, ptx::Type::F32);
}

}  // namespace

void NarrowingCopies::copy(const ptx::Address& to, const ptx::Address& from, const ptx::Value& wanted,
                           const ptx::Value& inside, bool /*is_reread*/, const ptx::Value& bytes) {
  KILN_ASSERT(bytes.is(kChunkBytes));
  // The assembler would move a load of read-only memory past a barrier, down to its use.
  loaded_.push_back(
      {to, wanted, ptx::load_vector(from.in(ptx::Space::Global), DType::F32, kRegistersPerChunk, wanted & inside)});
}

ptx::Value NarrowingCopies::peak_of(const Chunk& chunk) {
  ptx::Values sizes;
  for (const ptx::Value& element : chunk.elements) sizes.push_back(ptx::abs(element));
  return ptx::fold(sizes, ptx::max);
}

ptx::Value NarrowingCopies::loaded_peak() const {
  ptx::Value peak = ptx::Value::real(ptx::Type::F32, 0);
  for (const Chunk& chunk : loaded_) peak = ptx::max(peak, peak_of(chunk));
  return peak;
}

// The peak comes to lie between 4 and 8. That leaves slices of products room for outliers a thousand times as large.
void NarrowingCopies::fit_scale(const ptx::Value& typical_peak) {
  constexpr float kMostScale = 0x1p96F;  // so that unscaling by one operand stays within range
  const ptx::Value held = ptx::min(ptx::max(typical_peak * (2 / kNarrowedPeak), 1 / kMostScale), kMostScale);
  scale_ = reciprocal_of_power(ptx::select(typical_peak == 0.0F, 1.0F, held));
}

ptx::Value NarrowingCopies::inverse_scale() const { return reciprocal_of_power(scale_.value()); }

void NarrowingCopies::store() {
  constexpr float kRoundsToZero = 0x1p-25F;
  for (Chunk& chunk : loaded_) {
    const ptx::Value peak = peak_of(chunk);
    peak_.set(ptx::max(peak_.get(), scaled(peak)));
    ptx::Values elements;
    for (const ptx::Value& element : chunk.elements) elements.push_back(scaled(element));
    ptx::Values words = ptx::pack(elements, DType::F16);
    const auto keep_bit = [&](int number, const ptx::Value& size, const ptx::Value& scaled_size) {
      ptx::Value& word = words[number / 2];
      word = ptx::select((size > 0.0F) & (scaled_size <= kRoundsToZero), word | (1U << number % 2 * 16), word);
    };
    if (kept_ == Nonzero::Chunks) keep_bit(0, peak, scaled(peak));
    for (int number = 0; kept_ == Nonzero::Elements && number < kRegistersPerChunk; ++number)
      keep_bit(number, ptx::abs(chunk.elements[number]), ptx::abs(elements[number]));
    ptx::store_words(chunk.to, words, kChunkBytes, chunk.wanted);
  }
  loaded_.clear();
}

// Two loads, a maximum and a product for each element, a conversion for each pair, and keeping the bits.
double NarrowingCopies::instructions_for(double bytes, Nonzero kept) {
  return (21 + 3 * (kept == Nonzero::Chunks ? 1 : kRegistersPerChunk)) * bytes / (kChunkBytes * ptx::kWarpSize);
}

ptx::Value block_maximum(const Frame& frame, const ptx::Address& scratch, const ptx::Value& own) {
  const int warps = frame.threads() / ptx::kWarpSize;
  ptx::store(scratch + ptx::warp_index() * 4, DType::F32, ptx::reduce_lanes(own, ptx::max), ptx::lane_index() == 0);
  ptx::sync_block();
  return ptx::reduce_lanes(ptx::load(scratch + ptx::lane_index() % warps * 4, DType::F32), ptx::max, 1, warps);
}

Work narrowed(Work copies, Nonzero kept) {
  copies.instructions += NarrowingCopies::instructions_for(copies.local_bytes, kept);
  copies.global_bytes *= 2;
  copies.global_lines *= 4;
  copies.local_bytes += copies.global_bytes;
  return copies;
}

}  // namespace kiln
