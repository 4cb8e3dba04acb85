#include "base/error.hpp"

namespace kiln {

void throw_error(ErrorKind kind, fmt::string_view pattern, fmt::format_args args) {
  throw Error(kind, kiln::vformat(pattern, args));
}

void throw_broken_invariant(const char* condition, const char* file, int line) {
  const std::string_view path = file;
  fail(ErrorKind::Internal, "internal error in Kiln: expected {} ({}:{})", condition,
       path.substr(path.find_last_of("/\\") + 1), line);
}

}  // namespace kiln
