#include "base/tensor.hpp"

#include <cstring>
#include <utility>

namespace kiln {

Tensor Tensor::copy_of(DType type, std::vector<int64_t> shape, const void* bytes) {
  Tensor tensor{type, std::move(shape), nullptr};
  const auto size = static_cast<size_t>(tensor.byte_count());
  const std::shared_ptr<std::byte[]> storage(new std::byte[size + 1]);
  if (size > 0) std::memcpy(storage.get(), bytes, size);
  tensor.data = {storage, storage.get()};
  return tensor;
}

Tensor Tensor::view_of(DType type, std::vector<int64_t> shape, const void* bytes) {
  return {type, std::move(shape), {std::shared_ptr<void>(), static_cast<const std::byte*>(bytes)}};
}

int64_t Tensor::element_count() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

}  // namespace kiln
