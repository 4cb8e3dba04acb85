#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

namespace kiln::ptx {

// Places in a table of 8-byte values in global memory.
struct TableSlots {
  std::map<int, int> parameters;  // by their numbers
  std::array<std::optional<int>, 3> grid;
};

// A finished kernel that takes the table's address as a further parameter, and reads these values from there at its
// start. Its real grid may be larger than the table says; the blocks beyond do nothing.
std::string with_sizes_from_table(std::string kernel, const TableSlots& slots);

}  // namespace kiln::ptx
