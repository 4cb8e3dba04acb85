#pragma once

#include <span>

#include "eval/elements.hpp"
#include "graph/dense_primitives.hpp"

// The dense primitives in their plainest form. The outputs arrive with their shapes, filled with zeros.
namespace kiln::eval {

using Inputs = std::span<const Tensor>;
using Outputs = std::span<const Output>;

void run_dense(const Scan& scan, Inputs in, Outputs out);
void run_dense(const Sort& sort, Inputs in, Outputs out);
void run_dense(const Scatter& scatter, Inputs in, Outputs out);
void run_dense(const Compact& compact, Inputs in, Outputs out);
void run_dense(const Suppress& suppress, Inputs in, Outputs out);
void run_dense(const QuantizeRows& quantize, Inputs in, Outputs out);
void run_dense(const Recurrence& recurrence, Inputs in, Outputs out);

}  // namespace kiln::eval
