#pragma once

#include <string>
#include <string_view>

// A model's names may be any bytes. These give UTF-8 in which such a name is only ever text.
namespace kiln {

// With its quotes.
std::string json_string(std::string_view text);
// Writes \xNN for each byte that is not UTF-8, that a terminal would obey, that reorders a line, or that XML forbids.
std::string printable(std::string_view text);
// The same, but it keeps tabs and the ends of lines.
std::string printable_lines(std::string_view text);

}  // namespace kiln
