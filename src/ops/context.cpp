#include "ops/context.hpp"

#include <algorithm>
#include <limits>
#include <tuple>

#include "graph/type_mismatch.hpp"
#include "model/regions.hpp"
#include "ops/lowering.hpp"

namespace kiln {
namespace {

// How many elements of one tensor the host works out on demand. Only the lengths of parts can rightly be many.
int64_t most_host_elements(const ModelNode& node) { return node.op_type.starts_with("Split") ? kLongestSplit : 256; }

Expr converted(const Expr& body, DType type) { return body.type() == compute_type(type) ? body : cast(body, type); }

std::string placeholders(const Shape& shape) {
  return "[" + join(shape, ", ", [](const Dim&) { return "{}"; }) + "]";
}

std::vector<int> axes_other_than_one(const Shape& shape) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != 1) axes.push_back(axis);
  }
  return axes;
}

Shape dims_at(const Shape& dims, std::span<const int> axes) {
  Shape chosen;
  for (const int axis : axes) chosen.push_back(dims[axis]);
  return chosen;
}

// The lengths of the shortest leading runs of two shapes that hold the same number of elements.
std::pair<size_t, size_t> matching_runs(const Shape& a, const Shape& b) {
  Dim a_count = 1;
  for (size_t a_length = 1; a_length < a.size(); ++a_length) {
    a_count *= a[a_length - 1];
    Dim b_count = 1;
    for (size_t b_length = 1; b_length < b.size(); ++b_length) {
      b_count *= b[b_length - 1];
      if (a_count == b_count) return {a_length, b_length};
    }
  }
  return {0, 0};
}

// Converts a position group by group where the sizes match, which needs fewer divisions than doing it all at once.
Index reshaped_position(const Index& position, const Shape& shape, const Shape& source) {
  auto [length, source_length] = matching_runs(shape, source);
  if (length == 0) {
    std::tie(length, source_length) = matching_runs({shape.rbegin(), shape.rend()}, {source.rbegin(), source.rend()});
    if (length == 0) return unflatten(flatten(position, shape), source);
    length = shape.size() - length;
    source_length = source.size() - source_length;
  }
  const auto cut = static_cast<int>(length);
  const auto source_cut = static_cast<int>(source_length);
  return concatenate(reshaped_position(part(position, 0, cut), part(shape, 0, cut), part(source, 0, source_cut)),
                     reshaped_position(part(position, cut), part(shape, cut), part(source, source_cut)));
}

}  // namespace

// ---- Operand

Expr Operand::operator()(const Index& position) const {
  const bool is_single = std::ranges::all_of(shape, [](const Dim& size) { return size == 1; });
  if (is_single || std::ranges::all_of(position, &Dim::is_constant)) {
    const Index at = is_single ? Index(shape.size(), 0) : position;
    if (Expr element = small_count(shape) ? lowering->resolver().known(id, at) : Expr()) return element;
  }
  return load(position);
}

Expr Operand::load(const Index& position) const { return lowering->graph().load(id, std::span(position)); }

Expr Operand::lookup(std::vector<Expr> position) const { return lowering->graph().load(id, std::move(position)); }

Index Operand::broadcast_position(const Index& position) const {
  KILN_ASSERT(position.size() >= shape.size());
  Index own = part(position, static_cast<int>(position.size() - shape.size()));
  for (int axis = 0; axis < rank(); ++axis) own[axis] = broadcast_index(own[axis], shape[axis]);
  return own;
}

Expr Operand::broadcast(const Index& position) const { return (*this)(broadcast_position(position)); }

// ---- Inputs and outputs

Context::Context(Lowering& lowering, Scope& scope, const ModelNode& node)
    : lowering_(lowering), scope_(scope), node_(node) {}

Graph& Context::graph() const { return lowering_.graph(); }

Binding Context::binding(int number) const {
  if (!has_input(number)) reject("input {} is missing", number);
  return lowering_.look_up(scope_, node_.inputs[number]);
}

