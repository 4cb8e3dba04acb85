#include "graph/scalar.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "base/error.hpp"
#include "base/half.hpp"
#include "base/small_float.hpp"

namespace kiln {
namespace {

int width_of(DType type) { return type == DType::Bool ? 1 : bits_of(type); }

Scalar truth(bool value) { return {DType::Bool, value ? 1 : 0}; }

Scalar wrapped(DType type, uint64_t bits) {
  if (type == DType::Bool) return truth(bits != 0);
  const int spare = 64 - width_of(type);
  const uint64_t top = bits << spare;
  return {compute_type(type),
          is_signed(type) ? static_cast<int64_t>(top) >> spare : static_cast<int64_t>(top >> spare)};
}

Scalar rounded(DType type, double value) {
  static_assert(std::numeric_limits<float>::is_iec559, "narrowing must overflow to infinity");
  if (is_small_float(type)) return {DType::F32, 0, from_small_float(to_small_float(value, type), type)};
  switch (type) {
    case DType::F16: return {DType::F32, 0, from_f16(to_f16(value))};
    case DType::BF16: return {DType::F32, 0, from_bf16(to_bf16(value))};
    case DType::F32: return {DType::F32, 0, static_cast<float>(value)};
    default: return {DType::F64, 0, value};
  }
}

[[noreturn]] void undefined_for(Op op, DType type) {
  fail(ErrorKind::Internal, "{} is not defined for {}", name_of(op), name_of(type));
}

double real_function(Op op, double x) {
  switch (op) {
    case Op::Neg: return -x;
    case Op::Abs: return std::fabs(x);
    case Op::Floor: return std::floor(x);
    case Op::Ceil: return std::ceil(x);
    case Op::Round: return std::nearbyint(x);
    case Op::Trunc: return std::trunc(x);
    case Op::Sqrt: return std::sqrt(x);
    case Op::Rsqrt: return 1 / std::sqrt(x);
    case Op::Exp: return std::exp(x);
    case Op::Expm1: return std::expm1(x);
    case Op::Log: return std::log(x);
    case Op::Log1p: return std::log1p(x);
    case Op::Sin: return std::sin(x);
    case Op::Cos: return std::cos(x);
    case Op::Tan: return std::tan(x);
    case Op::Asin: return std::asin(x);
    case Op::Acos: return std::acos(x);
    case Op::Atan: return std::atan(x);
    case Op::Sinh: return std::sinh(x);
    case Op::Cosh: return std::cosh(x);
    case Op::Tanh: return std::tanh(x);
    case Op::Asinh: return std::asinh(x);
    case Op::Acosh: return std::acosh(x);
    case Op::Atanh: return std::atanh(x);
    case Op::Erf: return std::erf(x);
    case Op::Sigmoid: return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x));
    // Minus infinity gives NaN, as ONNX's formula does.
    case Op::Gelu: return 0.5 * x * std::erfc(-x / std::numbers::sqrt2);
    default: undefined_for(op, DType::F64);
  }
}

Scalar compute_real(Op op, DType type, double a, double b) {
  switch (op) {
    case Op::Add: return rounded(type, a + b);
    case Op::Sub: return rounded(type, a - b);
    case Op::Mul: return rounded(type, a * b);
    case Op::Div: return rounded(type, a / b);
    case Op::Rem: return rounded(type, std::fmod(a, b));
    case Op::Pow: return rounded(type, std::pow(a, b));
    case Op::Min:
    case Op::Max: {
      if (std::isnan(a) || std::isnan(b)) return rounded(type, a + b);
      const bool a_is_less = a < b || (a == b && std::signbit(a));
      return rounded(type, a_is_less == (op == Op::Min) ? a : b);
    }
    case Op::Eq: return truth(a == b);
    case Op::Lt: return truth(a < b);
    case Op::Le: return truth(a <= b);
    default: undefined_for(op, type);
  }
}

// A negative exponent gives the truncated reciprocal, which is zero unless the base is 1 or -1.
uint64_t integer_power(uint64_t base, uint64_t exponent, bool is_signed) {
  if (is_signed && static_cast<int64_t>(exponent) < 0 && base != 1 && base != ~uint64_t{0}) return 0;
  uint64_t power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) power *= base;
  }
  return power;
}

Scalar compute_integer(Op op, DType type, int64_t signed_a, int64_t signed_b) {
  const auto a = static_cast<uint64_t>(signed_a);
  const auto b = static_cast<uint64_t>(signed_b);
  const bool sign = is_signed(type);
  const bool a_is_less = sign ? signed_a < signed_b : a < b;
  const bool shifts_all_out = b >= static_cast<uint64_t>(width_of(type));
  switch (op) {
    case Op::Add: return wrapped(type, a + b);
    case Op::Sub: return wrapped(type, a - b);
    case Op::Mul: return wrapped(type, a * b);
    case Op::Div:
      if (b == 0) return wrapped(type, 0);
      if (!sign) return wrapped(type, a / b);
      return wrapped(type, signed_b == -1 ? 0 - a : static_cast<uint64_t>(signed_a / signed_b));
    case Op::Rem:
      if (b == 0 || (sign && signed_b == -1)) return wrapped(type, 0);
      return wrapped(type, sign ? static_cast<uint64_t>(signed_a % signed_b) : a % b);
    case Op::Pow: return wrapped(type, integer_power(a, b, sign));
    case Op::Min: return wrapped(type, a_is_less ? a : b);
    case Op::Max: return wrapped(type, a_is_less ? b : a);
    case Op::And: return wrapped(type, a & b);
    case Op::Or: return wrapped(type, a | b);
    case Op::Xor: return wrapped(type, a ^ b);
    case Op::Shl: return wrapped(type, shifts_all_out ? 0 : a << b);
    case Op::Shr:
      if (sign) return wrapped(type, static_cast<uint64_t>(signed_a >> std::min<uint64_t>(b, 63)));
      return wrapped(type, shifts_all_out ? 0 : a >> b);
    case Op::Eq: return truth(a == b);
    case Op::Lt: return truth(a_is_less);
    case Op::Le: return truth(a_is_less || a == b);
    default: undefined_for(op, type);
  }
}

