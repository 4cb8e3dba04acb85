#include "kernels/expressions/expression_writer.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/error.hpp"
#include "graph/access.hpp"
#include "kernels/expressions/operation.hpp"
#include "ptx/inline_code.hpp"
#include "ptx/small_float.hpp"
#include "ptx/threads.hpp"
#include "shape/atom.hpp"

namespace kiln {

using ptx::Accuracy;
using ptx::Values;

namespace {

constexpr int kWidestLoad = 16;

// A Values of one element stands for all lanes.
const ptx::Value& lane_of(const Values& values, size_t lane) { return values[values.size() == 1 ? 0 : lane]; }

bool is_half(DType type) { return type == DType::F16 || type == DType::BF16; }

bool is_narrowing_to_code(const Expr& expr) {
  return expr.op() == Op::Cast && bits_of(expr.storage_type()) <= 8 && expr.storage_type() != DType::Bool;
}

// Whether a float becomes a code of 8 or 4 bits, whatever is then done to that as an integer.
bool is_quantizing(const Expr& expr) {
  if (is_narrowing_to_code(expr) && expr.operand(0).type() == DType::F32) return true;
  return is_integer(expr.type()) && (expr.op() == Op::Cast || expr.op() == Op::Sub) && is_quantizing(expr.operand(0));
}

// These turn a small error in an operand into a large one.
bool needs_exact_operands(const Expr& expr) {
  const Op op = expr.op();
  return !is_float(expr.type()) || is_narrowing_to_code(expr) || traits_of(op).is_sensitive || op == Op::Pow ||
         op == Op::Custom;
}

// Whether `factor` is sigmoid(x), or the sigmoid of a positive multiple of x.
bool is_own_gate(const Expr& x, const Expr& factor) {
  if (factor.op() != Op::Sigmoid) return false;
  const Expr& gate = factor.operand(0);
  const auto scales = [&](int side) {
    const Expr& scale = gate.operand(1 - side);
    return gate.operand(side) == x && scale.op() == Op::Constant && scale.scalar().real > 0;
  };
  return gate == x || (gate.op() == Op::Mul && (scales(0) || scales(1)));
}

Dim at_lane(const Dim& dim, int lane_axis, int lane) {
  return replace_atoms(dim, [&](const AtomPtr& atom) -> std::optional<Dim> {
    if ((atom->axes >> lane_axis & 1) == 0) return Dim::of(atom);
    return atom->kind == AtomKind::Axis ? std::optional<Dim>(lane) : std::nullopt;
  });
}

Index offsets_of_lanes(const Dim& offset, int lane_axis, int lanes) {
  Index offsets;
  for (int lane = 0; lane < lanes; ++lane) offsets.push_back(at_lane(offset, lane_axis, lane));
  return offsets;
}

// `run` is a power of two.
int place_in_run(const Dim& offset, int run) { return static_cast<int>(offset.offset() & (run - 1)); }

// The length of the longest aligned runs that the lanes fill, in any order, and that divides `alignment`. The lanes of
// a run have the same `kind`.
int widest_run(const Index& offsets, int64_t alignment, const std::function<std::string(size_t)>& kind = {}) {
  const auto key = [&](const Dim& offset, size_t lane) {
    return kind ? offset.fingerprint().then(Fingerprint::of(kind(lane))) : offset.fingerprint();
  };
  std::set<Fingerprint> touched;
  for (size_t lane = 0; lane < offsets.size(); ++lane) touched.insert(key(offsets[lane], lane));
  // A run is full if each of its places leads on to the next.
  const auto fits = [&](size_t lane, int run) {
    const int place = place_in_run(offsets[lane], run);
    const Dim start = offsets[lane] - place;
    return start.is_multiple_of(run) && touched.contains(key(start + (place + 1) % run, lane));
  };
  auto run = static_cast<int>(alignment & -alignment);
  for (size_t lane = 0; run > 1 && lane < offsets.size(); ++lane) {
    while (!fits(lane, run)) {
      run /= 2;
      lane = 0;
    }
  }
  return run;
}

// For a sub-byte type, the byte that holds the element.
ptx::Address element_at(KernelWriter& kernel, const ptx::Address& start, DType type, const Dim& offset,
                        std::span<const ptx::Value> axes) {
  return is_sub_byte(type) ? kernel.element(start, 1, floor_div(offset, 2), axes)
                           : kernel.element(start, size_of(type), offset, axes);
}

// One store does not tell, since a part of a tensor, such as its padding, may be the identity too.
bool starts_extremes(const StepContext& context) {
  return std::ranges::all_of(context.group().stores, [&](const Store& store) {
    const std::optional<ReduceOp> extreme = context.graph()[store.value].extreme;
    return extreme && store.body == identity_of(*extreme, DType::F32);
  });
}

}  // namespace

Accuracy accuracy_for(const Graph& graph, const std::vector<Store>& stores) {
  bool has_half = false;
  for (const Store& store : stores) {
    const DType type = graph[store.value].type;
    if (graph[store.value].extreme) continue;
    if (!is_half(type) && !is_quantizing(store.body)) return Accuracy::Full;
    has_half |= is_half(type);
  }
  return has_half ? Accuracy::Half : Accuracy::Full;
}

bool uses_result_from(const Expr& expr, size_t first) {
  bool found = false;
  visit(expr, [&](const Expr& part) { found |= part.op() == Op::Result && static_cast<size_t>(part.id()) >= first; });
  return found;
}

// The operands of a comparison are always computed in full, so a maximum that they are compared with must be too.
Accuracy accuracy_for(const Graph& graph, const Group& group) {
  bool compares_result = false;
  const auto note = [&](const Expr& part) {
    compares_result |= is_comparison(part.op()) && is_float(part.operand(0).type()) &&
                       part.operand(0) != part.operand(1) && part.operand(0).op() != Op::Constant &&
                       part.operand(1).op() != Op::Constant && uses_result_from(part, 0);
  };
  for (const Expr& expr : expressions_of(group)) visit(expr, note);
  return compares_result ? Accuracy::Full : accuracy_for(graph, group.stores);
}

Store at(const Store& store, std::span<const Dim> axes) {
  return {store.value, at(store.position, axes), store.body.at(axes), store.once_per_row};
}

bool is_vector(const Dim& offset, int lane_axis, int lanes) {
  const Dim start = offset - Dim::axis(lane_axis, lanes);
  return !start.uses_axis(lane_axis) && start.is_multiple_of(lanes);
}

int vector_length(const Dim& offset, int lane_axis, int lanes) {
  if (std::has_single_bit(static_cast<unsigned>(lanes)) && is_vector(offset, lane_axis, lanes)) return lanes;
  return widest_run(offsets_of_lanes(offset, lane_axis, lanes), lanes);
}

// One expression at one site.
class ExpressionWriter::Evaluation {
 public:
  // Beyond a tile's edge the site's results are of no element, so a check reports only where `exists` holds.
  Evaluation(ExpressionWriter& writer, const Site& site, const ptx::Value& exists = true)
      : writer_(writer), kernel_(writer.kernel_), site_(site), exists_(exists) {}

