#pragma once

#include "model/model.hpp"

namespace kiln {

// The model with copies of whatever bytes its tensors only borrow.
Model owning_copy(Model model);

}  // namespace kiln
