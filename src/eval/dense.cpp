#include "eval/dense.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace kiln::eval {
namespace {

bool is_less(const Scalar& a, const Scalar& b) {
  return compute(Op::Lt, a, b).integer != 0 || (std::isnan(b.real) && !std::isnan(a.real));
}

using Box = std::array<float, 4>;

bool overlaps(const Box& a, const Box& b, float threshold) {
  const float height = std::fmin(a[2], b[2]) - std::fmax(a[0], b[0]);
  const float width = std::fmin(a[3], b[3]) - std::fmax(a[1], b[1]);
  const float both = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - height * width;
  return height > 0 && width > 0 && height * width / both > threshold;
}

// One sequence in one direction.
class Sequence {
 public:
  Sequence(const Recurrence& recurrence, Inputs in, int64_t direction, int64_t sequence)
      : recurrence_(recurrence), in_(in), direction_(direction), sequence_(sequence) {
    for (int64_t n = 0; n < recurrence.inputs.states * units_; ++n) {
      states_.push_back(element_of(in[2], number_of(n / units_, n % units_)));
    }
  }

  void run(Outputs out) {
    const int64_t length = std::min(element_of(in_[3], sequence_).integer, in_[0].shape[0]);
    for (int64_t count = 0; count < length; ++count) {
      const int64_t step = recurrence_.backward[direction_] ? length - 1 - count : count;
      for (const Recurrence::Phase& phase : recurrence_.phases) run_phase(phase, step);
      for (int64_t unit = 0; unit < units_; ++unit) out[0].set(number_of(step, unit), states_[unit]);
    }
    for (int64_t n = 0; n < std::ssize(states_); ++n) out[1].set(number_of(n / units_, n % units_), states_[n]);
  }

 private:
  int64_t number_of(int64_t plane, int64_t unit) const {
    return ((plane * directions_ + direction_) * batch_ + sequence_) * units_ + unit;
  }

  void run_phase(const Recurrence::Phase& phase, int64_t step) {
    std::vector<Scalar> next(states_.size());
    for (int64_t unit = 0; unit < units_; ++unit) {
      const std::vector<Scalar> results = cell_inputs(phase, step, unit);
      const auto supply = [&](const Expr& part) {
        return part.op() == Op::Result ? constant(results[part.id()]) : part;
      };
      for (int state = 0; state < recurrence_.inputs.states; ++state) {
        next[state * units_ + unit] = rewrite(phase.next[direction_][state], supply).scalar();
      }
    }
    states_ = std::move(next);
  }

  std::vector<Scalar> cell_inputs(const Recurrence::Phase& phase, int64_t step, int64_t unit) const {
    const Recurrence::Inputs& numbers = recurrence_.inputs;
    const int parameters = in_.size() > 4 ? static_cast<int>(in_[4].shape[0]) : 0;
    std::vector<Scalar> results(numbers.parameter(parameters));
    for (int state = 0; state < numbers.states; ++state) results[numbers.state(state)] = states_[state * units_ + unit];
    for (int gate = phase.first_gate; gate < phase.end_gate; ++gate) {
      const int64_t row = (direction_ * numbers.gates + gate) * units_ + unit;
      Accumulator sum(ReduceOp::Sum, in_[0].type);
      for (int64_t k = 0; k < units_; ++k)
        sum.add_product(element_of(in_[1], row * units_ + k), states_[phase.source * units_ + k]);
      results[numbers.product(gate)] = convert(sum.total(), in_[0].type);
      results[numbers.drive(gate)] =
          element_of(in_[0], (step * batch_ + sequence_) * directions_ * numbers.gates * units_ + row);
    }
    for (int n = 0; n < parameters; ++n) {
      results[numbers.parameter(n)] = element_of(in_[4], (n * directions_ + direction_) * units_ + unit);
    }
    return results;
  }

  const Recurrence& recurrence_;
  Inputs in_;
  int64_t direction_;
  int64_t sequence_;
  int64_t batch_ = in_[0].shape[1];
  int64_t directions_ = in_[0].shape[2];
  int64_t units_ = in_[0].shape[4];
  std::vector<Scalar> states_;
};

}  // namespace

