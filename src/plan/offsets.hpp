#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kiln {

// Every buffer starts at a multiple of this, which suits tensor maps and whole cache lines.
inline constexpr int64_t kOffsetAlignment = 256;

// The first and the last launch during which a buffer must keep its content.
struct Lifetime {
  int first = 0;
  int last = 0;
};

struct Placement {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

// Places buffers in one block of memory, such that two overlap only if their lifetimes do not.
Placement assign_offsets(std::span<const int64_t> sizes, std::span<const Lifetime> lifetimes);

}  // namespace kiln
