#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace kiln {

// A 128-bit content hash, wide enough to stand for the content's identity.
struct Fingerprint {
  uint64_t low = 0;
  uint64_t high = 0;

  static Fingerprint of(std::string_view bytes);

  // The fingerprint of this content followed by more. Order matters.
  Fingerprint then(Fingerprint more) const;
  Fingerprint then(uint64_t more) const { return then(Fingerprint{more, 0}); }

  std::string hex() const;
  auto operator<=>(const Fingerprint&) const = default;

  struct Hasher {
    size_t operator()(const Fingerprint& fingerprint) const { return fingerprint.low; }
  };
};

}  // namespace kiln
