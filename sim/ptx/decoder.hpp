#pragma once

#include <optional>

#include "sim/ptx/program.hpp"
#include "sim/ptx/syntax.hpp"

namespace kiln::sim {

struct Symbols;

// Turns one statement into an instruction. The files of isa/ take the modifiers and arguments that they know, in
// order; whatever is left over is an error, so that nothing is ever ignored silently.
class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;

  Decoder(Symbols& symbols, const Statement& statement, Instruction& instruction);
  void finish() const;

  std::string_view name() const { return name_; }
  Instruction& instruction() { return instruction_; }
  Program& program();
  [[noreturn]] void reject(Pieces why) const;
  // The version is major * 10 + minor.
  void require(u32 sm, u32 version) const;
  void require_exactly(u32 sm, u32 version) const;

  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  void expect(std::string_view modifier);
  // The position in `names` of the modifier found, or -1.
  int take_one(Names names);
  int expect_one(Names names);
  std::string_view take_starting(std::string_view prefix);
  Type take_type();
  std::optional<Rounding> take_rounding();
  Space take_space();

  u32 arguments_left() const { return statement_.argument_count - next_argument_; }
  const Argument& peek() const;
  const Argument& next();
  const Term& term(const Argument& argument, u32 index = 0) const;
  u32 register_width(const Term& term) const;

  // With `or_wider`, the register may be wider than the type, as ld, st and cvt allow.
  Operand target_of(const Term& term, u32 width, bool or_wider = false);
  Operand source_of(const Term& term, Type type, bool or_wider = false, s64 offset = 0);
  Operand constant(u64 value, u32 width);
  void add(Operand operand);

  // Each of these takes the next argument, and all but the last two append its operands to the instruction.
  void target(Type type, bool or_wider = false);
  void source(Type type, bool or_wider = false);
  void targets(Type type, u32 count, bool or_wider = false);
  void sources(Type type, u32 count, bool or_wider = false);
  // "d" or "d|p"; appends two operands either way.
  void target_pair(Type type);
  // Returns the constant offset.
  s64 address();
  u64 immediate();
  u32 label();

 private:
  Operand named(const Term& term, u32 width, s64 offset);
  const Argument& next_list(u32 count);

  Symbols& symbols_;
  const Statement& statement_;
  Instruction& instruction_;
  std::string_view name_;
  std::array<std::string_view, 16> modifiers_;
  u32 modifier_count_ = 0;
  u32 next_argument_ = 0;
};

// One for each file of isa/. Each returns false, having taken nothing, for a statement that is not its own.
bool decode_move(Decoder& decoder);
bool decode_integer(Decoder& decoder);
bool decode_floating(Decoder& decoder);
bool decode_compare(Decoder& decoder);
bool decode_convert(Decoder& decoder);
bool decode_memory(Decoder& decoder);
bool decode_surface(Decoder& decoder);
bool decode_atomic(Decoder& decoder);
bool decode_control(Decoder& decoder);
bool decode_collective(Decoder& decoder);
bool decode_matrix(Decoder& decoder);
bool decode_async_copy(Decoder& decoder);
bool decode_mbarrier(Decoder& decoder);
bool decode_bulk_copy(Decoder& decoder);
bool decode_wgmma(Decoder& decoder);

// Makes every other instruction that names an accumulator of a wgmma check that it may.
void guard_accumulators(Program& program);

}  // namespace kiln::sim
