#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/dtype.hpp"

namespace kiln {

// A dense row-major tensor in host memory. Copies share the bytes, which may be unaligned.
struct Tensor {
  DType type = DType::Undefined;
  std::vector<int64_t> shape;
  std::shared_ptr<const std::byte> data;  // has no owner (use_count() == 0) when it only borrows the bytes

  static Tensor copy_of(DType type, std::vector<int64_t> shape, const void* bytes);
  static Tensor view_of(DType type, std::vector<int64_t> shape, const void* bytes);

  int64_t element_count() const;
  int64_t byte_count() const { return bytes_for(type, element_count()); }
};

}  // namespace kiln