void Context::set_binding(int number, Binding binding) {
  if (wants_output(number)) scope_.bind(node_.outputs[number], std::move(binding));
}

Operand Context::operand(const Binding& tensor) const {
  if (tensor.kind != Binding::Kind::Tensor) reject("a sequence or an empty optional stands where a tensor must be");
  return lowering_.operand(tensor.tensors[0]);
}

Operand Context::input(int number) const { return operand(binding(number)); }

Operand Context::input(int number, int rank) const {
  Operand x = input(number);
  if (x.rank() != rank) reject("'{}' has rank {}, and must have rank {}", node_.inputs[number], x.rank(), rank);
  return x;
}

std::vector<Operand> Context::inputs() const {
  std::vector<Operand> all = {input(0)};
  for (int number = 1; number < input_count(); ++number) all.push_back(input(number));
  return all;
}

// A count that wrapped around would be given too little memory, or too few steps. Of counts that differ only by a
// constant factor, the largest is checked.
void Context::require_countable(const Shape& shape) {
  if (shape.size() > 2 * size_t{kMaxRank})
    reject("the result has rank {}, and the limit is {}", shape.size(), kMaxRank);
  // Strides are products of some of the sizes, so an empty axis excuses nothing.
  double fixed_count = 1;
  for (const Dim& size : shape) {
    if (size.is_constant() && size.constant() < 0) reject("a size would be {}", size);
    if (size.is_constant() && size != 0) fixed_count *= static_cast<double>(size.constant());
  }
  const auto refuse_unless = [&](const Expr& fits) {
    require(fits, format("a result of shape {} is too large", placeholders(shape)), shape);
  };
  if (fixed_count > static_cast<double>(kMostElements)) refuse_unless(truth(false));
  lowering_.spend(0);
  if (!lowering_.is_largest_count(shape)) return;
  Expr count = constant(DType::F64, 1);
  for (const Dim& size : shape) count = count * cast(size, DType::F64);
  const Expr fits = less_equal(count, like(count, static_cast<double>(kSizeRange.max)));
  if (!fits.is_constant(1)) refuse_unless(fits);
}

void Context::set_output(int number, const Operand& value) {
  if (!wants_output(number)) return;
  if (value.rank() > kMaxRank) reject("the result has rank {}, and the limit is {}", value.rank(), kMaxRank);
  ValueId id = value.id;
  if (std::ranges::any_of(value.shape, is_unwieldy)) {
    Shape tamed = value.shape;
    for (Dim& size : tamed) size = lowering_.symbols().tamed_size(size);
    id = map(value.type, tamed, [&](const Index& i) { return value.load(i); }).id;
  }
  constexpr size_t kLongestName = 500;  // it is for dumps, and each trip of an unrolled loop has a copy
  std::string& name = graph().values[id].name;
  if (name.empty()) name = node_.outputs[number].substr(0, kLongestName);
  set_binding(number, Binding::of(id));
}

// ---- Attributes

template <typename T>
const T* Context::find(std::string_view name) const {
  const auto found = node_.attributes.find(name);
  if (found == node_.attributes.end()) return nullptr;
  const T* value = std::get_if<T>(&found->second);
  if (value == nullptr) reject("attribute {} has the wrong type", name);
  return value;
}

int64_t Context::integer(std::string_view name, std::optional<int64_t> fallback) const {
  if (const auto* value = find<int64_t>(name)) return *value;
  if (!fallback) reject("attribute {} is missing", name);
  return *fallback;
}

float Context::real(std::string_view name, float fallback) const { return has(name) ? *find<float>(name) : fallback; }

std::string Context::text(std::string_view name, std::string_view fallback) const {
  return has(name) ? *find<std::string>(name) : std::string(fallback);
}

std::vector<int64_t> Context::integers(std::string_view name, std::vector<int64_t> fallback) const {
  const auto* values = find<std::vector<int64_t>>(name);
  if (values != nullptr && !values->empty()) return *values;
  return fallback;
}

std::vector<float> Context::reals(std::string_view name) const {
  return has(name) ? *find<std::vector<float>>(name) : std::vector<float>{};
}