void run_dense(const Scan& scan, Inputs in, Outputs out) {
  const std::vector<int64_t>& shape = in[0].shape;
  const int64_t length = shape[scan.axis];
  const int64_t inner = std::accumulate(shape.begin() + scan.axis + 1, shape.end(), int64_t{1}, std::multiplies<>());
  for (int64_t line = 0; length > 0 && line < in[0].element_count() / length; ++line) {
    Accumulator running(scan.op, in[0].type);
    for (int64_t n = 0; n < length; ++n) {
      const int64_t number = (line / inner * length + (scan.reverse ? length - 1 - n : n)) * inner + line % inner;
      const Scalar before = running.total();
      running.add(element_of(in[0], number));
      out[0].set(number, scan.exclusive ? before : running.total());
    }
  }
}

void run_dense(const Sort& sort, Inputs in, Outputs out) {
  const int64_t length = in[0].shape.back();
  const int64_t count = out[0].tensor.shape.back();
  std::vector<int64_t> order(length);
  for (int64_t row = 0; row * count < out[0].tensor.element_count(); ++row) {
    const auto element = [&](int64_t position) { return element_of(in[0], row * length + position); };
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return sort.descending ? is_less(element(b), element(a)) : is_less(element(a), element(b));
    });
    for (int64_t rank = 0; rank < count; ++rank) {
      out[0].set(row * count + rank, element(order[rank]));
      out[1].set(row * count + rank, {DType::I64, order[rank]});
    }
  }
}

void run_dense(const Scatter& scatter, Inputs in, Outputs out) {
  for (int64_t number = 0; number < in[0].element_count(); ++number) out[0].set(number, element_of(in[0], number));
  for (int64_t number = 0; number < in[2].element_count(); ++number) {
    const int64_t width = in[2].element_count() / in[1].element_count();
    const int64_t target = element_of(in[1], number / width).integer;
    if (target < 0) continue;
    const int64_t place = target + number % width;
    const Scalar update = element_of(in[2], number);
    out[0].set(place,
               scatter.op ? compute(combiner_of(*scatter.op), element_of(out[0].tensor, place), update) : update);
  }
}

void run_dense(const Compact& /*compact*/, Inputs in, Outputs out) {
  int64_t count = 0;
  for (int64_t number = 0; number < in[0].element_count(); ++number) {
    if (element_of(in[0], number).integer != 0) out[0].set(count++, {DType::I64, number});
  }
  out[1].set(0, {DType::I64, count});
}

void run_dense(const Suppress& /*suppress*/, Inputs in, Outputs out) {
  const int64_t limit = element_of(in[2], 0).integer;
  const auto threshold = static_cast<float>(element_of(in[3], 0).real);
  std::vector<Box> kept;
  for (int64_t number = 0; number < in[1].element_count(); ++number) {
    if (number % in[1].shape[1] == 0) kept.clear();
    if (element_of(in[1], number).integer == 0 || std::ssize(kept) >= limit) continue;
    Box box{};
    for (int n = 0; n < 4; ++n) box[n] = static_cast<float>(element_of(in[0], 4 * number + n).real);
    if (std::ranges::any_of(kept, [&](const Box& other) { return overlaps(box, other, threshold); })) continue;
    kept.push_back(box);
    out[0].set(number, {DType::Bool, 1});
  }
}

void run_dense(const QuantizeRows& quantize, Inputs in, Outputs out) {
  const int64_t depth = out[0].tensor.shape[1];
  std::vector<double> line(depth);
  for (int64_t row = 0; row < out[0].tensor.shape[0]; ++row) {
    for (int64_t k = 0; k < depth; ++k) line[k] = element_of(in[0], row * depth + k).real / quantize.block;
    for (int64_t place = 1; place < quantize.block; place *= 4) {
      const std::vector<double> x = line;
      for (int64_t k = 0; k < depth; ++k) line[k] = x[k] + x[k ^ place] + x[k ^ 2 * place] - x[k ^ 3 * place];
    }
    double peak = 0;
    for (const double x : line) peak = std::isnan(x) ? x : std::max(peak, std::abs(x));
    const double factor = QuantizeRows::kLargestCode / std::max<double>(peak, QuantizeRows::kLeastPeak);
    for (int64_t k = 0; k < depth; ++k)
      out[0].set(row * depth + k, convert({DType::F64, 0, std::nearbyint(line[k] * factor)}, DType::I8));
    out[1].set(row, convert({DType::F64, 0, peak}, DType::F32));
  }
}

void run_dense(const Recurrence& recurrence, Inputs in, Outputs out) {
  for (int64_t direction = 0; direction < in[0].shape[2]; ++direction) {
    for (int64_t sequence = 0; sequence < in[0].shape[1]; ++sequence)
      Sequence(recurrence, in, direction, sequence).run(out);
  }
}

}  // namespace kiln::eval
