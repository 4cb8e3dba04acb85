// Operators that rearrange or repeat all of a tensor's elements.
#include <algorithm>
#include <numeric>

#include "model/limits.hpp"
#include "ops/context.hpp"

namespace kiln {
namespace {

void lower_identity(Context& c) { c.set_binding(0, c.binding(0)); }

// Whether a number comes from a tensor's elements rather than from sizes, so that it may well be -1.
bool is_data(const Dim& dim) {
  for (const Term& term : dim.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->range.min >= 0) continue;
      if (atom->kind == AtomKind::Symbol || std::ranges::any_of(atom->operands, is_data)) return true;
    }
  }
  return false;
}

// Where the place of the -1 is known only at run time, the host works out every size by the full rule.
Shape sizes_from_data(Context& c, const Operand& x, const Shape& asked, bool zero_copies) {
  std::vector<Expr> sizes = as_expressions(asked);
  Expr others = Dim(1);
  Expr inferred_count = Dim(0);
  for (int axis = 0; axis < std::ssize(asked); ++axis) {
    Expr& size = sizes[axis];
    c.require(less_equal(Dim(-1), size) & less_equal(size, Dim(kSizeRange.max)), "a size of {} is asked for",
              {asked[axis]});
    if (zero_copies && axis < x.rank()) size = select(equal(size, Dim(0)), x.shape[axis], size);
    others = others * select(equal(asked[axis], Dim(-1)), Dim(1), size);
    inferred_count = inferred_count + cast(equal(asked[axis], Dim(-1)), DType::I64);
  }
  c.require(less_equal(inferred_count, Dim(1)), "more than one size is -1");
  Shape shape;
  for (size_t axis = 0; axis < asked.size(); ++axis) {
    const Expr size = select(equal(asked[axis], Dim(-1)), Expr(x.count()) / others, sizes[axis]);
    const bool is_plain = provably_le(1, asked[axis]) || (!is_data(asked[axis]) && !asked[axis].is_constant());
    shape.push_back(is_plain ? c.size(asked[axis], "a size") : c.to_dim(maximum(size, Dim(0)), kSizeRange));
  }
  return shape;
}

Shape sizes_from_sizes(Context& c, const Operand& x, Shape shape, bool zero_copies) {
  int inferred = -1;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Dim& size = shape[axis];
    if (size == -1) {
      if (inferred >= 0) c.reject("more than one size is -1");
      inferred = axis;
      size = 1;
    } else if (size == 0 && zero_copies) {
      if (axis >= x.rank()) c.reject("size {} is to be copied from an input of rank {}", axis, x.rank());
      size = x.shape[axis];
    } else {
      size = c.size(size, "a size");
    }
  }
  if (inferred < 0) return shape;
  const Dim others = product(shape);
  if (others == 0) c.reject("a size cannot be inferred beside a size of 0");
  const std::optional<Dim> exact = divide_exactly(x.count(), others);
  shape[inferred] = exact ? *exact : floor_div(x.count(), others);
  return shape;
}

void lower_reshape(Context& c) {
  const Operand x = c.input(0);
  const Shape asked = c.host_dims(c.input(1));
  if (asked.size() > kMaxRank) c.reject("the result has rank {}, and the limit is {}", asked.size(), kMaxRank);
  const bool zero_copies = !c.flag("allowzero");
  const Shape shape = std::ranges::any_of(asked, is_data) ? sizes_from_data(c, x, asked, zero_copies)
                                                          : sizes_from_sizes(c, x, asked, zero_copies);
  if (x.count() != product(shape)) {
    const auto slots = [](const Shape& dims) { return join(dims, ", ", [](const Dim&) { return "{}"; }); };
    c.require(equal(x.count(), product(shape)), format("cannot reshape [{}] to [{}]", slots(x.shape), slots(asked)),
              concatenate(x.shape, asked));
  }
  c.set_output(c.reshape(x, shape));
}

void lower_flatten(Context& c) {
  const Operand x = c.input(0);
  const int64_t given = c.integer("axis", 1);
  const int axis = given == x.rank() ? x.rank() : c.axis(given, x.rank());
  c.set_output(c.reshape(x, {product(part(x.shape, 0, axis)), product(part(x.shape, axis))}));
}

std::vector<int64_t> axes_argument(Context& c) {
  return c.has_input(1) ? c.fixed_integers(c.input(1)) : c.integers("axes");
}

void lower_squeeze(Context& c) {
  const Operand x = c.input(0);
  const std::vector<int64_t> axes = axes_argument(c);
  std::vector<bool> dropped(x.rank());
  for (const int64_t given : axes) {
    const int axis = c.axis(given, x.rank());
    dropped[axis] = true;
    c.require(equal(x.shape[axis], Dim(1)), "axis {} has size {}, not 1", {axis, x.shape[axis]});
  }
  std::vector<int> kept;
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axes.empty() ? c.fixed(c.to_dim(equal(x.shape[axis], Dim(1)))) != 0 : dropped[axis]) continue;
    kept.push_back(axis);
    shape.push_back(x.shape[axis]);
  }
  c.set_output(c.map(x.type, shape, [&](const Index& i) {
    Index source(x.rank(), 0);
    for (size_t axis = 0; axis < kept.size(); ++axis) source[kept[axis]] = i[axis];
    return x(source);
  }));
}

