#include "shape/shape.hpp"

#include "base/error.hpp"

namespace kiln {

Dim product(std::span<const Dim> sizes) {
  Dim count = 1;
  for (const Dim& size : sizes) count *= size;
  return count;
}

Shape row_major_strides(std::span<const Dim> shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Dim dot(std::span<const Dim> index, std::span<const Dim> strides) {
  KILN_ASSERT(index.size() == strides.size());
  Dim sum;
  for (size_t axis = 0; axis < index.size(); ++axis) sum += index[axis] * strides[axis];
  return sum;
}

Index axes_of(std::span<const Dim> extents, int first) {
  Index axes;
  for (const Dim& extent : extents) axes.push_back(Dim::axis(first++, extent));
  return axes;
}

Dim flatten(std::span<const Dim> index, std::span<const Dim> shape) { return dot(index, row_major_strides(shape)); }

Index unflatten(const Dim& number, std::span<const Dim> shape) {
  Index index(shape.size());
  size_t outermost = 0;
  while (outermost < shape.size() && shape[outermost] == 1) ++outermost;
  if (outermost == shape.size()) return index;

  Dim rest = number;
  for (size_t axis = shape.size() - 1; axis > outermost; --axis) {
    const Dim quotient = floor_div(rest, shape[axis]);
    index[axis] = rest - quotient * shape[axis];
    rest = quotient;
  }
  index[outermost] = rest;
  return index;
}

Shape concatenate(std::span<const Dim> a, std::span<const Dim> b) {
  Shape both(a.begin(), a.end());
  both.insert(both.end(), b.begin(), b.end());
  return both;
}

Shape shape_of(std::span<const int64_t> sizes) { return {sizes.begin(), sizes.end()}; }

std::string to_string(std::span<const Dim> shape) { return format("[{}]", join(shape)); }

}  // namespace kiln