  // Memory is touched only where `guard` holds.
  const Values& evaluate(const Expr& expr, const Values& guard, Accuracy accuracy) {
    Fingerprint key = expr.fingerprint().then(static_cast<uint64_t>(accuracy));
    for (const ptx::Value& lane : guard)
      key = key.then(static_cast<uint64_t>(lane.is_constant() ? -1 - lane.integer() : lane.integer()));
    if (const auto known = done_.find(key); known != done_.end()) return known->second;
    Values values = compute(expr, guard, accuracy);
    return done_[key] = std::move(values);
  }

  // Storing rounds to a small float and wraps an integer just as a cast does.
  Values evaluate_for_store(const Expr& expr, DType type) {
    if (is_half(type)) return evaluate(unrounded(expr, type), {true}, writer_.accuracy_);
    if (!is_narrowing_to_code(expr) || expr.storage_type() != type) return evaluate(expr, {true}, writer_.accuracy_);
    const Expr& x = expr.operand(0);
    if (is_float(type) && x.type() == DType::F32) return evaluate_for_code(x, {true});
    return evaluate(type == DType::I8 && x.type() == DType::I32 ? x : expr, {true}, writer_.accuracy_);
  }

  Values load(const Expr& expr, const Values& guard, bool unpack) {
    const Graph& graph = kernel_.context().graph();
    const DType type = expr.storage_type();
    const int lanes = writer_.lanes_;
    const Dim offset = offset_of(graph, expr);
    const ptx::Address start = kernel_.reads_value(expr.id());

    // The part of the offset that depends on data.
    Values indirect{ptx::Value::integer(kernel_.index_type(), 0)};
    int64_t alignment = lanes;
    const Shape strides = strides_of(graph[expr.id()]);
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      const Expr& index = expr.operands()[axis];
      if (index.is_dim()) continue;
      alignment = std::gcd(alignment, strides[axis].divisor());
      indirect = each_lane({evaluate(index, guard, Accuracy::Full), indirect}, [&](const Values& in) {
        return ptx::fma(ptx::convert(in[0], kernel_.index_type()), kernel_.size(strides[axis]), in[1]);
      });
    }

