#pragma once

#include <vector>

#include "graph/group.hpp"
#include "kernels/config.hpp"

// A stencil is a Rows group whose rows are windows that overlap, as in a depthwise convolution or a pool of any rank.
// A thread that takes several neighbouring rows loads and converts what they share once. A block that takes a patch of
// several lines finds in L1 what those share.
namespace kiln {

// The same work, with each row standing for a strip of rows.
Group in_strips(const Group& group, const Strip& strip);

// Those whose strips have a good part of their loads in common. Threads take up to `widest` channels.
std::vector<RowConfig> stencil_configs(const Group& group, int widest);

}  // namespace kiln
