// mma, ldmatrix, stmatrix and movmatrix.
#include <algorithm>

#include "sim/isa/access.hpp"
#include "sim/isa/fragments.hpp"

namespace kiln::sim {
namespace {

constexpr u16 transposed = 1;

// An 8 by 8 matrix of 16-bit values in row-major order is exactly one register of a warp.
using Matrix = std::array<u16, 64>;

void copy_matrix(void* target, const void* source, bool transpose) {
  Matrix rows;
  std::memcpy(rows.data(), source, sizeof rows);
  if (!transpose) {
    std::memcpy(target, rows.data(), sizeof rows);
    return;
  }
  // Three perfect shuffles move an index's row bits to where its column bits were.
  for (int pass = 0; pass < 3; ++pass) {
    Matrix shuffled;
    for (size_t i = 0; i < 32; ++i) {
      shuffled[2 * i] = rows[i];
      shuffled[2 * i + 1] = rows[32 + i];
    }
    rows = shuffled;
  }
  std::memcpy(target, rows.data(), sizeof rows);
}

// The operands are the matrices and then the address. Lanes 8 * i to 8 * i + 7 give the rows of matrix i.
template <Access Kind>
void run_matrix_transfer(Warp& warp, const Instruction& instruction, Mask mask) {
  if (!gather_whole_warp(warp, mask)) return;
  const u32 count = instruction.count;
  Lanes<u8*> rows;
  const Lanes<u64> addresses = addresses_of(warp, instruction.operands[count], instruction.offset);
  locate(warp, Space::Shared, addresses, 16, Kind, all_lanes >> (32 - 8 * count), rows);
  for (size_t i = 0; i < count; ++i) {
    Matrix matrix;
    u8* lanes = warp.lanes<u8>(instruction.operands[i]);
    if constexpr (Kind == Access::Read) {
      for (size_t row = 0; row < 8; ++row) std::memcpy(&matrix[row * 8], rows[i * 8 + row], 16);
      copy_matrix(lanes, matrix.data(), instruction.has(transposed));
    } else {
      copy_matrix(matrix.data(), lanes, instruction.has(transposed));
      for (size_t row = 0; row < 8; ++row) std::memcpy(rows[i * 8 + row], &matrix[row * 8], 16);
    }
  }
  warp.tick();
}

void run_movmatrix(Warp& warp, const Instruction& instruction, Mask mask) {
  if (gather_whole_warp(warp, mask))
    copy_matrix(warp.lanes<u8>(instruction.operands[0]), warp.lanes<u8>(instruction.operands[1]), true);
}

void decode_matrix_move(Decoder& decoder) {
  Instruction& instruction = decoder.instruction();
  decoder.expect("m8n8");
  decoder.expect("b16");
  if (decoder.name() == "movmatrix") {
    decoder.require(75, 78);
    decoder.expect("trans");
    decoder.target(Type::B32);
    decoder.source(Type::B32);
    instruction.run = run_movmatrix;
    return;
  }
  const u32 count = instruction.count = 1U << decoder.expect_one({"x1", "x2", "x4"});
  instruction.flags = decoder.take("trans") ? transposed : 0;
  decoder.take_space();
  if (decoder.name() == "ldmatrix") {
    decoder.require(75, 65);
    decoder.targets(Type::B32, count);
    instruction.offset = decoder.address();
    instruction.run = run_matrix_transfer<Access::Read>;
    return;
  }
  decoder.require(90, 78);
  instruction.offset = decoder.address();
  decoder.sources(Type::B32, count);
  std::rotate(instruction.operands.begin(), instruction.operands.begin() + 1, instruction.operands.begin() + count + 1);
  instruction.run = run_matrix_transfer<Access::Write>;
}

struct Product {
  Type d;
  Type a;
  Type b;
  Type c;
  u32 d_registers;
  u32 b_registers;
  bool saturate;
};

// Register i of B holds 16 bytes of each column, from byte 16 * i. `PerLane` elements fit in one lane of it.
template <u32 PerLane>
void gather_b(const Warp& warp, const Operand* registers, const Product& product, float* b) {
  constexpr u32 depth = 4 * PerLane;
  for (u32 i = 0; i < product.b_registers; ++i) {
    std::array<float, 8 * depth> columns;
    unpack_elements(product.b, warp.lanes<u8>(registers[i]), 128, columns.data());
    transpose_columns(columns.data(), depth, b + i * columns.size());
  }
}

template <u32 PerLane>
void run_mma(Warp& warp, const Instruction& instruction, Mask mask) {
  if (!gather_whole_warp(warp, mask)) return;
  const auto& product = *static_cast<const Product*>(instruction.details.get());
  const Operand* d_registers = instruction.operands.data();
  const Operand* a_registers = d_registers + product.d_registers;
  const Operand* b_registers = a_registers + size_t{2} * product.b_registers;
  RowMajorA a;
  std::array<float, max_depth * 8> b;
  const auto lanes = [&](size_t i) { return warp.lanes<u32>(a_registers[i]); };
  gather_a({lanes(0), lanes(1), lanes(2), lanes(3)}, 2 * product.b_registers, product.a, a);
  gather_b<PerLane>(warp, b_registers, product, b.data());
  multiply_tile(warp, a, b.data(), 4 * PerLane * product.b_registers,
                {product.d, d_registers, b_registers + product.b_registers, product.saturate});
}

bool is_fp8(Type type) { return type == Type::E4M3 || type == Type::E5M2; }
bool is_byte(Type type) { return type == Type::S8 || type == Type::U8; }

void check_types(const Decoder& decoder, const Product& product) {
  const auto accumulate_in = [&](Type type) { return product.c == type && product.d == type; };
  bool valid = false;
  if (is_fp8(product.a)) {
    decoder.require(89, product.b_registers == 1 || product.d == Type::F16 ? 87 : 84);
    valid = is_fp8(product.b) && (accumulate_in(Type::F32) || accumulate_in(Type::F16));
  } else if (is_byte(product.a)) {
    decoder.require(80, 70);
    valid = is_byte(product.b) && accumulate_in(Type::S32);
  } else if (product.a == Type::F16 || product.a == Type::BF16 || product.a == Type::TF32) {
    const bool is_turing = product.a == Type::F16 && product.b_registers == 1;
    decoder.require(is_turing ? 75 : 80, is_turing ? 65 : 70);
    valid =
        product.b == product.a && (accumulate_in(Type::F32) || (product.a == Type::F16 && accumulate_in(Type::F16)));
  }
  if (!valid || product.b_registers < 1 || product.b_registers > 2)
    decoder.reject({"this shape and these types are wrong or not simulated"});
}

void decode_mma(Decoder& decoder) {
  const u32 depth = 4U << decoder.expect_one({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"});
  decoder.expect("row");
  decoder.expect("col");
  Product product{decoder.take_type(), decoder.take_type(), decoder.take_type(), decoder.take_type()};
  product.d_registers = product.d == Type::F16 ? 2 : 4;
  product.b_registers = depth * width_of(product.a) / 128;
  product.saturate = product.d == Type::S32 && decoder.take("satfinite");
  check_types(decoder, product);
  decoder.targets(Type::B32, product.d_registers);
  decoder.sources(Type::B32, 2 * product.b_registers);
  decoder.sources(Type::B32, product.b_registers);
  decoder.sources(Type::B32, product.d_registers);
  Instruction& instruction = decoder.instruction();
  instruction.details = std::make_shared<Product>(product);
  instruction.run = width_of(product.a) == 32 ? run_mma<1> : width_of(product.a) == 16 ? run_mma<2> : run_mma<4>;
}

}  // namespace

bool decode_matrix(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name != "mma" && name != "ldmatrix" && name != "stmatrix" && name != "movmatrix") return false;
  decoder.expect("sync");
  decoder.expect("aligned");
  (name == "mma" ? decode_mma : decode_matrix_move)(decoder);
  return true;
}

}  // namespace kiln::sim