std::vector<std::string> Context::texts(std::string_view name) const {
  return has(name) ? *find<std::vector<std::string>>(name) : std::vector<std::string>{};
}

const Tensor& Context::tensor(std::string_view name) const {
  if (!has(name)) reject("attribute {} is missing", name);
  const Tensor& value = *find<Tensor>(name);
  if (!is_known(value.type)) reject("attribute {} has ONNX element type {}", name, static_cast<int>(value.type));
  return value;
}

const Model& Context::body(std::string_view name) const {
  if (!has(name)) reject("attribute {} is missing", name);
  return **find<std::shared_ptr<const Model>>(name);
}

DType Context::type(std::string_view name, DType fallback) const {
  const int64_t number = integer(name, 0);
  const DType type = number == 0 ? fallback : static_cast<DType>(static_cast<uint8_t>(number));
  if (number < 0 || number > 255 || type == DType::Undefined || !is_known(type)) {
    reject("attribute {} is {}, which is not a supported element type", name, number);
  }
  return type;
}

int Context::axis(int64_t axis, int rank) const {
  if (axis < -rank || axis >= rank) reject("axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> Context::axes(const std::vector<int64_t>& axes, int rank) const {
  if (rank > 2 * kMaxRank) reject("the result has rank {}, and the limit is {}", rank, kMaxRank);
  std::vector<int> normalized;
  for (const int64_t given : axes) {
    if (std::ranges::count(normalized, axis(given, rank)) > 0) reject("axis {} is given twice", given);
    normalized.push_back(axis(given, rank));
  }
  return normalized;
}

// ---- Building

Operand Context::map(DType type, Shape shape, const Graph::MapBody& body) {
  require_countable(shape);
  const ValueId id = graph().add_map(type, std::move(shape), [&](const Index& i) { return converted(body(i), type); });
  lowering_.fold(id);
  return lowering_.operand(id);
}

Operand Context::reduce(ReduceOp op, DType type, Shape shape, Shape extents, const Graph::ReduceBody& body) {
  if (extents.empty()) return map(type, std::move(shape), [&](const Index& i) { return body(i, {}); });
  require_countable(shape);
  require_countable(extents);
  const ValueId id = graph().add_reduce(op, type, std::move(shape), std::move(extents),
                                        [&](const Index& i, const Index& r) { return converted(body(i, r), type); });
  lowering_.fold(id);
  return lowering_.operand(id);
}

Operand Context::matmul(DType type, Shape shape, Dim depth, DType operand_type, const Graph::MatMulOperand& a,
                        const Graph::MatMulOperand& b) {
  if (depth == 0) return map(type, std::move(shape), [&](const Index&) { return constant(type, 0); });
  require_countable(shape);
  require_countable({depth});
  const ValueId id = graph().add_matmul(type, std::move(shape), std::move(depth), operand_type, a, b);
  for (const Expr* factor : expressions_of(graph().nodes.back().primitive)) {
    if (factor->type() != compute_type(operand_type))
      throw TypeMismatch(format("{} is multiplied with {}", operand_type, factor->type()));
  }
  return lowering_.operand(id);
}

std::vector<Operand> Context::add(Primitive primitive, const std::vector<Operand>& operands,
                                  std::vector<Graph::Type> results) {
  for (const Graph::Type& result : results) require_countable(result.shape);
  std::vector<ValueId> ids;
  for (const Operand& operand : operands) ids.push_back(operand.id);
  if (std::holds_alternative<Conv>(primitive)) {
    if (compute_type(operands[0].type) != compute_type(operands[1].type))
      throw TypeMismatch(format("{} is multiplied with {}", operands[0].type, operands[1].type));
    ids[1] = convert(operands[1], operands[0].type).id;
  }
  std::vector<Operand> outputs;
  for (const ValueId id : graph().add_node(std::move(primitive), std::move(ids), std::move(results))) {
    outputs.push_back(lowering_.operand(id));
  }
  return outputs;
}

Operand Context::add_constant(Tensor tensor) { return lowering_.operand(graph().add_constant(std::move(tensor))); }

Operand Context::add_vector(DType type, const std::vector<Expr>& elements) {
  const Shape shape = {std::ssize(elements)};
  if (std::optional<Tensor> tensor = tensor_of(type, shape, elements)) return add_constant(std::move(*tensor));
  return map(type, shape, [&](const Index& i) { return pick(elements, i[0]); });
}

Operand Context::reshape(const Operand& x, const Shape& shape) {
  if (shape == x.shape) return x;
  const std::vector<int> axes = axes_other_than_one(shape);
  const std::vector<int> source_axes = axes_other_than_one(x.shape);
  return map(x.type, shape, [&](const Index& i) {
    if (x.count() == 0 || product(shape) == 0) return constant(x.type, 0);
    const Index moved = reshaped_position(dims_at(i, axes), dims_at(shape, axes), dims_at(x.shape, source_axes));
    Index source(x.rank(), 0);
    for (size_t number = 0; number < source_axes.size(); ++number) source[source_axes[number]] = moved[number];
    return x(source);
  });
}

Operand Context::transpose(const Operand& x, const std::vector<int>& permutation) {
  if (std::ranges::is_sorted(permutation)) return x;
  return map(x.type, dims_at(x.shape, permutation), [&](const Index& i) {
    Index source(x.rank());
    for (int axis = 0; axis < x.rank(); ++axis) source[permutation[axis]] = i[axis];
    return x(source);
  });
}

Operand Context::convert(const Operand& x, DType type) {
  return x.type == type ? x : map(type, x.shape, [&](const Index& i) { return x(i); });
}

// ---- Values on the host

std::vector<Expr> Context::host_elements(const Operand& x) {
  Shape shape;
  for (const Dim& size : x.shape) shape.emplace_back(fixed(size));
  require_countable(shape);
  const int64_t count = product(shape).constant();
  if (count > most_host_elements(node_)) reject("a tensor of {} elements is far too long for sizes or axes", count);
  lowering_.spend(count);
  std::vector<Expr> elements;
  for (int64_t number = 0; number < count; ++number) {
    elements.push_back(lowering_.resolver().demand(x.id, unflatten(number, shape)));
  }
  return elements;
}

Expr Context::host_element(const Operand& x) {
  require(equal(x.count(), Dim(1)), "an input that must be a single value has {} elements", {x.count()});
  return lowering_.resolver().demand(x.id, Index(x.rank(), 0));
}

Shape Context::host_dims(const Operand& x) {
  Shape dims;
  for (const Expr& element : host_elements(x)) dims.push_back(to_dim(element));
  return dims;
}

Dim Context::host_dim(const Operand& x) { return to_dim(host_element(x)); }

Dim Context::to_dim(const Expr& without_loads, Range range) { return lowering_.symbols().to_dim(without_loads, range); }

Dim Context::read_back(const Operand& size, Range range) {
  add(ReadBack{static_cast<int>(graph().symbols.size())}, {size}, {});
  return graph().add_symbol({.kind = Symbol::Kind::ReadBack}, range);
}

int64_t Context::fixed(const Dim& dim) { return lowering_.answer(dim); }

std::vector<int64_t> Context::fixed_integers(const Operand& x) {
  std::vector<int64_t> values;
  for (const Dim& dim : host_dims(x)) values.push_back(fixed(dim));
  return values;
}

// ---- Bad input

void Context::throw_rejection(const std::string& message) const {
  fail(ErrorKind::InvalidArgument, "{}: {}", graph().origin, message);
}

void Context::require(const Expr& condition, std::string_view message, Shape sizes) {
  if (condition.is_constant(1)) return;
  std::string text(message);
  if (is_constant(condition)) {
    for (const Dim& size : sizes) text.replace(text.find("{}"), 2, size.is_constant() ? size.to_string() : "?");
    throw_rejection(text);
  }
  // Braces in a node's name must not read as places for sizes.
  std::string origin = graph().origin;
  std::ranges::replace(origin, '{', '(');
  std::ranges::replace(origin, '}', ')');
  lowering_.symbols().require({condition, origin + ": " + text, std::move(sizes)});
}

Dim Context::same(const Dim& a, const Dim& b, std::string_view what) {
  if (a != b) require(equal(a, b), std::string(what) + " differ: {} and {}", {a, b});
  return b.is_constant() ? b : a;
}

Operand Context::expect(const Operand& x, const Shape& shape, std::string_view name) {
  if (x.shape == shape) return x;
  Expr holds = truth(x.shape.size() == shape.size());
  for (size_t axis = 0; axis < std::min(shape.size(), x.shape.size()); ++axis) {
    holds = holds & equal(x.shape[axis], shape[axis]);
  }
  require(holds, format("{} has shape {}, and must have {}", name, placeholders(x.shape), placeholders(shape)),
          concatenate(x.shape, shape));
  return map(x.type, shape, [&](const Index& i) { return x(i); });
}

Dim Context::size(const Dim& dim, std::string_view what) {
  if (provably_le(0, dim) && dim.range().max < std::numeric_limits<int64_t>::max()) return dim;
  require(in_range(dim, kSizeRange.max + 1), std::string(what) + " would be {}", {dim});
  return max(dim, 0);
}

Dim Context::times(const Dim& a, const Dim& b) {
  constexpr double kSafe = 0x1p62;
  if (static_cast<double>(a.range().max) * static_cast<double>(b.range().max) > kSafe) require_countable({a, b});
  return a * b;
}

Shape Context::broadcast(const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Dim& x = a[a.size() - back];
    const Dim& y = b[b.size() - back];
    if (x != y && x != 1 && y != 1) {
      require(equal(x, y) | equal(x, Dim(1)) | equal(y, Dim(1)),
              format("shapes {} and {} do not broadcast", placeholders(a), placeholders(b)), concatenate(a, b));
    }
    shape[shape.size() - back] = kiln::broadcast(x, y);
  }
  return shape;
}

