#pragma once

#include "ptx/builder.hpp"

namespace kiln::ptx {

// An app's instructions, in which %0 is the result and %1, %2 and so on are the operands.
Value inline_code(std::string_view code, Type result, std::span<const Value> operands);

}  // namespace kiln::ptx
