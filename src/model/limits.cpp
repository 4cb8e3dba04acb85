#include "model/limits.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace kiln {

std::optional<std::string> why_impossible(std::span<const int64_t> shape, bool is_declared) {
  if (shape.size() > kMaxRank) return format("has rank {}, and the limit is {}", shape.size(), kMaxRank);
  double elements = 1;
  for (const int64_t size : shape) {
    if (size < (is_declared ? -1 : 0)) return format("has the impossible shape [{}]", join(shape));
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (elements <= static_cast<double>(kMostElements)) return std::nullopt;
  return format("has the impossible shape [{}], which is too large: the limit is 2^40 elements", join(shape));
}

void check_shape(const std::string& name, std::span<const int64_t> shape, bool is_declared) {
  if (const auto reason = why_impossible(shape, is_declared))
    fail(ErrorKind::InvalidArgument, "the tensor '{}' {}", name, *reason);
}

}  // namespace kiln
