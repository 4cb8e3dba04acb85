#include "ptx/size_table.hpp"

#include "base/error.hpp"

namespace kiln::ptx {
namespace {

std::string place_of(int slot) { return format("[%table0+{}]", 8 * slot); }

// The builder reads each parameter and special register once, in a line of its own.
void load_instead(std::string& kernel, const std::string& source, int slot) {
  const size_t found = kernel.find(", " + source + ";");
  if (found == std::string::npos) return;
  const size_t line = kernel.rfind('\n', found) + 1;
  const size_t type = kernel.rfind('.', found);
  kernel.replace(found + 2, source.size(), place_of(slot));
  kernel.replace(line, type - line, "  ld.global");
}

}  // namespace

std::string with_sizes_from_table(std::string kernel, const TableSlots& slots) {
  for (const auto& [number, slot] : slots.parameters) load_instead(kernel, format("[param{}]", number), slot);
  std::string start =
      "  .reg .b64 %table<1>;\n  .reg .b32 %extent<2>;\n  .reg .pred %beyond<1>;\n  ld.param.u64 %table0, [sizes];\n";
  for (size_t axis = 0; axis < slots.grid.size(); ++axis) {
    const std::optional<int>& slot = slots.grid[axis];
    if (!slot) continue;
    load_instead(kernel, format("%nctaid.{}", "xyz"[axis]), *slot);
    start += format("  ld.global.u32 %extent0, {};\n  mov.u32 %extent1, %ctaid.{};\n", place_of(*slot), "xyz"[axis]);
    start += "  setp.ge.u32 %beyond0, %extent1, %extent0;\n  @%beyond0 ret;\n";
  }
  // Declarations further on belong to the blocks of custom operators.
  size_t last_declaration = kernel.find("\n  .reg ");
  while (last_declaration != std::string::npos &&
         kernel.compare(kernel.find('\n', last_declaration + 1), 8, "\n  .reg ") == 0)
    last_declaration = kernel.find('\n', last_declaration + 1);
  const size_t parameters_end = kernel.find("\n)\n");
  KILN_ASSERT(last_declaration != std::string::npos && parameters_end != std::string::npos);
  kernel.insert(kernel.find('\n', last_declaration + 1) + 1, start);
  return kernel.insert(parameters_end, ",\n  .param .u64 sizes");
}

}  // namespace kiln::ptx
