#include "base/text.hpp"

#include <algorithm>

#include "base/format.hpp"

namespace kiln {
namespace {

// Of the well-formed UTF-8 sequence at the start, or 0.
size_t letter_length(std::string_view text) {
  const auto byte = [&](size_t at) { return at < text.size() ? static_cast<unsigned char>(text[at]) : 0; };
  const int first = byte(0);
  const size_t length = first < 0x80   ? 1
                        : first < 0xC2 ? 0
                        : first < 0xE0 ? 2
                        : first < 0xF0 ? 3
                        : first < 0xF5 ? 4
                                       : 0;
  for (size_t at = 1; at < length; ++at) {
    const int low = at == 1 && first == 0xE0 ? 0xA0 : at == 1 && first == 0xF0 ? 0x90 : 0x80;
    const int high = at == 1 && first == 0xED ? 0x9F : at == 1 && first == 0xF4 ? 0x8F : 0xBF;
    if (byte(at) < low || byte(at) > high) return 0;
  }
  return length;
}

bool is_unprintable(std::string_view letter) {
  const auto is_within = [&](std::string_view first, std::string_view last) {
    return letter >= first && letter <= last;
  };
  const bool is_control = letter < " " || is_within("\x7F", "\xC2\x9F");
  // U+2028 to U+202E, and U+2066 to U+2069.
  const bool rearranges = is_within("\xE2\x80\xA8", "\xE2\x80\xAE") || is_within("\xE2\x81\xA6", "\xE2\x81\xA9");
  return is_control || rearranges || is_within("\xEF\xBF\xBE", "\xEF\xBF\xBF");
}

std::string escaped(std::string_view text, bool keeps_lines) {
  std::string shown;
  while (!text.empty()) {
    const bool is_plain = (text[0] >= ' ' && text[0] <= '~') || (keeps_lines && (text[0] == '\n' || text[0] == '\t'));
    const size_t length = is_plain ? 1 : letter_length(text);
    const bool stays = is_plain || (length > 0 && !is_unprintable(text.substr(0, length)));
    if (stays) shown += text.substr(0, length);
    if (!stays) shown += format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(stays ? length : 1);
  }
  return shown;
}

}  // namespace

std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    const size_t length = first == '"' || first == '\\' || first < ' ' ? 0 : letter_length(text);
    quoted += length > 0 ? std::string(text.substr(0, length)) : format("\\u{:04x}", static_cast<int>(first));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return quoted + '"';
}

std::string printable(std::string_view text) { return escaped(text, false); }
std::string printable_lines(std::string_view text) { return escaped(text, true); }

}  // namespace kiln
