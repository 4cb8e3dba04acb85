#pragma once

#include <fmt/base.h>

#include <string>
#include <string_view>

namespace kiln {

std::string vformat(fmt::string_view pattern, fmt::format_args args);

// fmt::format without the cost of its header. An object, since a function would lose to std::format, which
// argument-dependent lookup finds wherever the standard library has it.
struct Format {
  template <typename... Args>
  std::string operator()(fmt::format_string<Args...> pattern, Args&&... args) const {
    return kiln::vformat(pattern.get(), fmt::make_format_args(args...));
  }
};
inline constexpr Format format;

template <typename Range, typename ToText>
std::string join(const Range& range, std::string_view separator, ToText to_text) {
  std::string text;
  bool first = true;
  for (const auto& item : range) {
    if (!first) text += separator;
    text += to_text(item);
    first = false;
  }
  return text;
}

template <typename Range>
std::string join(const Range& range, std::string_view separator = ", ") {
  return join(range, separator, [](const auto& item) { return kiln::format("{}", item); });
}

}  // namespace kiln

// Types that have a format_as print through it. fmt offers that only in its heavy header.
template <typename T>
  requires requires(const T& value) { std::string_view(format_as(value)); }
struct fmt::formatter<T, char> {
  constexpr const char* parse(fmt::format_parse_context& context) { return context.begin(); }
  fmt::appender format(const T& value, fmt::format_context& context) const {
    return fmt::format_to(context.out(), "{}", std::string_view(format_as(value)));
  }
};
