#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shape/dim.hpp"

namespace kiln {

using Shape = std::vector<Dim>;
using Index = std::vector<Dim>;  // a position in a tensor

Dim product(std::span<const Dim> sizes);
Shape row_major_strides(std::span<const Dim> shape);
Dim dot(std::span<const Dim> index, std::span<const Dim> strides);

// The axes first, first + 1, ... with the given extents.
Index axes_of(std::span<const Dim> extents, int first = 0);

// Between a position and its number in row-major order.
Dim flatten(std::span<const Dim> index, std::span<const Dim> shape);
Index unflatten(const Dim& number, std::span<const Dim> shape);

Shape concatenate(std::span<const Dim> a, std::span<const Dim> b);
Shape shape_of(std::span<const int64_t> sizes);
std::string to_string(std::span<const Dim> shape);

}  // namespace kiln
