#pragma once

#include <optional>

#include "graph/group.hpp"

// Makes Chain groups. The result still stores all that its parts did.
namespace kiln {

// A product with weights, or a Rows group. The latter is a chain only once a product follows.
// Its first stage may leave out the zeros that pad a packed operand.
enum class Padding : uint8_t { Kept, Dropped };
std::optional<Group> as_chain(const Graph& graph, const Group& group, Padding padding = Padding::Kept);
// Likewise, or a Pointwise group in the rows of the product before it.
std::optional<Group> as_chain_after(const Graph& graph, const Group& group, const Group& previous, Padding padding);

// Whether anything beyond a longer chain needs what a group stores.
enum class Stores : uint8_t { Read, Unread };

// `first`, and then the chain `second`, whose first stage joins the last one of `first`. Nothing if it would need an
// element that another thread computes. `first` may also be a Pointwise group or a small stencil.
std::optional<Group> chained(const Graph& graph, const Group& first, Group second, Stores stores);

// A chain pads its first operand by itself, and needs no guard on each load for that. Other groups stay as they are.
void drop_padding(Group& chain);

}  // namespace kiln
