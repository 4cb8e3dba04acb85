#include "ptx/memory.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ptx/small_float.hpp"

namespace kiln::ptx {
namespace {

constexpr int kWidestAccess = 16;

std::string_view state_space(Space space) {
  return space == Space::Shared ? "shared" : space == Space::Cluster ? "shared::cluster" : "global";
}

std::string_view caching_of(Space space) {
  if (space != Space::Streamed) return space == Space::ReadOnly ? ".nc" : space == Space::Coherent ? ".cg" : "";
  require_ptx_version(74);
  return ".nc.L1::no_allocate.L2::128B";
}

std::string access_type(int bytes) { return bytes <= 4 ? format("u{}", 8 * bytes) : format("v{}.u32", bytes / 4); }

std::string operand_list(std::span<const Value> words) {
  return words.size() == 1 ? to_register(words[0]).text() : braces(words);
}

int whole_bytes(DType type, int count) {
  KILN_ASSERT(count * kiln::bits_of(type) % 8 == 0);
  return count * kiln::bits_of(type) / 8;
}

Value zero_word() { return Value::integer(Type::U32, 0); }

// Rounds to nearest even in integer arithmetic, for GPUs without the instruction.
Value round_to_bf16_bits(const Value& x) {
  const Value bits = bitcast(x, Type::U32);
  return select(x != x, 0x7fff, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

Value pack_floats(const Value& low, const Value& high, DType type) {
  const Value first = to_register(typed(low, Type::F32));
  const Value second = to_register(typed(high, Type::F32));
  if (target().sm >= 80)
    return pure(type == DType::F16 ? "cvt.rn.f16x2.f32" : "cvt.rn.bf16x2.f32", Type::U32, {second, first});
  if (type == DType::BF16) return round_to_bf16_bits(first) | (round_to_bf16_bits(second) << 16);
  return join_halves(pure("cvt.rn.f16.f32", Type::B16, {first}), pure("cvt.rn.f16.f32", Type::B16, {second}));
}

Value pack_bytes(std::span<const Value> four) {
  const auto pair = [&](size_t first) {
    return permute_bytes(convert(four[first], Type::U32), convert(four[first + 1], Type::U32), 0x40);
  };
  return permute_bytes(pair(0), pair(2), 0x5410);
}

Value unpack_element(std::span<const Value> words, DType type, size_t number) {
  const auto bits = static_cast<size_t>(kiln::bits_of(type));
  if (bits == 64) return bitcast(join_halves(words[2 * number], words[2 * number + 1]), register_type(type));
  const Value& word = words[number * bits / 32];
  const int shift = static_cast<int>(number * bits % 32);
  if (bits == 32) return bitcast(word, register_type(type));
  if (is_small_float(type)) return unpack_small_float(word, type, shift / static_cast<int>(bits));
  if (type == DType::F16)
    return pure("cvt.f32.f16", Type::F32, {to_register(shift == 0 ? low_half(word) : high_half(word))});
  if (type == DType::BF16) return bitcast(shift == 0 ? word << 16 : word & 0xffff0000U, Type::F32);
  if (type == DType::Bool) return (word & (0xffU << shift)) != 0;
  const Type field = register_type(type);
  return pure(format("bfe.{}", suffix_of(field)), field, {to_register(word), shift, static_cast<int>(bits)});
}

}  // namespace

Address Address::operator+(const Value& bytes) const {
  // An instruction's immediate offset has 32 bits at most, and 24 in machine code.
  if (bytes.is_constant() && std::abs(offset + bytes.integer()) < 1 << 30)
    return {space, base, offset + bytes.integer()};
  if (space == Space::Shared) return {space, base + convert(bytes, base.type()), offset};
  return {space, base + bitcast(convert(bytes, is_signed(bytes.type()) ? Type::I64 : Type::U64), Type::U64), offset};
}

Address Address::element(const Value& index, int element_bytes) const {
  if (index.is_constant()) return *this + index.integer() * element_bytes;
  if (space == Space::Shared || bits_of(index.type()) == 64) return *this + index * element_bytes;
  const auto [rest, addend] = split_addend(index);
  const Value start = pure(format("mad.wide.{}", suffix_of(index.type())), Type::U64, {rest, element_bytes, base});
  return Address{space, start, offset} + addend * element_bytes;
}

Value Address::value() const { return base + offset; }

std::string Address::text() const {
  return offset == 0 ? format("[{}]", to_register(base)) : format("[{}+{}]", to_register(base), offset);
}

Address shared_memory() { return {Space::Shared, special("smem", Type::I32)}; }

Type register_type(DType type) {
  switch (compute_type(type)) {
    case DType::Bool: return Type::Pred;
    case DType::F32: return Type::F32;
    case DType::F64: return Type::F64;
    default:
      if (kiln::bits_of(type) == 64) return kiln::is_signed(type) ? Type::I64 : Type::U64;
      return kiln::is_signed(type) ? Type::I32 : Type::U32;
  }
}

Values load_words(const Address& address, int bytes, const Value& guard) {
  Values words(static_cast<size_t>(std::max(bytes / 4, 1)), zero_word());
  if (guard.is(0)) return words;
  for (Value& word : words) word = guard.is(1) ? new_register(Type::U32) : Variable(zero_word()).storage();
  emit(format("ld.{}{}.{} {}, {}", state_space(address.space), caching_of(address.space), access_type(bytes),
              operand_list(words), address.text()),
       guard);
  return words;
}

void store_words(const Address& address, std::span<const Value> words, int bytes, const Value& guard) {
  KILN_ASSERT(address.space != Space::ReadOnly && words.size() == static_cast<size_t>(std::max(bytes / 4, 1)));
  emit(format("st.{}.{} {}, {}", state_space(address.space), access_type(bytes), address.text(), operand_list(words)),
       guard);
}

Values unpack(std::span<const Value> words, DType type, int count) {
  Values elements;
  for (int number = 0; number < count; ++number) elements.push_back(unpack_element(words, type, number));
  return elements;
}

Values pack(std::span<const Value> elements, DType type) {
  const int bits = kiln::bits_of(type);
  Values words;
  for (size_t number = 0; number < elements.size(); ++number) {
    const Value element = typed(elements[number], register_type(type));
    const int shift = static_cast<int>(number) * bits % 32;
    if (bits == 64) {
      words.insert(words.end(), {low_half(element), high_half(element)});
    } else if (bits == 32) {
      words.push_back(bitcast(element, Type::U32));
    } else if (is_small_float(type)) {
      const size_t count = std::min<size_t>(32 / bits, elements.size() - number);
      if (shift == 0) words.push_back(pack_small_floats(elements.subspan(number, count), type));
    } else if (kiln::is_float(type)) {
      if (shift == 0)
        words.push_back(pack_floats(element, number + 1 < elements.size() ? elements[number + 1] : 0.0F, type));
    } else if (bits == 8 && type != DType::Bool && elements.size() % 4 == 0) {
      if (shift == 0) words.push_back(pack_bytes(elements.subspan(number, 4)));
    } else {
      if (shift == 0) words.push_back(zero_word());
      const Value field = convert(element, Type::U32);
      words.back() = words.back() | ((type == DType::Bool ? field : field & ((1U << bits) - 1)) << shift);
    }
  }
  return words;
}

Values load_vector(const Address& address, DType type, int count, const Value& guard) {
  const int bytes = whole_bytes(type, count);
  Values words;
  for (int offset = 0; offset < bytes; offset += kWidestAccess) {
    const Values part = load_words(address + offset, std::min(bytes, kWidestAccess), guard);
    words.insert(words.end(), part.begin(), part.end());
  }
  return unpack(words, type, count);
}

void store_vector(const Address& address, DType type, std::span<const Value> elements, const Value& guard) {
  const int bytes = whole_bytes(type, static_cast<int>(elements.size()));
  const Values words = pack(elements, type);
  for (int offset = 0; offset < bytes; offset += kWidestAccess) {
    const std::span<const Value> part = std::span(words).subspan(offset / 4, std::min<size_t>(words.size(), 4));
    store_words(address + offset, part, std::min(bytes, kWidestAccess), guard);
  }
}

Value load(const Address& address, DType type, const Value& guard) { return load_vector(address, type, 1, guard)[0]; }

void store(const Address& address, DType type, const Value& element, const Value& guard) {
  store_vector(address, type, Values{element}, guard);
}

void store_nibble(const Address& start, const Value& number, DType type, const Value& element, const Value& is_last,
                  const Value& guard) {
  const Value place = number.assume_natural();
  const Address word = start.element(place / 8, 4);
  const Value shift = convert(place % 8, Type::U32) * 4;
  // The spare half of the last byte is zero.
  const Value field = convert(select(is_last & (place % 2 == 0), 0xff, 0xf), Type::U32);
  emit(format("red.global.and.b32 {}, {}", word.text(), ~(field << shift)), guard);
  emit(format("red.global.or.b32 {}, {}", word.text(), pack(Values{element}, type)[0] << shift), guard);
}

Value atomic_add(const Address& address, const Value& value) {
  const Value before = new_register(value.type());
  const Type type = value.type() == Type::I64 ? Type::U64 : value.type();
  emit(format("atom.{}.add.{} {}, {}, {}", state_space(address.space), suffix_of(type), before, address.text(), value));
  return before;
}

Value atomic_compare_exchange(const Address& address, const Value& expected, const Value& desired) {
  const Type type = expected.is_literal() ? desired.type() : expected.type();
  const Value before = new_register(type);
  emit(format("atom.{}.cas.b{} {}, {}, {}, {}", state_space(address.space), bits_of(type), before, address.text(),
              typed(expected, type), typed(desired, type)));
  return before;
}

void fence_device() { emit("fence.acq_rel.gpu"); }

void prefetch_to_l2(const Address& address, const Value& guard) { emit("prefetch.global.L2 " + address.text(), guard); }

void prefetch_range_to_l2(const Address& address, const Value& bytes, const Value& guard) {
  emit(format("cp.async.bulk.prefetch.L2.global {}, {}", address.text(), bytes), guard);
}

}  // namespace kiln::ptx
