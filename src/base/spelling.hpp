#pragma once

#include <cstddef>
#include <string_view>

namespace kiln {

// How many letters must be added, removed or replaced to turn one word into the other.
size_t edit_distance(std::string_view a, std::string_view b);

}  // namespace kiln
