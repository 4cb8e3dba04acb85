#include "api/option_value.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/error.hpp"
#include "base/spelling.hpp"
#include "model/limits.hpp"

namespace kiln {
namespace {

bool remove_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool remove_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, lower_case(text)) != words.end();
}

template <typename Number, typename... Base>
std::optional<Number> parse_all(std::string_view text, Base... base) {
  Number value{};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value, base...);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

// Commas count as separators only between groups of three, so that a decimal comma is never read as one.
std::string without_digit_separators(std::string_view text) {
  std::string digits;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto group_end = [&] { return std::min(text.find_first_not_of("0123456789", i + 1), text.size()); };
    const bool separates = text[i] == '_' || (text[i] == ',' && group_end() == i + 4);
    if (i == 0 || !separates) digits += text[i];
  }
  return digits;
}

std::optional<double> parse_real(std::string_view text) {
  const auto value = parse_all<double>(without_digit_separators(text));
  return value && std::isfinite(*value) ? value : std::nullopt;
}

// Decimal or hexadecimal. JSON and spreadsheets may write a whole number as 4.0 or 1e9.
std::optional<uint64_t> parse_whole(std::string_view text) {
  const std::string plain = lower_case(without_digit_separators(text));
  std::string_view digits = plain;
  remove_prefix(digits, "+");
  if (remove_prefix(digits, "0x")) return parse_all<uint64_t>(digits, 16);
  if (const auto value = parse_all<uint64_t>(digits)) return value;
  const auto real = parse_real(digits);
  if (!real || *real < 0 || *real > 0x1p53 || *real != std::floor(*real)) return std::nullopt;
  return static_cast<uint64_t>(*real);
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> items;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    items.push_back(trimmed(text.substr(0, end)));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return items;
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  text = without_spaces(text);
  const bool quoted = text.size() >= 2 && (text.front() == '"' || text.front() == '\'') &&
                      text.find(text.front(), 1) == text.size() - 1;
  return quoted ? without_spaces(text.substr(1, text.size() - 2)) : text;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

bool OptionValue::is_unset() const { return is_one_of(text_, {"", "none", "null", "nullptr"}); }

bool OptionValue::boolean() const {
  if (is_one_of(text_, {"1", "1.0", "true", "yes", "on"})) return true;
  if (is_one_of(text_, {"0", "0.0", "false", "no", "off"})) return false;
  reject();
}

int OptionValue::integer(int least, int most) const {
  std::string_view digits = text_;
  const bool negative = remove_prefix(digits, "-");
  const auto size = parse_whole(digits);
  if (!size || *size > static_cast<uint64_t>(std::numeric_limits<int>::max())) reject();
  const int value = negative ? -static_cast<int>(*size) : static_cast<int>(*size);
  if (value < least || value > most) reject();
  return value;
}

int64_t OptionValue::bytes() const {
  constexpr int64_t most = std::numeric_limits<int64_t>::max();
  // Callers pass SIZE_MAX for no limit.
  if (const auto whole = parse_whole(text_)) return static_cast<int64_t>(std::min<uint64_t>(*whole, most));

  const std::string lower = lower_case(text_);
  std::string_view number = lower;
  if (!remove_suffix(number, "ib")) remove_suffix(number, "b");
  const size_t unit = number.empty() ? std::string_view::npos : std::string_view("kmgt").find(number.back());
  const bool has_unit = unit != std::string_view::npos;
  if (has_unit) number.remove_suffix(1);
  const auto real = parse_real(without_spaces(number));
  if (!real || *real < 0 || (!has_unit && *real != std::floor(*real))) reject();
  const double size = has_unit ? std::ldexp(*real, 10 * static_cast<int>(unit + 1)) : *real;
  return size >= 0x1p63 ? most : static_cast<int64_t>(size);
}

double OptionValue::percentage() const {
  std::string_view number = text_;
  const auto real = remove_suffix(number, "%") ? parse_real(without_spaces(number)) : std::nullopt;
  if (!real || *real < 0 || *real > 100) reject();
  return *real;
}

uintptr_t OptionValue::address() const {
  const auto value = parse_whole(text_);
  if (!value) reject();
  return static_cast<uintptr_t>(*value);
}

int OptionValue::choice(std::initializer_list<std::string_view> names) const {
  const auto* const found = std::ranges::find(names, lower_case(text_));
  if (found == names.end()) reject();
  return static_cast<int>(found - names.begin());
}

int OptionValue::compute_capability() const {
  std::string lower = lower_case(text_);
  std::erase_if(lower, [](char c) { return c == '_' || c == '.' || c == '-' || c == ' '; });
  std::string_view digits = lower;
  if (!remove_prefix(digits, "sm")) remove_prefix(digits, "compute");
  remove_suffix(digits, "a");
  const auto value = parse_all<int>(digits);
  if (!value || text_.starts_with('-')) reject();
  return *value;
}

std::vector<std::string> OptionValue::list(std::string_view separators) const {
  std::string_view items = text_;
  if (items.starts_with('[') && items.ends_with(']')) items = items.substr(1, items.size() - 2);
  std::vector<std::string> found;
  for (const std::string_view item : split(items, separators)) {
    if (!item.empty()) found.emplace_back(item);
  }
  return found;
}

std::vector<ShapeHint> OptionValue::shapes() const {
  std::vector<ShapeHint> sets;
  for (const std::string& item : list(",;\n")) {
    const size_t colon = item.rfind(':');  // a name may have colons of its own
    if (colon == std::string::npos || colon == 0) reject();
    std::vector<int64_t> sizes;
    for (const std::string_view size : split(std::string_view(item).substr(colon + 1), "xX*")) {
      const auto value = parse_all<int64_t>(size);
      if (!value || *value < 0) reject();
      sizes.push_back(*value);
    }
    if (why_impossible(sizes)) reject();
    const std::string name(trimmed(std::string_view(item).substr(0, colon)));
    auto lacking = std::ranges::find_if(sets, [&](const ShapeHint& set) { return !set.contains(name); });
    if (lacking == sets.end()) lacking = sets.emplace(sets.end());
    lacking->emplace(name, std::move(sizes));
  }
  return sets;
}

void OptionValue::reject() const {
  std::string accepted(accepted_);
  std::erase(accepted, '`');
  fail(ErrorKind::InvalidArgument, "the option {} is '{}', but it accepts {}", key_, text_, accepted);
}

}  // namespace kiln
