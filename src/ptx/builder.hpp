#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "target/isa.hpp"

// The staged builder: calling these functions appends instructions to the kernel that the thread is building. Host
// loops unroll, constants fold, and an expression that was already computed in an enclosing scope is reused.
namespace kiln::ptx {

// Integers narrower than 32 bits live extended in 32, and pairs of 16-bit floats in a U32.
enum class Type : uint8_t { Pred, B16, I32, U32, I64, U64, F32, F64 };

int bits_of(Type type);
bool is_float(Type type);
bool is_signed(Type type);

// An immutable register or a constant. A C++ literal takes the type of the value that it is combined with.
class Value {
 public:
  Value() = default;
  Value(bool literal);
  Value(int literal);
  Value(unsigned literal);
  Value(int64_t literal);
  Value(float literal);
  Value(double literal);

  static Value integer(Type type, int64_t value);
  static Value real(Type type, double value);
  static Value in_register(Type type, int number);

  bool exists() const { return kind_ != Kind::None; }
  bool is_constant() const { return kind_ == Kind::Constant || kind_ == Kind::Literal; }
  bool is_literal() const { return kind_ == Kind::Literal; }
  bool is(int64_t value) const { return is_constant() && !is_float(type_) && integer_ == value; }
  Type type() const { return type_; }
  int64_t integer() const { return integer_; }  // of a constant
  double real() const { return real_; }
  std::string text() const;

  // An integer that is known not to be negative divides with fewer instructions. Arithmetic keeps track of it.
  bool is_natural() const { return is_constant() ? integer_ >= 0 : natural_; }
  Value assume_natural(bool natural = true) const;

 private:
  enum class Kind : uint8_t { None, Literal, Constant, Register };
  Kind kind_ = Kind::None;
  Type type_ = Type::I32;
  bool natural_ = false;
  int64_t integer_ = 0;  // or the register's number
  double real_ = 0;
};

using Values = std::vector<Value>;

// A register that can be assigned: for what a loop carries or a branch decides. Copies name the same register.
class Variable {
 public:
  explicit Variable(const Value& initial);
  Value get() const;  // what it holds now
  void set(const Value& value) const;
  const Value& storage() const { return register_; }  // for instructions that update it in place

 private:
  Value register_;
};

Values get_all(std::span<const Variable> variables);
void set_all(std::span<const Variable> variables, std::span<const Value> values);

struct Listing;

// Collects one kernel. While it lives, it is the kernel that its thread builds.
class Builder {
 public:
  explicit Builder(const Isa& target);
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  // Parameters are declared in the order of the calls and read at the kernel's start, so they are valid in any scope.
  Value parameter(Type type);
  Value tensor_map_parameter();  // its generic address

  struct Header {
    std::string name;
    int threads;
    int min_blocks_per_processor = 1;  // caps the registers
    int cluster_blocks = 1;
  };
  // Either ends the kernel.
  Listing list(const Header& header);
  std::string finish(const Header& header);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

const Isa& target();

// Arithmetic. Float operations may be contracted into fma; `/` and `%` on integers truncate, and `/` on floats is
// exact.
Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator/(const Value& a, const Value& b);
Value operator%(const Value& a, const Value& b);
Value operator-(const Value& x);
Value operator&(const Value& a, const Value& b);  // these four also serve predicates
Value operator|(const Value& a, const Value& b);
Value operator^(const Value& a, const Value& b);
Value operator~(const Value& x);
Value operator<<(const Value& x, const Value& count);
Value operator>>(const Value& x, const Value& count);  // arithmetic for signed types
Value operator==(const Value& a, const Value& b);
Value operator!=(const Value& a, const Value& b);  // the only comparison that is true for NaN
Value operator<(const Value& a, const Value& b);
Value operator<=(const Value& a, const Value& b);
Value operator>(const Value& a, const Value& b);
Value operator>=(const Value& a, const Value& b);
Value min(const Value& a, const Value& b);  // ignores a NaN operand
Value max(const Value& a, const Value& b);
Value abs(const Value& x);
Value fma(const Value& a, const Value& b, const Value& c);  // a * b + c, rounded once; integers too
Value mul_hi(const Value& a, const Value& b);
Value select(const Value& condition, const Value& if_true, const Value& if_false);
Value convert(const Value& x, Type type);  // by value; float to integer truncates and saturates
Value bitcast(const Value& x, Type type);
Value join_halves(const Value& low, const Value& high);  // two B16 to a U32, or two 32-bit values to a U64
Value low_half(const Value& x);
Value high_half(const Value& x);

// Control flow. Values made inside a body must not be used after it.
using Body = std::function<void()>;
void if_then(const Value& condition, const Body& body);
void if_else(const Value& condition, const Body& if_true, const Body& if_false);
void do_while(const std::function<Value()>& body);  // repeats while the body gives true
void for_range(const Value& begin, const Value& end, const Value& step, const std::function<void(const Value&)>& body);
void exit_if(const Value& condition);

// From here on, neighbouring accesses share no address. That takes more instructions, and a few registers less.
void compute_each_address();

// Raw instructions, for the vocabulary in this folder. Generators use that vocabulary instead.
std::string_view suffix_of(Type type);       // such as "s32"
Value typed(const Value& value, Type type);  // gives a literal its type, and checks any other value's
Value new_register(Type type);
Value to_register(const Value& value);
// `opcode result, operands...` for an instruction whose result depends on its operands alone.
Value pure(std::string_view opcode, Type result, std::initializer_list<Value> operands);
// The assembler cannot move a constant out of a 32-bit index that is widened, so it computes each address anew. These
// keep track of the constants in `factor * times + term`, and give an index as a rest plus a constant.
Value noted_as_sum(const Value& result, const Value& factor, const Value& times, const Value& term);
std::pair<Value, int64_t> split_addend(const Value& index);
// Reads a special register or a symbol's address, once, at the kernel's start.
Value special(std::string_view name, Type type);
// For an instruction that needs a newer PTX than the target's usual one, as 10 * major + minor.
void require_ptx_version(int version);
// For an instruction that only this very architecture has.
void require_exact_architecture();
// Any instruction, without its semicolon; it runs where `guard` is true.
void emit(std::string_view instruction, const Value& guard = true);
std::string braces(std::span<const Value> values);  // "{a, b}"
inline std::string format_as(const Value& value) { return value.text(); }

}  // namespace kiln::ptx
