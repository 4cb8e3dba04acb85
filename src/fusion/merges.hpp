#pragma once

#include <functional>
#include <optional>

#include "graph/group.hpp"

// The ways in which two groups can become one. Each gives nothing where the second is of another form, or would need an
// element that another thread computes. The result still stores all that either did.
namespace kiln {

// Adds the reductions, stores and stages of `second` to `first`, with `axes` for its own if there are any. They take
// what `first` computes in place of loading it, and their Results follow `first`'s.
std::optional<Group> appended(const Graph& graph, Group first, const Group& second, const Index& axes);

// What is no longer stored is not rounded either.
void drop_stores(const Graph& graph, Group& group, const std::function<bool(const Store&)>& is_unread);

// Two products of one left operand, such as a gate and what it gates.
std::optional<Group> with_sibling_product(const Graph& graph, const Group& first, const Group& second);

// Two maps of one size that read from one tensor.
std::optional<Group> with_sibling_map(const Graph& graph, const Group& first, const Group& second);

// Two sets of reductions over rows of one size that read from one tensor, such as the norms of queries and keys, or
// of which the second reads the first's own elements. Forming groups joins only neighbours of one shape.
std::optional<Group> with_sibling_rows(const Graph& graph, const Group& first, const Group& second);

// A product, and reductions over its rows with what they are applied to, such as a norm.
std::optional<Group> with_row_statistics(const Graph& graph, const Group& product, const Group& rows);

// A product or a stencil, and reductions over the pixels of each of its channels, such as an instance norm's.
std::optional<Group> with_column_statistics(const Graph& graph, const Group& product, const Group& rows);

// Reductions over rows that compute the elements of a map themselves, and store them on the way.
std::optional<Group> with_computed_elements(const Graph& graph, const Group& source, const Group& rows);

// A product that computes its left operand itself, which `source` then need not store for it. It may be a product of
// one row that runs as a reduction.
std::optional<Group> with_computed_left(const Graph& graph, const Group& source, const Group& product);

}  // namespace kiln
