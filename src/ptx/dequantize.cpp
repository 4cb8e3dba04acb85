#include "ptx/dequantize.hpp"

#include "base/error.hpp"
#include "ptx/memory.hpp"
#include "ptx/small_float.hpp"

namespace kiln::ptx {
namespace {

Value word_of(unsigned bits) { return to_register(Value::integer(Type::U32, bits)); }
Value twice(const Value& x, DType type) { return pack(Values{x, x}, type)[0]; }

Value fma_pairs(const Value& a, const Value& b, const Value& c, DType type) {
  return pure(type == DType::F16 ? "fma.rn.f16x2" : "fma.rn.bf16x2", Type::U32, {a, b, c});
}

// The assembler would make two instructions of (word & mask) ^ pattern.
Value masked_into(const Value& word, unsigned mask, unsigned pattern) {
  constexpr int kAndThenXor = (0xf0 & 0xcc) ^ 0xaa;
  return pure("lop3.b32", Type::U32, {to_register(word), word_of(mask), word_of(pattern), kAndThenXor});
}

// A code in the low bits of a float whose last place is 1 gives that float plus the code. A signed code is first moved
// up to start at zero, by flipping its top bit.
Values centered_integers(std::span<const Value> codes, DType code_type, const Value& zero, DType type, RunOrder order) {
  const bool is_f16 = type == DType::F16;
  const unsigned base_bits = is_f16 ? 0x64006400 : 0x43004300;
  const float base = is_f16 ? 1024 : 128;
  const unsigned top_bit = kiln::is_signed(code_type) ? 1U << (kiln::bits_of(code_type) - 1) : 0;
  const auto less_offset = [&](const Value& pair, float factor) {
    const Value offset = -(base * factor + static_cast<float>(top_bit)) - zero;
    if (is_f16 && factor == 1) return pure("add.rn.f16x2", Type::U32, {pair, twice(offset, type)});
    return fma_pairs(pair, twice(factor, type), twice(offset, type), type);
  };

  Values pairs;
  for (unsigned pair = 0; pair < 4; ++pair) {
    if (!is_sub_byte(code_type)) {
      const Value bytes = codes[pair / 2] ^ (top_bit * 0x01010101U);
      pairs.push_back(less_offset(permute_bytes(bytes, word_of(base_bits), pair % 2 == 0 ? 0x5150 : 0x5352), 1));
      continue;
    }
    // F16 has room for a code that is four bits up, which saves shifts.
    const unsigned up = is_f16 && order == RunOrder::Interleaved ? pair % 2 * 4 : 0;
    const Value placed = order == RunOrder::Natural ? permute_bytes(codes[0], codes[0] >> 4, 0x0400 + pair * 0x0101)
                                                    : codes[0] >> (4 * pair - up);
    pairs.push_back(less_offset(masked_into(placed, 0x000f000fU << up, base_bits | top_bit * 0x00010001U << up),
                                up == 0 ? 1.0F : 0.0625F));
  }
  return pairs;
}

}  // namespace

bool can_dequantize_in_pairs(DType code_type, DType type) {
  if (type == DType::BF16) return target().has_bf16_and_tf32() && is_integer(code_type) && is_sub_byte(code_type);
  return type == DType::F16 && code_type != DType::F8E4M3Uz && code_type != DType::F8E5M2Uz;
}

Values dequantize_in_pairs(std::span<const Value> codes, DType code_type, const Value& zero, const Value& scale,
                           DType type, RunOrder order) {
  Values pairs;
  if (is_integer(code_type)) {
    pairs = centered_integers(codes, code_type, zero, type, order);
  } else {
    KILN_ASSERT(order == RunOrder::Natural);
    for (const Value& word : codes) {
      for (const Value& pair : to_f16_pairs(word, code_type)) pairs.push_back(pair);
    }
  }
  // Adding minus zero changes nothing.
  for (Value& pair : pairs) {
    pair = type == DType::F16 ? multiply_f16_pairs(pair, twice(scale, type))
                              : fma_pairs(pair, twice(scale, type), word_of(0x80008000), type);
  }
  return pairs;
}

}  // namespace kiln::ptx
