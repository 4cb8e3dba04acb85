#include "ptx/surfaces.hpp"

#include "base/format.hpp"

namespace kiln::ptx {
namespace {

// The first coordinate counts bytes.
std::string texel_address(const Value& surface, const Value& x, const Value& y, size_t words) {
  return format("[{}, {{{}, {}}}]", surface, to_register(x * static_cast<int>(4 * words)), to_register(y));
}

std::string_view texel_type(size_t words) { return words == 1 ? "b32" : "v2.b32"; }

}  // namespace

Values load_texel(const Value& surface, const Value& x, const Value& y, int words) {
  Values texel;
  for (int word = 0; word < words; ++word) texel.push_back(new_register(Type::U32));
  emit(format("suld.b.2d.{}.zero {}, {}", texel_type(texel.size()), braces(texel),
              texel_address(surface, x, y, texel.size())));
  return texel;
}

void store_texel(const Value& surface, const Value& x, const Value& y, std::span<const Value> words) {
  emit(format("sust.b.2d.{}.zero {}, {}", texel_type(words.size()), texel_address(surface, x, y, words.size()),
              braces(words)));
}

}  // namespace kiln::ptx
