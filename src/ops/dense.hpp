#pragma once

#include "ops/context.hpp"

// The dense primitives, as operators use them.
namespace kiln {

struct Sorted {
  Operand values;
  Operand positions;
};
// The first `count` along the last axis.
Sorted sort(Context& c, const Operand& x, const Dim& count, bool descending = false);

struct Compacted {
  Operand numbers;  // in row-major order; only the first `count` are set
  Dim count;
};
Compacted compact(Context& c, const Operand& flags);

Operand scan(Context& c, const Operand& x, const Scan& how);
Operand scatter(Context& c, const Operand& base, const Operand& targets, const Operand& updates,
                std::optional<ReduceOp> op = {});

}  // namespace kiln
