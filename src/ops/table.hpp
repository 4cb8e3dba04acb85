#pragma once

#include <optional>
#include <string>

#include "ops/operator.hpp"

namespace kiln {

// Null if the table has no such operator.
const Operator* find_operator(const ModelNode& node);
// Adds an app's operator, of any opset, for good. Throws if the name is that of one of Kiln's.
void add_operator(const Operator& row);
// The part of `why_unsupported` that needs no types.
std::optional<std::string> why_not_in_table(const ModelNode& node);
// The table in Markdown, as docs/operators.md shows it.
std::string operator_table_markdown();

}  // namespace kiln
