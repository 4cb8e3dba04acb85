// Sequences and optionals dissolve into their tensors. A length or a position that is not constant becomes a guard.
#include "model/regions.hpp"
#include "ops/lowering.hpp"
#include "ops/slicing.hpp"

namespace kiln {
namespace {

std::vector<ValueId> sequence_in(const Context& c, int input) {
  Binding binding = c.binding(input);
  if (binding.kind != Binding::Kind::Sequence) c.reject("input {} is not a sequence", input);
  return std::move(binding.tensors);
}

void set_sequence(Context& c, std::vector<ValueId> tensors, int output = 0) {
  c.set_binding(output, {Binding::Kind::Sequence, std::move(tensors)});
}

void set_sequence(Context& c, const std::vector<Operand>& operands) {
  std::vector<ValueId> tensors;
  for (const Operand& x : operands) tensors.push_back(x.id);
  set_sequence(c, std::move(tensors));
}

// The position in an optional input, which may be at most `last`, as it is by default.
int64_t position_in(Context& c, int input, int64_t length, int64_t last) {
  const int64_t position = c.has_input(input) ? c.fixed(c.host_dim(c.input(input))) : last;
  if (position < -length || position > last) c.reject("position {} is out of range for {} tensors", position, length);
  return position < 0 ? position + length : position;
}

void lower_empty(Context& c) { set_sequence(c, std::vector<ValueId>{}); }

void lower_construct(Context& c) { set_sequence(c, c.inputs()); }

void lower_insert(Context& c) {
  std::vector<ValueId> tensors = sequence_in(c, 0);
  tensors.insert(tensors.begin() + position_in(c, 2, std::ssize(tensors), std::ssize(tensors)), c.input(1).id);
  set_sequence(c, std::move(tensors));
}

void lower_erase(Context& c) {
  std::vector<ValueId> tensors = sequence_in(c, 0);
  tensors.erase(tensors.begin() + position_in(c, 1, std::ssize(tensors), std::ssize(tensors) - 1));
  set_sequence(c, std::move(tensors));
}

void lower_at(Context& c) {
  const std::vector<ValueId> tensors = sequence_in(c, 0);
  c.set_binding(0, Binding::of(tensors[position_in(c, 1, std::ssize(tensors), std::ssize(tensors) - 1)]));
}

void lower_length(Context& c) {
  const Dim length = std::ssize(sequence_in(c, 0));
  c.set_output(c.map(DType::I64, {}, [&](const Index&) { return Expr(length); }));
}

void lower_split(Context& c) {
  const Operand x = c.input(0);
  const int axis = c.axis(c.integer("axis", 0), x.rank());
  if (c.has_input(1) && c.input(1).rank() > 0) return set_sequence(c, split(c, x, axis, c.host_dims(c.input(1))));

  const Dim length = c.has_input(1) ? c.host_dim(c.input(1)) : 1;
  c.require(less(Dim(0), length), "the length of the parts is {}", {length});
  const int64_t count = c.fixed(ceil_div(x.shape[axis], max(length, 1)));
  if (count > kLongestSplit) c.reject("there would be {} parts, and the limit is {}", count, kLongestSplit);
  std::vector<Operand> parts;
  for (int64_t number = 0; number < count; ++number) {
    const Dim own = number + 1 < count || length == 1 ? length : x.shape[axis] - length * number;
    const bool keeps_axis = c.has_input(1) || c.flag("keepdims", true);
    parts.push_back(keeps_axis ? narrow(c, x, axis, length * number, max(own, 0)) : take(c, x, axis, number));
  }
  set_sequence(c, parts);
}

void lower_concat(Context& c) {
  std::vector<Operand> parts;
  for (const ValueId id : sequence_in(c, 0)) parts.push_back(c.lowering().operand(id));
  if (parts.empty()) c.reject("the sequence is empty");
  const bool stacks = c.flag("new_axis");
  const int axis = c.axis(c.integer("axis"), parts[0].rank() + (stacks ? 1 : 0));
  c.set_output(stacks ? stack(c, parts, axis) : concat(c, parts, axis));
}

void lower_map(Context& c) {
  const size_t length = sequence_in(c, 0).size();
  std::vector<std::vector<ValueId>> results(c.output_count());
  for (size_t position = 0; position < length; ++position) {
    std::vector<Binding> inputs;
    for (int number = 0; number < c.input_count(); ++number) {
      const Binding input = c.binding(number);
      const bool is_sequence = input.kind == Binding::Kind::Sequence;
      if (is_sequence && input.tensors.size() != length) c.reject("the sequences differ in length");
      inputs.push_back(is_sequence ? Binding::of(input.tensors[position]) : input);
    }
    const std::vector<Binding> outputs = c.lowering().inline_body(c.body("body"), c.scope(), inputs);
    if (outputs.size() != results.size())
      c.reject("the body has {} outputs instead of {}", outputs.size(), results.size());
    for (size_t number = 0; number < results.size(); ++number) results[number].push_back(c.operand(outputs[number]).id);
  }
  for (int number = 0; number < c.output_count(); ++number) set_sequence(c, results[number], number);
}

bool is_filled(const Context& c) { return c.has_input(0) && c.binding(0).kind != Binding::Kind::EmptyOptional; }

void lower_optional(Context& c) {
  c.set_binding(0, c.has_input(0) ? c.binding(0) : Binding{Binding::Kind::EmptyOptional});
}

void lower_has_element(Context& c) {
  c.set_output(c.map(DType::Bool, {}, [&](const Index&) { return truth(is_filled(c)); }));
}

void lower_get_element(Context& c) {
  if (!is_filled(c)) c.reject("the optional is empty");
  c.set_binding(0, c.binding(0));
}

constexpr Operator kOperators[] = {
    {"ConcatFromSequence", 11, Types::Any, 1, 1, "axis new_axis", lower_concat},
    {"Optional", 15, Types::Any, 1, 1, "", lower_optional},
    {"OptionalGetElement", 15, Types::Any, 1, 1, "", lower_get_element},
    {"OptionalHasElement", 15, Types::Any, 1, 1, "", lower_has_element},
    {"SequenceAt", 11, Types::Any, 2, 1, "", lower_at},
    {"SequenceConstruct", 11, Types::Any, kVariadic, 1, "", lower_construct},
    {"SequenceEmpty", 11, Types::Any, 0, 1, "dtype", lower_empty},
    {"SequenceErase", 11, Types::Any, 2, 1, "", lower_erase},
    {"SequenceInsert", 11, Types::Any, 3, 1, "", lower_insert},
    {"SequenceLength", 11, Types::Any, 1, 1, "", lower_length},
    {"SequenceMap", 17, Types::Any, kVariadic, kVariadic, "body", lower_map},
    {"SplitToSequence", 11, Types::Any, 2, 1, "axis keepdims", lower_split},
};

}  // namespace

Operators sequence_operators() { return kOperators; }

}  // namespace kiln