    const auto read = [&](const Dim& own, size_t lane, int count) -> Values {
      if (is_sub_byte(type) && count == 1) {
        const ptx::Value number = (lane_of(indirect, lane) + kernel_.index(own, site_.axes)).assume_natural();
        const ptx::Value byte = writer_.fetch(start + number / 2, DType::U8, 1, lane_of(guard, lane)).words[0];
        return unpack ? ptx::unpack(Values{byte >> (number % 2 * 4)}, type, 1) : Values{byte};
      }
      const ptx::Value& rows = lane_of(indirect, lane);
      const ptx::Address row = is_sub_byte(type) ? start + (rows >> 1) : start.element(rows, size_of(type));
      const ptx::Address address = element_at(kernel_, row, type, own, site_.axes);
      if (!unpack) return writer_.fetch(address, type, count, lane_of(guard, lane)).words;
      return writer_.load(address, type, count, lane_of(guard, lane));
    };
    if (guard.size() == 1 && indirect.size() == 1) {
      if (!offset.uses_axis(writer_.lane_axis_)) return read(offset, 0, 1);
      if ((alignment & -alignment) == lanes && is_vector(offset, writer_.lane_axis_, lanes))
        return read(at_lane(offset, writer_.lane_axis_, 0), 0, lanes);
    }
    // The lanes may still be whole pixels of a few channels, or a tile that is being transposed.
    const Index offsets = offsets_of_lanes(offset, writer_.lane_axis_, lanes);
    const int run = widest_run(
        offsets, alignment, [&](size_t lane) { return lane_of(guard, lane).text() + lane_of(indirect, lane).text(); });
    Values values;
    for (size_t lane = 0; lane < offsets.size(); ++lane) {
      const int place = place_in_run(offsets[lane], run);
      values.push_back(read(offsets[lane] - place, lane, run)[unpack ? place : 0]);
    }
    return values;
  }

 private:
  static Values each_lane(const std::vector<Values>& operands,
                          const std::function<ptx::Value(const Values&)>& function) {
    size_t lanes = 1;
    for (const Values& operand : operands) lanes = std::max(lanes, operand.size());
    Values values;
    for (size_t lane = 0; lane < lanes; ++lane) {
      Values in;
      for (const Values& operand : operands) in.push_back(lane_of(operand, lane));
      values.push_back(function(in));
    }
    return values;
  }

  Values index(const Dim& dim, ptx::Type type) {
    Values values;
    for (int lane = 0; lane < (dim.uses_axis(writer_.lane_axis_) ? writer_.lanes_ : 1); ++lane) {
      // By algebra, so that lanes of one pixel share its coordinates.
      const Dim own = dim.depth() > 0 ? at_lane(dim, writer_.lane_axis_, lane) : dim;
      values.push_back(kernel_.index(own, writer_.axes_for(site_, lane), type));
    }
    return values;
  }

