// wgmma. Warp w of a warpgroup has rows 16 * w onwards, and each eight columns of them are laid out as in mma.
#include <algorithm>
#include <charconv>

#include "sim/isa/access.hpp"
#include "sim/isa/fragments.hpp"

namespace kiln::sim {
namespace {

struct Shape {
  Type d;
  Type a;
  Type b;
  u32 columns = 0;
  u32 depth = 0;
  std::vector<Operand> accumulators;
  bool a_in_registers = false;
  bool negated = false;
  bool a_transposed = false;
  bool b_transposed = false;
  bool saturate = false;
};

// The operands are scale-d, B's descriptor, and A's descriptor or four registers.
constexpr size_t scale_operand = 0;
constexpr size_t b_operand = 1;
constexpr size_t a_operand = 2;

const Shape& shape_of(const Instruction& instruction) { return *static_cast<const Shape*>(instruction.details.get()); }

u32 warpgroup_agent(const Warp& warp) {
  return warp.block->first_async_agent + Cluster::mbarriers_per_block + warp.index / 4;
}

// A matrix in shared memory. Its rows are those of A, or the columns of B.
class SharedMatrix {
 public:
  SharedMatrix(u64 descriptor, Type type, bool transposed)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        pattern_start_((descriptor >> 49 & 7) << 7),
        span_(descriptor >> 62 ? 256U >> (descriptor >> 62) : 0),
        type_(type),
        transposed_(transposed) {}

  // Reads eight rows: the value of row r at depth k goes to [r * depth + k], or if transposed to [k * 8 + r].
  void read(Warp& warp, u32 first_row, const Knowledge& knowledge, Stamp stamp, float* values) const {
    std::array<u8, 256> packed;
    SharedMemory& shared = warp.block->shared;
    for (u32 piece = 0; piece < 16; ++piece) {
      const u32 plain = transposed_ ? across_rows(first_row / 8, piece) : along_row(first_row + piece / 2, piece % 2);
      const u32 address = swizzled(plain - pattern_start_, span_) + pattern_start_;
      const u32 offset = address - shared_base;
      if (offset >= shared.size() / 16 * 16) locate_shared(warp, address, 16, 16);
      note_async_read(warp, offset, knowledge, stamp);
      std::memcpy(&packed[size_t{piece} * 16], shared.bytes() + offset, 16);
    }
    unpack_elements(type_, packed.data(), packed.size(), values);
  }

 private:
  static u32 field(u64 descriptor, u32 position) { return (descriptor >> position & 0x3FFF) << 4; }

  // These two are the manual's canonical layouts, K-major and MN-major.
  u32 along_row(u32 row, u32 half) const {
    return start_ + row / 8 * stride_ + (span_ ? row % 8 * span_ + half * 16 : row % 8 * 16 + half * leading_);
  }
  u32 across_rows(u32 eighth, u32 k) const {
    if (!span_) return start_ + eighth * stride_ + k % 8 * 16 + k / 8 * leading_;
    return start_ + eighth * 16 % span_ + eighth * 16 / span_ * leading_ + k % 8 * span_ + k / 8 * stride_;
  }

