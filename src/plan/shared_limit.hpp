#pragma once

#include "plan/compile.hpp"

namespace kiln {

// Every model can be compiled with this much shared memory a block.
inline constexpr int kSharedBytesForAnyModel = 32 * 1024;

// Throws Unsupported, naming the smallest limit that works, if the target's leaves some step with no kernel.
void require_shared_limit_fits(const Graph& lowered, const Target& target, const CompileOptions& options);

}  // namespace kiln
