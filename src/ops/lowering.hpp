#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "model/limits.hpp"
#include "ops/context.hpp"
#include "ops/lower.hpp"
#include "ops/resolver.hpp"
#include "ops/scope.hpp"

namespace kiln {

// The state of lowering one model.
class Lowering {
 public:
  explicit Lowering(const Assumptions& assumptions) : assumptions_(assumptions) {}
  Lowering(const Lowering&) = delete;
  Lowering& operator=(const Lowering&) = delete;
  ~Lowering() = default;

  Graph run(const Model& model) &&;

  // Lowers the nodes of a body in place, and gives its outputs.
  std::vector<Binding> inline_body(const Model& body, const Scope& outer, const std::vector<Binding>& inputs);
  Binding look_up(const Scope& scope, const std::string& name);
  Operand operand(ValueId id) { return {this, id, graph_[id].type, graph_[id].shape}; }

  // If the host can work out the elements of a small result that was just added, frees it of what it reads.
  void fold(ValueId value);
  // The value of a Dim on which the graph's structure depends. Unwinds to `run` if no answer is given yet.
  int64_t answer(const Dim& question);
  // A number that differs from call to call, to tell streams of random numbers apart.
  uint64_t next_stream() { return streams_++; }
  Dim run_number();
  Dim entropy();
  // Counts work that the size of the model does not bound, and throws once there is too much.
  void spend(int64_t steps);
  // Whether no count with these varying sizes and at least this constant factor has been noted before.
  bool is_largest_count(const Shape& shape);

  Graph& graph() { return graph_; }
  HostSymbols& symbols() { return symbols_; }
  Resolver& resolver() { return resolver_; }

 private:
  ValueId add_input(const ModelValue& input);
  std::vector<Binding> lower_nodes(Scope& scope);
  void lower_node(Scope& scope, const ModelNode& node);

  const Assumptions& assumptions_;
  Graph graph_;
  HostSymbols symbols_{graph_};
  Resolver resolver_{graph_, symbols_};
  std::unordered_map<const Tensor*, ValueId> initializers_;
  std::unordered_map<Fingerprint, int64_t, Fingerprint::Hasher> answers_;
  std::optional<Dim> run_number_;
  std::optional<Dim> entropy_;
  std::unordered_map<Fingerprint, double, Fingerprint::Hasher> largest_factors_;
  uint64_t streams_ = 0;
  int64_t most_steps_ = 0;
  int64_t steps_ = 0;
};

// A dense tensor of constant expressions, or nothing if one is not constant.
std::optional<Tensor> tensor_of(DType type, const Shape& shape, const std::vector<Expr>& elements);
// The element of a list at a position that is in range.
Expr pick(std::span<const Expr> elements, const Dim& number);

}  // namespace kiln
