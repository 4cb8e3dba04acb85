#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/sensitivity.hpp"
#include "base/tensor.hpp"
#include "graph/decoder_primitives.hpp"
#include "graph/dense_primitives.hpp"
#include "graph/primitives.hpp"

namespace kiln {

using Primitive =
    std::variant<Map, Reduce, MatMul, ScaledMatMul, Conv, Attention, ReadBack, Scan, Sort, Scatter, Compact, Suppress,
                 QuantizeRows, Recurrence, CustomCall, LinearAttention, CausalConv, RoutedMatMul>;

// The most values that one expression loads. A kernel's parameters have 4 KiB, and hold the address of each.
inline constexpr size_t kMostOperands = 32;

enum class ValueKind : uint8_t {
  Computed,
  Input,
  Constant,  // its elements are in `tensor`
  Weight,    // a constant that is on the GPU alone
};

struct Value {
  DType type = DType::Undefined;
  Shape shape;
  ValueKind kind = ValueKind::Computed;
  int number = -1;  // of the producing node, the input or the weight
  Tensor tensor;
  Shape strides;  // in elements; empty for row-major. Passes set them.
  std::string name;
  ValueId within = -1;      // a value that holds this one, and whose memory it shares
  int64_t start_bytes = 0;  // in that memory
  // Set for the F32 result of a Max or a Min over a whole tensor that is taken in passing. What kernels store to it is
  // combined with what it holds, except for the identity, which starts it anew.
  std::optional<ReduceOp> extreme;

  int rank() const { return static_cast<int>(shape.size()); }
};

struct Node {
  Primitive primitive;
  std::vector<ValueId> inputs;  // beyond those that the primitive's expressions load
  std::vector<ValueId> outputs;
  std::string origin;  // the ONNX node that it came from
};

// Where a symbol gets its value from. It may depend only on earlier symbols.
struct Symbol {
  enum class Kind : uint8_t {
    InputSize,     // size `position` of input `input`
    InputElement,  // element `position` of input `input`, an integer or Bool tensor that is read on the host
    Derived,       // `formula`, an I64 expression without loads
    ReadBack,      // set by a ReadBack node
    RunNumber,     // counts the runs, for random numbers
    Entropy,       // differs from session to session, for random numbers without a seed
  };
  Kind kind;
  int input = 0;
  int64_t position = 0;
  Expr formula;
};

// What must hold of the sizes for a run to make sense.
struct Requirement {
  Expr condition;       // Bool, without loads
  std::string message;  // each "{}" stands for the next of `sizes`
  Shape sizes;
};

// The graph has the right structure only while `question` evaluates to `answer`.
struct Guard {
  Dim question;
  int64_t answer;
};

// A computation in primitives, with its nodes in an order in which they can run.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;                   // any values; one may occur twice
  std::vector<Sensitivity> output_sensitivities;  // for readers outside the graph; may be shorter than `outputs`

  std::vector<Symbol> symbols;
  std::vector<Requirement> requirements;
  std::vector<std::string> faults;  // what a failed Check reports
  std::vector<Guard> guards;
  // Set when the structure hangs on one more answer. Such a graph has no outputs and serves only to find that answer.
  std::optional<Dim> open_question;

  std::string origin;  // given to the nodes that are added

  const Value& operator[](ValueId id) const { return values[id]; }
  const Node* producer(ValueId id) const;
  template <typename P>
  const P* producer_as(ValueId id) const {
    const Node* node = producer(id);
    return node ? std::get_if<P>(&node->primitive) : nullptr;
  }

  Expr load(ValueId id, std::span<const Dim> position) const;
  Expr load(ValueId id, std::vector<Expr> position) const;

  struct Type {
    DType element;
    Shape shape;
  };
  using MapBody = std::function<Expr(const Index& position)>;
  using ReduceBody = std::function<Expr(const Index& position, const Index& reduced)>;
  using MatMulOperand = std::function<Expr(const Index& position, const Dim& k)>;

  // Adding to the graph invalidates references into it. Bodies are of compute_type(type).
  Dim add_symbol(Symbol symbol, Range range = kSizeRange);
  int add_fault(std::string message);
  ValueId add_input(std::string name, DType type, Shape shape);
  ValueId add_constant(Tensor tensor, std::string name = {});
  std::vector<ValueId> add_node(Primitive primitive, std::vector<ValueId> operands, std::vector<Type> results);
  ValueId add_map(DType type, Shape shape, const MapBody& body);
  ValueId add_reduce(ReduceOp op, DType type, Shape shape, Shape extents, const ReduceBody& body);
  ValueId add_matmul(DType type, Shape shape, Dim depth, DType operand_type, const MatMulOperand& a,
                     const MatMulOperand& b);
};

const Attention::Cache* cache_of(const Primitive& primitive);  // null unless it is an Attention that has one
// Whether each input n is a state, whose next value is output n + 1.
bool carries_state(const Primitive& primitive);
// A RoutedMatMul's weight, in fp32. `expert` is I64.
Expr routed_weight(const Graph& graph, const Node& node, const Expr& expert, const Dim& line, const Dim& k);

std::vector<Expr*> expressions_of(Primitive& primitive);
std::vector<Expr> expressions_of(const Primitive& primitive);
std::vector<Dim*> sizes_of(Primitive& primitive);       // those outside its expressions
std::vector<ValueId> values_read_by(const Node& node);  // without repeats
Expr with_values_replaced(const Expr& expr, const std::function<ValueId(ValueId)>& replacement);
void replace_values(Node& node, const std::function<ValueId(ValueId)>& replacement);  // those that it reads
Shape strides_of(const Value& value);
// The extents of all the axes that the expressions of a node may use.
Shape loop_extents(const Graph& graph, const Node& node);

// Throws an internal error that names the first node that breaks a rule.
void verify(const Graph& graph);
std::string to_string(const Graph& graph);

}  // namespace kiln
