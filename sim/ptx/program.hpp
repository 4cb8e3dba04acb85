#pragma once

#include <array>
#include <memory>
#include <vector>

#include "sim/machine/settings.hpp"

namespace kiln::sim {

constexpr u32 warp_size = 32;
// One bit for each lane of a warp.
using Mask = u32;
constexpr Mask all_lanes = ~Mask{0};

// Fundamental types of PTX. Those ending in X2 hold two values.
enum class Type : u8 {
  Pred,
  B8,
  B16,
  B32,
  B64,
  U8,
  U16,
  U32,
  U64,
  S8,
  S16,
  S32,
  S64,
  F16,
  BF16,
  F32,
  F64,
  TF32,
  F16X2,
  BF16X2,
  E4M3,
  E5M2,
  E2M1,
  E4M3X2,
  E5M2X2,
  E2M1X2,
  UE8M0X2,
};

constexpr u32 width_of(Type type) {
  constexpr std::array<u8, 27> widths{1,  8,  16, 32, 64, 8,  16, 32, 64, 8,  16, 32, 64, 16,
                                      16, 32, 64, 32, 32, 32, 8,  8,  4,  16, 16, 8,  16};
  return widths[static_cast<size_t>(type)];
}
constexpr bool is_signed(Type type) { return type >= Type::S8 && type <= Type::S64; }
constexpr bool is_float(Type type) { return type >= Type::F16; }

enum class Rounding : u8 { NearestEven, Zero, Down, Up, NearestAway };
enum class Space : u8 { Generic, Global, Shared, Parameter, Local };

// A place in a warp's register file: 32 lanes of 32 or 64 bits, or one mask. Literals and special registers have
// places too. The bits of a lane above its type's width are undefined.
class Operand {
 public:
  static constexpr u32 wide = 1;
  static constexpr u32 predicate = 2;
  static constexpr u32 negated = 4;

  constexpr Operand() = default;
  constexpr explicit Operand(u32 offset, u32 flags = 0) : bits_(offset | flags) {}
  constexpr u32 offset() const { return bits_ & ~7U; }
  constexpr bool is(u32 flag) const { return (bits_ & flag) != 0; }

 private:
  u32 bits_ = 0;
};

// The start of every register file.
constexpr u32 sink_offset = 0;
constexpr u32 true_offset = 256;
constexpr u32 first_register_offset = 264;
constexpr Operand always{true_offset, Operand::predicate};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask);
// Computes one lane from the bits of its source operands.
using LaneFunction = u64 (*)(const Instruction&, const u64*);

struct Instruction {
  Handler run = nullptr;
  Operand guard = always;
  std::array<Operand, 15> operands;
  u8 operand_count = 0;
  Type type = Type::B32;
  Type source_type = Type::B32;
  Rounding rounding = Rounding::NearestEven;
  Space space = Space::Generic;
  // The meaning of these three is up to the handler.
  u8 mode = 0;
  u16 flags = 0;
  u32 count = 0;
  s64 offset = 0;
  LaneFunction lane_function = nullptr;
  // The real handler, if `run` first checks that no wgmma is using the operands.
  Handler unchecked = nullptr;
  // For instructions whose operands or modifiers do not fit above.
  std::shared_ptr<const void> details;

  bool has(u32 flag) const { return (flags & flag) != 0; }
};

struct Dim3 {
  u32 x = 1;
  u32 y = 1;
  u32 z = 1;

  u64 volume() const { return u64{x} * y * z; }
  u32 operator[](u32 axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
  bool operator==(const Dim3&) const = default;
  Dim3 position_of(u64 index) const {
    return {static_cast<u32>(index % x), static_cast<u32>(index / x % y), static_cast<u32>(index / x / y)};
  }
};

enum class Special : u8 {
  Tid,
  Ntid,
  Ctaid,
  Nctaid,
  Clusterid,
  Nclusterid,
  ClusterCtaid,
  ClusterNctaid,
  ClusterCtarank,
  ClusterNctarank,
  Laneid,
  Warpid,
  Smid,
  Nsmid,
  DynamicSmemSize,
  LanemaskEq,
  LanemaskLt,
  LanemaskLe,
  LanemaskGt,
  LanemaskGe,
};

// Shared addresses do not start at zero, as on hardware, where the system keeps the first kibibyte.
constexpr u32 shared_base = 1024;
// Where the other spaces appear among generic addresses. Neither host nor device memory lies there.
constexpr u64 shared_window = u64{1} << 48;
constexpr u64 parameter_window = u64{2} << 48;
constexpr u64 local_window = u64{3} << 48;

// A decoded kernel.
struct Program {
  struct Parameter {
    u32 offset;
    u32 size;
  };
  struct Constant {
    Operand place;
    u64 value;
  };
  struct SpecialUse {
    Operand place;
    Special which;
    u32 axis;
  };
  struct Origin {
    u32 line;
    std::string_view text;
  };

  std::string source;
  std::string name;
  u32 version = 0;
  u32 sm = 0;
  std::vector<Instruction> code;
  std::vector<Origin> origins;
  std::vector<Parameter> parameters;
  u32 parameter_bytes = 0;
  std::vector<Constant> constants;
  std::vector<SpecialUse> specials;
  u32 register_file_bytes = 0;
  // A guess at what ptxas would use, for occupancy.
  u32 registers_per_thread = 0;
  u32 static_shared_bytes = 0;
  u32 local_bytes = 0;
  u32 max_threads = 1024;
  Dim3 required_block{0, 0, 0};
  Dim3 required_cluster{0, 0, 0};
  // The narrowest store to shared memory: races are told apart to this many bytes.
  u32 shared_granule = 16;
  // Whether it uses mbarriers or wgmma, which have clocks of their own.
  bool has_async_agents = false;
  bool has_products = false;
  // Whether it has atomic or strong accesses to global memory, through which blocks may order their other accesses.
  bool communicates = false;

  // Such as: PTX line 12 "ld.shared.f32 %f1, [%r2]".
  std::string describe(u32 pc) const;
};

// Fails on what is not PTX, is not simulated, or is missing from the GPU, the target or the version declared.
std::shared_ptr<const Program> compile(std::string_view text, const Settings& settings);

}  // namespace kiln::sim