  // Compares in the index type, and once for lanes that the boundary cannot fall between, which keeps their loads
  // whole.
  std::optional<Values> compare_indices(Op op, const Dim& a, const Dim& b) {
    if (!kernel_.fits_index_type(a) || !kernel_.fits_index_type(b)) return std::nullopt;
    if (op != Op::Eq && (a - b).uses_axis(writer_.lane_axis_)) {
      const Dim excess = op == Op::Lt ? a - b : a - b - 1;
      const Dim vector = floor_div(excess, writer_.lanes_);
      if (!vector.uses_axis(writer_.lane_axis_)) return Values{index(vector, kernel_.index_type())[0] < 0};
      const Dim start = excess - Dim::axis(writer_.lane_axis_, writer_.lanes_);
      const int64_t run = std::gcd<int64_t>(start.divisor(), writer_.lanes_);
      if (!start.uses_axis(writer_.lane_axis_) && run > 1) {
        const ptx::Value first = index(start, kernel_.index_type())[0];
        Values outcomes;
        for (int lane = 0; lane < writer_.lanes_; ++lane) outcomes.push_back(first < -(lane / run * run));
        return outcomes;
      }
    }
    return each_lane({index(a, kernel_.index_type()), index(b, kernel_.index_type())}, [&](const Values& in) {
      return op == Op::Eq ? in[0] == in[1] : op == Op::Lt ? in[0] < in[1] : in[0] <= in[1];
    });
  }

  Values choose(const Expr& expr, const Values& guard, Accuracy accuracy) {
    const Values condition = evaluate(expr.operand(0), guard, Accuracy::Full);
    const auto side = [&](int number) {
      if (expr.op() == Op::Select) return evaluate(expr.operand(number), guard, accuracy);
      const Values taken =
          each_lane({guard, condition}, [&](const Values& in) { return in[0] & (number == 1 ? in[1] : ~in[1]); });
      return evaluate(expr.operand(number), taken, accuracy);
    };
    const Values if_true = side(1);
    // A load that is skipped gives zero already, in every format that has one.
    const Expr& otherwise = expr.operand(2);
    if (expr.op() == Op::Branch && expr.operand(1).op() == Op::Load && otherwise == constant(otherwise.type(), 0) &&
        expr.operand(1).storage_type() != DType::F8E8M0)
      return if_true;
    return each_lane({condition, if_true, side(2)}, [](const Values& in) { return ptx::select(in[0], in[1], in[2]); });
  }

  static ptx::Value fits_in_half(const Values& numbers) {
    constexpr float kRoundsToInfinity = 65520;
    ptx::Value peak = ptx::Value::real(ptx::Type::F32, 0);
    for (const ptx::Value& number : numbers) peak = ptx::max(peak, ptx::abs(number));
    return (peak < kRoundsToInfinity) | (peak == std::numeric_limits<float>::infinity());
  }

  Values check(const Expr& expr, const Values& guard, Accuracy accuracy) {
    const bool is_number = expr.type() == DType::F32;
    const Values operand = evaluate(expr.operand(0), guard, is_number ? accuracy : Accuracy::Full);
    const Values holds = is_number ? Values{fits_in_half(operand)} : operand;
    const ptx::Address word = kernel_.writes(kernel_.context().reports());
    const ptx::Value fault = kernel_.fault_word(expr.id());
    for (const ptx::Value& failed : each_lane({guard, holds}, [](const Values& in) { return in[0] & ~in[1]; })) {
      ptx::store(word, DType::I32, fault, failed & exists_);
    }
    return operand;
  }

  // Exactly, but for what is rounded to 16 bits on the way.
  Values evaluate_for_code(const Expr& x, const Values& guard) {
    const bool was_quantizing = std::exchange(is_quantizing_, true);
    Values values = evaluate(x, guard, Accuracy::Full);
    is_quantizing_ = was_quantizing;
    return values;
  }