  u32 start_;
  u32 leading_;
  u32 stride_;
  u32 pattern_start_;
  u32 span_;
  Type type_;
  bool transposed_;
};

void load_a(Warp& warp, const PendingProduct& product, const Shape& shape, u32 quarter, Stamp stamp, RowMajorA& a) {
  const PendingProduct::Share& share = product.shares[quarter];
  if (shape.a_in_registers)
    gather_a({share.a[0].data(), share.a[1].data(), share.a[2].data(), share.a[3].data()}, 4, shape.a, a);
  const SharedMatrix matrix(product.a_descriptor, shape.a, shape.a_transposed);
  for (u32 first = 0; first < 16 && !shape.a_in_registers; first += 8) {
    float* rows = &a[size_t{first} * shape.depth];
    std::array<float, 128> by_depth;
    matrix.read(warp, quarter * 16 + first, share.knowledge, stamp, shape.a_transposed ? by_depth.data() : rows);
    for (u32 i = 0; shape.a_transposed && i < by_depth.size(); ++i) rows[i] = by_depth[i % 16 * 8 + i / 16];
  }
  for (u32 i = 0; shape.negated && i < 16 * shape.depth; ++i) a[i] = -a[i];
}

// B serves all four warps, so it may rely only on what each of them knew.
Knowledge common_knowledge(const PendingProduct& product) {
  Knowledge common = product.shares[0].knowledge;
  for (const PendingProduct::Share& share : product.shares) {
    for (size_t i = 0; i < common.seen.size(); ++i) {
      common.seen[i] = std::min(common.seen[i], share.knowledge.seen[i]);
      common.fenced[i] = std::min(common.fenced[i], share.knowledge.fenced[i]);
    }
  }
  return common;
}

void carry_out(Warp& warp, const PendingProduct& product, u32 number) {
  const Shape& shape = shape_of(warp.worker->program.code[product.pc]);
  const Stamp stamp(number, product.pc, warpgroup_agent(warp));
  std::array<RowMajorA, 4> a;
  for (u32 quarter = 0; quarter < 4; ++quarter) load_a(warp, product, shape, quarter, stamp, a[quarter]);
  const Knowledge knowledge = common_knowledge(product);
  const SharedMatrix matrix(product.b_descriptor, shape.b, shape.b_transposed);
  const Warp* warps = warp.block->warps + size_t{warp.index} / 4 * 4;
  const Operand* registers = shape.accumulators.data();
  for (u32 first = 0; first < shape.columns; first += 8, registers += shape.d == Type::F16 ? 2 : 4) {
    std::array<float, max_depth * 8> columns;
    std::array<float, max_depth * 8> b;
    matrix.read(warp, first, knowledge, stamp, shape.b_transposed ? b.data() : columns.data());
    if (!shape.b_transposed) transpose_columns(columns.data(), shape.depth, b.data());
    for (u32 quarter = 0; quarter < 4; ++quarter) {
      const Operand* addend = product.shares[quarter].accumulates ? registers : nullptr;
      multiply_tile(warps[quarter], a[quarter], b.data(), shape.depth, {shape.d, registers, addend, shape.saturate});
    }
  }
}

bool gather_for_warpgroup(Warp& warp, Mask mask) {
  if (warp.index / 4 >= warp.block->warpgroups.size())
    fail(Error::IllegalInstruction, {"this warp is not part of a whole warpgroup"});
  return gather_whole_warp(warp, mask);
}

u64 descriptor_in(const Warp& warp, Operand operand) {
  const u64* lanes = warp.lanes<u64>(operand);
  if (std::count(lanes, lanes + warp_size, lanes[0]) != warp_size)
    fail(Error::IllegalInstruction, {"the threads of a warp give different descriptors"});
  return lanes[0];
}

void claim_accumulators(ProductState& state, const Shape& shape) {
  ++state.issued;
  for (const Operand accumulator : shape.accumulators) {
    ProductState::Row& row = state.rows[accumulator.offset() / 128];
    if (row.fences_at_last_use == state.fences) {
      fail(Error::IllegalInstruction,
           {"wgmma.fence is missing before the first wgmma, or after another use of its accumulators"});
    }
    row.last_product = state.issued;
  }
}

void run_issue(Warp& warp, const Instruction& instruction, Mask mask) {
  if (!gather_for_warpgroup(warp, mask)) return;
  const Shape& shape = shape_of(instruction);
  claim_accumulators(warp.products, shape);
  Warpgroup& group = warp.block->warpgroups[warp.index / 4];
  const u64 a_descriptor = shape.a_in_registers ? 0 : descriptor_in(warp, instruction.operands[a_operand]);
  const u64 b_descriptor = descriptor_in(warp, instruction.operands[b_operand]);
  const size_t position = warp.products.issued - 1 - group.completed;
  if (position == group.products.size()) group.products.push_back({warp.pc - 1, 0, a_descriptor, b_descriptor});
  PendingProduct& product = group.products[position];
  if (product.pc != warp.pc - 1 || product.a_descriptor != a_descriptor || product.b_descriptor != b_descriptor) {
    fail(Error::IllegalInstruction, {"the warps of a warpgroup issue different wgmmas, or give different descriptors"});
  }
  PendingProduct::Share& share = product.shares[warp.index % 4];
  share.knowledge = {warp.seen, warp.block->cluster->fenced};
  share.accumulates = warp.predicate(instruction.operands[scale_operand]) != 0;
  for (size_t i = 0; shape.a_in_registers && i < share.a.size(); ++i) {
    std::copy_n(warp.lanes<u32>(instruction.operands[a_operand + i]), warp_size, share.a[i].begin());
  }
  ++product.warps_arrived;
  ++warp.block->cluster->progress;
}

void run_fence(Warp& warp, const Instruction& /*instruction*/, Mask mask) {
  if (gather_for_warpgroup(warp, mask)) ++warp.products.fences;
}

void run_commit(Warp& warp, const Instruction& /*instruction*/, Mask mask) {
  if (gather_for_warpgroup(warp, mask)) warp.products.groups.push_back(warp.products.issued);
}

// The wait covers the whole warpgroup's reads of shared memory, so one thread may release a stage for all.
void run_wait(Warp& warp, const Instruction& instruction, Mask mask) {
  ProductState& state = warp.products;
  if (!gather_for_warpgroup(warp, mask) || state.groups.size() <= instruction.count) return;
  const auto kept = state.groups.end() - instruction.count;
  const u32 last = kept[-1];
  Warpgroup& group = warp.block->warpgroups[warp.index / 4];
  for (; group.completed < last; group.products.pop_front()) {
    const PendingProduct& product = group.products.front();
    if (product.warps_arrived < 4) return warp.retry();
    try {
      carry_out(warp, product, ++group.completed);
    } catch (const Fault&) {
      warp.pc = product.pc + 1;
      throw;
    }
  }
  state.groups.erase(state.groups.begin(), kept);
  state.waited = last;
  u32& known = warp.seen[warpgroup_agent(warp)];
  known = std::max(known, last);
}

void run_after_checking_accumulators(Warp& warp, const Instruction& instruction, Mask mask) {
  ProductState& state = warp.products;
  for (u32 i = 0; i < instruction.operand_count; ++i) {
    if (instruction.operands[i].is(Operand::predicate)) continue;
    ProductState::Row& row = state.rows[instruction.operands[i].offset() / 128];
    if (row.last_product > state.waited)
      fail(Error::LaunchFailed, {"wgmma not waited for: this uses an accumulator before wgmma.wait_group"});
    row.fences_at_last_use = state.fences;
  }
  instruction.unchecked(warp, instruction, mask);
}

void take_shape(Decoder& decoder, Shape& shape) {
  const std::string_view name = decoder.take_starting("m64n");
  const char* end = name.data() + name.size();
  const char* rest = name.empty() ? end : std::from_chars(name.data() + 4, end, shape.columns).ptr;
  shape.depth = 256 / width_of(shape.a);
  const auto either = [&](Type first, Type second) {
    return (shape.a == first || shape.a == second) && (shape.b == first || shape.b == second);
  };
  const bool is_integer = either(Type::S8, Type::U8);
  const bool may_use_f16 = either(Type::F16, Type::F16) || either(Type::E4M3, Type::E5M2);
  const bool may_use_f32 = may_use_f16 || either(Type::BF16, Type::BF16) || either(Type::TF32, Type::TF32);
  const bool types_suit = shape.d == Type::S32   ? is_integer
                          : shape.d == Type::F16 ? may_use_f16
                                                 : shape.d == Type::F32 && may_use_f32;
  const u32 step = is_integer && shape.columns > 32 ? 16 : 8;
  if (!types_suit || shape.columns == 0 || shape.columns > 256 || shape.columns % step ||
      std::string_view(rest, end) != join({"k", shape.depth})) {
    decoder.reject({"this shape and these types are wrong or not simulated"});
  }
  shape.saturate = is_integer && decoder.take("satfinite");
}

bool take_switch(Decoder& decoder, s64 off, s64 on) {
  const auto value = static_cast<s64>(decoder.immediate());
  if (value != off && value != on) decoder.reject({"expected ", off, " or ", on, " but found ", value});
  return value == on;
}

void decode_product(Decoder& decoder) {
  Shape shape{decoder.take_type(), decoder.take_type(), decoder.take_type()};
  take_shape(decoder, shape);
  const Argument& accumulators = decoder.next();
  const u32 count = shape.columns / (shape.d == Type::F16 ? 4 : 2);
  if (accumulators.count != count) decoder.reject({"expected ", count, " accumulators"});
  for (u32 i = 0; i < count; ++i) shape.accumulators.push_back(decoder.target_of(decoder.term(accumulators, i), 32));
  shape.a_in_registers = decoder.peek().kind == Argument::Kind::Vector;
  decoder.sources(shape.a_in_registers ? Type::B32 : Type::B64, shape.a_in_registers ? 4 : 1);
  decoder.source(Type::B64);
  decoder.source(Type::Pred);
  Instruction& instruction = decoder.instruction();
  std::reverse(instruction.operands.begin(), instruction.operands.begin() + instruction.operand_count);
  std::reverse(instruction.operands.begin() + a_operand, instruction.operands.begin() + instruction.operand_count);
  if (shape.d != Type::S32) shape.negated = take_switch(decoder, 1, -1) != take_switch(decoder, 1, -1);
  if (width_of(shape.a) == 16) {
    shape.a_transposed = !shape.a_in_registers && take_switch(decoder, 0, 1);
    shape.b_transposed = take_switch(decoder, 0, 1);
  }
  instruction.details = std::make_shared<Shape>(std::move(shape));
  instruction.run = run_issue;
}

}  // namespace

void guard_accumulators(Program& program) {
  std::vector<bool> is_accumulator(program.register_file_bytes / 128);
  for (const Instruction& instruction : program.code) {
    if (instruction.run != run_issue) continue;
    for (const Operand accumulator : shape_of(instruction).accumulators)
      is_accumulator[accumulator.offset() / 128] = true;
  }
  for (Instruction& instruction : program.code) {
    const auto names_one = [&](Operand operand) { return is_accumulator[operand.offset() / 128]; };
    if (instruction.run == run_issue ||
        std::none_of(instruction.operands.begin(), instruction.operands.end(), names_one))
      continue;
    instruction.unchecked = std::exchange(instruction.run, run_after_checking_accumulators);
  }
}

bool decode_wgmma(Decoder& decoder) {
  if (decoder.name() != "wgmma") return false;
  decoder.require_exactly(90, 80);
  decoder.expect("sync");
  decoder.expect("aligned");
  decoder.program().has_async_agents = decoder.program().has_products = true;
  Instruction& instruction = decoder.instruction();
  switch (decoder.expect_one({"fence", "commit_group", "wait_group", "mma_async"})) {
    case 0: instruction.run = run_fence; break;
    case 1: instruction.run = run_commit; break;
    case 2:
      instruction.count = static_cast<u32>(decoder.immediate());
      instruction.run = run_wait;
      break;
    default: decode_product(decoder);
  }
  return true;
}

}  // namespace kiln::sim
