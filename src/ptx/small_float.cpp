#include "ptx/small_float.hpp"

#include <cmath>
#include <limits>

#include "base/error.hpp"
#include "base/small_float.hpp"
#include "ptx/math.hpp"
#include "ptx/memory.hpp"
#include "ptx/threads.hpp"

namespace kiln::ptx {
namespace {

constexpr int kF32MantissaBits = 23;
constexpr int kF32Bias = 127;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Value word_of(unsigned bits) { return Value::integer(Type::U32, bits); }

// Asks for the instructions that convert the type, if the target has them.
bool use_conversions_of(DType type) {
  if (!target().fp8_mma || (type != DType::F8E4M3 && type != DType::F8E5M2)) return false;
  require_ptx_version(target().sm >= 90 ? 78 : 81);
  return true;
}

// A byte of E5M2 is the high byte of the same F16.
Value as_high_bytes(const Value& word, int pair) { return permute_bytes(word, 0, pair == 0 ? 0x1404 : 0x3424); }

Value e4m3_pair(const Value& word, int pair) {
  if (use_conversions_of(DType::F8E4M3))
    return pure("cvt.rn.f16x2.e4m3x2", Type::U32, {to_register(low_half(word >> 16 * pair))});
  constexpr unsigned kSigns = 0x80008000;
  constexpr unsigned kBiasDifference = 0x5c005c00;  // 2^8 twice
  const Value codes = as_high_bytes(word, pair);
  const Value magnitudes = codes & 0x7f007f00;
  // Only a NaN's code carries into the sign's place, from where it completes an exponent of all ones.
  const Value nans = (magnitudes + 0x01000100) & kSigns;
  return multiply_f16_pairs((codes & kSigns) | ((magnitudes | nans) >> 1), word_of(kBiasDifference));
}

// Four elements of E2M1 as E5M2, by looking up their magnitudes.
Value e2m1_to_e5m2(const Value& word, int half) {
  const Value magnitudes = permute_bytes(0x3e3c3800, 0x46444240, (word & 0x77777777) >> 16 * half);
  return magnitudes | (permute_bytes(word << 4, word, half == 0 ? 0x5140 : 0x7362) & 0x80808080U);
}

// The low byte of the F16 1024 counts in ones.
Value i8_pair(const Value& word, int pair) {
  constexpr unsigned kOffsets = 0x64806480;  // 1024 + 128 twice
  const Value raised = permute_bytes(word ^ 0x80808080U, 0x64, pair == 0 ? 0x4140 : 0x4342);
  return pure("sub.rn.f16x2", Type::U32, {raised, to_register(word_of(kOffsets))});
}

Value f16_pair(const Value& word, DType type, int pair) {
  if (type == DType::I8) return i8_pair(word, pair);
  if (type == DType::F4E2M1) return as_high_bytes(e2m1_to_e5m2(word, pair / 2), pair % 2);
  KILN_ASSERT(type == DType::F8E4M3 || type == DType::F8E5M2);
  return type == DType::F8E4M3 ? e4m3_pair(word, pair) : as_high_bytes(word, pair);
}

Value encode_exponent(const Value& x) {
  constexpr unsigned kSmallest = 1U << (kF32MantissaBits - 1);  // subnormal in F32
  const SmallFloat f = SmallFloat::of(DType::F8E8M0);
  const Value bits = bitcast(x, Type::U32) & 0x7fffffff;
  const Value code = min((bits + ((1U << kF32MantissaBits) - 1)) >> kF32MantissaBits, f.largest_code);
  return select(x != x, f.nan_code, select(bits <= kSmallest, 0, code));
}

Value encode(const Value& x, DType type) {
  if (type == DType::F8E8M0) return encode_exponent(x);
  const SmallFloat f = SmallFloat::of(type);
  const int dropped = kF32MantissaBits - f.mantissa_bits;
  const Value magnitude = min(abs(x), largest_small_float(type));
  const Value bits = bitcast(magnitude, Type::U32);
  const int rebias = (kF32Bias - f.bias) << kF32MantissaBits;
  const Value normal = (bits + ((1 << (dropped - 1)) - 1 - rebias) + ((bits >> dropped) & 1)) >> dropped;
  // Adding this lines the last place of an F32 up with that of a subnormal, so the addition does the rounding.
  const Value shifter = Value::real(Type::F32, std::ldexp(1.0, dropped + 1 - f.bias));
  const Value subnormal = bitcast(magnitude + shifter, Type::U32) - bitcast(shifter, Type::U32);
  const Value code = select(magnitude < std::ldexp(1.0F, 1 - f.bias), subnormal, normal);
  const Value sign = (bitcast(x, Type::U32) >> (32 - kiln::bits_of(type))) & f.sign_bit;
  return select(x != x, f.nan_code, f.has_negative_zero() ? code | sign : select(code == 0, code, code | sign));
}

}  // namespace

Value permute_bytes(const Value& low, const Value& high, const Value& selector) {
  return pure("prmt.b32", Type::U32, {typed(low, Type::U32), typed(high, Type::U32), typed(selector, Type::U32)});
}

Value low_bytes(std::span<const Value> words, int first, int step) {
  const auto pair = [&](int number) { return permute_bytes(words[number], words[number + step], 0x0040U); };
  return permute_bytes(pair(first), pair(first + 2 * step), 0x5410U);
}

Value to_byte(const Value& x, DType type, bool rounds_to_even) {
  const bool has_sign = type == DType::I8;
  return pure(format("cvt.{}.{}8.f32", rounds_to_even ? "rni" : "rzi", has_sign ? 's' : 'u'),
              has_sign ? Type::I32 : Type::U32, {to_register(x)});
}

Value multiply_f16_pairs(const Value& a, const Value& b) {
  return pure("mul.rn.f16x2", Type::U32, {to_register(a), to_register(b)});
}

Value add_f16_pairs(const Value& a, const Value& b) {
  return pure("add.rn.f16x2", Type::U32, {to_register(a), to_register(b)});
}

Value subtract_f16_pairs(const Value& a, const Value& b) {
  return pure("sub.rn.f16x2", Type::U32, {to_register(a), to_register(b)});
}

Value add_half_of_f16_pairs(const Value& a, const Value& b) {
  const Value halves = to_register(Value::integer(Type::U32, 0x38003800));
  return pure("fma.rn.f16x2", Type::U32, {to_register(b), halves, to_register(a)});
}

Value largest_of_f16_pairs(std::span<const Value> pairs) {
  if (target().sm >= 80) {
    Values sizes;
    for (const Value& pair : pairs) sizes.push_back(pure("abs.f16x2", Type::U32, {to_register(pair)}));
    return fold(sizes, [](const Value& a, const Value& b) { return pure("max.NaN.f16x2", Type::U32, {a, b}); });
  }
  Values largest(2, 0.0F);
  const Values halves = unpack(pairs, DType::F16, 2 * static_cast<int>(pairs.size()));
  for (size_t number = 0; number < halves.size(); ++number)
    largest[number % 2] = max_or_nan(abs(halves[number]), largest[number % 2]);
  return pack(largest, DType::F16)[0];
}

Values to_f16_pairs(const Value& word, DType type) {
  Values pairs;
  for (int pair = 0; pair < 16 / kiln::bits_of(type); ++pair) pairs.push_back(f16_pair(word, type, pair));
  return pairs;
}

Value unpack_small_float(const Value& word, DType type, int number) {
  const SmallFloat f = SmallFloat::of(type);
  if (f.sign_bit != 0 && f.has_negative_zero()) {
    const Value pair = f16_pair(word, type, number / 2);
    return pure("cvt.f32.f16", Type::F32, {low_half(pair >> 16 * (number % 2))});
  }
  const Value code = (to_register(word) >> 8 * number) & 0xff;
  if (type == DType::F8E8M0) {
    const Value power = bitcast(max(code << kF32MantissaBits, 1U << (kF32MantissaBits - 1)), Type::F32);
    return select(code == f.nan_code, kNan, power);
  }
  const Value placed =
      ((code & f.sign_bit) << 24) | ((code & (f.sign_bit - 1)) << (kF32MantissaBits - f.mantissa_bits));
  return select(code == f.nan_code, kNan, bitcast(placed, Type::F32) * std::ldexp(1.0F, kF32Bias - f.bias));
}

Value round_to_small_float(const Value& x, DType type) {
  if (type != DType::F8E4M3 || target().fp8_mma) return unpack_small_float(pack_small_floats(Values{x}, type), type, 0);
  const SmallFloat f = SmallFloat::of(type);
  const Value magnitude = min_or_nan(abs(x), Value::real(Type::F32, largest_small_float(type)));
  const Value power = max(bitcast(bitcast(magnitude, Type::U32) & 0x7f800000, Type::F32), std::ldexp(1.0F, 1 - f.bias));
  // Adding this multiple of the power lines the last place of an F32 up with that of the format.
  const Value shifter = Value::real(Type::F32, std::ldexp(1.0, kF32MantissaBits - f.mantissa_bits));
  const Value rounded = fma(power, -shifter, fma(power, shifter, magnitude));
  return bitcast(bitcast(rounded, Type::U32) | (bitcast(x, Type::U32) & 0x80000000U), Type::F32);
}

Value pack_small_floats(std::span<const Value> elements, DType type) {
  const int bits = kiln::bits_of(type);
  const auto count = static_cast<int>(elements.size());
  const auto element = [&](int number) {
    return to_register(typed(number < count ? elements[number] : 0.0F, Type::F32));
  };
  Value word = word_of(0);
  if (use_conversions_of(type)) {
    const auto pair = [&](int first) {
      return pure(type == DType::F8E4M3 ? "cvt.rn.satfinite.e4m3x2.f32" : "cvt.rn.satfinite.e5m2x2.f32", Type::B16,
                  {element(first + 1), element(first)});
    };
    word = count > 2 ? join_halves(pair(0), pair(2)) : convert(pair(0), Type::U32);
  } else {
    for (int number = 0; number < count; ++number) word = word | (encode(element(number), type) << number * bits);
  }
  for (int number = 0; SmallFloat::of(type).has_infinity && number < count; ++number)
    word = word + select(abs(element(number)) == kInfinity, word_of(1U << number * bits), 0);
  return word;
}

}  // namespace kiln::ptx