Scalar real_to_integer(double x, DType type) {
  if (std::isnan(x)) return wrapped(type, 0);
  const int value_bits = width_of(type) - (is_signed(type) ? 1 : 0);
  const uint64_t largest = ~uint64_t{0} >> (64 - value_bits);
  const double limit = std::ldexp(1.0, value_bits);
  if (x >= limit) return wrapped(type, largest);
  if (!is_signed(type)) return wrapped(type, x <= 0 ? 0 : static_cast<uint64_t>(x));
  return wrapped(type, x <= -limit ? ~largest : static_cast<uint64_t>(static_cast<int64_t>(x)));
}

Scalar integer_to_real(const Scalar& x, DType type) {
  const bool negative = is_signed(x.type) && x.integer < 0;
  uint64_t magnitude = negative ? 0 - static_cast<uint64_t>(x.integer) : static_cast<uint64_t>(x.integer);
  // On the way to a narrower float, the bits that a double would drop only stick to its last, to avoid rounding twice.
  constexpr uint64_t kDropped = 0x7ff;
  if (type != DType::F64 && magnitude >> 53 != 0)
    magnitude = (magnitude | ((magnitude & kDropped) + kDropped)) & ~kDropped;
  const auto value = static_cast<double>(magnitude);
  return rounded(type, negative ? -value : value);
}

// The low bytes are the stored element.
uint64_t to_bits(const Scalar& x, DType storage_type) {
  if (is_small_float(storage_type)) return to_small_float(x.real, storage_type);
  switch (storage_type) {
    case DType::F16: return to_f16(x.real);
    case DType::BF16: return to_bf16(x.real);
    case DType::F32: return std::bit_cast<uint32_t>(static_cast<float>(x.real));
    case DType::F64: return std::bit_cast<uint64_t>(x.real);
    default: return static_cast<uint64_t>(x.integer);
  }
}

Scalar from_bits(uint64_t bits, DType storage_type) {
  if (is_small_float(storage_type)) return {DType::F32, 0, from_small_float(static_cast<uint32_t>(bits), storage_type)};
  switch (storage_type) {
    case DType::F16: return {DType::F32, 0, from_f16(static_cast<uint16_t>(bits))};
    case DType::BF16: return {DType::F32, 0, from_bf16(static_cast<uint16_t>(bits))};
    case DType::F32: return {DType::F32, 0, std::bit_cast<float>(static_cast<uint32_t>(bits))};
    case DType::F64: return {DType::F64, 0, std::bit_cast<double>(bits)};
    default: return wrapped(storage_type, bits);
  }
}

static_assert(std::endian::native == std::endian::little);

}  // namespace

Scalar compute(Op op, const Scalar& x) {
  if (is_float(x.type)) return rounded(x.type, real_function(op, x.real));
  const auto bits = static_cast<uint64_t>(x.integer);
  switch (op) {
    case Op::Neg: return wrapped(x.type, 0 - bits);
    case Op::Abs: return wrapped(x.type, is_signed(x.type) && x.integer < 0 ? 0 - bits : bits);
    case Op::Not: return x.type == DType::Bool ? truth(bits == 0) : wrapped(x.type, ~bits);
    default: undefined_for(op, x.type);
  }
}

Scalar compute(Op op, const Scalar& a, const Scalar& b) {
  KILN_ASSERT(a.type == b.type);
  return is_float(a.type) ? compute_real(op, a.type, a.real, b.real)
                          : compute_integer(op, a.type, a.integer, b.integer);
}

Scalar convert(const Scalar& x, DType type) {
  if (!is_float(x.type))
    return is_float(type) ? integer_to_real(x, type) : wrapped(type, static_cast<uint64_t>(x.integer));
  if (type == DType::Bool) return truth(x.real != 0);
  return is_float(type) ? rounded(type, x.real) : real_to_integer(x.real, type);
}

Scalar reinterpret(const Scalar& x, DType type) { return from_bits(to_bits(x, x.type), type); }

Scalar read_scalar(DType storage_type, const std::byte* bytes, int64_t number) {
  if (is_sub_byte(storage_type))
    return from_bits(std::to_integer<uint64_t>(bytes[number / 2]) >> (number % 2 * 4) & 15, storage_type);
  uint64_t bits = 0;
  std::memcpy(&bits, bytes + number * size_of(storage_type), size_of(storage_type));
  return from_bits(bits, storage_type);
}

void write_scalar(const Scalar& x, DType storage_type, std::byte* bytes, int64_t number) {
  const uint64_t bits = to_bits(x.type == compute_type(storage_type) ? x : convert(x, storage_type), storage_type);
  if (is_sub_byte(storage_type)) {
    const int64_t shift = number % 2 * 4;
    bytes[number / 2] = (bytes[number / 2] & ~(std::byte{15} << shift)) | static_cast<std::byte>(bits & 15) << shift;
    return;
  }
  std::memcpy(bytes + number * size_of(storage_type), &bits, size_of(storage_type));
}

}  // namespace kiln