void lower_unsqueeze(Context& c) {
  const Operand x = c.input(0);
  const std::vector<int64_t> given = axes_argument(c);
  std::vector<int> axes = c.axes(given, x.rank() + static_cast<int>(given.size()));
  std::ranges::sort(axes);
  Shape shape = x.shape;
  for (const int axis : axes) shape = inserted(shape, axis, 1);
  c.set_output(c.reshape(x, shape));
}

void lower_transpose(Context& c) {
  const Operand x = c.input(0);
  std::vector<int64_t> reversed(x.rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const std::vector<int64_t> permutation = c.integers("perm", reversed);
  if (std::ssize(permutation) != x.rank()) c.reject("perm has {} entries for rank {}", permutation.size(), x.rank());
  c.set_output(c.transpose(x, c.axes(permutation, x.rank())));
}

void lower_expand(Context& c) {
  const Operand x = c.input(0);
  Shape asked = c.host_dims(c.input(1));
  for (Dim& size : asked) size = c.size(size, "a size");
  const Shape shape = c.broadcast(x.shape, asked);
  c.set_output(shape == x.shape ? x : c.map(x.type, shape, [&](const Index& i) { return x.broadcast(i); }));
}

void lower_tile(Context& c) {
  const Operand x = c.input(0);
  Shape shape = c.host_dims(c.input(1));
  if (std::ssize(shape) != x.rank()) c.reject("there are {} repeats for rank {}", shape.size(), x.rank());
  for (int axis = 0; axis < x.rank(); ++axis)
    shape[axis] = c.times(c.size(shape[axis], "a repeat count"), x.shape[axis]);
  c.set_output(c.map(x.type, shape, [&](Index i) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (shape[axis] != x.shape[axis] && x.shape[axis] != 0) i[axis] = mod(i[axis], x.shape[axis]);
    }
    return x(i);
  }));
}

int64_t block_size(const Context& c) {
  const int64_t block = c.integer("blocksize");
  if (block < 1 || block > 1 << 20) c.reject("blocksize is {}", block);
  return block;
}

void lower_depth_to_space(Context& c) {
  const Operand x = c.input(0, 4);
  const int64_t block = block_size(c);
  const int64_t area = block * block;
  const Dim channels = floor_div(x.shape[1], area);
  c.require(equal(channels * area, x.shape[1]), "{} channels do not divide into blocks of {}", {x.shape[1], area});
  const bool channel_first = c.text("mode") == "CRD";
  c.set_output(c.map(x.type, {x.shape[0], channels, x.shape[2] * block, x.shape[3] * block}, [&](const Index& i) {
    const Dim cell = mod(i[2], block) * block + mod(i[3], block);
    const Dim channel = channel_first ? i[1] * area + cell : cell * channels + i[1];
    return x({i[0], channel, floor_div(i[2], block), floor_div(i[3], block)});
  }));
}

void lower_space_to_depth(Context& c) {
  const Operand x = c.input(0, 4);
  const int64_t block = block_size(c);
  const int64_t area = block * block;
  const Shape shape = {x.shape[0], x.shape[1] * area, floor_div(x.shape[2], block), floor_div(x.shape[3], block)};
  c.require(equal(shape[2] * block, x.shape[2]) & equal(shape[3] * block, x.shape[3]),
            "an image of {} by {} does not divide into blocks of {}", {x.shape[2], x.shape[3], block});
  const bool channel_first = c.text("mode") == "CRD";
  c.set_output(c.map(x.type, shape, [&](const Index& i) {
    const Dim cell = channel_first ? mod(i[1], area) : floor_div(i[1], x.shape[1]);
    const Dim channel = channel_first ? floor_div(i[1], area) : mod(i[1], x.shape[1]);
    return x({i[0], channel, i[2] * block + floor_div(cell, block), i[3] * block + mod(cell, block)});
  }));
}

constexpr Operator kOperators[] = {
    {"DepthToSpace", 1, Types::Any, 1, 1, "blocksize mode=DCR|CRD", lower_depth_to_space},
    {"Expand", 8, Types::Any, 2, 1, "", lower_expand},
    {"Flatten", 1, Types::Any, 1, 1, "axis", lower_flatten},
    {"Identity", 1, Types::Any, 1, 1, "", lower_identity},
    {"Reshape", 5, Types::Any, 2, 1, "allowzero", lower_reshape},
    {"SpaceToDepth", 1, Types::Any, 1, 1, "blocksize mode=DCR|CRD", lower_space_to_depth},
    {"Squeeze", 1, Types::Any, 2, 1, "axes", lower_squeeze},
    {"Tile", 6, Types::Any, 2, 1, "", lower_tile},
    {"Transpose", 1, Types::Any, 1, 1, "perm", lower_transpose},
    {"Unsqueeze", 1, Types::Any, 2, 1, "axes", lower_unsqueeze},
};

}  // namespace

Operators reshaping_operators() { return kOperators; }

}  // namespace kiln
