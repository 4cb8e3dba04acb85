#include "ptx/builder.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>

#include "base/error.hpp"
#include "ptx/inline_code.hpp"
#include "ptx/listing.hpp"

namespace kiln::ptx {
namespace {

struct RegisterClass {
  std::string_view prefix;
  std::string_view declared_type;
};

constexpr std::array<RegisterClass, 6> kRegisterClasses{
    {{"%p", "pred"}, {"%h", "b16"}, {"%r", "b32"}, {"%rd", "b64"}, {"%f", "f32"}, {"%fd", "f64"}}};

size_t register_class(Type type) {
  constexpr std::array<size_t, 8> kClassOfType{0, 1, 2, 2, 3, 3, 4, 5};
  return kClassOfType[static_cast<size_t>(type)];
}

// An I32 that is `factor * times + term`, in which the constants that were added amount to `addend`.
struct Sum {
  Value factor;
  Value times;
  Value term;
  int64_t addend = 0;
  int depth = 0;
};

}  // namespace

struct Builder::State {
  Isa target;
  State* enclosing = nullptr;
  std::vector<Listing::Input> inputs;
  std::string body;
  std::array<int, kRegisterClasses.size()> register_counts{};
  int label_count = 0;
  int nesting = 1;
  int ptx_version = target.ptx_version();
  std::string architecture = target.ptx_target();

