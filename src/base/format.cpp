#include "base/format.hpp"

// The one place where fmt's implementation is compiled.
#include <fmt/format-inl.h>

// fmt/format.h declares these two as extern templates.
template auto fmt::detail::thousands_sep_impl(locale_ref) -> thousands_sep_result<char>;
template auto fmt::detail::decimal_point_impl(locale_ref) -> char;

namespace kiln {

std::string vformat(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

}  // namespace kiln
