#pragma once

#include <cstddef>
#include <string_view>

namespace kiln {

// Without the spaces, ends of lines and byte order mark that typed or pasted text has around it.
std::string_view without_spaces(std::string_view text);

// How many letters must be added, removed or replaced to turn one word into the other.
size_t edit_distance(std::string_view a, std::string_view b);

}  // namespace kiln
