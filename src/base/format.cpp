#include "base/format.hpp"

// The one place where fmt's implementation is compiled.
#include <fmt/format-inl.h>

namespace kiln {

std::string vformat(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

}  // namespace kiln
