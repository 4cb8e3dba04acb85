#pragma once

#include "ptx/mma.hpp"

// Asynchronous matrix products of a warpgroup, on operands of 8 or 16 bits in tiles of 128-byte swizzled rows. Only
// sm_90a. A row tile of the accumulators is 64 rows, of which each of the four warps holds 16.
namespace kiln::ptx {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kSwizzledRowBytes = 128;
inline constexpr int kSwizzledRowElements = 64;  // of 16 bits
inline constexpr int kStepsPerRow = 4;
inline constexpr int kStepBytes = 32;

inline int swizzled_row_elements(DType type) { return kSwizzledRowBytes / size_of(type); }

// Where an operand lies in shared memory.
class MatrixDescriptor {
 public:
  // `group_pitch` is the distance between groups of eight rows. An operand stored as [depth, columns] has blocks of 64
  // columns, `block_pitch` apart.
  explicit MatrixDescriptor(const Address& start, int group_pitch = 8 * kSwizzledRowBytes, int block_pitch = 16);
  Value advanced(int bytes) const { return bits_ + bytes / 16; }

 private:
  Value bits_;
};

// Products go between begin and commit. Their accumulators must not be touched until they have been waited for.
void begin_products();
void commit_products();
void wait_for_products(int unfinished);

// One step for one row tile. Without `accumulate`, the sums start afresh.
void multiply_async(const Accumulators& sums, int row_tile, const Value& left, const Value& right, DType type,
                    const Value& accumulate = true);
// With the left operand in registers, and the right one stored as [depth, columns].
void multiply_async_transposed(const Accumulators& sums, int row_tile, std::span<const Value> left, const Value& right,
                               DType type);

}  // namespace kiln::ptx