  Values quantize(const Expr& x, DType type, const Values& guard) {
    const bool is_byte = type == DType::I8 || type == DType::U8;
    const bool rounds = is_byte && x.op() == Op::Round;
    return each_lane({evaluate_for_code(rounds ? x.operand(0) : x, guard)}, [&](const Values& in) {
      return is_byte ? ptx::to_byte(in[0], type, rounds) : emit_cast(in[0], DType::F32, type);
    });
  }

  Values compute(const Expr& expr, const Values& guard, Accuracy accuracy) {
    const Op op = expr.op();
    if (op == Op::Constant) return {emit_constant(expr.scalar())};
    if (op == Op::Index) return index(expr.dim(), ptx::Type::I64);
    if (op == Op::Result) return site_.results[expr.id()];
    if (op == Op::Load) return load(expr, guard, true);
    if (op == Op::Select || op == Op::Branch) return choose(expr, guard, accuracy);
    if (op == Op::Check) return check(expr, guard, accuracy);
    if (is_narrowing_to_code(expr) && expr.operand(0).type() == DType::F32)
      return quantize(expr.operand(0), expr.storage_type(), guard);
    if (is_quantizing_ && op == Op::Cast && is_half(expr.storage_type())) accuracy = Accuracy::Half;
    if (is_comparison(op) && expr.operand(0).is_dim() && expr.operand(1).is_dim()) {
      if (std::optional<Values> outcome = compare_indices(op, expr.operand(0).dim(), expr.operand(1).dim()))
        return *outcome;
    }
    // A GeForce converts 64-bit integers at its rate for F64.
    if (op == Op::Cast && (is_float(expr.type()) || expr.storage_type() == DType::I32) && expr.operand(0).is_dim() &&
        kernel_.index_type() == ptx::Type::I32 && kernel_.fits_index_type(expr.operand(0).dim())) {
      return each_lane({index(expr.operand(0).dim(), ptx::Type::I32)},
                       [&](const Values& in) { return emit_cast(in[0], DType::I32, expr.storage_type()); });
    }
    for (int side = 0; op == Op::Mul && side < 2; ++side) {
      const Expr& x = expr.operand(side);
      const Expr& factor = expr.operand(1 - side);
      if (!is_own_gate(x, factor)) continue;
      return each_lane({evaluate(x, guard, accuracy), evaluate(factor.operand(0), guard, accuracy)},
                       [&](const Values& in) { return ptx::swish(in[0], in[1], accuracy); });
    }

    std::vector<Values> operands;
    for (const Expr& operand : expr.operands()) {
      operands.push_back(evaluate(operand, guard, needs_exact_operands(expr) ? Accuracy::Full : accuracy));
    }
    const DType type = expr.operand(0).type();
    // One instruction rounds two lanes, and a store of the same lanes shares it.
    if (op == Op::Cast && type == DType::F32 && is_half(expr.storage_type()) && operands[0].size() > 1)
      return ptx::unpack(ptx::pack(operands[0], expr.storage_type()), expr.storage_type(), writer_.lanes_);
    return each_lane(operands, [&](const Values& in) {
      if (op == Op::Custom) return ptx::inline_code(expr.code(), ptx::register_type(expr.type()), in);
      if (op == Op::Cast) return emit_cast(in[0], type, expr.storage_type());
      if (op == Op::Bitcast) return ptx::bitcast(in[0], ptx::register_type(expr.type()));
      if (in.size() == 1) return emit_operation(op, type, in[0], accuracy);
      return emit_operation(op, type, in[0], in[1], accuracy);
    });
  }

  ExpressionWriter& writer_;
  KernelWriter& kernel_;
  const Site& site_;
  ptx::Value exists_;
  std::unordered_map<Fingerprint, Values, Fingerprint::Hasher> done_;
  bool is_quantizing_ = false;
};

ExpressionWriter::ExpressionWriter(KernelWriter& kernel, int lane_axis, int lanes, Accuracy accuracy)
    : kernel_(kernel), lane_axis_(lane_axis), lanes_(lanes), accuracy_(accuracy) {}

Values ExpressionWriter::axes_for(const Site& site, int lane) const {
  Values axes = site.axes;
  axes.resize(lane_axis_);
  axes.push_back(ptx::Value::integer(kernel_.index_type(), lane));
  return axes;
}

