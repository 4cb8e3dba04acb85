#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/options.hpp"

namespace kiln {

// Without the spaces, the byte order mark and the pair of quotes that may surround a typed value.
std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);

// The text of one option, read as Python, C#, JSON and shell users spell things. A reader that cannot make sense of it
// throws an error that names the key and what it accepts.
class OptionValue {
 public:
  OptionValue(std::string_view key, std::string_view text, std::string_view accepted)
      : key_(key), text_(trimmed(text)), accepted_(accepted) {}

  std::string text() const { return std::string(text_); }
  bool is_unset() const;  // empty, or some language's null

  bool boolean() const;
  int integer(int least, int most = std::numeric_limits<int>::max()) const;
  int64_t bytes() const;      // with an optional binary suffix, such as 1.5G or 512 MiB
  double percentage() const;  // from 0% to 100%
  uintptr_t address() const;
  int choice(std::initializer_list<std::string_view> names) const;
  int compute_capability() const;  // sm86, sm_86, 86 or 8.6
  std::vector<std::string> list(std::string_view separators = ",; ") const;
  std::vector<ShapeHint> shapes() const;  // a:1x3,b:4; repeating a name starts another set

  [[noreturn]] void reject() const;

 private:
  std::string_view key_;
  std::string_view text_;
  std::string_view accepted_;
};

}  // namespace kiln
