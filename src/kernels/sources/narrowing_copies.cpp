#include "kernels/sources/narrowing_copies.hpp"

#include <limits>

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

ptx::Value combine_in_block(const Frame& frame, const ptx::Address& scratch, const ptx::Value& own,
                            const ptx::Combine& combine) {
  const int warps = frame.threads() / ptx::kWarpSize;
  ptx::store(scratch + ptx::warp_index() * 4, DType::F32, ptx::reduce_lanes(own, combine), ptx::lane_index() == 0);
  ptx::sync_block();
  return ptx::reduce_lanes(ptx::load(scratch + ptx::lane_index() % warps * 4, DType::F32), combine, 1, warps);
}

}  // namespace

NarrowingCopies::NarrowingCopies(const ptx::Variable& peak, Underflow underflow) : peak_(peak) {
  if (underflow == Underflow::Measured) loss_.emplace(0.0F);
}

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

ptx::Value NarrowingCopies::loaded_mass() const {
  ptx::Value mass = ptx::Value::real(ptx::Type::F32, 0);
  for (const Chunk& chunk : loaded_) {
    mass = mass + ptx::abs(chunk.elements[0]);
    for (const ptx::Value& element : chunk.elements) mass = mass + ptx::abs(element);
  }
  return scaled(mass);
}

// An operand that is too large for any scale gets none, so that it overflows and is noticed.
void NarrowingCopies::fit_scale(const ptx::Value& typical_peak, float fitted_peak) {
  constexpr float kMostScale = 0x1p96F;  // so that unscaling by one operand stays within range
  constexpr float kUsualPeak = 4;
  const ptx::Value excess = ptx::select(typical_peak == 0.0F, kUsualPeak, typical_peak) * (2 / fitted_peak);
  scale_ = reciprocal_of_power(ptx::select(excess > kMostScale, 1.0F, ptx::max(excess, 1 / kMostScale)));
}

ptx::Value NarrowingCopies::inverse_scale() const { return reciprocal_of_power(scale_.value()); }

ptx::Value NarrowingCopies::loss() const {
  const ptx::Value loss = loss_.value().get();
  return ptx::select(loss == 0.0F, 0.0F, ptx::max(scaled(loss), std::numeric_limits<float>::min()));
}

void NarrowingCopies::measure_loss(const Chunk& chunk) const {
  const ptx::Value most = inverse_scale() * kMostUnderflow;
  ptx::Value loss = loss_.value().get();
  for (const ptx::Value& element : chunk.elements) {
    const ptx::Value size = ptx::abs(element);
    loss = ptx::select(size < most * (1 / kUnderflowShare), loss + ptx::min(size, most), loss);
  }
  loss_.value().set(loss);
}

void NarrowingCopies::store() {
  for (Chunk& chunk : loaded_) {
    const ptx::Value peak = peak_of(chunk);
    peak_.set(ptx::max(peak_.get(), scaled(peak)));
    ptx::Values elements;
    for (const ptx::Value& element : chunk.elements) elements.push_back(scaled(element));
    ptx::Values words = ptx::pack(elements, DType::F16);
    if (loss_) {
      measure_loss(chunk);
    } else {
      words[0] = ptx::select((peak > 0.0F) & (scaled(peak) <= kMostUnderflow), words[0] | 1U, words[0]);
    }
    ptx::store_words(chunk.to, words, kChunkBytes, chunk.wanted);
  }
  loaded_.clear();
}

// Two loads, a maximum and a product for each element, a conversion for each pair, and what is done about underflow.
double NarrowingCopies::instructions_for(double bytes, Underflow underflow) {
  return (21 + 3 * (underflow == Underflow::Measured ? kRegistersPerChunk : 1)) * bytes /
         (kChunkBytes * ptx::kWarpSize);
}

ptx::Value block_maximum(const Frame& frame, const ptx::Address& scratch, const ptx::Value& own) {
  return combine_in_block(frame, scratch, own, ptx::max);
}

ptx::Value block_total(const Frame& frame, const ptx::Address& scratch, const ptx::Value& own) {
  return combine_in_block(frame, scratch, own, std::plus<>());
}

Work narrowed(Work copies, Underflow underflow) {
  copies.instructions += NarrowingCopies::instructions_for(copies.local_bytes, underflow);
  copies.global_bytes *= 2;
  copies.global_lines *= 4;
  copies.local_bytes += copies.global_bytes;
  return copies;
}

}  // namespace kiln
