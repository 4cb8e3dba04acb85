#include "base/hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>

#include "base/format.hpp"

namespace kiln {

Fingerprint Fingerprint::of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

Fingerprint Fingerprint::then(Fingerprint more) const {
  const std::array<uint64_t, 4> words{low, high, more.low, more.high};
  const XXH128_hash_t hash = XXH3_128bits(words.data(), sizeof(words));
  return {hash.low64, hash.high64};
}

std::string Fingerprint::hex() const { return format("{:016x}{:016x}", high, low); }

}  // namespace kiln