  std::unordered_map<std::string, Value> specials;
  std::unordered_map<std::string, Value> computed;
  std::vector<std::string> computed_order;
  std::unordered_map<int64_t, Sum> sums;  // by register
  bool shares_addresses = true;
};

namespace {

thread_local Builder::State* current_state = nullptr;

Builder::State& state() {
  KILN_ASSERT(current_state != nullptr);
  return *current_state;
}

std::string new_label() { return format("L{}", state().label_count++); }
void place(const std::string& label) { state().body += label + ":\n"; }
void jump(const std::string& label, const Value& condition = true) { emit("bra " + label, condition); }

// Runs a body whose values are not available after it.
void in_scope(const Body& body) {
  Builder::State& kernel = state();
  const size_t known = kernel.computed_order.size();
  ++kernel.nesting;
  body();
  --kernel.nesting;
  for (; kernel.computed_order.size() > known; kernel.computed_order.pop_back()) {
    kernel.computed.erase(kernel.computed_order.back());
  }
}

void move(const Value& to, const Value& from) {
  emit(format("mov.{} {}, {}", kRegisterClasses[register_class(to.type())].declared_type, to, typed(from, to.type())));
}

Sum sum_in(const Value& x) {
  if (x.is_constant()) return {.addend = x.integer()};
  const auto known = state().sums.find(x.integer());
  return known == state().sums.end() ? Sum{} : known->second;
}

Value without_addend(const Value& x) {
  const Sum sum = sum_in(x);
  if (sum.addend == 0) return x;
  if (x.is_constant()) return Value::integer(Type::I32, 0);
  return fma(sum.times.is_constant() ? without_addend(sum.factor) : sum.factor, sum.times, without_addend(sum.term));
}

}  // namespace

int bits_of(Type type) {
  constexpr std::array<int, 8> kBits{1, 16, 32, 32, 64, 64, 32, 64};
  return kBits[static_cast<size_t>(type)];
}

bool is_float(Type type) { return type == Type::F32 || type == Type::F64; }
bool is_signed(Type type) { return type == Type::I32 || type == Type::I64; }

std::string_view suffix_of(Type type) {
  constexpr std::array<std::string_view, 8> kSuffixes{"pred", "b16", "s32", "u32", "s64", "u64", "f32", "f64"};
  return kSuffixes[static_cast<size_t>(type)];
}

Value::Value(bool literal) : kind_(Kind::Constant), type_(Type::Pred), integer_(literal ? 1 : 0) {}
Value::Value(int literal) : kind_(Kind::Literal), integer_(literal) {}
Value::Value(unsigned literal) : kind_(Kind::Literal), type_(Type::U32), integer_(literal) {}
Value::Value(int64_t literal)
    : kind_(Kind::Literal),
      type_(literal == static_cast<int32_t>(literal) ? Type::I32 : Type::I64),
      integer_(literal) {}
Value::Value(float literal) : kind_(Kind::Literal), type_(Type::F32), real_(literal) {}
Value::Value(double literal) : kind_(Kind::Literal), type_(Type::F64), real_(literal) {}

Value Value::integer(Type type, int64_t value) {
  if (is_float(type)) return real(type, static_cast<double>(value));
  if (type == Type::Pred) return value != 0;
  Value constant;
  constant.kind_ = Kind::Constant;
  constant.type_ = type;
  constant.integer_ = value;
  if (type == Type::I32) constant.integer_ = static_cast<int32_t>(value);
  if (type == Type::U32) constant.integer_ = static_cast<uint32_t>(value);
  if (type == Type::B16) constant.integer_ = static_cast<uint16_t>(value);
  return constant;
}

Value Value::real(Type type, double value) {
  KILN_ASSERT(is_float(type));
  Value constant;
  constant.kind_ = Kind::Constant;
  constant.type_ = type;
  constant.real_ = type == Type::F32 ? static_cast<float>(value) : value;
  return constant;
}

Value Value::in_register(Type type, int number) {
  Value value;
  value.kind_ = Kind::Register;
  value.type_ = type;
  value.integer_ = number;
  return value;
}

Value Value::assume_natural(bool natural) const {
  Value value = *this;
  value.natural_ = natural;
  return value;
}

std::string Value::text() const {
  KILN_ASSERT(exists());
  if (kind_ == Kind::Register) return format("{}{}", kRegisterClasses[register_class(type_)].prefix, integer_);
  if (type_ == Type::F32) return format("0f{:08X}", std::bit_cast<uint32_t>(static_cast<float>(real_)));
  if (type_ == Type::F64) return format("0d{:016X}", std::bit_cast<uint64_t>(real_));
  if (integer_ != static_cast<int32_t>(integer_)) return format("0x{:X}", static_cast<uint64_t>(integer_));
  return format("{}", integer_);
}

Value typed(const Value& value, Type type) {
  if (value.is_literal())
    return is_float(value.type()) ? Value::real(type, value.real()) : Value::integer(type, value.integer());
  if (!value.exists()) fail(ErrorKind::Internal, "a kernel uses a value that was never made");
  if (value.type() != type) {
    fail(ErrorKind::Internal, "a kernel uses the {} {} as {}", suffix_of(value.type()), value, suffix_of(type));
  }
  return value;
}

Variable::Variable(const Value& initial) : register_(new_register(initial.type())) { set(initial); }

Value Variable::get() const {
  const Value copy = new_register(register_.type());
  move(copy, register_);
  return copy;
}

void Variable::set(const Value& value) const { move(register_, value); }

Builder::Builder(const Isa& target) : state_(std::make_unique<State>(State{target, current_state})) {
  current_state = state_.get();
}

Builder::~Builder() { current_state = state_->enclosing; }

Value Builder::parameter(Type type) {
  return state_->inputs.emplace_back(Listing::Input{Listing::Input::Kind::Parameter, new_register(type)}).value;
}

Value Builder::tensor_map_parameter() {
  return state_->inputs.emplace_back(Listing::Input{Listing::Input::Kind::TensorMap, new_register(Type::U64)}).value;
}

Listing Builder::list(const Header& header) {
  State& kernel = *state_;
  std::string registers;
  for (size_t kind = 0; kind < kRegisterClasses.size(); ++kind) {
    if (kernel.register_counts[kind] == 0) continue;
    registers += format("  .reg .{} {}<{}>;\n", kRegisterClasses[kind].declared_type, kRegisterClasses[kind].prefix,
                        kernel.register_counts[kind]);
  }
  return {header,
          kernel.ptx_version,
          kernel.architecture,
          std::move(kernel.inputs),
          std::move(registers),
          std::move(kernel.body)};
}

std::string Builder::finish(const Header& header) { return list(header).text(); }

const Isa& target() { return state().target; }

void require_ptx_version(int version) { state().ptx_version = std::max(state().ptx_version, version); }
void compute_each_address() { state().shares_addresses = false; }
void require_exact_architecture() { state().architecture = format("sm_{}a", target().sm); }

Value new_register(Type type) { return Value::in_register(type, state().register_counts[register_class(type)]++); }

Value to_register(const Value& value) {
  if (!value.is_constant()) return value;
  return pure(format("mov.{}", kRegisterClasses[register_class(value.type())].declared_type), value.type(), {value});
}

Value pure(std::string_view opcode, Type result, std::initializer_list<Value> operands) {
  Builder::State& kernel = state();
  std::string key(opcode);
  const size_t opcode_size = key.size();
  for (const Value& operand : operands) key += ", " + operand.text();
  if (const auto known = kernel.computed.find(key); known != kernel.computed.end()) {
    return Value::in_register(result, static_cast<int>(known->second.integer()));
  }
  const Value value = new_register(result);
  emit(key.substr(0, opcode_size) + " " + value.text() + key.substr(opcode_size));
  kernel.computed.emplace(key, value);
  kernel.computed_order.push_back(std::move(key));
  return value;
}

Value noted_as_sum(const Value& result, const Value& factor, const Value& times, const Value& term) {
  constexpr int kDeepest = 6;
  constexpr int64_t kLargestAddend = 1 << 22;
  if (result.type() != Type::I32) return result;
  const Sum of_factor = times.is_constant() ? sum_in(factor) : Sum{};
  const Sum of_term = sum_in(term);
  const Sum sum{factor, times, term, (times.is_constant() ? of_factor.addend * times.integer() : 0) + of_term.addend,
                std::max(of_factor.depth, of_term.depth) + 1};
  if (sum.addend != 0 && std::abs(sum.addend) < kLargestAddend && sum.depth <= kDeepest)
    state().sums.emplace(result.integer(), sum);
  return result;
}

// A negative addend stays, since the rest might then exceed 32 bits.
std::pair<Value, int64_t> split_addend(const Value& index) {
  const int64_t addend = index.type() == Type::I32 && state().shares_addresses ? sum_in(index).addend : 0;
  return addend > 0 ? std::pair{without_addend(index), addend} : std::pair{index, int64_t{0}};
}

Value special(std::string_view name, Type type) {
  Builder::State& kernel = state();
  const auto [entry, is_new] = kernel.specials.try_emplace(std::string(name));
  if (is_new) {
    entry->second = new_register(type).assume_natural();
    kernel.inputs.push_back({Listing::Input::Kind::Special, entry->second, entry->first});
  }
  return entry->second;
}

void emit(std::string_view instruction, const Value& guard) {
  if (typed(guard, Type::Pred).is(0)) return;
  Builder::State& kernel = state();
  kernel.body.append(2 * static_cast<size_t>(kernel.nesting), ' ');
  if (!guard.is_constant()) kernel.body += "@" + guard.text() + " ";
  kernel.body += instruction;
  kernel.body += ";\n";
}

// The code works on copies in a scope of its own, so its registers can have any name and it can change none of Kiln's.
Value inline_code(std::string_view code, Type result, std::span<const Value> operands) {
  const Value value = new_register(result);
  const auto type_of = [](const Value& x) { return kRegisterClasses[register_class(x.type())].declared_type; };
  state().body += "  {\n";
  emit(format(".reg .{} kiln_operand0", type_of(value)));
  for (size_t number = 0; number < operands.size(); ++number) {
    emit(format(".reg .{0} kiln_operand{1}; mov.{0} kiln_operand{1}, {2}", type_of(operands[number]), number + 1,
                operands[number]));
  }
  state().body += "  { ";
  for (size_t at = 0; at < code.size(); ++at) {
    const bool is_operand = code[at] == '%' && at + 1 < code.size() && code[at + 1] >= '0' && code[at + 1] <= '9';
    state().body += is_operand ? "kiln_operand" : code.substr(at, 1);
  }
  state().body += format("\n  }}\n  mov.{} {}, kiln_operand0;\n  }}\n", type_of(value), value);
  return value;
}

std::string braces(std::span<const Value> values) {
  return "{" + join(values, ", ", [](const Value& value) { return to_register(value).text(); }) + "}";
}

void if_then(const Value& condition, const Body& body) {
  if (condition.is_constant()) return condition.is(0) ? void() : body();
  const std::string end = new_label();
  jump(end, ~condition);
  in_scope(body);
  place(end);
}

void if_else(const Value& condition, const Body& if_true, const Body& if_false) {
  if (condition.is_constant()) return condition.is(0) ? if_false() : if_true();
  const std::string otherwise = new_label();
  const std::string end = new_label();
  jump(otherwise, ~condition);
  in_scope(if_true);
  jump(end);
  place(otherwise);
  in_scope(if_false);
  place(end);
}

void do_while(const std::function<Value()>& body) {
  const std::string top = new_label();
  place(top);
  // Generators unroll for themselves; letting the assembler do it again costs compile time and registers.
  emit(".pragma \"nounroll\"");
  in_scope([&] { jump(top, body()); });
}

void for_range(const Value& begin, const Value& end, const Value& step, const std::function<void(const Value&)>& body) {
  const Type type = !begin.is_literal()                      ? begin.type()
                    : !end.is_literal() || step.is_literal() ? end.type()
                                                             : step.type();
  const Value first = typed(begin, type);
  if_then(first < end, [&] {
    const bool runs_once = end.is_constant() && step.is_constant() && first.is_natural() &&
                           (first.is_constant() ? first.integer() : 0) + step.integer() >= end.integer();
    if (runs_once) return body(first);
    const Variable counter(first);
    do_while([&] {
      const Value current = counter.get().assume_natural(first.is_natural());
      body(current);
      counter.set(current + step);
      return current + step < end;
    });
  });
}

Values get_all(std::span<const Variable> variables) {
  Values values;
  for (const Variable& variable : variables) values.push_back(variable.get());
  return values;
}

void set_all(std::span<const Variable> variables, std::span<const Value> values) {
  for (size_t number = 0; number < variables.size(); ++number) variables[number].set(values[number]);
}

void exit_if(const Value& condition) { emit("ret", condition); }

}  // namespace kiln::ptx
