#pragma once

#include <cstddef>

#include "graph/expr.hpp"

// What each operation means, on the host. Constant folding and the interpreter share it.
namespace kiln {

Scalar compute(Op op, const Scalar& x);
Scalar compute(Op op, const Scalar& a, const Scalar& b);
Scalar convert(const Scalar& x, DType type);
Scalar reinterpret(const Scalar& x, DType type);

// Element `number` of those that start at `bytes`, which need no alignment.
Scalar read_scalar(DType storage_type, const std::byte* bytes, int64_t number = 0);
void write_scalar(const Scalar& x, DType storage_type, std::byte* bytes, int64_t number = 0);

}  // namespace kiln
