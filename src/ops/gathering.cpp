// Operators that read at positions which are data.
#include "ops/context.hpp"
#include "ops/formulas.hpp"
#include "ops/slicing.hpp"

namespace kiln {
namespace {

constexpr std::string_view kBadIndex = "an index is out of range";

void lower_gather(Context& c) {
  const Operand x = c.input(0);
  const Operand indices = c.input(1);
  const int axis = c.axis(c.integer("axis", 0), x.rank());
  const Dim size = x.shape[axis];
  const Shape shape = concatenate(concatenate(part(x.shape, 0, axis), indices.shape), part(x.shape, axis + 1));

  // A single index that the host knows is checked there, which leaves a mere re-indexing.
  Expr known;
  if (indices.count() == 1 && !indices.only().has_loads()) {
    const Dim index = c.to_dim(indices.only());
    const Dim position = c.to_dim(wrap_index(index, size));
    c.require(in_range(position, size), "index {} is out of range for size {}", {index, size});
    known = position;
  }
  c.set_output(c.map(x.type, shape, [&](const Index& i) {
    const int end = axis + indices.rank();
    std::vector<Expr> source = as_expressions(concatenate(inserted(part(i, 0, axis), axis, 0), part(i, end)));
    source[axis] = known ? known : wrap_index(indices(part(i, axis, end)), size);
    return known ? x.lookup(source) : c.checked(in_range(source[axis], size), x.lookup(source), kBadIndex);
  }));
}

void lower_gather_elements(Context& c) {
  const Operand x = c.input(0);
  const Operand indices = c.input(1, x.rank());
  const int axis = c.axis(c.integer("axis", 0), x.rank());
  for (int other = 0; other < x.rank(); ++other) {
    if (other == axis) continue;
    c.require(less_equal(indices.shape[other], x.shape[other]), "on axis {} the indices have size {} and the data {}",
              {other, indices.shape[other], x.shape[other]});
  }
  c.set_output(c.map(x.type, indices.shape, [&](const Index& i) {
    std::vector<Expr> source = as_expressions(i);
    source[axis] = wrap_index(indices(i), x.shape[axis]);
    return c.checked(in_range(source[axis], x.shape[axis]), x.lookup(source), kBadIndex);
  }));
}

void lower_gather_nd(Context& c) {
  const Operand x = c.input(0);
  const Operand indices = c.input(1);
  const int last = c.axis(-1, indices.rank());
  const int64_t given_batch = c.integer("batch_dims", 0);
  const int64_t depth = c.fixed(indices.shape[last]);
  if (given_batch < 0 || given_batch > last || given_batch + depth > x.rank()) {
    c.reject("{} batch axes and {} indices do not fit data of rank {}", given_batch, depth, x.rank());
  }
  const auto batch = static_cast<int>(given_batch);
  const auto indexed_end = static_cast<int>(batch + depth);
  for (int axis = 0; axis < batch; ++axis) c.same(x.shape[axis], indices.shape[axis], "the batch sizes");

  c.set_output(
      c.map(x.type, concatenate(part(indices.shape, 0, last), part(x.shape, indexed_end)), [&](const Index& i) {
        std::vector<Expr> source = as_expressions(part(i, 0, batch));
        Expr valid = truth(true);
        for (int axis = batch; axis < indexed_end; ++axis) {
          source.push_back(wrap_index(indices(inserted(part(i, 0, last), last, axis - batch)), x.shape[axis]));
          valid = valid & in_range(source.back(), x.shape[axis]);
        }
        for (const Dim& rest : part(i, last)) source.emplace_back(rest);
        return c.checked(valid, x.lookup(source), kBadIndex);
      }));
}

void lower_one_hot(Context& c) {
  const Operand indices = c.input(0);
  const Dim depth = c.size(c.host_dim(c.input(1)), "the depth");
  const Operand values = c.expect(c.input(2), {2}, "values");
  const int axis = c.axis(c.integer("axis", -1), indices.rank() + 1);
  c.set_output(c.map(values.type, inserted(indices.shape, axis, depth), [&](const Index& i) {
    return select(equal(wrap_index(indices(erased(i, axis)), depth), i[axis]), values({1}), values({0}));
  }));
}

void lower_reverse_sequence(Context& c) {
  const Operand x = c.input(0);
  const int batch = c.axis(c.integer("batch_axis", 1), x.rank());
  const int time = c.axis(c.integer("time_axis", 0), x.rank());
  const Operand lengths = c.expect(c.input(1), {x.shape[batch]}, "sequence_lens");
  c.set_output(c.map(x.type, x.shape, [&](const Index& i) {
    const Expr length = lengths({i[batch]});
    std::vector<Expr> source = as_expressions(i);
    source[time] = select(less(i[time], length), length - Expr(i[time] + 1), i[time]);
    return c.checked(in_range(length, x.shape[time] + 1), x.lookup(source), "a sequence length is out of range");
  }));
}

// Written as a gather: each element of the cache asks whether the update covers it.
void lower_tensor_scatter(Context& c) {
  const Operand cache = c.input(0);
  const int axis = c.axis(c.integer("axis", -2), cache.rank());
  const Dim capacity = cache.shape[axis];
  const Dim length = c.input(1, cache.rank()).shape[axis];
  const Operand update = c.expect(c.input(1), replaced(cache.shape, axis, length), "the update");
  const Operand starts = c.has_input(2) ? c.expect(c.input(2), {cache.shape[0]}, "write_indices") : Operand{};
  c.require(less_equal(length, capacity), "an update of length {} exceeds the cache's {}", {length, capacity});
  const bool circular = c.text("mode") == "circular";
  c.set_output(c.map(cache.type, cache.shape, [&](const Index& i) {
    const Expr start = starts ? starts({i[0]}) : Expr(Dim(0));
    std::vector<Expr> source = as_expressions(i);
    source[axis] = circular ? floored_remainder(source[axis] - start, capacity) : source[axis] - start;
    const Expr element = branch(in_range(source[axis], length), update.lookup(source), cache(i));
    return circular ? element : c.checked(in_range(start, capacity - length + 1), element, kBadIndex);
  }));
}

constexpr Operator kOperators[] = {
    {"Gather", 1, Types::Any, 2, 1, "axis", lower_gather},
    {"GatherElements", 11, Types::Any, 2, 1, "axis", lower_gather_elements},
    {"GatherND", 11, Types::Any, 2, 1, "batch_dims", lower_gather_nd},
    {"OneHot", 9, Types::Numbers, 3, 1, "axis", lower_one_hot},
    {"ReverseSequence", 10, Types::Any, 2, 1, "batch_axis time_axis", lower_reverse_sequence},
    {"TensorScatter", 24, Types::Any, 3, 1, "axis mode=linear|circular", lower_tensor_scatter},
};

}  // namespace

Operators gathering_operators() { return kOperators; }

}  // namespace kiln