ExpressionWriter::Loaded& ExpressionWriter::fetch(const ptx::Address& address, DType type, int count,
                                                  const ptx::Value& guard) {
  Loaded& loaded = loaded_[format("{} {} {} {} {}", address.base, address.offset, type, count, guard)];
  const int bytes = static_cast<int>(bytes_for(type, count));
  if (!loaded.words.empty()) return loaded;
  for (int offset = 0; offset < bytes; offset += kWidestLoad) {
    const Values words = ptx::load_words(address + offset, std::min(bytes, kWidestLoad), guard);
    loaded.words.insert(loaded.words.end(), words.begin(), words.end());
  }
  return loaded;
}

Values ExpressionWriter::load(const ptx::Address& address, DType type, int count, const ptx::Value& guard) {
  Loaded& loaded = fetch(address, type, count, guard);
  if (loaded.elements.empty()) loaded.elements = ptx::unpack(loaded.words, type, count);
  return loaded.elements;
}

Values ExpressionWriter::evaluate(const Expr& expr, const Site& site, const ptx::Value& exists) {
  Values values = Evaluation(*this, site, exists).evaluate(expr, {true}, accuracy_);
  values.resize(lanes_, values[0]);
  return values;
}

Values ExpressionWriter::load_words(const Expr& load, const Site& site) {
  return Evaluation(*this, site).load(load, {true}, false);
}

void ExpressionWriter::preload(const Expr& expr, const Site& site, Sources sources) {
  for (const Expr& load : unconditional_loads(expr)) {
    if (sources == Sources::All || kernel_.context().graph()[load.id()].kind == ValueKind::Weight) {
      Evaluation(*this, site).load(load, {true}, false);
    }
  }
}

void ExpressionWriter::prefetch(const Expr& expr, const Site& site, int axis) {
  for (const Expr& load : unconditional_loads(expr)) {
    if (!load.uses_axis(axis)) continue;
    const Dim offset = at_lane(offset_of(kernel_.context().graph(), load), lane_axis_, 0);
    ptx::prefetch_to_l2(element_at(kernel_, kernel_.reads(kernel_.context().buffer_of(load.id())), load.storage_type(),
                                   offset, site.axes));
  }
}

void ExpressionWriter::store(const Store& store, const Site& site, const ptx::Value& guard) {
  const Graph& graph = kernel_.context().graph();
  const DType type = graph[store.value].type;
  Values elements = Evaluation(*this, site, guard).evaluate_for_store(store.body, type);
  elements.resize(lanes_, elements[0]);
  const std::optional<ReduceOp> extreme = graph[store.value].extreme;
  if (extreme && !starts_extremes(kernel_.context())) {
    const ptx::Value of_lanes = ptx::fold(elements, extreme == ReduceOp::Max ? ptx::max_or_nan : ptx::min_or_nan);
    return kernel_.add_to_extreme(store.value, of_lanes, guard);
  }
  const Dim offset = offset_of(graph, store.value, store.position);
  const ptx::Address start = kernel_.writes_value(store.value);

  const Index offsets = offsets_of_lanes(offset, lane_axis_, offset.uses_axis(lane_axis_) ? lanes_ : 1);
  const int run = widest_run(offsets, std::ssize(offsets));
  for (size_t lane = 0; lane < offsets.size(); ++lane) {
    const Dim& own = offsets[lane];
    if (place_in_run(own, run) != 0) continue;
    if (is_sub_byte(type) && run == 1) {
      const ptx::Value number = kernel_.index(own, site.axes);
      const ptx::Value is_last = number == kernel_.size(span_of(graph[store.value]) - 1);
      ptx::store_nibble(start, number, type, elements[lane], is_last, guard);
      continue;
    }
    Values vector{elements[lane]};
    for (int place = 1; place < run; ++place)
      vector.push_back(elements[std::ranges::find(offsets, own + place) - offsets.begin()]);
    ptx::store_vector(element_at(kernel_, start, type, own, site.axes), type, vector, guard);
  }
}

}  // namespace kiln
