#include "base/error.hpp"

#include "base/text.hpp"

namespace kiln {

void throw_error(ErrorKind kind, fmt::string_view pattern, fmt::format_args args) {
  // Names come into it, and a zero byte in one would end it.
  throw Error(kind, printable_lines(kiln::vformat(pattern, args)));
}

void throw_broken_invariant(const char* condition, const char* file, int line) {
  const std::string_view path = file;
  fail(ErrorKind::Internal, "internal error in Kiln: expected {} ({}:{})", condition,
       path.substr(path.find_last_of("/\\") + 1), line);
}

}  // namespace kiln
