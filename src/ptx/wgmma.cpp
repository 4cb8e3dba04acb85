#include "ptx/wgmma.hpp"

#include "base/format.hpp"

namespace kiln::ptx {
namespace {

constexpr unsigned kSwizzle128 = 1U << 30;
constexpr unsigned kAddressMask = 0x3ffff;

std::string opcode_and_sums(const Accumulators& sums, int row_tile, DType type) {
  Values registers;
  for (int column_tile = 0; column_tile < sums.column_tiles(); ++column_tile) {
    for (const Variable& sum : sums.tile(row_tile, column_tile)) registers.push_back(sum.storage());
  }
  return format("wgmma.mma_async.sync.aligned.m64n{0}k{1}.{2}.{3}.{3} {4}", sums.column_tiles() * kMmaColumns,
                kStepBytes / size_of(type), suffix_of(registers[0].type()), operand_suffix(type), braces(registers));
}

}  // namespace

MatrixDescriptor::MatrixDescriptor(const Address& start, int group_pitch, int block_pitch)
    : bits_(join_halves(((bitcast(start.value(), Type::U32) & kAddressMask) >> 4) | (block_pitch / 16 << 16),
                        Value::integer(Type::U32, kSwizzle128 | static_cast<unsigned>(group_pitch / 16)))) {}

void begin_products() { emit("wgmma.fence.sync.aligned"); }
void commit_products() { emit("wgmma.commit_group.sync.aligned"); }
void wait_for_products(int unfinished) { emit(format("wgmma.wait_group.sync.aligned {}", unfinished)); }

void multiply_async(const Accumulators& sums, int row_tile, const Value& left, const Value& right, DType type,
                    const Value& accumulate) {
  // Only floats can be negated, and only 16-bit ones transposed.
  const char* switches = type == DType::I8 ? "" : size_of(type) == 1 ? ", 1, 1" : ", 1, 1, 0, 0";
  emit(format("{}, {}, {}, {}{}", opcode_and_sums(sums, row_tile, type), left, right, to_register(accumulate),
              switches));
}

void multiply_async_transposed(const Accumulators& sums, int row_tile, std::span<const Value> left, const Value& right,
                               DType type) {
  emit(
      format("{}, {}, {}, {}, 1, 1, 1", opcode_and_sums(sums, row_tile, type), braces(left), right, to_register(true)));
}

}  // namespace kiln::ptx
