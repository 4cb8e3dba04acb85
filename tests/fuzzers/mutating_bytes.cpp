#include <algorithm>
#include <limits>

#include "base/format.hpp"
#include "base/hash.hpp"
#include "model/wire.hpp"
#include "mutating.hpp"

namespace kiln::fuzz {
namespace {

using wire::Field;
using WireType = protozero::pbf_wire_type;

// Empty for what is no message.
std::vector<Field> fields_if_any(std::string_view bytes) {
  try {
    return wire::fields_of(bytes);
  } catch (const protozero::exception&) {
    return {};
  }
}

std::string serialized(const std::vector<Field>& fields) {
  std::string message;
  for (const Field& field : fields) {
    protozero::add_varint_to_buffer(&message, uint64_t{field.number} << 3 | static_cast<uint64_t>(field.type));
    if (field.type == WireType::varint) protozero::add_varint_to_buffer(&message, field.value);
    if (field.type == WireType::length_delimited) protozero::add_varint_to_buffer(&message, field.content.size());
    if (field.type != WireType::varint) message += field.content;
  }
  return message;
}

// Follows the same field down in `other`, so that what is taken from there is of the right kind.
std::string_view counterpart(std::string_view other, uint32_t number, Random& random) {
  std::vector<Field> fields = fields_if_any(other);
  std::erase_if(fields, [&](const Field& field) { return field.number != number; });
  return fields.empty() ? std::string_view() : random.pick(fields).content;
}

void mutate_fields(std::string& message, std::string_view other, Random& random, int depth) {
  constexpr int kDeepest = 32;
  std::vector<Field> fields = fields_if_any(message);
  if (fields.empty() || depth > kDeepest) return mutate_bytes(message, random);
  // Of two, the longer holds more to change.
  auto chosen = fields.begin() + static_cast<ptrdiff_t>(random.below(fields.size()));
  if (const size_t rival = random.below(fields.size()); fields[rival].content.size() > chosen->content.size())
    chosen = fields.begin() + static_cast<ptrdiff_t>(rival);
  std::string content(chosen->content);
  const std::vector<Field> donors = fields_if_any(other);
  switch (random.below(24)) {
    case 0: fields.erase(chosen); break;
    case 1: fields.push_back(Field(*chosen)); break;
    case 2: std::swap(*chosen, random.pick(fields)); break;
    case 3: chosen->number = 1 + static_cast<uint32_t>(random.below(26)); break;
    case 4:
      fields.push_back(
          {1 + static_cast<uint32_t>(random.below(26)), WireType::varint, static_cast<uint64_t>(random.number())});
      break;
    case 5:
      if (!donors.empty()) fields.push_back(random.pick(donors));
      break;
    default:
      chosen->value = static_cast<uint64_t>(random.number(static_cast<int64_t>(chosen->value)));
      if (chosen->type == WireType::length_delimited) {
        mutate_fields(content, counterpart(other, chosen->number, random), random, depth + 1);
      } else if (!content.empty()) {
        random.pick(content) = static_cast<char>(random.below(256));
      }
      chosen->content = content;
  }
  message = serialized(fields);
}

}  // namespace

// SplitMix64, which unlike the standard distributions gives the same on every system.
size_t Random::below(size_t count) {
  uint64_t z = state_ += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return count == 0 ? 0 : (z ^ z >> 31) % count;
}

int64_t Random::number(int64_t old) {
  // Thousands are left out: so many trips or parts are allowed, and take the sanitizers minutes.
  static constexpr int kPowers[] = {3, 4, 4, 5, 5, 6, 6, 7, 8, 17, 20, 24, 29, 30, 31, 31, 32, 36, 40, 41, 53, 62, 63};
  const uint64_t step = below(3) - uint64_t{1};
  switch (below(8)) {
    case 0: return static_cast<int64_t>(static_cast<uint64_t>(old) + step);
    case 1: return -static_cast<int64_t>(below(5));
    case 2:
    case 3:
    case 4: return static_cast<int64_t>(below(6));
    default: break;
  }
  const uint64_t edge = (uint64_t{1} << pick(kPowers)) + (one_in(2) ? step : 0);
  return static_cast<int64_t>(one_in(6) ? 0 - edge : edge);
}

double Random::real() {
  using Limits = std::numeric_limits<double>;
  static constexpr double kReals[] = {-0.0, 0.5, 0.3, 1.5, 1e-6, 1e-40, 3e38, Limits::infinity(), Limits::quiet_NaN()};
  return one_in(2) ? static_cast<double>(number()) : pick(kReals) * (one_in(4) ? -1 : 1);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) parts.emplace_back();
    if (letter != separator) parts.back() += letter;
  }
  return parts;
}

void mutate_bytes(std::string& bytes, Random& random) {
  static constexpr std::string_view kPieces[] = {
      {"\0", 1}, "\n", "\r\n", " ", "\t", ",", ";",  ":",  "=",   "x",  "*",    "-",    "+",        ".",           "e9",
      "%",       "'",  "\"",   "[", "]",  "/", "\\", "{}", "../", "0x", "\x1b", "\xff", "\xC2\xA0", "\xEF\xBB\xBF"};
  const size_t at = random.below(bytes.size() + 1);
  const size_t length = 1 + random.below(8);
  const int64_t number = random.number();
  switch (random.below(8)) {
    case 0: bytes.erase(at, length); break;
    case 1: bytes.resize(at); break;
    case 2: bytes.insert(at, bytes.substr(random.below(bytes.size()), length)); break;
    case 3: bytes.insert(at, random.pick(kPieces)); break;
    case 4: bytes.replace(at / 8 * 8, 8, reinterpret_cast<const char*>(&number), 8); break;
    case 5: bytes.replace(at, length, std::to_string(number)); break;
    default: bytes.replace(at, 1, 1, static_cast<char>(random.below(256)));
  }
}

void mutate_text(std::string& text, std::string_view other, Random& random) {
  std::vector<std::string> lines = split(text, '\n');
  const std::vector<std::string> donors = split(other.empty() ? text : other, '\n');
  const auto place = lines.begin() + static_cast<ptrdiff_t>(random.below(lines.size()));
  std::string& line = *place;
  const size_t digit = line.find_first_of("0123456789", random.below(line.size()));
  if (digit != std::string::npos && random.one_in(2)) {
    const size_t first = line.find_last_not_of("-0123456789", digit) + 1;
    line.replace(first, line.find_first_not_of("0123456789", digit) - first, std::to_string(random.number()));
  } else if (random.one_in(4)) {
    lines.insert(place, random.pick(donors));
  } else if (random.one_in(6)) {
    lines.erase(place);
  } else {
    mutate_bytes(line, random);
  }
  text = join(lines, "\n");
}

void mutate_message(std::string& message, std::string_view other, Random& random) {
  if (random.one_in(16)) return mutate_bytes(message, random);
  const std::string donor(other.empty() ? message : other);
  mutate_fields(message, donor, random, 0);
}

std::string mutated_runtime_cache(std::string_view serialized, Random& random) {
  std::string entries(serialized.substr(serialized.find('\n') + 1));
  mutate_message(entries, {}, random);
  std::string sealed = format("kiln runtime cache 1 {}\n{}", Fingerprint::of(entries).hex(), entries);
  if (random.one_in(8)) mutate_bytes(sealed, random);
  return sealed;
}

}  // namespace kiln::fuzz
