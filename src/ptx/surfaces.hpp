#pragma once

#include <span>

#include "ptx/builder.hpp"

// Texels of a two-dimensional surface, as one or two U32 words with no conversion. Outside it, a load gives zero and a
// store does nothing.
namespace kiln::ptx {

Values load_texel(const Value& surface, const Value& x, const Value& y, int words);
void store_texel(const Value& surface, const Value& x, const Value& y, std::span<const Value> words);

}  // namespace kiln::ptx
