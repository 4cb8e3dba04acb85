#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "graph/graph.hpp"
#include "model/model.hpp"
#include "ops/operator.hpp"
#include "ops/scope.hpp"

namespace kiln {

class Lowering;

// A tensor of the graph that is being built. Unlike a reference into the graph, it stays valid as the graph grows.
struct Operand {
  Lowering* lowering = nullptr;
  ValueId id = -1;
  DType type = DType::Undefined;
  Shape shape;

  explicit operator bool() const { return id >= 0; }
  int rank() const { return static_cast<int>(shape.size()); }
  Dim count() const { return product(shape); }

  // The element at a position: a Load, or the element itself where the host knows it.
  Expr operator()(const Index& position) const;
  // Always a Load, as the operands of a MatMul must be.
  Expr load(const Index& position) const;
  // The element at a position that depends on data.
  Expr lookup(std::vector<Expr> position) const;
  // The element at a position of a shape to which this one broadcasts.
  Expr broadcast(const Index& position) const;
  // The position in this tensor that `broadcast` reads.
  Index broadcast_position(const Index& position) const;
  // The element of a tensor that has just one, whatever its rank.
  Expr only() const { return (*this)(Index(shape.size(), 0)); }
};

// What the lowering of one node works with.
class Context {
 public:
  Context(Lowering& lowering, Scope& scope, const ModelNode& node);

  const ModelNode& node() const { return node_; }
  int opset() const { return node_.opset; }
  Lowering& lowering() const { return lowering_; }
  Scope& scope() const { return scope_; }
  Graph& graph() const;

  // ---- Inputs and outputs
  int input_count() const { return static_cast<int>(node_.inputs.size()); }
  int output_count() const { return static_cast<int>(node_.outputs.size()); }
  bool has_input(int number) const { return number < input_count() && !node_.inputs[number].empty(); }
  bool wants_output(int number) const { return number < output_count() && !node_.outputs[number].empty(); }
  Operand input(int number) const;
  Operand input(int number, int rank) const;  // any other rank is an error
  Operand optional_input(int number) const { return has_input(number) ? input(number) : Operand{}; }
  std::vector<Operand> inputs() const;
  void set_output(int number, const Operand& value);  // does nothing if the output is not wanted
  void set_output(const Operand& value) { set_output(0, value); }

  // For what may be a sequence or an optional.
  Binding binding(int number) const;
  void set_binding(int number, Binding binding);
  Operand operand(const Binding& tensor) const;

  // ---- Attributes. One without a fallback is required.
  bool has(std::string_view name) const { return node_.attributes.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback ? 1 : 0) != 0; }
  float real(std::string_view name, float fallback) const;
  std::string text(std::string_view name, std::string_view fallback = {}) const;
  std::vector<int64_t> integers(std::string_view name, std::vector<int64_t> fallback = {}) const;
  std::vector<float> reals(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  const Tensor& tensor(std::string_view name) const;
  const Model& body(std::string_view name) const;
  DType type(std::string_view name, DType fallback) const;

  // Counts a negative axis from the end, and rejects one that is out of range.
  int axis(int64_t axis, int rank) const;
  // The same for several, which must differ.
  std::vector<int> axes(const std::vector<int64_t>& axes, int rank) const;

  // ---- Building. A body is converted to `type` if it has another.
  Operand map(DType type, Shape shape, const Graph::MapBody& body);
  Operand reduce(ReduceOp op, DType type, Shape shape, Shape extents, const Graph::ReduceBody& body);
  Operand matmul(DType type, Shape shape, Dim depth, DType operand_type, const Graph::MatMulOperand& a,
                 const Graph::MatMulOperand& b);
  std::vector<Operand> add(Primitive primitive, const std::vector<Operand>& operands, std::vector<Graph::Type> results);
  Operand add_constant(Tensor tensor);
  Operand add_vector(DType type, const std::vector<Expr>& elements);
  Operand reshape(const Operand& x, const Shape& shape);  // the caller sees to it that the counts agree
  Operand transpose(const Operand& x, const std::vector<int>& permutation);
  Operand convert(const Operand& x, DType type);

  // ---- Values on the host. What the host cannot work out from sizes and integer inputs is read back from the GPU.
  std::vector<Expr> host_elements(const Operand& x);  // in row-major order, without loads
  Expr host_element(const Operand& x);                // of a tensor that has just one
  Shape host_dims(const Operand& x);
  Dim host_dim(const Operand& x);
  Dim to_dim(const Expr& without_loads, Range range = {});  // `range` must hold for a run that meets the requirements
  // Reads back a size that a kernel has computed, as an I64 tensor of one element.
  Dim read_back(const Operand& size, Range range = kSizeRange);
  // For what the graph's structure depends on: anything that is not constant becomes a guard.
  int64_t fixed(const Dim& dim);
  std::vector<int64_t> fixed_integers(const Operand& x);

  // ---- Bad input. Every message is prefixed with the node.
  template <typename... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> pattern, Args&&... args) const {
    throw_rejection(kiln::vformat(pattern.get(), fmt::make_format_args(args...)));
  }
  // Each "{}" in the message stands for the next of `sizes`.
  void require(const Expr& condition, std::string_view message, Shape sizes = {});
  // Requires two sizes to be equal, and gives the simpler one. `what` is a plural: "the channel counts".
  Dim same(const Dim& a, const Dim& b, std::string_view what);
  // Requires `x` to have a shape, and gives it with exactly those Dims.
  Operand expect(const Operand& x, const Shape& shape, std::string_view name);
  // Requires a computed size to be neither negative nor absurdly large.
  Dim size(const Dim& dim, std::string_view what);
  // The product of two sizes, which must not be absurdly large either. Plain multiplication would wrap around.
  Dim times(const Dim& a, const Dim& b);
  Shape broadcast(const Shape& a, const Shape& b);
  // Requires `x` to broadcast to `shape` without growing it.
  void expect_broadcast(const Operand& x, const Shape& shape, std::string_view name);
  // `value` where the condition holds. Elsewhere it is not evaluated, and the run fails with the message.
  Expr checked(const Expr& condition, const Expr& value, std::string_view message);

 private:
  [[noreturn]] void throw_rejection(const std::string& message) const;
  void require_countable(const Shape& shape);
  template <typename T>
  const T* find(std::string_view name) const;

  Lowering& lowering_;
  Scope& scope_;
  const ModelNode& node_;
};

inline constexpr Range kNotNegative{.min = 0};

// ---- Small helpers for bodies.

inline Expr like(const Expr& x, double value) { return constant(x.type(), value); }
inline Expr truth(bool value) { return integer_constant(DType::Bool, value ? 1 : 0); }
inline Expr minimum(const Expr& a, const Expr& b) { return apply(Op::Min, a, b); }
inline Expr maximum(const Expr& a, const Expr& b) { return apply(Op::Max, a, b); }
inline bool is_constant(const Expr& x) { return x.op() == Op::Constant; }
// An index of any integer type as I64, with a negative one counted from `size`.
Expr wrap_index(const Expr& index, const Dim& size);

// Sizes or positions from `begin` up to `end`, or to the last.
Shape part(const Shape& dims, int begin, int end = kMaxAxes);
Shape replaced(Shape dims, int axis, const Dim& dim);
Shape inserted(Shape dims, int axis, const Dim& dim);
Shape erased(Shape dims, int axis);
std::vector<Expr> as_expressions(const Index& position);

}  // namespace kiln
