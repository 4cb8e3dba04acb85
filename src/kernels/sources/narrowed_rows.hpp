#pragma once

#include <vector>

#include "kernels/sources/product.hpp"
#include "target/resources.hpp"

// F32 operands that a kernel of their own scales, row by row, and narrows to F16 before a product.
namespace kiln {

inline constexpr int64_t kLongestNarrowedRow = 1 << 15;

// Launches those kernels, for the right operands and perhaps the left one, and gives the products that read the copies.
std::vector<Product> with_narrowed_rows(StepContext& context, std::vector<Product> products, bool includes_left);

// Adds their work to that of the product's blocks.
void count_narrowed_rows(const StepContext& context, const Product& product, bool includes_left, Resources& resources);

}  // namespace kiln
