#pragma once

#include <vector>

#include "sim/machine/fault.hpp"

namespace kiln::sim {

struct Term {
  enum class Kind : u8 { Register, Integer, Float32, Float64, Name, Sink };
  Kind kind = Kind::Sink;
  bool negated = false;
  // A register's number, or a literal's bits.
  u64 value = 0;
  std::string_view name;
};

// "a", "{a, b}", "a|p", "[a+4]" or "[map, {x, y}]", as a run of the module's terms.
struct Argument {
  enum class Kind : u8 { Single, Vector, Pair, Address };
  Kind kind = Kind::Single;
  u32 first = 0;
  u32 count = 0;
  s64 offset = 0;
};

struct Statement {
  std::string_view text;
  std::string_view opcode;
  u32 line = 0;
  bool guarded = false;
  Term guard;
  u32 first_argument = 0;
  u32 argument_count = 0;
};

struct Variable {
  std::string_view name;
  u32 size = 0;
  u32 alignment = 1;
  bool is_extern = false;
};

struct Label {
  std::string_view name;
  u32 statement = 0;
};

// One PTX module with its one kernel. The views point into the text that was parsed.
struct ModuleSyntax {
  u32 version = 0;
  u32 sm = 0;
  bool arch_specific = false;
  std::string_view name;
  std::vector<Variable> parameters;
  std::vector<Variable> shared_variables;
  std::vector<Variable> local_variables;
  std::vector<u32> max_threads;
  std::vector<u32> required_threads;
  std::vector<u32> required_cluster;
  u32 min_blocks = 0;
  u32 max_registers = 0;
  // In bits; 1 for a predicate.
  std::vector<u8> register_widths;
  std::vector<Label> labels;
  std::vector<Statement> statements;
  std::vector<Argument> arguments;
  std::vector<Term> terms;
};

ModuleSyntax parse_module(std::string_view text);

// Maps virtual registers to bytes of a warp's register file. Reusing the room of dead registers keeps the file of an
// unrolled kernel inside the host's caches.
struct RegisterLayout {
  std::vector<u32> offsets;
  u32 bytes = 0;
  // The most 32-bit values alive at once.
  u32 pressure = 0;
};

RegisterLayout lay_out_registers(const ModuleSyntax& module, u32 first_offset);

}  // namespace kiln::sim
