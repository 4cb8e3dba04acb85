#pragma once

#include <string_view>

#include "api/options.hpp"
#include "model/model.hpp"

namespace kiln {

inline constexpr std::string_view kRotaryOffsetKey = "multi_rotary_cache_concat_offset";  // also with "nv_" in front

// The row at which the long rotary table follows the short one, under either of its keys; 0 for a single table.
int rotary_offset_of(const Options& options);

// Hands that row to each GroupQueryAttention that names none itself.
Model with_rotary_offset(Model model, int offset);

}  // namespace kiln
