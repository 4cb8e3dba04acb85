#include <bit>
#include <cmath>

#include "base/error.hpp"
#include "ptx/builder.hpp"

namespace kiln::ptx {
namespace {

struct Operands {
  Value a;
  Value b;
  Type type;
  bool are_literals;

  bool are_integer_constants() const { return a.is_constant() && b.is_constant() && !is_float(type); }
  bool are_float_constants() const { return a.is_constant() && b.is_constant() && is_float(type); }
  bool are_natural() const { return a.is_natural() && b.is_natural(); }
  uint64_t left() const { return static_cast<uint64_t>(a.integer()); }
  uint64_t right() const { return static_cast<uint64_t>(b.integer()); }

  // Arithmetic on literals gives a literal, which can still take any type.
  Value integer(uint64_t bits) const {
    return are_literals ? Value(static_cast<int64_t>(bits)) : Value::integer(type, static_cast<int64_t>(bits));
  }
  Value real(double value) const {
    if (!are_literals) return Value::real(type, value);
    return type == Type::F32 ? Value(static_cast<float>(value)) : Value(value);
  }
  Value instruction(std::string_view opcode) const {
    return pure(format("{}.{}", opcode, suffix_of(type)), type, {a, b});
  }
};

Operands unify(const Value& a, const Value& b) {
  const bool are_literals = a.is_literal() && b.is_literal();
  const Type type = are_literals ? std::max(a.type(), b.type()) : a.is_literal() ? b.type() : a.type();
  return {typed(a, type), typed(b, type), type, are_literals};
}

// With any constant second, which leaves fewer cases and lets more expressions be shared.
Operands unify_commutative(const Value& a, const Value& b) { return a.is_constant() ? unify(b, a) : unify(a, b); }

std::string bit_opcode(std::string_view name, Type type) {
  return type == Type::Pred ? format("{}.pred", name) : format("{}.b{}", name, bits_of(type));
}

Type unsigned_type(Type type) { return bits_of(type) == 64 ? Type::U64 : Type::U32; }
bool is_power_of_two(const Value& x) {
  return x.is_constant() && x.integer() > 0 && std::has_single_bit(static_cast<uint64_t>(x.integer()));
}
bool is_all_ones(const Value& x) { return x.is_constant() && x.integer() == Value::integer(x.type(), -1).integer(); }

// The assembler divides by a constant as slowly as by a register. This is Granlund and Montgomery's multiplication by
// a reciprocal, which is exact for all 32-bit dividends.
Value divide_by_constant(const Value& x, uint32_t divisor) {
  const int shift = static_cast<int>(std::bit_width(divisor - 1)) - 1;
  const uint64_t scale = uint64_t{1} << (32 + shift);
  const uint64_t reciprocal = scale / divisor + 1;
  const auto times = [](const Value& a, uint64_t b) {
    return mul_hi(a, Value::integer(Type::U32, static_cast<uint32_t>(b)));
  };
  if (reciprocal * divisor - scale <= uint64_t{1} << shift) return times(x, reciprocal) >> shift;
  // Here the reciprocal needs a 33rd bit, which the addition stands for.
  const Value part = times(x, 2 * (scale - (uint64_t{divisor} << 31)) / divisor + 1);
  return (part + ((x - part) >> 1)) >> shift;
}

bool has_constant_reciprocal(const Operands& in) {
  return bits_of(in.type) == 32 && in.b.is_constant() && in.b.integer() > 1 && !in.a.is_constant() &&
         (in.a.is_natural() || !is_signed(in.type));
}

Value divide_integers(std::string_view opcode, const Operands& in) {
  const Type type = in.are_natural() ? unsigned_type(in.type) : in.type;
  return pure(format("{}.{}", opcode, suffix_of(type)), in.type, {in.a, in.b}).assume_natural(in.are_natural());
}

template <typename Holds>
Value compare(std::string_view relation, const Value& a, const Value& b, Holds holds) {
  const Operands in = unify(a, b);
  if (in.are_float_constants()) return holds(in.a.real(), in.b.real());
  if (in.are_integer_constants())
    return is_signed(in.type) ? holds(in.a.integer(), in.b.integer()) : holds(in.left(), in.right());
  KILN_ASSERT(in.type != Type::Pred);
  return pure(format("setp.{}.{}", relation, suffix_of(in.type)), Type::Pred, {in.a, in.b});
}

Value shift_count(const Value& count) { return convert(count, Type::U32); }

}  // namespace

Value operator+(const Value& a, const Value& b) {
  const Operands in = unify_commutative(a, b);
  if (in.are_integer_constants()) return in.integer(in.left() + in.right());
  if (in.are_float_constants()) return in.real(in.a.real() + in.b.real());
  if (in.b.is(0)) return in.a;
  return noted_as_sum(in.instruction("add"), in.a, 1, in.b).assume_natural(in.are_natural());
}

Value operator-(const Value& a, const Value& b) {
  const Operands in = unify(a, b);
  if (in.are_integer_constants()) return in.integer(in.left() - in.right());
  if (in.are_float_constants()) return in.real(in.a.real() - in.b.real());
  return in.b.is(0) ? in.a : in.instruction("sub");
}

Value operator*(const Value& a, const Value& b) {
  const Operands in = unify_commutative(a, b);
  if (in.are_integer_constants()) return in.integer(in.left() * in.right());
  if (in.are_float_constants()) return in.real(in.a.real() * in.b.real());
  if (in.b.is(0)) return in.b;
  if (in.b.is(1) || (is_float(in.type) && in.b.is_constant() && in.b.real() == 1)) return in.a;
  return noted_as_sum(in.instruction(is_float(in.type) ? "mul" : "mul.lo"), in.a, in.b, 0)
      .assume_natural(in.are_natural());
}

Value operator/(const Value& a, const Value& b) {
  const Operands in = unify(a, b);
  if (in.are_float_constants() && in.b.real() != 0) return in.real(in.a.real() / in.b.real());
  if (is_float(in.type)) return in.instruction("div.rn");
  if (in.b.is(1)) return in.a;
  if (in.are_integer_constants() && in.are_natural() && !in.b.is(0)) return in.integer(in.left() / in.right());
  if (is_power_of_two(in.b) && (in.a.is_natural() || !is_signed(in.type))) return in.a >> std::countr_zero(in.right());
  if (!has_constant_reciprocal(in)) return divide_integers("div", in);
  const Value quotient = divide_by_constant(bitcast(in.a, Type::U32), static_cast<uint32_t>(in.right()));
  return bitcast(quotient, in.type).assume_natural(in.are_natural());
}

Value operator%(const Value& a, const Value& b) {
  const Operands in = unify(a, b);
  if (in.b.is(1)) return in.integer(0);
  if (in.are_integer_constants() && in.are_natural() && !in.b.is(0)) return in.integer(in.left() % in.right());
  if (is_power_of_two(in.b) && (in.a.is_natural() || !is_signed(in.type))) return in.a & (in.b - 1);
  if (!has_constant_reciprocal(in)) return divide_integers("rem", in);
  return (in.a - in.a / in.b * in.b).assume_natural(in.are_natural());
}

Value operator-(const Value& x) {
  if (!is_float(x.type())) return 0 - x;
  return x.is_constant() ? unify(x, x).real(-x.real()) : pure(format("neg.{}", suffix_of(x.type())), x.type(), {x});
}

Value operator&(const Value& a, const Value& b) {
  const Operands in = unify_commutative(a, b);
  if (in.are_integer_constants()) return in.integer(in.left() & in.right());
  if (in.b.is(0)) return in.b;
  if (is_all_ones(in.b)) return in.a;
  return pure(bit_opcode("and", in.type), in.type, {in.a, in.b}).assume_natural(in.a.is_natural() || in.b.is_natural());
}

Value operator|(const Value& a, const Value& b) {
  const Operands in = unify_commutative(a, b);
  if (in.are_integer_constants()) return in.integer(in.left() | in.right());
  if (in.b.is(0)) return in.a;
  if (is_all_ones(in.b)) return in.b;
  return pure(bit_opcode("or", in.type), in.type, {in.a, in.b}).assume_natural(in.are_natural());
}

Value operator^(const Value& a, const Value& b) {
  const Operands in = unify_commutative(a, b);
  if (in.are_integer_constants()) return in.integer(in.left() ^ in.right());
  if (in.b.is(0)) return in.a;
  if (is_all_ones(in.b)) return ~in.a;
  return pure(bit_opcode("xor", in.type), in.type, {in.a, in.b}).assume_natural(in.are_natural());
}

Value operator~(const Value& x) {
  if (!x.is_constant()) return pure(bit_opcode("not", x.type()), x.type(), {x});
  return x.type() == Type::Pred ? Value(x.is(0)) : unify(x, x).integer(~static_cast<uint64_t>(x.integer()));
}

Value operator<<(const Value& x, const Value& count) {
  if (count.is(0)) return x;
  if (x.is_constant() && count.is_constant() && count.integer() > 0 && count.integer() < bits_of(x.type())) {
    return unify(x, x).integer(static_cast<uint64_t>(x.integer()) << count.integer());
  }
  return pure(bit_opcode("shl", x.type()), x.type(), {x, shift_count(count)});
}

Value operator>>(const Value& x, const Value& count) {
  if (count.is(0)) return x;
  if (x.is_constant() && x.is_natural() && count.is_constant() && count.integer() > 0 && count.integer() < 64) {
    return unify(x, x).integer(static_cast<uint64_t>(x.integer()) >> count.integer());
  }
  return pure(format("shr.{}", suffix_of(x.type())), x.type(), {x, shift_count(count)}).assume_natural(x.is_natural());
}

Value operator==(const Value& a, const Value& b) {
  if (a.type() == Type::Pred) return ~(a ^ b);
  return compare("eq", a, b, [](auto x, auto y) { return x == y; });
}

Value operator!=(const Value& a, const Value& b) {
  if (a.type() == Type::Pred) return a ^ b;
  return compare(is_float(unify(a, b).type) ? "neu" : "ne", a, b, [](auto x, auto y) { return x != y; });
}

Value operator<(const Value& a, const Value& b) {
  return compare("lt", a, b, [](auto x, auto y) { return x < y; });
}

Value operator<=(const Value& a, const Value& b) {
  return compare("le", a, b, [](auto x, auto y) { return x <= y; });
}

Value operator>(const Value& a, const Value& b) { return b < a; }
Value operator>=(const Value& a, const Value& b) { return b <= a; }

Value min(const Value& a, const Value& b) {
  const Operands in = unify_commutative(a, b);
  if (in.are_integer_constants()) return (a < b).is(1) ? in.b : in.a;
  return in.instruction("min").assume_natural(in.are_natural());
}

Value max(const Value& a, const Value& b) {
  const Operands in = unify_commutative(a, b);
  if (in.are_integer_constants()) return (a < b).is(1) ? in.a : in.b;
  return in.instruction("max").assume_natural(in.a.is_natural() || in.b.is_natural());
}

Value abs(const Value& x) {
  if (!is_float(x.type()) && !is_signed(x.type())) return x;
  if (x.is_constant() && is_float(x.type())) return unify(x, x).real(std::abs(x.real()));
  return pure(format("abs.{}", suffix_of(x.type())), x.type(), {x});
}

Value fma(const Value& a, const Value& b, const Value& c) {
  const Type type = c.is_literal() ? unify(a, b).type : c.type();
  const Operands in = unify_commutative(typed(a, type), typed(b, type));
  const Value addend = typed(c, type);
  if (is_float(type)) return pure(format("fma.rn.{}", suffix_of(type)), type, {in.a, in.b, addend});
  if (in.a.is_constant() || in.b.is(0) || in.b.is(1) || addend.is(0)) return in.a * in.b + addend;
  return noted_as_sum(pure(format("mad.lo.{}", suffix_of(type)), type, {in.a, in.b, addend}), in.a, in.b, addend)
      .assume_natural(in.are_natural() && addend.is_natural());
}

Value mul_hi(const Value& a, const Value& b) { return unify_commutative(a, b).instruction("mul.hi"); }

Value select(const Value& condition, const Value& if_true, const Value& if_false) {
  const Operands in = unify(if_true, if_false);
  if (typed(condition, Type::Pred).is_constant()) return condition.is(0) ? in.b : in.a;
  if (in.a.text() == in.b.text()) return in.a;
  if (in.type == Type::Pred) return (condition & in.a) | (~condition & in.b);
  return pure(format("selp.{}", suffix_of(in.type)), in.type, {in.a, in.b, condition}).assume_natural(in.are_natural());
}

Value convert(const Value& x, Type type) {
  const Type from = x.type();
  if (from == type) return typed(x, type);
  if (type == Type::Pred) return x != 0;
  if (from == Type::Pred) return select(x, Value::integer(type, 1), Value::integer(type, 0));
  if (x.is_constant() && is_float(from) && is_float(type)) return Value::real(type, x.real());
  if (x.is_constant() && !is_float(from)) {
    const bool is_exact =
        std::abs(static_cast<double>(x.integer())) < 0x1p53 && (from != Type::U64 || x.integer() >= 0);
    if (!is_float(type) || is_exact) return Value::integer(type, x.integer());
  }
  if (!is_float(from) && !is_float(type) && bits_of(from) == bits_of(type)) return bitcast(x, type);

  const auto name = [](Type of) { return of == Type::B16 ? "u16" : suffix_of(of); };
  const char* rounding = "";
  if (is_float(from) && !is_float(type)) rounding = ".rzi";
  if (is_float(type) && !(from == Type::F32 && type == Type::F64)) rounding = ".rn";
  const Value converted = pure(format("cvt{}.{}.{}", rounding, name(type), name(from)), type, {to_register(x)});
  return converted.assume_natural(!is_float(from) && x.is_natural());
}

Value bitcast(const Value& x, Type type) {
  const Type from = x.type();
  KILN_ASSERT(bits_of(from) == bits_of(type));
  if (from == type) return typed(x, type);
  if (x.is_constant() && from == Type::F32)
    return Value::integer(type, std::bit_cast<int32_t>(static_cast<float>(x.real())));
  if (x.is_constant() && from == Type::F64) return Value::integer(type, std::bit_cast<int64_t>(x.real()));
  if (is_float(from) || is_float(type)) return pure(format("mov.b{}", bits_of(type)), type, {to_register(x)});
  if (x.is_constant()) return Value::integer(type, x.integer());
  return Value::in_register(type, static_cast<int>(x.integer())).assume_natural(x.is_natural());
}

Value join_halves(const Value& low, const Value& high) {
  const int bits = bits_of(low.type());
  KILN_ASSERT(bits == bits_of(high.type()));
  const Value whole = new_register(bits == 16 ? Type::U32 : Type::U64);
  emit(format("mov.b{} {}, {}", 2 * bits, whole, braces(Values{low, high})));
  return whole;
}

Value low_half(const Value& x) {
  return convert(bitcast(x, unsigned_type(x.type())), bits_of(x.type()) == 64 ? Type::U32 : Type::B16);
}

Value high_half(const Value& x) {
  const Type type = bits_of(x.type()) == 64 ? Type::U32 : Type::B16;
  const Values halves{new_register(type), new_register(type)};
  emit(format("mov.b{} {}, {}", bits_of(x.type()), braces(halves), to_register(x)));
  return halves[1];
}

}  // namespace kiln::ptx
