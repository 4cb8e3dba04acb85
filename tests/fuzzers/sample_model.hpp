#pragma once

#include <cstdint>
#include <vector>

#include "model/model.hpp"

namespace kiln::fuzz {

// Has a product to tune, sizes that may or may not be equal, one that an input's element gives, and one from the GPU.
Model sample_model();
std::vector<Tensor> sample_inputs(int64_t rows, int64_t bias_rows, int64_t start);

}  // namespace kiln::fuzz
