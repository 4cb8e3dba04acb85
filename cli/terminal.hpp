#pragma once

#include <cstdio>
#include <string_view>

namespace kiln::cli {

// Writes UTF-8 at once, in such a way that a Windows console shows it whatever its code page.
void write_text(std::FILE* stream, std::string_view text);

}  // namespace kiln::cli