void Context::expect_broadcast(const Operand& x, const Shape& shape, std::string_view name) {
  Expr holds = truth(x.shape.size() <= shape.size());
  for (size_t back = 1; back <= std::min(shape.size(), x.shape.size()); ++back) {
    const Dim& own = x.shape[x.shape.size() - back];
    holds = holds & (equal(own, shape[shape.size() - back]) | equal(own, Dim(1)));
  }
  if (holds.is_constant(1)) return;
  require(holds, format("{} of shape {} does not broadcast to {}", name, placeholders(x.shape), placeholders(shape)),
          concatenate(x.shape, shape));
}

Expr Context::checked(const Expr& condition, const Expr& value, std::string_view message) {
  if (condition.is_constant(1)) return value;
  const int fault = graph().add_fault(format("{}: {}", graph().origin, message));
  return branch(check(condition, fault), value, like(value, 0));
}

// ---- Helpers

Expr wrap_index(const Expr& index, const Dim& size) {
  const Expr wide = cast(index, DType::I64);
  return select(less(wide, Dim(0)), wide + Expr(size), wide);
}

Shape part(const Shape& dims, int begin, int end) {
  const auto count = static_cast<int>(dims.size());
  KILN_ASSERT(0 <= begin && begin <= std::min(end, count));
  return {dims.begin() + begin, dims.begin() + std::min(end, count)};
}

Shape replaced(Shape dims, int axis, const Dim& dim) {
  dims.at(axis) = dim;
  return dims;
}

Shape inserted(Shape dims, int axis, const Dim& dim) {
  KILN_ASSERT(0 <= axis && axis <= std::ssize(dims));
  dims.insert(dims.begin() + axis, dim);
  return dims;
}

Shape erased(Shape dims, int axis) {
  KILN_ASSERT(0 <= axis && axis < std::ssize(dims));
  dims.erase(dims.begin() + axis);
  return dims;
}

std::vector<Expr> as_expressions(const Index& position) { return {position.begin(), position.end()}; }

}  // namespace kiln
